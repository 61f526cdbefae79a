"""Baselines that take their shape from the data, through knots."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from jaxtyping import Float

from jmjax.errors import DataError
from jmjax.kernels import bases
from jmjax.kernels.arrays import Array, namespace
from jmjax.kernels.baselines.base import (
    AtNodes,
    Baseline,
    OnLogTime,
    linear_steps,
    on_pieces,
    staged_on_pieces,
)
from jmjax.kernels.curves import PiecewisePolynomial
from jmjax.kernels.special import at_least, slight

PSPLINE_PIECES = 8
PIECEWISE_PIECES = 6
# A spline with no penalty has up to this many pieces, each with this many different event times.
SPLINE_PIECES, TIMES_IN_PIECE = 3, 15


class LogLinear(Baseline):
    """The log hazard is linear in a basis that sums to one."""

    flexible: ClassVar[bool] = True
    basis: PiecewisePolynomial

    def terms(self) -> list[str]:
        return [f"log_hazard[{k + 1}]" for k in range(len(self.basis.coefficients))]

    def start(self, log_rate: float) -> Float[Array, " free"]:
        return np.full(len(self.basis.coefficients), log_rate)

    def sensitivity(self, t: Float[Array, " time"]) -> Float[Array, "free time"]:
        return self.basis(t)

    def log_hazard(self, free: Float[Array, " free"], t: AtNodes) -> AtNodes:
        return on_pieces(self.basis, free, t)

    def staged_log_hazard(self, free: Float[Array, " free"], t: AtNodes) -> AtNodes:
        return staged_on_pieces(self.basis, free, t)

    def breaks(self) -> list[float]:
        return self.basis.breaks()

    def is_consistent(self) -> bool:
        return len(self.terms()) == len(self.basis.coefficients)


class Piecewise(LogLinear):
    """Constant between knots, which by default share the events equally."""

    takes_knots: ClassVar[bool] = True

    @classmethod
    def freeze(
        cls, event_times: Float[Array, " event"], origin: float, end: float, knots: Sequence[float] | None
    ) -> Baseline:
        if knots is None:
            shares = np.arange(1, PIECEWISE_PIECES) / PIECEWISE_PIECES
            edges = np.unique(np.quantile(event_times, shares, method="inverted_cdf"))
            return cls(bases.steps(edges[(edges > origin) & (edges < event_times.max())]))
        edges = np.asarray(knots, float)
        counts = np.bincount(np.searchsorted(edges, event_times), minlength=len(edges) + 1)
        if not counts.all():
            bounds, empty = [origin, *edges, end], counts.argmin()
            raise DataError(
                f"no event falls between {bounds[empty]:g} and {bounds[empty + 1]:g}, so the hazard there "
                "would be zero. Remove a knot."
            )
        return cls(bases.steps(edges))


class PSpline(LogLinear):
    """Cubic B-splines with a second-difference penalty (Eilers and Marx 1996)."""

    takes_knots: ClassVar[bool] = True
    spline: ClassVar[bool] = True
    knot_averages: Float[Array, " free"]

    @classmethod
    def freeze(
        cls, event_times: Float[Array, " event"], origin: float, end: float, knots: Sequence[float] | None
    ) -> Baseline:
        pieces, degree = PSPLINE_PIECES, 3
        distinct = len(np.unique(event_times))
        # On coarse times, as with yearly follow-up, a flexible curve would put a spike on each of them.
        if knots is None and len(event_times) >= 2 * distinct:
            pieces, degree = int(np.clip(distinct // 4, 1, pieces)), 3 if distinct >= 8 else 1
        edges = np.linspace(origin, end, pieces + 1) if knots is None else np.array([origin, *knots, end])
        return cls(*bases.extended_splines(edges, degree))

    def penalty_root(self) -> Float[Array, "rank free"] | None:
        return bases.second_differences(self.knot_averages) if len(self.knot_averages) > 2 else None

    def is_consistent(self) -> bool:
        return len(self.knot_averages) == len(self.terms()) and bool((np.diff(self.knot_averages) > 0).all())


class BSpline(LogLinear):
    """Cubic B-splines for the log hazard, with no penalty."""

    takes_knots: ClassVar[bool] = True
    spline: ClassVar[bool] = True

    @classmethod
    def freeze(
        cls, event_times: Float[Array, " event"], origin: float, end: float, knots: Sequence[float] | None
    ) -> Baseline:
        basis = bases.b_splines(*_knot_sequence(event_times, origin, end, knots))
        if not (basis(event_times) > 1e-12).any(1).all():
            raise DataError("too few events fall between the knots to estimate the spline. Remove a knot.")
        return cls(basis)


class MSpline(Baseline):
    """`h(t) = sum(exp(log_weight) * M(t))`, in cubic B-splines scaled to unit area (Ramsay 1988).

    The hazard is constant past the boundary, where a straight line could turn negative.
    """

    takes_knots: ClassVar[bool] = True
    flexible: ClassVar[bool] = True
    spline: ClassVar[bool] = True
    has_limit: ClassVar[bool] = True
    basis: PiecewisePolynomial
    # Of the B-splines.
    areas: Float[Array, " free"]

    @classmethod
    def freeze(
        cls, event_times: Float[Array, " event"], origin: float, end: float, knots: Sequence[float] | None
    ) -> Baseline:
        sequence, degree = _knot_sequence(event_times, origin, end, knots)
        basis = bases.b_splines(sequence, degree)
        basis.coefficients[:, 1:, [0, -1]] = 0
        return cls(basis, (sequence[degree + 1 :] - sequence[: -degree - 1]) / (degree + 1))

    def terms(self) -> list[str]:
        return [f"log_weight[{k + 1}]" for k in range(len(self.areas))]

    def start(self, log_rate: float) -> Float[Array, " free"]:
        return log_rate + np.log(self.areas)

    def sensitivity(self, t: Float[Array, " time"]) -> Float[Array, "free time"]:
        return self.basis(t)

    def log_hazard(self, free: Float[Array, " free"], t: AtNodes) -> AtNodes:
        xp, level = namespace(free), free.max()
        relative = on_pieces(self.basis, xp.exp(free - level) / self.areas, t)
        # Where a weight vanishes, rounding can leave the sum below zero.
        return level + xp.log(xp.maximum(relative, slight(1e-30, relative) / self.areas.sum()))

    def breaks(self) -> list[float]:
        return self.basis.breaks()

    def prior_precision(self) -> Float[Array, "free free"]:
        return np.eye(len(self.areas)) - 1 / len(self.areas)

    def moved(
        self, free: Float[Array, " free"], steps: Float[Array, "draw free"]
    ) -> Float[Array, "draw free"]:
        level = steps @ np.exp(free - np.logaddexp.reduce(free))[:, None]
        return free + level + linear_steps(steps - level)

    def is_consistent(self) -> bool:
        return len(self.areas) == len(self.basis.coefficients) and bool((self.areas > 0).all())


class RoystonParmar(OnLogTime):
    """`log H(t)` is a natural cubic spline in `log(t)` (Royston and Parmar 2002).

    Its slope is held in quadratic B-splines with positive weights, which keeps the hazard positive.
    `Intercept` is `log H(1)`, so with equal slopes the terms are a Weibull's.
    """

    takes_knots: ClassVar[bool] = True
    flexible: ClassVar[bool] = True
    spline: ClassVar[bool] = True
    has_limit: ClassVar[bool] = True
    # In `log_time`: the slope's basis, and its integral from 0.
    slope: PiecewisePolynomial
    rise: PiecewisePolynomial

    @classmethod
    def freeze(
        cls, event_times: Float[Array, " event"], origin: float, end: float, knots: Sequence[float] | None
    ) -> Baseline:
        first, last = event_times.min(), event_times.max()
        interior = even_knots(event_times) if knots is None else np.array(knots, float)
        if first == last or ((interior <= first) | (interior >= last)).any():
            raise DataError(
                f"the events run from {first:g} to {last:g}, and a royston_parmar baseline needs its knots "
                "strictly between those. Move the knots, or use baseline='weibull'."
            )
        log_typical_time = np.log(event_times).mean()
        slope = bases.natural_slopes(np.log([first, *interior, last]) - log_typical_time)
        return cls(log_typical_time, slope, bases.integrals(slope))

    def terms(self) -> list[str]:
        return ["Intercept", *self.positive_terms]

    @property
    def positive_terms(self) -> tuple[str, ...]:
        return tuple(f"slope[{k + 1}]" for k in range(len(self.slope.coefficients)))

    def start(self, log_rate: float) -> Float[Array, " free"]:
        return np.append(log_rate, np.zeros(len(self.slope.coefficients)))

    def _at(self, basis: PiecewisePolynomial, slopes: Float[Array, " slope"], x: Array) -> Float[Array, ""]:
        return on_pieces(basis, slopes, x * np.ones((1, 1, 1)))[0, 0, 0]

    def log_hazard(self, free: Float[Array, " free"], t: AtNodes) -> AtNodes:
        xp, x = namespace(free), self.log_time(t)
        slopes = xp.exp(free[1:])
        relative = on_pieces(self.slope, slopes, x) / self._at(self.slope, slopes, 0.0)
        return free[0] + on_pieces(self.rise, slopes, x) - x + xp.log(at_least(relative, 1e-30))

    def power(self, free: Float[Array, " free"], t: AtNodes) -> Float[Array, ""]:
        return namespace(free).exp(free[1])

    def breaks(self) -> list[float]:
        return list(np.exp(self.slope.edges + self.log_typical_time))

    def _to_intercept(self, slopes: Float[Array, " slope"]) -> Float[Array, ""]:
        typical_slope = namespace(slopes).log(self._at(self.slope, slopes, 0.0))
        return self.log_typical_time - typical_slope + self._at(self.rise, slopes, -self.log_typical_time)

    def to_reported(self, free: Float[Array, " free"]) -> Float[Array, " free"]:
        xp = namespace(free)
        slopes = xp.exp(free[1:])
        return xp.append(free[0] + self._to_intercept(slopes), slopes)

    def from_reported(self, reported: Float[Array, " free"]) -> Float[Array, " free"]:
        xp = namespace(reported)
        return xp.append(reported[0] - self._to_intercept(reported[1:]), xp.log(reported[1:]))

    def moved(
        self, free: Float[Array, " free"], steps: Float[Array, "draw free"]
    ) -> Float[Array, "draw free"]:
        return free + np.column_stack([steps[:, 0], linear_steps(steps[:, 1:])])

    def is_consistent(self) -> bool:
        return len(self.slope.coefficients) == len(self.rise.coefficients)


def even_knots(event_times: Float[Array, " event"], in_piece: int = TIMES_IN_PIECE) -> Float[Array, " knot"]:
    """They share the events equally, and are fewer when those are few or coarsely timed."""
    pieces = int(np.clip(len(np.unique(event_times)) // in_piece, 1, SPLINE_PIECES))
    knots = np.unique(np.quantile(event_times, np.arange(1, pieces) / pieces))
    return knots[(knots > event_times.min()) & (knots < event_times.max())]


def _knot_sequence(
    event_times: Float[Array, " event"], origin: float, end: float, knots: Sequence[float] | None
) -> tuple[Float[Array, " knot"], int]:
    """With the degree, which is lower where a cubic would put a spike on each of a few times."""
    degree = 3 if knots is not None or len(np.unique(event_times)) >= 8 else 1
    interior = even_knots(event_times) if knots is None else knots
    return np.pad([origin, *interior, end], degree, mode="edge").astype(float), degree
