"""Who is at risk at each event time, and the hazard's columns there. A *pair* is one subject at one time."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float, Int

from jmjax.data.atoms import Atom
from jmjax.data.design import Dataset
from jmjax.data.layout import Name
from jmjax.data.ragged import Groups
from jmjax.data.risk_rows import RiskRows
from jmjax.errors import DataError
from jmjax.kernels.arrays import Array

# Pairs times the numbers kept for each. It holds memory to about 2 GB.
MAX_NUMBERS = 120_000_000
# Indices and working arrays.
OVERHEAD = 5


@dataclass(frozen=True)
class RiskSets:
    """Pairs are sorted by time. Every time has an event."""

    risk: RiskRows
    times: Float[Array, " time"]
    count: Int[Array, " time"]
    subject: Int[Array, " pair"]
    event: Bool[Array, " pair"]

    @classmethod
    def of(cls, dataset: Dataset, risk: RiskRows, more: int = 0) -> "RiskSets":
        """At risk on `(start, stop]`, and at the origin itself. The caller keeps `more` numbers a pair."""
        name = risk.design.name
        outcome = dataset.follow_up.outcomes[name]
        times = np.unique(outcome.stop[outcome.status])
        at_start = (outcome.start == dataset.design.origin) | outcome.status & (outcome.start == outcome.stop)
        first = np.where(at_start, *(np.searchsorted(times, outcome.start, s) for s in ("left", "right")))
        count = np.searchsorted(times, outcome.stop, "right") - first
        if count.sum() > (limit := MAX_NUMBERS // (len(risk.design.columns) + more + OVERHEAD)):
            raise DataError(
                f"The risk sets of {name!r} hold {count.sum():,} subjects at {len(times):,} event times, "
                f"and the limit for this method and model is {limit:,}. Round the times so that fewer "
                "differ, or use method='joint', whose cost is linear in the subjects."
            )
        subject = np.repeat(np.arange(len(count)), count)
        at = np.arange(len(subject)) - np.repeat(np.cumsum(count) - count - first, count)
        order = np.argsort(at.astype(np.min_scalar_type(len(times))), kind="stable")
        subject, at = subject[order], at[order]
        event = outcome.status[subject] & (outcome.stop[subject] == times[at])
        return cls(risk, times, np.bincount(at, minlength=len(times)), subject, event)

    def with_events(self, kept: Bool[Array, " pair"]) -> Bool[Array, " pair"]:
        """These pairs, at the times when one of them is an event."""
        return kept & self.spread(self.sum(1 * (kept & self.event)) > 0)

    def among(self, kept: Bool[Array, " pair"]) -> "RiskSets":
        kept = self.with_events(kept)
        count = self.sum(1 * kept)
        return RiskSets(
            self.risk, self.times[count > 0], count[count > 0], self.subject[kept], self.event[kept]
        )

    @cached_property
    def names(self) -> list[Name]:
        return [(self.risk.design.name, column.name) for column in self.risk.design.columns]

    @cached_property
    def first(self) -> Int[Array, " time"]:
        return np.cumsum(self.count) - self.count

    def sum(self, values: Float[Array, "*row pair"]) -> Float[Array, "*row time"]:
        return np.add.reduceat(values, self.first, axis=-1)

    def spread(self, values: Float[Array, "*row time"]) -> Float[Array, "*row pair"]:
        return values.repeat(self.count, axis=-1)

    def by_subject(self, values: Float[Array, "row pair"]) -> Float[Array, "row subject"]:
        return np.array([np.bincount(self.subject, row, len(self.risk.status)) for row in values])

    def last_before(self, subject: Int[Array, " row"], time: Float[Array, " row"]) -> Int[Array, " pair"]:
        """Among rows sorted by subject and time, each pair's last one strictly before its time, or -1."""
        # With times as ranks, one integer sorts by both.
        width = len(self.times) + 1
        keys = subject * width + np.searchsorted(self.times, time, "right")
        found = np.searchsorted(keys, self.subject * width + self.spread(np.arange(width - 1)), "right") - 1
        return np.where(found >= Groups.of(subject, len(self.risk.status)).first[self.subject], found, -1)

    @cached_property
    def _piece(self) -> Int[Array, " pair"]:
        if not self.risk.changes.any():
            return self.subject
        ended = self.last_before(self.risk.pieces.subject, self.risk.pieces.bounds[1])
        return np.where(ended < 0, self.risk.groups.first[self.subject], ended + 1)

    @cached_property
    def _curves(self) -> list[Float[Array, " time"]]:
        return [np.broadcast_to(curve(self.times), self.times.shape) for curve in self.risk.curves]

    def columns(self, weight: Callable[[Atom], Array | None]) -> Float[Array, "column+1 pair"]:
        """The hazard's columns, then its offset. `weight` is what multiplies an atom; None leaves it out."""
        risk = self.risk
        columns = np.zeros((len(risk.design.columns) + 1, len(self.subject)))
        for atom, multiplier, curve in zip(risk.atoms, risk.multipliers, risk.curve_of_atom, strict=True):
            if (times := weight(atom)) is not None:
                row = -1 if atom.column is None else atom.column
                columns[row] += multiplier[self._piece] * self.spread(self._curves[curve]) * times
        return columns

    def spreads(self, columns: Float[Array, "column pair"]) -> dict[Name, float]:
        """Each column's standard deviation, with every subject counting once."""
        seen = np.bincount(self.subject)
        share, subjects = 1 / seen[self.subject], np.count_nonzero(seen)
        squares = [(row - row @ share / subjects) ** 2 @ share / max(subjects - 1, 1) for row in columns]
        return dict(zip(self.names, np.sqrt(squares).tolist(), strict=True))
