"""Hazards whose Gaussian stand-in is fitted again at each value of the parameters.

An event that reads a frailty can all but determine it. A parabola that was frozen at the mode then misplaces
each subject as the coefficient moves, and a sampler has to drag them all along.
"""

from __future__ import annotations

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Float

from jmjax.kernels.arrays import Array, cholesky, matmul, matvec, transpose

TINY, PASSES = 1e-12, 2


class Rates(eqx.Module):
    """Each event accrues `expected * exp(x)`, for `x = offset + loading @ u`."""

    expected: Float[Array, "event subject"]
    offset: Float[Array, "event subject"]
    loading: Float[Array, "event u subject"]

    @classmethod
    def of(cls, expected: Float[Array, "event subject"], rows: Float[Array, "event u+1 subject"]) -> "Rates":
        """`rows` give `x` in standard errors."""
        rows = rows / jnp.sqrt(expected + TINY)[:, None]
        return cls(expected, rows[:, -1], rows[:, :-1])

    def substitute(self, mean: Float[Array, "u subject"], spread: Float[Array, "u u subject"]) -> "Rates":
        return Rates(self.expected, self.offset + matvec(self.loading, mean), matmul(self.loading, spread))

    def refit(
        self, precision: Float[Array, "u u subject"], shift: Float[Array, "u subject"]
    ) -> tuple[Float[Array, "u u subject"], Float[Array, "u subject"]]:
        """A normal that has each `exp(x)` as its parabola at 0 gets the variational one instead."""
        whiten, old = cholesky(precision)[1], self.expected
        whitened = matmul(self.loading, transpose(whiten))
        mean, variance = self.offset + matvec(whitened, matvec(whiten, shift)), (whitened**2).sum(1)
        # Without this event's parabola.
        variance = variance / jnp.maximum(1 - old * variance, 1e-6) + TINY
        level = jnp.log(variance * old + TINY**2)
        mean += variance * old * (1 + mean)
        gain = _lambert_of_exp(mean + level)
        for _ in range(PASSES):
            gain = _lambert_of_exp(mean + level + variance / (1 + gain) / 2)
        new, centre = gain / variance, jnp.log(gain + TINY**2) - level - variance / (1 + gain) / 2
        across = transpose(self.loading)
        return (
            precision + matmul(across, self.loading * (new - old)[:, None]),
            shift + matvec(across, old - new * (1 - centre) - (new - old) * self.offset),
        )


def _lambert_of_exp(y: Float[Array, "*any"]) -> Float[Array, "*any"]:
    """The root of `w + log(w) = y`, to 2% (Winitzki 2003)."""
    rough = jax.nn.softplus(y)
    return rough * (1 - jnp.log1p(rough) / (2 + rough))
