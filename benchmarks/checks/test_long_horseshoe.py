"""Longer checks on the cases of `tests/test_horseshoe.py`."""

import numpy as np
from cohorts import draw_event_times, tables

import jmjax as jm


def test_a_fit_picks_three_effects_out_of_fifty():
    rng, count = np.random.default_rng(0), 1000
    x, truth = rng.standard_normal((50, count)) + 0.5 * rng.standard_normal(count), np.zeros(50)
    truth[[3, 20, 41]] = 0.5, -0.4, 0.3
    death = draw_event_times(rng, lambda t: (truth @ x - 1.5)[:, None] + 0 * t, 4, 10)
    columns = {f"x{k}": column for k, column in enumerate(x)}
    _, subjects = tables(np.zeros((count, 1)), {}, death, 4.0, **columns)
    event = jm.Event(f"Surv(stop, dead) ~ {' + '.join(columns)}", "exponential")
    fit = jm.JointModel({}, {"death": event}, time="t", priors={"death": {"x*": jm.Horseshoe()}}).fit(
        None, subjects
    )
    found = fit.summary().set_index("term").loc[list(columns)]
    assert np.flatnonzero(found["lower"] * found["upper"] > 0).tolist() == [3, 20, 41]
    assert (abs(found["estimate"] - truth) < 3 * found["std_error"]).all()
    # Unshrunk, each has a standard error of about 0.04.
    assert np.sqrt(np.mean(found["estimate"][truth == 0] ** 2)) < 0.015
    assert fit.degrees_of_freedom < 20 and "posterior means" in str(fit)
