"""Giving a file's cells their types: numbers as people write them, labels, ids and empty cells."""

from __future__ import annotations

import functools
import unicodedata
from contextlib import suppress
from functools import reduce

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from jmjax.errors import DataError

MAX_NUMBER_LIKE_LABELS = 20

# "None" and "-" are left out: they are common names of real categories.
MISSING = ("", ".", "NA", "na", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NAN", "NULL", "Null", "null")
_THOUSANDS = {".": "[, '\u2019\u00a0\u202f]", ",": "[. '\u2019\u00a0\u202f]"}  # by decimal mark
_NUMBER = {
    mark: rf"^[-+]?((\d+|[1-9]\d{{0,2}}({group}\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?$"
    for mark, group in _THOUSANDS.items()
}
_CONTROL_CHARACTER = r"[\x00-\x08\x0e-\x1f]"
_ANY_NUMBER = "|".join(_NUMBER.values())
_STARTS_LIKE_A_NUMBER = r"^[-+<>=~≤≥$€£(\x{2212}\s]*[.,]?\d"


def typed_frame(table: pa.Table, rows: np.ndarray, id: str, point_is_default: bool) -> pd.DataFrame:
    tidy_ids = _is_tidy(table[id])
    table = pa.table({n: table[n] if n == id and tidy_ids else _tidy(table[n]) for n in table.column_names})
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
    return pa.table(columns).to_pandas(split_blocks=True)


@functools.lru_cache(maxsize=4096)
def name_key(name: str) -> str:
    return "_".join(unicodedata.normalize("NFKC", name).casefold().split())


def _is_text(cells: pa.ChunkedArray) -> bool:
    return cells.type in (pa.string(), pa.large_string())


def _contains(cells: pa.ChunkedArray, text: str) -> bool:
    return any(pc.any(pc.match_substring(chunk, text)).as_py() for chunk in cells.chunks)


def _all_match(cells: pa.ChunkedArray, pattern: str) -> bool:
    """The first few cells mostly settle it."""
    parts = [cells[:100], *cells.chunks]
    return all(pc.all(pc.match_substring_regex(part, pattern), min_count=0).as_py() for part in parts)


def _integers_if_whole(numbers: pa.ChunkedArray) -> pa.ChunkedArray:
    with suppress(pa.ArrowInvalid):
        return numbers.cast(pa.int64())
    return numbers


def _is_tidy(cells: pa.ChunkedArray) -> bool:
    """Quick for text that comes in runs, as ids do."""
    if not _is_text(cells) or cells.null_count:
        return False
    firsts = pa.chunked_array(
        [*cells[:1].chunks, *cells[1:].filter(pc.not_equal(cells[1:], cells[:-1])).chunks], cells.type
    )
    return firsts.equals(_tidy(firsts))


def _tidy(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Text without its padding, and with every spelling of a missing value made null."""
    if pa.types.is_decimal(cells.type):
        return cells.cast(pa.float64())
    if not _is_text(cells):
        return cells
    cells = pc.utf8_trim_whitespace(cells)
    if pc.any(pc.starts_with(cells, '"')).as_py():  # the parser leaves quotes that follow a space
        cells = pc.replace_substring_regex(cells, r'^"\s*([^"]*?)\s*"$', r"\1")
    return pc.if_else(pc.is_in(cells, pa.array(MISSING)), None, cells)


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
        # A cast goes through every cell before it fails.
        cells[:100].cast(pa.float64())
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
        usual = commonest.setdefault(name_key("".join(filter(str.isprintable, label))).rstrip("."), label)
        if usual != label:
            raise refuse(
                pc.equal(cells, labels[index]),
                f"and {usual[:80]!r} elsewhere. Spell them alike, or further apart if they are different.",
            )
    return pc.take(pa.array(composed), pc.index_in(cells, labels))
