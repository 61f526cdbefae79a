"""Each subject's Gaussian approximation: the mode and curvature of `N(z; 0, I) * exp(terms(z))`."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Float

from jmjax.kernels.arrays import Array, cholesky, identity, matmul, matvec, sweep, transpose
from jmjax.kernels.special import is_single
from jmjax.kernels.terms import Term
from jmjax.runtime.fusing import in_one_piece

MAX_STEPS = 200
# Where a term curves upwards, steps and nodes are scaled as if this much of the prior's curvature were left.
LEAST_CURVATURE = 0.1


def expand(
    terms: tuple[Term, ...], z: Float[Array, "u subject"]
) -> tuple[Float[Array, " subject"], Float[Array, "u subject"], Float[Array, "u u subject"]]:
    """The log integrand, its gradient, and its curvature (minus the Hessian)."""
    values, gradients, hessians = zip(*(term.expand(z) for term in terms), strict=True)
    curvature = identity(len(z)) - sum(hessians)
    if not all(term.concave for term in terms):
        root = cholesky(curvature, jnp.full_like(z, LEAST_CURVATURE))[0]
        curvature = matmul(root, transpose(root))
    return sum(values) - (z**2).sum(0) / 2, sum(gradients) - z, curvature


@jax.custom_jvp
def find_mode(terms: tuple[Term, ...]) -> Float[Array, "u subject"]:
    return climb(terms, terms[0].zero)


def climb(terms: tuple[Term, ...], start: Float[Array, "u subject"]) -> Float[Array, "u subject"]:
    """Newton steps, cut back for any subject whose last one went downhill."""
    zero = terms[0].zero
    # Convergence is quadratic, so the step that follows leaves an error near rounding.
    tolerance = jnp.sqrt(jnp.finfo(zero.dtype).eps) / 100
    # A step that promises less than this is taken on trust, since rounding may hide its gain.
    sure = 1e-2 if is_single(zero) else 1e-4

    def unfinished(state: tuple[Array, ...]) -> Array:
        *_, gain, count = state
        return (gain > tolerance).any() & (count < MAX_STEPS)

    def improve(state: tuple[Array, ...]) -> tuple[Array, ...]:
        z, best, step, gain, count = state
        value, gradient, curvature = expand(terms, z + step)
        newton = matvec(sweep(curvature)[0], gradient)
        uphill = (value >= best) | (gain < sure)
        return (
            jnp.where(uphill, z + step, z),
            jnp.where(uphill, value, best),
            jnp.where(uphill, newton, step / 4),
            jnp.where(uphill, (newton * gradient).sum(0), gain / 4),
            count + 1,
        )

    lowest = jnp.full(zero.shape[-1], -jnp.inf, zero.dtype)
    first = (start, lowest, zero, jnp.ones_like(lowest), 0)
    z, _, step, *_ = in_one_piece(lambda: jax.lax.while_loop(unfinished, improve, first))()
    return z + step


@find_mode.defjvp
def _find_mode_jvp(primals: tuple[Any], tangents: tuple[Any]) -> tuple[Array, Array]:
    mode = find_mode(*primals)
    (_, _, curvature), (_, moved, _) = jax.jvp(lambda terms: expand(terms, mode), primals, tangents)
    return mode, matvec(sweep(curvature)[0], moved)
