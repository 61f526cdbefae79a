"""What the commands share: their options, the running of a section, and their output."""

import argparse
import compileall
import json
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.bench import REPOSITORY, Bench, MeasurementError, Skipped
from benchmarks.report import Section, markdown


def parse(parser: argparse.ArgumentParser, *, repeats: int, timeout: float) -> argparse.Namespace:
    """Add the common options, with these defaults, and read the command line."""
    add = parser.add_argument
    add("--data", type=Path, metavar="DIR", help="real cohorts, as STUDY_visits.csv and STUDY_subjects.csv")
    add("--json", type=Path, metavar="FILE", help="also write every run's figures here")
    add("--repeats", type=int, default=repeats, metavar="N", help=f"runs for a median (default: {repeats})")
    add("--timeout", type=float, default=timeout, metavar="SECONDS", help=f"a process (default: {timeout})")
    add("--stan-iterations", type=int, default=2000, metavar="N", help="0 skips rstanarm (default: 2000)")
    options = parser.parse_args()
    if options.repeats < 1 or options.timeout <= 0 or options.stan_iterations < 0:
        parser.error("--repeats and --timeout must be above 0, and --stan-iterations at least 0")
    check_folders(parser, options.data, options.json and options.json.parent)
    return options


def check_folders(parser: argparse.ArgumentParser, *folders: Path | None) -> None:
    for folder in folders:
        if folder and not folder.is_dir():
            parser.error(f"{folder} is not a folder")


@contextmanager
def open_bench(options: argparse.Namespace, jmstate_python: str = sys.executable) -> Iterator[Bench]:
    # An installed package has its bytecode, which a checkout may lack.
    compileall.compile_dir(REPOSITORY / "jmjax", quiet=2)
    # Workers are out of reach of signals to this process group, so unwind and end them.
    for stop in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop) == signal.SIG_DFL:
            signal.signal(stop, lambda number, _: sys.exit(128 + number))
    with TemporaryDirectory(prefix="jmjax-speed-") as scratch:
        yield Bench(
            Path(scratch),
            options.data,
            options.repeats,
            options.timeout,
            options.stan_iterations,
            jmstate_python,
        )


def measure(name: str, section: Callable[[Bench], Section], bench: Bench) -> Section:
    print(f"{name} ...", end=" ", file=sys.stderr, flush=True)
    start = time.perf_counter()
    try:
        return section(bench)
    except Skipped as reason:
        return Section(notes=[f"Skipped: {reason}."])
    except MeasurementError as error:
        return Section(notes=[f"**Failed**: {error}"], failed=True)
    finally:
        print(f"{time.perf_counter() - start:.0f} s", file=sys.stderr)


def finish(title: str, machine: dict[str, str], sections: dict[str, Section], path: Path | None) -> int:
    """The exit status. A missed target is a result; only a failure to measure gives a non-zero one."""
    print(markdown(title, machine, sections))
    if path:
        figures = {name: asdict(section) for name, section in sections.items()}
        path.write_text(json.dumps({"machine": machine, "sections": figures}, indent=1) + "\n")
    return int(any(section.failed for section in sections.values()))
