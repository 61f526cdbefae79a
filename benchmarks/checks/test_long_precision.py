"""Longer checks on the cases of `tests/test_precision.py`."""

import cohorts
from test_precision import in_both

import jmjax as jm


def test_noise_in_the_information_leaves_the_smoothing_as_it_was():
    model = jm.JointModel.from_dict(cohorts.straight_line_model(baseline="pspline"))
    visits, subjects = cohorts.straight_lines(200, 0)
    in_both(visits.assign(y=1000 + visits["y"]), subjects, model)
