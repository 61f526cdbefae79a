"""Longer checks on the cases of `tests/test_recovery.py`."""

import cohorts
import numpy as np
import pytest
from scipy.special import expit
from test_recovery import LATE_ENTRY, check_recovered, survivors

import jmjax as jm


@pytest.mark.parametrize(("association", "seed"), [(1.5, 0), (1.5, 1), (2.5, 0)])
def test_delayed_entry_when_survival_cuts_the_random_effects_off_sharply(association, seed):
    """A coarse rule understates the chance of reaching entry, which rewards a climb away from the truth."""
    visits, subjects, truth = survivors(800, seed, association, intercept=0.0)
    fit = LATE_ENTRY.fit(visits, subjects, max_time=60)
    check_recovered(fit, truth)


def test_associations_with_binary_and_count_markers():
    rng, count = np.random.default_rng(2), 1200
    liability, rate = cohorts.draw_effects(rng, count, (1.5, 0.7), -0.4)
    x = rng.standard_normal((count, 1))

    def log_hazard(t):
        return -2 + 0.4 * (-0.5 + 0.3 * t + liability) + (0.6 - 0.4 * x) * (0.2 - 0.1 * t + rate)

    times = cohorts.draw_schedule(rng, count, 6, 4)
    weeks = rng.uniform(1, 4, times.shape)
    markers = {
        "flag": rng.binomial(1, expit(-0.5 + 0.3 * times + liability)),
        "count": rng.poisson(weeks * np.exp(0.2 - 0.1 * times + rate)),
        "weeks": weeks,
    }
    fit = jm.JointModel(
        {
            "flag": jm.Marker("flag ~ t + (1 | id)", family="bernoulli"),
            "count": jm.Marker("count ~ t + offset(log(weeks)) + (1 | id)", family="poisson"),
        },
        {"death": jm.Event("Surv(stop, dead) ~ value(flag) + value(count)*x", baseline="exponential")},
        time="t",
    ).fit(*cohorts.tables(times, markers, cohorts.draw_event_times(rng, log_hazard, 4), 4.0, x=x))
    truth = {
        "flag": {"Intercept": -0.5, "t": 0.3},
        "count": {"Intercept": 0.2, "t": -0.1},
        "death": {"Intercept": -2, "value(flag)": 0.4, "value(count)": 0.6, "value(count):x": -0.4},
        "ranef": {
            "sd(flag:Intercept)": 1.5,
            "sd(count:Intercept)": 0.7,
            "cor(flag:Intercept,count:Intercept)": -0.4,
        },
    }
    check_recovered(fit, truth, clearly_not_zero=list(truth))
