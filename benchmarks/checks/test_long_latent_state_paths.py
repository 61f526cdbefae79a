"""Longer checks on the cases of `tests/test_latent_state_paths.py`."""

import numpy as np
import pytest
from fixed import Fixed
from scipy import linalg, special
from test_latent_state_paths import LEVELS, TABLES, TRUTH, ahead, check_states_and_counts, model, switching


def test_a_treatment_acts_on_the_population_through_its_switching():
    result, times, first = Fixed.at(model(), TRUTH, *TABLES.values()), [1, 3], special.softmax([0.5, 0])
    table = result.treatment_effects(treatment="x", values=[0, 1], times=times, level=None)
    found = table.groupby(["part", "effect"]).estimate.apply(list)
    means = [np.array([first @ linalg.expm(switching(x) * t) @ LEVELS for t in times]) for x in (0, 1)]
    np.testing.assert_allclose(found["y", "total"], means[1] - means[0], atol=1e-6)
    risks = [ahead(first, x, times)[:, 2] for x in (0, 1)]
    np.testing.assert_allclose(found["death", "mediated"], risks[1] - risks[0], atol=5e-4)
    np.testing.assert_allclose(found["death", "direct"], 0, atol=1e-9)


@pytest.mark.parametrize("options", [{"clock": "reset"}, {"cure": True}], ids=["reset", "cure"])
def test_states_follow_the_latent_states_on_a_reset_clock_and_with_cure(options):
    check_states_and_counts(**options)
