"""A predictive check: what was observed, over the band of the simulated cohorts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from jmjax.plots import canvas
from jmjax.plots.canvas import COLOURS, INK, Section

OF_EVENTS = {"incidence": "Cumulative incidence", "cumulative_rate": "Cumulative rate"}
OBSERVED: dict[str, Any] = {"color": INK, "linewidth": 0.9}
EXPECTED = {"color": COLOURS[0], "linestyle": canvas.DASHES[1]}
OUTSIDE: dict[str, Any] = {"color": COLOURS[1], "linestyle": "", "marker": "D"}


def predictive(table: pd.DataFrame, clock: str, scales: Mapping[str, str], level: float) -> Section:
    """From `predictive_check()`."""
    legend: dict[str, Artist] = {
        "Observed": canvas.key(**OBSERVED),
        "Simulated median": canvas.key(**EXPECTED),
        f"{100 * level:g}% of simulated cohorts": Patch(color=COLOURS[0], alpha=0.17, linewidth=0),
    }
    if _outside(table).any():
        legend["Outside the band"] = canvas.key(**OUTSIDE)
    return Section(canvas.panels(_panel, table, ["part", "statistic"], clock=clock, scales=scales), legend)


def _panel(
    axes: Axes, rows: pd.DataFrame, names: tuple[str, str], clock: str, scales: Mapping[str, str]
) -> None:
    (part, statistic), outside = names, rows[_outside(rows)]
    canvas.curve(axes, rows, "expected", EXPECTED)
    if statistic in OF_EVENTS:
        axes.plot(rows["time"], rows["observed"], **OBSERVED)
        axes.plot(outside["time"], outside["observed"], markersize=2, **OUTSIDE)
        canvas.from_zero(axes)
        canvas.label(axes, clock, OF_EVENTS[statistic], part)
    else:
        axes.plot(rows["time"], rows["observed"], marker="o", markersize=2.5, **OBSERVED)
        axes.plot(outside["time"], outside["observed"], markersize=3.5, **OUTSIDE)
        canvas.label(axes, clock, f"{'Mean' if statistic == 'mean' else 'SD'} of {scales[part]}", part)


def _outside(rows: pd.DataFrame) -> pd.Series:
    return (rows["observed"] < rows["lower"]) | (rows["observed"] > rows["upper"])
