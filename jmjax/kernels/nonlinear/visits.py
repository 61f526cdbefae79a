"""A nonlinear marker's likelihood, with a curvature that Newton's steps can rely on."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Float

from jmjax.kernels.arrays import Array, cholesky, diagonal, identity, matmul, sum_rows, transpose
from jmjax.kernels.families import Family
from jmjax.kernels.nonlinear.trees import Located
from jmjax.kernels.terms import CoupledTerm, Density, Expansion, Term

# The share of the Gauss-Newton curvature that the residuals may take away.
MOST_LOST = 0.75


class CurveVisits(Density):
    family: Family
    response: Float[Array, "marker visit subject"]
    observed: Float[Array, "marker visit subject"]
    sums: tuple[Callable[[Array], Float[Array, "marker #visit subject"]], ...]
    located: Located

    def predictors(self, u: Float[Array, "u #subject"]) -> list[Float[Array, "marker #visit subject"]]:
        return self.located([each(u) for each in self.sums])

    def by_visit(self, *predictors: Array) -> Float[Array, "marker visit subject"]:
        return self.observed * self.family.log_kernel(self.response, *predictors)

    def log_density(self, u: Float[Array, "u #subject"]) -> Float[Array, " subject"]:
        return sum_rows(self.by_visit(*self.predictors(u)).reshape(-1, self.observed.shape[-1]))


class CurveTerm(CoupledTerm):
    """Away from a subject's mode the Hessian is far from definite, so it leans on Gauss-Newton's there."""

    density: CurveVisits

    def substitute(self, centre: Float[Array, "u subject"], root: Float[Array, "u z subject"]) -> Term:
        return CurveTerm(**vars(super().substitute(centre, root)))

    def expand(self, u: Float[Array, "u subject"]) -> Expansion:
        value, gradient, hessian = super().expand(u)
        held, at = jax.lax.stop_gradient((self, u))
        outer = held._gauss_newton(at)
        if self.root is None:
            return value, gradient, -outer
        whiten = cholesky(identity(len(u)) + outer)[1]
        lost = matmul(whiten, matmul(jax.lax.stop_gradient(hessian) + outer, transpose(whiten)))
        share = MOST_LOST / jnp.maximum(_most_eigenvalue(lost), MOST_LOST)
        return value, gradient, share * (hessian + outer) - outer

    def _gauss_newton(self, u: Float[Array, "u subject"]) -> Float[Array, "u u subject"]:
        def along(axis: Array) -> tuple[list[Array], list[Array]]:
            return jax.jvp(lambda z: self.density.predictors(self._moved(z)), (u,), (axis[:, None] + 0 * u,))

        axes = jnp.eye(len(u), dtype=u.dtype)
        (location, *others), (slopes, *_) = jax.vmap(along, out_axes=(None, 0))(axes)
        score = jax.grad(lambda at: self.density.by_visit(at, *others).sum())
        weights = jnp.maximum(-jax.jvp(score, (location,), (jnp.ones_like(location),))[1], 0.0)
        return (slopes[:, None] * slopes * weights).sum((2, 3))


def _most_eigenvalue(matrix: Float[Array, "n n subject"]) -> Float[Array, " subject"]:
    """A bound from its traces, which is exact for two rows."""
    size, mean = len(matrix), diagonal(matrix).mean(0)
    return mean + jnp.sqrt((size - 1) * jnp.maximum((matrix**2).sum((0, 1)) / size - mean**2, 0.0))
