"""Time and memory for ten times the subjects."""

from statistics import median

from benchmarks.bench import Bench
from benchmarks.cohorts import simulate
from benchmarks.models import simulated_lines
from benchmarks.packages import jmjax_calls
from benchmarks.report import Section, Target, figure, seconds, verdict

SMALL, LARGE = 10_000, 100_000
TIME_RATIO_TARGET = 12
MEMORY_TARGET_GIB = 2


def measure(bench: Bench) -> Section:
    section, second, peak = Section(), {}, {}
    for size in (SMALL, LARGE):
        cohort = simulate(size)
        folder = bench.write(cohort)
        runs = [jmjax_calls(bench, simulated_lines(1), folder, folder) for _ in range(bench.repeats)]
        first, second[size] = (median(run["call_seconds"][call] for run in runs) for call in (0, 1))
        peak[size] = max(run["peak_bytes"] for run in runs) / 2**30
        section.runs[str(size)] = runs
        section.rows.append(
            {
                "Subjects": f"{size:,}",
                "Visits": f"{len(cohort.visits):,}",
                "Events": f"{(cohort.subjects['status'] == 'dead').sum():,}",
                "First call": seconds(first),
                "Second call": seconds(second[size]),
                "Peak memory": f"{peak[size]:.2f} GiB",
            }
        )
    ratio = second[LARGE] / second[SMALL]
    section.targets = [
        Target(
            f"{LARGE:,} subjects, second call",
            seconds(second[LARGE]),
            f"{SMALL:,} subjects {seconds(second[SMALL])}",
            f"{figure(ratio)}x",
            f"at most {TIME_RATIO_TARGET}x",
            verdict(ratio <= TIME_RATIO_TARGET),
        ),
        Target(
            f"{LARGE:,} subjects, peak memory",
            f"{peak[LARGE]:.2f} GiB",
            f"{SMALL:,} subjects {peak[SMALL]:.2f} GiB",
            f"{peak[LARGE]:.2f} GiB",
            f"under {MEMORY_TARGET_GIB} GiB",
            verdict(peak[LARGE] < MEMORY_TARGET_GIB),
        ),
    ]
    section.notes = [
        "One simulated marker and a Weibull hazard; whole `fit()` with standard errors. Memory is the "
        "largest resident size of any run's process, its tables and compilation included."
    ]
    return section
