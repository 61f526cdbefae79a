"""A Parquet table's columns as they were written, each with one type for all its files."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jmjax.errors import DataError


def _from_pandas(schema: pa.Schema, key: str) -> list[Any]:
    return (schema.pandas_metadata or {}).get(key, [])


def unstored(schema: pa.Schema, rows: int) -> dict[str, range]:
    """pandas keeps only the ends of an index that counts up evenly, as ids often do."""
    ranges = {
        index["name"]: range(index["start"], index["stop"], index["step"])
        for index in _from_pandas(schema, "index_columns")
        if isinstance(index, dict) and isinstance(index["name"], str) and index["name"] not in schema.names
    }
    # Another program may have dropped rows, and kept pandas's notes.
    return {name: own for name, own in ranges.items() if len(own) == rows}


def categoricals(schema: pa.Schema) -> set[str]:
    """Arrow gives back those of numbers as plain numbers."""
    columns = _from_pandas(schema, "columns")
    return {column["name"] for column in columns if column["pandas_type"] == "categorical"}


def joined(name: str, parts: Mapping[str, pa.ChunkedArray], categorical: bool) -> pa.ChunkedArray:
    """A column, from its part in each file. One with no values says nothing of its type."""
    filled = {file: part for file, part in parts.items() if part.null_count < len(part)} or parts
    first, kind = next((file, _of_values(part.type)) for file, part in filled.items())
    for file, own in ((file, _of_values(part.type)) for file, part in filled.items()):
        try:
            both = [pa.schema({name: kind}), pa.schema({name: own})]
            kind = pa.unify_schemas(both, promote_options="permissive").types[0]
        except pa.ArrowException:
            raise DataError(
                f"Column {name!r} has the type {kind} in {first}, but {own} in {file}. Give it one type."
            ) from None
    chunks = [
        chunk
        for file, part in parts.items()
        for chunk in (part.chunks if file in filled else [pa.nulls(len(part), kind)])
    ]
    if categorical or any(pa.types.is_dictionary(chunk.type) for chunk in chunks):
        return _as_categorical(name, chunks, kind)
    return pa.chunked_array([chunk.cast(kind) for chunk in chunks], kind)


def _of_values(kind: pa.DataType) -> pa.DataType:
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def _as_categorical(name: str, chunks: Sequence[pa.Array], kind: pa.DataType) -> pa.ChunkedArray:
    """The order of the files must not pick the reference level, or the order of an ordinal marker."""
    kind = pa.string() if pa.types.is_null(kind) else kind
    ordered = any(pa.types.is_dictionary(chunk.type) and chunk.type.ordered for chunk in chunks)
    coded = [chunk.dictionary_encode() for chunk in chunks]
    lists = [chunk.dictionary.cast(kind) for chunk in coded]
    stated = [own for own, chunk in zip(lists, chunks, strict=True) if pa.types.is_dictionary(chunk.type)]
    levels = max(stated, key=len, default=pa.array([], kind))
    found = pa.chunked_array(lists, kind).unique()
    if len(levels) < len(found) or any((np.diff(pc.index_in(own, levels)) < 0).any() for own in stated):
        if ordered:
            raise DataError(f"The files list different ordered categories of {name!r}. List all in each.")
        levels = found.sort()
    codes = (pc.index_in(own, levels).take(chunk.indices) for own, chunk in zip(lists, coded, strict=True))
    return pa.chunked_array(
        [pa.DictionaryArray.from_arrays(own, levels, ordered=ordered) for own in codes],
        pa.dictionary(pa.int32(), kind, ordered),
    )
