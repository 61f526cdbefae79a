"""The same kind of model on a large real cohort."""

from statistics import median

from benchmarks.bench import Bench
from benchmarks.cohorts import Cohort, with_positive
from benchmarks.models import NAFLD
from benchmarks.packages import jm_calls, jmjax_calls, jmjax_process
from benchmarks.report import Section, against_jm, largest_gap, last_call

SECOND_CALL_TARGET = 30
EMPTY_CACHE_TARGET = 8


def measure(bench: Bench) -> Section:
    visits, subjects = with_positive(bench.read("nafld"), "hdl")
    cohort = bench.write(Cohort(visits, subjects))
    calls = [jmjax_calls(bench, NAFLD.model, cohort, cohort) for _ in range(bench.repeats)]
    cold = [jmjax_process(bench, NAFLD.model, cohort, bench.new_folder()) for _ in range(bench.repeats)]
    jm = jm_calls(bench, NAFLD, cohort)
    notes = [f"{len(subjects):,} subjects and {len(visits):,} visits with an HDL value."]
    if jm:
        notes.append(
            "Both of JM's times are from one run, with lme's `opt = 'optim'`. The log-likelihood is "
            f"{calls[0]['log_likelihood']:.2f} for jmjax and {jm['log_likelihood']:.2f} for JM. The largest "
            f"gap between their estimates, in standard errors, is {largest_gap(calls[0], jm)}."
        )
    second = median(run["call_seconds"][-1] for run in calls)
    jm_process = jm["process_seconds"] if jm else None
    return Section(
        targets=[
            against_jm("NAFLD, second call", second, last_call([jm]), SECOND_CALL_TARGET),
            against_jm("NAFLD, whole process, empty cache", median(cold), jm_process, EMPTY_CACHE_TARGET),
        ],
        notes=notes,
        runs={"jmjax calls": calls, "jmjax empty cache": cold, "JM": jm},
    )
