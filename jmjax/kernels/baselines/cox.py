"""The unspecified baseline: a cumulative hazard that jumps at each event time.

A sum over every jump would make the cost quadratic in subjects. Instead, the jumps within a piece of time are
replaced by the polynomial density with the same first moments, which the usual quadrature integrates. Moments
come from running sums. For a hazard ratio that is constant in the piece, one moment is exact.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jmjax.kernels.arrays import Array, namespace
from jmjax.kernels.baselines.base import TIE, AtNodes, Baseline, KernelBaseline, distinct

# Where hazard ratios change with time: the equal parts that time is cut in, and the moments kept of each.
SEGMENTS, MOMENTS = 6, 8
# Moments are on a segment's scale. A short piece uses only those whose rounding error grows this little.
MAGNIFICATION = 1e5
# Runs of jumps that share an error in predictions, in one stratum and in all.
BLOCKS, ALL_BLOCKS = 48, 128
# The hazard is shown as its mean between times that are this many parts of the jumps apart.
SHOWN = 10
TRACE, MOST_LARGE = 1e-30, 48
GRAIN, MOST_GRAINS = 5e-4, 4000


class Cox(Baseline):
    """It has no terms. A fit profiles the jumps out, and leaves them here."""

    flexible: ClassVar[bool] = True
    stepped: ClassVar[bool] = True
    origin: Float[Array, ""]
    times: Float[Array, " time"]
    # Over `exp(level)`, which keeps them finite whatever the covariates' centres.
    jumps: Float[Array, "stratum time"]
    level: Float[Array, ""]
    # The log of each stratum's blocks is normal, with these slopes in the free vector and then in noise.
    errors: Float[Array, "stratum block free+noise"]

    @classmethod
    def freeze(
        cls, event_times: Float[Array, " event"], origin: float, end: float, knots: Sequence[float] | None
    ) -> Baseline:
        times = distinct(event_times)
        return cls(np.float64(origin), times, np.zeros((1, len(times))), np.float64(0), np.zeros((1, 1, 1)))

    def terms(self) -> list[str]:
        return []

    def start(self, log_rate: float) -> Float[Array, " free"]:
        return np.zeros(0)

    def sensitivity(self, t: Float[Array, " time"]) -> Float[Array, "2 time"]:
        """The main directions that the jumps take up, though they are not terms."""
        return np.stack([np.ones_like(t), t - self.origin])[: len(self.times)]

    def log_hazard(self, free: Float[Array, " free"], t: Float[Array, "*times"]) -> Float[Array, "*times"]:
        """For show: the mean over a run of jumps, in the first stratum."""
        ends = _last_of_parts(len(self.times), SHOWN)
        block = in_runs(len(self.times), self.errors.shape[1])
        total = jnp.cumsum(self.jumps[0] * (jnp.exp(free[block]) if len(free) else 1))[ends]
        means = jnp.diff(total, prepend=0) / jnp.diff(self.times[ends], prepend=self.origin)
        return self.level + jnp.log(jnp.append(means, 0)[(self.times[ends] < t[..., None]).sum(-1)])

    def of_stratum(self, index: Int[Array, "*#any"]) -> Self:
        return replace(self, jumps=self.jumps[index][None])

    def in_grains(self) -> Self:
        """Each jump as many small ones, a moment apart, so that it can bring a Poisson number of events."""
        count = int(np.clip(np.ceil(self.jumps.max() / GRAIN), 1, MOST_GRAINS))
        times = (self.times[:, None] - 4 * TIE * self.times[-1] * np.arange(count)).ravel()
        order = np.argsort(times)
        return replace(self, times=times[order], jumps=np.repeat(self.jumps / count, count, 1)[:, order])

    def is_consistent(self) -> bool:
        shaped = self.jumps.shape == (len(self.errors), len(self.times)) and self.errors.size > 0
        rising = (np.diff(self.times, prepend=self.origin) > 0).all()
        return bool(shaped and rising and (self.jumps >= 0).all() and self.errors.shape[1] <= len(self.times))

    def segments(self, steady: bool, rough: bool) -> "Segments":
        """`rough` hazard ratios are steep near 0, so parts grow from the first jump."""
        first, last = self.times[0], self.times[-1]
        edges = np.linspace(self.origin, last, 2 if steady else SEGMENTS + 1)
        if rough:
            edges = np.union1d(edges, first * 3.0 ** np.arange(np.log(edges[1] / first) / np.log(3)) / 2)
        return Segments(edges[edges >= self.origin], steady)

    def for_kernel(self, steady: bool, rough: bool, windows: bool) -> "Jumps":
        segments, thresholds = self.segments(steady, rough), just_before(self.times)
        sums = np.cumsum(self.jumps * segments.powers(thresholds, MOMENTS)[:, None], -1)
        count = self.errors.shape[1]
        blocks = np.searchsorted(in_runs(len(thresholds), count), np.arange(count + 1))
        table = np.pad(sums, ((0, 0), (0, 0), (1, 0)))
        return Jumps(segments, self.level, self.times, table, blocks, np.zeros((), int), windows)


class UncertainCox(Cox):
    """With a term for the log of a factor on each block, so that draws of the parameters carry its error."""

    def terms(self) -> list[str]:
        return [f"jumps[{k + 1}]" for k in range(self.errors.shape[1])]

    def moved(
        self, free: Float[Array, " free"], steps: Float[Array, "draw free"]
    ) -> Float[Array, "draw free"]:
        """About their common level the factors are gamma (Wilson and Hilferty), so sums keep their mean."""
        level = steps.mean(1, keepdims=True)
        cube_root = 1 - ((steps - level) ** 2).mean(0) / 9 + (steps - level) / 3
        return free + level + 3 * np.log(np.maximum(cube_root, 0.01))


class Segments(eqx.Module):
    """Parts of time, each with a coordinate that runs from -1 to 1."""

    edges: Float[Array, " edge"]
    # Whether every hazard ratio is constant between changes of covariates.
    steady: bool = eqx.field(static=True)

    def scale(self, t: Float[Array, "*times"]) -> tuple[Float[Array, "*times"], Float[Array, "*times"]]:
        """The centre and half-width of the part that holds each time."""
        xp = namespace(t, self.edges)
        lower, upper = self.edges[0] + 0 * t, self.edges[1] + 0 * t
        for k in range(1, len(self.edges) - 1):
            lower, upper = (
                xp.where(t > self.edges[k], self.edges[k + j], old) for j, old in enumerate((lower, upper))
            )
        return (lower + upper) / 2, (upper - lower) / 2

    def powers(self, t: Float[Array, " time"], count: int) -> Float[Array, "moment time"]:
        centre, half = self.scale(t)
        return np.vander((t - centre) / half, count, increasing=True).T

    def spread(
        self,
        moments: Float[Array, "moment piece subject"],
        bounds: Float[Array, "2 piece subject"],
        t: AtNodes,
        weights: AtNodes,
    ) -> AtNodes:
        """Each node's share of the jumps, by expanding them in Legendre polynomials on the piece."""
        middle, half = (bounds[0] + bounds[1]) / 2, (bounds[1] - bounds[0]) / 2
        half = jnp.where(half > 0, half, 1.0)
        centre, whole = self.scale(middle)
        zoom, offset, x = whole / half, (middle - centre) / whole, (t - middle[:, None]) / half[:, None]
        nodes, density = (weights > 0).sum(1), moments[0][:, None]
        # `sums[l]` sums the jumps, times the polynomial, times the segment's coordinate to the power l.
        sums, polynomial, earlier_sums, earlier = moments[: t.shape[1] - 1], 1.0, 0 * moments, 0.0
        for m in range(1, len(sums)):
            kept = (m < nodes) & (4 * zoom < MAGNIFICATION ** (1 / m))
            times_x = kept * zoom * (sums[1:] - offset * sums[:-1])
            later = ((2 * m - 1) * times_x - (m - 1) * earlier_sums[: len(times_x)]) / m
            sums, earlier_sums = later, sums
            polynomial, earlier = ((2 * m - 1) * x * polynomial - (m - 1) * earlier) / m, polynomial
            density += (2 * m + 1) * (kept * sums[0])[:, None] * polynomial
        total = weights.sum(1, keepdims=True)
        return weights * density / jnp.where(total > 0, total, 1.0)


