"""Latent classes: a posterior, the bootstrap and the test of independence against fits, and their order."""

import numpy as np
import pytest
from scipy import stats
from test_classes import MODEL, fit, model, tables

from jmjax.infer import many_starts, maximum_likelihood, search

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


def test_a_dirichlet_process_that_ends_out_of_order_is_relabelled_with_its_curvature(tables, monkeypatch):
    process = model(distribution="dirichlet_process", classes=3)
    expected = process.fit(*tables).summary()

    def begin_reversed(search):
        many_starts.begin(search)
        reversed_ = search.layout.relabelled(search.free, np.arange(3)[::-1])
        search.centre_on(reversed_, search.objective.accuracy)

    monkeypatch.setattr(maximum_likelihood, "begin", begin_reversed)
    monkeypatch.setattr(maximum_likelihood, "in_order", lambda search: None)
    found = process.fit(*tables).summary()
    np.testing.assert_allclose(
        (found["estimate"] - expected["estimate"]) / expected["std_error"], 0, atol=0.01
    )
    np.testing.assert_allclose(found["std_error"], expected["std_error"], rtol=0.01)


def test_a_dirichlet_process_fits_though_the_data_leave_its_sd_open(tables, monkeypatch):
    process, invert = model(distribution="dirichlet_process", classes=3), search.invert
    expected = process.fit(*tables).summary().set_index(["part", "term"])

    def flat_in_the_variance(information):
        inverse, _, uphill = invert(information)
        return inverse, np.eye(len(inverse))[:, -1:], uphill

    monkeypatch.setattr(search, "invert", flat_in_the_variance)
    found = process.fit(*tables).summary().set_index(["part", "term"])
    assert list(found.index[found["std_error"].isna()]) == [("ranef", "sd(y:Intercept)")]
    np.testing.assert_allclose(found["std_error"]["y"], expected["std_error"]["y"], rtol=0.01)
