"""Measurements: subjects' trajectories, and residuals."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from jmjax.plots import canvas
from jmjax.plots.canvas import COLOURS, GREY, INK, Panel, Section

MAX_LINES, MAX_POINTS = 120, 1500
MAX_BINS, LEAST_IN_BIN = 10, 30
MEANS: dict[str, Any] = {"color": COLOURS[1], "marker": "o", "markersize": 2.5, "linewidth": 1.0}
LEGEND, RESIDUAL = "Mean, with 95% interval", "Residual (SDs)"


def binned(rows: pd.DataFrame, x: str, y: str) -> pd.DataFrame:
    """Means of `x` and `y`, with `y`'s standard error, in bins of about equal counts that keep ties whole."""
    ordered, size = np.sort(rows[x]), max(len(rows) // MAX_BINS, LEAST_IN_BIN)
    tops: list[float] = []
    done = 0
    while len(ordered) - done >= 1.5 * size:
        tops.append(ordered[done + size - 1])
        done = int(np.searchsorted(ordered, tops[-1], "right"))
    bins = rows.groupby(np.searchsorted(tops, rows[x]))
    return pd.DataFrame({"x": bins[x].mean(), "y": bins[y].mean(), "error": bins[y].sem()})


def trajectories(
    measured: pd.DataFrame, clock: str, scales: Mapping[str, str], binary: Collection[str]
) -> Section:
    """From `id, marker, time, observed, group`, where `group` is categorical: a panel for each pair."""
    groups, panels = measured["group"].cat.categories, []
    for marker, rows in canvas.each(measured, "marker"):
        low, high = rows["observed"].min(), rows["observed"].max()
        limits = [(measured["time"].min(), low), (measured["time"].max(), high)]
        for k, group in enumerate(groups):
            own = rows[rows["group"] == group]
            names = (clock, scales[marker], f"{group} (n = {own['id'].nunique():,})")
            panels.append(
                functools.partial(
                    _trajectories,
                    rows=own,
                    names=names,
                    limits=limits,
                    colour=COLOURS[k % (len(COLOURS) - 1)],
                    lines=marker not in binary,
                )
            )
    legend = {"Mean of the measurements": canvas.key(marker="o", markersize=2.5)}
    if len(groups) == 1:
        return Section(panels, legend)
    return Section(panels, legend, len(groups), 2.2 if len(panels) == len(groups) else 1.7)


def _trajectories(
    axes: Axes, rows: pd.DataFrame, names: tuple[str, ...], limits: list[Any], colour: str, lines: bool
) -> None:
    ids = rows["id"].unique()
    shown = rows[rows["id"].isin(ids[canvas.evenly(len(ids), MAX_LINES)])]
    faint: dict[str, Any] = {"color": colour, "alpha": 0.3}
    if lines:
        # A cluster's or a position's column follows the marker's, and each has a line.
        keys = ["id", *rows.columns[2 : list(rows.columns).index("time")]]
        paths = [
            own[["time", "observed"]].to_numpy()
            for _, own in shown.groupby(keys, sort=False, dropna=False, observed=True)
        ]
        axes.add_collection(LineCollection(paths, linewidth=0.5, **faint))
    dots = shown[~shown["id"].duplicated(keep=False)] if lines else shown
    axes.plot(dots["time"], dots["observed"], "." if lines else "|", markersize=3, **faint)
    means = binned(rows, "time", "observed")
    axes.plot(means["x"], means["y"], "o-", color=INK, linewidth=1.3, markersize=2.5)
    axes.update_datalim(limits)
    axes.autoscale_view()
    canvas.label(axes, *names)


def residuals(table: pd.DataFrame, clock: str, scales: Mapping[str, str], normal: Collection[str]) -> Section:
    """From `marker_residuals()`, a row a marker. Only those in `normal` have normal quantiles to follow."""
    panels: list[Panel | None] = []
    for marker, rows in canvas.each(table, "marker"):
        panels += [
            functools.partial(_scatter, rows=rows, x="time", name=clock, marker=marker),
            functools.partial(
                _scatter, rows=rows, x="left_out", name=f"Predicted {scales[marker]}", marker=marker
            ),
        ]
        if normal:
            panels.append(
                functools.partial(_quantiles, rows=rows, marker=marker) if marker in normal else None
            )
    return Section(panels, {LEGEND: canvas.key(**MEANS)}, 2 + bool(normal), 1.85)


def residuals_in_time(table: pd.DataFrame, clock: str) -> Section:
    """One small panel a marker."""
    panels = canvas.panels(_scatter, table, "marker", x="time", name=clock)
    return Section(panels, {LEGEND: canvas.key(**MEANS)}, 3 if len(panels) <= 9 else 4, 1.6)


def _scatter(axes: Axes, rows: pd.DataFrame, marker: str, x: str, name: str) -> None:
    rows = rows.dropna(subset=[x, "standardised"])
    # Thinning in order of size keeps the most extreme.
    shown = rows.sort_values("standardised").take(canvas.evenly(len(rows), MAX_POINTS))
    axes.plot(
        shown[x], shown["standardised"], ".", color=GREY, markersize=3, alpha=0.4, mew=0, rasterized=True
    )
    axes.axhline(0, color=INK, linewidth=0.6)
    means = binned(rows, x, "standardised")
    axes.errorbar(means["x"], means["y"], 1.96 * means["error"], **MEANS)
    canvas.label(axes, name, RESIDUAL, marker)


def _quantiles(axes: Axes, rows: pd.DataFrame, marker: str) -> None:
    ordered = np.sort(rows["standardised"].dropna())
    ranks = np.arange(len(ordered))
    # The tails are what is being judged, so they are kept whole.
    shown = np.unique([*ranks[:100], *canvas.evenly(len(ranks), MAX_POINTS // 3), *ranks[-100:]]).astype(int)
    expected = [NormalDist().inv_cdf((rank + 0.5) / len(ranks)) for rank in shown]
    axes.plot(expected, ordered[shown], ".", color=COLOURS[0], markersize=3.5, mew=0, rasterized=True)
    canvas.reference(axes, 1)
    canvas.label(axes, "Normal quantile", RESIDUAL, marker)
