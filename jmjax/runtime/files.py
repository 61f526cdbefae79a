"""Writing a file so that it is either whole or as it was."""

from __future__ import annotations

import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_STAGED = "-unsaved"


@contextmanager
def replacing(path: Path, private: bool = False) -> Iterator[Path]:
    """An empty file beside `path` to write, which takes its place if the block ends without an error.

    It has the permissions of the file that it replaces, or a new file's, or if `private` its owner's alone.
    """
    target = Path(os.path.realpath(path))
    staged = target.with_name(_prefix(target) + secrets.token_hex(4) + _STAGED)
    if target.exists() and not target.is_file():
        raise OSError(0, "This is a folder or a device, not a file", str(path))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        staged.touch(0o600 if private or target.exists() else 0o666, exist_ok=False)
        yield staged
        with staged.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists() and not private:
            shutil.copymode(target, staged)
        staged.replace(target)
    except OSError as error:
        if error.errno and str(error.filename or staged) == str(staged):
            raise OSError(error.errno, os.strerror(error.errno), str(path)) from None
        raise
    finally:
        with suppress(OSError):
            staged.unlink()


def remove_staged(path: Path) -> None:
    """What a process left behind if it was killed while replacing `path`."""
    staged = re.compile(rf"{re.escape(_prefix(path))}\w{{8}}{_STAGED}")
    for left in path.parent.glob(f".*{_STAGED}"):
        if staged.fullmatch(left.name):
            with suppress(OSError):
                left.unlink()


def _prefix(path: Path) -> str:
    """Cut short, so that the longest name that a disk allows can still be staged."""
    return f".{path.name[:56]}."
