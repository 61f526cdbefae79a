"""Time a search for latent classes beside lcmm's, and print the target with what was measured."""

import argparse
import sys
from statistics import median

from benchmarks import command
from benchmarks.bench import WORKERS, Bench
from benchmarks.cohorts import Cohort
from benchmarks.machine import describe
from benchmarks.packages import jmjax_calls, jmjax_process, r_version, r_versions
from benchmarks.report import Section, against_jm, seconds

STARTS, TARGET = 30, 10
MODEL = {
    "time": "year",
    "classes": 2,
    "markers": {"ist": {"formula": "ist ~ year + cep + (year | id)"}},
    "events": {"dementia": {"formula": "Surv(years, status) ~ cep + male", "baseline": "weibull"}},
}


def measure(bench: Bench) -> Section:
    visits, subjects = bench.read("paquid")
    visits = visits.merge(subjects, on="id").query("ist >= 0 and years > 0 and year <= years")[visits.columns]
    subjects = subjects[subjects["id"].isin(visits["id"])]
    cohort, searched = bench.write(Cohort(visits, subjects)), MODEL | {"fit": {"starts": STARTS}}
    caches = [bench.new_folder() for _ in range(bench.repeats)]
    cold, warm = ([jmjax_process(bench, searched, cohort, cache) for cache in caches] for _ in range(2))
    calls = jmjax_calls(bench, MODEL, cohort, cohort)
    notes = [
        f"{len(subjects):,} subjects. With the default starts, a second call takes "
        f"{seconds(calls['call_seconds'][-1])} and the log-likelihood is {calls['log_likelihood']:.3f}."
    ]
    peer = bench.ask(["Rscript", WORKERS / "lcmm.R"], STARTS, cohort) if r_version("lcmm") else None
    if peer:
        notes.append(f"lcmm ran once ({peer['method']}), and reached {peer['log_likelihood']:.3f}.")
    theirs = peer["process_seconds"] if peer else None
    targets = [
        against_jm(f"{STARTS} starts, whole process, {cache} cache", median(own), theirs, TARGET, "lcmm")
        for cache, own in (("empty", cold), ("filled", warm))
    ]
    return Section(targets=targets, notes=notes, runs={"jmjax": [cold, warm, calls], "lcmm": peer})


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.classes", description=__doc__)
    options = command.parse(parser, repeats=3, timeout=600)
    with command.open_bench(options) as bench:
        machine = describe(bench, r_versions("lcmm"))
        section = command.measure("paquid", measure, bench)
    return command.finish("Latent classes", machine, {"paquid": section}, options.json)


if __name__ == "__main__":
    sys.exit(main())
