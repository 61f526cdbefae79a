"""`power`: power against sample size and visit schedule, and the sample size for a target."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from inspect import signature
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jmjax.errors import FitError, ModelError
from jmjax.model import JointModel
from jmjax.results import report
from jmjax.results.fit import Fit
from jmjax.results.simulating import Options, Simulator, read_values
from jmjax.runtime.collectives import alone
from jmjax.runtime.devices import on_its_devices
from jmjax.runtime.progress import Progress
from jmjax.spec.centres import refuse_centres
from jmjax.spec.parts import as_list, check_choice, check_whole, is_number, refuse_unknown
from jmjax.study.hypothesis import Hypothesis, Parameters, read_test
from jmjax.study.trials import Count, Information, Plan, needed_z
from jmjax.study.workers import check_workers, for_replicates

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FEWEST_SUBJECTS, MOST_SUBJECTS, MAX_REPLICATES = 2, 1_000_000, 1_000_000
MAX_SIZES, MAX_SCHEDULES, MAX_ROUNDS = 100, 20, 10
ONLY_SCHEDULE = "visits"


@alone()
@on_its_devices
def power(
    model: JointModel,
    parameters: Parameters | Fit,
    subjects: Any = None,
    *,
    test: tuple[str, str] | None = None,
    n: Any = None,
    target: float | None = None,
    visit_times: Any = None,
    follow_up: float | str | None = None,
    dropout: float = 0.0,
    jitter: float = 0.0,
    missed: float = 0.0,
    knots: str = "given",
    alpha: float = 0.05,
    method: str = "simulation",
    replicates: int = 1_000,
    values: Any = None,
    horizon: float | None = None,
    seed: int = 0,
    workers: int | None = None,
    devices: Any = None,
    progress: bool | None = None,
    **extra: Any,
) -> "Power":
    """The power of a two-sided Wald test at level `alpha`, in trials that follow the model.

    Args:
        parameters: `{part: {term: value}}`, or a fit of this model, which brings its knots too.
        subjects, follow_up, dropout, jitter, missed, knots: as in `simulate`. Each trial draws its
            subjects from the table, with replacement.
        test: `(part, term)`, or `(event, "total(treatment)")`: the log hazard ratio, direct and through the
            markers, averaged over subjects and over time from the origin to `horizon`.
        n, target: the numbers of subjects to give the power at, and the power to find the number for.
            With neither, the target is 0.8.
        visit_times: as in `simulate`, or a mapping from names to several such schedules.
        method: `"simulation"` fits `replicates` trials of each size, and counts a failed fit as not
            significant. `"information"` scales large cohorts' standard error, which is quick.
        values, horizon: for a total effect, the reference and the treated value, and the end of the
            average. By default the treatment's two values and the longest follow-up.
        workers, devices: what to fit on, as in `run_study`.

    Raises:
        FitError: large cohorts cannot be fitted, or no size has the target. `partial` is what was tried.
    """
    refuse_unknown("power", extra, list(signature(power).parameters)[:-1])
    if not isinstance(model, JointModel):
        raise ModelError("power takes a JointModel, then its parameters or a fit.")
    advice = (
        "Information then depends on the centres too, so compare designs with run_study(), which gives power."
    )
    refuse_centres(model.spec.centre, "power()", advice)
    check_choice("method", method, ["simulation", "information"])
    check_whole("replicates", replicates, 1, MAX_REPLICATES)
    check_whole("seed", seed, 0, 2**63 - 1)
    check_workers(workers, devices)
    target = 0.8 if n is None and target is None else target
    sizes, schedules = _read_sizes(n), _read_schedules(visit_times)
    _check_chances(alpha, target)
    subjects = 1 if subjects is None else subjects
    options = {"follow_up": follow_up, "dropout": dropout, "jitter": jitter, "missed": missed}
    true_values, plans, found = read_values(model.spec, parameters), {}, []
    for name, times in schedules.items():
        chosen = Options.read({**options, "visit_times": times, "knots": knots})
        simulate = Simulator.at(model.spec, true_values, subjects, chosen)
        hypothesis = read_test(model.spec, test, values, horizon, float(simulate.planned.end.max()))
        truth = hypothesis.truth(simulate.design, true_values, simulate.planned)
        if target is not None and truth == 0:
            raise ModelError(
                f"The true value of {hypothesis} is 0, so no size has that power. Give n= alone."
            )
        plans[name] = Plan(model, simulate, hypothesis, truth, seed, workers)
    with Progress(progress) as meter, for_replicates(devices):
        for name, plan in plans.items():
            which = f", {name}" * (len(schedules) > 1)
            meter.begin(f"Fitting large cohorts{which}")
            curve = _Curve(name, plan.information(meter), alpha, dict.fromkeys(sizes))
            if target is not None:
                curve.check_reachable(target, hypothesis)

            def count(size: int, plan: Plan = plan, which: str = which) -> Count:
                meter.begin(f"Fitting trials of {size:,}{which}")
                return plan.count(size, replicates, alpha, meter)

            if method == "simulation":
                curve.counts.update({size: count(size) for size in sizes})
            if target is not None:
                curve.find(target, count if method == "simulation" else None)
            found.append(curve)
    result = Power(str(hypothesis), alpha, target, tuple(found))
    for curve in (curve for curve in found if target is not None and curve.size is None):
        raise FitError(
            f"No sample size tried for {curve.name!r} had a power of {target:g}. {' '.join(result.notes)} "
            "This error's `partial` holds the power at those sizes.",
            partial=result,
        )
    return result


def _read_sizes(n: Any) -> list[int]:
    sizes = [] if n is None else as_list(n)
    if n is not None and not 0 < len(sizes) <= MAX_SIZES:
        raise ModelError(f"n must be a number of subjects, or a list of 1 to {MAX_SIZES} of them.")
    for size in sizes:
        check_whole("n", size, FEWEST_SUBJECTS, MOST_SUBJECTS)
    return sorted(set(sizes))


def _read_schedules(visit_times: Any) -> dict[str, Any]:
    if not isinstance(visit_times, Mapping):
        return {ONLY_SCHEDULE: visit_times}
    if not 0 < len(visit_times) <= MAX_SCHEDULES or not all(isinstance(name, str) for name in visit_times):
        raise ModelError(f"visit_times must map 1 to {MAX_SCHEDULES} names to schedules, or be one schedule.")
    return dict(visit_times)


def _check_chances(alpha: Any, target: Any) -> None:
    if not (is_number(alpha) and 1e-15 <= alpha < 1):
        raise ModelError(f"alpha must be between 0 and 1, such as 0.05; got {alpha!r}.")
    if target is not None and not (is_number(target) and alpha < target < 1):
        raise ModelError(f"target must be a power between alpha and 1, such as 0.8; got {target!r}.")


@dataclass
class _Curve:
    """One schedule. `counts` has each size in the table, with None where it was not simulated."""

    name: str
    information: Information
    alpha: float
    counts: dict[int, Count | None]
    # For the target, with its 95% interval.
    size: tuple[int, float, float] | None = None

    def check_reachable(self, target: float, hypothesis: Hypothesis) -> None:
        if self.information.power(MOST_SUBJECTS, self.alpha)[0] < target:
            raise ModelError(
                f"The true value of {hypothesis} is {self.information.truth:.3g}, and even {MOST_SUBJECTS:,} "
                f"subjects would not give a power of {target:g}. Check the parameters, or give n= alone."
            )

    def find(self, target: float, count: Callable[[int], Count] | None) -> None:
        """Start from the information, and rescale until the simulated power agrees with the target."""
        first, lower, upper = self.information.sample_size(target, self.alpha).clip(FEWEST_SUBJECTS)
        n, too_few, enough = int(first), FEWEST_SUBJECTS - 1, MOST_SUBJECTS + 1
        # A trial as large as all the large cohorts together has nothing to correct.
        if count is None or n >= self.information.subjects:
            self.counts.setdefault(n)
            self.size = n, lower, upper
            return
        for _ in range(MAX_ROUNDS):
            own = self.counts[n] = self.counts.get(n) or count(n)
            # Too few subjects is the worse mistake.
            gap = (own.power - target) / (target * (1 - target) / own.replicates) ** 0.5
            too_few, enough = (n, enough) if gap < -1 else (too_few, n)
            if -1 <= gap <= 2 or enough - too_few == 1:
                if reached := self.counts.get(enough):
                    upper, lower = (enough * self._factor(power, target) for power in reached.interval())
                    self.size = enough, min(np.floor(lower), enough), max(np.ceil(upper), enough)
                return
            guess = math.ceil(n * np.clip(self._factor(min(own.power, 0.999), target), 0.25, 3))
            n = guess if too_few < guess < enough else (too_few + enough) // 2

    def _factor(self, power: float, target: float) -> float:
        """By which to multiply a size that has this power."""
        z = needed_z(power, self.alpha)
        return (needed_z(target, self.alpha) / z) ** 2 if z else math.inf

    def row(self, n: int) -> dict[str, Any]:
        information, count = self.information, self.counts[n]
        large, error = information.power(n, self.alpha)
        return {
            "schedule": self.name,
            "n": n,
            "events": n * information.events,
            "power": count.power if count else large,
            "mc_error": count.error if count else error,
            "large_sample": large,
            "replicates": count.replicates if count else 0,
            "failed": count.failures.total() if count else 0,
        }


@dataclass(frozen=True, repr=False, eq=False)
class Power:
    """Printing gives the tables, and why any fits failed."""

    test: str
    alpha: float
    target: float | None
    _curves: tuple[_Curve, ...]

    @property
    def truth(self) -> float:
        """The tested quantity's true value, on the scale of its test."""
        return self._curves[0].information.truth

    def summary(self) -> pd.DataFrame:
        """`schedule, n, events, power, mc_error, large_sample, replicates, failed`, for each size tried.

        `events` is the expected number, and `large_sample` the power from the information. Where
        `replicates` is 0, that is the `power` too.
        """
        return pd.DataFrame(curve.row(n) for curve in self._curves for n in sorted(curve.counts))

    def sample_size(self) -> pd.DataFrame:
        """Each schedule's row for the target, and `n_lower, n_upper`: a 95% Monte Carlo interval for `n`."""
        if self.target is None:
            raise ModelError("No sample size was asked for. Call power with target=, such as 0.8.")
        return pd.DataFrame(
            curve.row(curve.size[0]) | {"n_lower": curve.size[1], "n_upper": curve.size[2]}
            for curve in self._curves
            if curve.size
        )

    @property
    def notes(self) -> list[str]:
        notes = []
        for curve in self._curves:
            which = f" ({curve.name})" * (len(self._curves) > 1)
            if failures := curve.information.failures:
                notes.append(f"The information{which} leaves out {failures} large cohorts whose fit failed.")
            for n, count in sorted(curve.counts.items()):
                if count and count.failures:
                    notes.append(
                        f"With {n:,} subjects{which}, {count.failures.total():,} of {count.replicates:,} "
                        f"fits failed and count as not significant. {count.failures.most_common(1)[0][0]}"
                    )
        return notes

    def plot(self) -> "Figure":
        """Power against the number of subjects: lines from the information, and points by simulation."""
        from jmjax.plots.canvas import draw
        from jmjax.plots.power import power_curves

        needed = max((curve.size[0] for curve in self._curves if curve.size), default=0)
        end = max(1.1 * self.summary()["n"].max(), 1.5 * needed)
        lines = pd.DataFrame(
            {"schedule": curve.name, "n": n, "power": curve.information.power(n, self.alpha)[0]}
            for curve in self._curves
            for n in np.linspace(0, end, 200)
        )
        simulated = pd.DataFrame(
            [
                (c.name, n, own.power, *own.interval())
                for c in self._curves
                for n, own in c.counts.items()
                if own
            ],
            columns=["schedule", "n", "power", "lower", "upper"],
        )
        return draw(power_curves(lines, simulated, self.target, self.test), width=4.6)

    def __repr__(self) -> str:
        heading = [f"Power for {self.test}", f"  True value {self.truth:.4g}, two-sided level {self.alpha:g}"]
        sections = [heading, _lines(self.summary())]
        if self.target is not None and len(sizes := self.sample_size()):
            columns = ["schedule", "n", "n_lower", "n_upper", "events"]
            sections.append([f"Subjects for a power of {self.target:g}", *_lines(sizes[columns])])
        return report.join([*sections, *map(report.wrap, self.notes)])


def _lines(table: pd.DataFrame) -> list[str]:
    whole: Any = dict.fromkeys(("events", "n_lower", "n_upper"), "{:.0f}".format)
    text = table.to_string(index=False, formatters=whole, float_format="{:.3f}".format)
    return [f"  {line}" for line in text.splitlines()]
