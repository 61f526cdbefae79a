"""Aalen and Johansen's cumulative incidence, from the events seen and from a model's hazards.

With no competing cause it is one minus Kaplan and Meier's survival.
"""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from jaxtyping import Bool, Float, Int

from jmjax.kernels.arrays import Array


@dataclass(frozen=True)
class AtRisk:
    """Each subject's time at risk, `(start, stop]`, and whether the event or a competing one ended it."""

    start: Float[Array, " subject"]
    stop: Float[Array, " subject"]
    event: Bool[Array, " subject"]
    competing: Bool[Array, " subject"]

    def count(self, times: Float[Array, " time"]) -> Int[Array, " time"]:
        """The first to enter count from that very time, and so does whoever enters and leaves at once."""
        at_once = (self.start == self.start.min()) | (self.start == self.stop)
        start = np.where(at_once, np.nextafter(self.start, -np.inf), self.start)
        return np.searchsorted(np.sort(start), times) - np.searchsorted(np.sort(self.stop), times)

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
        self, bounds: Float[Array, "2 piece"], accrued: Float[Array, "2 piece"], times: Float[Array, " time"]
    ) -> Float[Array, " time"]:
        """The same estimate with hazards in place of events. `accrued` is the event's, then all causes'."""
        even = np.linspace(self.start.min(), self.stop.max(), 200)
        grid = np.unique(np.concatenate([self.start, self.stop, times, even]))
        rates, place = accrued / (bounds[1] - bounds[0]), np.searchsorted(grid, bounds).ravel()
        totals = []
        for rate in rates:
            change = np.concatenate([rate, -rate])
            slope, shift = (
                np.bincount(place, w, len(grid)).cumsum() for w in (change, change * bounds.ravel())
            )
            totals.append(slope * grid - shift)
        count = np.searchsorted(np.sort(self.start), grid[1:]) - np.searchsorted(np.sort(self.stop), grid[1:])
        own, lost = np.diff(totals) * (count > 0) / np.maximum(count, 1)
        chance = np.divide(-np.expm1(-lost), lost, out=np.ones(len(lost)), where=lost != 0) * own
        risk = np.cumsum(np.append(0.0, np.exp(lost - np.cumsum(lost)) * chance))
        return risk[np.searchsorted(grid, times)].clip(0, 1)
