"""Longer checks on the cases of `tests/test_cross_validation.py`."""

from test_cross_validation import WINDOW, survival, tables

import jmjax as jm

__all__ = ["tables"]


def test_by_sampling(tables):
    fitted, sampled = (
        jm.cross_validate(survival(), tables[1], **WINDOW, folds=2, **options)
        for options in ({}, {"method": "sample", "draws": 100, "chains": 2})
    )
    gaps = (sampled.risks()["risk"] - fitted.risks()["risk"]).abs()
    assert 0 < gaps.max() < 0.03
    assert "did not converge in fold 1" in sampled.notes[0]
