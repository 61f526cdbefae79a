"""What checks and plots read from the user's tables: measurements, groups, and some of the subjects."""

from typing import Any

import numpy as np
import pandas as pd

from jmjax.data.design import Dataset, Design
from jmjax.data.history import join_new
from jmjax.data.tables import Categories, Table, is_empty, refuse
from jmjax.errors import DataError, ModelError
from jmjax.predict.checking import measured_at

MAX_GROUPS = 6


def measurements(dataset: Dataset) -> pd.DataFrame:
    """`id, marker, time, observed`, marker by marker."""
    cohort, tables = dataset.cohort, []
    for marker in dataset.markers:
        seen = measured_at(dataset, marker)
        columns = {"marker": marker.design.name, "time": cohort.time[seen], "observed": marker.response}
        tables.append(pd.DataFrame({"id": cohort.ids_at(seen), **columns}))
    return pd.concat(tables, ignore_index=True)


def groups_of(dataset: Dataset, visits: Any, subjects: Any, by: str) -> pd.Categorical:
    """Each subject's value of the column `by`."""
    spec = dataset.design.spec
    if not isinstance(by, str) or by in {spec.id, spec.time, *spec.measured}:
        raise ModelError(f"by= must name a column with one value for each subject; got {by!r}.")
    cohort = join_new(dataset.design, visits, subjects, [by])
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


def one_subject(design: Design, visits: Any, subjects: Any, id: Any) -> tuple[Any, Any, Any]:
    """The subject's id, and their rows of each table. None stands for the only subject."""
    tables, roster = _wrap(design, visits, subjects)
    if id is None and len(roster.keys) != 1:
        raise ModelError(f"The tables hold {len(roster.keys):,} subjects. Choose one with id=.")
    place = 0
    if id is not None:
        if not pd.api.types.is_scalar(id):
            raise ModelError(f"id= must be one subject's id; got {repr(id)[:80]}.")
        asked = Table.wrap("id=", pd.DataFrame({"id": [id]}), "id", frozenset())
        place = next(iter(asked.positions_in(roster)), -1)
        if place < 0:
            raise DataError(f"{roster.name}: no subject has the id {id!r}.")
    visits, subjects = (table and table.frame[table.positions_in(roster) == place] for table in tables)
    return roster.given_ids[place], visits, subjects


def some_subjects(design: Design, visits: Any, subjects: Any, most: int) -> tuple[int, Any, Any]:
    """How many subjects there are, and the rows of up to `most`, drawn the same way in any row order."""
    tables, roster = _wrap(design, visits, subjects)
    count = len(roster.keys)
    if count > most:
        # The last place is for an id that is not among the subjects, which is left to be refused.
        chosen = np.arange(count + 1) == count
        chosen[roster.keys.argsort()[np.random.default_rng(0).choice(count, most, replace=False)]] = True
        visits, subjects = (table and table.frame[chosen[table.positions_in(roster)]] for table in tables)
    return count, visits, subjects


def _wrap(design: Design, visits: Any, subjects: Any) -> tuple[list[Table | None], Table]:
    """Both tables, and the one that lists the subjects."""
    spec = design.spec
    tables = [
        None if table is None else Table.wrap(name, table, spec.id, spec.columns)
        for name, table in (("visits", visits), ("subjects", subjects))
    ]
    roster = tables[1] or tables[0]
    if roster is None:
        raise DataError("A result keeps no data. Pass the tables: visits and subjects.")
    return tables, roster
