"""Fifty markers with a full covariance, two hundred with common factors, and a horseshoe among fifty."""

import itertools
import json
import sys
from statistics import NormalDist
from typing import Any

import numpy as np

from benchmarks import factors
from benchmarks.bench import Bench, Result
from benchmarks.cohorts import simulate, true_parameters
from benchmarks.models import simulated_lines
from benchmarks.packages import jmjax_gradient
from benchmarks.report import Section, Target, figure, seconds, verdict
from benchmarks.sections.million import at_most

SUBJECTS, FEW, MANY = 10_000, 50, 200
GRADIENT_SUBJECTS = 2048
TIME_RATIO_TARGET, CHOLESKY_RATIO_TARGET = 5, 2
FACTOR = {"covariance": "factor", "rank": factors.RANK}
HORSESHOE = {"priors": {"death": {"value(*)": "Horseshoe()"}}}


def fit(bench: Bench, section: Section, name: str, markers: int, calls: int, **options: Any) -> Result:
    """In a process of its own with no compile cache. It adds the fit's row."""
    model, sparse = simulated_lines(markers) | options, "priors" in options
    worker = [sys.executable, "-m", "benchmarks.workers.wide"]
    run = section.runs[name] = bench.ask(worker, json.dumps(model), SUBJECTS, calls, *["sparse"] * sparse)
    truth = factors.true_associations(markers, sparse)
    run["truth"] = list(truth.values())
    estimates, errors = ([run["associations"][t][key] for t in truth] for key in ("estimate", "std_error"))
    gaps = abs(np.subtract(estimates, run["truth"])) / errors
    run["largest_gap"], run["chosen"] = gaps.max(), (np.abs(estimates) > 1.96 * np.array(errors)).tolist()
    section.rows.append(
        {
            "Model": name,
            "Parameters": f"{run['parameters']:,}",
            "First fit": seconds(run["calls"][0]["seconds"]),
            "Next fit": seconds(run["calls"][-1]["seconds"]) if calls > 1 else "",
            "Peak memory": f"{run['calls'][0]['peak_bytes'] / 2**30:.2f} GiB",
            "Associations covered": f"{(gaps < 1.96).sum()} of {markers}",
            "Correlations covered": f"{run['correlations_covered']:.1%}",
        }
    )
    return run


def recovery(name: str, run: Result) -> Target:
    """A correct fit passes this limit once in a hundred cohorts."""
    limit, gap = NormalDist().inv_cdf(1 - 0.005 / len(run["truth"])), run["largest_gap"]
    measured, wanted = f"largest gap {gap:.1f} standard errors", f"converges; under {limit:.1f}"
    return Target(name, seconds(run["calls"][0]["seconds"]), "", measured, wanted, verdict(gap < limit))


def gradient(bench: Bench) -> Target:
    """Both on one core. A subject's cost does not depend on how many there are."""
    cohort = bench.write(simulate(GRADIENT_SUBJECTS, FEW))
    ours = jmjax_gradient(bench, simulated_lines(FEW), cohort, true_parameters(FEW))["gradient_seconds"]
    worker = [sys.executable, "-m", "benchmarks.workers.cholesky"]
    ours, plain = ours / GRADIENT_SUBJECTS, bench.ask(worker, 2 * FEW, one_core=True)["seconds"]
    return Target(
        f"{FEW} markers, gradient per subject",
        f"{figure(ours * 1e6)} µs",
        f"Cholesky and inverse {figure(plain * 1e6)} µs",
        f"{figure(ours / plain)}x",
        f"at most {CHOLESKY_RATIO_TARGET}x",
        verdict(ours / plain <= CHOLESKY_RATIO_TARGET),
    )


def measure(bench: Bench) -> Section:
    section, name = Section(), f"{FEW} markers, full covariance"
    section.targets.append(recovery(name, fit(bench, section, name, FEW, 1)))
    section.targets.append(gradient(bench))

    names = [f"{markers} markers, rank {factors.RANK}" for markers in (FEW, MANY)]
    few, many = (
        fit(bench, section, names[0], FEW, 2, **FACTOR),
        fit(bench, section, names[1], MANY, 2, **FACTOR),
    )
    section.targets.append(recovery(names[1], many))
    spans = {"to_optimum": "to the optimum", "seconds": "with standard errors"}
    for (key, span), (call, which) in itertools.product(spans.items(), enumerate(("first fit", "next fit"))):
        took, beside = many["calls"][call][key], few["calls"][call][key]
        work = f"{names[1]}, {which}, {span}"
        section.targets.append(at_most(work, took, f"{FEW} markers", beside, TIME_RATIO_TARGET))

    name = f"{names[0]}, horseshoe"
    run = fit(bench, section, name, FEW, 1, **FACTOR, **HORSESHOE)
    chosen, real = np.array(run["chosen"]), np.array(run["truth"]) != 0
    measured = f"{chosen[real].sum()} of {real.sum()} real, {chosen[~real].sum()} of {(~real).sum()} null"
    took = seconds(run["calls"][0]["seconds"])
    section.targets.append(
        Target(name, took, "", measured, "selects the real ones only", verdict((chosen == real).all()))
    )
    section.notes = [
        f"{SUBJECTS:,} subjects with about 6 visits each, a random intercept and slope in each marker, and a "
        "Weibull hazard on every marker's current value. Times include standard errors, and a first fit's "
        "include compiling. A term is covered if its 95% interval holds the truth, and selected if that "
        "leaves out zero."
    ]
    return section
