"""jmjax's posteriors beside long runs of JMbayes2, under its priors and under jmjax's, as Markdown."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import jmjax as jm
from benchmarks import command
from benchmarks.report import Section, verdict

CASES = ("pbc_spline_value", "pbc_three_markers", "pbc_competing_value")
TARGET = 0.25
# A Gamma distribution of this shape holds the penalty within about 1%.
HELD = 1e4
NOTES = [
    "Distance is the largest between two posterior means, in JMbayes2's posterior standard deviations, with "
    "the Monte Carlo error of both runs. Ratios are of jmjax's standard deviations to JMbayes2's.",
    "Matched priors are JMbayes2's. It centres some on separate mixed models, for which jmjax's fits stand "
    "in. The baseline has its knots and its penalty, but is cubic where JMbayes2's is quadratic.",
]


def matched_model(case: dict[str, Any], visits: pd.DataFrame) -> jm.JointModel:
    model, theirs = case["model"], case["priors"]
    priors: dict[str, dict[str, str]] = {"ranef": {"cor": theirs["ranef_correlation"]}}
    for name, marker in model["markers"].items():
        alone = jm.JointModel.from_dict(model | {"markers": {name: marker}, "events": {}}).fit(visits)
        for row in alone.summary().itertuples():
            if row.term == "sigma" or row.term.startswith("sd("):
                priors.setdefault(row.part, {})[row.term] = f"Gamma(5, {5 / row.estimate})"
            elif row.part == name:
                sd = min(1000, 14400 * row.std_error**2) ** 0.5
                priors.setdefault(name, {})[row.term] = f"Normal({row.estimate}, {sd})"
    events = {}
    for name, event in model["events"].items():
        priors[name] = {"smoothing": f"Gamma({HELD}, {HELD / theirs['baseline_precision'][name]})"}
        events[name] = event | {"knots": theirs["baseline_knots"][name][1:-1]}
    for prior in theirs["event_coefficients_normal"]:
        priors[prior["part"]][prior["term"]] = f"Normal({prior['mean']}, {prior['sd']})"
    return jm.JointModel.from_dict(model | {"events": events, "priors": priors})


def compare(case: dict[str, Any], posterior: jm.Posterior) -> pd.DataFrame:
    theirs = pd.DataFrame(case["parameters"]).set_index(["part", "term"])
    ours = posterior.summary().set_index(["part", "term"]).loc[theirs.index]
    columns = {
        "distance": ours["estimate"] - theirs["estimate"],
        "error": np.hypot(ours["std_error"] / ours["ess_bulk"] ** 0.5, theirs["mcse"]),
        "ratio": ours["std_error"],
    }
    labels = [": ".join(name) for name in theirs.index]
    return pd.DataFrame(columns).div(theirs["std_error"], axis=0).set_axis(labels)


def _cells(terms: pd.DataFrame) -> dict[str, str]:
    worst, ratios = terms["distance"].abs().idxmax(), terms["ratio"]
    distance, error = terms.loc[worst, ["distance", "error"]]
    return {
        "Distance": f"{abs(distance):.2f} ± {error:.2f}",
        "On": str(worst),
        "Ratios": f"{ratios.min():.2f} to {ratios.max():.2f}",
        "Furthest ratio": str(np.log(ratios).abs().idxmax()),
        f"Within {TARGET}": verdict(abs(distance) <= TARGET),
    }


def measure(cases: dict[str, dict[str, Any]], draws: int, seed: int) -> Section:
    section, (visits, subjects) = Section(notes=list(NOTES)), jm.datasets.pbc()
    for name, case in cases.items():
        models = {"default": jm.JointModel.from_dict(case["model"]), "matched": matched_model(case, visits)}
        for priors, model in models.items():
            row = {"Case": name, "Priors": priors}
            try:
                terms = compare(case, model.sample(visits, subjects, draws=draws, seed=seed, progress=False))
            except jm.FitError as error:
                section.rows.append(row | {"Distance": "**failed**"})
                section.notes.append(f"**Failed** on {name} with {priors} priors: {error}")
                section.failed = True
            else:
                section.rows.append(row | _cells(terms))
                section.runs[f"{name}, {priors}"] = terms.to_dict("index")
            print(*section.rows[-1].values(), sep="; ", file=sys.stderr, flush=True)
    return section


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.agreement", description=__doc__)
    add = parser.add_argument
    add("reference", type=Path, metavar="DIR", help="JMbayes2's results, as CASE.json")
    add("--only", nargs="+", choices=CASES, metavar="CASE", help=f"any of {', '.join(CASES)}")
    add("--draws", type=int, default=2500, metavar="N", help="for each of 4 chains (default: 2500)")
    add("--seed", type=int, default=0, metavar="N", help="default: 0")
    add("--json", type=Path, metavar="FILE", help="also write every term's figures here")
    options = parser.parse_args()
    if options.draws < 100 or options.seed < 0:
        parser.error("--draws must be at least 100, and --seed at least 0")
    command.check_folders(parser, options.json and options.json.parent)
    paths = {name: options.reference / f"{name}.json" for name in CASES if name in (options.only or CASES)}
    for path in paths.values():
        if not path.is_file():
            parser.error(f"{path} is not a file")
    cases = {name: json.loads(path.read_text()) for name, path in paths.items()}
    settings = {"Draws": f"4 chains of {options.draws:,}", "Seed": str(options.seed)}
    section = measure(cases, options.draws, options.seed)
    return command.finish("Agreement", settings, {"Beside JMbayes2": section}, options.json)


if __name__ == "__main__":
    sys.exit(main())
