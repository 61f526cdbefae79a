"""Posteriors against brute force, fits and JMbayes2."""

import numpy as np
import pandas as pd
import posteriors
from test_long_sampling import late_entry_posterior, sample_late_entry
from test_population import BOUNDS, fit, trial
from test_reference import read_case

import jmjax as jm


def test_a_sparse_binary_marker_with_delayed_entry_matches_brute_force():
    draws = sample_late_entry(2.0, draws=1000, seed=2)
    posteriors.check(draws, *late_entry_posterior(2.0))
    undivided, log_weights = late_entry_posterior(2.0, divide=False)
    name = "death", "Intercept"
    assert posteriors.errors(draws[name], undivided[name], log_weights)["mean"] > 4 * posteriors.LIMIT


def test_a_variance_near_zero_matches_brute_force():
    draws = sample_late_entry(0.0, draws=1000, seed=3)
    posteriors.check(draws, *late_entry_posterior(0.0))
    assert np.mean(draws["ranef", "sd(flag:Intercept)"] < 0.1) > 0.05


def test_the_posterior_of_a_gamma_frailty_lies_around_its_fit():
    rng = np.random.default_rng(0)
    x = rng.normal(size=400)
    rate = rng.gamma(2, 0.5, len(x)) * np.exp(0.5 * x)
    times = np.minimum(rng.exponential(size=(len(x), 6)).cumsum(1) / rate[:, None], 3)
    rows = {"id": np.repeat(np.arange(len(x)), 6), "x": np.repeat(x, 6), "stop": times.ravel()}
    rows = pd.DataFrame(rows | {"start": np.pad(times[:, :-1], ((0, 0), (1, 0))).ravel()}).query("start < 3")
    event = jm.Event(
        "Surv(start, stop, stop < 3) ~ x + (1 | id)",
        "exponential",
        table="rows",
        recurrent=True,
        frailty="gamma",
    )
    model = jm.JointModel(events={"flare": event})
    fit, posterior = (
        model.fit(tables={"rows": rows}).summary(),
        model.sample(tables={"rows": rows}, seed=0).summary(),
    )
    np.testing.assert_allclose((fit["estimate"] - [0, 0.5, 0.5**0.5]) / fit["std_error"], 0, atol=3)
    np.testing.assert_allclose((posterior["estimate"] - fit["estimate"]) / fit["std_error"], 0, atol=0.3)
    np.testing.assert_allclose(posterior["std_error"], fit["std_error"], rtol=0.15)


def test_a_posterior_gives_much_the_same_curves():
    model, tables = trial()
    posterior = model.sample(*tables, draws=200, chains=2, seed=0)
    for call, options in (("mean_risk", {}), ("treatment_effects", {"treatment": "arm"})):
        found, expected = (getattr(r, call)(*tables, times=4, **options) for r in (posterior, fit()))
        gaps = (found[["estimate", *BOUNDS]] - expected[["estimate", *BOUNDS]]).abs().max(axis=1)
        assert (gaps < 0.2 * (expected["upper"] - expected["lower"])).all()


def test_the_posterior_agrees_with_jmbayes2(shared):
    """Each under its own default priors. Monte Carlo error is about 0.02 in both comparisons."""
    case, visits, subjects = read_case(shared, "pbc_spline_value")
    posterior = jm.JointModel.from_dict(case["model"]).sample(visits, subjects, draws=1000, seed=0)
    theirs = pd.DataFrame(case["parameters"]).set_index(["part", "term"])
    ours = posterior.summary().set_index(["part", "term"]).loc[theirs.index]
    np.testing.assert_allclose((ours["estimate"] - theirs["estimate"]) / theirs["std_error"], 0, atol=0.25)
    np.testing.assert_allclose(ours["std_error"], theirs["std_error"], rtol=0.15)
