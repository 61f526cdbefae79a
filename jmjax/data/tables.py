"""One input table: typed columns, and errors that name the table, the column and the subjects."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from pandas.api.types import infer_dtype

from jmjax.data.blocks import BLOCK, take
from jmjax.errors import DataError, MissingColumnError, unknown
from jmjax.kernels.arrays import Array
from jmjax.runtime import collectives

# What pandas calls the contents of a column of Python objects.
_NUMBERS = ("boolean", "integer", "floating", "mixed-integer-float", "decimal", "empty")
_DATES = ("date", "datetime", "datetime64", "time", "timedelta", "timedelta64", "period")
_ANSWERS = {"no": 0.0, "yes": 1.0, "false": 0.0, "true": 1.0}


@dataclass(frozen=True)
class Categories:
    """A text column. An empty cell has code -1."""

    codes: Int[Array, " row"]
    levels: tuple[Any, ...]
    # The user gave it a categorical type, so levels that look like numbers are still levels.
    declared: bool = False
    ordered: bool = False

    def __getitem__(self, rows: Array) -> "Categories":
        return Categories(self.codes[rows], self.levels, self.declared, self.ordered)

    def recode(self, levels: tuple[Any, ...]) -> Int[Array, " row"]:
        """Codes among other levels: -1 for an empty cell, -2 for a level that is not there."""
        position = {level: code for code, level in enumerate(levels)}
        return np.array([position.get(level, -2) for level in self.levels] + [-1])[self.codes]


Values = Float[Array, " row"] | Categories


def as_column(values: Values) -> Any:
    """For a table that goes back to the user."""
    if not isinstance(values, Categories):
        return values
    column = pd.Categorical.from_codes(values.codes, pd.Index(values.levels))
    return column if values.declared else np.asarray(column)


def is_empty(values: Values) -> Bool[Array, " row"]:
    return values.codes < 0 if isinstance(values, Categories) else np.isnan(values)


def comparable(values: Values) -> Array:
    return values.codes if isinstance(values, Categories) else values


def pick(values: Values, rows: Int[Array, " row"]) -> Values:
    """Those rows, and an empty cell for row -1."""
    if isinstance(values, Categories):
        return replace(values, codes=np.append(values.codes, -1)[rows])
    return np.append(values, np.nan)[rows]


def parse_numbers(levels: tuple[Any, ...]) -> Float[Array, " level"]:
    """NaN for a level that is not a number."""
    return np.asarray(pd.to_numeric(np.array(list(map(str, levels)), object), errors="coerce"), float)


def numbers(values: Values, where: str, ids: Array, advice: str | None = None) -> Float[Array, " row"]:
    """A column as numbers, which may have arrived as text, or as yes and no."""
    if not isinstance(values, Categories):
        return values
    answers: list[Any] = [_ANSWERS.get(loosely(level)) for level in values.levels]
    parsed = np.append(parse_numbers(values.levels) if None in answers else answers, np.nan)[values.codes]
    text = np.isnan(parsed) & ~is_empty(values)
    if text.any():
        first = values.levels[values.codes[text][0]]
        if re.match(r"\d{1,4}[-/.]\w{1,3}[-/.]\d{2}", str(first)):
            advice = "Write dates as the time since the origin."
        problem = f"{where} must be a number, but has text such as {first!r}"
        refuse(problem, ids[text], advice or "Correct or empty those cells.")
    return parsed


def refuse(problem: str, ids: Array, advice: str, unit: str = "row") -> NoReturn:
    """Raise a `DataError` about the rows whose subjects have these ids."""
    shown = pd.unique(np.asarray(ids[:10_000], dtype=object))
    listed = ", ".join(map(str, shown[:5])) + (", ..." if len(shown) > 5 else "")
    raise DataError(f"{problem} in {len(ids):,} {unit}{'s' * (len(ids) != 1)} (id {listed}). {advice}")


@dataclass(frozen=True)
class Table:
    """Ids are coded once, so that text ids cost little more than numbers."""

    name: str
    frame: pd.DataFrame
    id_codes: Int[Array, " row"]
    # Each different id, in order of appearance: as it was given, and in the form that is matched.
    given_ids: pd.Index
    keys: pd.Index

    @classmethod
    def wrap(cls, name: str, table: Any, id_column: str, wanted: frozenset[str]) -> "Table":
        frame = as_frame(name, table, wanted, id_column)
        if id_column not in frame.columns:
            raise MissingColumnError(
                f"{name} needs the id column. " + unknown("column", id_column, frame.columns)
            )
        codes, given = _factorize_runs(name, frame[id_column])
        keys = given if given.dtype.kind in "iuf" else _as_text(given)
        if keys.dtype.kind not in "iuf" and (
            (keys == "").any() or (not keys.equals(given) and keys.has_duplicates)
        ):
            # Ids that differ only by the spaces around them are one, and spaces alone are none.
            merged, keys = _factorize(name, keys.where(keys != "").to_series())
            given = given[(merged >= 0) & ~pd.Index(merged).duplicated()]
            codes = np.append(merged, -1)[codes]
        blank = codes < 0
        if blank.any():
            _check_rows_are_blank(name, frame, blank, id_column, wanted)
            frame, codes = frame[~blank], codes[~blank]
        return cls(name, frame, codes, given, keys)

    @property
    def ids(self) -> Array:
        """Each row's id."""
        return self.given_ids.to_numpy()[self.id_codes]

    @property
    def headings(self) -> list[str]:
        """With a file's columns that were not read."""
        return list(self.frame.attrs.get("file_columns", self.frame.columns))

    @property
    def names(self) -> Array:
        """Each different id, as text."""
        return np.asarray(_as_text(self.keys), object)

    @property
    def repeats_ids(self) -> bool:
        return len(self.keys) < len(self.id_codes)

    def positions_in(self, other: "Table") -> Int[Array, " row"]:
        """Each row's place among the other table's ids, or -1. A number matches its own text."""
        known, own = other.keys, self.keys
        if known.dtype.kind in "iuf" and own.dtype.kind not in "iuf":
            known = _as_text(known)
        elif own.dtype.kind in "iuf" and known.dtype.kind not in "iuf":
            own = _as_text(own)
        return self.id_codes if known.equals(own) else take(known.get_indexer(own), self.id_codes)

    def __contains__(self, column: str) -> bool:
        return column in self.frame.columns

    def __getitem__(self, column: str) -> Values:
        values = self._read(column)
        return _agreed(f"{self.name}: {column!r}", values) if collectives.is_shared() else values

    def _read(self, column: str) -> Values:
        series = self.frame[column]
        declared = isinstance(series.dtype, pd.CategoricalDtype)
        contents = infer_dtype(series.cat.categories if declared else series)
        if series.dtype.kind in "mMc" or (contents in _DATES and not declared):
            raise DataError(
                f"{self.name}: {column!r} holds dates or durations, not plain numbers. Convert it to time "
                "since the origin, as in (date - entry).dt.days / 365.25."
            )
        if series.dtype.kind in "biuf" or contents in (("boolean",) if declared else _NUMBERS):
            return series.to_numpy(dtype=float, na_value=np.nan)
        return self._categories(series, declared)

    def _categories(self, series: pd.Series, declared: bool) -> Categories:
        if declared:
            found = Categories(series.cat.codes.to_numpy(int), tuple(series.cat.categories.tolist()))
        else:
            codes, distinct = _factorize(self.name, series)
            found = Categories(codes, tuple(distinct.tolist()))
        levels = [level for level in found.levels if str(level).strip()]
        if not declared:
            levels.sort(key=str)
            self._check_spelling(str(series.name), found, levels)
        ordered = declared and bool(series.cat.ordered)
        return Categories(np.maximum(found.recode(tuple(levels)), -1), tuple(levels), declared, ordered)

    def _check_spelling(self, column: str, found: Categories, levels: list[Any]) -> None:
        seen: dict[str, Any] = {}
        for level in levels:
            other = seen.setdefault(loosely(level), level)
            if other != level:
                refuse(
                    f"{self.name}: {column!r} has {other!r}, and also {level!r}",
                    self.ids[found.codes == found.levels.index(level)],
                    "Spell each category one way or, if they do differ, give the column a categorical type.",
                )


