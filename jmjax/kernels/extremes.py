"""The greatest or least of what a hazard reads from each of a subject's clusters."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from jmjax.kernels.arrays import namespace
from jmjax.kernels.bends import AtNodes, Bend

# In derivatives, clusters share the lead within about this much of their usual deviation from the subject.
ROUNDING = 0.15


class Extreme(Bend):
    """Its value is exact. Its derivative is rounded, or differences of gradients would jump with the lead."""

    values: tuple[Bend, ...]
    # For each cluster but the first, 1 once it has been seen and 0 until then.
    seen: tuple[Bend, ...]
    # The same reading with no cluster's effects.
    centre: Bend
    sign: int = eqx.field(static=True)
    # The mean stands in for it where a smooth function is needed.
    as_mean: bool = eqx.field(static=True, default=False)

    def __call__(self, readings: tuple[AtNodes, ...]) -> AtNodes:
        values, seen = (tuple(each(readings) for each in own) for own in (self.values, self.seen))
        if self.as_mean:
            return _mean(values, seen)
        greatest = _greatest if namespace(*values) is jnp else _greatest.fun
        return self.sign * greatest(
            tuple(self.sign * value for value in values), seen, self.sign * self.centre(readings)
        )


def _mean(values: tuple[AtNodes, ...], seen: tuple[AtNodes, ...]) -> AtNodes:
    return (values[0] + sum(value * own for value, own in zip(values[1:], seen, strict=True))) / (
        1 + sum(seen)
    )


@jax.custom_jvp
def _greatest(values: tuple[AtNodes, ...], seen: tuple[AtNodes, ...], centre: AtNodes) -> AtNodes:
    xp, top = namespace(*values), values[0]
    for value, own in zip(values[1:], seen, strict=True):
        top = xp.where((own > 0) & (value > top), value, top)
    return top


@_greatest.defjvp
def _greatest_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[AtNodes, AtNodes]:
    (values, seen, centre), top = primals, _greatest(*primals)
    squares = _mean(tuple((value - centre) ** 2 for value in values), seen)
    sharpness = jax.lax.stop_gradient(jax.lax.rsqrt(ROUNDING**2 * squares + jnp.finfo(top.dtype).tiny ** 0.5))
    shares = [
        own * jnp.exp(jnp.minimum(value - top, 0.0) * sharpness)
        for value, own in zip(values, (1.0, *seen), strict=True)
    ]
    return top, sum(share * change for share, change in zip(shares, tangents[0], strict=True)) / sum(shares)


def _is_extreme(node: Any) -> bool:
    return isinstance(node, Extreme) and not node.as_mean


def has_extremes(tree: Any) -> bool:
    return any(map(_is_extreme, jax.tree.leaves(tree, is_leaf=_is_extreme)))


def without_corners(tree: Any) -> Any:
    """For placing nodes, which needs a smooth function and only a rough one."""
    return jax.tree.map(
        lambda node: replace(node, as_mean=True) if _is_extreme(node) else node, tree, is_leaf=_is_extreme
    )
