"""Longer checks on the cases of `tests/test_latent_state_events.py`."""

import numpy as np
import pandas as pd
import pytest
from test_latent_state_events import chance, fixed, over_cure

__all__ = ["fixed"]


def test_simulated_deaths_have_the_chances_of_their_paths(fixed):
    entries = pd.DataFrame({"start": np.arange(6000) % 2 * 1.0})
    _, drawn, _ = fixed.simulate(entries, visit_times=[0, 1], follow_up=3.5, seed=1)
    for start, own in drawn.groupby("start"):
        alive = [over_cure(lambda seen, t=t: chance(seen, t), [], t, 0).sum() for t in (start, 1, 2, 3.2)]
        found = [1 - (own.dead * (own.stop <= t)).mean() for t in (1, 2, 3.2)]
        np.testing.assert_allclose(found, np.array(alive[1:]) / alive[0], atol=0.025)


def test_the_population_starts_in_each_state_and_is_partly_cured(fixed):
    found = fixed.mean_risk(times=2.5, level=None).set_index("event").estimate
    alive = over_cure(lambda seen: chance(seen, 2.5), [], 2.5, 0).sum()
    assert found["death"] == pytest.approx(1 - alive, abs=1e-4)
