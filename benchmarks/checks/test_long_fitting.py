"""Longer checks on the cases of `tests/test_fitting.py`."""

import cohorts
import numpy as np
from test_fitting import LINES


def test_standard_errors_when_a_noisy_marker_drives_the_hazard():
    """Here a rule that is good enough for the estimates is 3% off in the curvature."""
    rng = np.random.default_rng(2)
    level, slope = cohorts.draw_effects(rng, 400, (1.0, 0.4))
    x = rng.standard_normal((400, 1))
    death = cohorts.draw_event_times(rng, lambda t: -2 + 0.4 * x + 2.5 * (level + slope * t), 5)
    times = cohorts.draw_schedule(rng, 400, 4, 5)
    tables = cohorts.tables(
        times, {"y": level + slope * times + rng.normal(0, 1.2, times.shape)}, death, 5.0, x=x
    )
    default, fine = (LINES.fit(*tables, integration=rule).summary() for rule in (None, 45))
    np.testing.assert_allclose(default["std_error"], fine["std_error"], rtol=0.015)
