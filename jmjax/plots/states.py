"""The chances of being in each state, stacked so that they fill the panel."""

from __future__ import annotations

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from jmjax.plots import canvas
from jmjax.plots.canvas import Section

# For states past the last colour.
HATCHES = ("", "///", "...", "xxx")


def stacked(table: pd.DataFrame, subject: str, clock: str) -> Section:
    """A panel for each landmark of one subject's `predict_states`."""
    colours = len(canvas.COLOURS)
    looks: dict[str, dict] = {
        state: {
            "facecolor": canvas.COLOURS[k % colours],
            "hatch": HATCHES[k // colours % len(HATCHES)],
            "edgecolor": "white",
            "linewidth": 0.5,
        }
        for k, state in enumerate(dict.fromkeys(table["state"]))
    }

    def paint(axes: Axes, rows: pd.DataFrame, landmark: float) -> None:
        chances = rows.pivot(index="time", columns="state", values="estimate")[list(looks)]
        tops = chances.cumsum(axis=1)
        for state, look in looks.items():
            axes.fill_between(chances.index, tops[state] - chances[state], tops[state], **look)
        axes.margins(x=0)
        axes.set_ylim(0, 1)
        canvas.label(axes, clock, "Probability", f"{subject}, {clock} = {landmark:.5g}")

    return Section(
        canvas.panels(paint, table, "landmark"), {state: Patch(**look) for state, look in looks.items()}
    )
