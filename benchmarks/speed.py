"""Time jmjax beside other packages, and print each speed target with what was measured, as Markdown."""

import argparse
import compileall
import json
import os
import shutil
import sys
import time
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.bench import REPOSITORY, Bench, MeasurementError, Skipped
from benchmarks.machine import describe
from benchmarks.report import Section, markdown
from benchmarks.sections import markers, models, nafld, pbc, peers, scaling, untuned

SECTIONS = {
    "pbc": pbc.measure,
    "nafld": nafld.measure,
    "scaling": scaling.measure,
    "markers": markers.measure,
    "untuned": untuned.measure,
    "models": models.measure,
    "peers": peers.measure,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, metavar="DIR", help="real cohorts, as STUDY_visits.csv and STUDY_subjects.csv")
    add("--only", nargs="+", choices=SECTIONS, metavar="SECTION", help=f"any of {', '.join(SECTIONS)}")
    add("--json", type=Path, metavar="FILE", help="also write every run's figures here")
    add("--repeats", type=int, default=3, metavar="N", help="runs behind each median (default: 3)")
    add("--timeout", type=float, default=600, metavar="SECONDS", help="for each process (default: 600)")
    add("--stan-iterations", type=int, default=2000, metavar="N", help="0 skips rstanarm (default: 2000)")
    add("--jmstate-python", default=sys.executable, metavar="PATH", help="a Python that has jmstate")
    options = parser.parse_args()
    if options.repeats < 1 or options.timeout <= 0 or options.stan_iterations < 0:
        parser.error("--repeats and --timeout must be above 0, and --stan-iterations at least 0")
    for folder in (options.data, options.json and options.json.parent):
        if folder and not folder.is_dir():
            parser.error(f"{folder} is not a folder")
    if not (python := shutil.which(options.jmstate_python)):
        parser.error(f"{options.jmstate_python} is not a program")
    # Following the link would lead out of its virtual environment.
    options.jmstate_python = os.path.abspath(python)
    return options


def measure(name: str, bench: Bench) -> Section:
    print(f"{name} ...", end=" ", file=sys.stderr, flush=True)
    start = time.perf_counter()
    try:
        return SECTIONS[name](bench)
    except Skipped as reason:
        return Section(notes=[f"Skipped: {reason}."])
    except MeasurementError as error:
        return Section(notes=[f"**Failed**: {error}"], failed=True)
    finally:
        print(f"{time.perf_counter() - start:.0f} s", file=sys.stderr)


def main() -> int:
    """A missed target is a result; only a failure to measure gives a non-zero status."""
    options = parse_arguments()
    # An installed package has its bytecode, which a checkout may lack.
    compileall.compile_dir(REPOSITORY / "jmjax", quiet=2)
    with TemporaryDirectory(prefix="jmjax-speed-") as scratch:
        bench = Bench(
            Path(scratch),
            options.data,
            options.repeats,
            options.timeout,
            options.stan_iterations,
            options.jmstate_python,
        )
        machine = describe(bench)
        sections = {name: measure(name, bench) for name in SECTIONS if name in (options.only or SECTIONS)}
    print(markdown(machine, sections))
    if options.json:
        figures = {name: asdict(section) for name, section in sections.items()}
        options.json.write_text(json.dumps({"machine": machine, "sections": figures}, indent=1) + "\n")
    return int(any(section.failed for section in sections.values()))


if __name__ == "__main__":
    sys.exit(main())
