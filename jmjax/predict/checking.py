"""What the checks share: forecasts at one point of the parameters, from part of each subject's data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Float, Int

from jmjax.data.cleaning import observed
from jmjax.data.design import Dataset, read_risks, with_unseen
from jmjax.data.follow_up import FollowUp, Outcome
from jmjax.data.history import History
from jmjax.data.markers import MarkerVisits
from jmjax.data.ragged import Groups
from jmjax.kernels.arrays import Array
from jmjax.predict.belief import Belief, Draws
from jmjax.predict.summaries import Sample, Summary

# Cases x the values in their histories, held at once.
CELLS_AT_ONCE = 2**20


@dataclass(frozen=True)
class AtCentre(Belief):
    """The estimates, or a posterior's means, taken as known."""

    whole: Belief

    @property
    def best(self) -> Draws:
        return self.centre

    @property
    def keeps_factors(self) -> bool:
        """A posterior's centre is just a root of its mean covariance."""
        return self.whole.best is not None

    @property
    def centre(self) -> Draws:
        return self.whole.centre

    def _draw(self, count: int) -> Draws:
        return self.centre[[0] * count]


class Means(Summary):
    def quantiles(self, sample: Sample, probabilities: Sequence[float]) -> Array:
        raise NotImplementedError("A check asks for no quantiles.")


def measured_at(dataset: Dataset, marker: MarkerVisits) -> Bool[Array, " visit"]:
    return observed(marker.design.spec, dataset.cohort)


def in_blocks(dataset: Dataset, who: Int[Array, " case"]) -> list[Int[Array, " chosen"]]:
    """The cases, so many at a time that copies of their subjects' visits take bounded memory."""
    visits = np.bincount(dataset.cohort.subject, minlength=len(dataset.cohort.ids))
    cells = int(np.sum(visits[who] + 8)) * len(dataset.design.spec.parts)
    return np.array_split(np.arange(len(who)), min(cells // CELLS_AT_ONCE + 1, len(who))) if len(who) else []


def as_known(dataset: Dataset, who: Int[Array, " case"], landmark: Float[Array, " case"]) -> History:
    """Measurements and events up to each landmark. Covariates stay whole."""
    follow_up, outcomes = dataset.follow_up.take(who), {}
    for name, outcome in follow_up.outcomes.items():
        stop, happened = np.minimum(outcome.stop, landmark), outcome.status & (outcome.stop <= landmark)
        outcomes[name] = (
            Outcome.of_rows(outcome.rows.until(landmark), follow_up.entry)
            if outcome.rows
            else Outcome(np.minimum(outcome.start, stop), stop, happened)
        )

    def known(marker: int, case: Array, row: Array) -> Array:
        return dataset.cohort.time[measured_at(dataset, dataset.markers[marker])][row] <= landmark[case]

    return History(_part(dataset, who, replace(follow_up, outcomes=outcomes, end=landmark), known), landmark)


def all_but(dataset: Dataset, who: Int[Array, " case"], without: Int[Array, "marker case"]) -> History:
    """Each subject's whole data, but for these rows."""
    follow_up = dataset.follow_up.take(who)
    part = _part(dataset, who, follow_up, lambda marker, case, row: row != without[marker, case])
    return History(
        with_unseen(part, complete=bool(dataset.hidden)) if dataset.fineness else part, follow_up.end
    )


def _part(
    dataset: Dataset, who: Int[Array, " case"], follow_up: FollowUp, keeps: Callable[..., Array]
) -> Dataset:
    design, cohort, markers = dataset.design, dataset.cohort.take(who), []
    for k, marker in enumerate(dataset.markers):
        case, row = marker.groups.rows_of(who)
        known = keeps(k, case, row)
        markers.append(marker.take(row[known], Groups.of(case[known], len(who))))
    return Dataset(design, cohort, follow_up, tuple(markers), read_risks(design, cohort, follow_up))
