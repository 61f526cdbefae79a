"""Residuals, and the model beside Kaplan-Meier, as tables."""

from __future__ import annotations

import abc
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from jmjax.data.design import Dataset, Design, apply
from jmjax.data.history import read_times
from jmjax.data.split import Given
from jmjax.errors import ModelError
from jmjax.predict.belief import Belief
from jmjax.predict.residuals import measurement_means
from jmjax.results.event_checks import EventChecks
from jmjax.results.measurements import groups_of, measurements
from jmjax.results.tables import check_level
from jmjax.runtime.collectives import of_whole_tables
from jmjax.spec.parts import is_number, refuse_unknown
from jmjax.spec.switching import refuse_states


class Checks(abc.ABC):
    """Any tables with outcomes will do, fitted or new. A posterior is checked at its means."""

    design: Design

    @property
    @abc.abstractmethod
    def _belief(self) -> Belief: ...

    def marker_residuals(
        self, visits: Any = None, subjects: Any = None, *, tables: Any = None, **extra: Any
    ) -> pd.DataFrame:
        """`id, marker, time, observed, fitted, population, left_out, residual, standardised`, by measurement.

        `observed` is the left side as written. Its mean is `fitted` given the subject's visits and outcomes,
        `population` given only covariates, and `left_out` given all but this measurement. `residual` is
        `observed - fitted`. `standardised` is `observed - left_out` over its standard deviation, so under the
        model it has mean 0 and variance 1, whoever has dropped out.
        """
        refuse_unknown("marker_residuals", extra, ["visits", "subjects", "tables"])
        return marker_residuals(self._belief, self._to_check("markers", Given(visits, subjects, tables)))

    def event_residuals(
        self, visits: Any = None, subjects: Any = None, *, tables: Any = None, **extra: Any
    ) -> pd.DataFrame:
        """A row for each subject and event: `id, event, time, status, martingale, cox_snell`.

        `cox_snell` is the hazard accrued up to `time`, at each moment given only what had been seen by then.
        Under the model it is a unit exponential, censored where `status` is 0. `martingale` is
        `status - cox_snell`, and has mean 0. An event that can happen again has a row for each wait. For an
        `Interval`, both are means over the interval, and `time` is its end. If other risks depend on its
        time, that is filled in by a draw instead.
        """
        refuse_unknown("event_residuals", extra, ["visits", "subjects", "tables"])
        dataset = self._to_check("events", Given(visits, subjects, tables))
        return EventChecks(self._belief, dataset).residuals()

    @of_whole_tables
    def survival_check(
        self,
        visits: Any = None,
        subjects: Any = None,
        *,
        tables: Any = None,
        times: Any = None,
        by: str | None = None,
        landmark: float | None = None,
        level: float = 0.95,
        **extra: Any,
    ) -> pd.DataFrame:
        """`event, time, n_at_risk, expected, observed, lower, upper`: cumulative incidence, two ways.

        `observed` and its interval are one minus Kaplan-Meier, or Aalen-Johansen where events compete.
        `expected` is the same estimate, with the model's mean hazard among those at risk in place of their
        events. Both are empty past the end of follow-up. For a recurrent event or a transition both are
        cumulative hazards, by Nelson-Aalen. `time` is on the baseline's clock. An `Interval` is left out,
        unless its time is filled in as for `event_residuals`.

        Args:
            times: by default, every time at which someone's follow-up ended.
            by: a column with one value a subject. Each value gets its own curves, and the table that column.
            landmark: start the curves there, as when few have entered before it.
        """
        refuse_unknown(
            "survival_check", extra, ["visits", "subjects", "tables", "times", "by", "landmark", "level"]
        )
        check_level(level)
        times = None if times is None else read_times("times", times)
        if landmark is not None and not is_number(landmark):
            raise ModelError(f"landmark must be one number; got {landmark!r}.")
        dataset = self._to_check("events", Given(visits, subjects, tables))
        groups = None if by is None else groups_of(dataset, Given(visits, subjects, tables), by)
        table = EventChecks(self._belief, dataset).curves(level, times, groups, landmark)
        if by is not None:
            table = table.rename(columns={"group": by + "_" * (by != "group" and by in table)})
        return table

    def _to_check(self, kind: str, given: Given) -> Dataset:
        if not getattr(self.design.spec, kind):
            raise ModelError(f"This model has no {kind} to check.")
        calls = "marker_residuals()" if kind == "markers" else "event_residuals(), like survival_check(),"
        refuse_states(self.design.spec.latent, calls, "Use predictive_check().")
        if not self._belief.informed:
            raise ModelError("These draws are from the prior alone. Sample without prior_only=True.")
        return apply(self._belief.design, *given)


def marker_residuals(belief: Belief, dataset: Dataset, count: int | None = None) -> pd.DataFrame:
    """Of the first `count` markers, or of all."""
    population, fitted, left_out, variance = np.concatenate(measurement_means(belief, dataset, count), 1)
    table = measurements(replace(dataset, markers=dataset.markers[:count]))
    return table.assign(
        fitted=fitted,
        population=population,
        left_out=left_out,
        residual=table["observed"] - fitted,
        standardised=(table["observed"] - left_out) / np.sqrt(variance),
    )
