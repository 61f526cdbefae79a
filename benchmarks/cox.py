"""Time Cox baselines beside FastJM, and print each speed target with what was measured, as Markdown."""

import argparse
import sys
from dataclasses import dataclass
from functools import partial
from statistics import median

from benchmarks import command
from benchmarks.bench import WORKERS, Bench
from benchmarks.cohorts import Cohort, with_positive
from benchmarks.machine import describe
from benchmarks.models import NAFLD, PBC, Model, OneMarker
from benchmarks.packages import jmjax_calls, jmjax_process, r_version, r_versions
from benchmarks.report import Section, against_jm, largest_gap, last_call, seconds

SECOND_CALL_TARGET = 20


@dataclass(frozen=True)
class Case:
    """A straight-line marker whose random effects act on each event. `events` gives their `status`."""

    study: str
    line: OneMarker
    covariates: str
    events: dict[str, str | int]
    empty_cache_target: float | None = None

    def model(self, association: str = "ranef") -> Model:
        terms = f"{self.covariates} + {association}({self.line.marker})"
        events = {
            name: {"formula": f"Surv(years, status == {status!r}) ~ {terms}", "baseline": "cox"}
            for name, status in self.events.items()
        }
        return self.line.model | {"events": events}


CASES = {
    "pbc_competing_ranef": Case("pbc", PBC, "age + drug", {"death": "dead", "transplant": "transplant"}),
    "nafld_ranef": Case("nafld", NAFLD, "age + male", {"death": 1}, empty_cache_target=5),
}


def measure(name: str, case: Case, bench: Bench) -> Section:
    line, model = case.line, case.model()
    visits, subjects = with_positive(bench.read(case.study), line.marker)
    cause = sum(k * (subjects["status"] == status) for k, status in enumerate(case.events.values(), 1))
    cohort = bench.write(Cohort(visits, subjects.assign(cause=cause)))
    calls = [jmjax_calls(bench, model, cohort, cohort) for _ in range(bench.repeats)]
    cold = [jmjax_process(bench, model, cohort, bench.new_folder()) for _ in range(bench.repeats)]
    by_value = jmjax_calls(bench, case.model("value"), cohort, cohort)
    notes = [
        f"{len(subjects):,} subjects. The whole process takes {seconds(median(cold))} with an empty cache. "
        f"With `value()`, which FastJM lacks, a second call takes {seconds(by_value['call_seconds'][-1])}."
    ]
    peer = None
    if r_version("FastJM"):
        formulas = (line.fixed, f"Surv(years, cause) ~ {case.covariates}", line.time, line.lme_optimiser)
        peer = bench.ask(
            ["Rscript", WORKERS / "fastjm.R"], line.marker, *formulas, ",".join(case.events), cohort
        )
        notes.append(
            f"FastJM ran once ({peer['method']}). The log-likelihood is {calls[0]['log_likelihood']:.2f} for "
            f"jmjax and {peer['log_likelihood']:.2f} for FastJM. The largest gap between their estimates, in "
            f"standard errors, is {largest_gap(calls[0], peer)}."
        )
    second = median(run["call_seconds"][-1] for run in calls)
    targets = [against_jm(f"{name}, second call", second, last_call([peer]), SECOND_CALL_TARGET, "FastJM")]
    if case.empty_cache_target:
        work, theirs = f"{name}, whole process, empty cache", peer["process_seconds"] if peer else None
        targets.append(against_jm(work, median(cold), theirs, case.empty_cache_target, "FastJM"))
    runs = {"jmjax calls": calls, "jmjax empty cache": cold, "jmjax value()": by_value, "FastJM": peer}
    return Section(targets=targets, notes=notes, runs=runs)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cox", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, metavar="CASE", help=f"any of {', '.join(CASES)}")
    options = command.parse(parser, repeats=3, timeout=600)
    with command.open_bench(options) as bench:
        machine = describe(bench, r_versions("FastJM"))
        sections = {
            name: command.measure(name, partial(measure, name, case), bench)
            for name, case in CASES.items()
            if name in (options.only or CASES)
        }
    return command.finish("Cox baselines", machine, sections, options.json)


if __name__ == "__main__":
    sys.exit(main())
