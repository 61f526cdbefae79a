"""The user's tables, to be split by subject."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from jmjax.data.further import listed_subjects, wrap_further
from jmjax.data.tables import Table
from jmjax.errors import DataError
from jmjax.kernels.arrays import Array
from jmjax.spec.model import ModelSpec


class Given(NamedTuple):
    """A call's data, as it was given."""

    visits: Any
    subjects: Any
    tables: Any = None

    @property
    def named(self) -> dict[str, Any]:
        return {name: table for name, table in self._asdict().items() if table is not None}


class Tables:
    def __init__(self, specs: Sequence[ModelSpec], given: Given) -> None:
        spec, columns = specs[0], frozenset().union(*(spec.columns for spec in specs))
        self._further = wrap_further(spec, given.tables, False, columns)
        visits, subjects = given.visits, given.subjects
        if visits is None and subjects is None:
            if not self._further:
                raise DataError("A result keeps no data. Pass the tables: visits and subjects.")
            subjects = listed_subjects(spec, self._further)
        self._main = [
            None if table is None else Table.wrap(name, table, spec.id, columns)
            for name, table in (("visits", visits), ("subjects", subjects))
        ]
        self.roster: Table = next(table for table in reversed(self._main) if table)

    def of(self, ids: pd.Index, strays: bool = True) -> Given:
        """With `strays`, rows whose id is not among the subjects stay, to be refused."""
        chosen = np.append(self.roster.given_ids.isin(ids), strays)

        def rows(table: Table) -> pd.DataFrame:
            return table.frame[chosen[table.positions_in(self.roster)]]

        visits, subjects = (table and rows(table) for table in self._main)
        return Given(visits, subjects, {name: rows(table) for name, table in self._further.items()} or None)


def as_text(ids: Any) -> pd.Index:
    """So that 7, 7.0 and "7" are alike."""
    return pd.Index(ids).astype(str).str.strip().str.removesuffix(".0")


def luck_of(ids: Any) -> Float[Array, " subject"]:
    """Uniform in (0, 1), and the same for an id in any tables."""
    return (pd.util.hash_array(as_text(ids).to_numpy(object)) % 1024 + 0.5) / 1024
