"""Longer checks on the cases of `tests/test_mixtures.py`."""

import mixtures
import pandas as pd
import pytest
import test_mixtures
from fixed import Fixed
from scipy import stats
from test_mixtures import CASES, PREDICTED, model_of, tables

__all__ = ["tables"]


@pytest.mark.parametrize("name", ["classes", "skew_normal"])
def test_population_curves_and_simulated_cohorts_equal_brute_force(name, tables):
    model, (options, parameters) = model_of(name), CASES[name]
    result, nobody = Fixed.at(model, parameters, *tables), tables[0].iloc[:0]
    each = list(mixtures.points(options, parameters, {"id": 0, "x": 1, "start": 0}, nobody, 0.0))
    weights = mixtures.posterior(each)
    risk, mean = mixtures.risk(each, weights, 0, 4), mixtures.trajectory(each, weights, 4)
    assert result.mean_risk(at={"x": 1}, times=4, level=None)["estimate"][0] == pytest.approx(risk, abs=2e-3)
    assert result.mean_trajectory(at={"x": 1}, times=4, level=None)["estimate"][0] == pytest.approx(
        mean, abs=1e-3
    )

    # Half enter late, and those who live to do so are not like the rest.
    planned = pd.DataFrame({"id": range(8000), "x": 1, "start": [0, 2.0] * 4000})
    visits, subjects, _ = model.simulate(parameters, planned, visit_times=[0, 2], follow_up=4, seed=1)
    later = list(mixtures.points(options, parameters, {"id": 0, "x": 1, "start": 0}, nobody, 2.0))
    for start, own in ((0, each), (2, later)):
        entrants, shares = subjects[subjects["start"] == start], mixtures.posterior(own)
        chances = {"dead": mixtures.risk(own, shares, start, 4)} | (
            {"first": shares[0].sum()} if own[1:] else {}
        )
        entrants = entrants.assign(first=entrants.get("true_class", 0) == 1)
        for column, chance in chances.items():
            assert stats.binomtest(int(entrants[column].sum()), len(entrants), chance).pvalue > 1e-3
        first = visits[visits["id"].isin(entrants["id"]) & (visits["t"] == start)]["y"]
        assert stats.ttest_1samp(first, mixtures.trajectory(own, shares, start)).pvalue > 1e-3


@pytest.mark.parametrize("name", [name for name in CASES if name not in PREDICTED])
def test_more_predictions_equal_brute_force(name, tables):
    test_mixtures.test_predictions_equal_brute_force(name, tables)
