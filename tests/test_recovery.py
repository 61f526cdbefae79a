"""Simulated coefficients come back. Each cohort is large enough that a coefficient of zero would not pass."""

import cohorts
import numpy as np
import pandas as pd
import pytest
from scipy.interpolate import BSpline
from scipy.optimize import minimize_scalar
from scipy.special import log_expit, logsumexp

import jmjax as jm

pytestmark = pytest.mark.optimised

# Of a hundred correct estimates, all are this near the truth 19 times in 20.
STANDARD_ERRORS = 3.5


def check_recovered(fit, truth, *, clearly_not_zero=()):
    table = fit.summary().set_index(["part", "term"])
    for part, terms in truth.items():
        for term, value in terms.items():
            estimate, error = table.loc[(part, term), ["estimate", "std_error"]]
            assert abs(estimate - value) < STANDARD_ERRORS * error, (part, term, estimate, error)
            if part in clearly_not_zero:
                assert abs(value) > STANDARD_ERRORS * error, (part, term, "too few events to tell", error)


ASSOCIATIONS = {
    "by_value": {"value(y)": 0.5, "value(y):arm[T.b]": -0.6, "value(y):t": 0.15},
    "by_slope": {"slope(y)": 1.0, "slope(y):x": -0.8},
    "by_area": {"area(y)": 0.2, "area(y):x": 0.15},
    "by_average": {"average(y)": -0.5, "average(y):x": 0.4},
    "by_ranef": {
        "ranef(y)[Intercept]": 0.5,
        "ranef(y)[t]": -1.0,
        "ranef(y)[Intercept]:x": -0.4,
        "ranef(y)[t]:x": 0.9,
    },
}


@pytest.fixture(scope="module")
def five_causes():
    """Competing events, one for each form, that read the trajectory `0.5 + 0.4 t - 0.1 t^2 + b0 + b1 t`."""
    rng, count = np.random.default_rng(1), 2500
    level, slope = cohorts.draw_effects(rng, count, (0.8, 0.4), 0.3)
    x, treated = rng.standard_normal((count, 1)), rng.integers(0, 2, (count, 1))

    def value(t):
        return 0.5 + level + (0.4 + slope) * t - 0.1 * t**2

    def average(t):
        return 0.5 + level + (0.4 + slope) * t / 2 - 0.1 * t**2 / 3

    hazards = {
        "by_value": lambda t: (0.5 - 0.6 * treated + 0.15 * t) * value(t) + 0.3 * treated - 0.5,
        "by_slope": lambda t: (1.0 - 0.8 * x) * (0.4 + slope - 0.2 * t),
        "by_area": lambda t: (0.2 + 0.15 * x) * average(t) * t,
        "by_average": lambda t: (-0.5 + 0.4 * x) * average(t),
        "by_ranef": lambda t: (0.5 - 0.4 * x) * level + (-1.0 + 0.9 * x) * slope + 0 * t,
    }
    ends = np.array([cohorts.draw_event_times(rng, lambda t, f=f: f(t) - 2.8, 4) for f in hazards.values()])
    times = cohorts.draw_schedule(rng, count, 8, 4)
    y = value(times) + rng.normal(0, 0.3, times.shape)
    arm = np.where(treated, "b", "a")
    tables = cohorts.tables(times, {"y": y}, ends.min(0), 4.0, x=x, arm=arm, cause=ends.argmin(0))
    sides = ["value(y)*arm + value(y):t", *(f"{form}(y)*x" for form in ("slope", "area", "average", "ranef"))]
    events = {
        name: jm.Event(f"Surv(stop, (dead == 1) & (cause == {k})) ~ {side}", baseline="exponential")
        for k, (name, side) in enumerate(zip(hazards, sides, strict=True))
    }
    return jm.JointModel({"y": jm.Marker("y ~ t + I(t**2) + (t | id)")}, events, time="t").fit(*tables)


@pytest.mark.parametrize("event", ASSOCIATIONS)
def test_each_association_form_and_its_interactions(five_causes, event):
    check_recovered(five_causes, {event: ASSOCIATIONS[event]}, clearly_not_zero=[event])


