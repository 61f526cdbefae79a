"""Cox's model for subjects who all start together, and cumulative incidence from one for each cause."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float

from jmjax.comparators.newton import climb
from jmjax.kernels.arrays import Array

# On standardised columns. It moves no ordinary estimate, and gives one under separation or collinearity.
RIDGE = 1e-5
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

        beta = np.zeros(len(centre))
        if len(beta):
            beta = climb(lambda beta: _Point(x, event, last, beta), beta, np.inf, "Cox's model")[0]
        jumps = -_Point(x, event, last, beta).log_totals[::-1]
        return cls(centre, beta / spread, time[event][::-1], np.logaddexp.accumulate(jumps))

    def log_ratio(self, columns: Float[Array, "subject column"]) -> Float[Array, " subject"]:
        return (columns - self.centre) @ self.coefficients

    def log_cumulative(self, times: Float[Array, " time"]) -> Float[Array, " time"]:
        return np.append(-np.inf, self.log_baseline)[np.searchsorted(self.times, times, "right")]


class _Point:
    """Subjects run from the last time back, and each event's risk set ends at its `last`."""

    def __init__(self, x: Float[Array, "subject column"], event: Array, last: Array, beta: Array) -> None:
        self.x, self.event, self.last, self.beta, self.linear = x, event, last, beta, x @ beta
        self.log_totals = np.logaddexp.accumulate(self.linear)[last]
        self.value = (self.linear[event] - self.log_totals).sum() - RIDGE * beta @ beta / 2

    def slopes(self) -> tuple[Array, Array]:
        """In logarithms, since under separation the hazards span more than a float can."""
        x, last, floor = self.x, self.last, self.x.min(0) - 1
        sums = np.logaddexp.accumulate(self.linear[:, None] + np.log(x - floor))[last]
        means, jumps = np.exp(sums - self.log_totals[:, None]) + floor, np.full(len(x), -np.inf)
        np.logaddexp.at(jumps, last, -self.log_totals)
        expected = np.exp(self.linear + np.logaddexp.accumulate(jumps[::-1])[::-1])
        information = x.T * expected @ x - means.T @ means + RIDGE * np.eye(len(self.beta))
        return (self.event - expected) @ x - RIDGE * self.beta, information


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
