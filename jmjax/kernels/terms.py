"""The two things that a part of the model can contribute to a subject's likelihood."""

from __future__ import annotations

import abc
from dataclasses import replace
from typing import TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Float

from jmjax.kernels.arrays import Array, combine, gram, matmul, matvec, sum_rows
from jmjax.kernels.extremes import has_extremes, without_corners
from jmjax.kernels.sparse import apply
from jmjax.kernels.structured import block_diagonal


class GaussianFactor(eqx.Module):
    """A likelihood that is Gaussian in `b`, as one pseudo-observation per random effect.

    Within each block, `residual ~ Normal(root @ effects, noise)`, where `effects = selection @ b`. This
    square-root form of precision and shift needs no inverse of the covariance, which may be singular.
    """

    selection: Float[Array, "block effect b"]
    root: Float[Array, "block effect effect subject"]
    residual: Float[Array, "block effect subject"]
    noise: Float[Array, " block"]
    # Everything in the log density but -(residual**2 / noise + log(noise)) / 2.
    constant: Float[Array, " subject"]

    def observe(self, b: Float[Array, "k b subject"]) -> Float[Array, "k block effect subject"]:
        effects = jnp.moveaxis(apply(self.selection, b.swapaxes(0, 1)), 2, 0)
        return (self.root * effects[:, :, None]).sum(3)

    def log_density(self, b: Float[Array, "b subject"]) -> Float[Array, " subject"]:
        noise = self.noise[:, None, None]
        misfit = (self.residual - self.observe(b[None])[0]) ** 2 / noise + jnp.log(noise)
        return self.constant - misfit.sum((0, 1)) / 2

    def times(self, other: "GaussianFactor") -> "GaussianFactor":
        first, second = (
            (self, other) if self.root.shape[1] == other.root.shape[1] else (self._whole(), other._whole())
        )
        constant = first.constant + second.constant
        if first.root.shape[1] == second.root.shape[1]:
            parts = zip(jax.tree.leaves(first)[:-1], jax.tree.leaves(second)[:-1], strict=True)
            selection, root, residual, noise = map(jnp.concatenate, parts)
            return GaussianFactor(selection, root, residual, noise, constant)
        root = block_diagonal(*(jnp.moveaxis(each.root, -1, 0) for each in (first, second)))
        selection = jnp.concatenate([first.selection, second.selection], 1)
        residual = jnp.concatenate([first.residual, second.residual], 1)
        return GaussianFactor(selection, jnp.moveaxis(root, 0, -1), residual, first.noise, constant)

    def _whole(self) -> "GaussianFactor":
        """As one block, whose noise is 1."""
        blocks, effects, subjects = self.residual.shape
        size, scale = blocks * effects, self.noise[:, None, None] ** -0.5
        root = (self.root * scale[..., None])[:, :, None] * jnp.eye(blocks)[:, None, :, None, None]
        return GaussianFactor(
            self.selection.reshape(1, size, self.selection.shape[-1]),
            root.reshape(1, size, size, subjects),
            (self.residual * scale).reshape(1, size, subjects),
            jnp.ones(1),
            self.constant - effects * jnp.log(self.noise).sum() / 2,
        )


class RowDensity(eqx.Module):
    @property
    def concave(self) -> bool:
        return True

    @abc.abstractmethod
    def __call__(self, predictor: Float[Array, "*node row subject"]) -> Float[Array, "*node row subject"]: ...


Expansion: TypeAlias = tuple[Float[Array, " subject"], Float[Array, "u subject"], Float[Array, "u u subject"]]


class Term(eqx.Module):
    """A likelihood left for numerical integration. All that moves with the parameters has subjects last."""

    @property
    def concave(self) -> bool:
        return False

    @property
    @abc.abstractmethod
    def zero(self) -> Float[Array, "u subject"]: ...

    @abc.abstractmethod
    def log_density(self, u: Float[Array, "*node u subject"]) -> Float[Array, "*node subject"]: ...

    @abc.abstractmethod
    def substitute(self, centre: Float[Array, "u subject"], root: Float[Array, "u z subject"]) -> "Term":
        """The same term as a function of `z`, where `u = centre + root @ z`."""

    @abc.abstractmethod
    def expand(self, u: Float[Array, "u subject"]) -> Expansion:
        """The log density with its gradient and Hessian."""


