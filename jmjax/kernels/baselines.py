"""Baseline hazards. Each supplies its parameters, its time rule and its share of the hazard."""

import abc
from collections.abc import Sequence
from typing import ClassVar, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jmjax.errors import DataError
from jmjax.kernels import bases
from jmjax.kernels.arrays import Array, namespace
from jmjax.kernels.curves import PiecewisePolynomial, horner

PSPLINE_PIECES = 8
PIECEWISE_PIECES = 6

AtNodes: TypeAlias = Float[Array, "piece node subject"]


class Baseline(eqx.Module):
    """`free` is the vector that the optimiser moves; `to_reported` gives the terms that users see."""

    takes_knots: ClassVar[bool] = False
    # Not finite at time 0: no event may happen then, and time nodes crowd towards it.
    singular: ClassVar[bool] = False
    positive_terms: ClassVar[tuple[str, ...]] = ()

    @classmethod
    @abc.abstractmethod
    def freeze(
        cls, event_times: Float[Array, " event"], origin: float, end: float, knots: Sequence[float] | None
    ) -> "Baseline": ...

    @abc.abstractmethod
    def terms(self) -> list[str]: ...

    @abc.abstractmethod
    def start(self, log_rate: float) -> Float[Array, " free"]:
        """The parameters of a constant hazard."""

    @abc.abstractmethod
    def sensitivity(self, t: Float[Array, " time"]) -> Float[Array, "free time"]:
        """The derivative of the log hazard at `start`, which scales the optimiser's steps."""

    @abc.abstractmethod
    def log_hazard(
        self, free: Float[Array, " free"], t: Float[Array, "*times"]
    ) -> Float[Array, "*times"]: ...

    def weights(
        self,
        free: Float[Array, " free"],
        bounds: Float[Array, "2 piece subject"],
        t: AtNodes,
        weights: AtNodes,
    ) -> AtNodes:
        """Quadrature weights for the hazard at the nodes `t`."""
        return weights

    def breaks(self) -> list[float]:
        return []

    def penalty_root(self) -> Float[Array, "rank free"] | None:
        """`D`, where the penalty is `smoothing * |D free|**2 / 2`."""
        return None

    def to_reported(self, free: Float[Array, " free"]) -> Float[Array, " free"]:
        return free

    def from_reported(self, reported: Float[Array, " free"]) -> Float[Array, " free"]:
        return reported


class Weibull(Baseline):
    """`h(t) = shape * t**(shape - 1) * exp(Intercept)`, held as a typical log hazard and a log shape."""

    singular: ClassVar[bool] = True
    positive_terms: ClassVar[tuple[str, ...]] = ("shape",)
    log_typical_time: Float[Array, ""]

    @classmethod
    def freeze(
        cls, event_times: Float[Array, " event"], origin: float, end: float, knots: Sequence[float] | None
    ) -> Baseline:
        return cls(np.log(event_times).mean())

    def terms(self) -> list[str]:
        return ["Intercept", "shape"]

    def start(self, log_rate: float) -> Float[Array, " free"]:
        return np.array([log_rate, 0.0])

    def _log_time(self, t: Float[Array, "*times"]) -> Float[Array, "*times"]:
        xp = namespace(t)
        return xp.where(t > 0, xp.log(xp.where(t > 0, t, 1.0)) - self.log_typical_time, 0.0)

    def sensitivity(self, t: Float[Array, " time"]) -> Float[Array, "free time"]:
        return np.stack([np.ones_like(t), self._log_time(t)])

    def log_hazard(self, free: Float[Array, " free"], t: AtNodes) -> AtNodes:
        return free[0] + jnp.expm1(free[1]) * self._log_time(t)

    def weights(
        self,
        free: Float[Array, " free"],
        bounds: Float[Array, "2 piece subject"],
        t: AtNodes,
        weights: AtNodes,
    ) -> AtNodes:
        """Below shape 1 the rule misses mass next to time 0. The first node of each piece takes it."""
        shape = jnp.exp(free[1])
        cumulative = jnp.where(bounds > 0, jnp.exp(shape * self._log_time(bounds)), 0.0)
        exact = (cumulative[1] - cumulative[0]) * jnp.exp(self.log_typical_time) / shape
        hazard = jnp.exp((shape - 1) * self._log_time(t))
        missed = exact - (weights * hazard).sum(1)
        first = np.arange(t.shape[1])[:, None] == 0
        return weights + jnp.where(
            first & (shape < 1), missed[:, None] / jnp.where(shape < 1, hazard, 1.0), 0.0
        )

    def to_reported(self, free: Float[Array, " free"]) -> Float[Array, " free"]:
        xp = namespace(free)
        return xp.stack([free[0] - free[1] - xp.expm1(free[1]) * self.log_typical_time, xp.exp(free[1])])

    def from_reported(self, reported: Float[Array, " free"]) -> Float[Array, " free"]:
        xp = namespace(reported)
        log_shape = xp.log(reported[1])
        return xp.stack([reported[0] + log_shape + (reported[1] - 1) * self.log_typical_time, log_shape])


