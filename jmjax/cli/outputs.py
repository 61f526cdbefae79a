"""The files of `--out`."""

import itertools
import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from jmjax.cli.terminal import plain, show, uninterrupted
from jmjax.errors import JmjaxError
from jmjax.results.base import Result
from jmjax.results.posterior import Posterior

EFFECTS, DRAWS = "random_effects.csv", "draws.csv"
FILE_NAMES = ("summary.csv", "hazard_ratios.csv", EFFECTS, DRAWS, "report.txt")


def check_folder(folder: Path, inputs: Iterable[Path], draws: bool) -> None:
    """Refuse, before a long fit and without leaving anything behind, a folder that would fail after it."""
    resolved = folder.resolve()
    existing = next(path for path in (resolved, *resolved.parents) if path.exists())
    try:
        TemporaryDirectory(dir=existing).cleanup()
    except OSError as error:
        raise JmjaxError(f"Cannot write in {folder}: {error.strerror}. Choose another --out.") from None
    inputs = list(inputs)
    # A checkpoint may not exist yet.
    for source in (source for source in inputs if resolved.is_relative_to(source.resolve())):
        raise JmjaxError(f"{source} cannot be both a file and the results' folder. Choose another --out.")
    sources = [source for source in inputs if source.exists()]
    for name in (name for name in FILE_NAMES if draws or name != DRAWS):
        target = resolved / name
        if target.is_dir():
            raise JmjaxError(f"{folder / name} is a folder. Remove it, or choose another --out.")
        if target in map(Path.resolve, inputs) or (target.exists() and any(map(target.samefile, sources))):
            raise JmjaxError(f"The results would overwrite the input {folder / name}. Choose another --out.")


def write_results(folder: Path, result: Result) -> None:
    """Afterwards, no file of an earlier result is there under one of `FILE_NAMES`."""
    if not isinstance(result, Posterior):
        effects = spreadsheet_safe_csv(result.random_effects())
        _write(folder, _texts(result) | {EFFECTS: effects}, aside=[DRAWS] * _holds_draws(folder / DRAWS))
    elif result.samples.method == "prior":
        _write(folder, _texts(result), aside=[EFFECTS])
    else:
        # The random effects need more integration, which can fail or be interrupted. The draws go first.
        _write(folder, _texts(result), remove=[EFFECTS])
        try:
            effects = spreadsheet_safe_csv(result.random_effects())
        except JmjaxError as error:
            raise JmjaxError(f"The results are in {folder}, but for {EFFECTS}. {error}") from None
        _write(folder, {EFFECTS: effects})


def keep_unconverged(folder: Path, posterior: Posterior) -> str:
    """Write a failed run's draws where they replace nothing, and say where."""
    kept = _unused(folder / "unconverged")
    try:
        _write(kept, _texts(posterior))
    except OSError as error:
        return f"The draws so far could not be written: {error.strerror}."
    return f"The draws so far are in {kept}."


def _texts(result: Result) -> dict[str, str]:
    frames = {"summary.csv": result.summary(), "hazard_ratios.csv": result.hazard_ratios()}
    if isinstance(result, Posterior):
        frames[DRAWS] = _draws(result)
    texts = {name: spreadsheet_safe_csv(frame) for name, frame in frames.items()}
    return texts | {"report.txt": plain(str(result)) + "\n"}


def _write(
    folder: Path, texts: Mapping[str, str], aside: Iterable[str] = (), remove: Iterable[str] = ()
) -> None:
    """Write every file in full beside the folder's old ones, and only then move them into place."""
    folder, notes = folder.resolve(), []
    with uninterrupted():
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".jmjax-", dir=folder) as staging:
            for name, text in texts.items():
                Path(staging, name).write_text(text, encoding="utf-8")
            for stale in filter(Path.exists, map(folder.joinpath, aside)):
                moved = stale.rename(_unused(stale.with_stem(f"{stale.stem}-earlier")))
                notes.append(f"{stale} is not part of these results, and is now {moved.name}.")
            for name in remove:
                (folder / name).unlink(missing_ok=True)
            for name in texts:
                Path(staging, name).replace(folder / name)
    for note in notes:
        show(note, sys.stderr)


def _holds_draws(path: Path) -> bool:
    """A file of that name may be the user's own."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(11) == b"chain,draw,"
    return False


def _unused(path: Path) -> Path:
    numbered = (path.with_stem(f"{path.stem}-{k}") for k in itertools.count(2))
    return next(name for name in itertools.chain([path], numbered) if not os.path.lexists(name))


def _draws(posterior: Posterior) -> pd.DataFrame:
    named = {
        f"{part}:{term}": array for part, terms in posterior.draws.items() for term, array in terms.items()
    }
    chain, draw = np.indices(next(iter(named.values())).shape) + 1
    return pd.DataFrame(
        {name: array.ravel() for name, array in ({"chain": chain, "draw": draw} | named).items()}
    )


def spreadsheet_safe_csv(frame: pd.DataFrame) -> str:
    """CSV in which no text cell or heading is a formula to a spreadsheet. Negative numbers stay numbers."""
    frame = frame.apply(lambda column: column if is_numeric_dtype(column) else column.map(_as_text))
    return frame.rename(columns=_as_text).to_csv(index=False, lineterminator="\n")


def _as_text(cell: object) -> object:
    if not isinstance(cell, str):
        return cell
    return "'" + plain(cell) if cell.lstrip().startswith(("=", "+", "-", "@")) else plain(cell)
