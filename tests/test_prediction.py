"""Dynamic predictions against brute force, closed forms, JMbayes2 and simulated truth."""

import functools

import cohorts
import forecasts
import jax
import numpy as np
import pandas as pd
import pytest
from cases import case_named
from fixed import Fixed
from scipy import integrate, stats

import jmjax as jm

# Half of what is promised.
TOLERANCE = 0.001
RISK_CASES = ("families", "projected", "changing_covariates")


@functools.cache
def lines():
    return jm.JointModel.from_dict(cohorts.straight_line_model()).fit(*cohorts.straight_lines(1500, 11))


def brute_force(name, landmarks):
    case = case_named(name)
    with jax.enable_x64(True):
        parameters = case.parameters()
    subjects = case.subjects[case.subjects["id"].isin([1, 2, 5])]
    visits = case.visits[case.visits["id"].isin(subjects["id"])]

    @functools.cache
    def truth(id, landmark):
        (person,) = subjects[subjects["id"] == id].to_dict("records")
        return forecasts.Forecast(case.truth, parameters, person, visits, landmark)

    result = Fixed.at(case.model, parameters, case.visits, case.subjects)
    return result, {"visits": visits, "subjects": subjects, "landmark": landmarks}, truth


def check_interval(forecast, values, row):
    assert forecast.share_below(values, row.lower) == pytest.approx(0.025, abs=0.01)
    assert forecast.share_below(values, row.upper) == pytest.approx(0.975, abs=0.01)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.quick, pytest.mark.optimised] * (name == "families"))
        for name in RISK_CASES
    ],
)
def test_risks_and_intervals_match_brute_force(name):
    result, tables, truth = brute_force(name, [2.2] if name != "families" else [0, 2.2])
    table = result.predict_risk(**tables, times=3.9)
    assert len(table) >= 2
    risks = functools.cache(lambda *case: truth(*case).risks(3.9))
    for row in table.itertuples():
        forecast, values = truth(row.id, row.landmark), risks(row.id, row.landmark)[row.event]
        assert row.risk == pytest.approx(forecast.weights @ values, abs=TOLERANCE)
        check_interval(forecast, values, row)


@pytest.mark.parametrize("name", ["families", "projected", "uneven_visits", "changing_covariates"])
def test_trajectories_and_intervals_match_brute_force(name):
    result, tables, truth = brute_force(name, 2.2)
    table = result.predict_markers(**tables, times=[0.5, 3.9])
    assert len(table) >= 4
    for row in table.itertuples():
        forecast = truth(row.id, row.landmark)
        values = forecast.marker(row.marker, row.time)
        assert row.estimate == pytest.approx(forecast.weights @ values, abs=0.01 * (row.upper - row.lower))
        check_interval(forecast, values, row)


def test_new_measurements_of_each_family():
    result, tables, truth = brute_force("families", 2.2)
    sigma = result.design.layout.nest(result.design.layout.to_reported(result.free))["y"]["sigma"]
    cdfs = {
        "y": lambda bound, mean: stats.norm.cdf(bound, mean, sigma),
        "flag": stats.bernoulli.cdf,
        "count": stats.poisson.cdf,
    }
    for row in result.predict_markers(**tables, times=3, measurement=True, level=0.8).itertuples():
        forecast, step = truth(row.id, 2.2), row.marker != "y"
        means = forecast.marker(row.marker, 3)
        for bound, share in ((row.lower, 0.1), (row.upper, 0.9)):
            assert not step or bound == round(bound)
            assert forecast.weights @ cdfs[row.marker](bound, means) > share - 0.015
            assert forecast.weights @ cdfs[row.marker](bound - step, means) < share + 0.015


def test_a_mixed_model_predicts_its_best_linear_predictor():
    visits, subjects = cohorts.straight_lines(200, 0)
    fit = jm.JointModel({"y": jm.Marker("y ~ t + (t | id)")}, time="t").fit(visits, subjects)
    table = fit.predict_markers(visits, times=[0, 4])
    effects, fixed = fit.random_effects().set_index("id").loc[table["id"]], fit.parameters["y"]
    expected = fixed["Intercept"] + effects["y:Intercept"].to_numpy()
    expected += (fixed["t"] + effects["y:t"].to_numpy()) * table["time"]
    np.testing.assert_allclose(table["estimate"], expected, atol=1e-8)
    with pytest.raises(jm.ModelError, match="no events"):
        fit.predict_risk(visits, times=4)


