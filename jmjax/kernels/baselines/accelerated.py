"""Accelerated failure time: laws of `V`, the integral of `exp(-eta)`, each with unit scale."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jmjax.kernels.arrays import Array, namespace
from jmjax.kernels.baselines.base import Baseline
from jmjax.kernels.special import finite_exp, log_normal_tail

Clock: TypeAlias = Float[Array, "*times"]
Table: TypeAlias = Float[Array, "entry *#times"]


class Accelerated(Baseline):
    """`free[0]` is the intercept of `eta`, and `log_hazard` its share of the log rate of the clock."""

    # A rough log rate of the clock.
    log_rate: Float[Array, ""]

    @classmethod
    def freeze(
        cls, event_times: Float[Array, " event"], origin: float, end: float, knots: Sequence[float] | None
    ) -> Baseline:
        return cls(-np.log(end))

    def table(self, free: Float[Array, " free"]) -> Float[Array, " entry"]:
        """What `law` needs of the parameters, worked out once for all subjects."""
        return free

    @abc.abstractmethod
    def law(self, table: Table, clock: Clock) -> tuple[Clock, Clock]:
        """The cumulative hazard at `V`, and the log of its derivative in `V`."""

    def start(self, log_rate: float) -> Float[Array, " free"]:
        return np.append(-log_rate, np.zeros(len(self.terms()) - 1))

    def log_hazard(self, free: Float[Array, " free"], t: Clock) -> Clock:
        return namespace(free, t).zeros_like(t) - free[0]


class ExponentialLaw(Accelerated):
    def terms(self) -> list[str]:
        return ["Intercept"]

    def sensitivity(self, t: Float[Array, " time"]) -> Float[Array, "free time"]:
        return -np.ones((1, len(t)))

    def law(self, table: Table, clock: Clock) -> tuple[Clock, Clock]:
        return clock, jnp.zeros_like(clock)


class GompertzLaw(Accelerated):
    def terms(self) -> list[str]:
        return ["Intercept", "rate"]

    def sensitivity(self, t: Float[Array, " time"]) -> Float[Array, "free time"]:
        return np.stack([-np.ones_like(t), t * np.exp(self.log_rate)])

    def law(self, table: Table, clock: Clock) -> tuple[Clock, Clock]:
        grown = table[1] * clock
        return clock * mean_growth(grown), grown


class LateGompertzLaw(GompertzLaw):
    """For a clock that is only seen late, as age is. `Intercept` and `rate` then lie in a long curved valley.

    `free` is the log of the time by which `milestone` has accrued, and the log hazard's rise until then.
    """

    # The median event time.
    typical: Float[Array, ""]

    @property
    def milestone(self) -> Float[Array, ""]:
        return namespace(self.log_rate).exp(self.log_rate) * self.typical / 5

    def is_consistent(self) -> bool:
        return bool(self.typical > 0)

    @property
    def mixed_terms(self) -> tuple[str, ...]:
        return ("Intercept",)

    @property
    def derived_terms(self) -> tuple[str, ...]:
        return ("rate",)

    def start(self, log_rate: float) -> Float[Array, " free"]:
        return np.array([np.log(self.typical) + self.log_rate - log_rate, 0.0])

    def sensitivity(self, t: Float[Array, " time"]) -> Float[Array, "free time"]:
        return np.stack([-np.ones_like(t), t / self.typical - 0.5])

    def table(self, free: Float[Array, " free"]) -> Float[Array, " entry"]:
        return jnp.stack([self.milestone / mean_growth(free[1]), free[1]])

    def law(self, table: Table, clock: Clock) -> tuple[Clock, Clock]:
        cumulative, log_hazard = super().law(table, clock)
        return table[0] * cumulative, jnp.log(table[0]) + log_hazard

    def to_reported(self, free: Float[Array, " free"]) -> Float[Array, " free"]:
        xp = namespace(free)
        return xp.stack(
            [free[0] + xp.log(mean_growth(free[1]) / self.milestone), xp.expm1(free[1]) / self.milestone]
        )

    def from_reported(self, reported: Float[Array, " free"]) -> Float[Array, " free"]:
        xp = namespace(reported)
        rise = xp.log1p(self.milestone * reported[1])
        return xp.stack([reported[0] - xp.log(mean_growth(rise) / self.milestone), rise])


class ShapedLaw(Accelerated):
    """`shape * log(V)` has a standard law."""

    @abc.abstractmethod
    def standard(self, z: Clock) -> tuple[Clock, Clock]:
        """That law's cumulative hazard and log hazard."""

    def terms(self) -> list[str]:
        return ["Intercept", "shape"]

    def sensitivity(self, t: Float[Array, " time"]) -> Float[Array, "free time"]:
        """The Weibull's for every law, so that the intercept's stays in step with the covariates'."""
        return np.stack([-np.ones_like(t), 1 + np.log(np.where(t > 0, t * np.exp(self.log_rate), 1.0))])

    def law(self, table: Table, clock: Clock) -> tuple[Clock, Clock]:
        log_clock = jnp.log(jnp.where(clock > 0, clock, 1.0))
        cumulative, log_hazard = self.standard(jnp.exp(table[1]) * log_clock)
        return jnp.where(clock > 0, cumulative, 0.0), log_hazard + table[1] - log_clock

    def to_reported(self, free: Float[Array, " free"]) -> Float[Array, " free"]:
        xp = namespace(free)
        return xp.stack([free[0], xp.exp(free[1])])

    def from_reported(self, reported: Float[Array, " free"]) -> Float[Array, " free"]:
        xp = namespace(reported)
        return xp.stack([reported[0], xp.log(reported[1])])


class WeibullLaw(ShapedLaw):
    def standard(self, z: Clock) -> tuple[Clock, Clock]:
        return finite_exp(z), z


class LogLogisticLaw(ShapedLaw):
    def standard(self, z: Clock) -> tuple[Clock, Clock]:
        cumulative = jnp.logaddexp(0.0, z)
        return cumulative, z - cumulative


class LogNormalLaw(ShapedLaw):
    def standard(self, z: Clock) -> tuple[Clock, Clock]:
        cumulative = -log_normal_tail(z)
        return cumulative, cumulative - (z**2 + np.log(2 * np.pi)) / 2


def mean_growth(x: Clock) -> Clock:
    """The mean of `exp` between 0 and `x`."""
    xp, small = namespace(x), abs(x) < 1e-3
    series = 1 + x / 2 * (1 + x / 3 * (1 + x / 4))
    return xp.where(small, series, (finite_exp(x) - 1) / xp.where(small, 1.0, x))
