"""`cross_validate`: scoring models on subjects whom they were not fitted to."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from jmjax.comparators.landmark import NAME as COMPARATOR
from jmjax.data.clusters import with_room
from jmjax.data.design import Dataset, freeze
from jmjax.data.split import Given
from jmjax.errors import DataError, FitError, JmjaxError, ModelError
from jmjax.kernels.arrays import Array
from jmjax.model import JointModel
from jmjax.predict import scores
from jmjax.predict.metric import Metric
from jmjax.predict.panel import Trial
from jmjax.results import report, validation
from jmjax.results.scoring import NAME
from jmjax.results.tables import check_level
from jmjax.results.validation import Validation
from jmjax.runtime.collectives import of_whole_tables
from jmjax.runtime.devices import on_its_devices
from jmjax.runtime.progress import Progress
from jmjax.spec.parts import check_choice, check_whole, refuse_unknown
from jmjax.study.folds import ALWAYS_FITTED, centres_in, deal

MAX_FOLDS = 1_000
_ARGUMENTS = (
    "visits",
    "subjects",
    "tables",
    "landmark",
    "horizon",
    "within",
    "folds",
    "seed",
    "method",
    "devices",
    "progress",
)
# What each method passes on.
_OPTIONS = {"fit": ("integration", "precision", "max_time"), "sample": ("draws", "chains", "max_time")}
_PRINTED = ("auc", "brier")


@of_whole_tables
@on_its_devices
def cross_validate(
    models: Any,
    visits: Any = None,
    subjects: Any = None,
    *,
    tables: Any = None,
    landmark: Any = None,
    horizon: Any = None,
    within: Any = None,
    folds: int = 5,
    seed: int = 0,
    method: str = "fit",
    devices: Any = None,
    progress: bool | None = None,
    **options: Any,
) -> "CrossValidation":
    """Fit each model without each fold of subjects, and score the pooled predictions for those left out.

    Args:
        models: a `JointModel`, or a mapping from names to models of the same events.
        visits, subjects, tables, landmark, horizon, within: as in `score`.
        folds, seed: the folds are balanced on the events. They depend on the ids, not on the rows' order.
            If any model has centres, each centre is in one fold.
        method: `"fit"` or `"sample"`.
        devices: for each fit and its predictions, as in `fit`.
        progress, options: passed on: `integration`, `precision`, `max_time` (each fit's), `draws`, `chains`.

    Raises:
        FitError: a model failed in some fold. Its `partial` is the result on the other folds' subjects.
    """
    check_choice("method", method, _OPTIONS)
    valid = (*_ARGUMENTS, *_OPTIONS[method])
    refuse_unknown("cross_validate", {name: None for name in options if name not in valid}, valid)
    named, windows = _read_models(models), validation.read_windows(landmark, horizon, within)
    check_whole("seed", seed, 0, 2**31 - 1)
    given = Given(visits, subjects, tables)
    datasets = {name: freeze(model.spec, *given) for name, model in named.items()}
    study = Validation(list(datasets.values()), given, windows)
    named = {name: _with_room(model, datasets[name]) for name, model in named.items()}
    check_whole("folds", folds, 2, min(len(study.ids), MAX_FOLDS))
    fold_of, rare = deal(study.panel, study.keys, folds, seed)
    notes, failures = _notes(study, fold_of, rare), []
    with Progress(progress) as meter:
        for fold, (name, model) in itertools.product(range(1, folds + 1), named.items()):
            meter.begin(f"Cross-validating {name}, fold {fold} of {folds}")
            others = study.tables.roster.given_ids.difference(study.ids[fold_of == fold], sort=False)
            seeded = (
                {"seed": int(np.random.default_rng([seed, fold]).integers(2**31))}
                if method == "sample"
                else {}
            )
            result = None
            try:
                result = getattr(model, method)(
                    **study.tables.of(others).named, progress=progress, **seeded, **options
                )
                study.predict(name, result, np.flatnonzero(fold_of == fold))
            except JmjaxError as error:
                # A wrong option would be wrong in every fold.
                if result is None and not isinstance(error, DataError | FitError):
                    raise
                failures.append(f"{name!r} failed in fold {fold}. {error}")
            if problem := getattr(result, "problem", None):
                notes.append(f"{name!r} did not converge in fold {fold}. {problem}")
    dealt = pd.DataFrame({"id": study.ids, "fold": fold_of})
    trials = (replace(trial, of_centre=centres_in(study.panel)) for trial in study.finish(named, fold_of))
    outcome = CrossValidation(dealt, (*failures, *notes), tuple(trials))
    if failures:
        raise FitError(
            f"{len(failures)} of {folds * len(named)} fits failed. {failures[0]} More folds leave more to "
            "fit on. This error's `partial` holds the scores on the subjects whom every model predicted.",
            partial=outcome,
        )
    return outcome


def _with_room(model: JointModel, whole: Dataset) -> JointModel:
    """The subject with the most clusters is in some fold too."""
    roomy = copy.copy(model)
    roomy.spec = with_room(model.spec, whole.cohort)
    return roomy


def _read_models(models: Any) -> dict[str, JointModel]:
    if isinstance(models, list | tuple):
        models = {f"model {k}": model for k, model in enumerate(models, 1)}
    named = dict(models) if isinstance(models, Mapping) else {NAME: models}
    if not named or not all(isinstance(n, str) and isinstance(m, JointModel) for n, m in named.items()):
        raise ModelError(
            "cross_validate takes a JointModel, or a mapping from names to them, not yet fitted."
        )
    if COMPARATOR in named:
        raise ModelError(f"{COMPARATOR!r} is the comparator's name. Give the model another.")
    for name in (name for name, model in named.items() if not model.spec.events):
        raise ModelError(f"{name!r} has no events, so it has no risks to score.")
    validation.check_same_events({name: model.spec for name, model in named.items()})
    return named


def _notes(study: Validation, fold_of: Int[Array, " subject"], rare: list[str]) -> list[str]:
    notes = []
    if dropped := len(study.tables.roster.given_ids) - len(study.ids):
        notes.append(f"Not scored, since a model drops them for an empty value: {dropped:,} of the subjects.")
    if (centres := centres_in(study.panel)) is not None:
        notes.append(f"Folds and intervals go by centre, of which there are {centres.max() + 1:,}.")
    if rare:
        notes.append(
            f"In every fit and not scored, since a rare category of {', '.join(rare)} could not be estimated "
            f"without them: {np.sum(fold_of == ALWAYS_FITTED):,} of the subjects, in fold {ALWAYS_FITTED}."
        )
    return notes


@dataclass(frozen=True, repr=False, eq=False)
class CrossValidation:
    """`folds` has `id, fold`. `notes` says who was not scored and which fits failed."""

    folds: pd.DataFrame
    notes: tuple[str, ...]
    _trials: tuple[Trial, ...]

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """As `score` gives it, from the pooled out-of-fold risks."""
        check_level(level)
        return validation.score_table(self._trials, self._metrics, level)

    def differences(self, level: float = 0.95) -> pd.DataFrame:
        """`model, against`, then the columns of `score`: each model's metric less each later one's.

        The intervals are paired by subject.
        """
        check_level(level)
        return pd.DataFrame(
            {"model": model, "against": other, **row}
            for trial, of in zip(self._trials, self._metrics, strict=True)
            for model, other in itertools.combinations(of, 2)
            for row in validation.metric_rows(
                trial, {m: of[model][m] - of[other][m] for m in scores.RANKING}, level
            )
        )

    def risks(self) -> pd.DataFrame:
        """`model, id, fold, event, landmark, horizon, risk`, each from the fit without that subject."""
        tables = [
            self.folds.take(trial.subjects).assign(
                model=model,
                event=trial.event,
                landmark=trial.landmark,
                horizon=trial.window.horizon,
                risk=own[-1],
            )[np.diff(trial.subjects, prepend=-1) != 0]
            for trial in self._trials
            for model, own in trial.risks.items()
        ]
        return pd.concat(tables, ignore_index=True)[
            ["model", "id", "fold", "event", "landmark", "horizon", "risk"]
        ]

    def roc(self) -> pd.DataFrame:
        """As a result's `roc` gives it."""
        return validation.roc_table(self._trials)

    def calibration(
        self, groups: int | None = None, smooth: bool = False, level: float = 0.95
    ) -> pd.DataFrame:
        """As a result's `calibration` gives it."""
        validation.check_calibration(groups, smooth, level)
        return validation.calibration_table(self._trials, groups, smooth, level)

    def stacking_weights(self, *models: str) -> dict[str, float]:
        """For these models, or all: the weights whose mean risk has the least sum of Brier scores."""
        known = [name for name in self._trials[0].risks if name != COMPARATOR]
        names = list(models or known)
        for name in names:
            check_choice("cross-validated model", name, known)
        trials = [trial for trial in self._trials if trial.window.reaches_horizon]
        if not trials:
            raise DataError("No window could be scored, so there is nothing to stack on.")
        risks = [np.stack([trial.risks[name][-1] for name in names]) for trial in trials]
        return dict(
            zip(names, scores.stacking_weights([t.window for t in trials], risks).tolist(), strict=True)
        )

    @cached_property
    def _metrics(self) -> list[dict[str, dict[str, Metric]]]:
        return list(map(validation.measure, self._trials))

    def __repr__(self) -> str:
        heading = f"Cross-validation of {len(self.folds):,} subjects in {self.folds['fold'].max()} folds"
        paired = self.differences()
        table = pd.concat([self.summary(), paired.assign(model=paired["model"] + " - " + paired["against"])])
        windows = table[table["metric"].isin(_PRINTED)].groupby(["event", "landmark", "horizon"], sort=False)
        notes = [line for note in self.notes for line in report.wrap(note)]
        return report.join([[heading, *notes], *(_section(rows) for _, rows in windows)])


def _section(rows: pd.DataFrame) -> list[str]:
    title = "{event} in ({landmark:g}, {horizon:g}]: {n_at_risk:,} at risk, {n_events:,} events"
    cells = [
        "" if np.isnan(estimate) else f"{estimate:.3f} ({lower:.3f} to {upper:.3f})"
        for estimate, lower, upper in rows[["estimate", "lower", "upper"]].to_numpy()
    ]
    models, header = rows["model"].unique(), [f"{metric} (95% interval)" for metric in _PRINTED]
    grid = pd.DataFrame(np.reshape(cells, (len(models), -1)), models, header).to_string(col_space=27)
    lines = grid.splitlines() if any(cells) else ["Follow-up does not reach the horizon."]
    return [title.format(**rows.iloc[0]), *(f"  {line}" for line in lines)]
