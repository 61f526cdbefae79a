"""Baselines that are the hazard of a named law."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from jaxtyping import Float

from jmjax.kernels import bases
from jmjax.kernels.arrays import Array, namespace
from jmjax.kernels.baselines.base import AtNodes, Baseline, OnLogTime, linear_steps
from jmjax.kernels.baselines.splines import LogLinear
from jmjax.kernels.special import log_normal_tail

# Nearer to its Weibull limit, a log-normal baseline's `Intercept` would be too large to keep its digits.
LEAST_SHAPE = 1e-4


class Exponential(LogLinear):
    flexible: ClassVar[bool] = False

    @classmethod
    def freeze(
        cls, event_times: Float[Array, " event"], origin: float, end: float, knots: Sequence[float] | None
    ) -> Baseline:
        return cls(bases.steps(np.zeros(0)))

    def terms(self) -> list[str]:
        return ["Intercept"]


class Gompertz(Baseline):
    """`h(t) = exp(Intercept + rate * t)`."""

    end: Float[Array, ""]

    @classmethod
    def freeze(
        cls, event_times: Float[Array, " event"], origin: float, end: float, knots: Sequence[float] | None
    ) -> Baseline:
        return cls(np.float64(end))

    def terms(self) -> list[str]:
        return ["Intercept", "rate"]

    def start(self, log_rate: float) -> Float[Array, " free"]:
        return np.array([log_rate, 0.0])

    def sensitivity(self, t: Float[Array, " time"]) -> Float[Array, "free time"]:
        return np.stack([np.ones_like(t), t])

    def log_hazard(self, free: Float[Array, " free"], t: AtNodes) -> AtNodes:
        return free[0] + free[1] * t


class Weibull(OnLogTime):
    """`h(t) = shape * t**(shape - 1) * exp(Intercept)`, held as a typical log hazard and a log shape."""

    @classmethod
    def freeze(
        cls, event_times: Float[Array, " event"], origin: float, end: float, knots: Sequence[float] | None
    ) -> Baseline:
        return cls(np.log(event_times).mean())

    def terms(self) -> list[str]:
        return ["Intercept", "shape"]

    def start(self, log_rate: float) -> Float[Array, " free"]:
        return np.array([log_rate, 0.0])

    def sensitivity(self, t: Float[Array, " time"]) -> Float[Array, "free time"]:
        return np.stack([np.ones_like(t), self.log_time(t)])

    def log_hazard(self, free: Float[Array, " free"], t: AtNodes) -> AtNodes:
        return free[0] + namespace(free).expm1(free[1]) * self.log_time(t)

    def power(self, free: Float[Array, " free"], t: AtNodes) -> Float[Array, ""]:
        return namespace(free).exp(free[1])

    def to_reported(self, free: Float[Array, " free"]) -> Float[Array, " free"]:
        xp = namespace(free)
        return xp.stack([free[0] - free[1] - xp.expm1(free[1]) * self.log_typical_time, xp.exp(free[1])])

    def from_reported(self, reported: Float[Array, " free"]) -> Float[Array, " free"]:
        xp = namespace(reported)
        log_shape = xp.log(reported[1])
        return xp.stack([reported[0] + log_shape + (reported[1] - 1) * self.log_typical_time, log_shape])


class Humped(OnLogTime):
    """`exp(Intercept)` times the hazard of a law in which `shape * (log(t) - log_median)` is standard.

    The Weibull is a limit of it, in which `Intercept` and `log_median` are infinite. `free` reaches that
    limit along one axis.
    """

    has_limit: ClassVar[bool] = True
    # The standard deviation of the log event times.
    spread: Float[Array, ""]

    @classmethod
    def freeze(
        cls, event_times: Float[Array, " event"], origin: float, end: float, knots: Sequence[float] | None
    ) -> Baseline:
        log_times = np.log(event_times)
        return cls(log_times.mean(), log_times.std() if np.ptp(log_times) else np.float64(1))

    @abc.abstractmethod
    def _log_standard_hazard(self, z: Float[Array, "*times"]) -> Float[Array, "*times"]: ...

    @abc.abstractmethod
    def _stretch(self, shape: Float[Array, ""]) -> Float[Array, ""]:
        """`free[1]` over the log of the median's ratio to the typical time."""

    def terms(self) -> list[str]:
        return ["Intercept", "log_median", "shape"]

    def _shape(self, free: Float[Array, " free"]) -> Float[Array, ""]:
        return LEAST_SHAPE + namespace(free).exp(free[2])

    def _log_typical_hazard(self, shape: Float[Array, ""], distance: Float[Array, ""]) -> Float[Array, ""]:
        log_shape = namespace(shape).log(shape)
        return log_shape - self.log_typical_time + self._log_standard_hazard(-shape * distance)

    def to_reported(self, free: Float[Array, " free"]) -> Float[Array, " free"]:
        xp, shape = namespace(free), self._shape(free)
        distance = free[1] / self._stretch(shape)
        intercept = free[0] - self._log_typical_hazard(shape, distance)
        return xp.stack([intercept, self.log_typical_time + distance, shape])

    def from_reported(self, reported: Float[Array, " free"]) -> Float[Array, " free"]:
        xp, shape, distance = namespace(reported), reported[2], reported[1] - self.log_typical_time
        typical = reported[0] + self._log_typical_hazard(shape, distance)
        above = xp.maximum(shape - LEAST_SHAPE, 1e-12 * shape)
        return xp.stack([typical, distance * self._stretch(shape), xp.log(above)])