def test_the_trajectory_despite_informative_dropout(five_causes):
    marker = {"Intercept": 0.5, "t": 0.4, "I(t ** 2)": -0.1, "sigma": 0.3}
    effects = {"sd(y:Intercept)": 0.8, "sd(y:t)": 0.4, "cor(y:Intercept,y:t)": 0.3}
    check_recovered(five_causes, {"y": marker, "ranef": effects}, clearly_not_zero=["y", "ranef"])


LATE_ENTRY = jm.JointModel(
    {"y": jm.Marker("y ~ t + (t | id)")},
    {"death": jm.Event("Surv(entry, stop, dead) ~ x + value(y)", baseline="exponential")},
    time="t",
    origin=0,
)


def survivors(count, seed, association, intercept):
    """Those of `count` subjects who live to their entry, and what the whole population follows."""
    rng = np.random.default_rng(seed)
    level, slope = cohorts.draw_effects(rng, count, (1.0, 0.3))
    x = rng.standard_normal((count, 1))

    def value(t):
        return level + (0.1 + slope) * t

    death = cohorts.draw_event_times(rng, lambda t: intercept + 0.4 * x + association * value(t), 8)
    entry = rng.uniform(0.5, 4, count)
    times = entry[:, None] + cohorts.draw_schedule(rng, count, 6, 4)
    y = value(times) + rng.normal(0, 0.4, times.shape)
    visits, subjects = cohorts.tables(times, {"y": y}, death, entry + 4, x=x, entry=entry)
    entered = death > entry
    assert entered.mean() < 0.4 and level[entered].mean() < -0.6
    truth = {
        "y": {"Intercept": 0.0, "t": 0.1, "sigma": 0.4},
        "death": {"Intercept": intercept, "x": 0.4, "value(y)": association},
        "ranef": {"sd(y:Intercept)": 1.0, "sd(y:t)": 0.3},
    }
    return visits, subjects[entered], truth


def test_delayed_entry_when_most_die_before_entering():
    visits, subjects, truth = survivors(4000, 3, association=1.0, intercept=-0.7)
    fit = LATE_ENTRY.fit(visits, subjects)
    check_recovered(fit, truth, clearly_not_zero=["death", "ranef"])
    assert fit.summary().set_index(["part", "term"]).loc[("y", "Intercept"), "std_error"] < 0.1
    assert f"of whom {len(subjects):,} entered after time 0" in str(fit)


KNOTS = np.arange(1, 8) * 5 / 8


def fit_pspline(death):
    subjects = pd.DataFrame({"id": range(len(death)), "stop": death.clip(max=5), "dead": death <= 5})
    event = jm.Event("Surv(stop, dead) ~ 1", knots=KNOTS.tolist())
    return jm.JointModel(events={"death": event}).fit(subjects=subjects)


def log_baseline(fit, t):
    return BSpline(np.arange(-3, 12) * 5 / 8, list(fit.parameters["death"].values()), 3)(t)


def test_pspline_follows_a_bent_hazard():
    def bent(t):
        return -1.8 + np.sin(1.5 * t)

    fit = fit_pspline(
        cohorts.draw_event_times(np.random.default_rng(4), lambda t: np.tile(bent(t), (5000, 1)), 5)
    )
    grid = np.linspace(0.2, 4.8, 24)
    np.testing.assert_allclose(log_baseline(fit, grid), bent(grid), atol=0.2)
    assert 5 < fit.degrees_of_freedom < 10.5
    assert f"{fit.degrees_of_freedom:.1f} effective degrees of freedom" in str(fit)


def test_pspline_labels_an_infinite_penalty():
    # Quantiles of a Gompertz distribution, so that not even noise bends the log hazard.
    cumulative = -np.log((np.arange(600) + 0.5) / 600)
    fit = fit_pspline(np.log1p(0.3 * cumulative / np.exp(-2)) / 0.3)
    grid = np.linspace(0, 5, 11)
    np.testing.assert_allclose(log_baseline(fit, grid), -2 + 0.3 * grid, atol=0.01)
    assert fit.degrees_of_freedom == pytest.approx(2, abs=0.01)
    assert "penalty is infinite" in str(fit)
    assert (fit.summary()["std_error"] < 0.5).all()


