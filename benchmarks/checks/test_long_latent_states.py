"""Longer checks on the cases of `tests/test_latent_states.py`."""

import numpy as np
import pandas as pd
import pytest
from test_latent_states import by_state

import jmjax as jm


def test_a_simulated_cohort_is_recovered_scored_and_saved(tmp_path):
    model = jm.JointModel.from_dict(
        {
            "markers": {"y": {"formula": "y ~ 1"}},
            "events": {"death": {"formula": "Surv(start, stop, dead) ~ 1", "baseline": "exponential"}},
            "time": "t",
            "latent_states": 2,
        }
    )
    truth = {
        "y": by_state("Intercept", [0, 2]) | {"sigma": 0.5},
        "death": {"Intercept": -1.8, "state[T.2]": 1.5},
        "state": {"Intercept[state 1]": 0.5},
        "switching": {"Intercept[1 -> 2]": -1.2, "Intercept[2 -> 1]": -1.8},
    }
    entries = pd.DataFrame({"start": np.arange(500) % 2 * 2.0})
    visits, subjects, _ = model.simulate(truth, entries, visit_times=range(5), follow_up=5, seed=1)
    fit = model.fit(visits, subjects, starts=2)
    table = fit.summary()
    errors = (
        table.estimate - [truth[p][t] for p, t in zip(table.part, table.term, strict=True)]
    ) / table.std_error
    assert abs(errors).max() < 3

    fit.save(tmp_path / "fit.jmjax")
    loaded = jm.load(tmp_path / "fit.jmjax")
    assert str(loaded) == str(fit) and "Switching between latent states" in str(fit)
    assert (loaded.latent_state_probabilities(visits, subjects).state == visits.true_state).mean() > 0.97
    # Nearly sure of state 1 at first, and then a third of the way to the other.
    sure = pd.DataFrame({"id": 1, "t": 0.0, "y": [0.0] * 4})
    bounds = loaded.predict_markers(sure, entries[:1].assign(id=1), times=[0, 1.5])[["lower", "upper"]]
    np.testing.assert_allclose(bounds, [[0, 0], [0, 2]], atol=0.15)
    scores = loaded.score(visits, subjects, landmark=2, horizon=3).set_index(["model", "metric"]).estimate
    assert scores["joint", "auc"] > 0.6
    with pytest.raises(jm.ModelError, match=r"residuals\(\) is not available .* latent_states="):
        fit.marker_residuals(visits, subjects)
    assert fit.plot_diagnostics(visits, subjects).axes
