"""Longer checks on the cases of `tests/test_latent_states.py`."""

import numpy as np
from test_latent_states import COUNTS, TABLES, TRENDS, fixed, level, subject

import jmjax as jm

__all__ = ["fixed"]


def test_states_and_markers_are_predicted_before_and_after_the_landmark(fixed):
    asked = {**TABLES, "landmark": 2, "times": [0.2, 2, 3.5]}
    states, markers = (
        fixed.predict_latent_states(**asked, level=None),
        fixed.predict_markers(**asked, level=None),
    )
    for t in asked["times"]:
        chances, own = subject(1).at(t, 2), "id == 1 and time == @t"
        np.testing.assert_allclose(states.query(own).estimate, chances.sum(1), atol=1e-3)
        means = [(chances * level(t)).sum(), (chances * np.exp(COUNTS + TRENDS * t)).sum()]
        np.testing.assert_allclose(markers.query(own).estimate, means, atol=2e-3)


def test_sampled_points_move_smoothly_where_a_spline_has_no_bends():
    marker, death = (
        jm.Marker("y ~ 1 + (0 + ps(year, df=4) | id)"),
        jm.Event("Surv(years, dead) ~ 1", "weibull"),
    )
    model = jm.JointModel({"y": marker}, {"death": death}, time="year", latent_states=2)
    truth = {
        "y": {"Intercept[state 1]": 0.2, "Intercept[state 2]": 2.2, "sigma": 0.5, "sd(ps(year, df=4))": 0},
        "death": {"Intercept": -1.6, "shape": 1, "state[T.2]": 0.3},
        "state": {"Intercept[state 1]": 0.3},
        "switching": {"Intercept[1 -> 2]": -1.5, "Intercept[2 -> 1]": -1.5},
        "ranef": {"sd(y:ps(year, df=4)[1])": 0.3},
    }
    options = {"visit_times": 0.7 * np.arange(7), "follow_up": 5, "knots": "planned", "seed": 1}
    visits, subjects, _ = model.simulate(truth, 150, **options)
    found = model.fit(visits, subjects).summary().dropna(subset="std_error")
    true = [truth[part][term] for part, term in zip(found.part, found.term, strict=True)]
    assert len(true) >= 10 and (abs(found.estimate - true) < 3 * found.std_error).all()
