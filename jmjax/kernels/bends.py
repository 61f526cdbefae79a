"""Nonlinear functions of what a hazard reads from trajectories, as trees over a tuple of *readings*."""

import abc
from typing import TypeAlias

import equinox as eqx
from jaxtyping import Float

from jmjax.kernels.arrays import Array
from jmjax.kernels.curves import OPERATIONS, Curve

AtNodes: TypeAlias = Float[Array, "#piece #node subject"]


class Bend(eqx.Module):
    @abc.abstractmethod
    def __call__(self, readings: tuple[AtNodes, ...]) -> AtNodes: ...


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


class Through(Bend):
    curve: Curve
    inner: Bend

    def __call__(self, readings: tuple[AtNodes, ...]) -> AtNodes:
        return self.curve(self.inner(readings))
