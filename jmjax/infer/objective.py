"""The penalised log-likelihood or log posterior, in coordinates where one unit is about a standard error."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jmjax.data.factored import Factored
from jmjax.data.layout import Layout
from jmjax.infer.blocks import BlockDiagonal
from jmjax.infer.chart import Chart, PriorChart
from jmjax.infer.likelihood import Evaluation, Likelihood
from jmjax.infer.smoothing import Penalty
from jmjax.integrate.accuracy import Accuracy
from jmjax.integrate.rules import Rule
from jmjax.kernels.arrays import Array
from jmjax.kernels.parameters import Parameters

# In standard errors, for up to so many subjects.
DIFFERENCE_STEP, STEP_SUBJECTS = 1e-5, 300


@dataclass(frozen=True)
class Correction:
    """What a finer rule adds to the likelihood under `rule`, to first order about one point.

    It is linear in the covariance, not in its factor, so a singular covariance stays a stationary point.
    """

    rule: Rule
    about: Parameters
    value: float
    gradient: Parameters

    def __call__(
        self, form: Layout | Factored, free: Float[Array, " free"]
    ) -> tuple[float, Float[Array, " free"]]:
        at, slope = form.parameters(free), self.gradient
        rise = slope.coefficients @ (at.coefficients - self.about.coefficients)
        rise += (slope.covariance * (at.covariance - self.about.covariance)).sum()
        return self.value + rise, form.pull(free, *slope)


@dataclass
class Objective:
    likelihood: Likelihood
    accuracy: Accuracy
    chart: Chart
    centre: Float[Array, " free"]
    scale: BlockDiagonal
    penalties: list[Penalty]
    correction: Correction | None = None
    # What stands in for `curvature` where rounding would swamp so short a step.
    in_float32: Callable[["Objective", Array, Array, Accuracy], Array] | None = None

    def correct(self, x: Float[Array, " free"], finer: Accuracy) -> None:
        """Keep to this rule, but take on the value and gradient that a finer one has at `x`."""
        form, free = self.likelihood.form, self.free(x)
        before, after = (self.likelihood.at(free, each) for each in (self.accuracy, finer))
        count, in_covariance = (
            len(self.likelihood.layout.coefficients),
            after.covariance_gradient - before.covariance_gradient,
        )
        # A block's terms act through the covariance, and must not count twice.
        direct = after.gradient - before.gradient - form.pull(free, np.zeros(count), in_covariance)
        slope = Parameters(direct[:count], in_covariance)
        self.correction = Correction(
            self.accuracy.rule, form.parameters(free), after.value - before.value, slope
        )

    def _correction(self, free: Float[Array, " free"], accuracy: Accuracy) -> tuple[float, Array]:
        if self.correction is None or self.correction.rule != accuracy.rule:
            return 0.0, 0.0
        return self.correction(self.likelihood.form, free)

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

    def precision(self, columns: list[int]) -> Float[Array, "column column"]:
        """Of the penalties whose blocks are among these columns, which rise."""
        matrix = np.zeros((len(columns),) * 2)
        for penalty in (penalty for penalty in self.penalties if penalty.block[0] in columns):
            matrix[np.ix_(*[np.searchsorted(columns, penalty.block)] * 2)] += penalty.precision
        return matrix

    def roots(self) -> Float[Array, "row free"]:
        """What all the penalties read."""
        roots = [np.zeros((0, len(self.centre)))]
        for penalty in self.penalties:
            roots.append(np.zeros((len(penalty.root), len(self.centre))))
            roots[-1][:, penalty.block] = penalty.root
        return np.vstack(roots)

    def penalised(self, information: Float[Array, "free free"]) -> Float[Array, "free free"]:
        matrix = information.copy()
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
        return self._unpenalised(x, free, self.likelihood.at(free, accuracy), accuracy)

    def _unpenalised(
        self, x: Float[Array, " free"], free: Float[Array, " free"], at: Evaluation, accuracy: Accuracy
    ) -> tuple[float, Float[Array, " free"]]:
        rise, slope = self._correction(free, accuracy)
        log_prior, gradient = self.chart.pull(self.point(x), at.gradient + slope)
        return at.value + rise + log_prior, gradient @ self.scale

    @np.errstate(all="ignore")
    def __call__(self, x: Float[Array, " free"]) -> tuple[float, Float[Array, " free"]]:
        return self._penalised(x, *self.unpenalised(x, self.accuracy))

    @np.errstate(all="ignore")
    def at_many(self, places: Sequence[Array], accuracy: Accuracy | None = None) -> list[tuple[float, Array]]:
        frees, accuracy = [*map(self.free, places)], accuracy or self.accuracy
        each = zip(places, frees, self.likelihood.at_many(frees, accuracy), strict=True)
        return [self._penalised(x, *self._unpenalised(x, free, at, accuracy)) for x, free, at in each]

    def _penalised(self, x: Array, value: float, gradient: Array) -> tuple[float, Float[Array, " free"]]:
        penalty, slope = self.penalty(x)
        return value - penalty, gradient - slope

    def whole_information(self, x: Float[Array, " free"]) -> Float[Array, "free free"]:
        """The observed information, with no penalty."""
        if (found := self.closed_information(x)) is not None:
            return found
        columns = self.information(x, range(len(x)))
        return (columns + columns.T) / 2

    def closed_information(self, x: Float[Array, " free"]) -> Float[Array, "free free"] | None:
        """The same, if the likelihood has it in closed form."""
        if self.likelihood.closed_form is None:
            return None
        point, free, chart = self.point(x), self.free(x), self.chart
        found = self.likelihood.information(free, self.accuracy, chart.tangent(self.centre, self.scale))
        slope = self._correction(free, self.accuracy)[1]
        if np.ndim(slope):
            steps = DIFFERENCE_STEP * np.maximum(
                chart.tangent(point, self.scale).sizes, 1e-3 * abs(free) + 1e-100
            )
            for k, step in enumerate(steps):
                moved = free + step * (np.arange(len(x)) == k)
                found[k] += (slope - self._correction(moved, self.accuracy)[1]) / step
        found = chart.tangent(point, self.scale).T.around(found)
        if isinstance(chart, PriorChart):
            held = self.likelihood.at(free, self.accuracy).gradient + slope
            chart.curvature(point, self.scale, held).add_to(found)
        return found

    def information(self, x: Array, columns: Sequence[int]) -> Float[Array, "free column"]:
        """Columns of the observed information, with no penalty, by differencing the compiled gradient."""
        return self.curvature(x, np.equal.outer(columns, range(len(x))) * 1.0, self.accuracy).T

    def curvature(
        self, x: Array, directions: Float[Array, "direction free"], accuracy: Accuracy
    ) -> Float[Array, "direction free"]:
        if self.in_float32:
            return self.in_float32(self, x, directions, accuracy)
        # Rounding grows with the cohort, and the bend over a standard error shrinks.
        growth = max(self.likelihood.subjects / STEP_SUBJECTS, 1) ** 0.5 if self.likelihood.plain else 1
        return self.differences(x, directions, accuracy, DIFFERENCE_STEP * growth)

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
