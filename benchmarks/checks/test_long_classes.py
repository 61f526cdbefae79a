"""Latent classes: a posterior, the bootstrap and the test of independence, against fits."""

import numpy as np
import pytest
from scipy import stats
from test_classes import MODEL, fit, model, tables

__all__ = ["fit", "tables"]


def test_the_posterior_agrees_with_the_fit(fit, tables):
    posterior = MODEL.sample(*tables, seed=0, starts=4)
    ours, theirs = posterior.summary(), fit.summary()
    np.testing.assert_allclose((ours["estimate"] - theirs["estimate"]) / theirs["std_error"], 0, atol=0.35)
    np.testing.assert_allclose(ours["std_error"], theirs["std_error"], rtol=0.15)
    assert posterior.entropy == pytest.approx(fit.entropy, abs=0.01)


def test_the_test_of_independence_is_a_likelihood_ratio(fit, tables):
    found = fit.independence_test(*tables).iloc[0]
    larger = model(event="Surv(time, dead) ~ ranef(y)", classes=2, membership="~ x").fit(*tables, starts=3)
    assert found["statistic"] == pytest.approx(2 * (larger.log_likelihood - fit.log_likelihood), abs=0.01)
    assert found["p_value"] == pytest.approx(stats.chi2.sf(found["statistic"], 1)) and found["p_value"] > 0.01


def test_the_bootstrap_keeps_the_labels(fit, tables):
    ratio = MODEL.fit(*tables, bootstrap=30, seed=0).summary()["std_error"] / fit.summary()["std_error"]
    assert ratio.between(0.6, 1.6).all()
