"""The tests of `tests/test_invariance.py` again, on a model with splines, a slope and an area."""

import pytest
from test_invariance import (
    Original,
    test_covariate_far_from_zero,
    test_one_table_for_two,
    test_row_order_and_text_ids,
    test_units,
)

__all__ = [
    "test_covariate_far_from_zero",
    "test_one_table_for_two",
    "test_row_order_and_text_ids",
    "test_units",
]


@pytest.fixture(scope="module")
def original():
    return Original("pspline")
