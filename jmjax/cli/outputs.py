"""The folder that `fit --out` and `sample --out` write."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jmjax.cli.files import (
    Writer,
    check_writable,
    is_among,
    own_file,
    write_csv,
    write_figure,
    write_together,
)
from jmjax.cli.terminal import note, plain
from jmjax.errors import JmjaxError, ModelError
from jmjax.results.base import Result
from jmjax.results.fit import Fit
from jmjax.results.posterior import Posterior
from jmjax.results.tables import ratio_kinds
from jmjax.runtime import collectives
from jmjax.spec.switching import has_states

SAVED, DIAGNOSTICS, EFFECTS, DRAWS = "fit.jmjax", "diagnostics.png", "random_effects.csv", "draws.csv"
FILE_NAMES = (SAVED, "summary.csv", "hazard_ratios.csv", EFFECTS, DRAWS, "report.txt", DIAGNOSTICS)
# Only some models have these.
CENTRES, CLUSTERS, CLASSES = "centre_effects.csv", "cluster_effects.csv", "class_probabilities.csv"
STATES = "latent_state_probabilities.csv"
OTHER_TABLES = ("time_ratios.csv", "odds_ratios.csv", CENTRES, CLUSTERS, CLASSES, STATES)


def check_folder(folder: Path, inputs: Iterable[Path], draws: bool) -> None:
    """Refuse, before a long fit and without leaving anything behind, a folder that would fail after it."""
    check_writable(folder)
    resolved, inputs = folder.resolve(), list(inputs)
    # A checkpoint may not exist yet.
    for source in (source for source in inputs if resolved.is_relative_to(source.resolve())):
        raise JmjaxError(f"{source} cannot be both a file and the results' folder. Choose another --out.")
    for name in (name for name in (*FILE_NAMES, *OTHER_TABLES) if draws or name != DRAWS):
        if (resolved / name).is_dir():
            raise JmjaxError(f"{folder / name} is a folder. Remove it, or choose another --out.")
        if is_among(resolved / name, inputs):
            raise JmjaxError(f"The results would overwrite the input {folder / name}. Choose another --out.")


def write_results(folder: Path, result: Result, tables: Mapping[str, Any], plots: bool) -> None:
    """Afterwards, no file of an earlier result is there under one of `FILE_NAMES`.

    What needs more computing can fail or be interrupted, so it is written after the rest.
    """
    if collectives.processes() > 1:
        _write_share(folder, result)
        return
    if not isinstance(result, Fit | Posterior):
        # A comparator has only its tables and report.
        stale = [SAVED, EFFECTS, DIAGNOSTICS] + [DRAWS] * _holds_draws(folder / DRAWS)
        _write(folder, _tables_and_report(result), stale)
        return
    plots = plots and not _is_prior(result)
    aside, remove = ([], [DIAGNOSTICS]) if plots else ([DIAGNOSTICS], [])
    if not isinstance(result, Posterior):
        _write_result(
            folder,
            result,
            _by_subject(result, tables),
            aside + [DRAWS] * _holds_draws(folder / DRAWS),
            remove,
        )
    elif _is_prior(result):
        _write_result(folder, result, {}, [*aside, EFFECTS], remove)
    else:
        _write_result(folder, result, {}, aside, [*remove, EFFECTS])
        try:
            effects = _by_subject(result, tables)
            # Saved again, it keeps the integration rule that those took to find.
            _write(folder, effects | ({SAVED: result.save} if (folder / SAVED).exists() else {}))
        except JmjaxError as error:
            raise JmjaxError(f"The results are in {folder}, but for {EFFECTS}. {error}") from None
    if plots:
        _write_diagnostics(folder, result, tables)


def _write_share(folder: Path, result: Any) -> None:
    """The first process writes what all have. Diagnostics would need everybody's subjects."""
    if collectives.rank() == 0:
        stale = [DRAWS] * (isinstance(result, Fit) and _holds_draws(folder / DRAWS))
        _write_result(folder, result, {}, [EFFECTS, DIAGNOSTICS, *stale], [])
    if not _is_prior(result):
        _write(folder, {own_file(Path(name)).name: writer for name, writer in _by_subject(result).items()})


def _by_subject(result: Result, tables: Mapping[str, Any] | None = None) -> dict[str, Writer]:
    frames = {EFFECTS: result.random_effects()}
    frames |= {CLASSES: result.class_probabilities()} if result.design.spec.classes > 1 else {}
    if tables and result.design.spec.cluster:
        frames[CLUSTERS] = result.cluster_effects(**tables)
    if tables and has_states(result.design.spec.latent):
        frames[STATES] = result.latent_state_probabilities(**tables)
    return {name: partial(write_csv, frame) for name, frame in frames.items()}


def keep_unconverged(folder: Path, posterior: Posterior) -> str:
    """Write a failed run's draws where they replace nothing, and say where."""
    kept = _unused(folder / "unconverged")
    try:
        _write_result(kept, posterior, {}, [], [])
    except OSError as error:
        return f"The draws so far could not be written: {error.strerror}."
    return f"The draws so far are in {kept}."


def _is_prior(result: Result) -> bool:
    return isinstance(result, Posterior) and result.samples.method == "prior"


def _tables_and_report(result: Result) -> dict[str, Writer]:
    kinds = set(ratio_kinds(result.design).values()) or {"hazard"}
    frames = {f"{kind}_ratios.csv": getattr(result, f"{kind}_ratios")() for kind in sorted(kinds)}
    frames["summary.csv"] = result.summary()
    if result.design.centres:
        frames[CENTRES] = result.centre_effects()
    if isinstance(result, Posterior):
        frames[DRAWS] = _draws(result)
    writers: dict[str, Writer] = {name: partial(write_csv, frame) for name, frame in frames.items()}
    writers["report.txt"] = partial(Path.write_text, data=plain(str(result)) + "\n", encoding="utf-8")
    return writers


def _write_result(
    folder: Path, result: Result, more: Mapping[str, Writer], aside: list[str], remove: list[str]
) -> None:
    writers = _tables_and_report(result)
    try:
        _write(folder, {SAVED: result.save, **writers, **more}, aside, remove)
    except ModelError as refusal:
        _write(folder, {**writers, **more}, [*aside, SAVED], remove)
        note(f"{folder / SAVED} was not written. {refusal}")


def _write_diagnostics(folder: Path, result: Result, tables: Mapping[str, Any]) -> None:
    try:
        figure = result.plot_diagnostics(**tables)
        _write(folder, {DIAGNOSTICS: partial(write_figure, figure, "png")})
    # Whatever went wrong, the fit is good and its files are in place.
    except Exception as error:
        note(f"The results are in {folder}, but for {DIAGNOSTICS}. {str(error) or type(error).__name__}")


def _write(
    folder: Path, writers: Mapping[str, Writer], aside: Iterable[str] = (), remove: Iterable[str] = ()
) -> None:
    folder, notes = folder.resolve(), []
    if "summary.csv" in writers:
        aside = [*aside, *(name for name in ("hazard_ratios.csv", *OTHER_TABLES) if name not in writers)]
    with write_together({folder / name: writer for name, writer in writers.items()}):
        for stale in filter(Path.exists, map(folder.joinpath, aside)):
            moved = stale.rename(_unused(stale.with_stem(f"{stale.stem}-earlier")))
            notes.append(f"{stale} is not part of these results, and is now {moved.name}.")
        for name in remove:
            (folder / name).unlink(missing_ok=True)
    for text in notes:
        note(text)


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