class LogLogistic(Humped):
    @property
    def mixed_terms(self) -> tuple[str, ...]:
        return ("Intercept", "log_median")

    def _log_standard_hazard(self, z: Float[Array, "*times"]) -> Float[Array, "*times"]:
        return -namespace(z).logaddexp(0.0, -z)

    def _stretch(self, shape: Float[Array, ""]) -> Float[Array, ""]:
        return 1.0

    def start(self, log_rate: float) -> Float[Array, " free"]:
        return np.array([log_rate, 0.0, np.log(np.pi / 3**0.5 / self.spread)])

    def log_hazard(self, free: Float[Array, " free"], t: AtNodes) -> AtNodes:
        x, shape = self.log_time(t), self._shape(free)
        here, typical = (self._log_standard_hazard(shape * (at - free[1])) for at in (x, 0.0))
        return free[0] - x + here - typical

    def power(self, free: Float[Array, " free"], t: AtNodes) -> Float[Array, ""]:
        return self._shape(free)

    def moved(
        self, free: Float[Array, " free"], steps: Float[Array, "draw free"]
    ) -> Float[Array, "draw free"]:
        shape, moved = np.exp(free[2]), free + steps
        # Towards the limit, the hazard is linear in the odds of an event by the typical time.
        fall = free[1] * steps[:, 2] + steps[:, 1]
        if free[1] > 0:
            moved[:, 1] = (shape * free[1] - linear_steps(-shape * fall)) / np.exp(moved[:, 2])
        return moved


class LogNormal(Humped):
    """`free[1]` is the shape of the Weibull that it tends to as its own `shape` vanishes."""

    @property
    def derived_terms(self) -> tuple[str, ...]:
        return ("log_median",)

    def _log_standard_hazard(self, z: Float[Array, "*times"]) -> Float[Array, "*times"]:
        return -(z**2 + np.log(2 * np.pi)) / 2 - log_normal_tail(z)

    def _stretch(self, shape: Float[Array, ""]) -> Float[Array, ""]:
        return shape**2

    def start(self, log_rate: float) -> Float[Array, " free"]:
        return np.array([log_rate, 0.0, -np.log(self.spread)])

    def log_hazard(self, free: Float[Array, " free"], t: AtNodes) -> AtNodes:
        x, shape = self.log_time(t), self._shape(free)
        typical = -free[1] / shape
        # The squares are expanded, since near the limit they are vast and cancel.
        density = (free[1] - 1) * x - (shape * x) ** 2 / 2
        return free[0] + density + log_normal_tail(typical) - log_normal_tail(typical + shape * x)

    def power(self, free: Float[Array, " free"], t: AtNodes) -> AtNodes:
        xp, shape = namespace(free), self._shape(free)
        z = shape * self.log_time(t) - free[1] / shape
        # The slope of the log hazard is `hazard - z`, which this follows roughly, without cancelling.
        return shape * (xp.sqrt(z**2 + 2) - z) / 2

    def moved(
        self, free: Float[Array, " free"], steps: Float[Array, "draw free"]
    ) -> Float[Array, "draw free"]:
        return free + np.column_stack([steps[:, :2], linear_steps(2 * steps[:, 2]) / 2])
