"""The two tables joined by id, with each column known to be constant in a subject or changing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from jmjax.data.blocks import BLOCK, take
from jmjax.data.ragged import Groups
from jmjax.data.spells import Steps
from jmjax.data.tables import Categories, Table, Values, comparable, is_empty, numbers, pick, refuse
from jmjax.errors import DataError, MissingColumnError, unknown
from jmjax.kernels.arrays import Array
from jmjax.runtime import collectives
from jmjax.spec.model import ModelSpec

# No formula can name these columns: a row's place among its subject's clusters, and how many are seen.
SLOT, COUNT = "`slot`", "`clusters`"


def slot_key(name: str, slot: int) -> str:
    """Where `by_subject` has a column's value for that cluster."""
    return f"`{name} {slot}`"


@dataclass(frozen=True)
class Listed:
    """A table of start-stop rows, sorted by subject."""

    subject: Int[Array, " row"]
    columns: dict[str, Values]

    def take(self, chosen: Int[Array, " chosen"], subjects: int) -> "Listed":
        place, rows = Groups.of(self.subject, subjects).rows_of(chosen)
        return Listed(place, {name: values[rows] for name, values in self.columns.items()})


@dataclass(frozen=True)
class Cohort:
    """Visits are sorted by subject, then time. `clock` names the column of their times.

    A column of visits that never changes within a subject is in `by_subject` too, and holds at any time.
    """

    ids: Array
    clock: str | None
    subject: Int[Array, " visit"]
    time: Float[Array, " visit"]
    by_subject: dict[str, Values]
    by_visit: dict[str, Values]
    # The table that each column came from, for messages.
    source: dict[str, str]
    # Rows left out, by reason, for the report.
    dropped: Counter[str] = field(default_factory=Counter)
    tables: dict[str, Listed] = field(default_factory=dict)
    # What `count()` and a reset clock read, once the follow-up is known.
    happened: dict[str, Steps] = field(default_factory=dict)
    # The columns of visits that have one value for each of a subject's clusters.
    nested: frozenset[str] = frozenset()

    @property
    def changing(self) -> set[str]:
        return self.by_visit.keys() - self.by_subject.keys() - {SLOT, COUNT}

    @cached_property
    def groups(self) -> Groups:
        return Groups.of(self.subject, len(self.ids))

    @cached_property
    def visit_starts(self) -> Int[Array, " visit"]:
        """For each row, the first of its subject's at that time. A cluster or a position has a row each."""
        tied = (np.diff(self.subject, prepend=-1) == 0) & (np.diff(self.time, prepend=np.nan) == 0)
        return np.maximum.accumulate(np.where(tied, 0, np.arange(len(tied))))

    def ids_at(self, visits: Array) -> Array:
        return self.ids[self.subject[visits]]

    def has_any(self, visits: Bool[Array, " visit"]) -> Bool[Array, " subject"]:
        return self.groups.any(visits)

    def without_visits(self, flagged: Bool[Array, " visit"], reason: str | None = None) -> "Cohort":
        """With a `reason`, the report counts them."""
        if not flagged.any():
            return self
        kept = ~flagged
        return replace(
            self,
            subject=self.subject[kept],
            time=self.time[kept],
            by_visit={name: values[kept] for name, values in self.by_visit.items()},
            dropped=self.dropped + Counter({reason: int(flagged.sum())} if reason else {}),
        )

    def without_subjects(self, flagged: Bool[Array, " subject"], reason: str) -> "Cohort":
        if not flagged.any():
            return self
        dropped = self.dropped + Counter({reason: int(flagged.sum())})
        return replace(self.take(np.flatnonzero(~flagged)), dropped=dropped)

    def take(self, chosen: Int[Array, " subject"]) -> "Cohort":
        """Those subjects, in that order. One who is chosen twice becomes two."""
        subject, visit = self.groups.rows_of(chosen)
        return replace(
            self,
            ids=self.ids[chosen],
            subject=subject,
            time=self.time[visit],
            by_subject={name: values[chosen] for name, values in self.by_subject.items()},
            by_visit={name: values[visit] for name, values in self.by_visit.items()},
            tables={name: table.take(chosen, len(self.ids)) for name, table in self.tables.items()},
            happened={key: steps.take(chosen, len(self.ids)) for key, steps in self.happened.items()},
        )

    def pooled(self) -> "Cohort":
        """These subjects and those that a job's other processes give, in rank order."""
        if not collectives.is_shared():
            return self
        parts = collectives.gather(replace(self, ids=self.ids.astype(str), dropped=Counter(), happened={}))
        firsts = np.cumsum([0, *(len(part.ids) for part in parts[:-1])])

        def subjects(each: Sequence[Any]) -> Int[Array, " row"]:
            return np.concatenate([own.subject + first for own, first in zip(each, firsts, strict=True)])

        tables = {name: [part.tables[name] for part in parts] for name in self.tables}
        return replace(
            parts[0],
            ids=np.concatenate([part.ids for part in parts]),
            subject=subjects(parts),
            time=np.concatenate([part.time for part in parts]),
            by_subject=_end_to_end([part.by_subject for part in parts]),
            by_visit=_end_to_end([part.by_visit for part in parts]),
            tables={
                n: Listed(subjects(own), _end_to_end([t.columns for t in own])) for n, own in tables.items()
            },
        )

    def of_table(self, name: str) -> "Cohort":
        """That table's rows, each standing for a subject."""
        table, none = self.tables[name], np.zeros(0, int)
        return Cohort(
            self.ids[table.subject], None, none, none, table.columns, {}, dict.fromkeys(table.columns, name)
        )

    def changes(self, values: Values) -> Bool[Array, " visit"]:
        """Where a value differs from the subject's first."""
        first = comparable(self.first_filled(values))
        return ~is_empty(values) & (comparable(values) != first[self.subject])

    def first_filled(self, values: Values) -> Values:
        """Each subject's first value that is not empty."""
        rows = np.flatnonzero(~is_empty(values))
        rows = rows[np.diff(self.subject[rows], prepend=-1) != 0]
        chosen = np.full(len(self.ids), -1)
        chosen[self.subject[rows]] = rows
        return pick(values, chosen)


