"""A fit by importance sampling, against a far finer rule."""

import functools

import numpy as np
import pytest
from scipy import optimize, stats
from scipy.special import log_expit, logsumexp
from test_importance_sampling import FLAGS, SUBJECTS, VISITS, fit, visits

__all__ = ["fit"]


Z = np.linspace(-7, 7, 281)


def log_likelihood(name, intercept, sd, *shape):
    values, predictor = visits()[name].to_numpy().reshape(SUBJECTS, VISITS, 1), intercept + sd * Z
    if shape:
        each = stats.t.logpdf(values, shape[1], predictor, shape[0])
    else:
        each = log_expit((2 * values - 1) * predictor)
    return (logsumexp(each.sum(1) - Z**2 / 2, 1) - logsumexp(-(Z**2) / 2)).sum()


def test_a_fit_keeps_its_promises(fit):
    assert "Sobol" in str(fit)
    summary, total = fit.summary().set_index(["part", "term"]), 0
    for name in [*FLAGS, "y"]:
        terms = [(name, "Intercept"), ("ranef", f"sd({name}:Intercept)")]
        ours = summary.loc[terms + [("y", "sigma"), ("y", "df")] * (name == "y")]
        estimates, errors = ours["estimate"].to_numpy(), ours["std_error"].to_numpy()

        def exact(moved, name=name, estimates=estimates, errors=errors):
            return log_likelihood(name, *(estimates + errors * moved))

        gradient = functools.partial(optimize.approx_fprime, f=exact, epsilon=1e-4)
        zero = np.zeros(len(ours))
        covariance = np.linalg.inv(-optimize.approx_fprime(zero, gradient, 1e-3))
        np.testing.assert_allclose(covariance @ gradient(zero), 0, atol=0.05)
        np.testing.assert_allclose(np.diag(covariance) ** 0.5, 1, atol=0.03)
        total += exact(zero)
    assert fit.log_likelihood == pytest.approx(total, abs=0.02)
    assert abs(fit.log_likelihood - total) < 3 * fit.estimate.integration.log_likelihood_error
