"""What the checks share: forecasts at one point of the parameters, from part of each subject's data."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int

from jmjax.data.cleaning import observed
from jmjax.data.design import Dataset
from jmjax.data.follow_up import FollowUp, Outcome
from jmjax.data.history import History
from jmjax.data.markers import MarkerVisits
from jmjax.data.ragged import Groups
from jmjax.data.risk import read_risk
from jmjax.kernels.arrays import Array
from jmjax.predict.belief import Belief, Draws
from jmjax.predict.forecast import Sample, Summary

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


def as_known(
    dataset: Dataset,
    who: Int[Array, " case"],
    landmark: Float[Array, " case"],
    without: Int[Array, "marker case"] | None = None,
) -> History:
    """Measurements and events up to each landmark, but for the rows `without`. Covariates stay whole."""
    design, cohort, outcomes = dataset.design, dataset.cohort.take(who), {}
    for name, outcome in dataset.follow_up.outcomes.items():
        stop = np.minimum(outcome.stop[who], landmark)
        happened = outcome.status[who] & (outcome.stop[who] <= landmark)
        outcomes[name] = Outcome(np.minimum(outcome.start[who], stop), stop, happened)
    follow_up = FollowUp(outcomes, design.origin, dataset.follow_up.entry[who], landmark)
    markers = []
    for k, marker in enumerate(dataset.markers):
        case, row = marker.groups.rows_of(who)
        known = dataset.cohort.time[measured_at(dataset, marker)][row] <= landmark[case]
        if without is not None:
            known &= row != without[k, case]
        columns = (a[..., row[known]] for a in (marker.fixed, marker.random, marker.offset, marker.response))
        markers.append(MarkerVisits(marker.design, Groups.of(case[known], len(who)), *columns))
    events = tuple(
        read_risk(event, cohort, follow_up, design.evaluator, design.spec.time, design.span)
        for event in design.layout.events
    )
    return History(Dataset(design, cohort, follow_up, tuple(markers), events), landmark)
