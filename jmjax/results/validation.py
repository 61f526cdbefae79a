"""Setting predictions beside outcomes, and the tables that say how well they agree."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jmjax.comparators.landmark import NAME as COMPARATOR
from jmjax.data.design import Dataset, apply
from jmjax.data.history import read_times
from jmjax.data.split import Given, Tables, as_text, luck_of
from jmjax.errors import DataError, ModelError
from jmjax.kernels.arrays import Array
from jmjax.predict import calibration, discrimination, scores
from jmjax.predict.belief import Belief
from jmjax.predict.censoring import Window
from jmjax.predict.completion import Completions
from jmjax.predict.metric import Metric, reach
from jmjax.predict.panel import Panel, Trial
from jmjax.predict.watch import scored
from jmjax.results.predicting import Predictor, check_flags
from jmjax.results.tables import check_level
from jmjax.spec.model import ModelSpec
from jmjax.spec.parts import is_number

MAX_WINDOWS = 100
MAX_GROUPS = 100
# Fewer subjects than this are grouped in fifths, and more in tenths.
ENOUGH_FOR_TENTHS = 500

# Each landmark's horizons.
Windows = dict[float, Float[Array, " horizon"]]


class Forecasting(Predictor):
    @property
    @abc.abstractmethod
    def _beliefs(self) -> Sequence[tuple[Belief, float]]:
        """The models behind the predictions, which all have the same events, and their weights."""


def read_windows(landmark: Any, horizon: Any, within: Any) -> Windows:
    if (horizon is None) == (within is None):
        raise ModelError("Give either horizon=, on the clock, or within=, counted from the landmark.")
    landmarks = read_times("landmark", landmark)
    ends = read_times("horizon", horizon) if within is None else read_times("within", within)
    horizons = ends + landmarks[:, None] * (within is not None)
    later = horizons > landmarks[:, None]
    if not (later.any(0).all() and later.any(1).all()):
        raise ModelError(
            f"The horizon {horizons.max() if later.any(0).all() else horizons.min():g} is not after the "
            f"landmark {landmarks.max():g}. horizon= is on the clock; within= counts on from the landmark."
        )
    if later.sum() > MAX_WINDOWS:
        raise ModelError(f"Landmarks times horizons is over {MAX_WINDOWS}. Score them in several calls.")
    return {float(start): own[kept] for start, own, kept in zip(landmarks, horizons, later, strict=True)}


def check_same_events(specs: Mapping[str, ModelSpec]) -> None:
    """An event's risk means something else once other events compete with it."""

    def outcomes(spec: ModelSpec) -> object:
        events = spec.events.items()
        return spec.states[:1], {
            n: (e.parsed.response, e.terminal, e.table, e.recurrent, e.transition) for n, e in events
        }

    (first, reference), *others = specs.items()
    for name, spec in others:
        if outcomes(spec) != outcomes(reference) or spec.id != reference.id:
            raise ModelError(
                f"{first!r} and {name!r} do not predict the same thing. Give both the same id= and the same "
                "events, with the same names, left sides, table=, transition=, recurrent= and terminal=."
            )


