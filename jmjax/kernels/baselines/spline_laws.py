"""Accelerated failure time with a spline for the law of the clock.

A spline could take up any stretch of the clock, which is the intercept's job. So its level is not free: it
makes a fixed hazard accrue by `V = 1`. That hazard is the cohort's by its median event time, which keeps the
events among the knots whatever the covariates' units and origins.
"""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jmjax.kernels import bases
from jmjax.kernels.arrays import Array, namespace
from jmjax.kernels.baselines.accelerated import Accelerated, Clock, Table, mean_growth
from jmjax.kernels.baselines.base import Baseline
from jmjax.kernels.baselines.splines import Piecewise, PSpline, RoystonParmar, even_knots
from jmjax.kernels.special import at_least, derived, finite_exp, horner, is_single
from jmjax.runtime.fusing import in_one_piece

# Between two knots.
NODES = 8
# Covariates spread the clock more than time, so a P-spline's knots run from 0 to this share past the end.
MARGIN = 0.25
# The spline's coordinate turns from linear to logarithmic at half this quantile of the event times.
EARLY = 0.05
# Coefficients can move events onto a chance bump in an unpenalised spline, so it needs this many a piece.
TIMES_IN_PIECE = 100


class SplineLaw(Accelerated):
    """`free` is the intercept, and then the curve's terms but for the one that is held at 0."""

    takes_knots: ClassVar[bool] = True
    flexible: ClassVar[bool] = True
    spline: ClassVar[bool] = True
    # With no penalty, a term runs off if the clock carries the events away from its knots.
    has_limit = property(lambda self: not isinstance(self.curve, PSpline))  # type: ignore[assignment]

    # A baseline on the hazard scale, whose time is `coordinate(V)`.
    curve: Any
    # The clock is 1 after `typical` for someone typical. Follow-up then runs from `first` to `last` on it.
    typical: Float[Array, ""]
    first: Float[Array, ""]
    last: Float[Array, ""]
    early: Float[Array, ""]
    # From `first` to 1.
    accrued: Float[Array, ""]

    @classmethod
    def around(
        cls,
        curve: Baseline,
        event_times: Float[Array, " event"],
        at_risk: Float[Array, "2 spell"],
        span: tuple[float, float],
        knots: Sequence[float] | None,
        log_rate: float,
    ) -> "SplineLaw":
        """`curve` is frozen on the hazard scale. With no time `at_risk`, the clock's median is 1."""
        later = event_times[event_times > span[0]]
        typical, early = np.quantile(later if len(later) else span[1], [0.5, EARLY])
        exposure = np.diff(at_risk.clip(max=typical), axis=0).sum()
        rate = (event_times <= typical).sum() / exposure if exposure else np.log(2) / (typical - span[0])
        if not isinstance(curve, RoystonParmar):
            curve = _in_coordinate(curve, event_times, span, knots, early / 2)
        first, last, early = np.array([*span, early / 2]) / typical
        return cls(np.float64(log_rate), curve, typical, first, last, early, rate * (typical - span[0]))

    @property
    def held(self) -> int:
        return len(self.curve.terms()) // 2

    @abc.abstractmethod
    def coordinate(self, clock: Clock) -> Clock: ...

    @abc.abstractmethod
    def knots(self) -> Float[Array, " knot"]:
        """In time, for someone typical."""

    @abc.abstractmethod
    def shape_table(self, own: Float[Array, " own"]) -> Float[Array, " entry"]: ...

    @abc.abstractmethod
    def shape(self, table: Table, clock: Clock) -> tuple[Clock, Clock]:
        """As `law`, but for a constant factor."""

    def table(self, free: Float[Array, " free"]) -> Float[Array, " entry"]:
        table = self.shape_table(jnp.insert(free[1:], self.held, 0.0))
        ends = self.shape(table[:, None], jnp.stack([self.first, jnp.ones_like(self.first)]))[0]
        # Scaled down without limit, a hazard that has been capped would make an absurd point look likely.
        most = 1e12 if is_single(ends) else 1e30
        shown = jnp.where(ends[1] < most, ends[1] - ends[0], most)
        return jnp.append(table, jnp.log(self.accrued / shown))

    def law(self, table: Table, clock: Clock) -> tuple[Clock, Clock]:
        table = table.reshape(len(table), *[1] * (clock.ndim + 1 - table.ndim), *table.shape[1:])
        cumulative, log_hazard = self.shape(table[:-1], clock)
        return cumulative * jnp.exp(table[-1]), log_hazard + table[-1]

    def terms(self) -> list[str]:
        return ["Intercept", *(term for k, term in enumerate(self.curve.terms()) if k != self.held)]

    @property
    def positive_terms(self) -> tuple[str, ...]:
        return self.curve.positive_terms

    def _as_free(self, own: Float[Array, "own *any"], intercept: float = 0.0) -> Float[Array, "free *any"]:
        return np.insert(np.delete(own, self.held, 0), 0, intercept, 0)

    def _relative(self, own: Float[Array, "own *any"]) -> Float[Array, "own *any"]:
        return own - own[self.held]

    def start(self, log_rate: float) -> Float[Array, " free"]:
        intercept = np.log(self.typical) + self.log_rate - log_rate
        return self._as_free(self._relative(self.curve.start(0.0)), intercept)

    def sensitivity(self, t: Float[Array, " time"]) -> Float[Array, "free time"]:
        anchored = self.first + (1 - self.first) * (np.arange(32) + 0.5) / 32
        own, level = (self.curve.sensitivity(self.coordinate(v)) for v in (t / self.typical, anchored))
        return self._as_free(own - level.mean(1, keepdims=True), -1.0)

    def penalty_root(self) -> Float[Array, "rank free"] | None:
        root = self.curve.penalty_root()
        return None if root is None else self._as_free(root.T).T

    def prior_precision(self) -> Float[Array, "free free"]:
        return self._as_free(self._as_free(self.curve.prior_precision()).T)

    def moved(
        self, free: Float[Array, " free"], steps: Float[Array, "draw free"]
    ) -> Float[Array, "draw free"]:
        own = self.curve.moved(*(np.insert(each[..., 1:], self.held, 0.0, -1) for each in (free, steps)))
        return self._as_free(self._relative(own.T), free[0] + steps[:, 0]).T

    def is_consistent(self) -> bool:
        return bool(0 <= self.first < 1 <= self.last and min(self.typical, self.early, self.accrued) > 0)


