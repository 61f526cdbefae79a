"""One input table: typed columns, and errors that name the table, the column and the subjects."""

from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jmjax.errors import DataError, MissingColumnError, unknown
from jmjax.kernels.arrays import Array


@dataclass(frozen=True)
class Categories:
    """A text column. An empty cell has code -1."""

    codes: Int[Array, " row"]
    levels: tuple[Any, ...]
    # The user gave it a categorical type, so levels that look like numbers are still levels.
    declared: bool = False

    def __getitem__(self, rows: Array) -> "Categories":
        return Categories(self.codes[rows], self.levels, self.declared)

    def recode(self, levels: tuple[Any, ...]) -> Int[Array, " row"]:
        """Codes among other levels: -1 for an empty cell, -2 for a level that is not there."""
        position = {level: code for code, level in enumerate(levels)}
        return np.array([position.get(level, -2) for level in self.levels] + [-1])[self.codes]


Values = Float[Array, " row"] | Categories


def is_empty(values: Values) -> Bool[Array, " row"]:
    return values.codes < 0 if isinstance(values, Categories) else np.isnan(values)


def comparable(values: Values) -> Array:
    return values.codes if isinstance(values, Categories) else values


def refuse(problem: str, ids: Array, advice: str, unit: str = "row") -> NoReturn:
    """Raise a `DataError` about the rows whose subjects have these ids."""
    shown = pd.unique(np.asarray(ids, dtype=object)[:10_000])
    listed = ", ".join(map(str, shown[:5])) + (", ..." if len(shown) > 5 else "")
    raise DataError(f"{problem} in {len(ids):,} {unit}{'s' * (len(ids) != 1)} (id {listed}). {advice}")


@dataclass
class Table:
    name: str
    frame: pd.DataFrame
    ids: Array
    _typed: dict[str, Values] = field(default_factory=dict)

    @classmethod
    def wrap(cls, name: str, table: Any, id_column: str, wanted: frozenset[str]) -> "Table":
        frame = _to_pandas(name, table, wanted)
        if id_column not in frame.columns and id_column in frame.index.names:
            frame = frame.reset_index()
        for repeated in wanted.intersection(frame.columns[frame.columns.duplicated()]):
            raise DataError(f"{name} has two columns named {repeated!r}. Remove one.")
        if id_column not in frame.columns:
            raise MissingColumnError(
                f"{name} needs the id column. " + unknown("column", id_column, frame.columns)
            )
        blank = frame[id_column].isna().to_numpy()
        if blank.any():
            filled = blank & frame[list(wanted.intersection(frame.columns))].notna().any(axis=1).to_numpy()
            if filled.any():
                raise DataError(
                    f"{name}: {id_column!r} is empty in {filled.sum():,} of the rows, first in row "
                    f"{filled.argmax() + 1}. Fill in the ids or remove the rows."
                )
            frame = frame[~blank]
        return cls(name, frame, frame[id_column].to_numpy())

    def __contains__(self, column: str) -> bool:
        return column in self.frame.columns

    def __getitem__(self, column: str) -> Values:
        if column not in self._typed:
            self._typed[column] = self._type(column)
        return self._typed[column]

    def _type(self, column: str) -> Values:
        series = self.frame[column]
        if series.dtype.kind in "mMc":
            raise DataError(
                f"{self.name}: {column!r} holds dates or durations, not plain numbers. Convert it to time since "
                "the origin, as in (date - entry).dt.days / 365.25."
            )
        if series.dtype.kind in "biuf":
            return series.to_numpy(dtype=float, na_value=np.nan)
        declared = isinstance(series.dtype, pd.CategoricalDtype)
        codes, uniques = series.factorize(sort=declared)
        found = Categories(
            codes, tuple(v.item() if isinstance(v, np.generic) else v for v in uniques), declared
        )
        levels = [level for level in found.levels if str(level).strip()]
        if not declared:
            if all(isinstance(level, bool) for level in levels):
                return np.array([*(level if level in levels else np.nan for level in found.levels), np.nan])[
                    codes
                ]
            levels.sort(key=str)
        self._check_spelling(column, found, levels)
        return Categories(np.maximum(found.recode(tuple(levels)), -1), tuple(levels), declared)

    def _check_spelling(self, column: str, found: Categories, levels: list[Any]) -> None:
        seen: dict[str, Any] = {}
        for level in levels if not found.declared else ():
            other = seen.setdefault(str(level).strip().casefold(), level)
            if other != level:
                refuse(
                    f"{self.name}: {column!r} has {other!r}, and also {level!r}",
                    self.ids[found.codes == found.levels.index(level)],
                    "Spell each category one way.",
                )


def _to_pandas(name: str, table: Any, wanted: frozenset[str]) -> pd.DataFrame:
    if isinstance(table, pd.DataFrame):
        return table
    if not hasattr(table, "to_pandas"):
        raise DataError(f"{name} must be a pandas, polars or Arrow table, not {type(table).__name__}.")
    frame = table.to_pandas()
    for column in wanted.intersection(frame.select_dtypes("category").columns):
        # A dictionary's order is an accident of row order, and must not pick the reference level.
        if not frame[column].cat.ordered:
            frame[column] = frame[column].cat.reorder_categories(sorted(frame[column].cat.categories))
    return frame


def match_ids(known: Array, given: Array) -> Int[Array, " row"]:
    """Where each given id is among the known ones, or -1. Numbers and text are matched by their text."""
    if not (known.dtype.kind in "iuf" and given.dtype.kind in "iuf"):
        codes, uniques = pd.factorize(given)
        return pd.Index(as_text(known)).get_indexer(pd.Index(as_text(uniques)))[codes]
    return pd.Index(known).get_indexer(pd.Index(given))


def as_text(ids: Array) -> list[str]:
    return [
        str(int(key) if isinstance(key, float) and key.is_integer() else key).strip() for key in ids.tolist()
    ]
