"""Curves with serial processes, and a marker that reads curves, against dense normals on a grid."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scales
from scipy import stats
from test_curves_combined import MODEL

import jmjax as jm
from benchmarks.features import fitted_model
from benchmarks.recovery import CONFIGS, simulate
from jmjax.cli.studying import read_study
from tests import correlated

TRUTH = {
    "z": {"Intercept": 1.0, "x": 0.5, "value(y)": 0.6, "x:value(y)": -0.3, "value(w)": 1.5, "sigma": 0.6},
    "y": {"sigma": 0.2, "serial_sd": 0.5, "serial_range": 0.8},
    "y.rate": {"Intercept": -1.2},
    "w": {"sigma": 0.3, "serial_sd": 0.2},
    "w.half": {"Intercept": 0.3},
    "death": {"Intercept": -2.5, "slope(y)": -0.3, "change(z)": 0.4},
    "ranef": {"sd(y.rate:Intercept)": 0.3},
}


@pytest.fixture(scope="module")
def cohort():
    """The origin is 1. Visits tie, values are empty, and one subject has none."""
    planned = pd.DataFrame({"id": range(100), "x": np.arange(100) % 2, "entry": 1.0})
    times = [1.2, 1.5, 2, 2, 3, 4.5]
    visits, subjects, _ = MODEL.simulate(TRUTH, planned, visit_times=times, follow_up=5.5, seed=1)
    visits["y"] = visits["y"].mask(np.random.default_rng(1).uniform(size=len(visits)) < 0.15)
    return visits[visits["id"] != 0], subjects


@pytest.fixture(scope="module")
def fit(cohort, tmp_path_factory):
    path = tmp_path_factory.mktemp("curves") / "fit.jmjax"
    MODEL.fit(*cohort).save(path)
    return jm.load(path)


class OnGrid:
    """One subject, at each value of their two effects."""

    def __init__(self, p, visits, subject):
        self.p, self.x = p, subject.x
        first, self.walk, self.weights = scales.grid(
            p["ranef"]["sd(y.rate:Intercept)"], 5**0.5 * p["w"]["serial_sd"], 0, 61
        )
        self.rate = np.exp(p["y.rate"]["Intercept"] + first)
        seen, t = visits.dropna(subset="y"), visits[["t"]].to_numpy()
        self.times, self.errors = (
            seen["t"].to_numpy(),
            seen[["y"]].to_numpy() - self.y(seen[["t"]].to_numpy()),
        )
        covariance = self.process(self.times) + p["y"]["sigma"] ** 2 * np.eye(len(seen))
        self.precision = np.linalg.inv(covariance)
        if len(seen):
            self.weights *= stats.multivariate_normal(cov=covariance).pdf(self.errors.T)
        for name, mean in (("z", self.z(t)), ("w", self.w(t))):
            self.weights *= stats.norm.pdf(visits[[name]].to_numpy(), mean, p[name]["sigma"]).prod(0)

    def process(self, times):
        return correlated.process("iou", self.p["y"], np.subtract(times, 1), self.times - 1)

    def y(self, t):
        return 5 * np.exp(-self.rate * t)

    def w(self, t):
        return t / (np.exp(self.p["w.half"]["Intercept"]) + t) + self.walk * (t - 1) / 5

    def z(self, t):
        own = self.p["z"]
        loading = own["value(y)"] + own["x:value(y)"] * self.x
        return own["Intercept"] + own["x"] * self.x + loading * self.y(t) + own["value(w)"] * self.w(t)

    def until(self, stop, dead):
        def log_hazard(since):
            own, t = self.p["death"], since + 1
            return (
                own["Intercept"]
                - own["slope(y)"] * self.rate * self.y(t)
                + own["change(z)"] * (self.z(t) - self.z(1))
            )

        return self.weights * scales.outcome(log_hazard, stop - 1, dead)


def on_grids(fit, visits, subjects):
    return ((s, OnGrid(fit.parameters, visits[visits["id"] == s.id], s)) for s in subjects.itertuples())


def test_the_likelihood_equals_brute_force_and_the_truth_is_recovered(fit, cohort):
    total = sum(np.log(own.until(s.stop, s.dead).sum()) for s, own in on_grids(fit, *cohort))
    assert fit.log_likelihood == pytest.approx(total, abs=0.02)
    for row in fit.summary().itertuples():
        assert abs(row.estimate - TRUTH[row.part][row.term]) < 3 * row.std_error, row


def test_predictions_and_residuals_condition_on_the_errors(fit, cohort):
    subjects = cohort[1].query("id > 0 and stop > 3").head(4)
    visits = cohort[0][cohort[0]["id"].isin(subjects["id"])]
    found = fit.predict_markers(visits, subjects, landmark=3, times=3.5, level=None)
    for subject, own in on_grids(fit, visits[visits["t"] <= 3], subjects):
        y = own.y(3.5) + (own.process([3.5]) @ own.precision @ own.errors)[0]
        expected = np.average([own.z(3.5), y, own.w(3.5)], 1, own.until(3, False))
        np.testing.assert_allclose(found[found["id"] == subject.id]["estimate"], expected, atol=3e-3)

    found = fit.marker_residuals(visits, subjects).query("marker == 'y'")
    for subject, own in on_grids(fit, visits, subjects):
        table, weights = found[found["id"] == subject.id], own.until(subject.stop, subject.dead)
        solved, precision = own.precision @ own.errors, np.diag(own.precision)[:, None]
        fitted = own.y(own.times[:, None]) + own.process(own.times) @ solved
        np.testing.assert_allclose(table["fitted"], np.average(fitted, 1, weights), atol=3e-3)
        rest = weights / stats.norm.pdf(solved / precision**0.5)
        errors = np.average(solved / precision, 1, rest)
        variance = np.average((solved / precision - errors[:, None]) ** 2 + 1 / precision, 1, rest)
        np.testing.assert_allclose(table["observed"] - table["left_out"], errors, atol=3e-3)
        np.testing.assert_allclose(table["standardised"], errors / variance**0.5, atol=0.01)


def test_a_growing_curve_fits_under_a_cox_baseline_and_as_a_users_own():
    """At a distant node its hazard is vast, and a plain `exp` overflows."""
    jm.register("regrowth", lambda t, base, down, up: base * (jnp.exp(-down * t) + jnp.exp(up * t) - 1))
    config = CONFIGS / "tumour_growth.toml"
    tables, model = simulate(read_study(config)[0] | {"n": 128}, 0)[:2], fitted_model(config)
    usual = jm.JointModel.from_dict(model).fit(*tables)

    marker = model["markers"]["size"]
    own = marker | {"formula": marker["formula"].replace("tumour_growth", "regrowth")}
    own["links"] = dict.fromkeys(marker["formulas"], "log")
    registered = jm.JointModel.from_dict(model | {"markers": {"size": own}}).fit(*tables)
    assert registered.log_likelihood == pytest.approx(usual.log_likelihood, abs=0.02)

    model["events"]["death"]["baseline"] = "cox"
    slope = usual.summary().set_index("term").loc["slope(size)"]
    found = jm.JointModel.from_dict(model).fit(*tables).parameters["death"]["slope(size)"]
    assert found == pytest.approx(slope["estimate"], abs=slope["std_error"])
