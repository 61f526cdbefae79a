"""A simulation study: how far each method is from unbiased estimates, right errors and right coverage."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from jmjax.plots import canvas
from jmjax.plots.canvas import GREY, PLAIN, Section

SHAPES = "osD^v<>"


def sections(summary: pd.DataFrame, level: float) -> list[Section]:
    """One for each scenario of a study's `summary()`."""
    looks = {
        method: {"color": look["color"], "marker": SHAPES[k % len(SHAPES)], "linestyle": "none"}
        for k, (method, look) in enumerate(canvas.looks(summary["method"]).items())
    }
    several = summary["scenario"].nunique() > 1
    return [_section(rows, looks, level, name * several) for name, rows in canvas.each(summary, "scenario")]


def _section(rows: pd.DataFrame, looks: Mapping[str, dict[str, Any]], level: float, title: str) -> Section:
    spread = rows["empirical_se"].where(rows["empirical_se"] > 0)
    ratio = rows["model_se"] / spread
    ratio_error = ratio * np.hypot(
        rows["model_se_mcse"] / rows["model_se"], rows["empirical_se_mcse"] / spread
    )
    measures = {
        "Bias / empirical SE": (rows["bias"] / spread, rows["bias_mcse"] / spread, 0.0),
        "Model SE / empirical SE": (ratio, ratio_error, 1.0),
        f"Coverage of {100 * level:g}% intervals": (rows["coverage"], rows["coverage_mcse"], level),
    }
    place, names = pd.factorize(rows["part"] + ": " + rows["term"])
    panels = [
        functools.partial(
            _panel,
            rows=rows.assign(place=place, value=value, error=error),
            names=[canvas.wrap(name, 30, lines=1) * (k == 0) for name in names],
            looks=looks,
            ideal=ideal,
            measure=measure,
        )
        for k, (measure, (value, error, ideal)) in enumerate(measures.items())
    ]
    height = 0.55 + len(names) * max(canvas.LINE_HEIGHT, 0.08 * (len(looks) + 1))
    return Section(panels, canvas.keys(looks), columns=3, height=height, title=title)


def _panel(
    axes: Axes,
    rows: pd.DataFrame,
    names: list[str],
    looks: Mapping[str, dict[str, Any]],
    ideal: float,
    measure: str,
) -> None:
    axes.axvline(ideal, color=GREY, linewidth=0.7)
    for k, (method, look) in enumerate(looks.items(), 1):
        own = rows[rows["method"] == method]
        height = own["place"] - 0.5 + k / (len(looks) + 1)
        axes.errorbar(own["value"], height, xerr=1.96 * own["error"], markersize=2.5, elinewidth=0.9, **look)
    for place in range(1, len(names), 2):
        axes.axhspan(place - 0.5, place + 0.5, color=GREY, alpha=0.1, linewidth=0)
    axes.set_yticks(range(len(names)), names, **PLAIN)
    axes.tick_params(axis="y", length=0)
    axes.set_ylim(len(names) - 0.5, -0.5)
    canvas.label(axes, measure)
