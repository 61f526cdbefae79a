"""A Cox baseline for counts between checks, against a direct maximisation."""

import numpy as np
import pytest
from scipy import stats
from test_cox_intervals import best, drawn, jumps_of

import jmjax as jm

MARKER = {"y": jm.Marker("y ~ t + (1 | id)")}


Y = {"y": {"Intercept": 0.0, "t": 0.2, "sigma": 0.5}, "ranef": {"sd(y:Intercept)": 0.8}}


def test_counts_between_checks_with_a_marker():
    def events(baseline):
        formula = "Interval(start, stop, n) ~ value(y)"
        return {"flare": jm.Event(formula, baseline, table="rows", recurrent=True)}

    model, data = drawn(events, Y | {"flare": {"Intercept": -0.7, "value(y)": 0.6}}, 30, MARKER)
    fit, rows, visits = model.fit(**data), data["tables"]["rows"], data["visits"]
    (times, jumps), y, alpha = jumps_of(fit), fit.parameters["y"], fit.parameters["flare"]["value(y)"]
    b = np.linspace(-4, 4, 81)
    errors = (visits["y"] - y["Intercept"] - y["t"] * visits["t"]).to_numpy()[:, None] - b
    prior = stats.norm.logpdf(b, 0, fit.parameters["ranef"]["sd(y:Intercept)"]) + np.log(0.1)
    ids = data["subjects"][["id"]].to_numpy()
    given = prior + (ids == visits["id"].to_numpy()) @ stats.norm.logpdf(errors, 0, y["sigma"])
    within = (rows[["start"]].to_numpy() < times) & (times <= rows[["stop"]].to_numpy())
    within = within * np.exp(alpha * (y["Intercept"] + y["t"] * times))

    def log_likelihood(jumps):
        counts = stats.poisson.logpmf(rows[["n"]], np.outer(within @ jumps + 1e-300, np.exp(alpha * b)))
        return np.log(np.exp(given + (ids == rows["id"].to_numpy()) @ counts).sum(1)).sum()

    assert fit.log_likelihood == pytest.approx(log_likelihood(jumps), abs=0.01)
    assert best(log_likelihood, jumps) < log_likelihood(jumps) + 0.001

    # A jump can bring several events.
    counts = fit.simulate(2000, visit_times=[0, 4.5], follow_up=4.5, seed=0)[2]["rows"]["n"]
    spread = (alpha * fit.parameters["ranef"]["sd(y:Intercept)"]) ** 2 / 2
    mean = jumps @ np.exp(alpha * (y["Intercept"] + y["t"] * times) + spread)
    assert counts.mean() == pytest.approx(mean, abs=3 * counts.sem())
