"""A posterior with latent classes, against the fit."""

import numpy as np
import pytest
from test_classes import MODEL, fit, tables

__all__ = ["fit", "tables"]


def test_the_posterior_agrees_with_the_fit(fit, tables):
    posterior = MODEL.sample(*tables, seed=0, starts=4)
    ours, theirs = posterior.summary(), fit.summary()
    np.testing.assert_allclose((ours["estimate"] - theirs["estimate"]) / theirs["std_error"], 0, atol=0.35)
    np.testing.assert_allclose(ours["std_error"], theirs["std_error"], rtol=0.15)
    assert posterior.entropy == pytest.approx(fit.entropy, abs=0.01)
