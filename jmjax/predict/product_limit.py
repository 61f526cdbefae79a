"""Aalen and Johansen's cumulative incidence, from the events seen and from a model's hazards.

With no competing cause it is one minus Kaplan and Meier's survival. For events that can repeat, and for
transitions, Nelson and Aalen's cumulative hazard takes its place.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from jaxtyping import Bool, Float, Int

from jmjax.data.ragged import Groups
from jmjax.kernels.arrays import Array


@dataclass(frozen=True)
class Accrued:
    """One cause's hazard in each piece. It comes evenly, or in `steps`: their times and relative sizes."""

    amounts: Float[Array, " piece"]
    steps: tuple[Float[Array, " step"], Float[Array, " step"]] | None = None

    def scale(self, t: Float[Array, "*times"]) -> Float[Array, "*times"]:
        if self.steps is None:
            return t
        return np.append(0.0, self.steps[1].cumsum())[np.searchsorted(self.steps[0], t, "right")]


@dataclass(frozen=True)
class AtRisk:
    """Spells at risk, `(start, stop]`, and whether the event or a competing one ended it."""

    start: Float[Array, " subject"]
    stop: Float[Array, " subject"]
    event: Bool[Array, " subject"]
    competing: Bool[Array, " subject"]

    @property
    def _from(self) -> Float[Array, " subject"]:
        """The first to enter count from that very time, and so does whoever enters and leaves at once."""
        at_once = (self.start == self.start.min()) | (self.start == self.stop)
        return np.where(at_once, np.nextafter(self.start, -np.inf), self.start)

    def count(self, times: Float[Array, " time"]) -> Int[Array, " time"]:
        return np.searchsorted(np.sort(self._from), times) - np.searchsorted(np.sort(self.stop), times)

    @np.errstate(all="ignore")
    def observed(self, times: Float[Array, " time"], level: float) -> Float[Array, "3 time"]:
        """The estimate and its interval: Greenwood's variance, extended, on the scale of log(-log(1 - F))."""
        steps, which = np.unique(self.stop, return_inverse=True)
        own, lost = (np.bincount(which, ended) for ended in (self.event, self.event | self.competing))
        count = self.count(steps).astype(float)
        before = np.cumprod(np.append(1.0, 1 - lost / count))[:-1]
        risk = np.cumsum(before * own / count).clip(max=1)

        greenwood, cross = np.where(lost < count, lost / count / (count - lost), 0), before * own / count**2
        variance = (
            risk**2 * np.cumsum(greenwood)
            - 2 * risk * np.cumsum(risk * greenwood + cross)
            + np.cumsum(risk * (risk * greenwood + 2 * cross) + cross * before * (1 - own / count))
        )
        hazard = -np.log1p(-risk)
        spread = NormalDist().inv_cdf((1 + level) / 2) * np.sqrt(variance.clip(0)) / ((1 - risk) * hazard)
        ends = -np.expm1(-hazard * np.exp(np.outer([-1, 1], spread)))
        # Where nobody has had the event yet, or everybody has, there is no interval.
        ends[:, (risk == 0) | (risk > 1 - 1e-12)] = np.nan
        table = np.insert(np.vstack([risk, ends]), 0, [0, np.nan, np.nan], axis=1)
        return table[:, np.searchsorted(steps, times, "right")]

    def expected(
        self, bounds: Float[Array, "2 piece"], causes: Sequence[Accrued], times: Float[Array, " time"]
    ) -> Float[Array, " time"]:
        """The same estimate with hazards in place of events: the event's, and then its rivals'."""
        grid, each = self._mean_hazards(bounds, causes, times)
        # A jump is a chance.
        jumps = np.array([cause.steps is not None for cause in causes])
        lost = each[~jumps].sum(0) - np.log1p(-each[jumps].sum(0).clip(max=1 - 1e-12))
        share = np.divide(each[0], each.sum(0), out=np.zeros(len(lost)), where=each.sum(0) > 0).clip(0, 1)
        risk = np.cumsum(np.append(0.0, -np.exp(lost - np.cumsum(lost)) * np.expm1(-lost) * share))
        return risk[np.searchsorted(grid, times)].clip(0, 1)

    @np.errstate(all="ignore")
    def observed_hazard(
        self, owner: Int[Array, " subject"], times: Float[Array, " time"], level: float
    ) -> Float[Array, "3 time"]:
        """The cumulative hazard, and on its log an interval that lets one `owner`'s spells be dependent.

        An owner's influence on it is `c - m * drift`, where `c`, and the number `m` of their spells at risk,
        change only at the ends of those. So the sum of squares needs only running sums
        (Lawless and Nadeau 1995).
        """
        steps, events = np.unique(self.stop[self.event], return_counts=True)
        count = self.count(steps).astype(float)

        def so_far(jumps: Array, at: Array) -> Array:
            return np.append(0.0, jumps.cumsum())[np.searchsorted(steps, at, "right")]

        edges, sign = np.append(self._from, self.stop), np.repeat([1.0, -1.0], len(owner))
        changes = np.stack([sign * so_far(events / count**2, edges), sign])
        changes[0, len(owner) :] += self.event / np.maximum(self.count(self.stop), 1)
        order = np.lexsort((edges, np.tile(owner, 2)))
        edges, changes, groups = (
            edges[order],
            changes[:, order],
            Groups.of(np.tile(owner, 2), owner.max() + 1),
        )
        totals = groups.sum(changes)
        after = changes.cumsum(1) - groups.spread(totals.cumsum(1) - totals)
        gains = (after[:, None] * after - (after - changes)[:, None] * (after - changes))[
            ..., edges.argsort()
        ]
        sums = np.insert(gains.cumsum(2), 0, 0, axis=2)[..., np.searchsorted(np.sort(edges), times, "right")]
        hazard, drift = so_far(events / count, times), so_far(events / count**2, times)
        variance = sums[0, 0] - 2 * drift * sums[0, 1] + drift**2 * sums[1, 1]
        spread = NormalDist().inv_cdf((1 + level) / 2) * np.sqrt(variance.clip(0)) / hazard
        return np.vstack([hazard, np.where(hazard > 0, hazard * np.exp(np.outer([-1, 1], spread)), np.nan)])

    def expected_hazard(
        self, bounds: Float[Array, "2 piece"], own: Accrued, times: Float[Array, " time"]
    ) -> Float[Array, " time"]:
        grid, gained = self._mean_hazards(bounds, [own], times)
        return np.append(0.0, gained.cumsum())[np.searchsorted(grid, times)].clip(0)

    def _mean_hazards(
        self, bounds: Float[Array, "2 piece"], causes: Sequence[Accrued], times: Float[Array, " time"]
    ) -> tuple[Float[Array, " edge"], Float[Array, "k edge-1"]]:
        """What those at risk accrue on average, in each step of a grid."""
        even = np.linspace(self.start.min(), self.stop.max(), 200)
        grid = np.unique(np.concatenate([self.start, self.stop, times, even]))
        place, totals = np.searchsorted(grid, bounds), []
        for cause in causes:
            scale, ends = cause.scale(grid), cause.scale(bounds)
            length = np.diff(ends, axis=0)[0]
            change = np.outer([1, -1], cause.amounts / np.where(length > 0, length, np.inf))
            slope, shift = (
                np.bincount(place.ravel(), w.ravel(), len(grid)).cumsum() for w in (change, change * ends)
            )
            totals.append(slope * scale - shift)
        count = np.searchsorted(np.sort(self.start), grid[1:]) - np.searchsorted(np.sort(self.stop), grid[1:])
        return grid, np.diff(totals) * (count > 0) / np.maximum(count, 1)
