"""The course of a NUTS run: warm-up, then draws until the diagnostics pass, begun again on a divergence."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jmjax.infer.sampling.diagnostics import Diagnostics
from jmjax.infer.sampling.metric import Metric, Moments
from jmjax.infer.sampling.nuts import State
from jmjax.kernels.arrays import Array, namespace
from jmjax.runtime import collectives

# Iterations between decisions.
BLOCK = 20
FIRST_STEP = 0.4
MAX_STEP = 1.15
# A quarter turn that is rejected is lost whole, while NUTS keeps part of a trajectory.
NUTS_ACCEPTANCE, QUARTER_ACCEPTANCE = 0.75, 0.85
# Windows double while refitting changes the log of a standard deviation by more than this.
SETTLED = 0.5
LONGEST_WINDOW = 320
# Quarter turns are given up if windows grow past this, or if a term's draws are worth less than this share.
UNSETTLED_WINDOW, LEAST_YIELD = 80, 0.05
FIRST_CHECK = 200
MAX_DRAWS = 25_000
MAX_RESTARTS = 5
# The start's density is not computed. Any real one is higher, so the first transition replaces it.
UNKNOWN_DENSITY = -1e12

SETTLING, LEARNING, TUNING, DRAWING, FINISHED = range(5)


@dataclass
class Run:
    """All that a checkpoint holds. It changes only between blocks."""

    state: State
    metric: Metric
    moments: Moments
    records: Float[Array, "chain draw record"]
    stage: int = SETTLING
    # Iterations of each chain in all, and the count at which this stage ends or is checked.
    iteration: int = 0
    until: int = BLOCK
    window: int = BLOCK
    step: float = FIRST_STEP
    restarts: int = 0
    # Whether trajectories are quarter turns. Any sign that the posterior is far from normal ends that.
    quarter: bool = False

    @classmethod
    def begin(cls, metric: Metric, chains: int, record: int, rng: np.random.Generator) -> "Run":
        """The parameters start wider than the posterior seems to be."""
        position = rng.standard_normal((chains, len(metric.centre)))
        position[:, : len(metric.dense)] *= 1.3
        state = State(position, np.full(chains, UNKNOWN_DENSITY), -position)
        return cls(state, metric, Moments.none(metric), np.zeros((chains, 0, record)))

    @property
    def drawn(self) -> int:
        return self.records.shape[1]

    def _enter(self, stage: int, length: int) -> None:
        self.stage, self.until, self.moments = stage, self.iteration + length, Moments.none(self.metric)

    def end_warm_up_stage(self, draws: int | None) -> None:
        if self.stage == TUNING:
            self.step = self.step if self.quarter else _steady(self.step)
            self._enter(DRAWING, draws or FIRST_CHECK)
        elif self.stage == SETTLING:
            self._enter(LEARNING, self.window)
        else:
            self.metric, change = self.moments.refit(self.metric)
            if collectives.anywhere(change > SETTLED) and self.window < LONGEST_WINDOW:
                self.window *= 2
                self.quarter &= self.window <= UNSETTLED_WINDOW
                self._enter(LEARNING, self.window)
            else:
                self._enter(TUNING, BLOCK)

    def restart(self, draws: int | None) -> None:
        """Draws from a run that diverged may miss part of the posterior, so they only improve the metric."""
        if self.drawn > self.window:
            self.metric, self.window = self.moments.refit(self.metric)[0], self.drawn
        self.step, self.restarts, self.records = (
            _steady(self.step / 2),
            self.restarts + 1,
            self.records[:, :0],
        )
        self.quarter = False
        self._enter(DRAWING, draws or FIRST_CHECK)

    def check(self, diagnostics: Diagnostics) -> None:
        """Finish, or plan the next check. An estimate of the need is noisy, so go half of the way."""
        shortfall = diagnostics.shortfall.max()
        if shortfall <= 1 or self.drawn >= MAX_DRAWS:
            self.stage = FINISHED
        else:
            if self.quarter and not diagnostics.ess_bulk.min() > LEAST_YIELD * self.drawn * len(self.records):
                self.quarter, self.step = False, _steady(self.step)
            more = self.drawn * np.clip((shortfall - 1) / 2, 0.1, 1)
            self.until += min(BLOCK * math.ceil(more / BLOCK), MAX_DRAWS - self.drawn)


def tune(
    steps: Float[Array, " chain"], acceptance: Float[Array, " chain"], count: Array, quarter: bool
) -> Array:
    """One step of Robbins-Monro, on the `count`-th iteration of a block."""
    xp, wanted = namespace(steps), QUARTER_ACCEPTANCE if quarter else NUTS_ACCEPTANCE
    return xp.minimum(steps * xp.exp((acceptance - wanted) * 3 / (count + 3)), MAX_STEP)


def _steady(step: float) -> float:
    """A step at which 3, 7 or 15 of them just pass half a turn.

    Between those, a trajectory costs as much and errs more, or comes full circle and misses its U-turn.
    """
    rungs = (3 * MAX_STEP / count for count in (3, 7, 15))
    return next((rung for rung in rungs if rung <= 1.1 * step), step)
