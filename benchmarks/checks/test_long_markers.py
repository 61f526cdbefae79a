"""Longer checks on the cases of `tests/test_markers.py`."""

import pandas as pd
import pytest
from test_markers import GRADES, graded, items

import jmjax as jm

__all__ = ["items"]


def test_an_average_keeps_each_categorys_chance(graded_fit, items):
    # With no measurement, no limit is needed.
    asked = {"subjects": items[1][["id"]].head(2), "times": [1], "level": None}
    alone = graded_fit.predict_categories(**asked)
    assert list(alone["category"]) == 2 * GRADES
    assert alone["estimate"].sum() == pytest.approx(2)
    pd.testing.assert_frame_equal(jm.average(graded_fit, graded_fit).predict_categories(**asked), alone)


@pytest.fixture(scope="module")
def graded_fit(items):
    return graded().fit(*items)
