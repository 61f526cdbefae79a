"""Power against the number of subjects, with a colour for each visit schedule."""

from __future__ import annotations

import pandas as pd
from matplotlib.axes import Axes

from jmjax.plots import canvas
from jmjax.plots.canvas import COLOURS, GREY, INK, Section

SHAPES = "os^Dv"


def power_curves(lines: pd.DataFrame, simulated: pd.DataFrame, target: float | None, test: str) -> Section:
    """Both tables have `schedule, n, power`, and `simulated` an interval too."""
    looks = canvas.looks(lines["schedule"])
    for k, look in enumerate(looks.values()):
        look["marker"] = SHAPES[k % len(SHAPES)] if len(simulated) else ""

    def panel(axes: Axes) -> None:
        for name, own in canvas.each(lines, "schedule"):
            canvas.curve(axes, own, "power", looks[name] | {"marker": ""}, "n")
        for name, own in canvas.each(simulated, "schedule"):
            axes.vlines(own["n"], own["lower"], own["upper"], color=looks[name]["color"], linewidth=0.8)
            look = looks[name]
            axes.plot(own["n"], own["power"], look["marker"], color=look["color"], ms=3.5, clip_on=False)
        if target is not None:
            axes.axhline(target, color=GREY, linewidth=0.7, zorder=1.5)
        axes.set(xlim=(0, lines["n"].max()), ylim=(0, 1.01))
        canvas.label(axes, "Subjects", "Power")
        axes.set_title(canvas.wrap(f"Test of {test}", 64), pad=4, **canvas.PLAIN)

    colour, legend = COLOURS[0] if len(looks) == 1 else INK, canvas.keys(looks)
    if len(simulated):
        legend["Large-sample theory"] = canvas.key(color=colour)
        legend["Simulated, 95% interval"] = canvas.key(color=colour, linestyle="", marker="o")
    return Section([panel], legend, height=2.9)
