"""Longer checks on the cases of `tests/test_comparators.py`."""

import pytest
from test_comparators import model


@pytest.mark.parametrize("method", ["joint", "marker_only"])
def test_the_parametric_bootstrap_is_near_the_curvature(pbc, method):
    fit = model().fit(*pbc, method=method, std_errors="parametric_bootstrap", bootstrap=30, seed=1)
    ratios = fit.summary()["std_error"] / model().fit(*pbc, method=method).summary()["std_error"]
    # 30 replicates know a standard error to 13%.
    assert ratios.between(0.6, 1.4).all() and "Parametric bootstrap" in str(fit)
