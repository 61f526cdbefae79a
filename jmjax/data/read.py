"""Read a table as people save it: the result is the clean file's, or a `DataError` that names the cause.

Every cell is read as text first and a column's type is decided afterwards, because a CSV parser's own guess
turns the id 007 into 7 and a number column with one typing error into categories.
"""

from __future__ import annotations

import csv
import hashlib
import io
import os
import zlib
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, Literal, TextIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from jmjax.data import foreign, parquet
from jmjax.data.cells import typed_frame
from jmjax.data.headers import MAX_HEADER_ROW, likeness, match_columns
from jmjax.data.shares import in_several, is_own, loose_ids
from jmjax.errors import DataError, unknown
from jmjax.runtime import collectives
from jmjax.runtime.memory import FEWER_SUBJECTS, require
from jmjax.runtime.threads import map_on_cores

MAX_BYTES = 4 * 2**30
MAX_PARQUET_ROWS = 100_000_000
# Until a table is sorted, its numbers are held this many times, and each row has these bytes more.
PARQUET_COPIES, ROW_BYTES = 3, 16
ROWS_AT_ONCE = 2**18

# How a job's processes divide a table: every nth file, or by a hash of the id.
Share = Literal["files", "ids"] | None

_SEPARATORS = ",;\t|"
_PARQUET_SUFFIXES = (".parquet", ".pq")
_UNSUPPORTED = {
    "an R data file": (".rds", ".rda", ".rdata"),
    "a compressed file": (".gz", ".bz2", ".xz", ".zst", ".zip"),
}


def read_table(
    path: str | os.PathLike[str], wanted: Collection[str], id: str, share: Share = None, name: str = "data"
) -> pd.DataFrame:
    """The `wanted` columns that a file has, under the wanted spelling.

    The file must have the column `id`. A Parquet path may be a glob. `attrs["file_columns"]` of the result
    lists all of the file's columns, so that a caller can offer the nearest to one that is absent.
    With a `share`, only this process's subjects are kept. `name` chooses among a workbook's sheets.
    """
    path, names = Path(path), {*wanted, id}
    try:
        files = table_files(path)
        files = _own(files) if share == "files" else files
        parts = collectives.processes() if share == "ids" else 1
        _check_files(files, parts if path.suffix.lower() in _PARQUET_SUFFIXES else 1)
        separator, suffix = None, path.suffix.lower()
        if suffix in foreign.WORKBOOKS:
            header, table, rows = foreign.read_workbook(path, names, id, name)
        elif suffix in foreign.STATISTICAL:
            header, table, rows = foreign.read_statistical(path, names, id)
        elif suffix in _PARQUET_SUFFIXES:
            header, table = _read_parquet(files, names, id, by_id=share == "ids")
            rows = np.arange(1, len(table) + 1)
        else:
            separator, header_line, header = _find_header(path, names, id)
            table, rows = _read_cells(path, separator, header_line, header, names)
        frame = typed_frame(table, rows, id, point_is_default=separator != ";")
        if share and suffix not in _PARQUET_SUFFIXES:
            frame = frame[is_own(pa.concat_arrays(pa.table(frame[[id]])[id].chunks))]
    except UnicodeDecodeError:
        raise DataError(f"{path}: The file is not UTF-8 text. Save it again as 'CSV UTF-8'.") from None
    except OSError as error:
        raise DataError(f"{path}: The file cannot be read: {error.strerror or error}.") from None
    except (DataError, pa.ArrowException) as error:
        raise DataError(f"{path}: {error}") from None
    frame.attrs["file_columns"] = [cell.strip() for cell in header if cell.strip()]
    return frame


def are_common(paths: Sequence[Path]) -> bool:
    """Whether they lead to the same files in all of a job's processes, and not to each machine's own."""

    def mark(file: Path) -> tuple[str, int, int]:
        with file.open("rb") as source:
            source.seek(max((size := file.stat().st_size) - 4096, 0))
            return file.name, size, zlib.crc32(source.read())

    marks = [[mark(file) for file in table_files(path) if file.is_file()] for path in paths]
    return len({*collectives.gather(hashlib.sha256(repr(marks).encode()).digest())}) == 1


def choose_share(paths: Sequence[Path], id: str) -> Share:
    """Whole files for each process, if that parts no subject's rows. Only their ids are read to tell."""
    if not collectives.is_shared():
        return None
    listed = list(map(table_files, paths))
    if not are_common(paths):
        raise DataError(f"{' and '.join(map(str, paths))}: Every process must see the same files.")
    if len({*map(len, listed)}) > 1 or len(listed[0]) < collectives.processes():
        return "ids"
    try:
        columns = (_read_parquet([file], {id}, id)[1][id] for files in listed for file in _own(files))
        found = pd.unique(np.concatenate([loose_ids(column.unique()) for column in columns]))
    except (DataError, OSError, pa.ArrowException):
        # Reading the table will say what is wrong.
        found = np.zeros(0, object)
    return "ids" if in_several(found[found != ""]) else "files"


def _own(files: list[Path]) -> list[Path]:
    return files[collectives.rank() :: collectives.processes()]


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


