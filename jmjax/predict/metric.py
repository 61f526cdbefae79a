"""An estimate with each subject's influence on it, from which come intervals and paired differences."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jmjax.kernels.arrays import Array


@dataclass(frozen=True)
class Metric:
    """`influence` is the estimate's derivative by each subject's count: the infinitesimal jackknife."""

    estimate: float
    influence: Float[Array, " subject"]
    least: float = -np.inf
    most: float = np.inf

    def __sub__(self, other: "Metric") -> "Metric":
        return Metric(self.estimate - other.estimate, self.influence - other.influence)

    @property
    def std_error(self) -> float:
        return float(np.linalg.norm(self.influence))

    def interval(self, reach: float) -> tuple[float, float]:
        """`reach` standard errors each way, on the log or logit scale that keeps it inside its range."""
        above, below = self.estimate - self.least, self.most - self.estimate
        steps = np.array([-reach, reach]) * self.std_error
        # At an edge of the range nobody has any influence, which is no sign of certainty.
        if not min(above, below) > 1e-12:
            return np.nan, np.nan
        with np.errstate(over="ignore"):
            if np.isfinite(above + below):
                odds_against = below / above * np.exp(-steps * (1 / above + 1 / below))
                return tuple(self.least + (above + below) / (1 + odds_against))
            if np.isfinite(above):
                return tuple(self.least + above * np.exp(steps / above))
            if np.isfinite(below):
                return tuple(self.most - below * np.exp(-steps / below))
        return tuple(self.estimate + steps)


UNDEFINED = Metric(np.nan, np.full(1, np.nan))


def reach(level: float, count: int) -> float:
    """Student's quantile, since a standard error rests on the `count` subjects with the rarer outcome."""
    from scipy.special import stdtrit

    return float(stdtrit(count - 1, (1 + level) / 2)) if count > 1 else np.nan