def _agreed(where: str, values: Values) -> Values:
    """With one type and one list of categories in all of a job's processes."""
    own = values[np.zeros(0, int)] if isinstance(values, Categories) else not np.isnan(values).all()
    found = collectives.gather(own)
    if not (texts := [each for each in found if isinstance(each, Categories) and each.levels]):
        return np.full(len(values.codes), np.nan) if isinstance(values, Categories) else values
    if any(each is True for each in found) or len({(each.declared, each.ordered) for each in texts}) > 1:
        raise DataError(f"{where} does not have the same type in every process. Give it one type in all.")
    like, levels = texts[0], texts[0].levels
    if any(each.levels != levels for each in texts):
        key = None if like.declared else str
        if like.ordered or any(list(each.levels) != sorted(each.levels, key=key) for each in texts):
            raise DataError(f"{where} lists different categories in different processes. List all in each.")
        levels = tuple(sorted({level for each in texts for level in each.levels}, key=key))
        if not like.declared and len({*map(loosely, levels)}) < len(levels):
            raise DataError(
                f"{where} is spelt differently in different processes. Spell each category one way."
            )
    codes = values.recode(levels) if isinstance(values, Categories) else np.full(len(values), -1)
    return replace(like, codes=codes, levels=levels)


def loosely(level: Any) -> str:
    """A category without its case or the spaces around it."""
    return str(level).strip().casefold()


