"""Time the model of each recovery study at two sizes, through Python and the command line."""

import argparse
import sys
import tomllib
from functools import partial
from pathlib import Path

from benchmarks import command
from benchmarks.bench import Bench
from benchmarks.cohorts import Cohort
from benchmarks.machine import describe
from benchmarks.models import Model
from benchmarks.packages import jmjax_calls, jmjax_process
from benchmarks.recovery import CONFIGS, simulate
from benchmarks.report import Section, figure, seconds
from jmjax.cli.studying import read_study

PLAIN = "weibull"
CALLS = ("Python, first", "Python, repeat", "Command, first", "Command, repeat")


def fitted_model(config: Path) -> Model:
    model = tomllib.loads(config.read_text())
    return next((method["model"] for method in model.pop("study").get("methods", {}).values()), model)


def cohort(bench: Bench, config: Path, subjects: int, index: int) -> Path:
    visits, people, tables = simulate({"seed": 0, **read_study(config)[0], "n": subjects}, index)
    folder = bench.write(Cohort(people[:0] if visits is None else visits, people))
    (folder / "tables").mkdir()
    for name, table in tables.items():
        table.to_csv(folder / "tables" / f"{name}.csv", index=False)
    return folder


def timed(config: Path, subjects: int, with_command: bool, bench: Bench) -> Section:
    """A first call has no cache. A repeat is of another cohort, with the cache that the first one left."""
    model, cache = fitted_model(config), bench.new_folder()
    cohorts = [cohort(bench, config, subjects, index) for index in range(2)]
    times = jmjax_calls(bench, model, *cohorts)["call_seconds"]
    times += [jmjax_process(bench, model, own, cache) for own in cohorts if with_command]
    return Section(runs=dict(zip(CALLS, times, strict=False)))


def at_size(names: list[str], subjects: int, with_command: bool, bench: Bench) -> Section:
    section = Section()
    for name in dict.fromkeys([PLAIN, *names]):
        own = command.measure(name, partial(timed, CONFIGS / f"{name}.toml", subjects, with_command), bench)
        section.runs[name] = own.runs
        row = {"Model": name} | {call: seconds(time) for call, time in own.runs.items()}
        if own.runs and section.runs[PLAIN]:
            row["Repeat, over the plain model's"] = figure(own.runs[CALLS[1]] / section.runs[PLAIN][CALLS[1]])
        print(*row.values(), *own.notes, sep="; ", file=sys.stderr)
        section.rows.append(row)
        section.notes += [f"{name}: {note}" for note in own.notes]
        section.failed |= own.failed
    return section


def main() -> int:
    names = sorted(path.stem for path in CONFIGS.glob("*.toml"))
    parser = argparse.ArgumentParser(prog="python -m benchmarks.features", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=names, default=names, metavar="NAME", help=", ".join(names))
    add("--subjects", nargs="+", type=int, default=[300, 30_000], metavar="N")
    add("--without-command", action="store_true", help="time Python alone")
    options = command.parse(parser, repeats=1, timeout=1800)
    with command.open_bench(options) as bench:
        machine = describe(bench, {})
        sections = {
            f"{size:,} subjects": at_size(options.only, size, not options.without_command, bench)
            for size in options.subjects
        }
    return command.finish("Features", machine, sections, options.json)


if __name__ == "__main__":
    sys.exit(main())
