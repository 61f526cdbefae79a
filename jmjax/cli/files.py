"""Writing tables and figures: whole or not at all, and never over an input."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import pandas as pd

from jmjax.cli.process import uninterrupted
from jmjax.cli.spreadsheet import csv_blocks
from jmjax.errors import JmjaxError
from jmjax.runtime import collectives
from jmjax.runtime.files import replacing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Writer = Callable[[Path], object]


def check_writable(folder: Path) -> None:
    resolved = folder.resolve()
    existing = next(path for path in (resolved, *resolved.parents) if path.exists())
    try:
        TemporaryDirectory(dir=existing).cleanup()
    except OSError as error:
        raise JmjaxError(f"Cannot write in {folder}: {error.strerror}. Choose another --out.") from None


def is_among(target: Path, inputs: Sequence[Path]) -> bool:
    linked = target.exists() and any(target.samefile(source) for source in inputs if source.exists())
    return linked or target.resolve() in map(Path.resolve, inputs)


def check_file(path: Path, kinds: Collection[str], inputs: Sequence[Path]) -> None:
    """Refuse, before the work, a file that would fail after it."""
    if is_among(path, inputs):
        raise JmjaxError(f"The results would overwrite the input {path}. Choose another --out.")
    if path.is_dir() or kind_of(path) not in kinds:
        raise JmjaxError(f"--out must name a file that ends in .{' or .'.join(kinds)}; got {path}.")
    check_writable(path.parent)


def own_file(path: Path) -> Path:
    """Where a process puts its own subjects' rows."""
    count = collectives.processes()
    return path.with_stem(f"{path.stem}-{collectives.rank()}-of-{count}") if count > 1 else path


def kind_of(path: Path) -> str:
    return path.suffix.lower().removeprefix(".")


@contextmanager
def write_together(writers: Mapping[Path, Writer]) -> Iterator[None]:
    """Write every file in full, run the block, and only then put the files in place."""
    with uninterrupted(), ExitStack() as stack:
        for path, writer in writers.items():
            writer(stack.enter_context(replacing(path)))
        yield


def write_file(path: Path, writer: Writer) -> None:
    with uninterrupted(), replacing(path) as staged:
        writer(staged)


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(csv_blocks(frame))


def write_parquet(frame: pd.DataFrame, path: Path) -> None:
    frame.to_parquet(path, index=False)


def write_figure(figure: "Figure", kind: str, path: Path) -> None:
    figure.savefig(path, format=kind)
