"""The distribution of a subject's random effects `b`, as a weighted sum of Gaussian components."""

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
    transpose,
)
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


class DenseCovariance(eqx.Module):
    matrix: Float[Array, "b b"]

    def condition(
        self,
        mean: Float[Array, "b subject"],
        factor: GaussianFactor | None,
        projection: Float[Array, "u b subject"],
    ) -> Conditional:
        cross = jnp.einsum("ab,ubs->uas", self.matrix, projection)
        prior_mean, prior = matvec(projection, mean), matmul(projection, transpose(cross))
        resolution = 100 * jnp.finfo(prior.dtype).eps * diagonal(prior) + np.finfo(float).eps ** 2
        if factor is None or factor.residual.size == 0:
            log_evidence = jnp.zeros(mean.shape[-1]) if factor is None else factor.constant
            return Conditional(log_evidence, prior_mean, prior, resolution)

        size, subjects = factor.root.shape[0] * factor.root.shape[1], mean.shape[-1]
        selected = jnp.einsum("mea,ab,nfb->menf", factor.selection, self.matrix, factor.selection)
        half = (
            (selected[:, :, :, None, :, None] * factor.root)
            .sum(4)
            .reshape(*selected.shape[:2], size, subjects)
        )
        marginal = (factor.root[:, :, :, None] * half[:, None]).sum(2).reshape(size, size, subjects)
        marginal += identity(size) * jnp.repeat(factor.noise, factor.root.shape[1])[:, None]

        cross = jnp.broadcast_to(cross, (*cross.shape[:2], subjects))
        seen = factor.observe(jnp.concatenate([mean[None], cross]))
        vectors = jnp.concatenate([factor.residual - seen[:1], seen[1:]]).reshape(-1, size, subjects)
        products, log_determinant = inverse_products(marginal, vectors)
        log_evidence = factor.constant - (products[0, 0] + log_determinant) / 2
        return Conditional(log_evidence, prior_mean + products[0, 1:], prior - products[1:, 1:], resolution)

    def log_density(self, deviation: Float[Array, "b subject"]) -> Float[Array, " subject"]:
        squares = (deviation * jnp.linalg.solve(self.matrix, deviation)).sum(0)
        return -(squares + jnp.linalg.slogdet(self.matrix)[1] + len(deviation) * np.log(2 * np.pi)) / 2


class Component(eqx.Module):
    """One Gaussian in the mixture. Normal random effects are a single component of weight one."""

    log_weight: Float[Array, "#subject"] | float
    mean: Float[Array, "b subject"]
    covariance: DenseCovariance
