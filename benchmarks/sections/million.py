"""A million subjects and ten million visits from Parquet, beside a tenth of them."""

import json
import sys
from pathlib import Path

from benchmarks import biobank
from benchmarks.bench import Bench, Result, can_pin
from benchmarks.models import Model
from benchmarks.report import Section, Target, figure, seconds, verdict
from jmjax.runtime.threads import cores

SMALL, LARGE = 100_000, 1_000_000
TIME_RATIO_TARGET = 12
MEMORY_TARGET_GIB = 4
# From `python -m benchmarks.speed --only nafld`.
JM_ON_NAFLD = 52.9
TWO_CORES_TARGET = 1.7
# A fit that is allowed this share of its peak memory should be refused.
TOO_LITTLE = 0.75


def fit(bench: Bench, model: Model, folder: Path, *more: str, one_core: bool = False) -> Result:
    """The run with the median time. Each is a process of its own, with no compile cache."""
    worker = [sys.executable, "-m", "benchmarks.workers.large"]
    runs = [
        bench.ask(worker, json.dumps(model), folder, *more, one_core=one_core) for _ in range(bench.repeats)
    ]
    return sorted(runs, key=lambda run: run["seconds"])[len(runs) // 2]


def measure(bench: Bench) -> Section:
    section, model = Section(), biobank.model()
    for size in (SMALL, LARGE):
        folder = bench.new_folder()
        visits = biobank.write(folder, size)
        run = section.runs[str(size)] = fit(bench, model, folder, "predict")
        section.rows.append({"Subjects": f"{size:,}", "Visits": f"{visits:,}"} | _cells(run))
    small, large = section.runs[str(SMALL)], section.runs[str(LARGE)]
    work = f"{LARGE:,} subjects"
    section.targets = [
        at_most(work, large["seconds"], f"{SMALL:,} subjects", small["seconds"], TIME_RATIO_TARGET),
        at_most(work, large["seconds"], "JM on NAFLD", JM_ON_NAFLD, 2),
        _memory(f"{work}, peak memory", large),
        _memory(f"{work}, peak memory with prediction", large["predict_risk"]),
    ]
    if can_pin() and cores() > 1:
        alone = section.runs["one core"] = fit(bench, model, folder, one_core=True)
        gain = alone["seconds"] / large["seconds"]
        section.targets.append(
            Target(
                f"{work}, {cores()} cores",
                seconds(large["seconds"]),
                f"one core {seconds(alone['seconds'])}",
                f"{figure(gain)}x",
                f"at least {TWO_CORES_TARGET}x with two",
                verdict(gain >= TWO_CORES_TARGET),
            )
        )
    allowed = TOO_LITTLE * large["peak_bytes"] / 2**30
    short = section.runs["too little memory"] = fit(bench, model, folder, f"memory={allowed:.2f}")
    section.notes = [
        "One marker and two competing Weibull hazards, with text ids. Each call reads the files and "
        "compiles. A fit gives standard errors; risks are from year 3 to year 5, with intervals. Memory is "
        "the process's largest resident size so far.",
        f"Allowed {allowed:.2f} GiB, the larger fit ends at {_gib(short)}"
        + (f" with: {short['refusal']}" if "refusal" in short else ", and is **not refused**."),
    ]
    return section


def at_most(work: str, took: float, beside: str, other: float, most: float) -> Target:
    ratio, wanted = took / other, f"at most {most:g}x"
    return Target(
        work, seconds(took), f"{beside} {seconds(other)}", f"{figure(ratio)}x", wanted, verdict(ratio <= most)
    )


def _gib(run: Result) -> str:
    return f"{run['peak_bytes'] / 2**30:.2f} GiB"


def _memory(work: str, run: Result) -> Target:
    met = run["peak_bytes"] < MEMORY_TARGET_GIB * 2**30
    return Target(work, _gib(run), "", _gib(run), f"under {MEMORY_TARGET_GIB} GiB", verdict(met))


def _cells(run: Result) -> dict[str, str]:
    truth, risks = biobank.truth(), run["predict_risk"]
    gaps = [
        abs(value - truth[part, term]) / se
        for part, term, value, se in run["summary"]
        if (part, term) in truth
    ]
    return {
        "`fit`": f"{seconds(run['seconds'])}, {_gib(run)}",
        "Largest gap from the truth": f"{max(gaps):.1f} standard errors",
        "`random_effects`": seconds(run["random_effects"]["seconds"]),
        "`predict_risk`": f"{risks['rows']:,} risks, {seconds(risks['seconds'])}, {_gib(risks)}",
    }
