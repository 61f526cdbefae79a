"""Applying a saved fit to tables: what `predict`, `score` and `plot` do."""

from __future__ import annotations

import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from jmjax.cli import files
from jmjax.cli.arguments import PLOTS
from jmjax.cli.config import TABLES, read_config
from jmjax.cli.outputs import SAVED
from jmjax.cli.spreadsheet import csv_blocks
from jmjax.cli.tables import as_arguments, input_files, read_tables, require_rows, restore_categories
from jmjax.cli.terminal import note, plain, show
from jmjax.errors import DataError, JmjaxError
from jmjax.results.base import Result
from jmjax.results.predicting import check_flags
from jmjax.results.storage import load
from jmjax.runtime import collectives
from jmjax.spec.parts import check_choice
from jmjax.spec.signals import positions

TABLE_WRITERS = {"csv": files.write_csv, "parquet": files.write_parquet, "pq": files.write_parquet}
FIGURE_KINDS = ("png", "pdf", "svg")
PLOTS_WITHOUT_TABLES = ("forest", "effect", "baseline", "traces")
PLOTS_WITHOUT_OUTCOMES = ("patient", "states", "mean-risk", "mean-trajectory", "classes")
ROWS_ON_A_TERMINAL = 200
# A call takes only one of these, so one on the command line replaces any in the config.
_ENDS = {"times", "horizon", "within"}
_FLAGS = ("states", "counts", "cure", "categories", "classes", "latent_states")
_TIMELESS = {"cure": "Being cured", "classes": "A latent class"}
_TARGETS = {"markers", *_FLAGS}


@dataclass(frozen=True)
class Job:
    result: Result
    paths: dict[str, Path]
    options: dict[str, Any]
    out: Path | None

    @classmethod
    def read(cls, section: str | None, saved: Path, given: dict[str, Any], kinds: Collection[str]) -> "Job":
        """The command line goes before the config. Tables come from one or the other, and are never mixed."""
        options = dict(given)
        config, out = options.pop("config", None), options.pop("out", None)
        paths = {name: options.pop(name) for name in TABLES if name in options} | options.pop("table", {})
        saved = saved / SAVED if saved.is_dir() else saved
        inputs = [saved, *input_files(paths)]
        if config is not None:
            settings = read_config(config, with_model=False)
            paths, inputs = paths or dict(settings.tables), [*inputs, config, *input_files(settings.tables)]
            replaced = {name for group in (_ENDS, _TARGETS) if group & options.keys() for name in group}
            stated = settings.options[section] if section else {}
            options = {name: value for name, value in stated.items() if name not in replaced} | options
        if out is None and collectives.processes() > 1:
            raise JmjaxError("--cluster needs --out, since each process writes a file of its own.")
        if out is not None:
            out = files.own_file(out)
            files.check_file(out, kinds, inputs)
        if options.get("level") in ("none", "None"):
            options["level"] = None
        result = load(saved)
        if options.get("markers") in ("all", ["all"]) and "all" not in result.design.spec.markers:
            options["markers"] = None
        return cls(result, paths, options, out)

    def tables(self, outcomes: bool) -> dict[str, Any]:
        """Without `outcomes`, the files need hold none, nor any visits."""
        if not self.paths:
            raise JmjaxError("Give the tables: --visits FILE and --subjects FILE, or --config FILE.")
        design, spec = self.result.design, self.result.design.spec
        if outcomes:
            require_rows(self.paths, spec)
        named = [name for name in map(self.options.get, ("landmark", "by")) if isinstance(name, str)]
        optional = set() if outcomes else spec.outcome_columns - spec.covariates - {spec.time}
        if not outcomes and "visits" not in self.paths:
            optional |= {str(spec.time), *spec.measured, *spec.limit_columns, *positions(spec)}
        if isinstance(at := self.options.get("at"), Mapping):
            optional.update(at)
        try:
            tables = read_tables(self.paths, spec, named, optional - set(named))
        except DataError as error:
            no_visits = str(error).startswith(f"{self.paths.get('visits')}: The table has no rows")
            if outcomes or not no_visits or "subjects" not in self.paths:
                raise
            return replace(self, paths={k: path for k, path in self.paths.items() if k != "visits"}).tables(
                outcomes
            )
        return as_arguments({name: restore_categories(table, design) for name, table in tables.items()})

    def emit(self, table: pd.DataFrame) -> None:
        """To the file; or aligned, to a terminal; or as CSV, to a pipe."""
        if self.out is not None:
            files.write_file(self.out, partial(TABLE_WRITERS[files.kind_of(self.out)], table))
        elif sys.stdout.isatty():
            head = table[:ROWS_ON_A_TERMINAL].map(lambda cell: plain(cell) if isinstance(cell, str) else cell)
            show(head.to_string(index=False, na_rep="", float_format="{:.5g}".format))
            if len(table) > len(head):
                note(f"These are {len(head)} of {len(table):,} rows. --out FILE writes them all.")
        else:
            for block in csv_blocks(table):
                show(block[:-1])


