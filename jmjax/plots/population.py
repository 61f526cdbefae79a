"""Population curves, with a colour for each group."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from jmjax.plots import canvas
from jmjax.plots.canvas import Section

CURVES = {"joint": "Joint model", "survivors": "Among survivors", "naive": "Mixed model alone"}


def group_names(covariates: pd.DataFrame) -> pd.Series:
    """Such as `drug = placebo, age = 50`."""
    names = [
        ", ".join(f"{name} = {f'{v:g}' if isinstance(v, float) else v}" for name, v in row.items())
        for row in covariates.to_dict("records")
    ]
    return pd.Series(names or "", covariates.index)


def _with_groups(table: pd.DataFrame, labels: list[str]) -> pd.DataFrame:
    own = [*labels, "time", "estimate", "lower", "upper"]
    return table[own].assign(group=group_names(table.drop(columns=own))).sort_values("time", kind="stable")


def mean_risk(table: pd.DataFrame, clock: str) -> Section:
    """From `mean_risk()`."""
    table = _with_groups(table, ["event"])
    looks = canvas.looks(table["group"])
    return Section(canvas.panels(_mean_risk, table, "event", clock=clock, looks=looks), canvas.keys(looks))


def _mean_risk(axes: Axes, rows: pd.DataFrame, event: str, clock: str, looks: dict[str, Any]) -> None:
    for group, own in canvas.each(rows, "group"):
        canvas.curve(axes, own, "estimate", looks[group])
    canvas.from_zero(axes)
    canvas.label(axes, clock, "Cumulative incidence", event)


def mean_trajectory(table: pd.DataFrame, clock: str, scales: Mapping[str, str]) -> Section:
    """From `mean_trajectory()`. With several groups only the joint model's curves have bands."""
    table = _with_groups(table, ["marker", "curve"])
    curves = canvas.looks(table["curve"].map(CURVES))
    groups = {name: {"color": look["color"]} for name, look in canvas.looks(table["group"]).items()}
    if len(groups) > 1:
        curves = {name: {"linestyle": look["linestyle"]} for name, look in curves.items()}
        table.loc[table["curve"] != "joint", ["lower", "upper"]] = float("nan")
    looks = {(group, curve): groups[group] | curves[curve] for group in groups for curve in curves}
    panels = canvas.panels(_mean_trajectory, table, "marker", clock=clock, scales=scales, looks=looks)
    return Section(panels, canvas.keys(curves) | canvas.keys(groups))


def _mean_trajectory(
    axes: Axes, rows: pd.DataFrame, marker: str, clock: str, scales: Mapping[str, str], looks: dict[Any, Any]
) -> None:
    for (group, curve), own in canvas.each(rows, ["group", "curve"]):
        canvas.curve(axes, own, "estimate", looks[group, CURVES[curve]])
    axes.margins(x=0)
    canvas.label(axes, clock, scales[marker])
