"""A curve as a bend of its inputs, and the association forms that are taken of one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jaxtyping import Float

from jmjax.kernels.arrays import Array, HostModule, namespace
from jmjax.kernels.bends import AtNodes, Bend
from jmjax.kernels.curves import Curve
from jmjax.kernels.host import on_host
from jmjax.kernels.nonlinear.shapes import bent_cable, change_points, exp
from jmjax.kernels.special import slight

# The fewest nodes in an area, and the multiple of `1 / decay` beyond which the past has no weight.
AREA_NODES, FORGOTTEN = 24, 25.0


@dataclass(frozen=True)
class OfScalars:
    """A user's JAX function of numbers, over arrays under NumPy or JAX."""

    function: Callable[..., Array]

    def __call__(self, *arguments: Array, **options: Any) -> Array:
        if namespace(*arguments) is np:
            return on_host(_apply, Call(self, (), tuple(options.items())), arguments)
        return jnp.vectorize(_bounded(functools.partial(self.function, **options)))(
            *(1.0 * x for x in arguments)
        )


def _bounded(function: Callable[..., Array]) -> Callable[..., Array]:
    """With the built-in curves' `exp` in place of JAX's, which would overflow at a distant node."""

    def swapped(step: Any) -> Any:
        if step.primitive is not jax.lax.exp_p:
            return step
        (own,) = jax.make_jaxpr(jax.jit(exp))(step.invars[0].aval).eqns
        return own.replace(invars=step.invars, outvars=step.outvars)

    def call(*numbers: Array) -> Array:
        traced = jax.make_jaxpr(function)(*numbers)
        steps = traced.jaxpr.replace(eqns=[*map(swapped, traced.eqns)])
        return jaxpr_as_fun(ClosedJaxpr(steps, traced.consts))(*numbers)[0]

    return call


def _apply(call: "Call", arguments: tuple[Array, ...]) -> Array:
    return call.function(*arguments, **dict(call.options))


class Call(Bend):
    function: Callable[..., Array] = eqx.field(static=True)
    arguments: tuple[Bend, ...]
    options: tuple[tuple[str, Any], ...] = eqx.field(static=True, default=())

    def __call__(self, readings: tuple[AtNodes, ...]) -> AtNodes:
        return _apply(self, tuple(argument(readings) for argument in self.arguments))


class Located(HostModule):
    """Gives a family its predictors, when the last `inputs` of a marker's sums go through a curve.

    That is added to the first.
    """

    curve: Bend
    inputs: int = eqx.field(static=True)

    def __call__(self, sums: Sequence[Array]) -> list[Array]:
        return [sums[0] + self.curve(tuple(sums[-self.inputs :])), *sums[1 : -self.inputs]]


class OfTime(Bend):
    curve: Curve
    # Which reading is the time.
    clock: int = eqx.field(static=True)

    def __call__(self, readings: tuple[AtNodes, ...]) -> AtNodes:
        # Unused nodes are at time 0, where a logarithm or a root's slope is not finite.
        return self.curve(readings[self.clock] + slight(1e-30, readings[self.clock]))


def reads_curve(tree: Any) -> bool:
    return OfTime in map(type, jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, OfTime)))


class OverTime(Bend):
    """Reads its `inner` curve at other times, with every other reading held."""

    inner: Bend
    clock: int = eqx.field(static=True)

    def at(self, time: Array, readings: tuple[AtNodes, ...]) -> Array:
        return self.inner((*readings[: self.clock], time, *readings[self.clock + 1 :]))


class Derivative(OverTime):
    def __call__(self, readings: tuple[AtNodes, ...]) -> AtNodes:
        if namespace(*readings) is np:
            return on_host(Derivative.__call__, self, readings)
        time = readings[self.clock]
        return jax.jvp(lambda t: self.at(t, readings), (time,), (jnp.ones_like(time),))[1]


class Gain(OverTime):
    """Over as long as the reading `length` says."""

    length: int = eqx.field(static=True)

    def __call__(self, readings: tuple[AtNodes, ...]) -> AtNodes:
        return self.inner(readings) - self.at(readings[self.clock] - readings[self.length], readings)


@functools.cache
def _area_rule(count: int, slots: int) -> Float[Array, "2 node"]:
    """Shares of the way, and weights. They crowd at the start, where a curve is often steep."""
    nodes, weights = np.polynomial.legendre.leggauss(count)
    roots = (nodes + 1) / 2
    return np.array(
        [np.pad(roots**2, (0, slots - count), "edge"), np.pad(roots * weights, (0, slots - count))]
    )


class Accrual(OverTime):
    """The area, or the average, over as long as the reading `length` says."""

    length: int = eqx.field(static=True)
    decay: float = eqx.field(static=True)
    is_average: bool = eqx.field(static=True)
    rule: Float[Array, "2 node"] = eqx.field(default_factory=lambda: _area_rule(AREA_NODES, AREA_NODES))

    def __call__(self, readings: tuple[AtNodes, ...]) -> AtNodes:
        now, length = readings[self.clock], readings[self.length]
        xp, (shares, weights) = namespace(now), self.rule.reshape(2, -1, *[1] * now.ndim)
        if self.decay:
            length = xp.minimum(length, FORGOTTEN / self.decay)
            weights = weights * xp.exp(self.decay * length * (shares - 1))
        total = (weights * self.at(now - length + length * shares, readings)).sum(0)
        return total / weights.sum(0) if self.is_average else total * length


def with_time_rule(bend: Bend, weights: Float[Array, " node"]) -> Bend:
    """Areas get coarser and finer with the hazard's own rule, so that refining it checks them too."""

    def follow(node: Any) -> Any:
        if not isinstance(node, Accrual):
            return node
        slots = max(AREA_NODES, len(weights) - 1)
        return replace(
            node, rule=jnp.where(weights[-2] > 0, _area_rule(slots, slots), _area_rule(3 * slots // 4, slots))
        )

    return jax.tree.map(follow, bend, is_leaf=lambda node: isinstance(node, Accrual))


def sharpness(tree: Any) -> int:
    """How many times the usual nodes over time its corners need, since they come at no known time."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Call | Derivative))

    def of(node: Call | Derivative) -> int:
        if isinstance(node, Derivative):
            return min(sharpness(node.inner) ** 2, 4)
        return max(sharpness(node.arguments), 1 + (node.function in (bent_cable, change_points)))

    return max((of(node) for node in nodes if isinstance(node, Call | Derivative)), default=1)
