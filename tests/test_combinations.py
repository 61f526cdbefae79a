"""Every allowed pair of a family, a baseline, an association, an event and a structure gives a likelihood.

Compiling is dear, so all are traced and a few dozen are fitted. `benchmarks/sweep.py` fits them all.
"""

import itertools

import jax
import numpy as np
import pandas as pd
import pytest
from family_table import TABLE

from benchmarks.combinations import CHOICES, STRUCTURES, Combination, covering, truth
from benchmarks.sweep import stages
from jmjax.data.assemble import build_kernel
from jmjax.data.batches import make_chunks
from jmjax.data.design import freeze
from jmjax.integrate.accuracy import Accuracy
from jmjax.integrate.marginal import log_marginal
from jmjax.integrate.rules import nodes
from jmjax.spec.integration import Integration

COMBINATIONS, REFUSED = covering()
# Between them these make every choice. The dear structures go with plain markers and events.
FITTED = [
    Combination(*line.split(", "))
    for line in (
        "gaussian, pspline, slope, late entry, normal",
        "gaussian, weibull, value, competing, classes",
        "gaussian, exponential, value, one, dirichlet_process",
        "gaussian, exponential, coef, one, latent states",
        "gaussian, exponential, ranef, states at checks, normal",
        "gaussian, piecewise, value, strata, sum of lesions",
        "gaussian, exponential, value, one, greatest lesion",
        "gaussian, gompertz, value, one, visit curves",
        "gaussian, weibull, squared, age scale, student_t",
        "gaussian, cox, value, recurrent, normal",
        "lognormal, loglogistic, value, one, skew_normal",
        "lognormal, weibull, ranef, gap time, normal",
        "student_t, exponential, ranef, one, mixture",
        "skew_normal, bspline, squared, strata, normal",
        "skew_t, gompertz, value, competing, normal",
        "contaminated_normal, lognormal, average, one, normal",
        "quantile, piecewise, changing, one, normal",
        "gamma, weibull, value, accelerated, normal",
        "beta, royston_parmar, ranef, one, groups",
        "bernoulli, exponential, expected, counts at checks, normal",
        "binomial, weibull, change, age scale, normal",
        "beta_binomial, piecewise, area, one, baseline curve",
        "poisson, exponential, value, cure, normal",
        "negative_binomial, loglogistic, ranef, age scale, centres",
        "ordinal, cox, coef, strata, normal",
        "continuation_ratio, discrete, value, competing, normal",
        "hurdle_lognormal, piecewise, curvature, one, groups",
        "hurdle_gamma, mspline, value, one, baseline curve",
        "hurdle_poisson, gompertz, value, interval, normal",
        "hurdle_negative_binomial, exponential, coef, multistate, normal",
        "zero_inflated_poisson, weibull, value, one, mass_points",
        "zero_inflated_negative_binomial, lognormal, ranef, late entry, normal",
        "zero_inflated_beta, pspline, coef, one, normal",
        "zero_one_inflated_beta, exponential, average, strata, normal",
    )
]
# Predicting costs as much again, so the rest stop once they have been saved and loaded.
SCORED = {"sum of lesions", "centres", "mass_points"}
SUBJECTS = 36
CANDIDATES = np.array([0, 0.2, 0.5, 0.7, 1, 2, 3])


def tables(own):
    """Data that suit the model, though they do not come from it."""
    rng, k = np.random.default_rng(0), np.arange(SUBJECTS)
    first, years = 1.0 + k % 5, np.minimum(1.0 + k % 5 + k % 4, 5)
    subjects = pd.DataFrame({"id": k, "x": k // 4 % 2, "age": k % 11 // 10, "centre": k // 9, "years": years})
    subjects[[f"curve{j}" for j in range(1, 6)]] = rng.normal(size=(SUBJECTS, 5))
    subjects = subjects.assign(entry=1.0 * (k % 20 == 19), dead=k % 7 > 0, other=k % 14 == 0)
    subjects = subjects.assign(lower=first - 1, upper=np.where(k % 7 > 0, first, np.nan))
    stays = [
        {
            "start": 0.0,
            "stop": first,
            "flare": k % 7 > 0,
            "to": "ill",
            "n": k % 3 % (2 if own.baseline == "discrete" else 3),
        },
        {
            "start": first,
            "stop": years,
            "flare": k % 3 == 1,
            "to": np.where(k % 7 > 0, "dead", "well"),
            "n": 0,
        },
    ]
    if "checks" in own.event:
        stays[0]["start"] = first - 0.5
        stays.append({"start": 0.0, "stop": first - 0.5, "to": "well", "n": 0})
    grid = {"id": k, "year": [0, 0.4, 0.9], **STRUCTURES[own.structure].rows}
    visits = pd.DataFrame(itertools.product(*grid.values()), columns=list(grid))
    with np.errstate(all="ignore"):
        density = TABLE[own.family].law.density(CANDIDATES)
    visits["y"] = rng.choice(CANDIDATES[(density > 0) & np.isfinite(density)], len(visits))
    rows = pd.concat([pd.DataFrame({"id": k, **stay}) for stay in stays]).query("start < stop")
    return visits, subjects, dict.fromkeys(own.model().spec.tables, rows)


@pytest.mark.parametrize("own", COMBINATIONS, ids=str)
def test_the_likelihood_traces(own):
    dataset = freeze(own.model().spec, *tables(own))
    layout, kernel, (chunk, *_) = dataset.design.whole.layout, build_kernel(dataset), make_chunks(dataset)
    accuracy = Accuracy.first(kernel, Integration())
    with jax.enable_x64(True):
        found = jax.eval_shape(
            lambda parameters: log_marginal(
                kernel, parameters, chunk.batch, accuracy.time_rules(), nodes(accuracy.rule, padded=False)
            ),
            layout.parameters(np.ones(layout.size)),
        )
    assert (found.shape, found.dtype) == (chunk.sign.shape, np.float64)


def test_every_pair_is_covered_or_refused():
    held = set(REFUSED).union(*(own.pairs for own in COMBINATIONS))
    assert len(held) == sum(len(a) * len(b) for a, b in itertools.combinations(CHOICES.values(), 2))


def test_every_choice_is_fitted():
    assert [*map(set, zip(*FITTED, strict=True))] == [*map(set, CHOICES.values())]


@pytest.mark.parametrize("own", FITTED, ids=str)
def test_a_fit_finds_the_simulated_truth(own):
    # A small cohort can be split into classes in several ways.
    run = stages(own, 1000 if own.structure == "classes" else 128, max_time=600)
    fit = next(result for stage, result in run if stage == "predict")
    true, table = truth(fit.design.whole.layout), fit.summary().set_index(["part", "term"])
    table = table.drop(list(fit.boundary))
    errors = (table["estimate"] - [true[part][term] for part, term in table.index]) / table["std_error"]
    assert len(fit.boundary) <= 1 and (errors.abs() < 4).all(), errors
    if own.structure in SCORED:
        assert [stage for stage, _ in run] == ["score"]
