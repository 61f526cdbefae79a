"""Markers of mixed type: speed beside JMbayes2, and `fit()` beside a far finer rule and `sample()`."""

import argparse
import json
import sys
from functools import partial
from pathlib import Path
from statistics import median

import jax
import numpy as np
import pandas as pd
from scipy.special import expit

import jmjax as jm
from benchmarks import command
from benchmarks.bench import Bench, Result
from benchmarks.cohorts import Cohort
from benchmarks.machine import describe
from benchmarks.models import Model, pbc_binary_slopes, pbc_five_types, sparse_binary
from benchmarks.packages import jmbayes2_sample, jmjax_process, jmjax_samples, r_versions
from benchmarks.report import Section, Target, against_jm, figure, seconds, verdict
from benchmarks.sampling import JMBAYES2_DEFAULT_SEED, speed_of

MODELS = {
    "five": pbc_five_types(binary_slopes=False),
    "five_slopes": pbc_five_types(binary_slopes=True),
    "three_binary": pbc_binary_slopes(),
}
SECTIONS = [*MODELS, "finer_rule", "sparse_binary"]
RATIO, GAP = 10, 0.25
FINER_POINTS = 2**17
SPARSE_SUBJECTS, SPARSE_MARKERS = 5000, 4


def speed(name: str, options: argparse.Namespace, bench: Bench) -> Section:
    model, cohort = MODELS[name], bench.write(bench.read("pbc"))
    peer = _peer(name, options, bench, cohort)
    fits = [jmjax_process(bench, model, cohort, bench.new_folder()) for _ in range(bench.repeats)]
    samples = [jmjax_samples(bench, model, cohort, seed + 1) for seed in range(bench.repeats)]
    speeds = sorted((speed_of(run, whole_process=True) for run in samples), key=lambda each: each.rate)
    timed = {"jmjax sample()": speeds[(len(speeds) - 1) // 2]}
    if peer:
        timed["JMbayes2"] = speed_of(peer, whole_process=True)
    theirs = timed["JMbayes2"].seconds if peer else None
    targets = [against_jm(f"{name}: fit(), whole process", median(fits), theirs, RATIO, "JMbayes2")]
    if peer:
        ours, theirs = (each.rate for each in timed.values())
        ratio = ours / theirs if theirs else np.nan
        cells = figure(ours), f"JMbayes2 {figure(theirs)}", f"{figure(ratio)}x", f"at least {RATIO}x"
        targets.append(Target(f"{name}: sample(), ESS a second", *cells, verdict(ratio >= RATIO)))
    rows = [
        {"Whole process": who, "Time": seconds(s.seconds), "ESS": figure(s.ess), "R-hat": f"{s.r_hat:.3f}"}
        for who, s in timed.items()
    ]
    notes = [f"JMbayes2 ran {peer['method']}."] if peer else []
    return Section(targets, rows, notes, {"fit": fits, "sample": samples, "JMbayes2": peer})


def _peer(name: str, options: argparse.Namespace, bench: Bench, cohort: Path) -> Result | None:
    """JMbayes2's run, from the folder of earlier ones if it has this model at this length."""
    asked = {"model": MODELS[name], "iterations": options.peer_iterations}
    path = options.peer_runs and options.peer_runs / f"{name}.json"
    if path and path.is_file() and (kept := json.loads(path.read_text()))["asked"] == asked:
        return kept["run"]
    if options.without_peer:
        return None
    run = jmbayes2_sample(
        bench, MODELS[name], cohort, JMBAYES2_DEFAULT_SEED, "optim", options.peer_iterations
    )
    if path and run:
        path.write_text(json.dumps({"asked": asked, "run": run}))
    return run


def finer_rule(bench: Bench) -> Section:
    return Section(rows=[{"Model": name} | _against_finer(model, bench) for name, model in MODELS.items()])


def _against_finer(mapping: Model, bench: Bench) -> dict[str, str]:
    """The log-likelihood at the estimates, and a Newton step from them, under many more points."""
    # Without a penalty, the likelihood's own gradient is zero at the estimates.
    events = {name: event | {"baseline": "weibull"} for name, event in mapping["events"].items()}
    model, tables = jm.JointModel.from_dict(mapping | {"events": events}), bench.read("pbc")
    fit = model.fit(*tables, progress=False)
    bound = model.bind(*tables, integration={"method": "sobol", "nodes": FINER_POINTS})
    with jax.enable_x64(True):
        value, gradient = jax.value_and_grad(bound.log_likelihood)(fit.parameters)
    covariance = fit.covariance()
    step = covariance.to_numpy() @ [float(gradient[part][term]) for part, term in covariance.index]
    return {
        "Rule": str(fit.estimate.integration.accuracy.rule),
        "Log-likelihood moves": f"{abs(float(value) - fit.log_likelihood):.3f}",
        "An estimate moves, in standard errors": f"{np.max(abs(step) / np.diag(covariance) ** 0.5):.3f}",
    }


def sparse_cohort(subjects: int, markers: int, seed: int) -> Cohort:
    """Up to four visits of rare flags with large random intercepts, so most subjects have only zeros."""
    random = np.random.default_rng(seed)
    levels = random.multivariate_normal(np.full(markers, -3.0), 2.0 + 2.0 * np.eye(markers), subjects)
    death = random.exponential(np.exp(1.5 - 0.3 * levels[:, 0]))
    owner, year = np.nonzero(np.arange(4) < death[:, None])
    flags = {f"flag{k + 1}": random.binomial(1, expit(levels[owner, k])) for k in range(markers)}
    outcomes = {"id": np.arange(subjects), "years": np.minimum(death, 4), "dead": death < 4}
    return Cohort(pd.DataFrame({"id": owner, "year": year, **flags}), pd.DataFrame(outcomes))


def beside_posterior(bench: Bench) -> Section:
    section = Section()
    for markers in (1, SPARSE_MARKERS):
        model = jm.JointModel.from_dict(sparse_binary(markers))
        tables = sparse_cohort(SPARSE_SUBJECTS, markers, seed=0)
        posterior = model.sample(*tables, seed=1, progress=False).summary().set_index(["part", "term"])
        gaps = {}
        for label, rule in (("fit()", None), ("Laplace", "laplace")):
            fit = model.fit(*tables, integration=rule, progress=False).summary().set_index(["part", "term"])
            gaps[label] = (abs(fit["estimate"] - posterior["estimate"]) / fit["std_error"]).max()
        work = f"{markers} sparse binary, {SPARSE_SUBJECTS:,} subjects: standard errors from sample()"
        ours, laplace = (f"{gap:.2f}" for gap in gaps.values())
        section.targets.append(
            Target(work, ours, f"Laplace {laplace}", ours, f"at most {GAP}", verdict(gaps["fit()"] <= GAP))
        )
    return section


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.mixed", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=SECTIONS, metavar="SECTION", help=f"any of {', '.join(SECTIONS)}")
    add("--peer-runs", type=Path, metavar="DIR", help="keep JMbayes2's results here, and reuse them")
    add("--peer-iterations", type=int, default=0, metavar="N", help="shorten JMbayes2's chains, as a check")
    add("--without-peer", action="store_true", help="do not start JMbayes2")
    options = command.parse(parser, repeats=1, timeout=3600)
    command.check_folders(parser, options.peer_runs)
    sections = {name: partial(speed, name, options) for name in MODELS}
    sections |= {"finer_rule": finer_rule, "sparse_binary": beside_posterior}
    with command.open_bench(options) as bench:
        machine = describe(bench, r_versions("JMbayes2", "GLMMadaptive"))
        measured = {name: command.measure(name, sections[name], bench) for name in options.only or SECTIONS}
    return command.finish("Markers of mixed type", machine, measured, options.json)


if __name__ == "__main__":
    sys.exit(main())
