"""Nonlinear functions of what a hazard reads from trajectories, as trees over a tuple of *readings*."""

from __future__ import annotations

import abc
import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Float

from jmjax.kernels.arrays import Array
from jmjax.kernels.curves import OPERATIONS, PiecewisePolynomial
from jmjax.kernels.families import Family
from jmjax.kernels.special import derived, horner

AtNodes: TypeAlias = Float[Array, "#piece #node subject"]


class Bend(eqx.Module):
    @abc.abstractmethod
    def __call__(self, readings: tuple[AtNodes, ...]) -> AtNodes: ...

    def weighed(self, weights: Float[Array, "column #piece #node subject"]) -> tuple[AtNodes, "Bend"]:
        """Two things whose product is this bend times its weight."""
        return weights[0], self


class Read(Bend):
    index: int = eqx.field(static=True)

    def __call__(self, readings: tuple[AtNodes, ...]) -> AtNodes:
        return readings[self.index]


class Number(Bend):
    """Static, so that a whole power of a negative number has derivatives."""

    value: int | float = eqx.field(static=True)

    def __call__(self, readings: tuple[AtNodes, ...]) -> AtNodes:
        return self.value


class Combine(Bend):
    operation: str = eqx.field(static=True)
    arguments: tuple[Bend, ...]

    def __call__(self, readings: tuple[AtNodes, ...]) -> AtNodes:
        return OPERATIONS[self.operation](*(argument(readings) for argument in self.arguments))


def fold(operation: str, bends: Sequence[Bend]) -> Bend:
    return functools.reduce(lambda left, right: Combine(operation, (left, right)), bends)


class Mean(Bend):
    """A marker's, from the predictors of all its parameters."""

    family: Family
    predictors: tuple[Bend, ...]

    def __call__(self, readings: tuple[AtNodes, ...]) -> AtNodes:
        return self.family.mean(*(predictor(readings) for predictor in self.predictors))


class Through(Bend):
    curve: PiecewisePolynomial
    inner: Bend

    def __call__(self, readings: tuple[AtNodes, ...]) -> AtNodes:
        return self.curve(self.inner(readings))


class Spline(Bend):
    """Several columns of one basis, which `weighed` makes one curve before any node is visited.

    A continuous curve is the sum of what it gains on each of its segments. Unlike a look-up of the segment,
    that sum and its gradient vectorise.
    """

    anchors: Float[Array, "segment 1 1 1"]
    # How far each segment reaches from its anchor, either way.
    reach: Float[Array, "2 segment 1 1 1"]
    coefficients: Float[Array, "power segment *column_or_nodes"]
    inner: Bend

    @classmethod
    def of(cls, columns: list[PiecewisePolynomial], inner: Bend) -> "Spline":
        edges, anchors = columns[0].edges, columns[0].anchors
        reach = np.array([np.append(-np.inf, edges), np.append(edges, np.inf)]) - anchors
        table = np.stack([column.coefficients for column in columns], -1)
        return cls(anchors.reshape(-1, 1, 1, 1), reach.reshape(2, -1, 1, 1, 1), table, inner)

    def weighed(self, weights: Float[Array, "column #piece #node subject"]) -> tuple[AtNodes, Bend]:
        table = (self.coefficients[..., None, None, None] * weights).sum(2)
        return jnp.ones_like(weights[0]), Spline(self.anchors, self.reach, table, self.inner)

    def __call__(self, readings: tuple[AtNodes, ...]) -> AtNodes:
        return _spline(0, self.coefficients, self.inner(readings), self.anchors, self.reach)


def _segments(order: int, coefficients: Array, x: AtNodes, anchors: Array, reach: Array) -> AtNodes:
    """The derivative of this order in `x`."""
    x = x - anchors
    if order == 0:
        x = jnp.clip(x, reach[0], reach[1])
        return coefficients[0, 0] + (x * horner(list(coefficients[1:]), x)).sum(0)
    return jnp.where((x > reach[0]) & (x <= reach[1]), horner(derived(coefficients, order), x), 0.0).sum(0)


_spline = jax.custom_jvp(_segments, nondiff_argnums=(0,))


@functools.partial(_spline.defjvp, symbolic_zeros=True)
def _spline_jvp(order: int, primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    """Left to itself, JAX would store every segment's intermediate values."""
    (_, x, anchors, reach), (d_table, dx, *_) = primals, tangents
    value = _spline(order, *primals)
    change = jnp.zeros_like(value) if isinstance(dx, SymbolicZero) else _spline(order + 1, *primals) * dx
    if isinstance(d_table, SymbolicZero):
        return value, change
    if order:
        return value, change + _segments(order, d_table, x, anchors, reach)
    # The same sum as a contraction, whose transpose is twice as quick.
    powers = jnp.stack([jnp.clip(x - anchors, *reach) ** power for power in range(1, len(d_table))])
    return value, change + d_table[0, 0] + jnp.einsum("pk...,pk...->...", powers, d_table[1:])


def gather_splines(bends: tuple[Bend, ...]) -> list[tuple[list[int], Bend]]:
    """Each bend, with its position; but the columns of a basis of one reading make a single `Spline`."""
    groups: dict[object, list[int]] = {}
    for k, bend in enumerate(bends):
        # A basis is one call's, so all of its columns have the same argument.
        groups.setdefault((id(bend.curve.anchors),) if isinstance(bend, Through) else k, []).append(k)
    gathered = []
    for positions in groups.values():
        own: list[Any] = [bends[k] for k in positions]
        gathered.append((positions, Spline.of([b.curve for b in own], own[0].inner) if own[1:] else own[0]))
    return gathered
