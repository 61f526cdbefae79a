"""The speed and accuracy of predictions and scores, beside JMbayes2, as Markdown tables."""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import jmjax as jm
from benchmarks import command
from benchmarks.bench import WORKERS, Bench, Result
from benchmarks.cohorts import HAZARD, MEAN_LINE, SIGMA, simulate, true_risk
from benchmarks.machine import describe
from benchmarks.models import Model, pbc_competing, pbc_lines, pbc_mixed_types, simulated_lines
from benchmarks.packages import r_version, r_versions
from benchmarks.report import ABSENT, Section, Target, figure, seconds, verdict

SIZES = (10_000, 100_000)
REPLICATES, FITTED, NEW = 200, 500, 200


def _jmjax(bench: Bench, model: Model, verb: str, fitted: Path, cohort: Path | None = None) -> Result:
    worker = [sys.executable, "-m", "benchmarks.workers.predict"]
    return bench.ask(worker, json.dumps(model), verb, fitted, cohort or fitted, cache=bench.new_folder())


def _ratio(work: str, ours: float, theirs: float | None, target: float) -> Target:
    if theirs is None:
        return Target(work, seconds(ours), f"JMbayes2 {ABSENT}", "", f"{target:g}x", "not measured")
    ratio = theirs / ours
    beside = f"JMbayes2 {seconds(theirs)}"
    return Target(work, seconds(ours), beside, f"{figure(ratio)}x", f"{target:g}x", verdict(ratio >= target))


def pbc(bench: Bench) -> Section:
    cohort, section, peer = bench.write(bench.read("pbc")), Section(), None
    if r_version("JMbayes2"):
        peer = bench.ask(["Rscript", WORKERS / "jmbayes2_predict.R"], cohort, bench.repeats)
        section.rows.append({"From": "JMbayes2"} | _errors(peer))
    theirs = peer and peer["seconds"]
    for verb in ("fit", "sample"):
        run = section.runs[verb] = _jmjax(bench, pbc_lines(1, "pspline"), verb, cohort)
        ours, three = run["seconds"], theirs and theirs["predict"] + theirs["auc"] + theirs["brier"]
        section.targets += [
            _ratio(f"{verb}: predict and score PBC", ours["predict"] + ours["score"], three, 20),
            _ratio(f"{verb}: predict alone", ours["predict"], theirs and theirs["predict"], 20),
            _ratio(f"{verb}: one patient", ours["one"], theirs and theirs["one"], 5),
        ]
        row = {"From": f"jmjax {verb}"} | _errors(run)
        for name in ("as_given", "centred") if peer else ():
            gaps = [abs(risk - run["risks"][key]) for key, risk in (peer or {})[name].items()]
            row[f"Gap to JMbayes2, age {name.replace('_', ' ')}: mean, most"] = (
                f"{np.mean(gaps):.3f}, {max(gaps):.3f}"
            )
        section.rows.append(row)
    section.runs["JMbayes2"] = peer
    return section


def _errors(run: Result) -> dict[str, str]:
    return {f"Error in {name}": f"{error:.4f}" for name, error in run["errors"].items()}


def _times(run: Result) -> dict[str, str]:
    cells = {
        f"{name}: first, repeat": f"{seconds(run['first'][name])}, {seconds(time)}"
        for name, time in run["seconds"].items()
    }
    return cells | {
        "Slowest patient": seconds(run["slowest"]),
        "Peak": f"{run['peak_bytes'] / 2**30:.2f} GiB",
    }


def models(bench: Bench) -> Section:
    cohort = bench.write(bench.read("pbc"))
    chosen = {
        "one marker": pbc_lines(1, "pspline"),
        "seven markers": pbc_lines(7, "pspline"),
        "three markers, one binary": pbc_mixed_types(),
        "competing events": pbc_competing(),
    }
    runs = {name: _jmjax(bench, model, "fit", cohort) for name, model in chosen.items()}
    return Section(rows=[{"PBC": name} | _times(run) for name, run in runs.items()], runs=runs)


