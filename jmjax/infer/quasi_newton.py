"""BFGS for a log-likelihood whose curvature is roughly known, and whose value carries quadrature error.

General-purpose optimisers take neither a starting Hessian nor a stopping rule in standard errors, and
their line searches stall when the gradient is not exactly the value's.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from jmjax.infer.inversion import LARGE
from jmjax.kernels.arrays import Array

PATIENCE = 30
MAX_BACKTRACKS = 25

# A value and its gradient.
Found = tuple[float, Array]


class Ascent:
    """Updated in place, so that work cut short still leaves its best point."""

    def __init__(self, x: Float[Array, " free"], inverse: Float[Array, "free free"]) -> None:
        self.x, self.inverse = x, inverse
        self.value, self.gradient = -np.inf, np.zeros(len(x))
        # What rounding may add to the distance from the optimum, and to a value.
        self.blur = self.value_blur = 0.0

    @property
    def inverse(self) -> Float[Array, "free free"]:
        """Of minus the Hessian: the estimates' covariance. It is replaced, and never changed in place."""
        if len(self._left):
            change = self._left.T @ self._right
            change += self.settled
            self.inverse = change
        return self.settled

    @inverse.setter
    def inverse(self, matrix: Float[Array, "free free"]) -> None:
        # A large one is `settled + left.T @ right`, since writing it costs far more than reading it.
        self.settled = matrix
        self._left = self._right = np.zeros((0, len(matrix)))

    def newton(self, gradient: Float[Array, " free"]) -> Float[Array, " free"]:
        step = self.settled @ gradient
        return step + self._right @ gradient @ self._left if len(self._left) else step

    @property
    def remaining(self) -> float:
        """The distance to the optimum, in standard errors."""
        return self._length(self.newton(self.gradient))

    def _length(self, step: Float[Array, " free"]) -> float:
        return max(float(np.sqrt(abs(self.gradient @ step))) - self.blur, 0.0)

    def columns(self, chosen: Sequence[int]) -> Float[Array, "chosen free"]:
        return self.settled[chosen] + self._left[:, chosen].T @ self._right

    def add(self, left: Float[Array, "row free"], right: Float[Array, "row free"]) -> None:
        """Add `left.T @ right`, which is symmetric, to the inverse."""
        if len(self.x) < LARGE:
            self.settled = self.settled + left.T @ right
            return
        self._left, self._right = np.vstack([self._left, left]), np.vstack([self._right, right])
        if len(self._left) > len(self.x) / 8:
            self.inverse = self.inverse

    def stiffen(self, chosen: Sequence[int], change: Array, expected: Float[Array, "chosen chosen"]) -> None:
        """Add `change` to the curvature in some coordinates. `expected` is about what that should leave."""
        rows = self.columns(chosen)
        variances, axes = np.linalg.eigh(rows[:, chosen])
        root = axes * np.sqrt(np.maximum(variances, 1e-15 * variances[-1]))
        # Along these the variances are 1, and only a few of them change.
        values, vectors = np.linalg.eigh(root.T @ change @ root)
        values, vectors = values[abs(values) > 1e-3], vectors[:, abs(values) > 1e-3]
        # Taking away nearly all of a curvature leaves mostly its error.
        known = abs((expected @ root @ vectors * (root @ vectors)).sum(0))
        left = np.where(values > -0.9, 1 + values, known)
        directions = np.linalg.solve(root.T, vectors).T @ rows
        self.add(directions, (1 / left - 1)[:, None] * directions)

    def climb(self, objective: Callable[[Array], Found], tolerance: float, reach: float, steps: int) -> None:
        """From an evaluated point, until within `tolerance` or stuck. No step is longer than `reach`."""
        climb_together([self], lambda places: [objective(places[0])], tolerance, reach, steps)

    def asking(self, tolerance: float, reach: float, steps: int) -> Generator[Array, Found, None]:
        """The same climb, which yields each place and is sent what is found there."""
        values = [-np.inf] * PATIENCE
        for _ in range(steps):
            values.append(self.value)
            step = self.newton(self.gradient)
            if self._length(step) < tolerance or self.value - values[-PATIENCE] < tolerance**2 / 2:
                return
            if not (yield from self._advance(step * min(1.0, reach / np.linalg.norm(step)))):
                return

    def _advance(self, step: Array) -> Generator[Array, Found, bool]:
        for _ in range(MAX_BACKTRACKS):
            value, gradient = yield self.x + step
            if not (np.isfinite(value) and np.isfinite(gradient).all()):
                step = step / 5
                continue
            promised, gained, slope_after = self.gradient @ step, value - self.value, gradient @ step
            # Near the optimum, slopes judge a step better than values do (Hager and Zhang 2005).
            near, most_lost = (
                promised < 1 + 10 * self.value_blur,
                0.01 + self.value_blur + 0.1 * promised**0.5,
            )
            by_slopes = near and slope_after > -0.8 * promised and gained > -most_lost
            if gained > 1e-4 * promised or by_slopes:
                self._learn(step, self.gradient - gradient)
                self.x, self.value, self.gradient = self.x + step, value, gradient
                return True
            step = step * np.clip(promised / (2 * (promised - gained)), 0.1, 0.5)
        return False

    def _learn(self, step: Array, change: Array) -> None:
        curvature = step @ change
        if curvature <= 1e-10 * np.linalg.norm(step) * np.linalg.norm(change):
            # The surface is not concave here, so look further along this line next time.
            self.add(step[None], step[None] / (self.gradient @ step))
            return
        pulled = self.newton(change) / curvature
        pair = np.array([step, (1 + change @ pulled) / (2 * curvature) * step - pulled])
        self.add(pair, pair[::-1].copy())


def climb_together(
    ascents: Sequence[Ascent],
    objective: Callable[[list[Array]], Sequence[Found]],
    tolerance: float,
    reach: float,
    steps: int,
) -> None:
    """Each as it would alone, but their next places are evaluated as one batch."""
    answers: dict[Generator[Array, Found, None], Any] = {
        a.asking(tolerance, reach, steps): None for a in ascents
    }
    while True:
        places = {}
        for climb, found in answers.items():
            with contextlib.suppress(StopIteration):
                places[climb] = climb.send(found)
        if not places:
            return
        answers = dict(zip(places, objective([*places.values()]), strict=True))