@pytest.mark.parametrize("options", [{"covariance": "diagonal"}, {"covariance": "factor", "rank": 1}])
def test_it_does_so_under_other_covariances(pbc, options):
    markers = {name: jm.Marker(f"log({name}) ~ year + (year | id)") for name in ("bili", "albumin")}
    fit = jm.JointModel(markers, time="year", **options).fit(*pbc)
    table, effects = fit.predict_markers(*pbc, times=0, markers="bili"), fit.random_effects()
    expected = fit.parameters["bili"]["Intercept"] + effects["bili:Intercept"]
    np.testing.assert_allclose(table["estimate"], expected, atol=1e-6)


def test_competing_constant_hazards_in_closed_form_with_their_uncertainty():
    subjects = cohorts.awkward(400)[1]
    events = {
        name: jm.Event(f"Surv(stop, cause == {k}) ~ 1", "exponential") for k, name in ((1, "a"), (2, "b"))
    }
    fit = jm.JointModel(events=events).fit(subjects=subjects)
    table = fit.predict_risk(subjects=subjects[["id"]][:1], landmark=1, times=[1, 3, 60]).set_index("event")
    counts = np.array([(subjects["cause"] == k).sum() for k in (1, 2)])
    log_rates = np.log(counts / subjects["stop"].sum())

    def risk(rates, span):
        return rates[..., 0] / rates.sum(-1) * -np.expm1(-rates.sum(-1) * span)

    np.testing.assert_allclose(
        table.loc["a", "risk"], risk(np.exp(log_rates), np.array([0, 2, 59])), atol=1e-6
    )
    assert table.loc[table["time"] == 60, "risk"].sum() == pytest.approx(1)
    draws = risk(np.exp(np.random.default_rng(0).normal(log_rates, counts**-0.5, (100_000, 2))), 2)
    found = table.loc["a", ["lower", "upper"]].iloc[1]
    np.testing.assert_allclose(found, np.quantile(draws, [0.025, 0.975]), atol=0.25 * draws.std())


def test_past_its_last_knot_a_spline_log_hazard_goes_on_straight():
    subjects = cohorts.straight_lines(400, 1)[1]
    fit = jm.JointModel(events={"death": jm.Event("Surv(stop, dead) ~ 1")}).fit(subjects=subjects)
    before, at_end = np.log(fit.baseline_hazard([5 - 1e-6, 5], level=None)["estimate"])
    gained = integrate.quad(lambda t: np.exp(at_end + (at_end - before) * 1e6 * (t - 5)), 6, 8)[0]
    table = fit.predict_risk(subjects=subjects[["id"]][:1], landmark=6, times=8)
    assert table["risk"].item() == pytest.approx(-np.expm1(-gained), abs=1e-5)


def test_surviving_to_the_landmark_is_news():
    """With no visits, only survival can tell a patient's trajectory from the population's."""
    patient = pd.DataFrame({"id": ["new"], "x": [0.0]})
    table = lines().predict_markers(subjects=patient, landmark=[0, 4], times=4)
    fixed = lines().parameters["y"]
    assert table["estimate"][0] == pytest.approx(fixed["Intercept"] + 4 * fixed["t"], abs=1e-8)
    assert table["estimate"][1] < table["estimate"][0] - 0.4


def test_fewer_fitted_subjects_give_wider_intervals():
    """Visits this dense leave almost no doubt about the patient, so what is left is the parameters'."""
    t = np.linspace(0, 1, 3000)
    visits, patient = pd.DataFrame({"id": 1, "t": t, "y": 1 + 0.2 * t}), pd.DataFrame({"id": [1], "x": [0.0]})
    small = jm.JointModel.from_dict(cohorts.straight_line_model()).fit(*cohorts.straight_lines(100, 11))
    wide, narrow = (fit.predict_risk(visits, patient, within=1).iloc[0] for fit in (small, lines()))
    assert wide["upper"] - wide["lower"] > 2.5 * (narrow["upper"] - narrow["lower"])
