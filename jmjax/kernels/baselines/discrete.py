"""Discrete time: an event can happen only at the end of a period, with a probability."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jmjax.errors import DataError
from jmjax.kernels.arrays import Array, namespace
from jmjax.kernels.baselines.base import TIE, AtNodes, Baseline, distinct
from jmjax.kernels.special import at_least, finite_exp
from jmjax.kernels.terms import RowDensity

MAX_PERIODS = 200
PERIOD_LINKS = ("logit", "cloglog")


def period_hazard(link: str, predictor: Float[Array, "*any"]) -> Float[Array, "*any"]:
    """`-log(1 - probability)`, which adds up over periods as a cumulative hazard does."""
    return jnp.logaddexp(0.0, predictor) if link == "logit" else finite_exp(predictor)


def log_chance(hazard: Float[Array, "*any"]) -> Float[Array, "*any"]:
    """Of an event while this much hazard accrues."""
    return jnp.log(-jnp.expm1(-at_least(hazard, 1e-100)))


class PeriodDensity(RowDensity):
    exposure: Float[Array, "row subject"]
    events: Float[Array, "row subject"]
    link: str = eqx.field(static=True)

    def __call__(self, predictor: Float[Array, "*node row subject"]) -> Float[Array, "*node row subject"]:
        hazard = self.exposure * period_hazard(self.link, predictor)
        return self.events * log_chance(hazard) - (1 - self.events) * hazard


class Discrete(Baseline):
    """A term for each period, on the link's scale. By default a period ends at each event time."""

    takes_knots: ClassVar[bool] = True
    flexible: ClassVar[bool] = True
    stepped: ClassVar[bool] = True
    has_limit: ClassVar[bool] = True
    origin: Float[Array, ""]
    ends: Float[Array, " free"]

    @classmethod
    def freeze(
        cls, event_times: Float[Array, " event"], origin: float, end: float, knots: Sequence[float] | None
    ) -> Baseline:
        ends = distinct(event_times) if knots is None else np.array([*knots, end], float)
        if len(ends) > MAX_PERIODS:
            raise DataError(
                f"there would be {len(ends):,} periods, and a discrete baseline has at most {MAX_PERIODS}. "
                "Group the times by giving the periods' ends in knots=, or use baseline='cox'."
            )
        if event_times.min() <= origin:
            raise DataError(
                f"an event is at time {origin:g}, where the first period starts. A period is named by the "
                "time at which it ends, so add 1 to periods that are counted from 0."
            )
        return cls(np.float64(origin), ends)

    def terms(self) -> list[str]:
        return [f"period[{k + 1}]" for k in range(len(self.ends))]

    def start(self, log_rate: float) -> Float[Array, " free"]:
        return np.minimum(log_rate + np.log(np.diff(self.ends, prepend=self.origin)), 0)

    def period(self, t: Float[Array, "*times"]) -> Array:
        """The one that holds each time, or else the last."""
        return (self.ends[:-1] + TIE * self.ends[-1] < t[..., None]).sum(-1)

    def sensitivity(self, t: Float[Array, " time"]) -> Float[Array, "free time"]:
        return 1.0 * (np.arange(len(self.ends))[:, None] == self.period(t))

    def log_hazard(self, free: Float[Array, " free"], t: Float[Array, "*times"]) -> Float[Array, "*times"]:
        return namespace(free, t).asarray(free)[self.period(t)]

    def breaks(self) -> list[float]:
        return list(self.ends)

    def is_consistent(self) -> bool:
        return len(self.ends) > 0 and bool((np.diff(self.ends, prepend=self.origin) > 0).all())


class Periods(Discrete):
    """As the kernel sees it. Rival events take turns, each a moment before the period ends."""

    link: str = eqx.field(static=True)
    # How many rivals come after this one, or None if the model has no other event.
    later: int | None = eqx.field(static=True)

    @property
    def first_time_nodes(self) -> int | None:
        return 1

    @property
    def moments(self) -> Float[Array, " free"]:
        return self.ends - (1 + (self.later or 0)) * TIE * self.ends[-1]

    def breaks(self) -> list[float]:
        """Among other events, its moments get pieces of their own."""
        margin = TIE * self.ends[-1] / 2
        return list(self.ends) if self.later is None else [*(self.moments - margin), *(self.moments + margin)]

    def _next(self, t: Float[Array, "piece subject"]) -> Array:
        return (self.moments <= t[..., None]).sum(-1)

    def last_jump(self, t: Float[Array, "*times"]) -> Float[Array, "*times"]:
        return jnp.asarray(self.ends)[self._next(t) - 1]

    def read_at(self, bounds: Float[Array, "2 piece subject"], t: AtNodes) -> AtNodes:
        ends = jnp.asarray(self.ends)[jnp.minimum(self._next(bounds[0]), len(self.ends) - 1)]
        return jnp.where((self._next(bounds[1]) > self._next(bounds[0]))[:, None], ends[:, None], t)

    def weights(
        self,
        free: Float[Array, " free"],
        bounds: Float[Array, "2 piece subject"],
        t: AtNodes,
        weights: AtNodes,
    ) -> AtNodes:
        reached = (self._next(bounds[1]) > self._next(bounds[0]))[:, None]
        return reached * weights / jnp.where(reached, weights.sum(1, keepdims=True), 1.0)
