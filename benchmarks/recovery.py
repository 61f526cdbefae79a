"""Run every study in configs/recovery, and hold the default fit to one bar for bias and coverage."""

import argparse
import sys
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks import command
from benchmarks.bench import REPOSITORY
from benchmarks.report import Section, Target, verdict
from jmjax import run_study
from jmjax.cli.studying import read_study
from jmjax.data.curved import smooth_terms
from jmjax.data.design import freeze
from jmjax.study.plan import SIMULATION_OPTIONS

CONFIGS = REPOSITORY / "configs" / "recovery"
MEAN_COVERAGE, LEAST_COVERAGE, MOST_BIAS = (0.935, 0.965), 0.90, 0.3
LEAST_REPLICATES, LEAST_EVENTS = 300, 200


def simulate(
    settings: dict[str, Any], index: int
) -> tuple[pd.DataFrame, pd.DataFrame, dict[str, pd.DataFrame]]:
    """One replicate's tables."""
    options = {name: settings[name] for name in SIMULATION_OPTIONS if name in settings}
    return settings["model"].simulate(settings["parameters"], **options, seed=(settings["seed"], index))


def cohort_facts(settings: dict[str, Any]) -> tuple[list[tuple[str, str]], list[int]]:
    """The terms that are judged, and each replicate's number of events."""
    model, events = settings["model"], []
    for index in range(settings["replicates"]):
        dataset = freeze(model.spec, *simulate(settings, index))
        events.append(sum(risk.count for risk in dataset.events))
    layout = dataset.design.whole.layout
    fixed = [
        name
        for name, kind in zip(layout.names, layout.kinds, strict=True)
        if name[0] in model.spec.predictors and kind not in ("scale", "shape")
    ]
    shrunk = {layout.names[k] for term in smooth_terms(layout) for k in term.penalised}
    fixed = [name for name in fixed if name not in shrunk]
    fixed += [(e.name, column.name) for e in layout.events for column in e.columns if not column.penalised]
    fixed += [(event.cure_part, column.name) for event in layout.events for column in event.cure_columns]
    fixed += [layout.names[k] for pairs in layout.error_pairs.values() for k in pairs]
    if "methods" not in settings:
        # Another model's components are not these.
        fixed += [
            name for name in layout.names if name[0] == "class" or name[1].startswith(("shift(", "skew("))
        ]
    fixed += [name for name in layout.names if name[0] in ("state", "switching")]
    return fixed, events


def judge(name: str, summary: pd.DataFrame, judged: list[tuple[str, str]], events: list[int]) -> Section:
    """A fit that failed, or gave no interval, is a miss."""
    table = summary.set_index(["part", "term"])
    coverage = (table["coverage"] * table["intervals"]).fillna(0) / len(events)
    bias = table["bias"] / table["empirical_se"]
    mean, least, most = coverage[judged].mean(), coverage[judged].min(), bias[judged].abs().max(skipna=False)
    low, high = MEAN_COVERAGE
    checks = [
        ("mean coverage", f"{mean:.1%}", f"{low:.1%} to {high:.1%}", low <= mean <= high),
        ("least coverage", f"{least:.1%}", f"at least {LEAST_COVERAGE:.0%}", least >= LEAST_COVERAGE),
        ("largest bias, in empirical SEs", f"{most:.3f}", f"under {MOST_BIAS}", most < MOST_BIAS),
        ("replicates", f"{len(events):,}", f"at least {LEAST_REPLICATES}", len(events) >= LEAST_REPLICATES),
        ("fewest events", str(min(events)), f"at least {LEAST_EVENTS}", min(events) >= LEAST_EVENTS),
    ]
    rows = [
        {
            "Term": f"{part}: {term}",
            "Judged": "yes" if (part, term) in judged else "no",
            "Truth": f"{row['truth']:g}",
            "Mean": f"{row['mean']:.4g}",
            "Bias / empirical SE": f"{bias[part, term]:.3f}",
            "Model SE / empirical SE": f"{row['model_se'] / row['empirical_se']:.3f}",
            "Coverage": f"{coverage[part, term]:.1%}",
        }
        for (part, term), row in table.iterrows()
    ]
    targets = [
        Target(f"{name}: {what}", "", "", found, bar, verdict(met)) for what, found, bar, met in checks
    ]
    note = f"{table['failed'].max():,} fits failed. Cohorts have {min(events)} to {max(events)} events."
    return Section(targets, rows, [note], failed=not all(met for *_, met in checks))


def measure(config: Path, out: Path | None) -> Section:
    settings = {"seed": 0, **read_study(config)[0]}
    if settings.keys() & {"scenarios", "level"} or [*map(set, settings.get("methods", {}).values())] not in (
        [],
        [{"model"}],
    ):
        sys.exit(f"{config}: the bar is for one scenario, the default fit of one model, and 95% intervals.")
    summary = run_study(**settings, folder=out and out / config.stem).summary()
    return judge(config.stem, summary, *cohort_facts(settings))


def main() -> int:
    """The status is 1 if any study misses the bar."""
    configs = {path.stem: path for path in sorted(CONFIGS.glob("*.toml"))}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recovery", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=configs, metavar="NAME", help=", ".join(configs))
    parser.add_argument("--out", type=Path, metavar="DIR", help="keep each study here, and go on from it")
    options = parser.parse_args()
    sections = {name: measure(configs[name], options.out) for name in options.only or configs}
    return command.finish("Recovery", {"Configs": ", ".join(sections)}, sections, None)


if __name__ == "__main__":
    sys.exit(main())
