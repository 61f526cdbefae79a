"""BFGS for a log-likelihood whose curvature is roughly known, and whose value carries quadrature error.

General-purpose optimisers take neither a starting Hessian nor a stopping rule in standard errors, and
their line searches stall when the gradient is not exactly the value's.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jmjax.kernels.arrays import Array

PATIENCE = 30
MAX_BACKTRACKS = 25


@dataclass
class Ascent:
    """Updated in place, so that work cut short still leaves its best point."""

    x: Float[Array, " free"]
    # The inverse of minus the Hessian: the estimates' covariance.
    inverse: Float[Array, "free free"]
    value: float = -np.inf
    gradient: Float[Array, " free"] = None
    # What rounding may add to the distance from the optimum, and to a value.
    blur: float = 0.0
    value_blur: float = 0.0

    @property
    def remaining(self) -> float:
        """The distance to the optimum, in standard errors."""
        return max(float(np.sqrt(abs(self.gradient @ self.inverse @ self.gradient))) - self.blur, 0.0)

    def climb(
        self, objective: Callable[[Array], tuple[float, Array]], tolerance: float, reach: float, steps: int
    ) -> None:
        """From an evaluated point, until within `tolerance` or stuck. No step is longer than `reach`."""
        values = [-np.inf] * PATIENCE
        for _ in range(steps):
            values.append(self.value)
            if self.remaining < tolerance or self.value - values[-PATIENCE] < tolerance**2 / 2:
                return
            step = self.inverse @ self.gradient
            if not self._advance(objective, step * min(1.0, reach / np.linalg.norm(step))):
                return

    def _advance(self, objective: Callable[[Array], tuple[float, Array]], step: Array) -> bool:
        for _ in range(MAX_BACKTRACKS):
            value, gradient = objective(self.x + step)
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
            self.inverse = self.inverse + np.outer(step, step) / (self.gradient @ step)
            return
        pulled = self.inverse @ change / curvature
        half = np.outer(step, (1 + change @ pulled) / (2 * curvature) * step - pulled)
        self.inverse = self.inverse + half + half.T
