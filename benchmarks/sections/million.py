"""A million subjects and ten million visits from Parquet, beside a tenth of them."""

import json
import sys
from pathlib import Path

from benchmarks import biobank
from benchmarks.bench import Bench, Result
from benchmarks.models import Model
from benchmarks.report import Section, Target, figure, seconds, verdict

SMALL, LARGE = 100_000, 1_000_000
TIME_RATIO_TARGET = 12
MEMORY_TARGET_GIB = 4
# From `python -m benchmarks.speed --only nafld`.
JM_ON_NAFLD = 48.5


def fit(bench: Bench, model: Model, folder: Path, *more: str, one_core: bool = False) -> Result:
    """The run with the median time. Each is a process of its own, with no compile cache."""
    worker = [sys.executable, "-m", "benchmarks.workers.large"]
    runs = [
        bench.ask(worker, json.dumps(model), folder, *more, one_core=one_core) for _ in range(bench.repeats)
    ]
    return sorted(runs, key=lambda run: run["seconds"])[len(runs) // 2]


def measure(bench: Bench) -> Section:
    section, truth = Section(), biobank.truth()
    for size in (SMALL, LARGE):
        folder = bench.new_folder()
        visits = biobank.write(folder, size)
        run = section.runs[str(size)] = fit(bench, biobank.model(), folder)
        gaps = [
            abs(value - truth[part, term]) / se
            for part, term, value, se in run["summary"]
            if (part, term) in truth
        ]
        section.rows.append(
            {
                "Subjects": f"{size:,}",
                "Visits": f"{visits:,}",
                "Fit": seconds(run["seconds"]),
                "Peak memory": f"{run['peak_bytes'] / 2**30:.2f} GiB",
                "Largest gap from the truth": f"{max(gaps):.1f} standard errors",
            }
        )
    small, large = section.runs[str(SMALL)], section.runs[str(LARGE)]
    work, took, peak = f"{LARGE:,} subjects", large["seconds"], large["peak_bytes"] / 2**30
    for beside, other, most in (
        (f"{SMALL:,} subjects", small["seconds"], TIME_RATIO_TARGET),
        ("JM on NAFLD", JM_ON_NAFLD, 2),
    ):
        ratio = took / other
        section.targets.append(
            Target(
                work,
                seconds(took),
                f"{beside} {seconds(other)}",
                f"{figure(ratio)}x",
                f"at most {most}x",
                verdict(ratio <= most),
            )
        )
    size, most = f"{peak:.2f} GiB", MEMORY_TARGET_GIB
    section.targets.append(
        Target(f"{work}, peak memory", size, "", size, f"under {most} GiB", verdict(peak < most))
    )
    section.notes = [
        "One marker and two competing Weibull hazards, with text ids. A fit reads the files, compiles, "
        "and gives standard errors. Memory is the process's largest resident size."
    ]
    return section
