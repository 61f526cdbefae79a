"""Longer checks on the cases of `tests/test_smooth_terms.py`."""

import pytest
from test_smooth_terms import survival, wavy, wavy_fit

__all__ = ["wavy", "wavy_fit"]


def test_the_posterior_agrees_and_takes_a_prior_on_the_smoothing(wavy, wavy_fit):
    priors = {"death": {"smoothing of ps(x)": "Gamma(400, 200)"}}
    posterior = survival("ps(x)", priors=priors).sample(None, wavy, seed=1, draws=200, chains=2)
    assert posterior.hyperparameters["death", "smoothing of ps(x)"].mean() == pytest.approx(2, rel=0.05)
    drawn, fitted = posterior.effect_curve(), wavy_fit.effect_curve()
    width = fitted["upper"] - fitted["lower"]
    for column in ("estimate", "lower", "upper"):
        assert (abs(drawn[column] - fitted[column]) < 0.2 * width).all()
    assert "ps(x) is a curve whose smoothing penalty has a median of" in repr(posterior)
