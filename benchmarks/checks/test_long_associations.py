"""Longer checks on the cases of `tests/test_associations.py`."""

import forecasts
import numpy as np
import pytest
from fixed import Fixed
from test_associations import dosed, float64, with_echoes

import jmjax as jm

__all__ = ["float64"]


def test_a_treatments_effect_through_a_square_counts_the_markers_variance(pbc):
    marker = jm.Marker("log(bili) ~ year + sex + (0 + sex | id)")
    death = jm.Event("Surv(years, status == 'dead') ~ I(value(y, lag=1)**2)", "exponential")
    model = jm.JointModel({"y": marker}, {"death": death}, time="year", covariance="diagonal")
    fit = model.fit(*pbc)
    beta, sd, times = fit.parameters["y"], fit.parameters["ranef"], np.array([0.5, 6])
    female = beta["Intercept"] + beta["year"] * (times - 1).clip(0)
    squares = (female + beta["sex[T.m]"]) ** 2 + sd["sd(y:sex[m])"] ** 2 - female**2 - sd["sd(y:sex[f])"] ** 2
    table = fit.treatment_effects(*pbc, treatment="sex", times=times)
    ratios = table.query("measure == 'hazard_ratio' and effect == 'mediated'")
    expected = fit.parameters["death"]["I(value(y, lag=1) ** 2)"] * squares
    np.testing.assert_allclose(np.log(ratios["estimate"]), expected, atol=1e-3)
    assert (ratios["lower"] < ratios["estimate"]).all() and (ratios["estimate"] < ratios["upper"]).all()


def test_doses_before_the_landmark_reach_the_hazard_after_it():
    whole, parameters = dosed(), dosed().parameters()
    result = Fixed.at(whole.model, parameters, whole.visits, whole.subjects)
    table = result.predict_risk(whole.visits, whole.subjects, landmark=1.8, times=[2.1, 3.5]).query("id < 3")
    assert len(table) == 6
    for row in table.itertuples():
        truth, visits, subjects = with_echoes(whole, row.id)
        brute = forecasts.Forecast(truth, parameters, subjects.iloc[0], visits, 1.8)
        assert row.risk == pytest.approx(brute.weights @ brute.risks(row.time)["death"], abs=5e-4)
