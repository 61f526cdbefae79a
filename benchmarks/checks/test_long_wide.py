"""Longer checks on the cases of `tests/test_wide.py`."""

from pandas.testing import assert_frame_equal
from test_wide import as_large, check_same_fit, cohort, fit

from jmjax.data import factored
from jmjax.data.design import apply
from jmjax.predict import picking
from jmjax.results.checks import marker_residuals

__all__ = ["as_large", "fit"]


def test_markers_drawn_in_sets_match_those_drawn_together(fit, monkeypatch):
    def found(**options):
        tables = cohort(6, seed=1)
        markers = fit.predict_markers(*tables, landmark=1, times=4, measurement=True, draws=4096, **options)
        return markers.set_index(["marker", "id"])[["estimate", "lower", "upper"]], fit.marker_residuals(
            *tables
        )

    together, residuals = found()
    monkeypatch.setattr(factored, "MANY_EFFECTS", 11)
    monkeypatch.setattr(picking, "IN_A_SET", 8)
    for options in ({}, {"markers": ["y1", "y4"]}):
        apart, own_residuals = found(**options)
        expected = together.loc[apart.index]
        gaps = (apart - expected).div(expected["upper"] - expected["lower"], axis=0).abs().max()
        assert (gaps < [0.002, 0.05, 0.05]).all(), gaps
    assert_frame_equal(own_residuals, residuals, atol=0.005, rtol=0)
    first = marker_residuals(fit._belief, apply(fit.design, *cohort(6, seed=1)), 2)
    assert_frame_equal(first, residuals[residuals["marker"].isin(["y0", "y1"])], atol=0.005, rtol=0)


def test_the_algebra_of_large_models_gives_the_same_fit_with_a_full_covariance(as_large, tmp_path):
    check_same_fit({}, as_large, tmp_path)
