"""A posterior's own part of a saved file."""

from __future__ import annotations

from typing import Any

from jmjax.data.design import Design
from jmjax.infer.sampling.diagnostics import Diagnostics
from jmjax.infer.sampling.samples import Samples
from jmjax.infer.sampling.transport import Draw
from jmjax.kernels.arrays import Array
from jmjax.results.counts import Counts
from jmjax.results.posterior import Posterior, Remembered
from jmjax.results.storage import shared
from jmjax.results.storage.archive import Arrays
from jmjax.results.storage.forms import ANY_NUMBER, any_number, optional_float, require

STATISTICS = ("diverging", "acceptance_rate", "n_steps", "tree_depth", "energy", "lp", "step_size")
DIAGNOSTICS = ("ess_bulk", "ess_tail", "r_hat")

FORM = {
    "problem": (str, None),
    "method": {"nuts", "laplace", "prior"},
    "seed": int,
    "chains": int,
    "draws": int,
    "warm_up": int,
    "restarts": int,
    "pareto_k": (ANY_NUMBER, None),
    "hyperparameters": [[str]],
    "spreads": {str: {str: ANY_NUMBER}},
    "rules": (shared.RULES, None),
    "log_likelihood": (ANY_NUMBER, None),
    "degrees_of_freedom": (ANY_NUMBER, None),
}


def describe(posterior: Posterior) -> tuple[dict[str, Any], dict[str, Array]]:
    samples, known = posterior.samples, posterior._remember()
    draws = samples.draws
    arrays = {"draws": draws.values, "working": draws.free, "hyperparameters": draws.shared}
    arrays |= {"log_prior": draws.log_prior}
    arrays |= samples.diagnostics.columns
    arrays |= {name: samples.statistics[name] for name in STATISTICS if samples.method == "nuts"}
    description = {
        "problem": samples.problem,
        "method": samples.method,
        "seed": samples.seed,
        "chains": draws.log_prior.shape[0],
        "draws": draws.log_prior.shape[1],
        "warm_up": int(samples.warm_up),
        "restarts": int(samples.restarts),
        "pareto_k": any_number(samples.pareto_k),
        "hyperparameters": known.hyperparameters,
        "spreads": shared.nest(known.spreads, any_number),
        "rules": known.accuracy and shared.describe_rules(known.accuracy),
        "log_likelihood": any_number(known.log_likelihood),
        "degrees_of_freedom": any_number(known.degrees_of_freedom),
    }
    return description, arrays


def rebuild(saved: dict[str, Any], arrays: Arrays, design: Design, counts: Counts) -> Posterior:
    layout, shape, method = design.layout, (saved["chains"], saved["draws"]), saved["method"]
    require(all(shape), "it has no draws")
    # A failed run may hold anything, and a prior's tails can overflow.
    finite = not saved["problem"] and method != "prior"
    draws = Draw(
        free=arrays.read("working", *shape, layout.size, finite=finite),
        values=arrays.read("draws", *shape, len(layout.names), finite=finite),
        shared=arrays.read("hyperparameters", *shape, len(saved["hyperparameters"]), finite=finite),
        log_prior=arrays.read("log_prior", *shape, finite=False),
    )
    if finite:
        shared.check_working(layout, draws.free[-1, -1], draws.values[-1, -1])
    samples = Samples(
        method,
        saved["seed"],
        draws,
        Diagnostics(
            **{name: arrays.read(name, len(layout.names), finite=False) for name in DIAGNOSTICS},
            excused=layout.incidental,
        ),
        {
            name: arrays.read(name, *shape, finite=False, kinds="fib")
            for name in STATISTICS
            if method == "nuts"
        },
        warm_up=saved["warm_up"],
        restarts=saved["restarts"],
        pareto_k=optional_float(saved["pareto_k"]),
        problem=saved["problem"] or None,
    )
    known = Remembered(
        hyperparameters=[(part, name) for part, name in saved["hyperparameters"]],
        spreads=shared.rebuild_spreads(saved["spreads"], layout),
        accuracy=saved["rules"] and shared.rebuild_rules(saved["rules"], design.single.layout),
        log_likelihood=optional_float(saved["log_likelihood"]),
        degrees_of_freedom=optional_float(saved["degrees_of_freedom"]),
    )
    return Posterior(design, counts, samples, known)
