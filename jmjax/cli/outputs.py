"""The files of `--out`."""

from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from jmjax.cli.terminal import plain, uninterrupted
from jmjax.errors import JmjaxError
from jmjax.results.base import Result
from jmjax.results.posterior import Posterior

FILE_NAMES = ("summary.csv", "hazard_ratios.csv", "random_effects.csv", "draws.csv", "report.txt")


def check_folder(folder: Path, inputs: Iterable[Path]) -> None:
    """Refuse, before a long fit and without leaving anything behind, a folder that would fail after it."""
    resolved = folder.resolve()
    existing = next(path for path in (resolved, *resolved.parents) if path.exists())
    try:
        TemporaryDirectory(dir=existing).cleanup()
    except OSError as error:
        raise JmjaxError(f"Cannot write in {folder}: {error.strerror}. Choose another --out.") from None
    inputs = list(inputs)
    sources = [source for source in inputs if source.exists()]
    for name in FILE_NAMES:
        target = resolved / name
        if target.is_dir():
            raise JmjaxError(f"{folder / name} is a folder. Remove it, or choose another --out.")
        if target in map(Path.resolve, inputs) or (target.exists() and any(map(target.samefile, sources))):
            raise JmjaxError(f"The results would overwrite the input {folder / name}. Choose another --out.")


def write_results(folder: Path, result: Result) -> None:
    """Write every file in full beside the folder's old ones, and only then move them into place."""
    frames = {"summary.csv": result.summary(), "hazard_ratios.csv": result.hazard_ratios()}
    if isinstance(result, Posterior):
        frames["draws.csv"] = _draws(result)
    if not (isinstance(result, Posterior) and result.samples.method == "prior"):
        frames["random_effects.csv"] = result.random_effects()
    texts = {name: spreadsheet_safe_csv(frame) for name, frame in frames.items()}
    texts["report.txt"] = plain(str(result)) + "\n"
    folder = folder.resolve()
    with uninterrupted():
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".jmjax-", dir=folder) as staging:
            for name, text in texts.items():
                Path(staging, name).write_text(text, encoding="utf-8")
            for name in texts:
                Path(staging, name).replace(folder / name)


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
