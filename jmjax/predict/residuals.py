"""Each measurement's mean: in the population, given all of its subject's data, and given all but itself.

Given the rest, outcome included, a measurement's error has mean zero however subjects drop out.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from jmjax.data.design import Dataset
from jmjax.data.history import History
from jmjax.kernels.arrays import Array
from jmjax.kernels.families import Bernoulli, Family, Gaussian, Poisson
from jmjax.predict.belief import Belief
from jmjax.predict.checking import AtCentre, Means, rows_of
from jmjax.predict.forecast import Forecaster, Sample, Summary
from jmjax.predict.points import normal_points

_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(41)
_WEIGHTS /= _WEIGHTS.sum()


def measurement_means(belief: Belief, dataset: Dataset) -> list[Float[Array, "4 visit"]]:
    """For each marker: the means given all data, none and the rest, then the variance given the rest."""
    fitter = _Fitter(belief, dataset)
    fitter.run((), None)
    return fitter.results


class _Fitter(Forecaster):
    reads_effects = True

    def __init__(self, belief: Belief, dataset: Dataset) -> None:
        super().__init__(AtCentre(belief.design, belief), History(dataset, dataset.follow_up.end))
        self.layout, self.centre = belief.design.layout, belief.centre
        self.results = [np.zeros((4, len(marker.response))) for marker in dataset.markers]
        self.points = normal_points(
            self._points_at_estimate(), self.kernel.dimension, len(self.layout.effects)
        )[0]
        self.to_slopes = np.linalg.pinv(self.points)

    def _points_at_estimate(self) -> int:
        axes = self.kernel.dimension + len(self.belief.design.layout.effects)
        return max(min(super()._points_at_estimate(), 1024), 1 << (4 * axes).bit_length())

    def values_per_draw(self) -> int:
        return 1 + len(self.layout.effects)

    def prepare(self, who: Int[Array, " lane"]) -> tuple[None, Summary]:
        return None, _Batch(self, who)

    def fill(self, who: Int[Array, " lane"], sample: Sample) -> None:
        # The draws are linear in the points, which gives back the mode and the root of its covariance.
        effects = sample.output.transpose(2, 1, 0)
        mode, root = effects.mean(2), effects @ self.to_slopes.T
        mean = np.einsum("lbd,ld->lb", effects, sample.weights)
        for marker, results in zip(self.history.past.markers, self.results, strict=True):
            lane, row = rows_of(marker, who)
            name, family, y = marker.design.name, marker.design.family, marker.response[row]
            own, z = self.layout.effects_of(name), marker.random[:, row].T
            coefficients = self.centre.coefficients[0, self.layout.coefficients_of(name)]
            fixed = coefficients[: len(marker.fixed)] @ marker.fixed[:, row] + marker.offset[row]
            variance = (np.einsum("re,rex->rx", z, root[:, own][lane]) ** 2).sum(1)
            if isinstance(family, Gaussian):
                fitted, noise = fixed + (z * mean[:, own][lane]).sum(1), np.exp(2 * coefficients[-1])
                centre, spread = _without(fitted, variance, (y - fitted) / noise, 1 / noise)
                results[:, row] = fitted, fixed, centre, noise + spread
                continue
            means = family.mean(fixed[:, None] + np.einsum("re,red->rd", z, effects[:, own][lane]))
            weights = sample.weights[lane]
            population = _moments(family, fixed, ((z @ self.centre.factor[0, own]) ** 2).sum(1))[0]
            if isinstance(family, Bernoulli):
                # The chance of what was seen, given the rest, is the harmonic mean of its chances given all.
                chance = 1 / (weights / np.maximum(abs(1 - y[:, None] - means), 1e-16)).sum(1)
                rest = abs(1 - y - chance), chance * (1 - chance)
            else:
                assert isinstance(family, Poisson)
                peak = fixed + (z * mode[:, own][lane]).sum(1)
                rate = family.mean(peak)
                centre, spread = _moments(family, *_without(peak, variance, y - rate, rate))
                rest = centre, centre + spread
            results[:, row] = (means * weights).sum(1), population, *rest


@dataclass(frozen=True)
class _Batch(Means):
    """Subjects have any number of measurements, so their results are written in place, not returned."""

    fitter: _Fitter
    who: Int[Array, " lane"]

    def mean(self, sample: Sample) -> Float[Array, "lane 0 0"]:
        self.fitter.fill(self.who, sample)
        return np.zeros((len(self.who), 0, 0))


def _without(mean: Array, variance: Array, score: Array, information: Array) -> tuple[Array, Array]:
    """A normal predictor's mean and variance, with one measurement's likelihood divided out."""
    wider = variance / np.maximum(1 - variance * information, 1e-12)
    return mean - wider * score, wider


def _moments(family: Family, mean: Array, variance: Array) -> tuple[Array, Array]:
    """The mean and variance of the inverse link of a normal predictor."""
    values = family.mean(mean[:, None] + np.sqrt(variance)[:, None] * _NODES)
    centre = values @ _WEIGHTS
    return centre, (values - centre[:, None]) ** 2 @ _WEIGHTS
