"""Residuals, and the model beside Kaplan-Meier, as tables."""

import abc
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jmjax.data.design import Dataset, Design, apply
from jmjax.data.history import read_times
from jmjax.errors import ModelError
from jmjax.kernels.arrays import Array
from jmjax.predict.belief import Belief
from jmjax.predict.compensator import Compensator, compensator
from jmjax.predict.product_limit import AtRisk
from jmjax.predict.residuals import measurement_means
from jmjax.results.measurements import groups_of, measurements
from jmjax.results.tables import check_level
from jmjax.spec.parts import is_number, refuse_unknown


class Checks(abc.ABC):
    """Any tables with outcomes will do, fitted or new. A posterior is checked at its means."""

    design: Design

    @property
    @abc.abstractmethod
    def _belief(self) -> Belief: ...

    def marker_residuals(self, visits: Any = None, subjects: Any = None, **extra: Any) -> pd.DataFrame:
        """`id, marker, time, observed, fitted, population, left_out, residual, standardised`, by measurement.

        `observed` is the left side as written. Its mean is `fitted` given the subject's visits and outcomes,
        `population` given only covariates, and `left_out` given all but this measurement. `residual` is
        `observed - fitted`. `standardised` is `observed - left_out` over its standard deviation, so under the
        model it has mean 0 and variance 1, whoever has dropped out.
        """
        refuse_unknown("marker_residuals", extra, ["visits", "subjects"])
        return marker_residuals(self._belief, self._to_check("markers", visits, subjects))

    def event_residuals(self, visits: Any = None, subjects: Any = None, **extra: Any) -> pd.DataFrame:
        """A row for each subject and event: `id, event, time, status, martingale, cox_snell`.

        `cox_snell` is the hazard accrued up to `time`, at each moment given only what had been seen by then.
        Under the model it is a unit exponential, censored where `status` is 0. `martingale` is
        `status - cox_snell`, and has mean 0.
        """
        refuse_unknown("event_residuals", extra, ["visits", "subjects"])
        dataset = self._to_check("events", visits, subjects)
        return event_residuals(dataset, compensator(self._belief, dataset))

    def survival_check(
        self,
        visits: Any = None,
        subjects: Any = None,
        *,
        times: Any = None,
        by: str | None = None,
        landmark: float | None = None,
        level: float = 0.95,
        **extra: Any,
    ) -> pd.DataFrame:
        """`event, time, n_at_risk, expected, observed, lower, upper`: cumulative incidence, two ways.

        `observed` and its interval are one minus Kaplan-Meier, or Aalen-Johansen where events compete.
        `expected` is the same estimate, with the model's mean hazard among those at risk in place of their
        events. Both are empty past the end of follow-up.

        Args:
            times: by default, every time at which someone's follow-up ended.
            by: a column with one value a subject. Each value gets its own curves, and the table that column.
            landmark: start the curves there, as when few have entered before it.
        """
        refuse_unknown("survival_check", extra, ["visits", "subjects", "times", "by", "landmark", "level"])
        check_level(level)
        times = None if times is None else read_times("times", times)
        if landmark is not None and not is_number(landmark):
            raise ModelError(f"landmark must be one number; got {landmark!r}.")
        dataset = self._to_check("events", visits, subjects)
        groups = None if by is None else groups_of(dataset, visits, subjects, by)
        table = survival_check(dataset, compensator(self._belief, dataset), level, times, groups, landmark)
        if by is not None:
            table = table.rename(columns={"group": by + "_" * (by != "group" and by in table)})
        return table

    def _to_check(self, kind: str, visits: Any, subjects: Any) -> Dataset:
        if not getattr(self.design.spec, kind):
            raise ModelError(f"This model has no {kind} to check.")
        if not self._belief.informed:
            raise ModelError("These draws are from the prior alone. Sample without prior_only=True.")
        return apply(self._belief.design, visits, subjects)


def marker_residuals(belief: Belief, dataset: Dataset) -> pd.DataFrame:
    table = measurements(dataset)
    population, fitted, left_out, variance = np.concatenate(measurement_means(belief, dataset), 1)
    return table.assign(
        fitted=fitted,
        population=population,
        left_out=left_out,
        residual=table["observed"] - fitted,
        standardised=(table["observed"] - left_out) / np.sqrt(variance),
    )


def event_residuals(dataset: Dataset, hazards: Compensator) -> pd.DataFrame:
    ids, tables = dataset.cohort.ids, []
    for (name, outcome), accrued in zip(dataset.follow_up.outcomes.items(), hazards.accrued, strict=True):
        total, status = np.bincount(hazards.subject, accrued, len(ids)) * 1.0, outcome.status.astype(int)
        columns = {"time": outcome.stop, "status": status, "martingale": status - total, "cox_snell": total}
        tables.append(pd.DataFrame({"id": ids, "event": name, **columns}))
    return pd.concat(tables, ignore_index=True)


def survival_check(
    dataset: Dataset,
    hazards: Compensator,
    level: float,
    times: Float[Array, " time"] | None = None,
    groups: pd.Categorical | None = None,
    landmark: float | None = None,
) -> pd.DataFrame:
    first, tables = -np.inf if landmark is None else landmark, []
    for name, outcome in dataset.follow_up.outcomes.items():
        for group in [None] if groups is None else groups.categories:
            chosen = (outcome.stop > first) & (True if groups is None else groups == group)
            if chosen.any():
                curves = _incidence(dataset, hazards, name, chosen, first, times, level)
                tables.append(pd.DataFrame({"event": name, "group": group, **curves}))
    if not tables:
        raise ModelError(f"Nobody is at risk after the landmark, {landmark:g}. Check its unit.")
    return pd.concat(tables, ignore_index=True).drop(columns=["group"] * (groups is None))


def _incidence(
    dataset: Dataset,
    hazards: Compensator,
    name: str,
    chosen: Bool[Array, " subject"],
    first: float,
    times: Float[Array, " time"] | None,
    level: float,
) -> dict[str, Array]:
    outcomes, events = dataset.follow_up.outcomes, dataset.design.spec.events
    own, names = outcomes[name], list(events)
    rivals = [other for other in events if events[other].terminal and other != name]
    competing = np.zeros(len(chosen), bool)
    for other in rivals:
        competing |= outcomes[other].status & (outcomes[other].stop == own.stop)
    start = np.maximum(own.start, first)
    at_risk = AtRisk(start[chosen], own.stop[chosen], own.status[chosen], competing[chosen])

    who, accrued = hazards.subject, hazards.accrued
    bounds = hazards.bounds.clip(start[who], own.stop[who])
    kept = chosen[who] & (bounds[1] > bounds[0])
    both = np.stack([accrued[names.index(name)], accrued[[*map(names.index, [name, *rivals])]].sum(0)])
    both *= np.diff(bounds, axis=0) / np.diff(hazards.bounds, axis=0)

    times = np.unique(np.append(at_risk.start.min(), at_risk.stop)) if times is None else times
    curves = np.vstack(
        [at_risk.expected(bounds[:, kept], both[:, kept], times), at_risk.observed(times, level)]
    )
    curves[:, times > at_risk.stop.max()] = np.nan
    columns = dict(zip(["expected", "observed", "lower", "upper"], curves, strict=True))
    return {"time": times, "n_at_risk": at_risk.count(times), **columns}