class HazardSpline(SplineLaw):
    """The log hazard is a spline in `log(1 + V / early)`, and straight past its boundary.

    Covariates stretch the clock over orders of magnitude, which knots that are even in `V` cannot follow.
    """

    def coordinate(self, clock: Clock) -> Clock:
        return namespace(clock).log1p(clock / self.early)

    def knots(self) -> Float[Array, " knot"]:
        return np.expm1(self.curve.basis.edges) * self.early * self.typical

    def _weights(self, own: Float[Array, " own"]) -> Float[Array, " own"]:
        return own

    def _log(self, spline: Array) -> Array:
        return spline

    def _gain(self, polynomial: Array, start: Array, width: Array) -> Array:
        """The hazard accrued from a knot at `start`."""
        rule = np.polynomial.legendre.leggauss(NODES)
        nodes, weights = (each.reshape(-1, *[1] * width.ndim).astype(width.dtype) / 2 for each in rule)
        at = (nodes + 0.5) * width
        rates = finite_exp(self._log(horner(list(polynomial), at)) + start + at)
        return self.early * width * (weights * rates).sum(0)

    def _tail(self, log_hazard: Array, slope: Array, start: Array, width: Array) -> Array:
        return self.early * finite_exp(log_hazard + start) * width * mean_growth((1 + slope) * width)

    def shape_table(self, own: Float[Array, " own"]) -> Float[Array, " entry"]:
        """The slopes of the two tails; then for each interval, the hazard accrued before, and its spline."""
        edges = jnp.asarray(self.curve.basis.edges)
        polynomials = jnp.tensordot(self._weights(own), self.curve.basis.coefficients[..., 1:-1], 1)
        widths, outer = jnp.diff(edges), polynomials[:, np.array([0, -1])]
        ends = jnp.stack([0 * widths[0], widths[-1]])
        log_hazards, slopes = jax.jvp(lambda x: self._log(horner(list(outer), x)), (ends,), (1 + 0 * ends,))
        before = -self._tail(log_hazards[0], slopes[0], edges[0], -edges[0])
        accrued = jnp.cumsum(jnp.append(before, self._gain(polynomials, edges[:-1], widths)[:-1]))
        return jnp.concatenate([slopes, accrued, polynomials.ravel()])

    def shape(self, table: Table, clock: Clock) -> tuple[Clock, Clock]:
        edges, x = self.curve.basis.edges, self.coordinate(clock)
        start, (accrued, *polynomial) = _on_interval(edges[1:-1], edges[:-1], table[2:], x)
        inside = jnp.where(x < edges[0], edges[0], jnp.where(x > edges[-1], edges[-1], x))
        log_hazard = self._log(horner(polynomial, inside - start))
        slope, past = jnp.where(x < edges[0], table[0], table[1]), x - inside
        accrued += self._gain(polynomial, start, inside - start) + self._tail(log_hazard, slope, inside, past)
        return accrued, log_hazard + slope * past


