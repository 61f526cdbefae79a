"""Longer checks on the cases of `tests/test_latent_states.py`."""

import numpy as np
from test_latent_states import COUNTS, TABLES, TRENDS, fixed, level, subject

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
