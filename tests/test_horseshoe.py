"""The horseshoe in `fit()`: its posterior's moments, with the likelihood taken as normal in its terms."""

import numpy as np
import pytest
from cohorts import draw_event_times, tables
from numpy.testing import assert_allclose

import jmjax as jm
from jmjax.infer.horseshoe import horseshoe_moments
from jmjax.infer.priors.shrinkage import HorseshoeBlock


@pytest.mark.parametrize(("scale", "slab", "correlation"), [(0.05, 2.0, 0.0), (0.1, 0.2, 0.9)])
def test_moments_equal_those_of_prior_draws_weighted_by_the_likelihood(scale, slab, correlation):
    rng, count = np.random.default_rng(1), 2_000_000
    precision = 25 * (correlation + (1 - correlation) * np.eye(3))
    linear = precision @ [0.7, 0.3, 0.0]
    local = abs(scale * rng.standard_cauchy((count, 1)) * rng.standard_cauchy((count, 3)))
    squared = 2 * slab**2 / rng.gamma(2, size=(count, 1))
    draws = rng.normal(0, np.sqrt(squared * local**2 / (squared + local**2)))
    weights = np.exp(draws @ linear - (draws @ precision * draws).sum(1) / 2)
    expected = np.cov(draws.T, aweights=weights)
    sd = np.sqrt(np.diag(expected))
    prior = HorseshoeBlock("death", "scale", np.eye(3), np.float64(scale), np.float64(slab))
    mean, covariance = horseshoe_moments(prior, precision, linear)
    assert_allclose(mean / sd, np.average(draws, 0, weights) / sd, atol=0.06)
    assert_allclose(covariance / sd / sd[:, None], expected / sd / sd[:, None], atol=0.1)


def test_a_fit_picks_three_effects_out_of_fifty():
    rng, count = np.random.default_rng(0), 1000
    x, truth = rng.standard_normal((50, count)) + 0.5 * rng.standard_normal(count), np.zeros(50)
    truth[[3, 20, 41]] = 0.5, -0.4, 0.3
    death = draw_event_times(rng, lambda t: (truth @ x - 1.5)[:, None] + 0 * t, 4, 10)
    columns = {f"x{k}": column for k, column in enumerate(x)}
    _, subjects = tables(np.zeros((count, 1)), {}, death, 4.0, **columns)
    event = jm.Event(f"Surv(stop, dead) ~ {' + '.join(columns)}", "exponential")
    fit = jm.JointModel({}, {"death": event}, time="t", priors={"death": {"x*": jm.Horseshoe()}}).fit(
        None, subjects
    )
    found = fit.summary().set_index("term").loc[list(columns)]
    assert np.flatnonzero(found["lower"] * found["upper"] > 0).tolist() == [3, 20, 41]
    assert (abs(found["estimate"] - truth) < 3 * found["std_error"]).all()
    # Unshrunk, each has a standard error of about 0.04.
    assert np.sqrt(np.mean(found["estimate"][truth == 0] ** 2)) < 0.015
    assert fit.degrees_of_freedom < 20 and "posterior means" in str(fit)
