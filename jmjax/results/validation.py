"""Setting predictions beside outcomes, and the tables that say how well they agree."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jmjax.comparators.landmark import NAME as COMPARATOR
from jmjax.data.design import Dataset
from jmjax.data.history import read_times
from jmjax.data.tables import Table
from jmjax.errors import DataError, ModelError
from jmjax.kernels.arrays import Array
from jmjax.predict import calibration, discrimination, scores
from jmjax.predict.censoring import Window
from jmjax.predict.metric import Metric, reach
from jmjax.predict.panel import Panel, Trial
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

    def outcomes(spec: ModelSpec) -> dict[str, Any]:
        return {name: (event.parsed.response, event.terminal) for name, event in spec.events.items()}

    (first, reference), *others = specs.items()
    for name, spec in others:
        if outcomes(spec) != outcomes(reference) or spec.id != reference.id:
            raise ModelError(
                f"{first!r} and {name!r} do not predict the same thing. Give both the same id= and the same "
                "events, with the same names, left sides and terminal=."
            )


class Tables:
    """`visits` and `subjects`, to be split by subject."""

    def __init__(self, specs: Sequence[ModelSpec], visits: Any, subjects: Any) -> None:
        columns = frozenset().union(*(spec.columns for spec in specs))
        self._given = {
            name: Table.wrap(name, table, specs[0].id, columns)
            for name, table in (("visits", visits), ("subjects", subjects))
            if table is not None
        }
        self.roster = self._given.get("subjects") or self._given["visits"]

    def of(self, ids: pd.Index) -> tuple[Any, Any]:
        chosen = self.roster.given_ids.isin(ids)
        parts = {
            name: table.frame[chosen[table.positions_in(self.roster)]] for name, table in self._given.items()
        }
        return parts.get("visits"), parts.get("subjects")


class Validation:
    """A trial for each event and window, whose risks are filled in one model and one fold at a time."""

    def __init__(
        self,
        datasets: Sequence[Dataset],
        visits: Any,
        subjects: Any,
        windows: Windows,
        steps: int = scores.STEPS,
    ) -> None:
        spec = datasets[0].design.spec
        self.tables = Tables([dataset.design.spec for dataset in datasets], visits, subjects)
        kept = [pd.Index(dataset.cohort.ids) for dataset in datasets]
        self.ids = kept[0][np.all([kept[0].isin(own) for own in kept], 0)]
        self.panel = Panel(datasets, [own.get_indexer(self.ids) for own in kept])
        self.trials = [
            self.panel.trial(event, landmark, scores.grid(landmark, horizon, steps))
            for event in spec.events
            for landmark, horizons in windows.items()
            for horizon in horizons
        ]
        self._check_scorable()

    def predict(self, name: str, result: Predictor, among: Int[Array, " subject"] | None = None) -> None:
        """Only those at risk are predicted: the others may lack what a prediction needs."""
        for landmark in dict.fromkeys(trial.landmark for trial in self.trials):
            trials = [trial for trial in self.trials if trial.landmark == landmark]
            subjects = np.unique(np.concatenate([trial.subjects for trial in trials]))
            subjects = subjects if among is None else np.intersect1d(subjects, among)
            if not len(subjects):
                continue
            times = np.unique([trial.times for trial in trials])
            table = result.predict_risk(
                *self.tables.of(self.ids[subjects]), landmark=landmark, times=times, level=None
            )
            events = pd.Index(dict.fromkeys(trial.event for trial in trials))
            risks = np.full((len(events), len(times), len(self.ids)), np.nan)
            cells = (
                events.get_indexer(pd.Index(table["event"])),
                times.searchsorted(table["time"]),
                self.ids.get_indexer(pd.Index(table["id"])),
            )
            risks[cells] = table["risk"]
            for trial in trials:
                own = risks[events.get_loc(trial.event), times.searchsorted(trial.times)][:, trial.subjects]
                trial.risks[name] = np.fmax(trial.risks.get(name, np.nan), own)

    def finish(self, models: Iterable[str], folds: Int[Array, " subject"] | None = None) -> list[Trial]:
        """With the comparator's risks, for the subjects whom every model has predicted."""
        finished = []
        for trial in self.trials:
            absent = np.full((len(trial.times), len(trial.subjects)), np.nan)
            risks = {name: trial.risks.get(name, absent) for name in models}
            predicted = ~np.isnan(list(risks.values())).any((0, 1))
            risks[COMPARATOR] = self.panel.comparator_risks(trial, folds)
            finished.append(replace(trial, risks=risks)[predicted])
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
    return {model: scores.measure(trial.window, trial.times, own) for model, own in trial.risks.items()}


def metric_rows(trial: Trial, metrics: Mapping[str, Metric], level: float) -> list[dict[str, Any]]:
    width, window = reach(level, trial.window.rarer_outcome), trial.window
    return [
        {"event": trial.event, "landmark": trial.landmark, "horizon": window.horizon, "metric": name}
        | dict(zip(("estimate", "lower", "upper"), (metric.estimate, *metric.interval(width)), strict=True))
        | {"n_at_risk": len(window), "n_events": int(window.case.sum())}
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
            window, risk, level, int(groups or (5 if len(risk) < ENOUGH_FOR_TENTHS else 10))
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
