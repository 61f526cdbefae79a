"""The time and memory of `sample()` on cohorts and models that it was not tuned to, as a Markdown table."""

import argparse
import sys
from collections.abc import Callable
from functools import partial

from benchmarks import command
from benchmarks.bench import Bench
from benchmarks.cohorts import Cohort, simulate
from benchmarks.machine import describe
from benchmarks.models import UNTUNED, Model, pbc_binary_slopes, simulated_lines
from benchmarks.packages import jmjax_process, jmjax_samples
from benchmarks.report import Section, figure, seconds

CASES: dict[str, tuple[Model, Callable[[Bench], Cohort]]] = {
    **{study: (case.model, partial(Bench.read, study=study)) for study, case in UNTUNED.items()},
    "pbc_binary_slopes": (pbc_binary_slopes(), partial(Bench.read, study="pbc")),
    "10000_subjects": (simulated_lines(1), lambda _: simulate(10_000)),
    "100000_subjects": (simulated_lines(1), lambda _: simulate(100_000)),
    "20_markers": (simulated_lines(20), lambda _: simulate(1000, 20)),
}


def measure(name: str, bench: Bench) -> Section:
    model, cohort = CASES[name][0], CASES[name][1](bench)
    # The quick cases are also timed on a second call, and through the command line.
    folder, small = bench.write(cohort), name in UNTUNED
    run = jmjax_samples(bench, model, folder, *range(1, 2 + small))
    row = {
        "Case": name,
        "Subjects": f"{len(cohort.subjects):,}",
        "First call": seconds(run["call_seconds"][0]),
    }
    if small:
        cache = bench.new_folder()
        processes = [jmjax_process(bench, model, folder, cache, "sample", "--seed=1") for _ in range(2)]
        row["Second call"] = seconds(run["call_seconds"][1])
        row |= {"Command, empty cache": seconds(processes[0]), "Filled cache": seconds(processes[1])}
    row |= {
        "ESS": figure(min(run["ess_bulk"].values())),
        "Peak memory": f"{run['peak_bytes'] / 2**30:.2f} GiB",
    }
    return Section(rows=[row], runs={name: run})


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sampling_range", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, metavar="CASE", help=", ".join(CASES))
    options = command.parse(parser, repeats=1, timeout=3600)
    with command.open_bench(options) as bench:
        machine = describe(bench, {})
        cases = [command.measure(name, partial(measure, name), bench) for name in options.only or CASES]
    together = Section(
        rows=[row for case in cases for row in case.rows],
        notes=[note for case in cases for note in case.notes],
        runs={name: run for case in cases for name, run in case.runs.items()},
        failed=any(case.failed for case in cases),
    )
    return command.finish("Sampling", machine, {"Other cohorts and models": together}, options.json)


if __name__ == "__main__":
    sys.exit(main())
