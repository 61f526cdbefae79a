"""The penalised log-likelihood or log posterior, in coordinates where one unit is about a standard error."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jmjax.data.layout import Layout
from jmjax.infer.chart import Chart
from jmjax.infer.likelihood import Likelihood
from jmjax.infer.smoothing import Penalty
from jmjax.integrate.accuracy import Accuracy
from jmjax.integrate.rules import Rule
from jmjax.kernels.arrays import Array
from jmjax.kernels.parameters import Parameters

DIFFERENCE_STEP = 1e-5


@dataclass(frozen=True)
class Correction:
    """What a finer rule adds to the likelihood under `rule`, to first order about one point.

    It is linear in the covariance, not in its factor, so a singular covariance stays a stationary point.
    """

    rule: Rule
    about: Parameters
    value: float
    gradient: Parameters

    def __call__(self, layout: Layout, free: Float[Array, " free"]) -> tuple[float, Float[Array, " free"]]:
        at, slope = layout.parameters(free), self.gradient
        rise = slope.coefficients @ (at.coefficients - self.about.coefficients)
        rise += (slope.covariance * (at.covariance - self.about.covariance)).sum()
        return self.value + rise, layout.pull(free, *slope)


@dataclass
class Objective:
    likelihood: Likelihood
    accuracy: Accuracy
    chart: Chart
    centre: Float[Array, " free"]
    scale: Float[Array, "free free"]
    penalties: list[Penalty]
    correction: Correction | None = None
    # Where rounding calls for central differences, their step in standard errors.
    central_step: float | None = None

    def correct(self, x: Float[Array, " free"], finer: Accuracy) -> None:
        """Keep to this rule, but take on the value and gradient that a finer one has at `x`."""
        layout, free = self.likelihood.layout, self.free(x)
        before, after = (self.likelihood.at(free, each) for each in (self.accuracy, finer))
        count, in_covariance = (
            len(layout.coefficients),
            after.covariance_gradient - before.covariance_gradient,
        )
        # A block's terms act through the covariance, and must not count twice.
        direct = after.gradient - before.gradient - layout.pull(free, np.zeros(count), in_covariance)
        slope = Parameters(direct[:count], in_covariance)
        self.correction = Correction(
            self.accuracy.rule, layout.parameters(free), after.value - before.value, slope
        )

    def _correction(self, free: Float[Array, " free"], accuracy: Accuracy) -> tuple[float, Array]:
        if self.correction is None or self.correction.rule != accuracy.rule:
            return 0.0, 0.0
        return self.correction(self.likelihood.layout, free)

    def point(self, x: Float[Array, " free"]) -> Float[Array, " free"]:
        return self.centre + self.scale @ x

    def free(self, x: Float[Array, " free"]) -> Float[Array, " free"]:
        return self.chart.free(self.point(x))

    def penalty(self, x: Float[Array, " free"]) -> tuple[float, Float[Array, " free"]]:
        value, gradient = 0.0, np.zeros(len(x))
        for penalty in self.penalties:
            cost, slope = penalty.cost(x)
            value += cost
            gradient[penalty.block] += slope
        return value, gradient

    def precision(self) -> Float[Array, "free free"]:
        matrix = np.zeros_like(self.scale)
        for penalty in self.penalties:
            matrix[np.ix_(penalty.block, penalty.block)] += penalty.precision
        return matrix

    def log_likelihood(self, x: Float[Array, " free"], value: float) -> float:
        """The likelihood's share of a value of the objective."""
        return value + self.penalty(x)[0] - self.chart.pull(self.point(x), x)[0]

    @np.errstate(all="ignore")
    def unpenalised(
        self, x: Float[Array, " free"], accuracy: Accuracy
    ) -> tuple[float, Float[Array, " free"]]:
        free = self.free(x)
        at, (rise, slope) = self.likelihood.at(free, accuracy), self._correction(free, accuracy)
        log_prior, gradient = self.chart.pull(self.point(x), at.gradient + slope)
        return at.value + rise + log_prior, gradient @ self.scale

    @np.errstate(all="ignore")
    def __call__(self, x: Float[Array, " free"]) -> tuple[float, Float[Array, " free"]]:
        (value, gradient), (penalty, slope) = self.unpenalised(x, self.accuracy), self.penalty(x)
        return value - penalty, gradient - slope

    def whole_information(self, x: Float[Array, " free"]) -> Float[Array, "free free"]:
        """The observed information, with no penalty."""
        point, free = self.point(x), self.free(x)
        found = self.likelihood.information(free, self.accuracy)
        if found is None:
            columns = self.information(x, range(len(x)))
            return (columns + columns.T) / 2
        tangent = self.chart.tangent(point, self.scale)
        found = tangent.T @ found @ tangent
        if not self.chart.flat or self.correction:
            # What the prior, the chart's bends and the correction add, with the likelihood's gradient held.
            held = self.likelihood.at(free, self.accuracy).gradient
            here, *moved = (
                self.chart.pull(at, held + self._correction(self.chart.free(at), self.accuracy)[1])[1]
                for at in (point, *(point + DIFFERENCE_STEP * self.scale.T))
            )
            found += (here - np.array(moved)) @ self.scale / DIFFERENCE_STEP
        return (found + found.T) / 2

    def information(self, x: Array, columns: Sequence[int]) -> Float[Array, "free column"]:
        """Columns of the observed information, with no penalty, by differencing the compiled gradient."""
        return self.curvature(x, np.eye(len(x))[list(columns)], self.accuracy).T

    def curvature(
        self, x: Array, directions: Float[Array, "direction free"], accuracy: Accuracy
    ) -> Float[Array, "direction free"]:
        if self.central_step is None:
            return self.differences(x, directions, accuracy, DIFFERENCE_STEP)
        lengths = np.linalg.norm(directions, axis=1, keepdims=True)
        up, down = (
            self.differences(x, directions / lengths, accuracy, s * self.central_step) for s in (1, -1)
        )
        return lengths * (up + down) / 2

    def differences(
        self, x: Array, directions: Float[Array, "direction free"], accuracy: Accuracy, step: float
    ) -> Float[Array, "direction free"]:
        moved = self.point(x) + step * directions @ self.scale.T
        here = self.unpenalised(x, accuracy)[1]
        frees = [self.chart.free(point) for point in moved]
        found = self.likelihood.gradients(frees, accuracy, self.free(x))
        corrected = (
            own + self._correction(free, accuracy)[1] for own, free in zip(found, frees, strict=True)
        )
        gradients = np.array([self.chart.pull(*pair)[1] for pair in zip(moved, corrected, strict=True)])
        return (here - gradients @ self.scale) / step