def as_frame(name: str, table: Any, wanted: frozenset[str], id: str) -> pd.DataFrame:
    """Of a file, only the `wanted` columns are read."""
    if isinstance(table, str | os.PathLike):
        from jmjax.data.read import read_table

        return read_table(table, wanted, id, name=name)
    return _with_plain_columns(name, _to_pandas(name, table, wanted), wanted)


def _to_pandas(name: str, table: Any, wanted: frozenset[str]) -> pd.DataFrame:
    if isinstance(table, pd.DataFrame):
        return table
    frame = table.to_pandas() if hasattr(table, "to_pandas") else None
    if not isinstance(frame, pd.DataFrame):
        raise DataError(
            f"{name} must be a pandas, polars or Arrow table, not {type(table).__name__}. A file's path will "
            "also do."
        )
    # A dictionary's order is an accident of row order, and must not pick the reference level.
    in_order = {
        column: pd.Categorical(cells.cat.reorder_categories(sorted(cells.cat.categories)))
        for column, cells in frame.select_dtypes("category").items()
        if column in wanted and not cells.cat.ordered
    }
    return frame.assign(**{str(column): cells for column, cells in in_order.items()})


def _with_plain_columns(name: str, frame: pd.DataFrame, wanted: frozenset[str]) -> pd.DataFrame:
    """Each wanted name picks out one column, even if it was part of the index."""
    if frame.columns.nlevels > 1:
        raise DataError(f"{name} has several levels of column names. Give each column one name.")
    for repeated in wanted.intersection(frame.columns[frame.columns.duplicated()]):
        raise DataError(f"{name} has two columns named {repeated!r}. Remove one.")
    in_index = sorted(wanted.intersection(frame.index.names).difference(frame.columns))
    return frame.reset_index(in_index) if in_index else frame


def _factorize(table: str, series: pd.Series) -> tuple[Int[Array, " row"], pd.Index]:
    try:
        codes, distinct = series.factorize()
    except (TypeError, NotImplementedError) as error:
        raise DataError(f"{table}: {series.name!r} must hold one number or one text in each cell.") from error
    plain = distinct.tolist() if isinstance(series.dtype, pd.CategoricalDtype) else distinct
    return codes, pd.Index(plain).infer_objects()


def _factorize_runs(table: str, series: pd.Series) -> tuple[Int[Array, " row"], pd.Index]:
    """A subject's rows mostly follow one another, and comparing text is quicker than looking it up."""
    if len(series) <= BLOCK or not isinstance(series.dtype, pd.StringDtype):
        return _factorize(table, series)
    differs = pd.array(series.array[1:] != series.array[:-1]).to_numpy(bool, na_value=True)
    first = np.flatnonzero(np.append(True, differs))
    codes, distinct = _factorize(table, series[np.append(True, differs)])
    return np.repeat(codes, np.diff(first, append=len(series))), distinct


def _as_text(ids: pd.Index) -> pd.Index:
    if ids.dtype.kind == "f":
        return ids.astype(str).str.removesuffix(".0")
    return ids.astype(str).str.strip()


def _check_rows_are_blank(
    name: str, frame: pd.DataFrame, blank: Bool[Array, " row"], id_column: str, wanted: frozenset[str]
) -> None:
    """A row with no id may be a spreadsheet's empty line, but must hold nothing that the model reads."""
    others = frame[list(wanted.intersection(frame.columns) - {id_column})]
    filled = blank & (others.notna() & (others != "")).any(axis=1).to_numpy()
    if filled.any():
        raise DataError(
            f"{name}: {id_column!r} is empty in {filled.sum():,} of the rows, first in row "
            f"{filled.argmax() + 1}. Fill in the ids or remove the rows."
        )
