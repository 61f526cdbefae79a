"""Places where formulas are evaluated: visits, subjects, or moments between visits."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float, Int

from jmjax.data.cohort import COUNT, SLOT, Cohort, slot_key
from jmjax.data.ragged import Groups
from jmjax.data.tables import Values, comparable, is_empty, pick, refuse
from jmjax.errors import DataError
from jmjax.kernels.arrays import Array


@dataclass(frozen=True)
class Rows:
    """`clock` names the running time. With no `visit`, a changing column is carried forward to `time`."""

    cohort: Cohort
    subject: Int[Array, " row"]
    clock: str | None = None
    time: Float[Array, " row"] | None = None
    visit: Int[Array, " row"] | None = None
    # Rows that add nothing to the likelihood, and so may hold a category that has no estimate.
    idle: Bool[Array, " row"] | None = None
    # Values that stand in for the cohort's.
    given: Mapping[str, Values] = field(default_factory=dict)

    @classmethod
    def of_subjects(cls, cohort: Cohort) -> "Rows":
        return cls(cohort, np.arange(len(cohort.ids)))

    @classmethod
    def of_visits(cls, cohort: Cohort, clock: str | None, visit: Int[Array, " row"]) -> "Rows":
        return cls(cohort, cohort.subject[visit], clock, cohort.time[visit], visit)

    @classmethod
    def of_flagged(cls, cohort: Cohort, clock: str | None, flagged: Bool[Array, " visit"]) -> "Rows":
        """If that is every visit, nothing is copied."""
        if flagged.all():
            return cls(cohort, cohort.subject, clock, cohort.time, np.arange(len(flagged)))
        return cls.of_visits(cohort, clock, np.flatnonzero(flagged))

    @classmethod
    def at_times(cls, cohort: Cohort, times: Float[Array, "subject time"]) -> "Rows":
        """Every subject at their first time, then at their second, and so on."""
        return cls(cohort, np.tile(np.arange(len(times)), times.shape[1]), cohort.clock, times.T.ravel())

    @property
    def ids(self) -> Array:
        return self.cohort.ids[self.subject]

    @cached_property
    def groups(self) -> Groups:
        cohort = self.cohort
        return cohort.groups if self.subject is cohort.subject else Groups.of(self.subject, len(cohort.ids))

    def in_slot(self, slot: int) -> "Rows":
        """With the covariates of each subject's cluster there, or of their first if they have none."""
        known = self.cohort.by_subject
        own = {
            n: known.get(slot_key(n, slot), known[slot_key(n, 0)])[self.subject] for n in self.cohort.nested
        }
        return replace(self, given={**own, SLOT: np.full(len(self.subject), float(slot)), **self.given})

    def where(self, columns: set[str]) -> str:
        """The tables that these columns came from."""
        return " and ".join(sorted({self.cohort.source.get(name, "visits") for name in columns}))

    def column(self, name: str, history: str | None = None) -> Values:
        """`history` is `"first"` or `"last"` inside those calls."""
        cohort = self.cohort
        if name in self.given:
            return self.given[name]
        if self.visit is None and history is None and (name == SLOT or name in cohort.nested):
            return self._of_any_cluster(name)
        if name == COUNT and name not in cohort.by_subject and self.time is not None:
            since = np.maximum(self.time, cohort.time[cohort.groups.first[self.subject]])
            return replace(self, time=since)._from_history(name, cohort.by_visit[name], None)
        if name == cohort.clock and history is not None:
            return self._from_history(name, cohort.time, history)
        if name == self.clock:
            return self.time
        if name in cohort.by_visit and self.visit is not None and history is None:
            values = cohort.by_visit[name]
            return values if self.subject is cohort.subject else values[self.visit]
        if name in cohort.by_subject and not (history == "last" and name in cohort.by_visit):
            return cohort.by_subject[name][self.subject]
        return self._from_history(name, cohort.by_visit[name], history)

    def _of_any_cluster(self, name: str) -> Values:
        """Clusters' effects are all alike, so the first can stand for any. Their covariates are not."""
        if name != SLOT:
            raise DataError(
                f"visits: {name!r} differs between a subject's clusters, and is needed for the whole. "
                "In a hazard, read it through sum(), mean(), min() or max() of the marker."
            )
        return np.zeros(len(self.subject))

    def _from_history(self, name: str, values: Values, history: str | None) -> Values:
        """Each subject's first value, or the last one at or before each time."""
        cohort = self.cohort
        filled = np.flatnonzero(~is_empty(values))
        # NumPy orders complex numbers by real part, then imaginary: here by subject, then time.
        keys = cohort.subject[filled] + 1j * cohort.time[filled]
        if history == "first":
            found = np.searchsorted(cohort.subject[filled], self.subject)
        else:
            assert self.time is not None, "Rows without times read only what is constant."
            found = np.searchsorted(keys, self.subject + 1j * self.time, side="right") - 1
        visit = np.append(filled, -1)[found]
        early = np.append(cohort.subject, -1)[visit] != self.subject
        if early.any():
            since = "" if self.time is None else f", from time {self.time[early].min():g},"
            refuse(
                f"visits: {name!r} is needed before its first value{since}",
                cohort.ids[np.unique(self.subject[early])],
                f"Add a row with its value then, or write first({name}) to use the first one throughout.",
                "subject",
            )
        # Which of two values at one time is read would hang on the order of the rows.
        known = comparable(values)[filled]
        tied = keys[1:][(keys[1:] == keys[:-1]) & (known[1:] != known[:-1])]
        if len(tied) and (ambiguous := np.isin(keys[found], tied)).any():
            refuse(
                f"visits: {name!r} has different values at one time",
                cohort.ids[np.unique(self.subject[ambiguous])],
                "Keep one value for each time, or give those rows different times. If it is the position "
                "along a curve, read the marker with signal(), and predict it with at=.",
                "subject",
            )
        return pick(values, visit)


class SharedRows:
    """Markers that are measured at the same visits get the very same `Rows`."""

    def __init__(self, cohort: Cohort, clock: str | None) -> None:
        self.cohort, self._clock, self._found = cohort, clock, dict[bytes, Rows]()

    def at(self, flagged: Bool[Array, " visit"]) -> Rows:
        key = np.packbits(flagged).tobytes()
        if key not in self._found:
            self._found[key] = Rows.of_flagged(self.cohort, self._clock, flagged)
        return self._found[key]
