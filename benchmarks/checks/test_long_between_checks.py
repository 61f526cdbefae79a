"""Events between checks: many after the last, one count acting through another, and a whole fit."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import linalg, stats
from test_between_checks import COUNT, chain, flares, renewals

import jmjax as jm


def dying(term, value):
    return jm.Event(f"Surv(years, dead) ~ {term}", "exponential"), {"Intercept": -3, term: value}


def test_many_events_may_follow_the_last_check():
    rows = pd.DataFrame({"id": [0, 2, 3], "start": 0, "stop": 1, "n": [0, 3, 6]})
    subjects = pd.DataFrame({"id": range(4), "years": [6, 5, 8, 1], "dead": [0, 1, 0, 1]})
    death, truth = dying("count(flare)", 0.03)
    model = jm.JointModel(events={"flare": flares("1", "exponential"), "death": death})
    levels = np.arange(70)
    rates = np.full(len(levels), 3.0), np.exp(0.03 * levels - 3)
    expected = [
        chain(rows[rows["id"] == p.id], p.years, *rates) @ rates[1] ** p.dead for p in subjects.itertuples()
    ]
    with jax.enable_x64(True):
        bound = model.bind(None, subjects, tables={"rows": rows})
        found = bound.subject_log_likelihood({"flare": {"Intercept": np.log(3)}, "death": truth})
    np.testing.assert_allclose(found, np.log(expected), atol=0.01)


def test_a_count_that_reaches_death_through_another_is_followed_as_far(monkeypatch):
    monkeypatch.setattr("jmjax.infer.unseen.MOST_POINTS", 2**13)
    rows = pd.DataFrame({"id": [0, 1], "start": 0, "stop": 1, "n": [1, 0], "m": [0, 1]})
    subjects = pd.DataFrame({"id": [0, 1], "years": [3, 2], "dead": [0, 1]})
    fall = jm.Event(f"Interval(start, stop, m) ~ {COUNT}", "exponential", table="rows", recurrent=True)
    death, truth = dying("log(count(fall) + 1)", 1.5)
    model = jm.JointModel(events={"flare": flares("1", "exponential"), "fall": fall, "death": death})
    levels = np.arange(16)
    (flared, fell), step = np.divmod(np.arange(16**2), 16), np.eye(16, k=1) - np.eye(16)
    deaths, expected = np.exp(-3) * (fell + 1) ** 1.5, []
    generator = np.kron(step, np.eye(16)) / 2 + np.kron(np.diag(levels + 1), step) / 3 - np.diag(deaths)
    for row, person in zip(rows.itertuples(), subjects.itertuples(), strict=True):
        checked = linalg.expm(generator)[0] * (flared == row.n) * (fell == row.m)
        expected.append(checked @ linalg.expm(generator * (person.years - 1)) @ deaths**person.dead)
    values = {"flare": {"Intercept": -np.log(2)}, "fall": {"Intercept": -np.log(3), COUNT: 1}, "death": truth}
    with jax.enable_x64(True):
        found = model.bind(None, subjects, tables={"rows": rows}).subject_log_likelihood(values)
    np.testing.assert_allclose(found, np.log(expected), atol=0.002)


def test_a_fit_of_gap_times_reports_the_likelihood_of_a_renewal_process():
    """The first 64 points are far from enough, so those with many events get more than the others."""
    model = jm.JointModel(events={"flare": flares("1", "weibull", clock="reset")}, time="t")
    truth = {"flare": {"Intercept": -0.5, "shape": 1.4}}
    _, subjects, tables = model.simulate(
        truth, 400, visit_times=range(4), jitter=0.25, follow_up=3.25, seed=0
    )
    fit = model.fit(subjects=subjects, tables=tables)
    intercept, shape = fit.parameters["flare"].values()
    law, lattices = stats.weibull_min(shape, scale=np.exp(-intercept / shape)), np.zeros(2)
    for _, rows in tables["rows"].dropna(subset="n").astype({"n": int}).groupby("id"):
        for k, cells in enumerate((60, 120)):
            at, chances = renewals(rows, law, cells)
            lattices[k] += np.log(chances @ law.sf(rows["stop"].max() - at))
    assert fit.log_likelihood == pytest.approx(lattices @ [-1 / 3, 4 / 3], abs=0.02)
