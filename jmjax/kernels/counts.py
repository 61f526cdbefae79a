"""The chance of what checks found of a recurrent event, given the effects."""

from __future__ import annotations

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jmjax.kernels.arrays import Array
from jmjax.kernels.baselines.discrete import log_chance
from jmjax.kernels.special import at_least

# The log of no chance.
NEVER = -1e30


class Checks(eqx.Module):
    """A *window* runs from one check to the next, which found some."""

    # At each window's last piece: how many it held or, unless they were `counted`, 1 for any.
    found: Float[Array, "piece subject"]
    counted: bool = eqx.field(static=True)
    # If counts are not Poisson, each piece comes once for each number that there may have been so far in its
    # window, in rising order. This has a 1 at that number.
    levels: Float[Array, "piece level subject"] | None = None

    def log_poisson(self, accrued: Float[Array, "piece subject"]) -> Float[Array, " subject"]:
        closes = self.found > 0

        def step(total: Array, piece: tuple[Array, Array]) -> tuple[Array, Array]:
            return jnp.where(piece[1], 0.0, total + piece[0]), total + piece[0]

        within = jax.lax.scan(step, jnp.zeros_like(accrued[0]), (accrued, closes), unroll=12)[1]
        within = jnp.where(closes, at_least(within, 1e-100), 1.0)
        if not self.counted:
            return (self.found * log_chance(within)).sum(0)
        return (self.found * jnp.log(within) - closes * within - jax.lax.lgamma(self.found + 1)).sum(0)

    def log_births(
        self, accrued: Float[Array, "piece node subject"], partial_sums: Float[Array, "node node"] | None
    ) -> Float[Array, " subject"]:
        """By the forward equations of a birth process. With no `partial_sums`, a piece is one period."""
        assert self.levels is not None
        first = jnp.where(np.arange(self.levels.shape[1])[:, None] == 0, 0.0, NEVER) + 0 * accrued[0, 0]

        def step(carried: tuple[Array, ...], piece: tuple[Array, ...]) -> tuple[tuple[Array, ...], Array]:
            (chances, log_inflow, inflow), (own, level, closes) = carried, piece
            before, log_inflow = (level * chances).sum(0), jnp.where(level[0] > 0, NEVER, log_inflow)
            if partial_sums is None:
                after = jnp.logaddexp(before - own.sum(0), log_inflow[0])
                outflow = jnp.broadcast_to(before + log_chance(own.sum(0)), own.shape), inflow
            else:
                so_far = (partial_sums[..., None] * own).sum(1)
                top = jax.lax.stop_gradient(jnp.maximum(before, (log_inflow + so_far).max(0)))
                arrived = (partial_sums[..., None] * (inflow * jnp.exp(log_inflow + so_far - top))).sum(1)
                # The chance of this level at each node, over that of staying in it until then.
                held = jnp.exp(before - top) + arrived
                last = at_least(held[-1], 1e-60)
                outflow = top + jnp.log(last) - so_far, (held / last).clip(-1e3, 1e3) * own
                after = outflow[0][-1]
            chances = jnp.where(closes, first, jnp.where(level > 0, after, chances))
            return (chances, *outflow), jnp.where(closes, after, 0.0)

        none = jnp.zeros_like(accrued[0])
        return jax.lax.scan(step, (first, none, none), (accrued, self.levels, self.found > 0))[1].sum(0)


def partial_sums(nodes: Float[Array, " node"], weights: Float[Array, " node"]) -> Float[Array, "node node"]:
    """From each Gauss-Legendre node's share of an integral on [0, 1], to the integral up to each node."""
    x, count = 2 * nodes - 1, (weights > 0).sum()
    legendre = [jnp.ones_like(x), x]
    for m in range(1, len(x) - 1):
        legendre.append(((2 * m + 1) * x * legendre[m] - m * legendre[m - 1]) / (m + 1))
    values = jnp.stack(legendre)
    integrals = (values[2:] - values[:-2]) / 2 * (np.arange(1, len(values) - 1) < count)[:, None]
    return nodes[:, None] + (integrals[..., None] * values[1:-1, None]).sum(0)
