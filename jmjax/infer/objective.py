"""The penalised log-likelihood, in coordinates where one unit is about one standard error."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jmjax.infer.likelihood import Likelihood
from jmjax.infer.smoothing import Penalty
from jmjax.integrate.accuracy import Accuracy
from jmjax.kernels.arrays import Array

DIFFERENCE_STEP = 1e-5


@dataclass
class Objective:
    likelihood: Likelihood
    accuracy: Accuracy
    centre: Float[Array, " free"]
    scale: Float[Array, "free free"]
    penalties: list[Penalty]

    def free(self, x: Float[Array, " free"]) -> Float[Array, " free"]:
        return self.centre + self.scale @ x

    def penalty(self, x: Float[Array, " free"]) -> tuple[float, Float[Array, " free"]]:
        value, gradient = 0.0, np.zeros(len(x))
        for penalty in self.penalties:
            roughness = penalty.root @ x[penalty.block]
            value += penalty.smoothing * roughness @ roughness / 2
            gradient[penalty.block] = penalty.smoothing * roughness @ penalty.root
        return value, gradient

    def precision(self) -> Float[Array, "free free"]:
        matrix = np.zeros_like(self.scale)
        for penalty in self.penalties:
            matrix[np.ix_(penalty.block, penalty.block)] = penalty.precision
        return matrix

    def __call__(self, x: Float[Array, " free"]) -> tuple[float, Float[Array, " free"]]:
        at = self.likelihood.at(self.free(x), self.accuracy)
        penalty, slope = self.penalty(x)
        with np.errstate(all="ignore"):
            return at.value - penalty, at.gradient @ self.scale - slope

    def information(self, x: Array, gradient: Array, columns: Sequence[int]) -> Float[Array, "free column"]:
        """Columns of the observed information, with no penalty, by differencing the compiled gradient."""
        free = self.free(x)
        moved = [free + DIFFERENCE_STEP * self.scale[:, k] for k in columns]
        gradients = self.likelihood.gradients(moved, self.accuracy) @ self.scale
        return (gradient + self.penalty(x)[1] - gradients).T / DIFFERENCE_STEP