class LogLinear(Baseline):
    """The log hazard is linear in a basis that sums to one."""

    basis: PiecewisePolynomial

    def terms(self) -> list[str]:
        return [f"log_hazard[{k + 1}]" for k in range(len(self.basis.coefficients))]

    def start(self, log_rate: float) -> Float[Array, " free"]:
        return np.full(len(self.basis.coefficients), log_rate)

    def sensitivity(self, t: Float[Array, " time"]) -> Float[Array, "free time"]:
        return self.basis(t)

    def log_hazard(self, free: Float[Array, " free"], t: AtNodes) -> AtNodes:
        # Time at risk is cut at the knots, so a piece's last node tells the polynomial for all of it.
        basis = self.basis
        interval = (basis.edges[:, None, None] < t[:, -1]).sum(0)
        within = 1.0 * (np.arange(len(basis.anchors))[:, None, None] == interval)
        table = jnp.concatenate([basis.anchors[None], jnp.tensordot(free, basis.coefficients, 1)])
        anchor, *coefficients = jnp.tensordot(table, within, 1)[:, :, None]
        return horner(coefficients, t - jax.lax.stop_gradient(anchor))

    def breaks(self) -> list[float]:
        return self.basis.breaks()


class Exponential(LogLinear):
    @classmethod
    def freeze(
        cls, event_times: Float[Array, " event"], origin: float, end: float, knots: Sequence[float] | None
    ) -> Baseline:
        return cls(bases.steps(np.zeros(0)))

    def terms(self) -> list[str]:
        return ["Intercept"]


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
    """Cubic B-splines with a second-difference penalty (Eilers and Marx 1996).

    Differences are divided by the spacing of the knot averages, so with any knots an infinite
    penalty leaves a straight line.
    """

    takes_knots: ClassVar[bool] = True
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
        outside = np.arange(1, degree + 1)
        before, after = origin - outside[::-1] * (edges[1] - origin), end + outside * (end - edges[-2])
        sequence = np.concatenate([before, edges, after])
        averages = np.convolve(sequence[1:-1], np.ones(degree) / degree, "valid")
        return cls(bases.b_splines(sequence, degree), averages)

    def penalty_root(self) -> Float[Array, "rank free"] | None:
        spacing = np.diff(self.knot_averages)
        slopes = np.diff(np.eye(len(self.knot_averages)), axis=0) * (spacing.mean() / spacing)[:, None]
        return np.diff(slopes, axis=0) if len(slopes) > 1 else None


BASELINES: dict[str, type[Baseline]] = {
    "pspline": PSpline,
    "weibull": Weibull,
    "exponential": Exponential,
    "piecewise": Piecewise,
}