class PositiveSpline(HazardSpline):
    """The hazard itself is the spline. A constant tail would put a kink in the likelihood."""

    def _weights(self, own: Float[Array, " own"]) -> Float[Array, " own"]:
        return jax.nn.softmax(own - jnp.log(self.curve.areas))

    def _log(self, spline: Array) -> Array:
        # Where a weight vanishes, rounding can leave the sum below zero.
        return jnp.log(jnp.maximum(spline, 0.0) + 1e-12)


class CumulativeSpline(SplineLaw):
    """The log cumulative hazard is a natural spline in `log(V)`."""

    @property
    def held(self) -> int:
        return 0

    def coordinate(self, clock: Clock) -> Clock:
        return clock * self.typical

    def knots(self) -> Float[Array, " knot"]:
        return np.array(self.curve.breaks())

    def _relative(self, own: Float[Array, "own *any"]) -> Float[Array, "own *any"]:
        return own

    def shape_table(self, own: Float[Array, " own"]) -> Float[Array, " entry"]:
        return jnp.tensordot(jnp.exp(own[1:]), self.curve.rise.coefficients, 1).ravel()

    def shape(self, table: Table, clock: Clock) -> tuple[Clock, Clock]:
        log_clock, rise = jnp.log(jnp.where(clock > 0, clock, 1.0)), self.curve.rise
        x = log_clock + jnp.log(self.typical) - self.curve.log_typical_time
        start, polynomial = _on_interval(rise.edges, rise.anchors, table, x)
        log_cumulative = horner(polynomial, x - start)
        slope = horner(derived(polynomial), x - start)
        log_hazard = log_cumulative + jnp.log(at_least(slope, 1e-30)) - log_clock
        return jnp.where(clock > 0, finite_exp(log_cumulative), 0.0), log_hazard

    def to_reported(self, free: Float[Array, " free"]) -> Float[Array, " free"]:
        xp = namespace(free)
        return xp.append(free[0], xp.exp(free[1:]))

    def from_reported(self, reported: Float[Array, " free"]) -> Float[Array, " free"]:
        xp = namespace(reported)
        return xp.append(reported[0], xp.log(reported[1:]))


def _in_coordinate(
    curve: Baseline,
    event_times: Float[Array, " event"],
    span: tuple[float, float],
    knots: Sequence[float] | None,
    early: float,
) -> Baseline:
    times, (first, last), inner = (np.log1p(np.array(t) / early) for t in (event_times, span, knots or ()))
    if isinstance(curve, Piecewise):
        # At a step, the likelihood would jump as a coefficient moved an event across it.
        # One interval would be an exponential.
        inner = even_knots(times, min(TIMES_IN_PIECE, len(set(times)) // 2 or 1)) if knots is None else inner
        return Piecewise(bases.natural_slopes(np.array([first, *inner, last])))
    if knots is not None:
        return curve.freeze(times, first, last, inner.tolist())
    if isinstance(curve, PSpline):
        return curve.freeze(times, 0.0, (1 + MARGIN) * last, None)
    few = not curve.breaks()[1:-1]
    return curve.freeze(times, first, last, None if few else even_knots(times, TIMES_IN_PIECE).tolist())


# A piece of its own, or the table's gradient would be one long sum that does not vectorise.
@in_one_piece
def _on_interval(
    edges: Float[Array, " interval-1"], starts: Float[Array, " interval"], table: Table, x: Clock
) -> tuple[Clock, list[Clock]]:
    """The start of the interval that holds each `x`, and its entry in each row of the table."""
    column = (-1, *[1] * x.ndim)
    within = np.arange(len(starts)).reshape(column) == (edges.reshape(len(edges), *column[1:]) < x).sum(0)
    rows = table.reshape(-1, len(starts), *table.shape[1:])
    start = jnp.where(within, starts.reshape(column), 0.0).sum(0)
    return start, list(jnp.where(within, rows, 0.0).sum(1))
