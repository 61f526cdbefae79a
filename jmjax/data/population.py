"""The subjects that a population curve averages over, each with the covariates that they started with."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from jmjax.data.cleaning import read_between_visits
from jmjax.data.cohort import Cohort
from jmjax.data.design import Design
from jmjax.data.further import listed_subjects, wrap_further
from jmjax.data.history import as_frames, clean_new, join_new
from jmjax.data.ragged import Groups
from jmjax.data.rows import Rows
from jmjax.data.split import Given
from jmjax.data.tables import Categories, Table, comparable, is_empty, refuse
from jmjax.errors import DataError, MissingColumnError, ModelError, unknown
from jmjax.spec.expressions import HISTORY
from jmjax.spec.parts import as_list, check_choice, is_number
from jmjax.spec.signals import positions

MAX_CURVES = 100


def read_populations(
    design: Design, given: Given, at: Mapping[str, Any] | None, by: str | None, markers: bool = True
) -> Iterator[tuple[dict[str, Any], Cohort]]:
    """One for each combination of the values in `at` and each group of `by`, with those as its labels.

    Unless it is for `markers`, a position that the hazards integrate over need not be set.
    """
    spec = design.spec
    unread = set() if markers else positions(spec) - read_between_visits(spec)
    if by is not None and (not isinstance(by, str) or by not in spec.covariates - {spec.time, *(at or ())}):
        raise ModelError(
            f"by= must be a covariate of the model that at= does not set; got {by!r}. The model knows of no "
            "other differences between groups. To see those, use survival_check or plot_trajectories."
        )
    frames = _frames(design, given)
    if not frames:
        settled = {spec.time, *spec.limit_columns, *unread, *(at or ())}
        for name in sorted(spec.covariates - settled | {by} - {None}):  # type: ignore[type-var]
            raise DataError(f"This needs {name!r}. Give the tables to average over, or a value in at=.")
        frames = {"subjects": pd.DataFrame({spec.id: [1]})}
    choices = read_at(design, {} if at is None else at)
    _check_steady(design, {*choices, *unread})
    for values in itertools.product(*choices.values()):
        setting = dict(zip(choices, values, strict=True))
        tables = _with_values(design, frames, setting)
        cohort = join_new(design, tables.get("visits"), tables.get("subjects"), [by] if by else [])
        cohort = _at_start(design, clean_new(design, cohort))
        for label, members in _groups(cohort, by, MAX_CURVES // math.prod(map(len, choices.values()))):
            yield setting | label, members


def treatment_values(design: Design, given: Given, treatment: str) -> list[Any]:
    """Its categories with the reference first, or else its two values."""
    if levels := _frozen_levels(design, treatment) or design.compared.get(treatment):
        return list(levels)
    frames = _frames(design, given).values()
    found = {value for frame in frames if treatment in frame for value in frame[treatment].dropna().unique()}
    if len(found) != 2:
        raise ModelError(f"Say which values of {treatment!r} to compare: values=[reference, treated].")
    return [value.item() if isinstance(value, np.generic) else value for value in sorted(found)]


def _frames(design: Design, given: Given) -> dict[str, pd.DataFrame]:
    """Visits and subjects. A covariate of start-stop rows joins them, with each subject's first value."""
    spec, frames = design.spec, as_frames(design.spec, given.visits, given.subjects, ())
    further = wrap_further(spec, given.tables, False)
    if further and not frames:
        frames = {"subjects": listed_subjects(spec, further)}
    for name, table in further.items():
        absent = spec.covariates.difference([spec.time], *(frame.columns for frame in frames.values()))
        if not (columns := sorted(absent.intersection(table.frame.columns))):
            continue
        main = list(frames)[-1]
        roster = Table.wrap(main, frames[main], spec.id, spec.columns)
        start = next(event.start for event in spec.events.values() if event.table == name and event.start)
        for column in sorted(start.columns() - set(table.frame.columns)):
            raise MissingColumnError(f"{name}: " + unknown("column", column, table.frame.columns))
        times, none = {column: table[column] for column in start.columns()}, np.zeros(0, int)
        rows = Cohort(table.ids, None, none, none, times, {}, dict.fromkeys(times, name))
        order = design.evaluator.number(start, Rows.of_subjects(rows)).argsort()
        first = table.frame[columns].iloc[order].groupby(table.positions_in(roster)[order]).first()
        own = first.reindex(roster.id_codes)
        frames[main] = roster.frame.assign(**{column: own[column].array for column in columns})
    return frames


