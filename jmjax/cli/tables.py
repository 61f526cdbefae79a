"""The tables that a config names, read for its model."""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from jmjax.data.read import read_table, table_files
from jmjax.errors import DataError, unknown
from jmjax.spec.model import ModelSpec


def input_files(paths: Mapping[str, Path]) -> list[Path]:
    return [file for path in paths.values() for file in table_files(path)]


def read_tables(paths: Mapping[str, Path], spec: ModelSpec) -> dict[str, pd.DataFrame]:
    tables = {name: read_table(path, spec.columns, spec.id) for name, path in paths.items()}
    # The model sees only the columns it asked for, so the nearest to a misspelt one must be offered here.
    available = {column for table in tables.values() for column in table.attrs.pop("file_columns")}
    absent = spec.columns.difference(*(table.columns for table in tables.values()))
    if not spec.markers:
        absent -= {spec.time}  # without visits the running time is no column
    if absent:
        raise DataError(
            f"{' and '.join(map(str, paths.values()))}: {unknown('column', min(absent), available)}"
        )
    return tables
