"""Time the recovery study as a whole process, beside JM looped over its cohorts on every core."""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor

from benchmarks import command
from benchmarks.bench import Bench, Result
from benchmarks.cohorts import Cohort
from benchmarks.machine import describe
from benchmarks.models import OneMarker
from benchmarks.packages import jm_calls, r_version, r_versions
from benchmarks.recovery import CONFIGS, simulate
from benchmarks.report import ABSENT, Section, Target, figure, seconds, verdict
from jmjax import load_study
from jmjax.cli.studying import read_study
from jmjax.runtime.threads import cores

CONFIG = CONFIGS / "weibull.toml"
IN_R = OneMarker("y", "y ~ year", "Surv(years, status) ~ age + drug", lme_optimiser="optim")
JM_FITS_A_CORE = 6
TARGET, MOST_GROWTH = 50, 1.1


def run_jmjax(bench: Bench, replicates: int) -> Result:
    """With an empty compile cache, simulating and writing every file."""
    out = bench.new_folder()
    arguments = ["study", CONFIG, "--out", out, "--replicates", replicates, "--workers", cores()]
    run = bench.ask([sys.executable, "-m", "benchmarks.workers.study"], *arguments, cache=bench.new_folder())
    return run | {"replicates": replicates, "fits": replicates - len(load_study(out).failures())}


def jm_rate(bench: Bench, settings: Result) -> float | None:
    """Fits a second, from an R process on each core. Neither starting R nor simulating is counted."""
    if not r_version("JM"):
        return None
    cohorts = [bench.write(Cohort(*simulate(settings, k)[:2])) for k in range(JM_FITS_A_CORE * cores())]
    with ThreadPoolExecutor(cores()) as pool:
        runs = list(pool.map(lambda k: jm_calls(bench, IN_R, *cohorts[k :: cores()]), range(cores())))
    return sum(len(run["call_seconds"]) / sum(run["call_seconds"]) for run in runs if run)


def measure(bench: Bench) -> Section:
    settings = read_study(CONFIG)[0]
    short, whole = (run_jmjax(bench, settings["replicates"] // part) for part in (5, 1))
    ours, theirs = whole["fits"] / whole["process_seconds"], jm_rate(bench, settings)
    beside = (f"JM {ABSENT}", "", f"at least {TARGET}x", "not measured")
    if theirs:
        ratio = ours / theirs
        beside = (f"JM {figure(theirs)}", f"{figure(ratio)}x", beside[2], verdict(ratio >= TARGET))
    peaks = [run["main"] + run["worker"] * cores() * (cores() > 1) for run in (whole, short)]
    growth = peaks[0] / peaks[1]
    memory = (*(f"{peak:,.0f} MiB" for peak in peaks), f"{growth:.2f}x", f"under {MOST_GROWTH}x")
    targets = [
        Target("Fits a second", figure(ours), *beside),
        Target("Peak memory, beside a fifth of the replicates", *memory, verdict(growth < MOST_GROWTH)),
    ]
    rows = [
        {
            "Replicates": f"{run['replicates']:,}",
            "Fits": f"{run['fits']:,}",
            "Whole process": seconds(run["process_seconds"]),
            "Main process": f"{run['main']:,.0f} MiB",
            "Largest worker": f"{run['worker']:,.0f} MiB",
        }
        for run in (short, whole)
    ]
    return Section(targets, rows, runs={"short": short, "whole": whole, "jm_fits_a_second": theirs})


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.study", description=__doc__)
    parser.add_argument(
        "--timeout", type=float, default=600, metavar="SECONDS", help="a process (default: 600)"
    )
    parser.set_defaults(data=None, repeats=1, stan_iterations=0)
    with command.open_bench(parser.parse_args()) as bench:
        machine = describe(bench, r_versions("JM"))
        sections = {"study": command.measure("study", measure, bench)}
    return command.finish("A simulation study", machine, sections, None)


if __name__ == "__main__":
    sys.exit(main())
