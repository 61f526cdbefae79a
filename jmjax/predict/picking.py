"""Which random effects a forecast draws, and which of them jointly.

A marker's own distribution needs only the effects that it reads. Drawing all together costs their cube.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jmjax.data.design import Dataset
from jmjax.data.factored import has_many_effects
from jmjax.data.markers import MarkerDesign
from jmjax.kernels.arrays import Array
from jmjax.kernels.joint import JointKernel

# Under common factors, the effects in one set. Larger sets are fewer, but each costs its size cubed.
IN_A_SET = 12

# The mean of `u` and then some effects, and a lower triangular root of their covariance.
Moments = tuple[Float[Array, "row subject"], Float[Array, "row axis subject"]]


class Picked(eqx.Module):
    """Each set's draws are right beside `u`, but not beside another set's. Effects in none are zero."""

    # Padded with one past the last effect.
    sets: Int[Array, "set member"]
    # Each effect's place among all the members, or one past them.
    place: Int[Array, " b"]

    @classmethod
    def of(cls, dataset: Dataset, markers: Sequence[MarkerDesign] | None, factored: bool) -> "Picked":
        """For these markers one at a time, or with None for anything."""
        layout = dataset.design.layout
        size = len(layout.effects)
        sets = [list(range(size))]
        if markers is not None and has_many_effects(size) and not dataset.every_series:
            read = {m.name: sorted({k for own in m.sums for k in layout.effects_in(own)}) for m in markers}
            sets = [sorted(set().union(*read.values()))]
            # A whole covariance would be inverted again for each set.
            if factored and len(sets[0]) == sum(map(len, read.values())):
                sets = _packed(list(read.values()))
        width = max(map(len, sets))
        padded = np.array([own + [size] * (width - len(own)) for own in sets], np.int32)
        place = np.full(size + 1, padded.size, np.int32)
        place[padded.ravel()] = np.arange(padded.size)
        return cls(padded, place[:-1])

    @property
    def axes(self) -> int:
        return self.sets.shape[1]

    def reader(self, kernel: JointKernel, *_: object) -> Callable[[Array, Array], Array]:
        """The effects themselves, which are drawn after `u`."""
        return lambda drawn, _: drawn[:, kernel.dimension :]

    def moments(self, given: Callable[[Float[Array, "member b"]], Moments], size: int) -> Moments:
        """Of `u`, which has this size, and every effect. `given` takes the rows that pick one set."""

        def of_set(members: Int[Array, " member"]) -> Moments:
            return given(1.0 * (members[:, None] == np.arange(len(self.place))))

        def in_place(each: Float[Array, "set row ..."]) -> Array:
            members = each[:, size:].reshape(self.sets.size, *each.shape[2:])
            zero = jnp.zeros((1, *each.shape[2:]))
            return jnp.concatenate([each[0, :size], jnp.concatenate([members, zero])[self.place]])

        if self.sets.shape == (1, len(self.place)):
            return given(np.eye(self.axes))
        means, roots = jax.lax.map(of_set, self.sets)
        return in_place(means), in_place(roots)


def _packed(each: list[list[int]]) -> list[list[int]]:
    sets: list[list[int]] = [[]]
    for own in each:
        if sets[-1] and len(sets[-1]) + len(own) > IN_A_SET:
            sets.append([])
        sets[-1] += own
    return sets
