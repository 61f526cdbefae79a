"""Latent states beside dependent errors and several random effects, against a dense normal for each path."""

import numpy as np
import pytest
from fixed import Fixed
from scipy import linalg, special
from state_normals import log_likelihood, over_paths
from state_systems import CHAIN

import jmjax as jm
from jmjax.data.design import freeze
from jmjax.infer.likelihood import Likelihood
from jmjax.integrate.accuracy import Accuracy
from jmjax.runtime.progress import Progress
from jmjax.spec.integration import Integration

TIMES = np.arange(7.0)
VISIT, LEVELS, NEAR = np.arange(7), np.outer([0, 1.5], np.ones(7)), np.exp(-abs(TIMES - TIMES[:, None]) / 2)


def simulated(markers, truth, subjects, **options):
    model = jm.JointModel(markers, time="t", latent_states=2, **options)
    visits, people, _ = model.simulate(CHAIN | truth, subjects, visit_times=TIMES, follow_up=7, seed=1)
    return model, visits, people


def by_subject(model, fixed, visits, people, points=0):
    likelihood = Likelihood(freeze(model.spec, visits, people), Progress(False))
    accuracy = Accuracy.first(likelihood.kernel, Integration())
    return next(likelihood.by_subject_at([fixed.free], accuracy.with_points(points) if points else accuracy))


def test_correlated_noise_switches_together_and_a_steady_process_is_filtered():
    markers = {
        "y": jm.Marker("y ~ 1"),
        "z": jm.Marker("z ~ 1 + by_state(0)"),
        "w": jm.Marker("w ~ 1 + by_state(0)", serial="ar1"),
    }
    truth = {
        "z": {"Intercept": 0, "sigma": 0.5},
        "w": {"Intercept": 0, "sigma": 0.3, "serial_sd": 0.6, "serial_range": 2},
        "residual": {"cor(y,z)": 0.7},
    }
    model, visits, people = simulated(markers, truth, 5, residual_correlation=[["y", "z"]])
    visits.loc[[1, 9], "y"] = visits.loc[[2, 9, 20], "z"] = np.nan
    fixed = Fixed.at(model, CHAIN | truth, visits, people)
    of_w = 0.36 * NEAR + 0.09 * np.eye(7)
    whole = linalg.block_diag(np.kron([[0.64, 0.28], [0.28, 0.25]], np.eye(7)), of_w)

    def exact(own):
        values = own[["y", "z", "w"]].to_numpy().T.ravel()
        seen, means = ~np.isnan(values), np.pad(LEVELS, [(0, 0), (0, 14)])
        return log_likelihood(
            TIMES, np.tile(VISIT, 3)[seen], values[seen], means[:, seen], whole[seen][:, seen]
        )

    expected = [exact(own) for _, own in visits.groupby("id")]
    np.testing.assert_allclose(by_subject(model, fixed, visits, people), expected, atol=1e-8)
    found = fixed.predict_markers(visits, people, landmark=6, times=7, markers="w", level=None).estimate
    weights = np.linalg.solve(of_w, 0.36 * np.exp((TIMES - 7) / 2))
    np.testing.assert_allclose(found, visits.w.to_numpy().reshape(-1, 7) @ weights, atol=1e-8)


def test_a_switch_that_could_pass_for_a_slope_is_told_from_one():
    truth = {"y": CHAIN["y"] | {"sigma": 0.15}, "ranef": {"sd(y:Intercept)": 0.4, "sd(y:t)": 0.2}}
    model, visits, people = simulated({"y": jm.Marker("y ~ 1 + (t | id)")}, truth, 200, covariance="diagonal")
    covariance = 0.16 + 0.04 * np.outer(TIMES, TIMES) + 0.15**2 * np.eye(7)
    paths = (
        over_paths(TIMES, VISIT, own.y.to_numpy(), LEVELS, covariance) for _, own in visits.groupby("id")
    )
    fixed = Fixed.at(model, CHAIN | truth, visits, people)
    found = fixed.predict_latent_states(visits, people, landmark=6, times=6, level=None).query("state == 2")
    np.testing.assert_allclose(found.estimate, [special.softmax(own)[1::2].sum() for own in paths], atol=0.01)


def test_a_process_in_a_marker_that_differs_by_state_is_taken_at_its_knots():
    truth = {"y": CHAIN["y"] | {"serial_sd": 0.5, "serial_range": 2}}
    model, visits, people = simulated({"y": jm.Marker("y ~ 1", serial="ar1", grid=list(TIMES))}, truth, 8)
    covariance = 0.25 * NEAR + 0.64 * np.eye(7)
    expected = [
        log_likelihood(TIMES, VISIT, own.y.to_numpy(), LEVELS, covariance) for _, own in visits.groupby("id")
    ]
    found = by_subject(model, Fixed.at(model, CHAIN | truth, visits, people), visits, people, points=8192)
    assert found == pytest.approx(expected, abs=3e-3)
