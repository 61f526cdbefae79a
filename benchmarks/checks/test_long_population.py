"""Longer checks on the cases of `tests/test_population.py`."""

import cohorts
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from test_population import TIMES, fit, trial

import jmjax as jm


def test_a_count_has_its_lognormal_mean_however_skewed():
    visits = cohorts.straight_lines(300, 0)[0]
    visits["n"] = np.random.default_rng(0).poisson(np.exp(visits["y"]))
    result = jm.JointModel({"n": jm.Marker("n ~ t + (t | id)", "poisson")}, time="t").fit(visits)
    row, fixed = np.array([1, 15]), list(result.parameters["n"].values())
    variance = row @ result.random_effects_covariance().to_numpy() @ row
    assert variance > 9
    assert result.mean_trajectory(times=15)["estimate"].item() == pytest.approx(
        np.exp(row @ fixed + variance / 2)
    )


def test_row_order_and_ids_change_nothing():
    subjects = trial()[1][1]
    shuffled = subjects.sample(frac=1, random_state=0).assign(id=range(len(subjects)))
    found, expected = (
        fit().mean_risk(subjects=table, times=TIMES, by="arm") for table in (shuffled, subjects)
    )
    pd.testing.assert_frame_equal(found, expected, rtol=0, atol=1e-12)
    apart = fit().mean_risk(subjects=subjects.query("arm == 'new'"), times=TIMES)
    np.testing.assert_allclose(expected.query("arm == 'new'")["estimate"], apart["estimate"])


def test_the_naive_curve_is_the_mixed_model_and_dropout_biases_it():
    visits, subjects = trial()[1]
    table = (
        fit()
        .mean_trajectory(visits, subjects, times=4, by="arm")
        .query("arm == 'control'")
        .set_index("curve")
    )
    alone = jm.JointModel({"y": jm.Marker("y ~ t*arm + (t | id)")}, time="t").fit(visits, subjects)
    expected = alone.parameters["y"]["Intercept"] + 4 * alone.parameters["y"]["t"]
    assert table.loc["naive", "estimate"] == pytest.approx(expected, abs=1e-6)
    assert table.loc["joint", "lower"] < 2.6 < table.loc["joint", "upper"]
    assert table.loc["survivors", "upper"] < table.loc["naive", "lower"] and table.loc["naive", "upper"] < 2.6


def test_a_binary_marker_averages_probabilities_not_log_odds():
    result = jm.JointModel.from_dict(cohorts.sparse_binary_model()).fit(cohorts.sparse_binary(300, 0))
    fixed, sd = result.parameters["flag"], result.parameters["ranef"]["sd(flag:Intercept)"]
    expected = stats.norm(fixed["Intercept"] + fixed["t"], sd).expect(special.expit)
    assert result.mean_trajectory(times=1)["estimate"].item() == pytest.approx(expected, abs=1e-4)
