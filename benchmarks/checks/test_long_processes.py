"""Longer checks on the cases of `tests/test_processes.py`."""

from process_cases import case_named
from test_processes import float64

__all__ = ["float64"]


def test_gradient_matches_differences():
    assert case_named("weibull_illness").gradient_error() < 1e-6
