"""Each case's trajectory of each marker, or a measurement of it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from jmjax.data.design import Design
from jmjax.data.history import History
from jmjax.data.markers import MarkerDesign, read_columns
from jmjax.data.rows import Rows
from jmjax.kernels.arrays import Array
from jmjax.predict.belief import Belief, Draws
from jmjax.predict.forecast import Forecaster, Sample, Summary
from jmjax.predict.points import uniform_points


@dataclass(frozen=True)
class Trajectory:
    """One marker's columns at each time, for some subjects."""

    design: Design
    marker: MarkerDesign
    fixed: Float[Array, "column time subject"]
    random: Float[Array, "effect time subject"]
    offset: Float[Array, "time subject"]

    @classmethod
    def at(cls, design: Design, marker: MarkerDesign, rows: Rows, times: int) -> "Trajectory":
        """`rows` go through the subjects at each of so many times."""
        parts = read_columns(marker, rows, design.evaluator)
        shape = (times, len(rows.subject) // times)
        return cls(design, marker, *(part.reshape(*part.shape[:-1], *shape) for part in parts))

    def __getitem__(self, who: Int[Array, " lane"]) -> "Trajectory":
        parts = (part[..., who] for part in (self.fixed, self.random, self.offset))
        return Trajectory(self.design, self.marker, *parts)

    def mean(
        self, coefficients: Float[Array, "draw coefficient"], b: Float[Array, "draw b subject"]
    ) -> Float[Array, "time subject draw"]:
        effects = np.ascontiguousarray(b[:, self.design.layout.effects_of(self.marker.name)].T)
        return self.marker.family.mean(
            self._fixed_part(coefficients) + (self.random.T @ effects).swapaxes(0, 1)
        )

    def population_mean(self, draw: Draws) -> Float[Array, "time subject"]:
        """Over the distribution of the random effects, at one draw of the parameters."""
        own = draw.factor[self.design.layout.effects_of(self.marker.name)]
        variance = (np.tensordot(own @ own.T, self.random, 1) * self.random).sum(0)
        centre = self._fixed_part(draw.coefficients[None])[..., 0]
        return self.marker.family.mean_over(centre, np.sqrt(np.maximum(variance, 0)))

    def _fixed_part(
        self, coefficients: Float[Array, "draw coefficient"]
    ) -> Float[Array, "time subject draw"]:
        own = coefficients[:, self.design.layout.coefficients_of(self.marker.name)[: len(self.fixed)]]
        return np.tensordot(self.fixed, own, (0, 1)) + self.offset[..., None]


class MarkerForecaster(Forecaster):
    reads_effects = True

    def __init__(
        self,
        belief: Belief,
        history: History,
        times: Float[Array, "case time"],
        markers: Sequence[MarkerDesign],
        measurement: bool,
    ) -> None:
        super().__init__(belief, history)
        self.measurement, self.count, design = measurement, times.shape[1], belief.design
        rows = Rows.at_times(history.past.cohort, times)
        self.trajectories = [Trajectory.at(design, marker, rows, self.count) for marker in markers]

    def values_per_draw(self) -> int:
        return self.count + len(self.belief.design.layout.effects)

    def prepare(self, who: Int[Array, " lane"]) -> tuple[None, Summary]:
        dimension = self.kernel.dimension + len(self.belief.design.layout.effects)
        return None, _Markers([each[who] for each in self.trajectories], self.measurement, dimension)


@dataclass(frozen=True)
class _Markers(Summary):
    trajectories: list[Trajectory]
    measurement: bool
    # How many of the points' axes the random effects have used. A measurement's noise takes the next.
    used: int

    def _means(self, sample: Sample) -> Iterator[Float[Array, "time lane draw"]]:
        return (each.mean(sample.coefficients, sample.output) for each in self.trajectories)

    def mean(self, sample: Sample) -> Float[Array, "lane marker time"]:
        return np.stack([sample.mean(values) for values in self._means(sample)], 1)

    def quantiles(
        self, sample: Sample, probabilities: Sequence[float]
    ) -> Float[Array, "lane marker time probability"]:
        found = []
        for trajectory, values in zip(self.trajectories, self._means(sample), strict=True):
            family, layout = trajectory.marker.family, trajectory.design.layout
            if self.measurement:
                position = layout.position.get((trajectory.marker.name, "sigma"))
                sigma = 1.0 if position is None else np.exp(sample.coefficients[:, position])
                noise = uniform_points(len(sample.coefficients), self.used + 1, False)[:, -1]
                values = family.quantile(noise, values, sigma)
            found.append(sample.quantiles(values, probabilities, self.measurement and family.discrete))
        return np.stack(found, 1)
