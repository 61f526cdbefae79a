"""A search in float32: allowing for the noise in its gradient, and checking its end in float64.

Noise can be measured in float32 itself. Bias cannot, as when times round to the same number or a variance
underflows, so a few gradients in float64 have the last word.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from jaxtyping import Float

from jmjax.infer.estimate import Failure
from jmjax.infer.likelihood import Likelihood
from jmjax.infer.objective import Objective
from jmjax.infer.quasi_newton import Ascent
from jmjax.infer.uncertainty import Reported, invert
from jmjax.integrate.accuracy import Accuracy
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
# With more error than this in a difference, where 1 is usual, it is taken in float64.
NOISY = 2e-3
REMEDY = (
    "Use precision='float64'. Or centre any marker, covariate or time that is far from 0 beside its spread, "
    "and rescale any that is vast or tiny."
)


class Rounding:
    def __init__(self, likelihood: Likelihood) -> None:
        self._likelihood, self._where = likelihood, placement().in_float64()
        self._exact: Likelihood | None = None
        # Where the gradient's noise was last measured, and one draw of it.
        self.noise_at: Array = None
        self.noise: Array = None
        # Whether float32 has already given a wrong information.
        self._misled = False
        # The most that it moved an estimate, once the search has ended.
        self.error: float | None = None

    @classmethod
    def if_any(cls, likelihood: Likelihood) -> "Rounding | None":
        for event in likelihood.layout.events:
            if event.spec.baseline == "discrete" and event.turns is not None:
                why = "events that share a period take turns, at moments that it cannot tell apart"
                refuse_float32(f"The discrete baseline of {event.name!r}, beside another event,", why)
        return cls(likelihood) if real() == np.float32 else None

    def _noise_near(self, objective: Objective, x: Float[Array, " free"]) -> Float[Array, " free"]:
        if self.noise_at is None or np.linalg.norm(x - self.noise_at) > REACH:
            self.noise_at, self.noise = x.copy(), _noise(objective, x)
        if not abs(self.noise).max() < TOLERANCE:
            layout = self._likelihood.layout
            blame = np.nan_to_num(abs(self.noise[: len(layout.coefficients)]))
            raise _too_coarse(
                "rounding hides where the optimum is", np.pad(blame, (0, len(layout.names) - len(blame)))
            )
        return self.noise

    def allow_for(self, objective: Objective, ascent: Ascent) -> None:
        """Set how near the optimum a climb can get."""
        noise = self._noise_near(objective, ascent.x)
        ascent.blur = 3 * float(np.sqrt(abs(noise @ ascent.newton(noise))))
        # What all subjects share, such as a log variance, is rounded the same way for each.
        magnitude = max(abs(ascent.value), 10 * self._likelihood.subjects)
        ascent.value_blur = 4 * float(np.finfo(np.float32).eps) * magnitude

    def curvature(
        self, objective: Objective, x: Array, directions: Float[Array, "direction free"], accuracy: Accuracy
    ) -> Float[Array, "direction free"]:
        """Central differences. Rounding errors fall with the step, and the others rise with its square."""
        size = np.sqrt(np.mean(self._noise_near(objective, x) ** 2))
        step = np.clip(4 * size ** (1 / 3), SHORTEST_STEP, LONGEST_STEP)
        if self._misled or size / step > NOISY:
            with self._in_float64(objective) as exact:
                return exact.curvature(x, directions, accuracy)
        lengths = np.linalg.norm(directions, axis=1, keepdims=True)
        up, down = (objective.differences(x, directions / lengths, accuracy, s) for s in (step, -step))
        return lengths * (up + down) / 2

    @contextlib.contextmanager
    def _in_float64(self, objective: Objective) -> Iterator[Objective]:
        with placed(self._where):
            self._exact = self._exact or self._likelihood.anew()
            self._exact.follow(self._likelihood)
            yield replace(objective, likelihood=self._exact, in_float32=None)

    def mend(
        self, objective: Objective, x: Float[Array, " free"], information: Float[Array, "free free"]
    ) -> Float[Array, "free free"]:
        """The same information if float64 agrees with it at its own optimum, and else that of float64."""
        if not np.isfinite(information).all():
            return information
        inverse, flat, uphill = invert(objective.penalised(information))
        with self._in_float64(objective) as exact:
            if uphill is None:
                gradient = exact(x)[1]
                # Nearer, the information is the same; and from further off the search will come back here.
                if 0.002**2 < gradient @ inverse @ gradient < 0.25**2:
                    x = x + inverse @ gradient
                if not flat.size and _variance_error(exact, x, information, inverse) < VARIANCE_TOLERANCE:
                    return information
            self._misled = True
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
    exact: Objective, x: Array, information: Float[Array, "free free"], inverse: Float[Array, "free free"]
) -> float:
    """The share by which a variance is wrong, along the direction that a random one shows to be worst."""
    error = np.random.default_rng(0).standard_normal(len(x))
    for _ in range(2):
        step = inverse @ error / np.linalg.norm(inverse @ error)
        size = step @ error / np.linalg.norm(inverse @ error)
        error = exact.curvature(x, step[None], exact.accuracy)[0] - step @ information
    return (abs(error @ step) + error @ inverse @ error) / size
