"""The distribution of a subject's random effects `b`, as a weighted sum of Gaussian components."""

from __future__ import annotations

from dataclasses import replace

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jmjax.kernels.arrays import (
    Array,
    cholesky,
    diagonal,
    identity,
    inverse_products,
    matmul,
    matvec,
    sum_rows,
    transpose,
)
from jmjax.kernels.sparse import apply
from jmjax.kernels.terms import GaussianFactor


class Conditional(eqx.Module):
    """The distribution of `u = projection @ b` given a Gaussian factor, and that factor's marginal."""

    log_evidence: Float[Array, " subject"]
    mean: Float[Array, "u subject"]
    covariance: Float[Array, "u u subject"]
    # Variances below this are rounding error.
    resolution: Float[Array, "u subject"]

    def spread(self, ridge: Float[Array, ""] | None = None) -> Float[Array, "u u subject"]:
        """A root of the covariance, with the share `ridge` added to each variance."""
        covariance = self.covariance
        if ridge is not None:
            covariance *= 1 + ridge * identity(len(covariance))
        return cholesky(covariance, self.resolution)[0]


def _prior(
    mean: Float[Array, "b subject"],
    projection: Float[Array, "u b subject"],
    cross: Float[Array, "u b subject"],
) -> Conditional:
    """`cross` is the covariance of `u` with `b`."""
    covariance = matmul(projection, transpose(cross))
    resolution = 100 * jnp.finfo(covariance.dtype).eps * diagonal(covariance) + np.finfo(float).eps ** 2
    return Conditional(jnp.zeros(mean.shape[-1]), matvec(projection, mean), covariance, resolution)


class DenseCovariance(eqx.Module):
    matrix: Float[Array, "b b"]

    def times(self, vectors: Float[Array, "k b subject"]) -> Float[Array, "k b subject"]:
        return jnp.einsum("ab,kbs->kas", self.matrix, vectors)

    def condition(
        self,
        mean: Float[Array, "b subject"],
        factor: GaussianFactor | None,
        projection: Float[Array, "u b subject"],
    ) -> Conditional:
        cross = self.times(projection)
        prior = _prior(mean, projection, cross)
        if factor is None or factor.residual.size == 0:
            return prior if factor is None else replace(prior, log_evidence=factor.constant)

        marginal = self.marginal(factor)
        size, subjects = len(marginal), mean.shape[-1]
        cross = jnp.broadcast_to(cross, (*cross.shape[:2], subjects))
        seen = factor.observe(jnp.concatenate([mean[None], cross]))
        vectors = jnp.concatenate([factor.residual - seen[:1], seen[1:]]).reshape(-1, size, subjects)
        products, log_determinant = inverse_products(marginal, vectors)
        log_evidence = factor.constant - (products[0, 0] + log_determinant) / 2
        return Conditional(
            log_evidence, prior.mean + products[0, 1:], prior.covariance - products[1:, 1:], prior.resolution
        )

    def marginal(self, factor: GaussianFactor) -> Float[Array, "row row subject"]:
        """The covariance of the factor's residuals."""
        size, subjects = factor.root.shape[0] * factor.root.shape[1], factor.root.shape[-1]
        selected = apply(factor.selection, jnp.moveaxis(apply(factor.selection, self.matrix), -1, 0))
        half = (
            (selected[:, :, :, None, :, None] * factor.root)
            .sum(4)
            .reshape(*selected.shape[:2], size, subjects)
        )
        marginal = (factor.root[:, :, :, None] * half[:, None]).sum(2).reshape(size, size, subjects)
        return marginal + identity(size) * jnp.repeat(factor.noise, factor.root.shape[1])[:, None]

    def log_density(self, deviation: Float[Array, "b subject"]) -> Float[Array, " subject"]:
        squares = (deviation * jnp.linalg.solve(self.matrix, deviation)).sum(0)
        return -(squares + jnp.linalg.slogdet(self.matrix)[1] + len(deviation) * np.log(2 * np.pi)) / 2


class FactorCovariance(eqx.Module):
    """`loadings @ loadings' + diag(own)`, at a cost that is linear in the effects.

    Given the common factors, a Gaussian factor's blocks are independent, if no effect is in two of them.
    """

    loadings: Float[Array, "b rank"]
    own: Float[Array, " b"]

    def times(self, vectors: Float[Array, "k b subject"]) -> Float[Array, "k b subject"]:
        common = jnp.einsum("br,kbs->krs", self.loadings, vectors)
        return jnp.einsum("br,krs->kbs", self.loadings, common) + self.own[:, None] * vectors

    def log_density(self, deviation: Float[Array, "b subject"]) -> Float[Array, " subject"]:
        return DenseCovariance(self.loadings @ self.loadings.T + jnp.diag(self.own)).log_density(deviation)

    def by_block(self, factor: GaussianFactor) -> Float[Array, "effect effect block*subject"]:
        """The covariance of each block's residuals, given the common factors."""
        root, own = factor.root.transpose(1, 2, 0, 3), apply(factor.selection, self.own).T[..., None]
        noise = identity(len(root))[..., None] * factor.noise[:, None]
        return ((root[:, None] * (root * own)).sum(2) + noise).reshape(len(root), len(root), -1)

    def condition(
        self,
        mean: Float[Array, "b subject"],
        factor: GaussianFactor | None,
        projection: Float[Array, "u b subject"],
    ) -> Conditional:
        assert factor is not None, "Only Gaussian markers make this form worth having."
        prior = _prior(mean, projection, self.own[:, None] * projection)
        residual = factor.residual - factor.observe(mean[None])[0]
        blocks, effects, subjects = residual.shape
        vectors = jnp.concatenate([residual.swapaxes(0, 1)[None], factor.root.transpose(2, 1, 0, 3)])
        found = inverse_products(self.by_block(factor), vectors.reshape(1 + effects, effects, -1))
        products, log_determinants = (each.reshape(*each.shape[:-1], blocks, subjects) for each in found)
        shift, precision = products[0, 1:], products[1:, 1:]
        loadings = apply(factor.selection, self.loadings)
        cross = apply(factor.selection, transpose(projection * self.own[:, None])).transpose(2, 1, 0, 3)
        pulled = (cross[:, None] * precision).sum(2)

        # What each block says of the common factors. These products are over all subjects at once.
        pairs = loadings[:, :, None, :, None] * loadings[:, None, :, None]
        common = jnp.einsum("mefkl,efms->kls", pairs, precision) + identity(loadings.shape[-1])
        vectors = jnp.einsum("mek,vems->vks", loadings, jnp.concatenate([shift[None], -pulled]))
        vectors = vectors.at[1:].add(jnp.einsum("bk,ubs->uks", self.loadings, projection))
        shared, log_determinant = inverse_products(common, vectors)
        deviance = sum_rows(products[0, 0] + log_determinants) - shared[0, 0] + log_determinant
        return Conditional(
            factor.constant - deviance / 2,
            prior.mean + sum_rows((cross * shift).sum(1)) + shared[0, 1:],
            prior.covariance - sum_rows((cross[:, None] * pulled).sum(2)) + shared[1:, 1:],
            prior.resolution,
        )


class Component(eqx.Module):
    """One Gaussian in the mixture. Normal random effects are a single component of weight one."""

    log_weight: Float[Array, "#subject"] | float
    mean: Float[Array, "b subject"]
    covariance: DenseCovariance | FactorCovariance
