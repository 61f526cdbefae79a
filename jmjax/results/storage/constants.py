"""Frozen constants as JSON: a spline's or polynomial's basis, a category, a baseline hazard."""

from __future__ import annotations

import functools
from dataclasses import fields
from typing import Any, get_type_hints

import numpy as np
import pandas as pd

from jmjax.kernels.baselines import BASELINES, Baseline, accelerated_law
from jmjax.kernels.curves import PiecewisePolynomial
from jmjax.results.storage.forms import ANY_NUMBER, any_number, conform, require
from jmjax.spec.events import Event
from jmjax.spec.parts import is_number

BASIS = {"knots": [float], "anchors": [float], "coefficients": [[[float]]]}
LEVEL = (
    str,
    bool,
    float,
    {"left": ANY_NUMBER, "right": ANY_NUMBER, "closed": {"left", "right", "both", "neither"}},
)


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
    """Its fields, each of which is a basis, a number, an array or the curve of an accelerated spline."""

    def describe(value: Any) -> Any:
        if isinstance(value, Baseline):
            return describe_baseline(value)
        return describe_basis(value) if isinstance(value, PiecewisePolynomial) else np.asarray(value).tolist()

    return {field.name: describe(getattr(baseline, field.name)) for field in fields(baseline)}


def rebuild_baseline(event: Event, saved: dict[str, Any], nested: bool = False) -> Baseline:
    made: Any = BASELINES[event.baseline]
    if event.scale == "aft" and not nested:
        made = accelerated_law(event.baseline, bool(event.time_offset))
    hints = get_type_hints(made)
    forms = {field.name: _form_of(hints[field.name]) for field in fields(made)}
    conform(saved, forms, "/frozen/baselines")

    def rebuild(value: Any, form: Any) -> Any:
        if form is dict:
            return rebuild_baseline(event, value, nested=True)
        return rebuild_basis(value) if form is BASIS else np.array(value, float)[()]

    baseline = made(**{name: rebuild(saved[name], form) for name, form in forms.items()})
    require(baseline.is_consistent(), "a baseline has the wrong shape, or knots out of order")
    return baseline


def _form_of(annotation: Any) -> Any:
    if annotation is PiecewisePolynomial:
        return BASIS
    if annotation is Any:
        return dict
    return functools.reduce(lambda form, _: [form], annotation.dims, float)  # type: ignore[arg-type,return-value]
