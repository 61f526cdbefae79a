"""Longer checks on the cases of `tests/test_accelerated.py`."""

import numpy as np
import pytest
from scipy import stats
from test_accelerated import cohort

import jmjax as jm


def test_the_default_baseline_finds_the_law_in_any_unit_and_origin(tmp_path):
    law = stats.fisk(2)
    subjects = cohort(law, 0.8, 0, 3)
    model = jm.JointModel(events={"death": jm.Event("Surv(t, hit) ~ x", scale="aft")})
    fit = model.fit(subjects)
    found = fit.parameters["death"]
    assert found["x"] == pytest.approx(0.8, abs=0.06)
    other = model.fit(subjects.assign(t=365 * subjects["t"], x=10 * subjects["x"] + 500)).parameters["death"]
    moved = {"x": found["x"] / 10, "Intercept": found["Intercept"] + np.log(365) - 50 * found["x"]}
    assert other == pytest.approx(found | moved, rel=1e-3, abs=1e-3)

    fit.save(tmp_path / "fit.jmjax")
    saved, times = jm.load(tmp_path / "fit.jmjax"), np.array([0.5, 1, 3])
    hazards = saved.baseline_hazard(times, cumulative=True)
    assert ((hazards["lower"] < -law.logsf(times)) & (-law.logsf(times) < hazards["upper"])).all()
    np.testing.assert_allclose(hazards["estimate"], fit.baseline_hazard(times, cumulative=True)["estimate"])
