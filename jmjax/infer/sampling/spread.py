"""The sampler on several devices: each has some chunks with their effects, and a copy of all else.

Every device runs the whole of NUTS on its part of the position, and they exchange only sums: a gradient in
the parameters, and a few numbers for each step. The host holds the effects of its own devices alone, one
device's after another's.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jmjax.infer.sampling.target import Target
from jmjax.kernels.arrays import Array
from jmjax.runtime.compilation import on_device
from jmjax.runtime.devices import AXIS, placement
from jmjax.runtime.precision import float64

# The fields, of a state, a metric or moments, whose last axis ends in the effects.
WITH_EFFECTS = {"position", "gradient", "centre", "diagonal", "sums", "squares"}


@dataclass(frozen=True)
class Spread:
    """On several devices, each array gains a first axis for them. On one, nothing changes."""

    mesh: Mesh | None
    # How many of a position's numbers are effects, on each device.
    effects: int

    @classmethod
    def of(cls, target: Target) -> "Spread":
        where = placement()
        effects = (target.size - target.head) // len(where.devices)
        return cls(where.mesh if where.mesh.size > 1 else None, effects)

    def mapped(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Its last argument is the target."""
        return _Mapped(function, self.mesh) if self.mesh else function

    def shapes(self, *arguments: Any) -> tuple[Any, ...]:
        """For compiling a mapped function."""
        if (mesh := self.mesh) is None:
            return arguments

        def like(path: Any, leaf: Array) -> Any:
            shape = (mesh.size, *self._parts(path, leaf)[0].shape)
            return jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=NamedSharding(mesh, PartitionSpec(AXIS)))

        return tuple(jax.tree.map_with_path(like, tree) for tree in arguments)

    def send(self, tree: Any) -> list[Any]:
        """Its leaves, as arguments of a mapped function."""
        if (mesh := self.mesh) is None:
            return on_device(tree)

        def placed(path: Any, leaf: Array) -> Any:
            parts = self._parts(path, np.asarray(leaf))
            shards = jax.device_put([part[None] for part in parts], mesh.local_devices)
            sharding = NamedSharding(mesh, PartitionSpec(AXIS))
            return jax.make_array_from_single_device_arrays((mesh.size, *parts[0].shape), sharding, shards)

        with float64():
            return [placed(*each) for each in jax.tree.leaves_with_path(tree)]

    def receive(self, tree: Any) -> Any:
        """A mapped function's result, on the host."""
        if (mesh := self.mesh) is None:
            return jax.device_get(tree)

        def joined(path: Any, leaf: Any) -> Array:
            shards = {shard.device: shard.data for shard in leaf.addressable_shards}
            first, *others = (shards[device] for device in mesh.local_devices)
            if path[-1].name not in WITH_EFFECTS:
                return np.asarray(first)[0]
            tails = (np.asarray(each)[..., each.shape[-1] - self.effects :] for each in others)
            return np.concatenate([first, *tails], -1)[0]

        return jax.tree.map_with_path(joined, tree)

    def _parts(self, path: Any, leaf: Array) -> list[Array]:
        """For each of this process's devices."""
        assert self.mesh is not None
        count, (outer, inner) = len(self.mesh.local_devices), (getattr(path[k], "name", "") for k in (0, -1))
        if outer in ("subjects", "divisors"):
            return np.split(leaf, count)
        if outer in ("transport", "kernel", "centres") or inner not in WITH_EFFECTS:
            return [leaf] * count
        head, tail = np.split(leaf, [leaf.shape[-1] - count * self.effects], -1)
        return [np.concatenate([head, own], -1) for own in np.split(tail, count, -1)]


@dataclass(frozen=True)
class _Mapped:
    function: Callable[..., Any]
    mesh: Mesh

    def __call__(self, *arguments: Any) -> Any:
        def on_own(*arguments: Any) -> Any:
            *others, target = jax.tree.map(lambda leaf: leaf[0], arguments)
            return jax.tree.map(lambda leaf: leaf[None], self.function(*others, replace(target, axis=AXIS)))

        each = PartitionSpec(AXIS)
        return jax.shard_map(on_own, mesh=self.mesh, in_specs=each, out_specs=each, check_vma=False)(
            *arguments
        )
