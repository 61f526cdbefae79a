"""Frozen constants as JSON: a spline's or polynomial's basis, a category, a baseline hazard."""

from typing import Any

import numpy as np
import pandas as pd

from jmjax.kernels.baselines import BASELINES, Baseline, LogLinear, PSpline, Weibull
from jmjax.kernels.curves import PiecewisePolynomial
from jmjax.results.storage.forms import ANY_NUMBER, any_number, conform, require
from jmjax.spec.parts import is_number

BASIS = {"knots": [float], "anchors": [float], "coefficients": [[[float]]]}
LEVEL = (
    str,
    bool,
    float,
    {"left": ANY_NUMBER, "right": ANY_NUMBER, "closed": {"left", "right", "both", "neither"}},
)
BASELINE_FORMS = {
    "weibull": {"log_typical_time": float},
    "exponential": {"basis": BASIS},
    "piecewise": {"basis": BASIS},
    "pspline": {"basis": BASIS, "knot_averages": [float]},
}


def describe_basis(basis: PiecewisePolynomial) -> dict[str, Any]:
    tables = {"knots": basis.edges, "anchors": basis.anchors, "coefficients": basis.coefficients}
    return {name: table.tolist() for name, table in tables.items()}


def rebuild_basis(saved: dict[str, Any]) -> PiecewisePolynomial:
    knots, anchors, table = (np.array(saved[name], float) for name in BASIS)
    require(table.size and table.shape[2] == len(anchors) == len(knots) + 1, "a basis has the wrong shape")
    require((np.diff(knots) > 0).all(), "a basis has knots out of order")
    return PiecewisePolynomial(knots, anchors, table)


def describe_level(level: Any) -> Any:
    """Text, a number, a boolean, or an interval from `pandas.cut`. Anything else goes by its name."""
    level = level.item() if isinstance(level, np.generic) else level
    if isinstance(level, pd.Interval) and isinstance(level.left, int | float | np.number):
        ends = [
            int(x) if isinstance(x, int | np.integer) else any_number(float(x))
            for x in (level.left, level.right)
        ]
        return {"left": ends[0], "right": ends[1], "closed": level.closed}
    return level if isinstance(level, int | float) and is_number(level * 1) else f"{level}"


def rebuild_level(saved: Any) -> Any:
    if not isinstance(saved, dict):
        return saved
    left, right = (float(x) if isinstance(x, str) else x for x in (saved["left"], saved["right"]))
    return pd.Interval(left, right, saved["closed"])


def describe_baseline(baseline: Baseline) -> dict[str, Any]:
    if isinstance(baseline, Weibull):
        return {"log_typical_time": float(baseline.log_typical_time)}
    assert isinstance(baseline, LogLinear)
    averages = {"knot_averages": baseline.knot_averages.tolist()} if isinstance(baseline, PSpline) else {}
    return {"basis": describe_basis(baseline.basis), **averages}


def rebuild_baseline(kind: str, saved: dict[str, Any]) -> Baseline:
    conform(saved, BASELINE_FORMS[kind], "/frozen/baselines")
    if kind == "weibull":
        return Weibull(np.float64(saved["log_typical_time"]))
    basis = rebuild_basis(saved["basis"])
    if kind != "pspline":
        baseline: Baseline = BASELINES[kind](basis)  # type: ignore[call-arg]
        require(len(baseline.terms()) == len(basis.coefficients), "a baseline has the wrong shape")
        return baseline
    averages = np.array(saved["knot_averages"], float)
    require(len(averages) == len(basis.coefficients), "a baseline has the wrong shape")
    require((np.diff(averages) > 0).all(), "a baseline has knots out of order")
    return PSpline(basis, averages)
