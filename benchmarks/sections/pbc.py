"""The Weibull model of the PBC trial, where start-up and compilation are most of the time."""

import shutil
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.bench import Bench
from benchmarks.cohorts import Cohort, resample, simulate
from benchmarks.models import PBC
from benchmarks.packages import jm_calls, jmjax_calls, jmjax_process
from benchmarks.report import Section, against_jm, last_call

SECOND_CALL_TARGET = 30
FILLED_CACHE_TARGET = 2
EMPTY_CACHE_TARGET = 1
OTHER_SUBJECTS = 400


def measure(bench: Bench) -> Section:
    cohort = bench.read("pbc")
    trial = bench.write(cohort)
    cache = bench.new_folder()
    jmjax_process(bench, PBC.model, bench.write(_another_cohort()), cache)
    filled = shutil.copytree(cache, bench.new_folder() / "filled")
    calls, jm_second, jm_whole, warm, cold, cache_misses = [], [], [], [], [], 0
    # The packages take turns, so that a drift in the machine's speed reaches both.
    for seed in range(bench.repeats):
        resampled = bench.write(resample(cohort, seed))
        calls.append(jmjax_calls(bench, PBC.model, trial, resampled))
        jm_second.append(jm_calls(bench, PBC, trial, resampled))
        # Restored, so that no run leaves PBC's kernels to the next; in place, as JAX's keys hold the path.
        shutil.rmtree(cache)
        shutil.copytree(filled, cache)
        warm.append(jmjax_process(bench, PBC.model, trial, cache))
        cache_misses += _file_names(cache) != _file_names(filled)
        cold.append(jmjax_process(bench, PBC.model, trial, bench.new_folder()))
        jm_whole.append(jm_calls(bench, PBC, trial))
    second = median(run["call_seconds"][-1] for run in calls)
    jm_process = median(run["process_seconds"] for run in jm_whole if run) if all(jm_whole) else None
    return Section(
        targets=[
            against_jm(
                "PBC, second call, resampled cohort", second, last_call(jm_second), SECOND_CALL_TARGET
            ),
            against_jm("PBC, whole process, filled cache", median(warm), jm_process, FILLED_CACHE_TARGET),
            against_jm("PBC, whole process, empty cache", median(cold), jm_process, EMPTY_CACHE_TARGET),
        ],
        notes=[
            "Each package fits the trial and then a resample of its subjects, a new one for each repeat; the "
            "second fit is timed, with standard errors. JM's fit is lme, coxph and jointModel at their "
            "defaults. A whole process reads the CSV files, fits and prints its report.",
            f"The cache was filled by a simulated cohort of {OTHER_SUBJECTS} subjects. With it, "
            f"{cache_misses} of {bench.repeats} runs still had something to compile.",
        ],
        runs={
            "jmjax calls": calls,
            "JM calls": jm_second,
            "jmjax filled cache": warm,
            "jmjax empty cache": cold,
            "JM process": jm_whole,
        },
    )


def _another_cohort() -> Cohort:
    visits, subjects = simulate(OTHER_SUBJECTS)
    return Cohort(visits.assign(bili=np.exp(visits["y1"])), subjects)


def _file_names(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir()}
