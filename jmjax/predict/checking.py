"""What the checks share: forecasts at one point of the parameters, and each marker's rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Int

from jmjax.data.cleaning import observed
from jmjax.data.design import Dataset
from jmjax.data.markers import MarkerVisits
from jmjax.kernels.arrays import Array
from jmjax.predict.belief import Belief, Draws
from jmjax.predict.forecast import Sample, Summary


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


def rows_of(marker: MarkerVisits, who: Int[Array, " lane"]) -> tuple[Int[Array, " row"], Int[Array, " row"]]:
    """These subjects' measurements: the position of each one's subject in `who`, and its own."""
    count = marker.groups.count[who]
    lane = np.repeat(np.arange(len(who)), count)
    return lane, np.arange(len(lane)) + (marker.groups.first[who] - np.cumsum(count) + count)[lane]
