"""Effective draws a second from jmjax's `sample()`, beside JMbayes2 and rstanarm, as a Markdown table."""

import argparse
import math
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks import command
from benchmarks.bench import Bench, MeasurementError, Result
from benchmarks.cohorts import Cohort, subset, with_positive
from benchmarks.machine import describe
from benchmarks.models import NAFLD, Model, nafld_spline, pbc_competing, pbc_lines, pbc_mixed_types
from benchmarks.packages import jmbayes2_sample, jmjax_samples, r_versions, rstanarm_on_pbc
from benchmarks.report import ABSENT, Section, figure, seconds, verdict
from jmjax.runtime.threads import cores

PACKAGES = ("JMbayes2", "rstanarm", "jmjax")
JMBAYES2_DEFAULT_SEED = 123
NAFLD_SUBJECTS = 5000
NOTES = [
    "ESS is the smallest rank-normalised bulk ESS, and R-hat the largest, over fixed effects, residual "
    "scales, event coefficients and associations. A ratio is jmjax's ESS a second over JMbayes2's: the "
    "second call against its call, and whole process against whole process. Of repeats, each with its own "
    "seed, a row shows the one with the median ESS a second.",
    "JMbayes2's call is lme or mixed_model, coxph and jm at their defaults, but with the chains on every "
    "core, and with lme's `opt = 'optim'` on NAFLD. It includes the DIC and WAIC that jm always computes, on "
    "one core. rstanarm's is stan_jm with its B-spline baseline and a chain on each core. jmjax's second "
    "call follows one with another seed. A whole process reads the CSV files, samples and prints a summary.",
]


def _pbc(bench: Bench) -> Cohort:
    return bench.read("pbc")


def _nafld(bench: Bench) -> Cohort:
    return subset(with_positive(bench.read("nafld"), "hdl"), NAFLD_SUBJECTS, seed=0)


@dataclass(frozen=True)
class Case:
    model: Model
    second_call_target: float
    empty_cache_target: float
    cohort: Callable[[Bench], Cohort] = _pbc
    lme_optimiser: str = "nlminb"
    has_stan_driver: bool = False


CASES = {
    "pbc_spline_value": Case(pbc_lines(1, "pspline"), 10, 2, has_stan_driver=True),
    "pbc_three_markers": Case(pbc_mixed_types(), 10, 5),
    "pbc_competing_value": Case(pbc_competing(), 30, 20),
    "pbc_seven_markers": Case(pbc_lines(7, "pspline"), 30, 20),
    "nafld_5000": Case(nafld_spline(), 20, 15, _nafld, NAFLD.lme_optimiser),
}


class Speed(NamedTuple):
    seconds: float
    ess: float
    r_hat: float

    @property
    def rate(self) -> float:
        return self.ess / self.seconds


class Row(NamedTuple):
    """`run` names the process to read. `against` is the row, and `target` the ratio, to beat."""

    run: str
    whole_process: bool
    against: str | None = None
    target: float | None = None