def scaling(bench: Bench) -> Section:
    fitted = bench.write(simulate(2000))
    runs = {
        n: _jmjax(bench, simulated_lines(1), "fit", fitted, bench.write(simulate(n, seed=1))) for n in SIZES
    }
    small, large = (sum(runs[n]["seconds"][name] for name in ("predict", "score")) for n in SIZES)
    peak = runs[SIZES[1]]["peak_bytes"] / 2**30
    target = Target(
        f"predict and score {SIZES[1]:,} subjects",
        seconds(large),
        f"{SIZES[0]:,}: {seconds(small)}",
        f"{large / small:.1f}x, {peak:.2f} GiB",
        "at most 12x, under 2 GiB",
        verdict(large < 12 * small and peak < 2),
    )
    rows = [{"Subjects": f"{n:,}"} | _times(run) for n, run in runs.items()]
    return Section([target], rows, runs={str(n): run for n, run in runs.items()})


def calibration(bench: Bench) -> Section:
    """Each replicate fits one simulated cohort, and predicts another from year 2 to year 6."""
    model, random = jm.JointModel.from_dict(simulated_lines(1)), np.random.default_rng(0)
    at = {"age": 50, "drug": "placebo"}
    everyone = simulate(10**6, seed=10**6, with_lines=True).subjects.assign(**at)
    curve = true_risk(everyone, 0, 6).mean()
    covered, predictions = [], []
    for replicate in range(REPLICATES):
        fit = model.fit(*simulate(FITTED, seed=2 * replicate))
        visits, subjects = simulate(NEW, seed=2 * replicate + 1, with_lines=True)
        risks = fit.predict_risk(visits, subjects, landmark=2, times=6).merge(subjects)
        risks["truth"], value = true_risk(risks, 2, 6), risks["level"] + 6 * risks["trend"]
        effects = fit.treatment_effects(treatment="drug", times=6, at={"age": 50})
        answers = {
            "a patient's risk": (risks, risks["truth"]),
            "a patient's trajectory": (fit.predict_markers(visits, subjects, landmark=2, times=6), value),
            "a new measurement": (
                fit.predict_markers(visits, subjects, landmark=2, times=6, measurement=True),
                random.normal(value, SIGMA),
            ),
            "a standardised risk": (fit.mean_risk(times=6, at=at), curve),
            "the mean trajectory": (
                fit.mean_trajectory(times=6, at=at)[:1],
                MEAN_LINE["Intercept"] + 6 * MEAN_LINE["year"],
            ),
            "a total hazard ratio": (effects[:1], np.exp(HAZARD["drug[T.placebo]"])),
        }
        covered.append(
            {
                name: ((t["lower"] < truth) & (truth < t["upper"])).mean()
                for name, (t, truth) in answers.items()
            }
        )
        predictions.append(risks[["risk", "truth"]])
    shares, pooled = pd.DataFrame(covered), pd.concat(predictions)
    rows = [
        {"95% interval of": name, "Covers": f"{own.mean():.1%} +- {own.sem():.1%}"}
        for name, own in shares.items()
    ]
    tenths = pooled.groupby(pd.qcut(pooled["risk"], 10), observed=True).mean()
    worst = (tenths["risk"] - tenths["truth"]).abs().max()
    note = f"In each tenth of the predicted risks, their mean is within {worst:.4f} of the true mean."
    return Section(rows=rows, notes=[note], runs={"tenths": tenths.to_dict("list")})


SECTIONS = {"pbc": pbc, "models": models, "scaling": scaling, "calibration": calibration}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.prediction", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, metavar="SECTION", help=", ".join(SECTIONS))
    options = command.parse(parser, repeats=3, timeout=1800)
    with command.open_bench(options) as bench:
        machine = describe(bench, r_versions("JMbayes2"))
        sections = {name: command.measure(name, SECTIONS[name], bench) for name in options.only or SECTIONS}
    return command.finish("Prediction", machine, sections, options.json)


if __name__ == "__main__":
    sys.exit(main())
