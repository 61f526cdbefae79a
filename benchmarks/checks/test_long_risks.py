"""Longer checks on the cases of `tests/test_prediction.py`."""

import cohorts
import numpy as np
import pytest
import test_prediction
from fixed import Fixed

import jmjax as jm


def test_a_posterior_averages_the_risks_at_its_draws():
    visits, subjects = cohorts.straight_lines(100, 3)
    model = jm.JointModel.from_dict(cohorts.straight_line_model())
    posterior = model.sample(visits, subjects, draws=100, chains=2, seed=0)
    ask = {"visits": visits[visits["id"] < 6], "subjects": subjects[:6], "landmark": 0.5, "times": 4}
    draws = posterior.samples.draws.free.reshape(200, -1)
    each = [Fixed(posterior.design, free).predict_risk(**ask, level=None)["risk"] for free in draws]
    np.testing.assert_allclose(posterior.predict_risk(**ask)["risk"], np.mean(each, 0), atol=0.004)
    np.testing.assert_allclose(
        posterior.predict_risk(**ask, draws=16384)["risk"], np.mean(each, 0), atol=0.001
    )


@pytest.mark.parametrize("name", ["forms", "projected_beside_binary", "entry_after_earliest"])
def test_more_risks_and_intervals_match_brute_force(name):
    test_prediction.test_risks_and_intervals_match_brute_force(name)
