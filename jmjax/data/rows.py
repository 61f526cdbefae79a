"""Places where formulas are evaluated: visits, subjects, or moments between visits."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from jmjax.data.cohort import Cohort, pick
from jmjax.data.tables import Values, is_empty, refuse
from jmjax.kernels.arrays import Array


@dataclass(frozen=True)
class Rows:
    """`clock` names the running time. With no `visit`, a changing column is carried forward to `time`."""

    cohort: Cohort
    subject: Int[Array, " row"]
    clock: str | None = None
    time: Float[Array, " row"] | None = None
    visit: Int[Array, " row"] | None = None

    @classmethod
    def of_subjects(cls, cohort: Cohort) -> "Rows":
        return cls(cohort, np.arange(len(cohort.ids)))

    @classmethod
    def of_visits(cls, cohort: Cohort, clock: str | None, visit: Int[Array, " row"]) -> "Rows":
        return cls(cohort, cohort.subject[visit], clock, cohort.time[visit], visit)

    @property
    def ids(self) -> Array:
        return self.cohort.ids[self.subject]

    def where(self, columns: set[str]) -> str:
        """The tables that these columns came from."""
        return " and ".join(sorted({self.cohort.source.get(name, "visits") for name in columns}))

    def column(self, name: str, history: str | None = None) -> Values:
        """`history` is `"first"` or `"last"` inside those calls."""
        cohort = self.cohort
        if name == self.clock and history is None:
            return self.time
        if name in cohort.by_visit and self.visit is not None and history is None:
            return cohort.by_visit[name][self.visit]
        if name in cohort.by_subject and (history != "last" or name not in cohort.by_visit):
            return cohort.by_subject[name][self.subject]
        values = cohort.time if name == self.clock else cohort.by_visit[name]
        if history == "first":
            return cohort.first_filled(values)[self.subject]
        return self._carried_forward(name, values)

    def _carried_forward(self, name: str, values: Values) -> Values:
        """The last value at or before each time."""
        cohort = self.cohort
        filled = np.flatnonzero(~is_empty(values))
        # NumPy orders complex numbers by real part, then imaginary: here by subject, then time.
        keys = cohort.subject[filled] + 1j * cohort.time[filled]
        last = np.append(filled, -1)[np.searchsorted(keys, self.subject + 1j * self.time, side="right") - 1]
        early = np.append(cohort.subject, -1)[last] != self.subject
        if early.any():
            refuse(
                f"visits: {name!r} is needed before its first value",
                cohort.ids[np.unique(self.subject[early])],
                f"Add its value at the start of follow-up, or write first({name}) to use the first one throughout.",
                "subject",
            )
        return pick(values, last)