def _end_to_end(tables: Sequence[dict[str, Values]]) -> dict[str, Values]:
    found = {name: np.concatenate([comparable(table[name]) for table in tables]) for name in tables[0]}
    return {
        name: replace(like, codes=found[name]) if isinstance(like, Categories) else found[name]
        for name, like in tables[0].items()
    }


def join(spec: ModelSpec, tables: dict[str, Table], elsewhere: set[str]) -> Cohort:
    """Visits and subjects. Covariates may be among the columns `elsewhere`."""
    if (visits := tables.get("visits")) and spec.missing_flags:
        flags = {
            flag: 1.0 * is_empty(visits[name]) for name, flag in spec.missing_flags.items() if name in visits
        }
        # A row with no time stands for a subject with no visits.
        timed = ~is_empty(visits[str(spec.time)]) if str(spec.time) in visits else True
        frame = visits.frame.assign(
            **{flag: np.where(timed, values, np.nan) for flag, values in flags.items()}
        )
        tables = tables | {"visits": replace(visits, frame=frame)}
    _check_columns(spec, tables, elsewhere)
    # The clock's name may also be the follow-up column of subjects.
    wanted = sorted((spec.measured | spec.covariates) - {spec.time} | spec.outcome_columns)
    roster = tables.get("subjects") or tables["visits"]
    _check_roster(spec, roster)
    cohort = Cohort(roster.given_ids.to_numpy(), spec.time, np.zeros(0, int), np.zeros(0), {}, {}, {})
    if "visits" in tables:
        cohort = _with_visits(spec, cohort, tables["visits"], roster, wanted)
    if "subjects" in tables:
        # A marker's column may share its name with a baseline summary in subjects.
        cohort = _with_subjects(cohort, roster, [name for name in wanted if name not in spec.measured])
    return _with_constants(spec, cohort)


def wrap_tables(spec: ModelSpec, visits: Any, subjects: Any) -> dict[str, Table]:
    if visits is None and (subjects is None or spec.markers):
        raise DataError("The model needs a table of visits." if spec.markers else "No table was given.")
    if subjects is None and not spec.markers:
        # A survival model's only table is its subjects, unless it has several timed rows for some.
        table = Table.wrap("subjects", visits, spec.id, spec.columns)
        timed = spec.time is not None and spec.time in table and spec.time not in spec.outcome_columns
        return (
            {"visits": replace(table, name="visits")}
            if timed and collectives.anywhere(table.repeats_ids)
            else {"subjects": table}
        )
    given = {"visits": visits, "subjects": subjects}
    return {
        name: Table.wrap(name, table, spec.id, spec.columns)
        for name, table in given.items()
        if table is not None
    }


def _check_columns(spec: ModelSpec, tables: dict[str, Table], elsewhere: set[str]) -> None:
    if spec.markers:
        for name in sorted(spec.measured | {str(spec.time)}):
            if name not in tables["visits"]:
                raise _not_in_visits(name, tables)
    available = {name for table in tables.values() for name in table.frame.columns}
    known = {name for table in tables.values() for name in table.headings}
    for name in sorted(spec.columns - available - elsewhere - {spec.time} | spec.outcome_columns - available):
        raise MissingColumnError(f"{' and '.join(tables)}: " + unknown("column", name, known | elsewhere))


def _not_in_visits(name: str, tables: dict[str, Table]) -> MissingColumnError:
    swapped = "subjects" in tables and name in tables["subjects"]
    return MissingColumnError(
        "visits: "
        + unknown("column", name, tables["visits"].headings)
        + " It is in subjects: give the tables in the order (visits, subjects)." * swapped
    )