class Validation:
    """A trial for each event and window, whose risks are filled in one model and one fold at a time."""

    def __init__(
        self, datasets: Sequence[Dataset], given: Given, windows: Windows, steps: int = scores.STEPS
    ) -> None:
        self.tables = Tables([dataset.design.spec for dataset in datasets], given)
        kept = [pd.Index(dataset.cohort.ids) for dataset in datasets]
        self.ids = kept[0][np.all([kept[0].isin(own) for own in kept], 0)]
        self.keys = as_text(self.ids)
        positions = [own.get_indexer(self.ids) for own in kept]
        edges = np.concatenate([list(windows), *windows.values()])
        self.panel = Panel(datasets, positions, Completions.of(datasets[0], positions[0], edges))
        spec = datasets[0].design.spec
        self._scored = scored(spec)
        if not self._scored:
            checked = min(name for name, event in spec.events.items() if event.is_interval)
            raise ModelError(
                f"{checked!r} is only found at checks, so whether it happened between a landmark and a "
                "horizon is not known, and its risks cannot be scored. Use predictive_check() or compare()."
            )
        self.trials = [
            self.panel.trial(event, landmark, scores.grid(landmark, horizon, steps))
            for event in self._scored
            for landmark, horizons in windows.items()
            for horizon in horizons
        ]
        self._check_scorable()
        self._risks: dict[tuple[str, int], Float[Array, "time subject"]] = {}
        self._chances = np.zeros(len(self.panel.completions.subject))

    def predict(self, name: str, result: Forecasting, among: Int[Array, " subject"] | None = None) -> None:
        """Only those at risk are predicted: the others may lack what a prediction needs."""
        among = np.arange(len(self.ids)) if among is None else among
        for landmark in dict.fromkeys(trial.landmark for trial in self.trials):
            trials = {k: trial for k, trial in enumerate(self.trials) if trial.landmark == landmark}
            subjects = np.intersect1d(np.concatenate([trial.subjects for trial in trials.values()]), among)
            if not len(subjects):
                continue
            times = np.unique([trial.times for trial in trials.values()])
            given = self.tables.of(self.ids[subjects])
            table = result.predict_risk(**given.named, landmark=landmark, times=times, level=None)
            events = pd.Index([name for own in self._scored.values() for name in own])
            table = table[table["event"].isin(events)]
            risks = np.full((len(events), len(times), len(self.ids)), np.nan)
            cells = (
                events.get_indexer(pd.Index(table["event"])),
                times.searchsorted(table["time"]),
                self.ids.get_indexer(pd.Index(table["id"])),
            )
            risks[cells] = table["risk"]
            for k, trial in trials.items():
                own = risks[events.isin(self._scored[trial.event])].sum(0)[times.searchsorted(trial.times)]
                self._risks[name, k] = np.fmax(self._risks.get((name, k), np.nan), own)
        for belief, share in result._beliefs if self.panel.completions.seen_by else ():
            dataset = apply(belief.design, *self.tables.of(self.ids[among]))
            rows = pd.Index(dataset.cohort.ids).get_indexer(self.ids)
            self._chances += share * self.panel.completions.chances(belief, dataset, rows)

    def finish(self, models: Iterable[str], folds: Int[Array, " subject"] | None = None) -> list[Trial]:
        """With the comparator's risks, for the subjects whom every model has predicted."""
        completions, finished = self.panel.completions, []
        copies = None
        if completions.seen_by:
            copies = completions.copies(self._chances, luck_of(self.ids))
        for k, trial in enumerate(self.trials):
            if copies is not None:
                trial = self.panel.trial(trial.event, trial.landmark, trial.times, copies)
            absent = np.full((len(trial.times), len(self.ids)), np.nan)
            risks = {name: self._risks.get((name, k), absent)[:, trial.subjects] for name in models}
            predicted = ~np.isnan(list(risks.values())).any((0, 1))
            risks[COMPARATOR] = self.panel.comparator_risks(trial, folds)
            finished.append(
                replace(trial, event=" or ".join(self._scored[trial.event]), risks=risks)[predicted]
            )
        return finished

    def _check_scorable(self) -> None:
        if any(trial.window.reaches_horizon for trial in self.trials):
            return
        trial = max(self.trials, key=lambda trial: len(trial.window))
        if not len(trial.window):
            raise DataError(
                f"Nobody is at risk at the landmark {trial.landmark:g}. Choose one inside follow-up."
            )
        raise DataError(
            f"Nobody at risk at the landmark {trial.landmark:g} is followed to the horizon "
            f"{trial.window.horizon:g}: the longest follow-up ends at {trial.window.time.max():g}. "
            "Choose an earlier horizon."
        )


def measure(trial: Trial) -> dict[str, dict[str, Metric]]:
    found = {model: scores.measure(trial.window, trial.times, own) for model, own in trial.risks.items()}
    return {model: {name: trial.by_centre(m) for name, m in own.items()} for model, own in found.items()}


def metric_rows(trial: Trial, metrics: Mapping[str, Metric], level: float) -> list[dict[str, Any]]:
    width, window = reach(level, trial.units), trial.window
    return [
        {"event": trial.event, "landmark": trial.landmark, "horizon": window.horizon, "metric": name}
        | dict(zip(("estimate", "lower", "upper"), (metric.estimate, *metric.interval(width)), strict=True))
        | {"n_at_risk": window.count(), "n_events": window.count(window.case)}
        for name, metric in metrics.items()
    ]


def score_table(
    trials: Sequence[Trial], measured: Iterable[dict[str, dict[str, Metric]]], level: float
) -> pd.DataFrame:
    return pd.DataFrame(
        {"model": model, **row}
        for trial, by_model in zip(trials, measured, strict=True)
        for model, metrics in by_model.items()
        for row in metric_rows(trial, metrics, level)
    )


def roc_table(trials: Sequence[Trial]) -> pd.DataFrame:
    return _curves(trials, ["threshold", "sensitivity", "specificity"], discrimination.roc)


def calibration_table(
    trials: Sequence[Trial], groups: int | None, smooth: bool, level: float
) -> pd.DataFrame:
    def points(window: Window, risk: Float[Array, " subject"]) -> Float[Array, "5 point"]:
        if smooth:
            return calibration.curve(window, risk, level)
        return calibration.by_group(
            window, risk, level, int(groups or (5 if window.count() < ENOUGH_FOR_TENTHS else 10))
        )

    table = _curves(trials, ["predicted", "observed", "lower", "upper", "n"], points)
    return table.assign(n=table["n"].fillna(0).astype(int))


def check_calibration(groups: Any, smooth: Any, level: Any) -> None:
    check_level(level)
    check_flags(smooth=smooth)
    if groups is not None and (smooth or not (is_number(groups) and groups in range(1, MAX_GROUPS + 1))):
        raise ModelError(
            f"groups must be a whole number from 1 to {MAX_GROUPS}, without smooth=True; got {groups!r}."
        )


def _curves(
    trials: Sequence[Trial], columns: list[str], points: Callable[[Window, Array], Array]
) -> pd.DataFrame:
    """A window that cannot be scored gets one empty row."""
    tables = []
    for trial in trials:
        for model, risks in trial.risks.items():
            usable = trial.window.reaches_horizon and not np.isnan(risks).any()
            values = points(trial.window, risks[-1]) if usable else np.full((len(columns), 1), np.nan)
            keys = {
                "model": model,
                "event": trial.event,
                "landmark": trial.landmark,
                "horizon": trial.window.horizon,
            }
            tables.append(pd.DataFrame(keys | dict(zip(columns, values, strict=True))))
    return pd.concat(tables, ignore_index=True)
