"""What checks and plots read from the user's tables: measurements, groups, and some of the subjects."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from jmjax.data.design import Dataset, Design
from jmjax.data.further import join_all
from jmjax.data.history import Reading
from jmjax.data.split import Given, Tables
from jmjax.data.tables import Categories, Table, as_column, is_empty, refuse
from jmjax.errors import DataError, ModelError
from jmjax.predict.checking import measured_at
from jmjax.spec.signals import positions

MAX_GROUPS = 6


def measurements(dataset: Dataset) -> pd.DataFrame:
    """`id, marker, time, observed`, marker by marker. A cluster or a position follows the marker."""
    cohort, spec, tables = dataset.cohort, dataset.design.spec, []
    within = sorted({*cohort.by_visit} & {spec.cluster, *positions(spec)} - {spec.time})
    for marker in dataset.markers:
        seen = measured_at(dataset, marker)
        first = {"id": cohort.ids_at(seen), "marker": marker.design.name}
        last = {"time": cohort.time[seen], "observed": marker.response}
        own = {name + "_" * (name in first | last): as_column(cohort.by_visit[name][seen]) for name in within}
        tables.append(pd.DataFrame(first | own | last))
    return pd.concat(tables, ignore_index=True)


def groups_of(dataset: Dataset, given: Given, by: str) -> pd.Categorical:
    """Each subject's value of the column `by`."""
    spec = dataset.design.spec
    if not isinstance(by, str) or by in {spec.id, spec.time, *spec.measured}:
        raise ModelError(f"by= must name a column with one value for each subject; got {by!r}.")
    if by in dataset.cohort.by_subject:
        cohort = dataset.cohort
    else:
        visits, subjects, tables = given
        cohort = join_all(Reading.of(spec, spec.outcome_columns | {by}), visits, subjects, tables)
    values = cohort.by_subject[by][pd.Index(cohort.ids).get_indexer(pd.Index(dataset.cohort.ids))]
    if is_empty(values).any():
        where = f"{cohort.source[by]}: {by!r} is empty"
        refuse(where, dataset.cohort.ids[is_empty(values)], "Give them a group of their own.", "subject")
    if isinstance(values, Categories):
        groups = pd.Categorical.from_codes(values.codes, pd.Index(values.levels)).remove_unused_categories()
    else:
        groups = pd.Categorical(values)
    if len(groups.categories) > MAX_GROUPS:
        raise DataError(
            f"{cohort.source[by]}: {by!r} has {len(groups.categories):,} values, and by= takes up to "
            f"{MAX_GROUPS}. Group them first, as with pandas.qcut."
        )
    return groups


def outcomes_of(dataset: Dataset) -> pd.Categorical:
    """The terminal event that each subject had, or else their first other one."""
    events, outcomes = dataset.design.spec.events, dataset.follow_up.outcomes
    order = [
        np.where(o.status, -1.0 if events[name].terminal else o.stop, np.inf) for name, o in outcomes.items()
    ]
    codes = np.argmin([np.full(len(dataset.cohort.ids), np.inf), *order], 0)
    rest = "No event" if events else "All subjects"
    names: pd.Index = pd.Index([rest + " " * (rest in events), *events])
    return pd.Categorical.from_codes(codes, names).remove_unused_categories()


def one_subject(design: Design, given: Given, id: Any) -> tuple[Any, Given]:
    """The subject's id, and their rows of each table. None stands for the only subject."""
    tables = Tables([design.spec], given)
    roster, place = tables.roster, 0
    if id is None and len(roster.keys) != 1:
        raise ModelError(f"The tables hold {len(roster.keys):,} subjects. Choose one with id=.")
    if id is not None:
        if not pd.api.types.is_scalar(id):
            raise ModelError(f"id= must be one subject's id; got {repr(id)[:80]}.")
        asked = Table.wrap("id=", pd.DataFrame({"id": [id]}), "id", frozenset())
        place = next(iter(asked.positions_in(roster)), -1)
        if place < 0:
            raise DataError(f"{roster.name}: no subject has the id {id!r}.")
    return roster.given_ids[place], tables.of(roster.given_ids[[place]], strays=False)


def some_subjects(design: Design, given: Given, most: int) -> tuple[int, Given]:
    """How many subjects there are, and the rows of up to `most`, drawn the same way in any row order."""
    tables = Tables([design.spec], given)
    count = len(tables.roster.keys)
    if count <= most:
        return count, given
    chosen = tables.roster.keys.argsort()[np.random.default_rng(0).choice(count, most, replace=False)]
    return count, tables.of(tables.roster.given_ids[chosen])
