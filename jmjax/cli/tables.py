"""The tables that a config or a command names, read for its model."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from pandas.api.types import is_numeric_dtype

from jmjax.cli.arguments import FURTHER
from jmjax.data.design import Design
from jmjax.data.read import choose_share, read_table, table_files
from jmjax.data.tables import parse_numbers
from jmjax.errors import DataError, unknown
from jmjax.runtime import collectives
from jmjax.spec.expressions import HISTORY
from jmjax.spec.model import ModelSpec


def input_files(paths: Mapping[str, Path]) -> list[Path]:
    return [file for path in paths.values() for file in table_files(path)]


@collectives.together()
def read_tables(
    paths: Mapping[str, Path], spec: ModelSpec, also: Collection[str] = (), optional: Collection[str] = ()
) -> dict[str, pd.DataFrame]:
    """The model's columns and those in `also`. Only the `optional` ones may be absent.

    In a job of several processes, each gets its own subjects.
    """
    wanted, tables, share = spec.columns.union(also), {}, choose_share([*paths.values()], spec.id)
    for key, path in paths.items():
        name = key.removeprefix(FURTHER)
        if key != name and name not in spec.tables:
            choices = (
                unknown("table", name, spec.tables) if spec.tables else f"No event has table = {name!r}."
            )
            raise DataError(f"{path}: {choices}")
        table = tables[key] = read_table(
            path, wanted if key == name else spec.columns_of(name), spec.id, share, name
        )
        for column in sorted(spec.outcomes_in(name) - set(table.columns)) if key != name else ():
            raise DataError(f"{path}: {unknown('column', column, table.attrs['file_columns'])}")
    # The model sees only the columns it asked for, so the nearest to a misspelt one must be offered here.
    available = {column for table in tables.values() for column in table.attrs.pop("file_columns")}
    absent = wanted.difference(optional, *(table.columns for table in tables.values()))
    if not spec.markers:
        absent -= {spec.time}  # without visits the running time is no column
    if absent:
        raise DataError(
            f"{' and '.join(map(str, paths.values()))}: {unknown('column', min(absent), available)}"
        )
    return tables


def require_rows(paths: Mapping[str, Path], spec: ModelSpec) -> None:
    # A misspelt name has a better message of its own.
    given = [key.removeprefix(FURTHER) for key in paths if key.startswith(FURTHER)]
    for name in (name for name in spec.tables if name not in given and set(given) <= set(spec.tables)):
        raise DataError(
            f"The model reads start-stop rows from {name!r}. Give their file under [data.tables], or as "
            f"--table {name}=FILE."
        )


def as_arguments(tables: Mapping[str, pd.DataFrame]) -> dict[str, Any]:
    """`visits`, `subjects` and `tables`, where there are any."""
    main = {key: table for key, table in tables.items() if not key.startswith(FURTHER)}
    rows = {key.removeprefix(FURTHER): table for key, table in tables.items() if key not in main}
    return {**main, "tables": rows} if rows else main


def restore_categories(table: pd.DataFrame, design: Design) -> pd.DataFrame:
    """A text file cannot say that 1 is the fitted category "1", or that "(50, 60]" is an interval."""
    fitted: dict[str, list[Any]] = {}
    for factor, levels in design.evaluator.levels.items():
        if all(node.kind == "column" or node.is_call("C", "I", *HISTORY) for node in factor.walk()):
            fitted.setdefault(min(factor.columns()), []).extend(levels)
    restored = {}
    for name in fitted.keys() & set(table.columns):
        levels = tuple(dict.fromkeys(fitted[name]))
        written = list(parse_numbers(levels)) if is_numeric_dtype(table[name]) else list(map(str, levels))
        meant = {cell: level for cell, level in zip(written, levels, strict=True) if written.count(cell) == 1}
        codes, cells = table[name].factorize()
        found = [meant.get(cell, cell) for cell in cells]
        if found != list(cells):
            restored[name] = pd.Categorical.from_codes(codes, pd.Index(found, dtype="object"))
    return table.assign(**restored)
