"""Predictive checks tell a wrong model from the right one."""

import cohorts
import numpy as np
from test_predictive import model, outside


def test_a_wrong_model_is_seen():
    tables = cohorts.straight_lines(2_000, 0, log_baseline=lambda t: -3.5 + 1.5 * np.log(t))
    right, wrong = (
        outside(table := each.fit(*tables).predictive_check(*tables, replicates=39))
        .groupby(table["statistic"])
        .mean()
        for each in (model(), model(event="Surv(stop, dead) ~ x", baseline="exponential"))
    )
    assert right.max() < 0.15
    assert wrong["incidence"] > 0.6
    assert wrong["mean"] > 0.2