def measure(case: Case, packages: Collection[str], bench: Bench) -> Section:
    section = _run(case, packages, bench)
    rows = {
        "JMbayes2, call": Row("JMbayes2", False),
        "JMbayes2, whole process": Row("JMbayes2", True),
        "rstanarm, call": Row("rstanarm", False),
        "jmjax, second call": Row("jmjax calls", False, "JMbayes2, call", case.second_call_target),
        "jmjax, whole process, empty cache": Row(
            "jmjax empty cache", True, "JMbayes2, whole process", case.empty_cache_target
        ),
    }
    speeds: dict[str | None, Speed] = {}
    for name, row in rows.items():
        runs = section.runs.get(row.run)
        if isinstance(runs, str):
            section.rows.append({"Timed": name, "Time": runs})
        elif runs:
            ranked = sorted((speed_of(run, row.whole_process) for run in runs), key=lambda speed: speed.rate)
            speeds[name] = ranked[(len(ranked) - 1) // 2]
            section.rows.append({"Timed": name} | cells(speeds[name], speeds.get(row.against), row.target))
    return section


def _run(case: Case, packages: Collection[str], bench: Bench) -> Section:
    """`runs` has each kind of process's answers, or the reason that there are none."""
    cohort = bench.write(case.cohort(bench))
    processes: dict[str, Callable[[int], Result | None]] = {}
    if "JMbayes2" in packages:
        processes["JMbayes2"] = lambda k: jmbayes2_sample(
            bench, case.model, cohort, JMBAYES2_DEFAULT_SEED + k, case.lme_optimiser
        )
    if "rstanarm" in packages and case.has_stan_driver and bench.stan_iterations:
        processes["rstanarm"] = lambda k: rstanarm_on_pbc(bench, cohort, "bs", cores(), seed=k + 1)
    if "jmjax" in packages:
        processes["jmjax calls"] = lambda k: jmjax_samples(bench, case.model, cohort, 2 * k + 1, 2 * k + 2)
        processes["jmjax empty cache"] = lambda k: jmjax_samples(bench, case.model, cohort, 2 * k + 1)
    section = Section(runs={name: [] for name in processes})
    # The packages take turns, so that a drift in the machine's speed reaches all.
    for repeat in range(bench.repeats):
        for name, process in processes.items():
            if isinstance(section.runs[name], str):
                continue
            try:
                run = process(repeat)
            except MeasurementError as error:
                section.runs[name], section.failed = "**failed**", True
                section.notes.append(f"**Failed** on {name}: {error}")
            else:
                section.runs[name] = [*section.runs[name], run] if run else ABSENT
    return section


def speed_of(run: Result, whole_process: bool) -> Speed:
    process = run["process_seconds"] - run.get("diagnosis_seconds", 0)
    # A term that never moved has no ESS. That counts as none, and is not passed over.
    ess = np.nan_to_num(list(run["ess_bulk"].values())).min()
    r_hat = np.max(list(run["r_hat"].values()))
    return Speed(process if whole_process else run["call_seconds"][-1], float(ess), float(r_hat))


def cells(speed: Speed, peer: Speed | None, target: float | None) -> dict[str, str]:
    shown = {
        "Time": seconds(speed.seconds),
        "ESS": figure(speed.ess),
        "R-hat": f"{speed.r_hat:.3f}",
        "ESS/s": figure(speed.rate),
    }
    if target is None:
        return shown
    wanted = f"at least {target:g}x"
    if peer is None:
        return shown | {"Ratio": "", "Target": wanted, "Result": "not measured"}
    ratio = speed.rate / peer.rate if peer.rate else math.nan
    return shown | {"Ratio": f"{figure(ratio)}x", "Target": wanted, "Result": verdict(ratio >= target)}


def _together(cases: dict[str, Section]) -> Section:
    return Section(
        rows=[{"Case": name} | row for name, case in cases.items() for row in case.rows],
        notes=[f"{name}: {note}" for name, case in cases.items() for note in case.notes] + NOTES,
        runs={name: case.runs for name, case in cases.items()},
        failed=any(case.failed for case in cases.values()),
    )


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sampling", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=CASES, metavar="CASE", help=f"any of {', '.join(CASES)}")
    add("--without", nargs="+", choices=PACKAGES, default=(), metavar="PACKAGE", help=", ".join(PACKAGES))
    options = command.parse(parser, repeats=1, timeout=3600)
    packages = [name for name in PACKAGES if name not in options.without]
    with command.open_bench(options) as bench:
        machine = describe(bench, r_versions("JMbayes2", "rstanarm", "posterior"))
        cases = {
            name: command.measure(name, partial(measure, case, packages), bench)
            for name, case in CASES.items()
            if name in (options.only or CASES)
        }
    return command.finish("Sampling", machine, {"Effective draws a second": _together(cases)}, options.json)


if __name__ == "__main__":
    sys.exit(main())
