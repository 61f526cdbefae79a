"""Longer checks on the cases of `tests/test_plots.py`."""

from test_plots import fit, tables

__all__ = ["fit", "tables"]


def test_a_window_with_too_few_outcomes_says_so(fit, tables):
    unscored = fit.plot_roc(*tables, landmark=3, horizon=[8, 40])
    assert [text.get_text() for text in unscored.axes[-1].texts] == ["Too few outcomes"]
