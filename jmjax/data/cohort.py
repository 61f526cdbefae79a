"""The two tables joined by id, with each column known to be constant in a subject or changing."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jmjax.data.tables import Categories, Table, Values, as_text, comparable, is_empty, match_ids, refuse
from jmjax.errors import DataError, MissingColumnError, unknown
from jmjax.kernels.arrays import Array
from jmjax.spec.model import ModelSpec


@dataclass(frozen=True)
class Cohort:
    """Visits are sorted by subject, then time."""

    ids: Array
    subject: Int[Array, " visit"]
    time: Float[Array, " visit"]
    by_subject: dict[str, Values]
    by_visit: dict[str, Values]
    # The table that each column came from, for messages.
    source: dict[str, str]
    # Rows left out, by reason, for the report.
    dropped: Counter[str] = field(default_factory=Counter)

    def without(self, reason: str, subjects: Array | None = None, visits: Array | None = None) -> "Cohort":
        """Leave out the flagged subjects, with their visits, or the flagged visits."""
        counted = int((visits if subjects is None else subjects).sum())  # type: ignore[union-attr]
        keep = np.ones(len(self.ids), bool) if subjects is None else ~subjects
        rows = keep[self.subject] if visits is None else ~visits
        return replace(
            self,
            ids=self.ids[keep],
            subject=(np.cumsum(keep) - 1)[self.subject[rows]],
            time=self.time[rows],
            by_subject={name: values[keep] for name, values in self.by_subject.items()},
            by_visit={name: values[rows] for name, values in self.by_visit.items()},
            dropped=self.dropped + Counter({reason: counted}),
        )

    def first_filled(self, values: Values) -> Values:
        """Each subject's first value that is not empty."""
        rows = np.flatnonzero(~is_empty(values))
        rows = rows[np.diff(self.subject[rows], prepend=-1) != 0]
        chosen = np.full(len(self.ids), -1)
        chosen[self.subject[rows]] = rows
        return pick(values, chosen)

    def differs_from(self, values: Values, by_subject: Values) -> Bool[Array, " visit"]:
        expected = by_subject[self.subject]
        return ~is_empty(values) & ~is_empty(expected) & (comparable(values) != comparable(expected))

    def with_constants_by_subject(self) -> "Cohort":
        """A visit column that never changes within a subject holds at any time."""
        constant = {}
        for name, values in self.by_visit.items():
            first = self.first_filled(values)
            if name not in self.by_subject and not self.differs_from(values, first).any():
                constant[name] = first
        return replace(self, by_subject=self.by_subject | constant)


def pick(values: Values, rows: Int[Array, " row"]) -> Values:
    """Those rows, and an empty cell for row -1."""
    if isinstance(values, Categories):
        return replace(values, codes=np.append(values.codes, -1)[rows])
    return np.append(values, np.nan)[rows]


def join(spec: ModelSpec, visits: Any, subjects: Any) -> Cohort:
    if visits is None and (subjects is None or spec.markers):
        raise DataError("The model needs a table of visits." if spec.markers else "No table was given.")
    given = {"visits": visits, "subjects": subjects}
    tables = {
        n: Table.wrap(n, table, spec.id, spec.columns) for n, table in given.items() if table is not None
    }
    if (
        not spec.markers
        and "subjects" not in tables
        and (spec.time is None or spec.time not in tables["visits"])
    ):
        tables = {"subjects": replace(tables["visits"], name="subjects")}
    wanted = _check_columns(spec, tables)
    ids = _subject_ids(spec, tables)

    cohort = Cohort(ids, np.zeros(0, int), np.zeros(0), {}, {}, {})
    if table := tables.get("visits"):
        subject = match_ids(ids, table.ids)
        if (subject < 0).any():
            refuse(
                f"visits: {spec.id!r} has an id that is not in subjects",
                table.ids[subject < 0],
                "Add those subjects, or remove their visits.",
            )
        timed = spec.time is not None and spec.time in table
        time = (
            numbers(table[str(spec.time)], f"visits: {spec.time!r}", table.ids)
            if timed
            else np.zeros(len(subject))
        )
        order = np.lexsort((time, subject))
        columns = {name: table[name][order] for name in wanted if name in table}
        cohort = Cohort(ids, subject[order], time[order], {}, columns, dict.fromkeys(columns, "visits"))
    if table := tables.get("subjects"):
        # A marker's column may share its name with a baseline summary in subjects.
        columns = {
            n: table[n] for n in wanted if n in table and not (n in spec.measured and n in cohort.by_visit)
        }
        for name in columns.keys() & cohort.by_visit.keys() - {spec.time}:
            _check_agreement(cohort, name, columns[name])
        by_visit = {name: values for name, values in cohort.by_visit.items() if name not in columns}
        source = cohort.source | dict.fromkeys(columns, "subjects")
        cohort = replace(cohort, by_subject=columns, by_visit=by_visit, source=source)
    return cohort


