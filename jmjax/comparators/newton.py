"""Newton's method, for likelihoods whose exact curvature is cheap."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol, TypeVar

import numpy as np
from jaxtyping import Float

from jmjax.infer.estimate import Failure
from jmjax.kernels.arrays import Array

MAX_STEPS = 200
MAX_HALVINGS = 40
# The distance left to the optimum, in standard errors.
TOLERANCE = 1e-5


class Point(Protocol):
    value: float

    def slopes(self) -> tuple[Float[Array, " x"], Float[Array, "x x"]]:
        """The gradient and the observed information."""


P = TypeVar("P", bound=Point)


@np.errstate(all="ignore")
def climb(at: Callable[[Array], P], x: Float[Array, " x"], reach: float, what: str) -> tuple[Array, P, Array]:
    """The maximum, its point and its information. A unit of `x` should be about a standard error."""
    point = at(x)
    for _ in range(MAX_STEPS):
        gradient, information = point.slopes()
        if not np.isfinite(point.value + information.sum()):
            break
        values, vectors = np.linalg.eigh(information)
        along = gradient @ vectors
        step = along / np.maximum(abs(values), 1e-9)
        if values[0] < -1e-3:
            # A variance of zero has no slope even where it is a minimum.
            step[0] = np.copysign(max(abs(step[0]), 0.5), along[0])
        elif step @ along < TOLERANCE**2:
            return x, point, information
        step = vectors @ step * min(1.0, reach / np.sqrt(step @ step))
        for _ in range(MAX_HALVINGS):
            if (moved := at(x + step)).value >= point.value - 1e-13 * abs(point.value):
                break
            step /= 2
        else:
            break
        x, point = x + step, moved
    raise Failure(f"{what} did not converge. Simplify the model.")
