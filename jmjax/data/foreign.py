"""Other programs' files: spreadsheets, and those of SAS, Stata and SPSS. Their readers are an extra."""

from __future__ import annotations

import importlib
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from jaxtyping import Int

from jmjax.data.cells import MISSING, name_key
from jmjax.data.headers import MAX_HEADER_ROW, likeness, match_columns
from jmjax.errors import DataError, unknown
from jmjax.kernels.arrays import Array
from jmjax.runtime.memory import FEWER_SUBJECTS, require

WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
# The program, and pyreadstat's function.
STATISTICAL = {
    ".sas7bdat": ("SAS", "read_sas7bdat"),
    ".xpt": ("SAS", "read_xport"),
    ".dta": ("Stata", "read_dta"),
    ".sav": ("SPSS", "read_sav"),
    ".zsav": ("SPSS", "read_sav"),
    ".por": ("SPSS", "read_por"),
}
MAX_UNPACKED_BYTES = 2**31
CELL_BYTES = 48


class Cells(NamedTuple):
    header: list[str]
    table: pa.Table
    # Each row's number in the file.
    rows: Int[Array, " row"]


def _reader(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise DataError(
            "This kind of file needs an extra: pip install 'jmjax[files]'. Or save it as CSV."
        ) from None


def read_workbook(path: Path, wanted: set[str], id: str, name: str) -> Cells:
    """The one visible sheet that has the id column, or of several, the one with the table's `name`."""
    calamine = _reader("python_calamine")
    try:
        _check_unpacked(path)
        with calamine.CalamineWorkbook.from_path(str(path)) as book:
            shown = calamine.SheetTypeEnum.WorkSheet, calamine.SheetVisibleEnum.Visible
            titles = [sheet.name for sheet in book.sheets_metadata if (sheet.typ, sheet.visible) == shown]
            titles = [title for title in titles if name_key(title) == name_key(name)] or titles
            sheets = {title: book.get_sheet_by_name(title, load_merged_cells=False) for title in titles}
    except (calamine.CalamineError, zipfile.BadZipFile) as error:
        raise DataError(f"It cannot be read as an Excel or OpenDocument workbook: {error}.") from None
    headers = {title: _header(sheet, wanted) for title, sheet in sheets.items()}
    found = [title for title, (_, header) in headers.items() if id in match_columns(header, wanted)]
    if not found:
        seen = (cell for _, header in headers.values() for cell in header if cell)
        raise DataError(
            f"{unknown('id column', id, seen)} It must be within the first {MAX_HEADER_ROW} rows."
        )
    if found[1:]:
        raise DataError(
            f"The sheets {found[0]!r} and {found[1]!r} both have {id!r}. Name the right one {name!r}."
        )
    sheet, (line, header) = sheets[found[0]], headers[found[0]]
    require(CELL_BYTES * (sheet.end[0] + 1) * len(header), "Reading its cells", FEWER_SUBJECTS, DataError)
    rows = sheet.to_python(skip_empty_area=False, preserve_errors=True)[line:]
    columns = {own: _column([row[k] for row in rows]) for own, k in match_columns(header, wanted).items()}
    return Cells(header, pa.table(columns), line + 1 + np.arange(len(rows)))


def _check_unpacked(path: Path) -> None:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise DataError(
                    f"Unpacked, it is over the limit of {MAX_UNPACKED_BYTES >> 30} GiB. Save it as CSV."
                )


def _header(sheet: Any, wanted: set[str]) -> tuple[int, list[str]]:
    """The number and the cells of the early row that names the most wanted columns."""
    rows = [[*map(_text, row)] for row in sheet.to_python(skip_empty_area=False, nrows=MAX_HEADER_ROW)]
    return max(enumerate(rows, 1), key=lambda row: likeness(row[1], wanted), default=(0, []))


def _text(cell: Any) -> str:
    # A formula's error has its text as a value.
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(getattr(cell, "value", cell))


def _column(cells: Sequence[Any]) -> pa.Array:
    """Numbers stay numbers if all are. Otherwise the cells are text, as they would be in a CSV file."""
    if all(type(cell) in (int, float) or _text(cell).strip() in MISSING for cell in cells):
        return pa.array([float(cell) if type(cell) in (int, float) else None for cell in cells], pa.float64())
    return pa.array(map(_text, cells), pa.string())


def read_statistical(path: Path, wanted: set[str], id: str) -> Cells:
    """Values that the file declares missing are empty, and codes give way to their labels."""
    readstat, (program, function) = _reader("pyreadstat"), STATISTICAL[path.suffix.lower()]
    try:
        about = getattr(readstat, function)(path, metadataonly=True)[1]
        header = about.column_names
        chosen = {own: header[k] for own, k in match_columns(header, wanted).items()}
        if id not in chosen:
            raise DataError(unknown("id column", id, header))
        require(
            CELL_BYTES * (about.number_rows or 0) * len(chosen),
            "Reading its cells",
            FEWER_SUBJECTS,
            DataError,
        )
        frame, about = getattr(readstat, function)(path, usecols=[*chosen.values()])
    except (readstat.ReadstatError, readstat.PyreadstatError) as error:
        raise DataError(f"It cannot be read as a {program} file: {error}.") from None
    labels = {own: about.variable_value_labels.get(heading) for own, heading in chosen.items() if own != id}
    columns = {own: _labelled(own, frame[heading], labels.get(own) or {}) for own, heading in chosen.items()}
    return Cells(header, pa.table(columns), 1 + np.arange(len(frame)))


def _labelled(name: str, codes: pd.Series, labels: dict[Any, str]) -> pa.Array:
    texts = codes.map(labels)
    if texts.isna().all():
        return pa.array(codes, from_pandas=True)
    if len(bare := codes[texts.isna() & codes.notna() & (codes != "")]):
        code = codes[texts.notna()].iloc[0]
        raise DataError(
            f"In column {name!r}, {_text(code)} has the label {labels[code]!r} but {_text(bare.iloc[0])} has "
            "none, so it may be numbers or categories. Label every value or none, and declare any that mean "
            "missing."
        )
    return pa.array(texts, pa.string(), from_pandas=True)