class NumericalTerm(Term):
    """A sum over rows of `density(offset + loading @ u)`."""

    offset: Float[Array, "row subject"]
    loading: Float[Array, "u row subject"]
    density: RowDensity

    @property
    def concave(self) -> bool:
        return self.density.concave

    @property
    def zero(self) -> Float[Array, "u subject"]:
        return jnp.zeros_like(self.loading[:, 0])

    def predictor(self, u: Float[Array, "*node u subject"]) -> Float[Array, "*node row subject"]:
        return self.offset + (self.loading * u[..., None, :]).sum(-3)

    def log_density(self, u: Float[Array, "*node u subject"]) -> Float[Array, "*node subject"]:
        return sum_rows(self.density(self.predictor(u)))

    def substitute(
        self, centre: Float[Array, "u subject"], root: Float[Array, "u z subject"]
    ) -> "NumericalTerm":
        return NumericalTerm(self.predictor(centre), combine(self.loading, root), self.density)

    def derivatives(self, predictor: Float[Array, "row subject"]) -> tuple[Array, Array, Array]:
        """Each row's density, with its first two derivatives."""
        ones = jnp.ones_like(predictor)
        (value, first), (_, second) = jax.jvp(
            lambda at: jax.jvp(self.density, (at,), (ones,)), (predictor,), (ones,)
        )
        return value, first, second

    def expand(self, u: Float[Array, "u subject"]) -> Expansion:
        value, first, second = self.derivatives(self.predictor(u))
        return sum_rows(value), sum_rows(self.loading * first), gram(self.loading, second)


class Density(eqx.Module):
    @abc.abstractmethod
    def log_density(self, u: Float[Array, "u #subject"]) -> Float[Array, " subject"]: ...

    def roughly(self) -> "Density":
        """One that is quicker, and near enough to place a rule's nodes by."""
        return self


class CoupledTerm(Term):
    """Any smooth density of `centre + root @ u`: not a sum over rows, or not of a linear predictor."""

    density: Density
    centre: Float[Array, "u subject"] | None = None
    root: Float[Array, "u z subject"] | None = None

    @property
    def zero(self) -> Float[Array, "u subject"]:
        assert self.root is not None, "Modes are found in standardised effects."
        return jnp.zeros_like(self.root[0])

    def _moved(self, z: Float[Array, "z #subject"]) -> Float[Array, "u #subject"]:
        return z if self.root is None else self.centre + matvec(self.root, z)

    def log_density(self, u: Float[Array, "*node u subject"]) -> Float[Array, "*node subject"]:
        return self.density.log_density(self._moved(u)) if u.ndim == 2 else jax.vmap(self.log_density)(u)

    def substitute(self, centre: Float[Array, "u subject"], root: Float[Array, "u z subject"]) -> Term:
        return CoupledTerm(
            self.density, self._moved(centre), root if self.root is None else matmul(self.root, root)
        )

    def expand(self, u: Float[Array, "u subject"]) -> Expansion:
        smooth = replace(self, density=self.density.roughly())
        smooth = without_corners(smooth) if has_extremes(smooth) else smooth

        def with_gradient(u: Array) -> tuple[Array, Array]:
            value, pull_back = jax.vjp(smooth.log_density, u)
            return pull_back(jnp.ones_like(value))[0], value

        def along(axis: Array) -> tuple[Array, Array, Array]:
            return jax.jvp(with_gradient, (u,), (axis[:, None] * jnp.ones_like(u),), has_aux=True)

        gradient, hessian, value = jax.vmap(along, out_axes=(None, 0, None))(jnp.eye(len(u), dtype=u.dtype))
        return value, gradient, hessian


class Alternatives(Density):
    """A weighted sum of likelihoods, one for each time at which an unseen event may have happened."""

    log_weights: Float[Array, "alternative subject"]
    # Each leaf has the alternatives first.
    terms: tuple[Term, ...]

    def each(self, u: Float[Array, "u #subject"]) -> Float[Array, "alternative subject"]:
        return self.log_weights + jax.vmap(lambda terms: sum(term.log_density(u) for term in terms))(
            self.terms
        )

    def log_density(self, u: Float[Array, "u #subject"]) -> Float[Array, " subject"]:
        return jax.nn.logsumexp(self.each(u), 0)
