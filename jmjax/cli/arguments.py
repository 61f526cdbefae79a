"""The options of the commands that use a saved fit, and reading their text as Python's arguments."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from jmjax.errors import ModelError

FURTHER = "tables."
# Each kind of plot, and the options of its `plot_` method that the command line has.
PLOTS = {
    "diagnostics": (),
    "patient": ("id", "landmark", "horizon", "within", "markers", "at", "back_transform", "level"),
    "states": ("id", "landmark", "horizon", "within", "times"),
    "trajectories": ("by", "markers"),
    "mean-trajectory": ("times", "at", "by", "markers", "back_transform", "level"),
    "mean-risk": ("times", "at", "by", "level"),
    "classes": ("times", "at", "level"),
    "forest": ("per", "level"),
    "effect": ("part", "term", "reference", "level"),
    "baseline": ("times", "level"),
    "calibration": ("landmark", "horizon", "within", "groups", "smooth", "level"),
    "roc": ("landmark", "horizon", "within"),
    "residuals": ("markers",),
    "survival": ("times", "by", "landmark", "level"),
    "predictive": ("level",),
    "traces": ("parts", "terms"),
}


def _list(metavar: str, text: str) -> Any:
    return typer.Option(metavar=f"{metavar},...", help=text)


Saved = Annotated[Path, typer.Argument(help="A saved fit, or the folder that 'fit --out' wrote.")]
Config = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Take the tables and the options from this config.")
]
Visits = Annotated[Path | None, typer.Option(metavar="FILE", help="A row for each subject and visit.")]
Subjects = Annotated[Path | None, typer.Option(metavar="FILE", help="A row for each subject.")]
Table = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=FILE", help="Start-stop rows that an event names; repeatable."),
]
Landmarks = Annotated[list[str] | None, _list("T", "The time up to which visits are known.")]
LandmarkOrColumn = Annotated[
    list[str] | None, _list("T", "The time up to which visits are known, or a column. [default: last visit]")
]
Times = Annotated[list[str] | None, _list("T", "Times on the model's clock.")]
Horizon = Annotated[list[str] | None, _list("T", "The end of the window, on the model's clock.")]
Within = Annotated[list[str] | None, _list("T", "Instead, times counted from the landmark.")]
Markers = Annotated[list[str] | None, _list("NAME", "These markers, or 'all'.")]
At = Annotated[list[str] | None, typer.Option(metavar="COLUMN=V,...", help="Set a covariate for everybody.")]
BackTransform = Annotated[
    bool | None, typer.Option("--back-transform", help="Give bili for a marker fitted as log(bili).")
]
Level = Annotated[str | None, typer.Option(metavar="P", help="Of the intervals. [default: 0.95]")]
Devices = Annotated[
    str | None, typer.Option(metavar="WHICH", help="all, cpu, gpu, tpu or a count. [default: JAX's first]")
]
Precision = Annotated[str | None, typer.Option(metavar="NAME", help="float64 or float32. [default: float64]")]
TableFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Write a .csv or .parquet file instead of printing.")
]
Cluster = Annotated[
    bool | None,
    typer.Option("--cluster", help="Share the work with the other processes that srun or JMJAX_RANK names."),
]


def read_options(**given: Any) -> dict[str, Any]:
    """Those that were given."""
    return {
        name: _READERS[name](name, value) if name in _READERS else value
        for name, value in given.items()
        if value is not None
    }


def further(named: Mapping[str, Any]) -> dict[str, Any]:
    """Under names that cannot be taken for `visits` or `subjects`."""
    return {FURTHER + name: value for name, value in named.items()}


def _files(name: str, texts: list[str]) -> dict[str, Path]:
    files = {
        table: Path(file) for table, _, file in (text.partition("=") for text in texts) if table and file
    }
    if len(files) < len(texts):
        raise ModelError(f"--{name} takes each name once, as in lesions=rows.csv; got {' '.join(texts)!r}.")
    return further(files)


def _split(texts: list[str]) -> list[str]:
    return [word.strip() for text in texts for word in text.split(",")]


def _numbers(name: str, texts: list[str]) -> float | list[float]:
    try:
        numbers = list(map(float, _split(texts)))
    except ValueError:
        raise ModelError(f"--{name} takes numbers, as in 2.5 or 1,3,5; got {','.join(texts)!r}.") from None
    return numbers if len(numbers) > 1 else numbers[0]


def _landmark(name: str, texts: list[str]) -> float | list[float] | str:
    try:
        return _numbers(name, texts)
    except ModelError:
        if len(texts) > 1 or "," in texts[0]:
            raise
        return texts[0]


def _number_or_word(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def _settings(name: str, texts: list[str]) -> dict[str, list[float | str]]:
    pairs = [text.partition("=") for text in texts]
    if not all(values for _, _, values in pairs):
        raise ModelError(f"--{name} takes a column and its values, as in age=50,70; got {' '.join(texts)!r}.")
    return {column.strip(): list(map(_number_or_word, _split([values]))) for column, _, values in pairs}


_READERS: dict[str, Callable[[str, Any], Any]] = {
    "landmark": _landmark,
    "times": _numbers,
    "within": _numbers,
    "horizon": _numbers,
    "markers": lambda _, texts: _split(texts),
    "parts": lambda _, texts: _split(texts),
    "level": lambda _, text: _number_or_word(text),
    "per": lambda _, text: _number_or_word(text),
    "at": _settings,
    "table": _files,
    "devices": lambda _, text: int(text) if text.isdecimal() and len(text) < 10 else text,
}
