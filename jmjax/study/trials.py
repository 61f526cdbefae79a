"""The power of one design: from the information in large cohorts, and by counting significant trials."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from jaxtyping import Float

from jmjax.errors import DataError, FitError
from jmjax.kernels.arrays import Array
from jmjax.model import JointModel
from jmjax.results.simulating import Simulator
from jmjax.runtime.progress import Progress
from jmjax.study.hypothesis import Hypothesis
from jmjax.study.workers import run_each

# The information is a mean over cohorts, whose spread gives its error. They grow to have enough events.
COHORTS, SIZES, ENOUGH_EVENTS = 10, (2_000, 8_000, 32_000, 128_000), 150
# Student's 97.5% point with COHORTS - 1 degrees of freedom, and the normal's.
T_95, Z_95 = 2.262, 1.96
LARGE, SMALL = 0, 1
_NORMAL = NormalDist()


def wald_power(z: float, alpha: float) -> float:
    """Two-sided, for a true value `z` standard errors from zero."""
    critical = _NORMAL.inv_cdf(1 - alpha / 2)
    return _NORMAL.cdf(z - critical) + _NORMAL.cdf(-z - critical)


def needed_z(power: float, alpha: float) -> float:
    """The inverse of `wald_power`."""
    from scipy.optimize import brentq

    return 0.0 if power <= alpha * (1 + 1e-6) else brentq(lambda z: wald_power(z, alpha) - power, 0, 50)


@dataclass(frozen=True)
class Trial:
    """`failure` says why there is no estimate. `events` are the tested event's, or else all."""

    estimate: float = math.nan
    std_error: float = math.nan
    events: int = 0
    failure: str | None = None


@dataclass(frozen=True)
class Information:
    truth: float
    # Of the estimate, and the number of events, each for one subject.
    variance: float
    events: float
    # The Monte Carlo error of the variance, as a share of it.
    error: float
    subjects: int
    failures: int

    def power(self, n: int | float, alpha: float) -> tuple[float, float]:
        """With its Monte Carlo error."""
        z = abs(self.truth) * (n / self.variance) ** 0.5
        lower, middle, upper = (wald_power(z * (1 + k * self.error / 2), alpha) for k in (-1, 0, 1))
        return middle, abs(upper - lower) / 2

    def sample_size(self, target: float, alpha: float) -> Float[Array, " 3"]:
        """With its 95% interval."""
        n = self.variance * (needed_z(target, alpha) / self.truth) ** 2
        return np.ceil(n * np.exp(np.array([0, -1, 1]) * T_95 * self.error))


@dataclass(frozen=True)
class Count:
    replicates: int
    significant: int
    failures: Counter[str]

    @property
    def power(self) -> float:
        return self.significant / self.replicates

    @property
    def error(self) -> float:
        return (self.power * (1 - self.power) / self.replicates) ** 0.5

    def interval(self) -> tuple[float, float]:
        """Wilson's 95%, which stays inside 0 and 1."""
        added = Z_95**2 / self.replicates
        half = Z_95 * (self.error**2 + added / self.replicates / 4) ** 0.5
        lower, upper = ((self.power + added / 2 + side * half) / (1 + added) for side in (-1, 1))
        return max(lower, 1e-9), min(upper, 1 - 1e-9)


@dataclass(frozen=True)
class Plan:
    """A trial's design, but for its size."""

    model: JointModel
    simulate: Simulator
    test: Hypothesis
    truth: float
    seed: int
    workers: int | None

    def trial(self, n: int, stream: int, index: int) -> Trial:
        visits, subjects, tables = self.simulate((self.seed, stream, index), n)
        try:
            fit = self.model.fit(visits, subjects, tables=tables, progress=False)
            estimate, std_error = self.test.measure(fit, visits, subjects)
        except (DataError, FitError) as error:
            return Trial(failure=str(error))
        if not (math.isfinite(estimate) and 0 < std_error < math.inf):
            return Trial(failure="The tested quantity has no standard error.")
        counts = {name: own.events for name, own in fit.counts.events.items()}
        return Trial(estimate, std_error, counts.get(self.test.part, sum(counts.values())))

    def information(self, meter: Progress) -> Information:
        for size in SIZES:
            first = self.trial(size, LARGE, 0)
            if not first.failure and (first.events >= ENOUGH_EVENTS or not self.model.spec.events):
                break
            if first.failure and size > SIZES[0]:
                break
        trials = [first, *self._run(lambda index: self.trial(size, LARGE, index), range(1, COHORTS), meter)]
        fitted = [trial for trial in trials if not trial.failure]
        if len(fitted) < COHORTS / 2:
            reason = next(trial.failure for trial in trials if trial.failure)
            raise FitError(f"Even cohorts of {size:,} simulated subjects could not be fitted. {reason}")
        variances = size * np.array([trial.std_error for trial in fitted]) ** 2
        return Information(
            self.truth,
            variances.mean(),
            float(np.mean([trial.events for trial in fitted])) / size,
            variances.std(ddof=1) / variances.mean() / len(fitted) ** 0.5,
            size * len(fitted),
            COHORTS - len(fitted),
        )

    def count(self, n: int, replicates: int, alpha: float, meter: Progress) -> Count:
        critical, significant, failures = _NORMAL.inv_cdf(1 - alpha / 2), 0, Counter[str]()
        for trial in self._run(lambda index: self.trial(n, SMALL, index), range(replicates), meter):
            significant += bool(abs(trial.estimate) > critical * trial.std_error)
            failures.update([trial.failure] if trial.failure else [])
        return Count(replicates, significant, failures)

    def _run(self, task: Callable[[int], Trial], indices: range, meter: Progress) -> Iterator[Trial]:
        for done, trial in enumerate(run_each(task, indices, self.workers), 1):
            meter.update(done, len(indices))
            yield trial