def numbers(values: Values, where: str, ids: Array, advice: str = "Correct or empty those cells.") -> Array:
    """A column as numbers, which may have arrived as text."""
    if not isinstance(values, Categories):
        return values
    parsed = np.append(parse_numbers(values.levels), np.nan)[values.codes]
    text = np.isnan(parsed) & ~is_empty(values)
    if text.any():
        refuse(
            f"{where} must be a number, but has text such as {values.levels[values.codes[text][0]]!r}",
            ids[text],
            advice,
        )
    return parsed


def parse_numbers(levels: tuple[Any, ...]) -> Float[Array, " level"]:
    return np.asarray(
        pd.to_numeric(np.array([str(level) for level in levels], object), errors="coerce"), float
    )


def _check_columns(spec: ModelSpec, tables: dict[str, Table]) -> list[str]:
    available = {name for table in tables.values() for name in table.frame.columns}
    for name in sorted(spec.columns - available - {spec.time}):
        raise MissingColumnError(unknown("column", name, available))
    in_visits = spec.measured | {str(spec.time)} if spec.markers else set()
    for name in sorted(name for name in in_visits if name not in tables["visits"]):
        raise MissingColumnError("visits: " + unknown("column", name, tables["visits"].frame.columns))
    right_sides = {name for _, factor in spec.factors() for name in factor.columns()}
    # The clock's name may also be the follow-up column of subjects.
    return sorted(spec.columns - ({spec.id} - right_sides) - ({spec.time} - spec.outcome_columns))


def _subject_ids(spec: ModelSpec, tables: dict[str, Table]) -> Array:
    if "subjects" in tables:
        ids = tables["subjects"].ids
        repeated = pd.Index(ids if ids.dtype.kind in "iuf" else as_text(ids)).duplicated()
        if repeated.any():
            refuse(
                f"subjects: {spec.id!r} repeats an earlier id", ids[repeated], "Give each subject one row."
            )
    else:
        ids = pd.unique(tables["visits"].ids)
    if len(ids) == 0:
        raise DataError(f"{list(tables)[-1]} has no rows.")
    return ids


def _check_agreement(cohort: Cohort, name: str, by_subject: Values) -> None:
    in_visits, expected = cohort.by_visit[name], by_subject[cohort.subject]
    ids = cohort.ids[cohort.subject]
    if isinstance(in_visits, Categories) and isinstance(expected, Categories):
        same = in_visits.recode(expected.levels) == expected.codes
    else:
        where = f"{name!r}, which both tables have,"
        same = np.isclose(numbers(in_visits, where, ids), numbers(expected, where, ids), rtol=1e-6, atol=0)
    differs = ~same & ~is_empty(in_visits) & ~is_empty(expected)
    if differs.any():
        refuse(
            f"visits: {name!r} differs from subjects",
            ids[differs],
            "Rename or remove one of the two columns.",
        )
