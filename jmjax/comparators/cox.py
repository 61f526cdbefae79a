"""Cox's model for subjects who all start together, and cumulative incidence from one for each cause."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float

from jmjax.kernels.arrays import Array

# On standardised columns. It moves no ordinary estimate, and gives one under separation or collinearity.
RIDGE = 1e-5
MAX_STEPS = 100
# Past this many event times, neighbours are pooled so that the cost stays linear in the subjects.
MAX_JUMPS = 256


@dataclass(frozen=True)
class Cox:
    """Ties and the baseline are Breslow's."""

    centre: Float[Array, " column"]
    coefficients: Float[Array, " column"]
    times: Float[Array, " event"]
    log_baseline: Float[Array, " event"]

    @classmethod
    def fit(
        cls,
        columns: Float[Array, "subject column"],
        time: Float[Array, " subject"],
        event: Bool[Array, " subject"],
    ) -> "Cox":
        # From the last time back, each risk set is a running sum.
        order = np.argsort(-time)
        time, event, centre, spread = time[order], event[order], columns.mean(0), columns.std(0)
        spread[spread <= 1e-12 * np.abs(centre)] = np.inf
        x, last = (columns[order] - centre) / spread, np.searchsorted(-time, -time[event], "right") - 1

        def log_totals(beta: Array) -> Float[Array, " event"]:
            return np.logaddexp.accumulate(x @ beta)[last]

        def objective(beta: Array) -> float:
            return (x[event] @ beta - log_totals(beta)).sum() - RIDGE * beta @ beta / 2

        beta = np.zeros(len(centre))
        for _ in range(MAX_STEPS):
            linear = x @ beta
            hazard = np.exp(np.maximum(linear - linear.max(), -600))
            totals = hazard.cumsum()[last]
            means = (hazard[:, None] * x).cumsum(0)[last] / totals[:, None]
            expected = hazard * np.bincount(last, 1 / totals, len(x))[::-1].cumsum()[::-1]
            gradient = (event - expected) @ x - RIDGE * beta
            step = np.linalg.solve(x.T * expected @ x - means.T @ means + RIDGE * np.eye(len(beta)), gradient)
            before = objective(beta)
            while objective(beta + step) < before - 1e-10 * (1 + abs(before)):
                step /= 2
            beta = beta + step
            if step @ gradient < 1e-12:
                break
        return cls(centre, beta / spread, time[event][::-1], np.logaddexp.accumulate(-log_totals(beta)[::-1]))

    def log_ratio(self, columns: Float[Array, "subject column"]) -> Float[Array, " subject"]:
        return (columns - self.centre) @ self.coefficients

    def log_cumulative(self, times: Float[Array, " time"]) -> Float[Array, " time"]:
        return np.append(-np.inf, self.log_baseline)[np.searchsorted(self.times, times, "right")]


def cumulative_incidence(
    causes: Sequence[Cox], columns: Sequence[Float[Array, "subject column"]], times: Float[Array, " time"]
) -> Float[Array, "time subject"]:
    """Of the first cause. The chance of any event at a jump is shared in proportion to the hazards."""
    jumps = np.unique(np.concatenate([cause.times for cause in causes]))
    edges = np.union1d(jumps[:: len(jumps) // MAX_JUMPS + 1], times)
    ratios = np.stack([cause.log_ratio(own) for cause, own in zip(causes, columns, strict=True)])
    baselines = np.stack([cause.log_cumulative(edges) for cause in causes], 1)
    so_far, risk, risks = np.zeros_like(ratios), np.zeros(ratios.shape[1]), []
    for edge, baseline in zip(edges, baselines, strict=True):
        cumulative = np.exp(np.minimum(ratios + baseline[:, None], 600))
        gained = cumulative - so_far
        total = np.maximum(gained.sum(0), 1e-300)
        risk = risk - np.exp(-so_far.sum(0)) * np.expm1(-total) * (gained[0] / total)
        so_far = cumulative
        if edge in times:
            risks.append(risk)
    return np.minimum(risks, 1)
