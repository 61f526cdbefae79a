"""Calibration and ROC curves: a panel for each event and window, and a colour for each model."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from jmjax.plots import canvas
from jmjax.plots.canvas import PLAIN, Section

WINDOW = ["event", "landmark", "horizon"]
MODELS = {"joint": "Joint model", "landmark_cox": "Landmark Cox model"}
SYMBOLS = "os^D"
MAX_STEPS = 2000

Window = tuple[str, float, float]


def _looks(table: pd.DataFrame) -> tuple[pd.DataFrame, dict[str, dict[str, Any]]]:
    table = table.assign(model=table["model"].replace(MODELS))
    return table, canvas.looks(table["model"])


def _section(panels: list[Any], looks: dict[str, Any]) -> Section:
    return Section(panels, canvas.keys(looks), height=3.2 if len(panels) in (1, 2, 4) else 2.4)


def _square(axes: Axes, top: float, window: Window, x: str, y: str, empty: bool) -> None:
    canvas.reference(axes, 1)
    axes.set(xlim=(-0.02 * top, 1.02 * top), ylim=(-0.02 * top, 1.02 * top), aspect="equal")
    canvas.label(axes, x, y, "{}, from {:g} to {:g}".format(*window))
    if empty:
        axes.text(0.05, 0.9, "Too few outcomes", transform=axes.transAxes, **PLAIN)


def calibration(table: pd.DataFrame, smooth: bool) -> Section:
    """From `calibration()`."""
    table, looks = _looks(table)
    for k, look in enumerate(looks.values() if not smooth else ()):
        look.update(marker=SYMBOLS[k % len(SYMBOLS)], markersize=3.5, linestyle="none")
    return _section(canvas.panels(_calibration, table, WINDOW, looks=looks, smooth=smooth), looks)


def _calibration(axes: Axes, rows: pd.DataFrame, window: Window, looks: dict[str, Any], smooth: bool) -> None:
    for model, own in canvas.each(rows, "model"):
        if smooth:
            canvas.curve(axes, own, "observed", looks[model], "predicted")
        else:
            axes.vlines(own["predicted"], own["lower"], own["upper"], looks[model]["color"], linewidth=0.8)
            axes.plot(own["predicted"], own["observed"], **looks[model])
    top = np.nanmax(rows[["predicted", "observed", "upper"]].to_numpy(), initial=0.01)
    _square(axes, top, window, "Predicted risk", "Observed risk", not rows["observed"].count())


def roc(table: pd.DataFrame) -> Section:
    """From `roc()`."""
    table, looks = _looks(table)
    return _section(canvas.panels(_roc, table, WINDOW, looks=looks), looks)


def _roc(axes: Axes, rows: pd.DataFrame, window: Window, looks: dict[str, Any]) -> None:
    rows = rows.dropna(subset=["sensitivity", "specificity"])
    for k, (model, own) in enumerate(canvas.each(rows, "model")):
        x, y = 1 - own["specificity"].to_numpy(), own["sensitivity"].to_numpy()
        shown = canvas.evenly(len(x), MAX_STEPS)
        axes.plot(x[shown], y[shown], linewidth=1.3, **looks[model])
        height = 3 + 11 * (rows["model"].nunique() - 1 - k)
        axes.annotate(
            f"AUC {abs(np.trapezoid(y, x)):.3f}",
            (1, 0),
            (-3, height),
            "axes fraction",
            "offset points",
            ha="right",
            va="bottom",
            color=looks[model]["color"],
            **PLAIN,
        )
    _square(axes, 1, window, "1 \N{MINUS SIGN} specificity", "Sensitivity", rows.empty)
