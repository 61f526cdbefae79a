"""The subjects that a population curve averages over, each with the covariates that they started with."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from jmjax.data.cohort import Cohort
from jmjax.data.design import Design
from jmjax.data.history import as_frames, clean_new, join_new
from jmjax.data.ragged import Groups
from jmjax.data.tables import Categories, comparable, is_empty, refuse
from jmjax.errors import DataError, ModelError, unknown
from jmjax.spec.expressions import HISTORY
from jmjax.spec.parts import check_choice, is_number

MAX_CURVES = 100


def read_populations(
    design: Design, visits: Any, subjects: Any, at: Mapping[str, Any] | None, by: str | None
) -> Iterator[tuple[dict[str, Any], Cohort]]:
    """One for each combination of the values in `at` and each group of `by`, with those as its labels."""
    spec = design.spec
    if by is not None and (
        not isinstance(by, str) or by in {spec.id, spec.time, *spec.measured, *(at or ())}
    ):
        raise ModelError(f"by= must name a column with one value a subject, not set by at=; got {by!r}.")
    frames = as_frames(spec, visits, subjects, [by] if by else [])
    if not frames:
        for name in sorted(spec.covariates - {spec.time, *(at or ())} | {by} - {None}):  # type: ignore[type-var]
            raise DataError(f"This needs {name!r}. Give the tables to average over, or a value in at=.")
        frames = {"subjects": pd.DataFrame({spec.id: [1]})}
    choices = _read_at(design, frames, {} if at is None else at)
    for values in itertools.product(*choices.values()):
        setting = dict(zip(choices, values, strict=True))
        tables = _with_values(frames, setting)
        cohort = join_new(design, tables.get("visits"), tables.get("subjects"), [by] if by else [])
        cohort = _at_start(design, clean_new(design, cohort))
        for label, members in _groups(cohort, by, MAX_CURVES // math.prod(map(len, choices.values()))):
            yield setting | label, members


def treatment_values(design: Design, visits: Any, subjects: Any, treatment: str) -> list[Any]:
    """Its categories with the reference first, or else its two values."""
    check_choice("covariate", treatment, design.spec.covariates - {design.spec.time})
    for factor, levels in design.evaluator.levels.items():
        if factor.columns() == {treatment} and not any(node.kind == "operator" for node in factor.walk()):
            return list(levels)
    frames = as_frames(design.spec, visits, subjects, ()).values()
    found = {value for frame in frames if treatment in frame for value in frame[treatment].dropna().unique()}
    if len(found) != 2:
        raise ModelError(f"Say which values of {treatment!r} to compare: values=[reference, treated].")
    return [value.item() if isinstance(value, np.generic) else value for value in sorted(found)]


def _read_at(design: Design, frames: dict[str, pd.DataFrame], at: Any) -> dict[str, list[Any]]:
    if not isinstance(at, Mapping):
        raise ModelError(f"at= must map covariates to values, as in {{'age': [50, 70]}}; got {at!r}.")
    spec, choices = design.spec, {}
    written = {node.name for _, factor in spec.factors() for node in factor.walk() if node.is_text}
    written |= {level for levels in design.evaluator.levels.values() for level in levels}
    for name, given in at.items():
        check_choice("covariate", name, spec.covariates - {spec.time})
        values = given.tolist() if hasattr(given, "tolist") else given
        choices[name] = list(values) if isinstance(values, list | tuple | range) else [values]
        for value in choices[name] or [None]:
            if not (isinstance(value, str | bool) or is_number(value)):
                raise ModelError(f"{name!r} must be set to numbers or categories; got {given!r}.")
            # A formula that only compares the text would take a misspelt one for some other category.
            if isinstance(value, str) and value not in written:
                seen = {cell for frame in frames.values() if name in frame for cell in set(frame[name])}
                if value not in seen:
                    raise ModelError(unknown(f"value of {name!r},", value, map(str, seen or written)))
    if math.prod(map(len, choices.values())) > MAX_CURVES:
        raise ModelError(f"at= gives more than {MAX_CURVES} combinations. Ask for fewer at once.")
    return choices


def _with_values(frames: dict[str, pd.DataFrame], setting: dict[str, Any]) -> dict[str, pd.DataFrame]:
    frames = dict(frames)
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
        label = values.levels[code] if isinstance(values, Categories) else code
        yield {by: label}, cohort.take(np.flatnonzero(comparable(values) == code))
