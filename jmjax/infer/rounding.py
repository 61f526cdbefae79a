"""A search in float32: allowing for the noise in its gradient, and checking its end in float64.

Noise can be measured in float32 itself. Bias cannot, as when times round to the same number or a variance
underflows, so a few gradients in float64 have the last word.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from jaxtyping import Float

from jmjax.infer.estimate import Failure
from jmjax.infer.likelihood import Likelihood
from jmjax.infer.objective import Objective
from jmjax.infer.quasi_newton import Ascent
from jmjax.infer.uncertainty import FLAT, Reported
from jmjax.kernels.arrays import Array
from jmjax.runtime.devices import placed, placement
from jmjax.runtime.precision import real, refuse_float32

# In standard errors: the most that rounding may move an estimate, the spacing of the points at which noise
# is measured, and how far from them that measure holds.
TOLERANCE, SPACING, REACH = 0.05, 0.02, 3.0
# The step of a central difference, in standard errors, is within these.
SHORTEST_STEP, LONGEST_STEP = 0.03, 0.5
# The share of a variance that rounding may add or take.
VARIANCE_TOLERANCE = 0.01
REMEDY = (
    "Use precision='float64'. Or centre any marker, covariate or time that is far from 0 beside its spread, "
    "and rescale any that is vast or tiny."
)


class Rounding:
    def __init__(self, likelihood: Likelihood) -> None:
        self._likelihood, self._where = likelihood, placement().in_float64()
        self._exact: Likelihood | None = None
        # Where the gradient's noise was last measured, and one draw of it.
        self._at: Array = None
        self._noise: Array = None
        # The most that it moved an estimate, once the search has ended.
        self.error: float | None = None

    @classmethod
    def if_any(cls, likelihood: Likelihood) -> "Rounding | None":
        for event in likelihood.layout.events:
            if event.spec.baseline == "discrete" and event.turns is not None:
                why = "events that share a period take turns, at moments that it cannot tell apart"
                refuse_float32(f"The discrete baseline of {event.name!r}, beside another event,", why)
        return cls(likelihood) if real() == np.float32 else None

    def allow_for(self, objective: Objective, ascent: Ascent) -> None:
        """Set how near the optimum a climb can get, and the step for differences."""
        if self._at is None or np.linalg.norm(ascent.x - self._at) > REACH:
            self._at, self._noise = ascent.x.copy(), _noise(objective, ascent.x)
        if not abs(self._noise).max() < TOLERANCE:
            raise _too_coarse("rounding hides where the optimum is", self._blame(objective))
        # Rounding errors fall with the step, and the others rise with its square.
        objective.central_step = float(np.clip(4 * self._size ** (1 / 3), SHORTEST_STEP, LONGEST_STEP))
        ascent.blur = 3 * float(np.sqrt(abs(self._noise @ ascent.newton(self._noise))))
        # What all subjects share, such as a log variance, is rounded the same way for each.
        magnitude = max(abs(ascent.value), 10 * self._likelihood.subjects)
        ascent.value_blur = 4 * float(np.finfo(np.float32).eps) * magnitude

    @property
    def _size(self) -> float:
        return float(np.sqrt(np.mean(self._noise**2)))

    def _blame(self, objective: Objective) -> Float[Array, " reported"]:
        layout = objective.likelihood.layout
        noise = np.nan_to_num(abs(self._noise[: len(layout.coefficients)]))
        return np.pad(noise, (0, len(layout.names) - len(noise)))

    @contextlib.contextmanager
    def _in_float64(self, objective: Objective) -> Iterator[Objective]:
        with placed(self._where):
            self._exact = self._exact or self._likelihood.anew()
            self._exact.follow(self._likelihood)
            yield replace(objective, likelihood=self._exact, central_step=None)

    def mend(
        self, objective: Objective, x: Float[Array, " free"], information: Float[Array, "free free"]
    ) -> Float[Array, "free free"]:
        """The information, taken again in float64 along the directions in which it is too slight to trust."""
        if not np.isfinite(information).all():
            return information
        step = objective.central_step or LONGEST_STEP
        values, vectors = np.linalg.eigh(objective.penalised(information))
        weak = vectors.T[values < max(self._size / step / VARIANCE_TOLERANCE, step**2 / 10)]
        with self._in_float64(objective) as exact:
            if len(weak) < len(x) / 2:
                if len(weak):
                    change = exact.curvature(x, weak, exact.accuracy) - weak @ information
                    half = weak.T @ (change - change @ weak.T @ weak / 2)
                    information = information + half + half.T
                    values, vectors = np.linalg.eigh(objective.penalised(information))
                root = (vectors / np.sqrt(np.maximum(abs(values), FLAT)))[:, len(weak) :]
                if _variance_error(exact, x, information, root) < VARIANCE_TOLERANCE:
                    return information
            return exact.whole_information(x)

    def settle(self, objective: Objective, ascent: Ascent, reported: Reported) -> None:
        """Give the search its value and gradient in float64, for its last step."""
        with self._in_float64(objective) as exact:
            value, gradient = exact(ascent.x)
        shifts = reported.shift(ascent, gradient - ascent.gradient)
        if not shifts.max() < TOLERANCE:
            raise _too_coarse(f"rounding moves an estimate by {shifts.max():.2g} standard errors", shifts)
        self.error, ascent.value, ascent.gradient = float(shifts.max()), value, gradient

    def suspect(self, failure: Failure) -> Failure:
        """Rounding can look like any other reason to fail."""
        if REMEDY in str(failure):
            return failure
        return Failure(f"{failure} The cause may also be float32. {REMEDY}", failure.blame)


def _too_coarse(how: str, blame: Float[Array, " reported"]) -> Failure:
    return Failure(f"float32 has too few digits for these data: {how}. {REMEDY}", blame)


def _noise(objective: Objective, x: Float[Array, " free"]) -> Float[Array, " free"]:
    """A third difference of the gradient, from which nearly all that is smooth has gone."""
    direction = np.random.default_rng(0).choice([-1.0, 1.0], len(x))
    changes = objective.differences(x, np.outer([1, 2, 3], SPACING * direction), objective.accuracy, 1.0)
    return np.array([3, -3, 1]) @ changes / 20**0.5


def _variance_error(
    exact: Objective, x: Array, information: Float[Array, "free free"], root: Float[Array, "free direction"]
) -> float:
    """The share by which a variance is wrong, along the direction that a random one shows to be worst."""
    error = np.random.default_rng(0).standard_normal(root.shape[1])
    for _ in range(2):
        unit = error / np.linalg.norm(error)
        error = (
            exact.curvature(x, (root @ unit)[None], exact.accuracy)[0] - root @ unit @ information
        ) @ root
    return abs(error @ unit) + error @ error
