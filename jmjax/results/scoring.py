"""How good a result's risks are, on tables that hold the outcomes."""

from __future__ import annotations

from typing import Any

import pandas as pd

from jmjax.data.design import apply
from jmjax.data.split import Given
from jmjax.errors import ModelError
from jmjax.predict.panel import Trial
from jmjax.predict.scores import STEPS
from jmjax.results import validation
from jmjax.results.tables import check_level
from jmjax.results.validation import Forecasting, Validation, Windows, read_windows
from jmjax.runtime.collectives import of_whole_tables
from jmjax.runtime.devices import on_its_devices
from jmjax.spec.parts import refuse_unknown

NAME = "joint"
_ARGUMENTS = ("visits", "subjects", "tables", "landmark", "horizon", "within", "devices")


class Scoring(Forecasting):
    @of_whole_tables
    @on_its_devices
    def score(
        self,
        visits: Any = None,
        subjects: Any = None,
        *,
        tables: Any = None,
        landmark: Any = None,
        horizon: Any = None,
        within: Any = None,
        level: float = 0.95,
        devices: Any = None,
        **extra: Any,
    ) -> pd.DataFrame:
        """`model, event, landmark, horizon, metric, estimate, lower, upper, n_at_risk, n_events`.

        The metrics are `auc`, `concordance`, `brier`, `integrated_brier`, `scaled_brier`,
        `calibration_slope`, `calibration_index` and `observed_expected`, in the window `(landmark, horizon]`.
        `model` is `joint`, or `landmark_cox`: a Cox model on each marker's last value, fitted on these
        tables. What the tables cannot tell is NaN.

        Args:
            visits, subjects, tables: the tables, with the outcomes.
            landmark: one number or several.
            horizon, within: one number or several, on the clock or counted from the landmark.
            level: of the intervals, which take the risks as given.
            devices: as in `predict_risk`.
        """
        refuse_unknown("score", extra, [*_ARGUMENTS, "level"])
        check_level(level)
        trials = self._trials(Given(visits, subjects, tables), read_windows(landmark, horizon, within), STEPS)
        return validation.score_table(trials, map(validation.measure, trials), level)

    @of_whole_tables
    @on_its_devices
    def roc(
        self,
        visits: Any = None,
        subjects: Any = None,
        *,
        tables: Any = None,
        landmark: Any = None,
        horizon: Any = None,
        within: Any = None,
        devices: Any = None,
        **extra: Any,
    ) -> pd.DataFrame:
        """`model, event, landmark, horizon, threshold, sensitivity, specificity`, of `risk >= threshold`.

        The arguments are as in `score`, whose `auc` is the area under this curve.
        """
        refuse_unknown("roc", extra, _ARGUMENTS)
        return validation.roc_table(
            self._trials(Given(visits, subjects, tables), read_windows(landmark, horizon, within))
        )

    @of_whole_tables
    @on_its_devices
    def calibration(
        self,
        visits: Any = None,
        subjects: Any = None,
        *,
        tables: Any = None,
        landmark: Any = None,
        horizon: Any = None,
        within: Any = None,
        groups: int | None = None,
        smooth: bool = False,
        level: float = 0.95,
        devices: Any = None,
        **extra: Any,
    ) -> pd.DataFrame:
        """`model, event, landmark, horizon, predicted, observed, lower, upper, n`: a row a group of risk.

        Args:
            visits, subjects, tables, landmark, horizon, within, level, devices: as in `score`.
            groups: how many; by default 10, or 5 for fewer than 500 subjects.
            smooth: give the curve behind `calibration_index` instead, at the risks' percentiles.
        """
        refuse_unknown("calibration", extra, [*_ARGUMENTS, "groups", "smooth", "level"])
        validation.check_calibration(groups, smooth, level)
        trials = self._trials(Given(visits, subjects, tables), read_windows(landmark, horizon, within))
        return validation.calibration_table(trials, groups, smooth, level)

    def _trials(self, given: Given, windows: Windows, steps: int = 1) -> list[Trial]:
        designs = [belief.design for belief, _ in self._beliefs]
        if not designs[0].spec.events:
            raise ModelError("This model has no events, so it has no risks to score.")
        study = Validation([apply(design, *given) for design in designs], given, windows, steps)
        study.predict(NAME, self)
        return study.finish([NAME])
