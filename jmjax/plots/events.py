"""Events: baseline hazards, Cox-Snell residuals, and the model against Kaplan-Meier."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from jmjax.plots import canvas
from jmjax.plots.canvas import COLOURS, INK, Section
from jmjax.predict.product_limit import AtRisk

MAX_STEPS = 600
STEPS = {"drawstyle": "steps-post", "linewidth": 0.9}
DASHED = canvas.DASHES[1]
# What each event's two axes show.
Labels = Mapping[str, tuple[str, str]]


def baseline(table: pd.DataFrame, labels: Labels) -> Section:
    """From `baseline_hazard()`."""
    table = table.assign(stratum=table["stratum"].fillna("") if "stratum" in table else "")
    if "class" in table:
        table["stratum"] = ("class " + table["class"].astype(str) + " " + table["stratum"]).str.strip()
    return Section(canvas.panels(_baseline, table, "event", labels=labels))


def _baseline(axes: Axes, rows: pd.DataFrame, event: str, labels: Labels) -> None:
    looks = canvas.looks(rows["stratum"])
    for stratum, own in canvas.each(rows, "stratum"):
        canvas.curve(axes, own, "estimate", looks[stratum])
    if keys := canvas.keys(looks):
        legend = axes.legend(keys.values(), keys, frameon=False, fontsize=7)
        for text in legend.get_texts():
            text.set_parse_math(False)
    estimate, values = rows["estimate"].clip(1e-290, 1e290), rows[["estimate", "lower", "upper"]].to_numpy()
    low, high = max(np.nanmin(values), estimate.min() / 1e3), min(np.nanmax(values), estimate.max() * 1e3)
    canvas.log_scale(axes, "y", (low / 1.2, max(low, high) * 1.2))
    canvas.label(axes, *labels[event], event)


def survival(table: pd.DataFrame, labels: Labels, level: float, groups: pd.Series | None = None) -> Section:
    """From `survival_check()`. `groups` names each row's."""
    table = table.assign(group="" if groups is None else groups)
    looks = {name: {"color": look["color"]} for name, look in canvas.looks(table["group"]).items()}
    colour = COLOURS[0] if len(looks) == 1 else INK
    legend = {
        f"Observed, with {100 * level:g}% interval": canvas.key(color=colour, linewidth=0.9),
        "Model": canvas.key(linestyle=DASHED),
    }
    return Section(
        canvas.panels(_survival, table, "event", labels=labels, looks=looks), legend | canvas.keys(looks)
    )


def _survival(axes: Axes, rows: pd.DataFrame, event: str, labels: Labels, looks: dict[str, dict]) -> None:
    for group, own in canvas.each(rows.sort_values("time"), "group"):
        own = own.take(canvas.evenly(len(own), MAX_STEPS))
        canvas.curve(axes, own, "observed", looks[group] | STEPS)
        colour = INK if len(looks) == 1 else looks[group]["color"]
        axes.plot(own["time"], own["expected"], color=colour, linewidth=1.3, linestyle=DASHED)
    canvas.from_zero(axes)
    canvas.label(axes, *labels[event], event)


def cox_snell(table: pd.DataFrame) -> Section:
    """From `event_residuals()`."""
    legend = {
        "Observed, with 95% interval": canvas.key(color=COLOURS[0], linewidth=0.9),
        "Model": canvas.key(linestyle=DASHED),
    }
    return Section(canvas.panels(_cox_snell, table, "event"), legend)


def _cox_snell(axes: Axes, rows: pd.DataFrame, event: str) -> None:
    residual, happened = rows["cox_snell"].to_numpy(), rows["status"].to_numpy() == 1
    times = np.unique([0, *residual[happened], residual.max()])
    times = times[canvas.evenly(len(times), MAX_STEPS)]
    risk = AtRisk(0 * residual, residual, happened, happened & False).observed(times, 0.95)
    curves = pd.DataFrame(
        {"time": times, "observed": 1 - risk[0], "lower": 1 - risk[2], "upper": 1 - risk[1]}
    )
    canvas.curve(axes, curves, "observed", {"color": COLOURS[0]} | STEPS)
    even = np.linspace(0, times[-1], 200)
    axes.plot(even, np.exp(-even), color=INK, linewidth=1.3, linestyle=DASHED)
    axes.margins(x=0)
    canvas.label(axes, "Cox-Snell residual", "Share that is larger", event)


def checks(
    curves: pd.DataFrame, residuals: pd.DataFrame, baselines: pd.DataFrame, labels: Labels, own_labels: Labels
) -> Section:
    """A row for each event. One that a table lacks leaves that cell empty."""
    sections = (survival(curves, labels, 0.95), cox_snell(residuals), baseline(baselines, own_labels))
    columns = [
        dict(zip(table["event"].unique(), section.panels, strict=True))
        for table, section in zip((curves, residuals, baselines), sections, strict=True)
    ]
    return Section([column.get(event) for event in labels for column in columns], sections[0].legend, 3, 1.9)
