"""What happened in a window `(landmark, horizon]`, with weights that make up for censoring."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float, Int

from jmjax.kernels.arrays import Array

# Higher causes compete.
CENSORED, EVENT = 0, 1


@dataclass(frozen=True)
class Window:
    """The subjects at risk at the landmark, with the time and the cause that ended their follow-up.

    At one time, events come before censorings. So whoever is censored at the horizon is known to be free
    of the event, and the weighted share with the event is exactly Aalen and Johansen's estimate.
    """

    time: Float[Array, " subject"]
    cause: Int[Array, " subject"]
    horizon: float
    # Where unseen times were filled in, a subject is so many copies. This says whose each is.
    owner: Int[Array, " subject"] | None = None
    copies: int = 1

    def __len__(self) -> int:
        return len(self.time)

    def __getitem__(self, kept: Array) -> "Window":
        owner = None if self.owner is None else self.owner[kept]
        return Window(self.time[kept], self.cause[kept], self.horizon, owner, self.copies)

    def count(self, chosen: Bool[Array, " subject"] | None = None) -> int:
        """Of all, or of the chosen, in whole subjects."""
        return -int(-(len(self) if chosen is None else chosen.sum()) // self.copies)

    def pooled(self, influence: Float[Array, " subject"]) -> Float[Array, " owner"]:
        """Copies of one subject are not independent, so their influences add up."""
        if self.owner is None or len(influence) != len(self):
            return influence
        return np.bincount(np.unique(self.owner, return_inverse=True)[1], influence)

    @cached_property
    def case(self) -> Bool[Array, " subject"]:
        return (self.cause == EVENT) & (self.time <= self.horizon)

    @cached_property
    def lost(self) -> Bool[Array, " subject"]:
        return (self.cause == CENSORED) & (self.time < self.horizon)

    @property
    def reaches_horizon(self) -> bool:
        """Whether someone was followed that far, or there was no need to."""
        return len(self) > 0 and bool(self.time.max() >= self.horizon or not self.lost.any())

    @property
    def rarer_outcome(self) -> int:
        """The number of cases or of controls, whichever is less."""
        return min(self.count(self.case), self.count(~self.case & ~self.lost))

    @cached_property
    def weights(self) -> Float[Array, " subject"]:
        """One over the reverse Kaplan-Meier chance of being followed until the outcome was known."""
        outlasted, leaving, staying = self._censorings
        inverse = np.cumprod(np.append(1.0, 1 + leaving / np.maximum(staying, 1)))
        return np.where(self.lost, 0.0, inverse[outlasted])

    def through_weights(self, change: Float[Array, " subject"]) -> Float[Array, " subject"]:
        """Each subject's influence on a statistic by way of the censoring curve.

        `change` is the statistic's derivative by the log of each subject's weight.
        """
        outlasted, leaving, staying = self._censorings
        mean_later = _sum_beyond(outlasted, len(leaving), change) / np.maximum(staying, 1)
        expected = np.cumsum(np.append(0.0, mean_later * leaving / (leaving + staying)))
        return self.lost * np.append(mean_later, 0.0)[outlasted] - expected[outlasted + self.lost]

    def influence(self, change: Float[Array, " subject"]) -> Float[Array, " subject"]:
        """On a statistic that sees the subjects only through their weights."""
        return change + self.through_weights(change)

    @cached_property
    def _censorings(self) -> tuple[Int[Array, " subject"], Int[Array, " time"], Int[Array, " time"]]:
        """How many times of censoring each subject outlasted, and how many left and stayed at each."""
        times, leaving = np.unique(self.time[self.lost], return_counts=True)
        outlasted = np.searchsorted(times, self.time)
        return outlasted, leaving, _sum_beyond(outlasted, len(times))


def _sum_beyond(position: Int[Array, " subject"], count: int, values: Array = None) -> Array:
    """For each of `count` positions, the sum over the subjects past it."""
    return np.bincount(position, values, count + 1)[::-1].cumsum()[::-1][1:]
