"""What only a posterior's report says: how it was drawn, and how well."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from jmjax.data.layout import Name
from jmjax.infer.priors.assign import SMOOTHING, is_smoothing, smoothing_of
from jmjax.infer.sampling.samples import Samples
from jmjax.infer.sampling.smoothed import MAX_PARETO_K
from jmjax.kernels.arrays import Array
from jmjax.results import report
from jmjax.results.base import Result
from jmjax.results.report import wrap

METHODS = {
    "nuts": "sampled by NUTS",
    "laplace": "sampled by importance weights around the mode",
    "prior": "drawn from the PRIOR ALONE",
}


def write(
    posterior: Result, samples: Samples, hyperparameters: dict[Name, Array], problem: str | None
) -> str:
    notes, strengths, curves = {}, [], {}
    for (part, name), draws in hyperparameters.items():
        lower, median, upper = np.quantile(draws, [0.025, 0.5, 0.975])
        figures = f"has a median of {median:.3g} (95% interval {lower:.3g} to {upper:.3g})"
        if name == SMOOTHING:
            notes[part] = f"The baseline's smoothing penalty {figures}; summary() lists its coefficients."
        elif is_smoothing(name):
            curves[part, name] = f"is a curve whose smoothing penalty {figures}"
        else:
            strengths += wrap(f"In {part}, the {name} {figures}.")
    # A quarter turn builds no tree.
    by_quarters = samples.method == "nuts" and not samples.statistics["tree_depth"].any()
    method = "sampled by Hamiltonian Monte Carlo" if by_quarters else METHODS[samples.method]
    sections = [
        report.heading(posterior, method, problem, "Estimates are means over the draws"),
        *report.body(
            posterior, notes, {}, lambda term: curves.get((term.part, smoothing_of(term)), "is a curve")
        ),
        [*report.priors(posterior.design), *strengths],
        ["Sampling", *(line for text in _sampling(samples) for line in wrap(text))],
    ]
    return report.join(sections)


def _sampling(samples: Samples) -> Iterator[str]:
    chains, draws = samples.draws.log_prior.shape
    found, statistics = samples.diagnostics, samples.statistics
    if samples.method != "nuts":
        yield f"{chains * draws:,} draws, with seed={samples.seed}."
    if samples.pareto_k is not None:
        yield f"Pareto k is {samples.pareto_k:.2f}; up to {MAX_PARETO_K} is reliable."
    if samples.method == "nuts":
        yield (
            f"{chains} chain{'s' * (chains > 1)} of {draws:,} draws after {samples.warm_up:,} of warm-up, "
            f"with seed={samples.seed}: {statistics['n_steps'].mean():.0f} steps a draw, and "
            f"{statistics['diverging'].sum() or 'no'} divergences."
        )
        r_hat, bulk, tail = (each[found.judged] for each in (found.r_hat, found.ess_bulk, found.ess_tail))
        yield (
            f"R-hat is at most {r_hat.max():.3f}; the effective sample size is at least "
            f"{bulk.min():,.0f} in the bulk and {tail.min():,.0f} in the tails."
        )
    if samples.restarts:
        times = "once" if samples.restarts == 1 else f"{samples.restarts} times"
        yield f"After a divergence, the draws were begun again with a smaller step {times}."
