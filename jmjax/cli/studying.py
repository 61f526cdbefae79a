"""The `study`, `merge` and `power` commands."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from jmjax.cli.config import read_config
from jmjax.cli.files import (
    Writer,
    check_writable,
    is_among,
    write_csv,
    write_figure,
    write_file,
    write_together,
)
from jmjax.cli.tables import input_files
from jmjax.cli.terminal import note, plain, show
from jmjax.data.read import read_table
from jmjax.errors import JmjaxError, ModelError
from jmjax.model import JointModel
from jmjax.runtime import collectives
from jmjax.spec.model import FROM, ModelSpec
from jmjax.study.outcome import Study
from jmjax.study.plan import read_methods, read_model
from jmjax.study.power import power as find_power
from jmjax.study.running import load_study, run_study

SUMMARY, FAILURES, REPORT, PLOT = "summary.csv", "failures.csv", "report.txt", "study.png"
_TABLES = ("subjects", "visit_times")


def read_study(path: Path) -> tuple[dict[str, Any], list[Path]]:
    """The arguments of `run_study`, and the files that they came from."""
    job = read_config(path, with_tables=False)
    settings = {"model": job.model, **job.options["study"]}
    for key in ("parameters", "subjects", "replicates"):
        if key not in settings:
            raise ModelError(f"{path}: A study needs a section [study] with {key}.")
    scenarios = settings.get("scenarios")
    changes = (
        [c for c in scenarios.values() if isinstance(c, Mapping)] if isinstance(scenarios, Mapping) else []
    )
    layers: list[Any] = [settings, *changes]
    models: list[JointModel] = [read_model(layer["model"]) for layer in layers if "model" in layer]
    models += [
        method.model for method in read_methods(settings.get("methods", "joint")).values() if method.model
    ]
    wanted = {column for model in models for column in model.spec.columns}
    files = _read_tables(layers, path, wanted, job.model.spec)
    return settings, [path, *files]


def _read_tables(layers: Sequence[Any], config: Path, wanted: set[str], spec: ModelSpec) -> list[Path]:
    """Put each table in the place of its file's name."""
    wanted = wanted | {layer["follow_up"] for layer in layers if isinstance(layer.get("follow_up"), str)}
    places = [(layer, key) for layer in layers for key in _TABLES]
    for named in (layer["visit_times"] for layer in layers if isinstance(layer.get("visit_times"), dict)):
        places += [(named, name) for name in named]
    files = {}
    for holder, key in places:
        if isinstance(name := holder.get(key), str) and name not in spec.events:
            files[name] = config.parent / name
            holder[key] = read_table(
                files[name], wanted.union({FROM}, *map(spec.columns_of, spec.tables)), spec.id
            )
    return list(input_files(files))


def power(config: Path, **overrides: Any) -> None:
    job = read_config(config, with_tables=False)
    settings = {**job.options["power"], **overrides}
    if "parameters" not in settings:
        raise ModelError(f"{config}: A power calculation needs a section [power] with parameters.")
    _read_tables([settings], config, set(job.model.spec.columns), job.model.spec)
    show(str(find_power(job.model, **settings)))


def study(config: Path, out: Path | None, plots: bool, shard: str | None, **overrides: Any) -> None:
    if shard is not None and out is None:
        raise JmjaxError("A shard needs --out, the folder for its results.")
    settings, inputs = read_study(config)
    for name in (SUMMARY, FAILURES, REPORT, PLOT):
        if out is not None and is_among(out / name, inputs):
            raise JmjaxError(f"The results would overwrite the input {out / name}. Choose another --out.")
    settings |= overrides
    # Ctrl-C leaves the workers' locks to loky's own process, which would report each one that it removes.
    os.environ.setdefault("PYTHONWARNINGS", "ignore:resource_tracker")
    result = run_study(**settings, folder=out, shard=shard)
    if collectives.rank() == 0:
        # A part's tables might replace those of the shard that finishes last.
        _report(result, None if result.missing else out, plots)


def merge(folders: Sequence[Path], out: Path | None, plots: bool) -> None:
    if out is not None:
        check_writable(out)
    result = load_study(*folders)
    _report(result, None if result.missing else out, plots)
    if result.missing:
        count = f"{len(result.missing):,} of {result.replicates:,}"
        raise JmjaxError(f"The study is incomplete: {count} replicates are missing. No files were written.")


def _report(result: Study, out: Path | None, plots: bool) -> None:
    try:
        show(str(result))
    finally:
        if out is not None:
            _write(result, out, plots)


def _write(result: Study, out: Path, plots: bool) -> None:
    writers: dict[Path, Writer] = {
        out / SUMMARY: partial(write_csv, result.summary()),
        out / FAILURES: partial(write_csv, result.failures()),
        out / REPORT: partial(Path.write_text, data=plain(str(result)) + "\n", encoding="utf-8"),
    }
    with write_together(writers):
        (out / PLOT).unlink(missing_ok=True)
    try:
        if plots:
            write_file(out / PLOT, partial(write_figure, result.plot(), "png"))
    except ModelError as error:
        note(f"The results are in {out}, but for {PLOT}. {error}")