def _frozen_levels(design: Design, name: str) -> tuple[Any, ...]:
    for factor, levels in design.evaluator.levels.items():
        if factor.columns() == {name} and not any(node.kind == "operator" for node in factor.walk()):
            return levels
    return ()


def _check_steady(design: Design, settled: set[str]) -> None:
    """The model says nothing of how a covariate goes on, so a curve needs it held at a stated value."""
    spec = design.spec
    current = {name for _, factor in spec.factors() for name in factor.columns(stop_at=("first",))}
    latest = {name for call in spec.calls("last") for name in call.columns()}
    for name in sorted((current & design.changing | latest & {spec.time}) - settled - spec.limit_columns):
        raise ModelError(
            f"{name!r} changes over time, and the model does not say how. Hold it at a value with at=, model "
            "it as a marker, or use survival_check for the course that it took."
        )


def read_at(design: Design, at: Any) -> dict[str, list[Any]]:
    if not isinstance(at, Mapping):
        raise ModelError(f"at= must map covariates to values, as in {{'age': [50, 70]}}; got {at!r}.")
    spec, choices = design.spec, {}
    for name, given in at.items():
        check_choice("covariate", name, spec.covariates - {spec.time})
        choices[name] = as_list(given)
        for value in choices[name] or [None]:
            if not (isinstance(value, str | bool) or is_number(value)):
                raise ModelError(f"{name!r} must be set to numbers or categories; got {given!r}.")
            known = design.compared.get(name) or _frozen_levels(design, name)
            if isinstance(value, str) and known and value not in known:
                raise ModelError(unknown(f"value of {name!r},", value, known))
    if math.prod(map(len, choices.values())) > MAX_CURVES:
        raise ModelError(f"at= gives more than {MAX_CURVES} combinations. Ask for fewer at once.")
    return choices


def _with_values(
    design: Design, frames: dict[str, pd.DataFrame], setting: dict[str, Any]
) -> dict[str, pd.DataFrame]:
    frames, spec = dict(frames), design.spec
    if "visits" not in frames and spec.measured & setting.keys() and spec.id in frames["subjects"]:
        # A marker's first or last value is read from a visit.
        blank = {**dict.fromkeys(spec.measured, np.nan), str(spec.time): design.origin}
        frames = {"visits": frames["subjects"][[spec.id]].dropna().assign(**blank), **frames}
    for name, value in setting.items():
        for table in [table for table, frame in frames.items() if name in frame] or list(frames)[-1:]:
            frame = frames[table].copy(deep=False)
            # A spreadsheet's empty line must stay empty.
            frame[name] = pd.Series(value, frame.index).where(frame.notna().any(axis=1).to_numpy())
            frames[table] = frame
    return frames


def _at_start(design: Design, cohort: Cohort) -> Cohort:
    """One visit each, with every column's first value. The order depends on the covariates alone."""
    spec, groups = design.spec, Groups.of(cohort.subject, len(cohort.ids))
    first = {name: cohort.first_filled(values) for name, values in cohort.by_visit.items()}
    subject = np.flatnonzero(groups.count)
    time = cohort.time[groups.first[subject]]
    if not any(spec.time in call.columns() for call in spec.calls(*HISTORY)):
        time = np.minimum(time, design.origin)
    constant = {name: values for name, values in first.items() if name not in spec.measured}
    cohort = replace(
        cohort,
        subject=subject,
        time=time,
        by_subject=cohort.by_subject | constant,
        by_visit={name: values[subject] for name, values in first.items()},
    )
    columns = cohort.by_subject | first
    keys = [comparable(columns[name]) for name in sorted(spec.covariates & columns.keys())]
    return cohort.take(np.lexsort([np.zeros(len(cohort.ids)), *keys]))


def _groups(cohort: Cohort, by: str | None, most: int) -> Iterator[tuple[dict[str, Any], Cohort]]:
    if by is None:
        yield {}, cohort
        return
    values = cohort.by_subject[by]
    if is_empty(values).any():
        refuse(
            f"{cohort.source[by]}: {by!r} is empty", cohort.ids[is_empty(values)], "Fill it in.", "subject"
        )
    distinct = np.unique(comparable(values)).tolist()
    if len(distinct) > most:
        raise ModelError(f"by={by!r} makes {len(distinct):,} groups; the limit is {most}. Band its values.")
    for code in distinct:
        label = (
            values.levels[code] if isinstance(values, Categories) else int(code) if code % 1 == 0 else code
        )
        yield {by: label}, cohort.take(np.flatnonzero(comparable(values) == code))
