"""Tables of start-stop rows: their outcomes are kept as rows, and their covariates join the others."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from jmjax.data.blocks import BLOCK
from jmjax.data.cohort import Cohort, Listed, check_agreement, join, wrap_tables
from jmjax.data.expressions import Evaluator
from jmjax.data.rows import Rows
from jmjax.data.shares import in_several
from jmjax.data.spells import Spells, Timed
from jmjax.data.tables import Categories, Table, Values, comparable, is_empty, pick, refuse
from jmjax.errors import DataError, MissingColumnError, unknown
from jmjax.runtime import collectives
from jmjax.spec.model import TO, ModelSpec
from jmjax.spec.processes import bars_entry


def join_all(spec: ModelSpec, visits: Any, subjects: Any, tables: Any, needed: bool = True) -> Cohort:
    """Unless they are `needed`, further tables may be left out."""
    if collectives.is_shared():
        visits, subjects, tables = _own_share(spec, visits, subjects, tables)
    further = wrap_further(spec, tables, needed)
    if further and visits is None and subjects is None and not spec.markers:
        subjects = listed_subjects(spec, further)
    main = wrap_tables(spec, visits, subjects)
    if collectives.is_shared():
        _check_shares(spec, main, further)
    cohort = join(spec, main, {name for table in further.values() for name in table.frame.columns})
    for name, table in further.items():
        cohort = _attach(spec, cohort, name, table, main.get("subjects") or main["visits"], needed)
    if len(cohort.time) > BLOCK:
        # Arrow keeps the memory of tables that are gone, where NumPy cannot use it.
        del main, further
        pa.default_memory_pool().release_unused()
    return cohort


def _own_share(spec: ModelSpec, visits: Any, subjects: Any, tables: Any) -> tuple[Any, Any, Any]:
    """Files that every process is given are divided among them. Anything else is a share already."""
    from jmjax.data.read import are_common, choose_share, read_table

    named = tables if isinstance(tables, Mapping) and tables.keys() <= set(spec.tables) else {}
    given = [table for table in (visits, subjects, *named.values()) if table is not None]
    are_files = bool(given) and all(isinstance(table, str | os.PathLike) for table in given)
    if not (collectives.everywhere(are_files) and are_common(paths := [*map(Path, given)])):
        return visits, subjects, tables
    share = choose_share(paths, spec.id)
    visits, subjects = (
        path and read_table(path, spec.columns, spec.id, share, name)
        for name, path in (("visits", visits), ("subjects", subjects))
    )
    return (
        visits,
        subjects,
        {n: read_table(t, spec.columns_of(n), spec.id, share, n) for n, t in named.items()} or tables,
    )


def _check_shares(spec: ModelSpec, main: dict[str, Table], further: dict[str, Table]) -> None:
    read = spec.columns.union(*map(spec.columns_of, further))
    columns = {
        name: sorted(read.intersection(table.frame.columns)) for name, table in (main | further).items()
    }
    collectives.require_same("tables and columns", columns)
    roster = main.get("subjects") or main["visits"]
    if twice := in_several(roster.names):
        raise DataError(
            f"{roster.name}: some subjects are in more than one process (id {', '.join(twice[:5])}). Give "
            "each process its own subjects, with all their rows, or give all the same files' paths."
        )


def listed_subjects(spec: ModelSpec, further: dict[str, Table]) -> pd.DataFrame:
    ids = pd.concat([table.given_ids.to_series() for table in further.values()]).drop_duplicates()
    return pd.DataFrame({spec.id: ids.array})


def wrap_further(
    spec: ModelSpec, tables: Any, needed: bool, also: frozenset[str] = frozenset()
) -> dict[str, Table]:
    if tables is not None and not isinstance(tables, Mapping):
        raise DataError(
            f"tables= must map names to tables, as in {{'lesions': frame}}; got {type(tables).__name__}."
        )
    tables = tables or {}
    for name in tables.keys() - set(spec.tables):
        reads = unknown("table", name, spec.tables) if spec.tables else f"No event has table={name!r}."
        raise DataError(f"tables=: {reads}")
    for name in (name for name in spec.tables if name not in tables and needed):
        raise DataError(
            f"The model reads start-stop rows from {name!r}. Give them as tables={{{name!r}: ...}}."
        )
    return {
        n: Table.wrap(n, tables[n], spec.id, spec.columns_of(n) | also) for n in spec.tables if n in tables
    }


def _attach(spec: ModelSpec, cohort: Cohort, name: str, table: Table, roster: Table, whole: bool) -> Cohort:
    subject = table.positions_in(roster)
    if (subject < 0).any():
        problem = f"{name}: {spec.id!r} has an id that is not in {roster.name}"
        refuse(problem, table.ids[subject < 0], "Add those subjects, or remove their rows.")
    for column in sorted(spec.outcomes_in(name) - set(table.frame.columns)):
        raise MissingColumnError(f"{name}: " + unknown("column", column, table.frame.columns))
    order = np.argsort(subject, kind="stable")
    columns = {c: table[c][order] for c in sorted(spec.columns_of(name) - {spec.id}) if c in table}
    # An empty `to` is a stay that was not left.
    if spec.states and TO in columns and not isinstance(to := columns[TO], Categories):
        none = Categories(np.full(len(order), -1), ())
        columns[TO] = none if collectives.everywhere(np.isnan(to).all()) else np.nan_to_num(to, nan=-1)
    optional = {TO} if spec.states else set()
    # An `Interval`'s row may end with no check.
    sides = [(e, e.parsed.response.arguments) for e in spec.events.values() if e.table == name]
    needed = {c for event, own in sides for side in own[: 3 - event.is_interval] for c in side.columns()}
    listed = Listed(subject[order], columns)
    for column in sorted(needed - optional):
        if (empty := is_empty(columns[column])).any():
            refuse(
                f"{name}: {column!r} is empty",
                cohort.ids[listed.subject[empty]],
                "Give every row its times, and say whether it ends in the event.",
            )
    cohort = replace(cohort, tables=cohort.tables | {name: listed})
    response = next(event.parsed.response for event in spec.events.values() if event.table == name)
    start, stop = (
        Evaluator().number(time, Rows.of_subjects(cohort.of_table(name))) for time in response.arguments[:2]
    )
    rows = Spells(listed.subject, start, stop, np.zeros(len(start), bool))
    order = np.lexsort((rows.stop, rows.start, rows.subject))
    for column in sorted(spec.covariates & columns.keys() - spec.measured):
        own, values = rows[order], columns[column][order]
        if whole and column not in cohort.source and not _is_read_elsewhere(spec, name, column):
            own, values = _for_everyone(own, values, len(cohort.ids))
        cohort = _with_covariate(cohort, name, column, own, values)
    return cohort


def _is_read_elsewhere(spec: ModelSpec, table: str, column: str) -> bool:
    """By another part, or for the chance of reaching a late entry that another event gives."""
    own = {name: event for name, event in spec.events.items() if event.table == table}
    latent = spec.latent and spec.latent.has_terms
    selects = any(
        bars_entry(n, spec.events) and (latent or e.associations or e.parsed.random) for n, e in own.items()
    )
    if selects and any(event.start for name, event in spec.events.items() if name not in own):
        return True
    return any(part not in own and column in factor.columns() for part, factor in spec.factors())


def _for_everyone(rows: Spells, values: Values, subjects: int) -> tuple[Spells, Values]:
    """A subject with no rows is never at risk, so any value serves: they get the first in the table."""
    absent, filled = np.setdiff1d(np.arange(subjects), rows.subject), np.flatnonzero(~is_empty(values))
    if not len(filled) and collectives.is_shared():
        raise DataError("A table of start-stop rows has no value of a covariate here. Use fewer processes.")
    if not len(filled):
        return rows, values
    subject = np.append(rows.subject, absent)
    start, stop = (np.pad(times, (0, len(absent))) for times in (rows.start, rows.stop))
    order = np.argsort(subject, kind="stable")
    copied = np.append(np.arange(len(rows.subject)), np.full(len(absent), filled[0]))[order]
    return Spells(subject, start, stop, np.zeros(len(subject), bool))[order], values[copied]


def _with_covariate(cohort: Cohort, table: str, name: str, rows: Spells, values: Values) -> Cohort:
    as_visits = replace(cohort, subject=rows.subject, time=rows.start, by_visit={name: values})
    if name in cohort.by_subject:
        check_agreement(as_visits, name, cohort.by_subject[name], (table, cohort.source[name]))
        return cohort
    if name in cohort.by_visit:
        _check_same_course(cohort, table, name, rows, values)
        return cohort
    source = cohort.source | {name: table}
    if not collectives.anywhere(as_visits.changes(values).any()):
        return replace(
            cohort, by_subject=cohort.by_subject | {name: as_visits.first_filled(values)}, source=source
        )
    if (empty := is_empty(values)).any():
        refuse(
            f"{table}: {name!r} is empty", cohort.ids[rows.subject[empty]], "Give it a value in every row."
        )
    differs = ~rows.is_first & (np.diff(comparable(values), prepend=np.nan) != 0)
    if (torn := differs & (rows.start < np.roll(rows.stop, 1))).any():
        refuse(
            f"{table}: {name!r} has two values at one time",
            cohort.ids[rows.subject[torn]],
            "Rows that overlap must agree. Each transition has its own coefficients, so its covariates "
            "need no columns of their own.",
        )
    # Each change becomes a visit at which nothing is measured.
    changes = rows[rows.is_first | differs]
    subject, time = np.append(cohort.subject, changes.subject), np.append(cohort.time, changes.start)
    order = np.lexsort((time, subject))
    subject, time, old = subject[order], time[order], np.where(order < len(cohort.time), order, -1)
    by_visit = {column: pick(own, old) for column, own in cohort.by_visit.items()}
    by_visit[name] = pick(values, _row_at(rows, subject, time))
    return replace(cohort, subject=subject, time=time, by_visit=by_visit, source=source)


def _row_at(rows: Timed, subject: np.ndarray, time: np.ndarray) -> np.ndarray:
    """The row that holds from each time on: before a subject's first, that one; with none, -1."""
    first = np.searchsorted(rows.subject, subject)
    row = np.maximum(rows.latest(subject, np.nan_to_num(time)), first)
    return np.where(np.append(rows.subject, -1)[row] == subject, row, -1)


def _check_same_course(cohort: Cohort, table: str, name: str, rows: Spells, values: Values) -> None:
    """A covariate that changes may be in several tables, if they tell one story."""
    if not len(rows.start):
        return
    row = _row_at(rows, cohort.subject, cohort.time)
    inside = (row >= 0) & (rows.start[row] < cohort.time) & (cohort.time < rows.stop[row])
    row = np.append(np.arange(len(rows.start)), row[inside])
    times, rows, values = np.append(rows.start, cohort.time[inside]), rows[row], values[row]
    known = Rows(cohort, rows.subject, None, times).column(name)
    both_text = isinstance(known, Categories) and isinstance(values, Categories)
    ours = known.recode(values.levels) if both_text else comparable(known)  # type: ignore[union-attr]
    if (differs := (ours != comparable(values)) & ~is_empty(values)).any():
        refuse(
            f"{table}: {name!r} differs from its value then in {cohort.source[name]}",
            cohort.ids[np.unique(rows.subject[differs])],
            "Rename or remove one of the two columns.",
            "subject",
        )