class OnSegments(KernelBaseline):
    """A Cox baseline as the kernel sees it. An event's own jump is left out, as a constant."""

    stepped: ClassVar[bool] = True
    segments: Segments
    level: Float[Array, ""]

    @property
    def first_time_nodes(self) -> int | None:
        return 1 if self.segments.steady else 7

    def breaks(self) -> list[float]:
        return [] if self.segments.steady else list(self.segments.edges[1:])

    def log_hazard(self, free: Float[Array, " free"], t: AtNodes) -> AtNodes:
        return self.level + jnp.zeros_like(t)


class Measured(OnSegments):
    """While fitting, a batch brings its own moments, so that no call's cost grows with the cohort."""

    moments: Float[Array, "moment piece subject"]

    def weights(
        self,
        free: Float[Array, " free"],
        bounds: Float[Array, "2 piece subject"],
        t: AtNodes,
        weights: AtNodes,
    ) -> AtNodes:
        return self.segments.spread(self.moments, bounds, t, weights)


class Jumps(OnSegments):
    """Once fitted, any piece's moments are looked up. `free`, if any, scales the blocks."""

    times: Float[Array, " time"]
    sums: Float[Array, "moment stratum 1+time"]
    # How many jumps come before each block.
    blocks: Int[Array, " 1+block"]
    stratum: Int[Array, "#piece #subject"]
    # Whether its events are known only to lie in intervals.
    windows: bool = eqx.field(static=True)

    def of_stratum(self, index: Int[Array, "*#any"]) -> Self:
        return replace(self, stratum=index)

    def large_jumps(self) -> list[float]:
        """Both sides of each jump that is too large to spread over a piece, where it has rivals."""
        sizes = np.diff(self.sums[0]).max(0)
        times = self.times[np.argsort(-sizes)[: MOST_LARGE * self.windows]]
        return [*(times - 2 * TIE * self.times[-1]), *times]

    def _passed(self, t: Float[Array, "*times"]) -> Int[Array, "*times"]:
        return jnp.searchsorted(just_before(self.times), t, "right")

    def last_jump(self, t: Float[Array, "*times"]) -> Float[Array, "*times"]:
        return jnp.asarray(self.times)[self._passed(t) - 1]

    def weights(
        self,
        free: Float[Array, " free"],
        bounds: Float[Array, "2 piece subject"],
        t: AtNodes,
        weights: AtNodes,
    ) -> AtNodes:
        passed = self._passed(bounds)
        sums = jnp.asarray(self.sums)[: t.shape[1] - 1]
        moments = sums[:, self.stratum, passed[1]] - sums[:, self.stratum, passed[0]]
        if len(free):
            at_edges = jnp.moveaxis(sums[0][:, self.blocks][self.stratum + 0 * passed[0]], -1, 0)
            ends = jnp.clip(sums[0, self.stratum, passed][:, None], at_edges[:-1], at_edges[1:])
            scaled = (jnp.exp(free)[:, None, None] * (ends[1] - ends[0])).sum(0)
            moments *= scaled / jnp.where(moments[0] > 0, moments[0], 1.0)
        shares = self.segments.spread(moments, bounds, t, weights)
        # A new subject's window may hold no jump. A trace of hazard keeps what it says about their effects.
        return shares + TRACE * weights if self.windows else shares


def just_before(times: Float[Array, " time"]) -> Float[Array, " time"]:
    """When each jump counts as passed, so that rounding breaks no tie."""
    return times - TIE * times[-1]


def in_runs(times: int, count: int) -> Int[Array, " time"]:
    return np.arange(times) * count // times


def _last_of_parts(times: int, count: int) -> Int[Array, " part"]:
    return np.flatnonzero(np.diff(in_runs(times, min(count, times)), append=-1))
