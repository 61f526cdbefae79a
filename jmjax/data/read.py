"""Read a table as people save it: the result is the clean file's, or a `DataError` that names the cause.

Every cell is read as text first and a column's type is decided afterwards, because a CSV parser's own guess
turns the id 007 into 7 and a number column with one typing error into categories.
"""

import csv
import io
import os
import unicodedata
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import TextIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from jmjax.errors import DataError, unknown

MAX_BYTES = 4 * 2**30
MAX_PARQUET_ROWS = 100_000_000
MAX_HEADER_ROW = 100
MAX_NUMBER_LIKE_LABELS = 20

_SEPARATORS = ",;\t|"
_PARQUET_SUFFIXES = (".parquet", ".pq")
_UNSUPPORTED = {
    "an Excel workbook": (".xls", ".xlsx", ".xlsm", ".xlsb"),
    "an OpenDocument spreadsheet": (".ods",),
    "a SAS file": (".sas7bdat", ".xpt"),
    "a Stata file": (".dta",),
    "an SPSS file": (".sav", ".zsav", ".por"),
    "an R data file": (".rds", ".rda", ".rdata"),
    "a compressed file": (".gz", ".bz2", ".xz", ".zst", ".zip"),
}
# "None" and "-" are left out: they are common names of real categories.
_MISSING = ("", ".", "NA", "na", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NAN", "NULL", "Null", "null")
_THOUSANDS = {".": "[, '\u2019\u00a0\u202f]", ",": "[. '\u2019\u00a0\u202f]"}  # by decimal mark
_NUMBER = {
    mark: rf"^[-+]?((\d+|[1-9]\d{{0,2}}({group}\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?$"
    for mark, group in _THOUSANDS.items()
}
_CONTROL_CHARACTER = r"[\x00-\x08\x0e-\x1f]"
_ANY_NUMBER = "|".join(_NUMBER.values())
_STARTS_LIKE_A_NUMBER = r"^[-+<>=~≤≥$€£(\x{2212}\s]*[.,]?\d"


def read_table(path: str | os.PathLike[str], wanted: Collection[str], id: str) -> pd.DataFrame:
    """The `wanted` columns that a CSV, TSV or Parquet file has, under the wanted spelling.

    The file must have the column `id`. A Parquet path may be a glob. `attrs["file_columns"]` of the result
    lists all of the file's columns, so that a caller can offer the nearest to one that is absent.
    """
    path, names = Path(path), {*wanted, id}
    try:
        files = table_files(path)
        _check_files(files)
        separator = None
        if path.suffix.lower() in _PARQUET_SUFFIXES:
            header, table = _read_parquet(files, names, id)
            rows = np.arange(1, len(table) + 1)
        else:
            separator, header_line, header = _find_header(path, names, id)
            table, rows = _read_cells(path, separator, header_line, header, names)
        frame = _typed_frame(table, rows, id, point_is_default=separator != ";")
    except UnicodeDecodeError:
        raise DataError(f"{path}: The file is not UTF-8 text. Save it again as 'CSV UTF-8'.") from None
    except OSError as error:
        raise DataError(f"{path}: The file cannot be read: {error.strerror or error}.") from None
    except (DataError, pa.ArrowException) as error:
        raise DataError(f"{path}: {error}") from None
    frame.attrs["file_columns"] = [name.strip() for name in header if name.strip()]
    return frame


def table_files(path: Path) -> list[Path]:
    """The files that `path` stands for: itself, or the matches of a Parquet glob."""
    if path.exists() or path.suffix.lower() not in _PARQUET_SUFFIXES:
        return [path]
    # Starting from a folder that exists keeps brackets in its name from being read as a pattern.
    folder = next(parent for parent in path.parents if parent.exists())
    try:
        return sorted(folder.glob(str(path.relative_to(folder)))) or [path]
    except ValueError as error:
        raise DataError(f"{error}.") from None


def _check_files(files: Sequence[Path]) -> None:
    for file in files:
        if file.is_dir():
            raise DataError("This is a folder. Name a file, or several as in 'folder/*.parquet'.")
        if not file.is_file():
            raise DataError("There is no such file.")
        for kind, suffixes in _UNSUPPORTED.items():
            if file.suffix.lower() in suffixes:
                raise DataError(f"This is {kind}, which jmjax cannot read. Save it as CSV, TSV or Parquet.")
    if (size := sum(file.stat().st_size for file in files)) > MAX_BYTES:
        raise DataError(
            f"The table takes {size / 2**30:.1f} GiB and the limit is {MAX_BYTES / 2**30:g} GiB. "
            "Save only the columns that the model uses, as Parquet."
        )


def _read_parquet(files: Sequence[Path], wanted: set[str], id: str) -> tuple[list[str], pa.Table]:
    from pyarrow.parquet import ParquetFile

    parts: list[pa.Table] = []
    for file in files:
        with ParquetFile(file) as source:
            if sum(map(len, parts)) + source.metadata.num_rows > MAX_PARQUET_ROWS:
                raise DataError(f"The table has more rows than the limit of {MAX_PARQUET_ROWS:,}.")
            header = source.schema_arrow.names
            positions = _match_columns(header, wanted)
            if id not in positions:
                raise DataError(unknown("id column", id, header))
            if parts and (odd := set(positions) ^ set(parts[0].column_names)):
                raise DataError(f"Only one of {files[0].name} and {file.name} has the column {min(odd)!r}.")
            part = source.read([header[position] for position in positions.values()])
        parts.append(pa.table({name: part[header[position]] for name, position in positions.items()}))
    return header, pa.concat_tables(parts, promote_options="permissive")


def _open_text(path: Path) -> TextIO:
    return path.open(encoding="utf-8-sig")


def _find_header(path: Path, wanted: set[str], id: str) -> tuple[str, int, list[str]]:
    """The separator, line number and cells of the early row that names the most wanted columns."""
    with _open_text(path) as file:
        start = file.read(2**20)
    if not start.strip():
        raise DataError("The file is empty.")
    candidates = []
    for separator in _SEPARATORS:
        reader = csv.reader(io.StringIO(start), delimiter=separator, skipinitialspace=True)
        with suppress(csv.Error):  # under the wrong separator a cell can outgrow the module's limit
            for cells in islice(reader, MAX_HEADER_ROW):
                candidates.append((separator, reader.line_num, cells))
    keys = {_name_key(name) for name in wanted}
    separator, line, header = max(
        candidates,
        key=lambda row: (len(keys.intersection(map(_name_key, row[2]))), -row[1] if row[2][1:] else -np.inf),
        default=(",", 1, []),
    )
    if id not in _match_columns(header, wanted):
        raise DataError(
            f"{unknown('id column', id, (name[:60] for name in header))} The header must be within the first "
            f"{MAX_HEADER_ROW} rows, separated by commas, semicolons, tabs or '|'."
        )
    return separator, line, header


def _name_key(name: str) -> str:
    return "_".join(unicodedata.normalize("NFKC", name).casefold().split())


def _match_columns(header: Sequence[str], wanted: set[str]) -> dict[str, int]:
    """The position of each wanted name, in the file's order. An exact spelling wins over a loose one."""
    exact = [name.strip() for name in header]
    loose = [None if name in wanted else _name_key(name) for name in exact]
    positions = {}
    for name in sorted(wanted):
        key = _name_key(name)
        found = [i for i, cell in enumerate(exact) if cell == name]
        found = found or [i for i, cell in enumerate(loose) if cell == key]
        if len(found) > 1:
            raise DataError(
                f"Columns {found[0] + 1} and {found[1] + 1} are both named {name!r}. Rename or remove one."
            )
        if found:
            positions[name] = found[0]
    return dict(sorted(positions.items(), key=lambda item: item[1]))


def _read_cells(
    path: Path, separator: str, header_line: int, header: Sequence[str], wanted: set[str]
) -> tuple[pa.Table, np.ndarray]:
    """The wanted columns as text, and the number of each row in the file."""
    with _open_text(path) as file:
        line_count, last = 0, "\n"
        while block := file.read(2**20):
            line_count, last = line_count + block.count("\n"), block[-1]
        line_count += last != "\n"
    if line_count <= header_line:
        raise DataError("The table has no rows of data.")

    positions = _match_columns(header, wanted)
    kept = [str(position) for position in positions.values()]
    blank, ragged = [], []

    def on_uneven_row(row: pyarrow.csv.InvalidRow) -> str:
        if row.text.replace(separator, "").strip():
            ragged.append(row)
            return "error"
        blank.append(row.number)
        return "skip"

    try:
        # Arrow numbers its rows only when it reads on one thread.
        with pa.OSFile(str(path)) as source:
            table = pyarrow.csv.read_csv(
                source,
                pyarrow.csv.ReadOptions(
                    use_threads=False, skip_rows=header_line, column_names=list(map(str, range(len(header))))
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=separator,
                    newlines_in_values=True,
                    ignore_empty_lines=False,
                    invalid_row_handler=on_uneven_row,
                ),
                pyarrow.csv.ConvertOptions(
                    include_columns=kept, column_types=dict.fromkeys(kept, pa.string())
                ),
            )
    except pa.ArrowInvalid:
        if not ragged or "\n" in ragged[0].text:
            _check_quotes(path, separator, header_line)
        if not ragged:
            raise
        row = ragged[0]
        raise DataError(
            f"The header has {len(header)} cells but row {row.number} has {row.actual_columns}: "
            f"{row.text[:80]!r}. Give every row all its cells, and put quotes around one that holds "
            f"{separator!r}, such as a number with a decimal comma."
        ) from None
    rows = np.arange(header_line + 1, header_line + 1 + len(table) + len(blank))
    if header_line + len(rows) < line_count:
        _check_quotes(path, separator, header_line)
    return table.rename_columns(list(positions)), np.delete(rows, np.searchsorted(rows, blank))


def _check_quotes(path: Path, separator: str, header_line: int) -> None:
    """Tell a cell of several lines from a stray quote, which would silently swallow the rows after it."""
    with _open_text(path) as file:
        reader = csv.reader(islice(file, header_line, None), delimiter=separator, strict=True)
        line = header_line + 1
        try:
            for _ in reader:
                line = header_line + reader.line_num + 1
        except csv.Error:
            raise DataError(f'Line {line} has a quote (") that is not closed at the end of a cell.') from None


def _typed_frame(table: pa.Table, rows: np.ndarray, id: str, point_is_default: bool) -> pd.DataFrame:
    table = pa.table({name: _tidy(table[name]) for name in table.column_names})
    filled = reduce(pc.or_, map(pc.is_valid, table.columns))
    if not pc.any(filled).as_py():
        raise DataError("The table has no rows of data.")
    if not pc.all(filled).as_py():
        table, rows = table.filter(filled), rows[filled.to_numpy()]

    columns = dict(zip(table.column_names, table.columns, strict=True))
    columns[id] = _ids(table[id], rows, id)
    readings = {
        name: _number_readings(cells) for name, cells in columns.items() if name != id and _is_text(cells)
    }
    # 1,234 and 1.234 can be read two ways: the columns that can be read only one way settle it.
    marks = {mark for found in readings.values() if len(found) == 1 for mark in found if mark}
    for name, found in readings.items():
        cells = columns[name]
        if not found:
            columns[name] = _labels(cells, rows, name)
        elif len(found) == 1:
            columns[name] = next(iter(found.values()))
        elif len(marks) == 1:
            columns[name] = found[next(iter(marks))]
        elif point_is_default and not _contains(cells, ","):
            columns[name] = found["."]
        else:
            first = pc.index(pc.not_equal(found["."], found[","]), True).as_py()
            raise DataError(
                f"Column {name!r} has {cells[first].as_py()!r} in row {rows[first]}, which may mean "
                f"{found['.'][first].as_py():g} or {found[','][first].as_py():g}. Save the file with commas "
                "between cells, decimal points and no thousands separators."
            )
    for name in readings:
        if pa.types.is_floating(columns[name].type):
            columns[name] = _integers_if_whole(columns[name])
    return pa.table(columns).to_pandas()


def _is_text(cells: pa.ChunkedArray) -> bool:
    return cells.type in (pa.string(), pa.large_string())


def _contains(cells: pa.ChunkedArray, text: str) -> bool:
    return any(pc.any(pc.match_substring(chunk, text)).as_py() for chunk in cells.chunks)


def _all_match(cells: pa.ChunkedArray, pattern: str) -> bool:
    return all(
        pc.all(pc.match_substring_regex(chunk, pattern), min_count=0).as_py() for chunk in cells.chunks
    )


def _integers_if_whole(numbers: pa.ChunkedArray) -> pa.ChunkedArray:
    with suppress(pa.ArrowInvalid):
        return numbers.cast(pa.int64())
    return numbers


def _tidy(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Text without its padding, and with every spelling of a missing value made null."""
    if pa.types.is_decimal(cells.type):
        return cells.cast(pa.float64())
    if not _is_text(cells):
        return cells
    cells = pc.utf8_trim_whitespace(cells)
    if pc.any(pc.starts_with(cells, '"')).as_py():  # the parser leaves quotes that follow a space
        cells = pc.replace_substring_regex(cells, r'^"\s*([^"]*?)\s*"$', r"\1")
    return pc.if_else(pc.is_in(cells, pa.array(_MISSING)), None, cells)


def _ids(cells: pa.ChunkedArray, rows: np.ndarray, name: str) -> pa.ChunkedArray:
    """Integers where that loses nothing, else text: 007 is not 7, but 7.0 is."""
    if cells.null_count:
        first = pc.index(pc.is_null(cells), True).as_py()
        raise DataError(
            f"Column {name!r} is empty in row {rows[first]} ({cells.null_count:,} in all). Every row needs "
            "its subject's id; remove rows of units, notes or totals."
        )
    if not _is_text(cells):
        return _integers_if_whole(cells) if pa.types.is_floating(cells.type) else cells
    if (last := cells[-1].as_py()).casefold().rstrip("s:") in ("total", "grand total", "sum", "mean"):
        raise DataError(f"Row {rows[-1]} has the id {last!r}, so it is a summary, not a subject. Remove it.")
    integer = r"^(0|-?[1-9]\d{0,17})"
    if _all_match(cells, integer + "$"):
        return cells.cast(pa.int64())
    if _all_match(cells, integer + "([.,]00?)?$"):
        return pc.replace_substring_regex(cells, "[.,].*", "").cast(pa.int64())
    return cells


def _number_readings(cells: pa.ChunkedArray) -> dict[str, pa.ChunkedArray]:
    """The column as numbers, under each decimal mark that suits every cell; under "" if it has no mark."""
    readings = {}
    with suppress(pa.ArrowInvalid):
        readings["."] = cells.cast(pa.float64())
    for mark, pattern in _NUMBER.items():
        if readings and not (_contains(cells, ".") or _contains(cells, ",")):
            return {"": readings["."]}
        if mark not in readings and _all_match(cells, pattern):
            ungrouped = pc.replace_substring_regex(cells, _THOUSANDS[mark], "")
            readings[mark] = pc.replace_substring(ungrouped, ",", ".").cast(pa.float64())
    return readings


def _labels(cells: pa.ChunkedArray, rows: np.ndarray, name: str) -> pa.ChunkedArray:
    """A column that is not numbers, as booleans or categories, unless it looks like a damaged one."""

    def refuse(at_fault: pa.ChunkedArray, reason: str) -> DataError:
        first = pc.index(at_fault, True).as_py()
        return DataError(f"Column {name!r} has {cells[first].as_py()[:80]!r} in row {rows[first]}, {reason}")

    counted = pc.value_counts(cells.drop_null())
    labels, counts = counted.field("values"), counted.field("counts").to_numpy()

    def share(pattern: str) -> float:
        return counts[pc.match_substring_regex(labels, pattern).to_numpy(False)].sum() / counts.sum()

    if share(_ANY_NUMBER) >= 0.5:
        raise refuse(
            pc.invert(pc.match_substring_regex(cells, max(_NUMBER.values(), key=share))),
            "which is not a number written like the others. Correct it, or empty the cell if the value is "
            "missing. If the column holds categories, start each with a letter.",
        )
    if pc.sum(pc.match_substring_regex(labels, _STARTS_LIKE_A_NUMBER)).as_py() > MAX_NUMBER_LIKE_LABELS:
        raise refuse(
            pc.invert(pc.match_substring_regex(cells, _ANY_NUMBER)),
            "and many different values that start with a digit. Write plain numbers, without units, and "
            "dates as the time since entry. If the column holds categories, start each with a letter.",
        )
    if share(_CONTROL_CHARACTER) > 0:
        raise refuse(pc.match_substring_regex(cells, _CONTROL_CHARACTER), "with hidden codes. Remove them.")
    if share("(?i)^(true|false)$") == 1:
        truth = pc.equal(pc.utf8_lower(cells), "true")
        return truth.cast(pa.float64()) if truth.null_count else truth

    # "Dead" among "dead" would silently count as censored, yet "Aa" and "aa" differ: the user must say.
    composed = [unicodedata.normalize("NFC", label) for label in labels.to_pylist()]
    commonest: dict[str, str] = {}
    for index in np.argsort(-counts, kind="stable"):
        label = composed[index]
        usual = commonest.setdefault(_name_key("".join(filter(str.isprintable, label))).rstrip("."), label)
        if usual != label:
            raise refuse(
                pc.equal(cells, labels[index]),
                f"and {usual[:80]!r} elsewhere. Spell them alike, or further apart if they are different.",
            )
    return pc.take(pa.array(composed), pc.index_in(cells, labels))