def _check_files(files: Sequence[Path], parts: int) -> None:
    for file in files:
        if file.is_dir():
            raise DataError("This is a folder. Name a file, or several as in 'folder/*.parquet'.")
        if not file.is_file():
            is_glob = "*" in str(file) and file.suffix.lower() not in _PARQUET_SUFFIXES
            raise DataError("There is no such file." + " Only Parquet paths may be globs." * is_glob)
        for kind, suffixes in _UNSUPPORTED.items():
            if file.suffix.lower() in suffixes:
                raise DataError(f"This is {kind}, which jmjax cannot read. Save it as CSV, TSV or Parquet.")
    if (size := sum(file.stat().st_size for file in files) / parts) > MAX_BYTES:
        raise DataError(
            f"The table takes {size / 2**30:.1f} GiB and the limit is {MAX_BYTES / 2**30:g} GiB. "
            "Save only the columns that the model uses, as Parquet."
        )


def _read_parquet(
    files: Sequence[Path], wanted: set[str], id: str, by_id: bool = False
) -> tuple[list[str], pa.Table]:
    from pyarrow.parquet import ParquetFile

    def footer(file: Path) -> tuple[pa.Schema, Any]:
        with ParquetFile(file) as source:
            return source.schema_arrow, source.metadata

    footers = {file: footer(file) for file in files}
    chosen: dict[Path, dict[str, str]] = {}
    rows, size, parts = 0, 0, collectives.processes() if by_id else 1
    categorical: set[str] = set()
    # A writer with no rows may not know the columns or their types.
    for file in [file for file in files if footers[file][1].num_rows] or files[:1]:
        schema, metadata = footers[file]
        if (rows := rows + metadata.num_rows // parts) > MAX_PARQUET_ROWS:
            raise DataError(f"The table has more rows than the limit of {MAX_PARQUET_ROWS:,}.")
        header = [*schema.names, *parquet.unstored(schema, metadata.num_rows)]
        own = chosen[file] = {name: header[k] for name, k in match_columns(header, wanted).items()}
        if id not in own:
            raise DataError(unknown("id column", id, header))
        if odd := chosen[first := next(iter(chosen))].keys() ^ own.keys():
            raise DataError(f"Only one of {first.name} and {file.name} has the column {min(odd)!r}.")
        declared = parquet.categoricals(schema)
        categorical |= {name for name, heading in own.items() if heading in declared and name != id}
        size += _size_in_memory(metadata, set(own.values())) // parts
    _require_memory(PARQUET_COPIES * size + ROW_BYTES * rows, f"{rows:,} rows")

    def read(file: Path) -> pa.Table:
        schema, metadata = footers[file]
        with ParquetFile(file, metadata=metadata) as source:
            count, kept, done = metadata.num_rows, [], 0
            ranges, streams = parquet.unstored(schema, count), by_id and count
            stored = [heading for heading in chosen[file].values() if heading not in ranges]
            batches = source.iter_batches(ROWS_AT_ONCE, columns=stored) if streams else [source.read(stored)]
            for cells in batches:
                found = {heading: np.array(whole[done:][: len(cells)]) for heading, whole in ranges.items()}
                found |= {heading: cells[heading] for heading in stored}
                part = pa.table({name: found[heading] for name, heading in chosen[file].items()})
                kept.append(part.filter(is_own(part[id].combine_chunks())) if streams else part)
                done += len(cells)
        return pa.concat_tables(kept)

    tables = dict(zip(map(str, chosen), map_on_cores(read, list(chosen)), strict=True))
    columns = {
        name: parquet.joined(name, {file: table[name] for file, table in tables.items()}, name in categorical)
        for name in chosen[first]
    }
    return header, pa.table(columns)


def _size_in_memory(metadata: Any, headings: set[str]) -> int:
    """Of one copy of these columns. Text that the file holds once is repeated in every row that has it."""
    size = 8 * metadata.num_rows * len(headings)
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for column in map(group.column, range(group.num_columns)):
            if column.path_in_schema in headings and column.physical_type == "BYTE_ARRAY":
                known = column.statistics and column.statistics.has_min_max
                usual = (len(column.statistics.min_raw) + len(column.statistics.max_raw)) // 2 if known else 0
                size += max(column.total_uncompressed_size, usual * group.num_rows) // PARQUET_COPIES
    return size


def _require_memory(size: int, what: str) -> None:
    require(size, f"Reading its {what}", FEWER_SUBJECTS, DataError)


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
    separator, line, header = max(
        candidates,
        key=lambda row: (likeness(row[2], wanted), -row[1] if row[2][1:] else -np.inf),
        default=(",", 1, []),
    )
    if id not in match_columns(header, wanted):
        raise DataError(
            f"{unknown('id column', id, (name[:60] for name in header))} The header must be within the first "
            f"{MAX_HEADER_ROW} rows, separated by commas, semicolons, tabs or '|'."
        )
    return separator, line, header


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

    positions = match_columns(header, wanted)
    text = path.stat().st_size * len(positions) // len(header)
    _require_memory(2 * text + (32 * len(positions) + ROW_BYTES) * line_count, f"{line_count:,} lines")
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