def predict(saved: Path, given: dict[str, Any]) -> None:
    job = Job.read("predict", saved, given, TABLE_WRITERS)
    result, options = job.result, job.options
    flags = {name: options.pop(name, False) for name in _FLAGS}
    check_flags(**flags)
    targets = [name for name, given in (flags | {"markers": "markers" in options}).items() if given]
    if len(targets) > 1:
        raise JmjaxError(f"Predict one thing at a time: {' or '.join(map(_flag, targets))}.")
    target = targets[0] if targets else "risk" if result.design.spec.events else "markers"
    if target in _TIMELESS:
        for name in sorted(_ENDS & options.keys() & given.keys()):
            raise JmjaxError(
                f"{_TIMELESS[target]} does not change with time, so {_flag(target)} takes no {_flag(name)}."
            )
        options = {name: value for name, value in options.items() if name not in _ENDS}
    elif not _ENDS & options.keys():
        raise JmjaxError("Say when to predict for: --times, on the clock, or --within, from the landmark.")
    for name in ("measurement", "back_transform", *["at"] * (target != "categories")) * (target != "markers"):
        if options.pop(name, False):
            raise JmjaxError(
                f"{_flag(name)} is for markers. Name them with --markers, or write --markers all."
            )
    if target == "classes":
        options = {"landmark": options.get("landmark")}
    tables = job.tables(outcomes=target == "classes" and options["landmark"] is None)
    call = result.class_probabilities if target == "classes" else getattr(result, f"predict_{target}")
    # No process passes for having finished the job unless all have.
    with collectives.together(), collectives.alone():
        job.emit(call(**tables, **options))


def score(saved: Path, given: dict[str, Any]) -> None:
    job = Job.read("score", saved, given, TABLE_WRITERS)
    if "landmark" not in job.options or not _ENDS & job.options.keys():
        raise JmjaxError("Say which window to score: --landmark, and --horizon or --within.")
    job.emit(job.result.score(**job.tables(outcomes=True), **job.options))


def plot(saved: Path, given: dict[str, Any]) -> None:
    kind = given.pop("kind", "patient" if "id" in given else "diagnostics")
    check_choice("--kind", kind, PLOTS)
    job = Job.read(None, saved, given, FIGURE_KINDS)
    for name in (name for name in job.options if name not in PLOTS[kind]):
        takes = ", ".join(map(_flag, PLOTS[kind])) or "none but the tables"
        raise JmjaxError(f"--kind {kind} has no {_flag(name)}. It takes {takes}.")
    alone = kind in PLOTS_WITHOUT_TABLES or (kind.startswith(("mean", "classes")) and not job.paths)
    tables = {} if alone else job.tables(outcomes=kind not in PLOTS_WITHOUT_OUTCOMES)
    figure = getattr(job.result, f"plot_{kind.replace('-', '_')}")(**tables, **job.options)
    files.write_file(given["out"], partial(files.write_figure, figure, files.kind_of(given["out"])))


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
