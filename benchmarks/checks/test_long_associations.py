"""Longer checks on the cases of `tests/test_associations.py`."""

import numpy as np

import jmjax as jm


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
