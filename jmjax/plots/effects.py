"""Effects that are curves, a panel each."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from jmjax.plots import canvas
from jmjax.plots.canvas import Section

ENDS = ["estimate", "lower", "upper"]
# The largest log ratio that an axis shows.
REACH = 25.0


def effects(table: pd.DataFrame, ratios: Mapping[str, str]) -> Section:
    """From `effect_curve()`. `ratios` names what each event's terms multiply."""
    curves = canvas.each(table, ["part", "term"])
    return Section(
        [functools.partial(_effect, rows=rows, ratio=ratios.get(part)) for (part, _), rows in curves]
    )


def _effect(axes: Axes, rows: pd.DataFrame, ratio: str | None) -> None:
    first, rows = rows.iloc[0], rows.sort_values("at")
    if ratio:
        rows[ENDS] = np.exp(rows[ENDS].clip(-REACH, REACH))
        shown = np.append(rows[ENDS].to_numpy(), 1)
        canvas.log_scale(axes, "y", (np.nanmin(shown) / 1.1, np.nanmax(shown) * 1.1))
    axes.axhline(1 if ratio else 0, color=canvas.GREY, linewidth=0.7)
    canvas.curve(axes, rows, "estimate", {"color": canvas.COLOURS[0]}, x="at")
    axes.margins(x=0)
    measure = f"{ratio.capitalize()} ratio" if ratio else "Effect"
    canvas.label(axes, first["variable"], measure, f"{first['part']}: {first['term']}")
