"""Fit many varied and awkward cohorts, and count those that converge. The rest must say why they do not."""

import argparse
import sys
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

import jmjax as jm
from benchmarks import command
from benchmarks.report import Section, Target, verdict

TARGET, GRID = 0.99, np.linspace(0, 1, 401)


@dataclass(frozen=True)
class Shape:
    """Before their units, follow-up runs from 0 to 1 and the marker's level has a deviation of 1."""

    subjects: int = 200
    visits: int = 6
    # About this share have the event.
    events: float = 0.5
    noise: float = 0.5
    slope_sd: float = 1.0
    association: float = 0.7
    baseline: str = "weibull"
    # Times are rounded up to so many steps.
    ties: int | None = None
    # How many measurements are a hundred deviations out.
    outliers: int = 0
    time_unit: float = 1.0
    marker_unit: float = 1.0
    # Nobody with `x` of 1 has the event.
    separated: bool = False
    random: str = "t"

    @classmethod
    def drawn(cls, rng: np.random.Generator) -> "Shape":
        def spread(least: float, most: float) -> float:
            return float(np.exp(rng.uniform(np.log(least), np.log(most))))

        subjects = round(spread(50, 1000))
        return cls(
            subjects,
            int(rng.integers(3, 13)),
            spread(max(0.05, 15 / subjects), 0.9),
            spread(0.05, 1.5),
            rng.choice([0, spread(0.2, 3)], p=[0.15, 0.85]),
            rng.uniform(-1.2, 1.2),
            str(rng.choice(["weibull", "pspline", "piecewise", "cox"])),
            int(rng.choice([10, 30])) if rng.uniform() < 0.25 else None,
            int(rng.integers(1, 3)) * (rng.uniform() < 0.1),
            spread(1e-6, 1e6),
            spread(1e-4, 1e4),
        )

    def tables(self, rng: np.random.Generator) -> tuple[pd.DataFrame, pd.DataFrame]:
        n = self.subjects
        x, level, slope = (
            rng.integers(2, size=n),
            rng.normal(size=(n, 1)),
            rng.normal(0.5, self.slope_sd, (n, 1)),
        )
        rate = np.exp(0.4 * x[:, None] + self.association * (level + slope * GRID))
        accrued = (rate * GRID ** rng.uniform(0, 1)).cumsum(1) / rng.exponential(size=(n, 1))
        death = np.append(GRID, np.inf)[(accrued < np.quantile(accrued[:, -1], 1 - self.events)).sum(1)]
        death = np.where(self.separated & (x == 1), np.inf, death - rng.uniform(size=n) * GRID[1])
        leaves = np.minimum(rng.exponential(6, n), 1)
        end = np.minimum(death, leaves).clip(1e-4)
        end = np.ceil(end * self.ties) / self.ties if self.ties else end
        times = np.sort(rng.uniform(size=(n, self.visits)) * (np.arange(self.visits) > 0))
        times = times if self.visits > 1 else rng.uniform(size=(n, 1)) * end[:, None]
        who, when = np.nonzero(times < end[:, None])
        y = (level + slope * times + rng.normal(0, self.noise, times.shape))[who, when]
        y[rng.integers(len(y), size=self.outliers)] += 100 * y.std()
        visits = {"id": who, "t": times[who, when] * self.time_unit, "y": (3 + y) * self.marker_unit}
        subjects = {"id": range(n), "x": x, "time": end * self.time_unit, "dead": death <= leaves}
        return pd.DataFrame(visits), pd.DataFrame(subjects)

    def outcome(self, rng: np.random.Generator) -> str:
        """`converged`, or the first sentence of jmjax's error. Any other error is raised."""
        death = jm.Event("Surv(time, dead) ~ x + value(y)", self.baseline)
        model = jm.JointModel({"y": jm.Marker(f"y ~ t + ({self.random} | id)")}, {"death": death}, time="t")
        try:
            fit = model.fit(*self.tables(rng), progress=False, max_time=300)
        except jm.JmjaxError as error:
            return str(error).partition(". ")[0]
        summary = fit.summary().set_index(["part", "term"])
        finite = np.isfinite(summary.drop(list(fit.boundary))[["estimate", "std_error", "lower", "upper"]])
        return (
            "converged" if finite.all(axis=None) and summary["estimate"].notna().all() else "**not finite**"
        )


USUAL = Shape()
NAMED = {
    "five events": replace(USUAL, events=0.025),
    "separation": replace(USUAL, separated=True),
    "three event times": replace(USUAL, ties=3),
    "one visit each": replace(USUAL, visits=1, random="1"),
    "a marker that never varies": replace(USUAL, marker_unit=0.0),
    "outliers a hundred deviations out": replace(USUAL, outliers=3),
    "times of 1e-6": replace(USUAL, time_unit=1e-6),
    "times of 1e6": replace(USUAL, time_unit=1e6),
}


def measure(count: int, seed: int) -> Section:
    named = [
        {"Cohort": name, "Outcome": own.outcome(np.random.default_rng(seed))} for name, own in NAMED.items()
    ]
    outcomes = Counter[str]()
    for k in range(count):
        shape = Shape.drawn(rng := np.random.default_rng([seed, k]))
        outcomes[found := shape.outcome(rng)] += 1
        if found != "converged":
            print(k, shape, found, file=sys.stderr, flush=True)
    share = outcomes["converged"] / count
    target = Target(
        f"{count:,} cohorts converge", "", "", f"{share:.1%}", f"{TARGET:.0%}", verdict(share >= TARGET)
    )
    rows = [{"Cohort": f"{n:,} of the varied", "Outcome": found} for found, n in outcomes.most_common()]
    return Section([target], named + rows, failed="**not finite**" in outcomes)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hard", description=__doc__)
    parser.add_argument("--cohorts", type=int, default=1000, metavar="N")
    parser.add_argument("--seed", type=int, default=0, metavar="N")
    options = parser.parse_args()
    section = measure(options.cohorts, options.seed)
    return command.finish("Hard data", {"Seed": str(options.seed)}, {"Convergence": section}, None)


if __name__ == "__main__":
    sys.exit(main())
