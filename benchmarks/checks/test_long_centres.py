"""A posterior with centres, against a grid."""

import numpy as np
from numpy.testing import assert_allclose
from scipy import special
from test_centres import by_grid, survival, survival_cohort

from jmjax.infer.sampling.mode import CRITERION_TOLERANCE


def test_draws_and_leaving_out_centres_match_a_grid():
    priors = {"death": {"Intercept": "Normal(-1, 1)"}, "ranef": {"sd(*)": "HalfNormal(1)"}}
    table, *totals = survival_cohort(survival(), 17, 110, 0.9)
    posterior = survival(priors=priors).sample(table, seed=1, draws=250, chains=2)
    points = np.reshape(np.meshgrid(np.linspace(-3.2, 0, 33), np.linspace(0.025, 2.525, 51)), (2, -1))
    logs, effects = by_grid(*totals, *points)
    weights = special.softmax(logs.sum(1) - ((points[0] + 1) ** 2 + points[1] ** 2) / 2)
    spread, summary = np.diag(np.cov(points, aweights=weights, ddof=0)) ** 0.5, posterior.summary()
    assert (abs(summary["estimate"] - points @ weights) < 3.5 * spread / summary["ess_bulk"] ** 0.5).all()
    assert_allclose(summary["std_error"], spread, rtol=0.15)
    found = posterior.centre_effects()
    assert (abs(found["estimate"] - weights @ effects) < 0.2 * found["std_error"]).all()
    left_out = posterior.loo().pointwise
    assert left_out.index.name == "centre"
    # So few draws can be reweighted accurately only for a centre that moves the posterior little.
    slight = np.diag(np.cov(logs.T, aweights=weights, ddof=0)) < 0.25
    assert slight.sum() > 12
    assert_allclose(left_out[slight], -np.log(weights @ np.exp(-logs))[slight], atol=0.05)
    drawn = by_grid(*totals, *posterior.samples.draws.values.reshape(-1, 2).T)[0]
    waic = special.logsumexp(drawn, 0, 1 / len(drawn)) - drawn.var(0, ddof=1)
    assert abs(posterior.waic().pointwise - waic).sum() < CRITERION_TOLERANCE