def test_sparse_binary_marker_escapes_the_bias_of_laplace():
    visits = cohorts.sparse_binary(4000, seed=5)
    model = jm.JointModel.from_dict(cohorts.sparse_binary_model())
    fit, laplace = model.fit(visits), model.fit(visits, integration="laplace")
    truth = {"flag": {"Intercept": -2, "t": 0.5}, "ranef": {"sd(flag:Intercept)": 2.5}}
    check_recovered(fit, truth, clearly_not_zero=list(truth))
    ours, theirs = fit.summary().iloc[-1], laplace.summary().iloc[-1]
    assert abs(theirs["estimate"] - ours["estimate"]) > 2 * ours["std_error"]

    intercept, slope, sd = fit.summary()["estimate"]
    z = np.linspace(-8, 8, 161)
    signs = 2 * visits["flag"].to_numpy()[:, None] - 1
    each = log_expit(signs * (intercept + slope * visits["t"].to_numpy()[:, None] + sd * z))
    exact = logsumexp(each.reshape(-1, 3, len(z)).sum(1) - z**2 / 2, 1) - logsumexp(-(z**2) / 2)
    assert fit.log_likelihood == pytest.approx(exact.sum(), abs=0.04)


def test_loadings_of_a_common_factor():
    rng, loadings = np.random.default_rng(7), np.array([0.8, -0.6, 0.7, 0.5, -0.4])
    names, times = [f"y{k}" for k in range(5)], cohorts.draw_schedule(rng, 500, 4, 3)
    effects = rng.standard_normal((500, 1)) * loadings + rng.standard_normal((500, 5)) * np.sqrt(
        1 - loadings**2
    )
    markers = {name: effects[:, [k]] + rng.normal(0, 0.5, times.shape) for k, name in enumerate(names)}
    fit = jm.JointModel(
        {name: jm.Marker(f"{name} ~ 1 + (1 | id)") for name in names}, time="t", covariance="factor", rank=1
    ).fit(cohorts.tables(times, markers, np.full(500, np.inf), 3.0)[0])
    truth = {f"loading({name}:Intercept,1)": value for name, value in zip(names, loadings, strict=True)}
    truth["cor(y0:Intercept,y1:Intercept)"] = loadings[0] * loadings[1]
    check_recovered(fit, {"ranef": truth}, clearly_not_zero=["ranef"])
    assert fit.degrees_of_freedom == 20


def test_pspline_penalty_maximises_the_integrated_likelihood():
    """Against penalised Poisson regression on a fine grid of times, with Laplace's method over the spline."""
    death = cohorts.draw_event_times(np.random.default_rng(8), lambda t: np.tile(np.sin(t) - 2, (800, 1)), 5)
    fit = fit_pspline(death)
    basis, t = BSpline(np.arange(-3, 12) * 5 / 8, np.eye(11), 3), (np.arange(2000) + 0.5) / 400
    exposure = (death[:, None] - t + 1 / 800).clip(0, 1 / 400).sum(0)
    at_events, on_grid = basis(death[death <= 5]).sum(0), basis(t)
    differences = np.diff(np.eye(11), 2, axis=0)

    def penalised(log_penalty):
        precision, coefficients = np.exp(log_penalty) * differences.T @ differences, np.full(11, -2.0)
        for _ in range(20):
            expected = exposure * np.exp(on_grid @ coefficients)
            information = on_grid.T * expected @ on_grid
            covariance = np.linalg.inv(information + precision)
            coefficients += covariance @ (at_events - expected @ on_grid - precision @ coefficients)
        log_likelihood = at_events @ coefficients - expected.sum()
        volume = len(differences) * log_penalty + np.linalg.slogdet(covariance)[1]
        evidence = log_likelihood + (volume - coefficients @ precision @ coefficients) / 2
        return evidence, log_likelihood, coefficients, covariance, np.trace(covariance @ information)

    best = minimize_scalar(lambda log_penalty: -penalised(log_penalty)[0], bounds=(-4, 10)).x
    _, log_likelihood, coefficients, covariance, freedom = penalised(best)
    table, errors = fit.summary(), np.sqrt(np.diag(covariance))
    np.testing.assert_allclose((table["estimate"] - coefficients) / errors, 0, atol=0.05)
    np.testing.assert_allclose(table["std_error"], errors, rtol=0.03)
    assert fit.degrees_of_freedom == pytest.approx(freedom, abs=0.05)
    assert fit.log_likelihood == pytest.approx(log_likelihood, abs=0.05)
