"""The penalised log-likelihood or log posterior, in coordinates where one unit is about a standard error."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jmjax.infer.chart import Chart
from jmjax.infer.likelihood import Likelihood
from jmjax.infer.smoothing import Penalty
from jmjax.integrate.accuracy import Accuracy
from jmjax.kernels.arrays import Array

DIFFERENCE_STEP = 1e-5


@dataclass
class Objective:
    likelihood: Likelihood
    accuracy: Accuracy
    chart: Chart
    centre: Float[Array, " free"]
    scale: Float[Array, "free free"]
    penalties: list[Penalty]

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
        at = self.likelihood.at(self.free(x), accuracy)
        log_prior, gradient = self.chart.pull(self.point(x), at.gradient)
        return at.value + log_prior, gradient @ self.scale

    @np.errstate(all="ignore")
    def __call__(self, x: Float[Array, " free"]) -> tuple[float, Float[Array, " free"]]:
        (value, gradient), (penalty, slope) = self.unpenalised(x, self.accuracy), self.penalty(x)
        return value - penalty, gradient - slope

    def information(self, x: Array, columns: Sequence[int]) -> Float[Array, "free column"]:
        """Columns of the observed information, with no penalty, by differencing the compiled gradient."""
        return self.curvature(x, np.eye(len(x))[list(columns)], self.accuracy).T

    def curvature(
        self, x: Array, directions: Float[Array, "direction free"], accuracy: Accuracy
    ) -> Float[Array, "direction free"]:
        moved = self.point(x) + DIFFERENCE_STEP * directions @ self.scale.T
        here = self.unpenalised(x, accuracy)[1]
        in_free = self.likelihood.gradients(
            [self.chart.free(point) for point in moved], accuracy, self.free(x)
        )
        gradients = np.array([self.chart.pull(*pair)[1] for pair in zip(moved, in_free, strict=True)])
        return (here - gradients @ self.scale) / DIFFERENCE_STEP
