"""Each case's trajectory of each marker, or a measurement of it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from jmjax.data.history import History
from jmjax.data.markers import MarkerDesign
from jmjax.data.rows import Rows
from jmjax.data.trajectory import Trajectory
from jmjax.kernels.arrays import Array
from jmjax.predict.belief import Belief, Draws, over_states
from jmjax.predict.forecast import Forecaster
from jmjax.predict.mixed import components
from jmjax.predict.picking import Picked
from jmjax.predict.points import normal_points, uniform_points
from jmjax.predict.serial import process_at
from jmjax.predict.summaries import Sample, Summary

POPULATION_POINTS = 2048


def population_mean(trajectory: Trajectory, draw: Draws) -> Float[Array, "time subject"]:
    """Over the distribution of the random effects, at one draw of the parameters."""
    layout, marker, coefficients = trajectory.layout, trajectory.marker, draw.coefficients[None]
    mean = None if draw.mean is None else draw.mean[None, :, None]
    through_curve = any(own.random for own in marker.bent)
    if through_curve or (any(own.random for own in marker.others) and not marker.family.location_is_mean):
        read = sorted({k for own in marker.sums for k in layout.effects_in(own)})
        b = np.zeros((POPULATION_POINTS, len(layout.effects), 1)) + (0 if mean is None else mean)
        root = np.linalg.qr(draw.factor[read].T, mode="r")
        b[:, read, 0] += normal_points(POPULATION_POINTS, 0, len(read))[0] @ root
        blocks = np.split(b, POPULATION_POINTS // 64)
        return sum(trajectory.mean(coefficients, block).mean(-1) for block in blocks) / len(blocks)
    own, loadings = draw.factor[layout.effects_in(marker.sum)], trajectory.loadings(draw.coefficients)
    variance = (np.tensordot(own @ own.T, loadings, 1) * loadings).sum(0)
    centres = [predictor[..., 0] for predictor in trajectory.predictors(coefficients, mean)]
    return np.broadcast_to(
        marker.family.mean_over(np.sqrt(np.maximum(variance, 0)), *centres), variance.shape
    )


class MarkerForecaster(Forecaster):
    picked: Picked

    def __init__(
        self,
        belief: Belief,
        history: History,
        times: Float[Array, "case time"],
        markers: Sequence[MarkerDesign],
        measurement: bool,
        rows: Sequence[Rows] | None = None,
    ) -> None:
        """Each marker may have its own `rows`, for a cluster or a position."""
        super().__init__(belief, history)
        self.measurement, self.count, design = measurement, times.shape[1], belief.design
        each = zip(markers, rows or [Rows.at_times(history.past.cohort, times)] * len(markers), strict=True)
        self.trajectories = [
            Trajectory.at(design.layout, marker, own, design.evaluator, self.count) for marker, own in each
        ]
        self.times, self.picked = times, Picked.of(history.past, markers, self.factored)

    def values_per_draw(self) -> int:
        return self.count + len(self.belief.design.layout.effects)

    def prepare(self, who: Int[Array, " lane"]) -> tuple[Picked, Summary]:
        return self.picked, self.summary(who)

    def summary(self, who: Int[Array, " lane"]) -> "Markers":
        dimension = self.kernel.dimension + self.axes
        processes = {
            marker.design.name: functools.partial(process_at, series, k, who, self.times[who].T)
            for series in self.history.past.every_series
            for k, marker in enumerate(series.markers)
            if marker.design.process
        }
        trajectories, copies = (
            [each[who] for each in self.trajectories],
            len(components(over_states(self.belief).centre)),
        )
        return Markers(trajectories, self.measurement, dimension, copies, processes)


@dataclass(frozen=True)
class Markers(Summary):
    trajectories: list[Trajectory]
    measurement: bool
    # How many of the points' axes the random effects have used. A measurement's noise takes the next.
    used: int
    # A mixture's components each have the same points.
    copies: int
    # By marker, the mean and variance of the process in its errors.
    processes: Mapping[str, Callable[[Sample], Float[Array, "2 time lane draw"]]]

    def means(self, sample: Sample) -> Iterator[Float[Array, "time lane draw"]]:
        for each in self.trajectories:
            mean, process = (
                each.mean(sample.coefficients, sample.output),
                self.processes.get(each.marker.name),
            )
            yield mean + process(sample)[0] if process else mean

    def _noise(self, sample: Sample) -> Float[Array, " draw"]:
        points = uniform_points(len(sample.coefficients) // self.copies, self.used + 1, False)
        return np.tile(points[:, -1], self.copies)

    def _with_process(self, trajectory: Trajectory, sample: Sample) -> Float[Array, "time lane draw"]:
        from scipy.special import ndtri

        mean, variance = self.processes[trajectory.marker.name](sample)
        location, log_sigma = trajectory.predictors(sample.coefficients, sample.output)
        variance += np.exp(2 * log_sigma) if self.measurement else 0
        return location + mean + np.sqrt(variance) * ndtri(self._noise(sample))

    def mean(self, sample: Sample) -> Float[Array, "lane marker time"]:
        return np.stack([sample.mean(values) for values in self.means(sample)], 1)

    def values(self, sample: Sample) -> Iterator[Float[Array, "time lane draw"]]:
        for trajectory in self.trajectories:
            if trajectory.marker.process:
                yield self._with_process(trajectory, sample)
            elif self.measurement:
                yield trajectory.measure(self._noise(sample), sample.coefficients, sample.output)
            else:
                yield trajectory.mean(sample.coefficients, sample.output)

    @property
    def are_whole(self) -> list[bool]:
        return [self.measurement and each.marker.family.discrete for each in self.trajectories]

    def quantiles(
        self, sample: Sample, probabilities: Sequence[float]
    ) -> Float[Array, "lane marker time probability"]:
        each = zip(self.values(sample), self.are_whole, strict=True)
        return np.stack([sample.quantiles(values, probabilities, whole) for values, whole in each], 1)
