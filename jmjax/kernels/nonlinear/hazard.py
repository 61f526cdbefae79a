"""The likelihood of a hazard with nonlinear terms, laid out so that its gradient vectorises.

The gradient in each of their parameters is a sum over the nodes of time, and XLA's CPU backend vectorises
only a short sum. So the nodes are dealt into groups, each with a copy of what is the same at all times.
"""

from __future__ import annotations

from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Float

from jmjax.kernels.arrays import Array, repeated
from jmjax.kernels.bends import AtNodes, Bend, Spline
from jmjax.kernels.intensity import Effects, Intensity, Linear, Reading, bent
from jmjax.kernels.terms import Density
from jmjax.runtime.fusing import in_one_piece

GROUP = 8


def suits_groups(intensity: Intensity) -> bool:
    """Whether its likelihood is a plain sum over its nodes."""
    plain = not (
        intensity.warps
        or intensity.link
        or intensity.signed
        or any(each.frailty for each in intensity.readings)
    )
    return plain and not any(isinstance(b, Spline) for _, b in intensity.bends)


class InGroups(Density):
    # Each leaf has the groups first.
    parts: tuple[Linear, tuple[Reading, ...], tuple[AtNodes, ...], AtNodes, AtNodes]
    bends: tuple[Bend, ...]
    # XLA cannot see that these are 1, so it does not join the sums on either side of them.
    ones: Float[Array, "group subject"]

    @classmethod
    def of(cls, intensity: Intensity, events: Float[Array, "piece node subject"]) -> "InGroups":
        shape = intensity.exposure.shape
        rows = shape[0] * shape[1]
        count = -(-rows // GROUP)
        size = -(-rows // count)

        def deal(values: Array, padding: str = "edge") -> Array:
            *leading, pieces, nodes, subjects = values.shape
            if pieces * nodes == 1:
                return jnp.broadcast_to(values, (count, *values.shape))
            flat = jnp.broadcast_to(values, (*leading, *shape)).reshape(*leading, rows, subjects)
            flat = jnp.pad(flat, [(0, 0)] * len(leading) + [(0, count * size - rows), (0, 0)], padding)
            return jnp.moveaxis(flat.reshape(*leading, count, 1, size, subjects), -4, 0)

        weights, bends = zip(*intensity.bends, strict=True)
        dealt = jax.tree.map(deal, (intensity.linear, intensity.readings, weights))
        exposure, events = deal(intensity.exposure, "constant"), deal(events, "constant")
        return cls((*dealt, exposure, events), bends, 1 + 0 * jax.lax.stop_gradient(events[:, 0, 0]))

    def log_density(self, u: Effects) -> Float[Array, " subject"]:
        def of_group(ones: Array, parts: tuple) -> Array:
            (linear, readings, weights, exposure, events), own = parts, ones * u
            # Spread once for all that read it, its gradient is a single sum over the nodes.
            spread = repeated(own[:, None, None], -2, exposure.shape[1])

            def read(linear: Linear) -> Linear:
                if not len(linear.loading) or linear.loading.shape[2] == 1:
                    return linear
                return Linear(linear.offset + (linear.loading * spread).sum(0), linear.loading[:0])

            readings = tuple(replace(each, linear=read(each.linear)) for each in readings)
            log_rate = bent(read(linear)(own), readings, zip(weights, self.bends, strict=True), own)
            return ones * (events * log_rate - exposure * jnp.exp(log_rate)).sum((0, 1))

        return in_one_piece(jax.vmap(of_group))(self.ones, self.parts).sum(0)