def _check_roster(spec: ModelSpec, roster: Table) -> None:
    if len(roster.id_codes) == 0:
        raise DataError(f"{roster.name} has no rows.")
    if roster.name == "subjects" and roster.repeats_ids:
        # Codes count up in order of appearance, so only an id's first row sets a new record.
        repeated = np.diff(np.maximum.accumulate(roster.id_codes), prepend=-1) == 0
        refuse(
            f"subjects: {spec.id!r} repeats an earlier id",
            roster.ids[repeated],
            "Give each subject one row. Start-stop rows go in tables=, with Event(table=).",
        )


def _with_visits(spec: ModelSpec, cohort: Cohort, visits: Table, roster: Table, wanted: list[str]) -> Cohort:
    subject = visits.id_codes if visits is roster else visits.positions_in(roster)
    if (subject < 0).any():
        refuse(
            f"visits: {spec.id!r} has an id that is not in subjects",
            visits.ids[subject < 0],
            "Add those subjects, or remove their visits.",
        )
    time: Array = np.broadcast_to(np.nan, len(subject))
    if spec.time is not None and spec.time in visits:
        time = visits[spec.time]
        if isinstance(time, Categories):
            time = numbers(time, f"visits: {spec.time!r}", cohort.ids[subject])
    if np.isinf(time).any():
        refuse(f"visits: {spec.time!r} is infinite", visits.ids[np.isinf(time)], "Correct those times.")
    order = _by_subject_then_time(subject, time)
    # Copies, since the user may go on to change the table.
    columns = {name: _in_order(visits[name], order) for name in wanted if name in visits}
    subject, source = subject if order is None else take(subject, order), dict.fromkeys(columns, "visits")
    return replace(cohort, subject=subject, time=take(time, order), by_visit=columns, source=source)


def _in_order(values: Values, order: Int[Array, " visit"] | None) -> Values:
    if isinstance(values, Categories):
        return replace(values, codes=take(values.codes, order))
    return take(values, order)


def _by_subject_then_time(
    subject: Int[Array, " visit"], time: Float[Array, " visit"]
) -> Int[Array, " visit"] | None:
    """None if they are sorted. Most tables are, which is much quicker to confirm than to bring about."""
    if ((subject[1:] > subject[:-1]) | ((subject[1:] == subject[:-1]) & (time[1:] >= time[:-1]))).all():
        return None
    # Sorting whole numbers is many times quicker than finding their order, so each carries its row.
    order = np.sort(subject * len(subject) + np.arange(len(subject))) % len(subject)

    def by_time(groups: Groups, who: slice, rows: slice) -> None:
        own = order[rows]
        own[:] = own[np.lexsort((time[own], subject[own]))]

    Groups.of(subject, 0).in_blocks(by_time, BLOCK // 16)
    return order


def _with_subjects(cohort: Cohort, subjects: Table, wanted: list[str]) -> Cohort:
    columns = {name: subjects[name] for name in wanted if name in subjects}
    for name in sorted(columns.keys() & cohort.by_visit.keys() - {cohort.clock}):
        check_agreement(cohort, name, columns[name], ("visits", "subjects"))
    by_visit = {name: values for name, values in cohort.by_visit.items() if name not in columns}
    source = cohort.source | dict.fromkeys(columns, "subjects")
    return replace(cohort, by_subject=columns, by_visit=by_visit, source=source)


def _with_constants(spec: ModelSpec, cohort: Cohort) -> Cohort:
    """Columns of visits that are constant in each subject, as outcomes must be."""
    constant = {}
    for name in sorted(cohort.by_visit.keys() & (spec.covariates | spec.outcome_columns) - spec.measured):
        values = cohort.by_visit[name]
        differs = cohort.changes(values)
        if not collectives.anywhere(differs.any()):
            constant[name] = cohort.first_filled(values)
        elif name in spec.outcome_columns and differs.any():
            refuse(
                f"visits: {name!r}, which is read once for each subject, changes within a subject",
                cohort.ids_at(differs),
                "Give each subject one value, or put it in a table of subjects.",
            )
    by_visit = {name: values for name, values in cohort.by_visit.items() if name not in spec.outcome_columns}
    return replace(cohort, by_subject=cohort.by_subject | constant, by_visit=by_visit)


def check_agreement(cohort: Cohort, name: str, by_subject: Values, tables: tuple[str, str]) -> None:
    in_visits, expected = cohort.by_visit[name], by_subject[cohort.subject]
    ids = cohort.ids[cohort.subject]
    if isinstance(in_visits, Categories) and isinstance(expected, Categories):
        same = in_visits.recode(expected.levels) == expected.codes
    else:
        where = f"{tables[0]} and {tables[1]}: {name!r}, a number in one of them,"
        same = np.isclose(numbers(in_visits, where, ids), numbers(expected, where, ids), rtol=1e-6, atol=0)
    differs = ~same & ~is_empty(in_visits) & ~is_empty(expected)
    if differs.any():
        refuse(
            f"{tables[0]}: {name!r} differs from {tables[1]}",
            ids[differs],
            "Rename or remove one of the two columns.",
        )
