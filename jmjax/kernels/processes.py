"""Gaussian processes in continuous time, each as a covariance function and as a Markov state.

All are given for a `serial_sd` of 1, under NumPy or JAX.
"""

from __future__ import annotations

import abc
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import numpy as np
from jaxtyping import Float

from jmjax.kernels.arrays import Array, HostModule, namespace
from jmjax.kernels.families import Parameter
from jmjax.kernels.structured import FOLDED, Structure

SD, RANGE = "serial_sd", "serial_range"
_WITH_RANGE = {SD: FOLDED, RANGE: Parameter("log", spread=1.5, information=0.03)}


class Step(NamedTuple):
    """One number's move over a gap: to `decay` times itself, `carry` times the next number, and a shock."""

    decay: Array
    carry: Array
    variance: Array
    # The shock's covariance with the next number's.
    shared: Array


class Process(HostModule):
    """The first number of its state is its value. Times count from its start."""

    parameters: ClassVar[Mapping[str, Parameter]] = _WITH_RANGE
    title: ClassVar[str]
    # Any other is zero at its start.
    stationary: ClassVar[bool] = False
    derivatives: ClassVar[int] = 0

    @abc.abstractmethod
    def covariance(self, s: Array, t: Array, log_range: Array = 0.0) -> Array: ...

    @abc.abstractmethod
    def first(self, log_range: Array) -> list[Array]:
        """The state's variances at the start."""

    @abc.abstractmethod
    def step(self, gap: Array, log_range: Array) -> list[Step]: ...


def _range(log_range: Array) -> Array:
    """Kept finite for draws of a range that the data say little about."""
    xp = namespace(log_range)
    return xp.exp(xp.where(abs(xp.real(log_range)) < 80, log_range, 80 * xp.sign(xp.real(log_range))))


def _lost(gap: Array, log_range: Array) -> Array:
    return -namespace(gap, log_range).expm1(-gap / _range(log_range))


class Autoregressive(Process):
    title = "AR(1)"
    stationary = True

    def covariance(self, s: Array, t: Array, log_range: Array = 0.0) -> Array:
        return 1 - _lost(abs(s - t), log_range)

    def first(self, log_range: Array) -> list[Array]:
        return [1.0]

    def step(self, gap: Array, log_range: Array) -> list[Step]:
        lost = _lost(gap, log_range)
        return [Step(1 - lost, 0.0, lost * (2 - lost), 0.0)]


class Brownian(Process):
    parameters: ClassVar[Mapping[str, Parameter]] = {SD: FOLDED}
    title = "Brownian motion"

    def covariance(self, s: Array, t: Array, log_range: Array = 0.0) -> Array:
        return namespace(s, t).minimum(s, t)

    def first(self, log_range: Array) -> list[Array]:
        return [0.0]

    def step(self, gap: Array, log_range: Array) -> list[Step]:
        return [Step(1.0, 0.0, gap, 0.0)]


class Integrated(Process):
    """The integral of a stationary AR(1) slope, scaled to become Brownian motion as the range shrinks.

    The second number of its state is the slope times the range.
    """

    title = "integrated Ornstein-Uhlenbeck"
    derivatives = 1

    def covariance(self, s: Array, t: Array, log_range: Array = 0.0) -> Array:
        lost = _lost(abs(s - t), log_range) - _lost(s, log_range) - _lost(t, log_range)
        return namespace(s, t).minimum(s, t) + _range(log_range) / 2 * lost

    def first(self, log_range: Array) -> list[Array]:
        return [0.0, _range(log_range) / 2]

    def step(self, gap: Array, log_range: Array) -> list[Step]:
        lost, half = _lost(gap, log_range), _range(log_range) / 2
        return [
            Step(1.0, lost, gap - half * lost * (2 + lost), half * lost**2),
            Step(1 - lost, 0.0, half * lost * (2 - lost), 0.0),
        ]


PROCESSES: dict[str, Process] = {"ar1": Autoregressive(), "brownian": Brownian(), "iou": Integrated()}


class AtKnots(Structure):
    """A process's values at some times."""

    process: Process
    times: Float[Array, " size"]

    def shape(self, *others: Float[Array, "*draw 1 1"]) -> Float[Array, "*#draw size size"]:
        # A long range makes it singular to rounding.
        ridge = 1e-12 * np.eye(self.size) * (1.0 if self.process.stationary else self.times)
        return self.process.covariance(self.times[:, None], self.times, *others) + ridge
