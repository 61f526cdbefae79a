"""The last-value landmark model: Cox regression on what is known at the landmark, with no trajectory."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from jmjax.comparators.cox import Cox, cumulative_incidence
from jmjax.data.columns import products
from jmjax.data.design import Dataset
from jmjax.data.markers import marker_rows
from jmjax.data.rows import Rows
from jmjax.kernels.arrays import Array
from jmjax.spec.expressions import HAPPENED

NAME = "landmark_cox"


def known_at(
    dataset: Dataset, event: str, landmark: float, subjects: Int[Array, " subject"]
) -> dict[object, Float[Array, " subject"]]:
    """The event's own covariates and each marker's last left side, which is NaN before the first."""
    design, cohort = dataset.design, dataset.cohort
    atoms = next(own.atoms for own in design.layout.events if own.name == event)
    # Everyone is at the same time, so factors of time are left out.
    choices = [a.own.covariates for a in atoms if a.own.covariates and not (a.fixed or a.effect)]
    if dataset.fineness:
        # What has happened so far is then only a stand-in, which was placed with hindsight.
        choices = [own for own in choices if not any(factor.calls(*HAPPENED) for factor, _ in own)]
    rows = Rows(cohort, subjects, design.spec.time, np.full(len(subjects), landmark))
    columns: dict[object, Array] = dict(zip(choices, products(choices, design.evaluator, rows), strict=True))
    for marker in dataset.markers:
        visits = marker_rows(marker.design.spec, cohort, design.spec.time)
        columns[marker.design.spec.parsed.response] = _last(visits, marker.response, landmark)[subjects]
    return columns


def _last(visits: Rows, values: Float[Array, " visit"], landmark: float) -> Float[Array, " subject"]:
    """Several values at the last time are averaged."""
    time, count = np.asarray(visits.time), len(visits.cohort.ids)
    latest = np.full(count, -np.inf)
    np.maximum.at(latest, visits.subject[time <= landmark], time[time <= landmark])
    last = time == latest[visits.subject]
    with np.errstate(invalid="ignore"):
        return np.bincount(visits.subject, values * last, count) / np.bincount(visits.subject, last, count)


def risks(
    columns: Sequence[Float[Array, "subject column"]],
    time: Float[Array, " subject"],
    cause: Int[Array, " subject"],
    times: Float[Array, " time"],
    fitted: Array,
    predicted: Array,
) -> Float[Array, "time predicted"]:
    """The risk of cause 1, given each cause's columns. Follow-up is censored at the last of `times`."""
    filled = [_filled(own, fitted) for own in columns]
    seen = np.where(time <= times[-1], cause, 0)[fitted]
    models = [Cox.fit(own[fitted], time[fitted], seen == k) for k, own in enumerate(filled, 1)]
    return cumulative_incidence(models, [own[predicted] for own in filled], times)


def _filled(columns: Float[Array, "subject column"], fitted: Array) -> Float[Array, "subject filled"]:
    """An absent value takes the mean, and gets an indicator."""
    absent = np.isnan(columns)
    means = np.nansum(columns[fitted], 0) / np.maximum((~absent[fitted]).sum(0), 1)
    return np.hstack([np.where(absent, means, columns), absent[:, absent.any(0)]])
