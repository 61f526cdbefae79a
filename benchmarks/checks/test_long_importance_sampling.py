"""Many non-Gaussian effects. Independent markers' likelihoods factorise, so brute force has one dimension."""

import functools

import cohorts
import numpy as np
import pytest
from scipy import optimize, stats
from scipy.special import expit, log_expit, logsumexp

import jmjax as jm

SUBJECTS, VISITS = 150, 4


FLAGS = ["flag1", "flag2", "flag3"]


@functools.cache
def visits():
    """Sparse flags, whose posteriors are skewed, and heavy tails, under which some have two modes."""
    rng = np.random.default_rng(0)
    times = cohorts.draw_schedule(rng, SUBJECTS, VISITS, 2)
    levels = rng.standard_normal((4, SUBJECTS, 1)) + 0 * times
    markers = {name: rng.binomial(1, expit(-2 + 2.5 * b)) for name, b in zip(FLAGS, levels, strict=False)}
    markers["y"] = levels[3] + 0.5 * rng.standard_t(3, times.shape)
    return cohorts.tables(times, markers, np.full(SUBJECTS, np.inf), 2.0)[0]


def model():
    markers = {name: jm.Marker(f"{name} ~ 1 + (1 | id)", family="bernoulli") for name in FLAGS}
    markers["y"] = jm.Marker("y ~ 1 + (1 | id)", family="student_t")
    return jm.JointModel(markers, time="t", covariance="diagonal")


@pytest.fixture(scope="module")
def fit():
    return model().fit(visits())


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


def test_ids_and_row_order_change_nothing(fit):
    shuffled = visits().sample(frac=1, random_state=0).assign(id=lambda rows: (rows["id"] * 7) % 151)
    again = model().fit(shuffled)
    np.testing.assert_allclose(again.summary()["estimate"], fit.summary()["estimate"], rtol=1e-6)


def test_a_saved_fit_keeps_its_rule(fit, tmp_path):
    fit.save(tmp_path / "fit.jmjax")
    loaded = jm.load(tmp_path / "fit.jmjax")
    np.testing.assert_allclose(
        loaded.random_effects(visits()).select_dtypes(float),
        fit.random_effects().select_dtypes(float),
        atol=1e-9,
    )
