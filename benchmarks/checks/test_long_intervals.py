"""Longer checks on the cases of `tests/test_intervals.py`."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from test_intervals import checked

import jmjax as jm


def test_counts_between_visits_are_simulated_fitted_and_predicted(tmp_path):
    event = checked("n", "exponential", "x + (1 | id)", recurrent=True)
    model = jm.JointModel(events={"flare": event}, time="t")
    truth = {"flare": {"Intercept": -0.5, "x": 0.5}, "ranef": {"sd(flare:Intercept)": 0.7}}
    subjects = pd.DataFrame({"x": np.arange(400) % 2})
    _, subjects, tables = model.simulate(
        truth, subjects, visit_times=range(4), jitter=0.3, follow_up=4, seed=0
    )
    assert tables["rows"]["stop"].max() < 3.3
    fit = model.fit(subjects=subjects, tables=tables)
    table = fit.summary()
    assert (abs(table["estimate"] - [-0.5, 0.5, 0.7]) < 3 * table["std_error"]).all()

    # The row that the landmark falls in is not yet known.
    fit.save(tmp_path / "fit.jmjax")
    rows = pd.DataFrame({"id": 1, "start": [0, 1.5], "stop": [1, 3], "n": [3, 9]})
    given = {"subjects": pd.DataFrame({"id": [1], "x": 0}), "tables": {"rows": rows}}
    counts = jm.load(tmp_path / "fit.jmjax").predict_counts(**given, landmark=2, times=4, level=None)
    b = np.linspace(-5, 5, 201)
    rate = np.exp(table["estimate"][0] + b)
    weights = stats.norm.pdf(b, 0, table["estimate"][2]) * stats.poisson.pmf(3, rate)
    assert counts["estimate"].item() == pytest.approx(2 * np.average(rate, weights=weights), rel=0.01)
    with pytest.raises(jm.ModelError, match="cannot be scored"):
        fit.score(subjects=subjects, tables=tables, landmark=1, horizon=2)
    with pytest.raises(jm.DataError, match="write n > 0"):
        model.fit(subjects=subjects, tables={"rows": tables["rows"].eval("n = n > 0")})
