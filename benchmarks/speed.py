"""Time jmjax beside other packages, and print each speed target with what was measured, as Markdown."""

import argparse
import os
import shutil
import sys

from benchmarks import command
from benchmarks.machine import describe
from benchmarks.packages import jmstate_version, r_versions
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
    add("--only", nargs="+", choices=SECTIONS, metavar="SECTION", help=f"any of {', '.join(SECTIONS)}")
    add("--jmstate-python", default=sys.executable, metavar="PATH", help="a Python that has jmstate")
    options = command.parse(parser, repeats=3, timeout=600)
    if not (python := shutil.which(options.jmstate_python)):
        parser.error(f"{options.jmstate_python} is not a program")
    # Following the link would lead out of its virtual environment.
    options.jmstate_python = os.path.abspath(python)
    return options


def main() -> int:
    options = parse_arguments()
    with command.open_bench(options, options.jmstate_python) as bench:
        machine = describe(bench, r_versions("JM", "rstanarm") | {"jmstate": jmstate_version(bench)})
        chosen = [name for name in SECTIONS if name in (options.only or SECTIONS)]
        sections = {name: command.measure(name, SECTIONS[name], bench) for name in chosen}
    return command.finish("Speed", machine, sections, options.json)


if __name__ == "__main__":
    sys.exit(main())
