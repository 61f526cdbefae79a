"""Longer checks on the cases of `tests/test_averaging.py`."""

import accuracy
import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from test_averaging import ASKED, fits, rivals, survival, tables

import jmjax as jm

__all__ = ["fits", "rivals", "tables"]


def test_a_mixture_is_scored_on_its_own_risks(fits, tables):
    mixed, at_risk = jm.average(fits), tables[1].query("stop > 2")
    risk = mixed.predict_risk(*tables, landmark=2, times=4, level=None).set_index("id")["risk"][at_risk["id"]]
    expected = accuracy.brier(*at_risk[["stop", "dead"]].to_numpy().T, np.ones(len(risk)), 4, risk.to_numpy())
    table = mixed.score(*tables, landmark=2, horizon=4).set_index(["model", "metric"])
    assert table.loc[("joint", "brier"), "estimate"] == pytest.approx(expected, abs=1e-6)


def test_posteriors_average_by_loo_and_with_fits(rivals, tables):
    posteriors = {name: survival(name).sample(*tables, seed=0) for name in "xz"}
    expected = softmax([posterior.loo().elpd for posterior in posteriors.values()])
    np.testing.assert_allclose(list(jm.average(posteriors, weights="loo").weights.values()), expected)
    both, alone = (
        r.score(*tables, landmark=2, horizon=4)
        for r in (jm.average(rivals["x"], posteriors["x"]), rivals["x"])
    )
    np.testing.assert_allclose(both["estimate"], alone["estimate"], atol=0.02)


def test_models_of_different_markers_share_the_latest_visit(fits, rivals, tables):
    visits, subjects = (table[table["id"] < 30] for table in tables)
    last = subjects.assign(seen=visits.groupby("id")["t"].max())
    each = [
        fit.predict_risk(visits, last, landmark="seen", within=1) for fit in (*fits.values(), rivals["x"])
    ]
    for given in ((visits, subjects), (visits.merge(subjects),)):
        table = jm.average(**fits, plain=rivals["x"]).predict_risk(*given, within=1)
        assert table["landmark"].tolist() == last["seen"].tolist()
        np.testing.assert_allclose(table["risk"], sum(own["risk"] for own in each) / 3)
    markers = jm.average(fits).predict_markers(visits, subjects, **ASKED)
    assert markers["id"].is_monotonic_increasing
    for name, fit in fits.items():
        own = markers[markers["marker"] == name].reset_index(drop=True)
        pd.testing.assert_frame_equal(own, fit.predict_markers(visits, subjects, **ASKED), atol=1e-9)
