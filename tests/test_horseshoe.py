"""The horseshoe in `fit()`: its posterior's moments, with the likelihood taken as normal in its terms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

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
