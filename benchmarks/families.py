"""For every family: a gradient's cost beside Poisson's, the likelihood on a grid, and a fit of the truth.

Each is one marker with a random intercept and slope, whose value drives a Weibull hazard.
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

import jmjax as jm
from benchmarks import command
from benchmarks.report import Section, Target, verdict
from jmjax.data.design import Dataset, freeze
from jmjax.infer.likelihood import Likelihood
from jmjax.integrate.accuracy import Accuracy
from jmjax.kernels.links import LINKS
from jmjax.runtime.progress import Progress
from jmjax.spec.integration import Integration

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import scales
from family_table import TABLE

SUBJECTS, VISITS, CHECKED = 1000, 6, 5
# The least of so many times is steady to a few per cent.
REPEATS = 60
RULE, FINE = Integration("gauss_hermite", nodes=7), Integration("gauss_hermite", nodes=31)
MOST_COST, TOLERANCE = 5, 1e-4
RANEF = {"sd(y:Intercept)": 0.7, "sd(y:year)": 0.15, "cor(y:Intercept,y:year)": 0.3}


def case(name: str) -> tuple[jm.JointModel, dict[str, dict[str, float]]]:
    """With the family's default link."""
    arguments = {key: value for key, value in TABLE[name].arguments.items() if key != "link"}
    marker = jm.Marker("y ~ year + (year | id)", name, **arguments)
    (_, location), *others = marker.distribution.roles.items()
    level = float(LINKS[location.link].apply(np.float64(TABLE[name].values[0])))
    truth = {"y": {"Intercept": level, "year": 0.1}, "ranef": RANEF}
    truth["death"] = {"Intercept": -2.6 - 0.5 * level, "value(y)": 0.5, "shape": 1.0}
    total = 0.0
    for (term, role), value in zip(others, TABLE[name].values[1:], strict=True):
        if role.link == "logit":
            truth[f"y.{term}"] = {"Intercept": float(LINKS["logit"].apply(np.float64(value)))}
        elif not role.is_known:
            truth["y"][term] = total = value + total * role.adds_to_last
    event = jm.Event("Surv(years, dead) ~ value(y)", "weibull")
    return jm.JointModel({"y": marker}, {"death": event}, time="year"), truth


def by_grid(name: str, dataset: Dataset, truth: dict[str, dict[str, float]], subject: int) -> float:
    """The family's density, which the tests check against SciPy's, summed over a grid of the effects."""
    (marker,), (first, second, weights) = dataset.markers, scales.grid(*RANEF.values())
    family, (_, row) = marker.design.family, marker.groups.rows_of(np.array([subject]))
    roles = family.roles.values()
    _, *others = (
        LINKS[p.link].apply(np.array([1.0 * v])) for p, v in zip(roles, TABLE[name].values, strict=True)
    )

    def value(t: float) -> np.ndarray:
        return truth["y"]["Intercept"] + first + (0.1 + second) * t

    y, known = marker.response[row], [each[row] for each in marker.known]
    log = sum(
        family.log_kernel(*at, *others) for at in zip(y, map(value, dataset.cohort.time[row]), strict=True)
    )
    seen = dataset.follow_up.outcomes["death"]
    event = scales.outcome(
        lambda t: truth["death"]["Intercept"] + 0.5 * value(t), seen.stop[subject], seen.status[subject]
    )
    return np.log(np.exp(log) * event @ weights) + family.log_constant(y, *known).sum()


def gradient_ms(dataset: Dataset, truth: dict[str, dict[str, float]]) -> float:
    likelihood, layout, seconds = Likelihood(dataset, Progress(False)), dataset.design.layout, []
    free = layout.from_reported(np.array(layout.flatten(truth, "")))
    while len(seconds) < REPEATS and sum(seconds[1:]) < 2:
        start = time.process_time()
        likelihood.gradients([free], Accuracy.first(likelihood.kernel, RULE))
        seconds.append(time.process_time() - start)
    return 1000 * min(seconds)


def measure(name: str) -> dict[str, float | str]:
    model, truth = case(name)
    tables = model.simulate(truth, SUBJECTS, visit_times=range(VISITS), follow_up=VISITS, seed=1)[:2]
    dataset = freeze(model.spec, *tables)
    likelihood, layout = Likelihood(dataset, Progress(False)), dataset.design.layout
    true = np.array(layout.flatten(truth, ""))
    free, cost = layout.from_reported(true), gradient_ms(dataset, truth)
    found = next(likelihood.by_subject_at([free], Accuracy.first(likelihood.kernel, FINE)))
    error = max(abs(found[k] - by_grid(name, dataset, truth, k)) for k in range(CHECKED))
    start = time.process_time()
    estimate = model.fit(*tables).estimate
    return {
        "Family": name,
        "Gradient, CPU ms": cost,
        "Error of a log-likelihood": error,
        "Fit, CPU s": time.process_time() - start,
        "Largest z from the truth": np.nanmax(abs(estimate.values - true) / estimate.variances**0.5),
    }


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.families", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=TABLE, metavar="FAMILY", default=list(TABLE))
    options, rows = parser.parse_args(), []
    for name in dict.fromkeys(["poisson", *options.only]):
        rows.append(measure(name))
        print(*rows[-1].values(), file=sys.stderr)
    table = pd.DataFrame(rows)
    table.insert(2, "Over Poisson", table["Gradient, CPU ms"] / table["Gradient, CPU ms"][0])
    cost, error = table["Over Poisson"].max(), table["Error of a log-likelihood"].max()
    targets = [
        Target(
            "dearest gradient over Poisson's",
            "",
            "",
            f"{cost:.1f}x",
            f"{MOST_COST}x",
            verdict(cost <= MOST_COST),
        ),
        Target("largest error", "", "", f"{error:.0e}", f"{TOLERANCE:.0e}", verdict(error <= TOLERANCE)),
    ]
    shown = table.map(lambda cell: cell if isinstance(cell, str) else f"{cell:.3g}").to_dict("records")
    section = Section(targets, shown, [], failed=cost > MOST_COST or error > TOLERANCE)
    return command.finish("Families", {"Cohort": f"{SUBJECTS:,} subjects"}, {"families": section}, None)


if __name__ == "__main__":
    sys.exit(main())
