"""Time jmjax on large cohorts and models, and print each target with what was measured, as Markdown."""

import argparse
import sys
from importlib import import_module

from benchmarks import command
from benchmarks.machine import describe
from benchmarks.packages import r_versions

# Each is a module of `benchmarks.sections`, with a function `measure`.
SECTIONS = [
    "million",
    "long_histories",
    "wide",
    "precision",
    "processes",
    "recurrent_types",
    "large_sample",
]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=SECTIONS, metavar="SECTION", help=f"any of {', '.join(SECTIONS)}")
    return command.parse(parser, repeats=1, timeout=3600)


def main() -> int:
    options = parse_arguments()
    chosen = [name for name in SECTIONS if name in (options.only or SECTIONS)]
    with command.open_bench(options) as bench:
        machine = describe(bench, r_versions("JM"))
        sections = {
            name: command.measure(name, import_module(f"benchmarks.sections.{name}").measure, bench)
            for name in chosen
        }
    return command.finish("Scale", machine, sections, options.json)


if __name__ == "__main__":
    sys.exit(main())
