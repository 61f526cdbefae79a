"""The file itself: a zip of one JSON description and NumPy arrays."""

from __future__ import annotations

import json
import math
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

import numpy as np
from numpy.lib import format as npy

from jmjax.errors import DataError, ModelError
from jmjax.kernels.arrays import Array
from jmjax.results.storage.forms import Damaged, conform, require
from jmjax.results.storage.upgrades import UPGRADES
from jmjax.runtime.files import replacing

VERSION = 5
DESCRIPTION = "jmjax.json"
# Of the file and of what it expands to, and of the description within it.
MAX_BYTES = 2**31
MAX_DESCRIPTION_BYTES = 2**24
# What the zip, JSON and array readers raise, according to where the damage is.
_UNREADABLE = (BadZipFile, EOFError, OSError, RuntimeError, ValueError, zlib.error)


def write(path: Path, description: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
    text = json.dumps({"format": VERSION, **description}, allow_nan=False)
    # A mebibyte covers the headers.
    size = len(text) + sum(array.nbytes for array in arrays.values()) + 2**20
    if excess := _excess(size, len(text)):
        raise ModelError(f"This result cannot be saved: {excess}. Sample fewer draws=, or fit fewer terms.")
    with replacing(path) as staged, ZipFile(staged, "w") as archive:
        archive.writestr(ZipInfo(DESCRIPTION), text)
        for name, array in arrays.items():
            with archive.open(ZipInfo(f"{name}.npy"), "w") as member:
                npy.write_array(member, array, (1, 0), allow_pickle=False)


@dataclass(frozen=True)
class Arrays:
    _archive: ZipFile

    def read(self, name: str, *shape: int, finite: bool = True, kinds: str = "f") -> Array:
        """Its header is checked before any memory is set aside for it."""
        require(f"{name}.npy" in self._archive.namelist(), f"the array {name} is missing")
        entry = self._archive.getinfo(f"{name}.npy")
        with self._archive.open(entry) as member:
            npy.read_magic(member)
            try:
                found, _, dtype = npy.read_array_header_1_0(member)
            # NumPy reads a header as a Python literal, and raises whatever the tokenizer does.
            except Exception:
                raise Damaged(f"the array {name} has no readable header") from None
            require(found == shape, f"the array {name} has the shape {found}, not {shape}")
            require(
                dtype.kind in kinds and dtype.itemsize == (1 if dtype.kind == "b" else 8),
                f"the array {name} holds {dtype}",
            )
            size = member.tell() + math.prod(shape) * dtype.itemsize
            require(entry.file_size == size, f"the array {name} has the wrong length")
            member.seek(0)
            array = npy.read_array(member, allow_pickle=False).astype(dtype.newbyteorder("="), copy=False)
        require(not finite or np.isfinite(array).all(), f"the array {name} is not finite")
        return array


@contextmanager
def opened(path: Path) -> Iterator[tuple[dict[str, Any], Arrays]]:
    """The description and the arrays. Damage that is found within the block becomes a `DataError`."""
    try:
        _check_file(path)
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from None
    try:
        with ZipFile(path) as archive:
            yield _read_description(path, archive), Arrays(archive)
    except _Refused as error:
        raise DataError(str(error)) from None
    except (Damaged, *_UNREADABLE) as error:
        reason = "it is cut short or corrupted" if isinstance(error, BadZipFile | EOFError) else str(error)
        raise DataError(
            f"{path} is damaged: {reason[:300].rstrip('.')}. Copy it again, or fit and save again."
        ) from None


class _Refused(Exception):
    """A file that is whole, but not one that this release opens."""


def _check_file(path: Path) -> None:
    if not path.is_file():
        problem = "is a folder or a device. Name the saved file" if path.exists() else "does not exist"
        raise DataError(f"{path} {problem}.")
    if excess := _excess(path.stat().st_size, 0):
        raise DataError(f"{path} is too large for a saved fit: {excess}.")
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            raise DataError(_not_saved(path))


def _read_description(path: Path, archive: ZipFile) -> dict[str, Any]:
    if DESCRIPTION not in archive.namelist():
        raise _Refused(_not_saved(path))
    entries, own = archive.infolist(), archive.getinfo(DESCRIPTION)
    if excess := _excess(sum(entry.file_size for entry in entries), own.file_size):
        raise _Refused(f"{path} is too large for a saved fit once expanded: {excess}.")
    # Only these are expanded a little at a time, and so never past their stated size.
    methods = {entry.compress_type for entry in entries}
    require(methods <= {ZIP_STORED, ZIP_DEFLATED}, "it is compressed by another method than deflate")
    with archive.open(own) as member:
        description = conform(json.loads(member.read(own.file_size + 1)), dict, DESCRIPTION)
    version = conform(description.pop("format", None), int, "/format")
    if version > VERSION:
        raise _Refused(
            f"{path} is in format {version}, from a newer jmjax; this one reads up to format {VERSION}. "
            "Upgrade jmjax to open it."
        )
    require(version, "there is no format 0")
    for upgrade in UPGRADES[version - 1 :]:
        upgrade(description)
    return description


def _not_saved(path: Path) -> str:
    return f"{path} is not a saved fit. Give a file that was written by save(), or by 'jmjax fit --out'."


def _excess(whole: int, description: int) -> str | None:
    for what, size, limit in (("it", whole, MAX_BYTES), (DESCRIPTION, description, MAX_DESCRIPTION_BYTES)):
        if size > limit:
            return f"{what} takes {math.ceil(size / 2**20):,} MiB, and the limit is {limit / 2**20:,.0f} MiB"
    return None
