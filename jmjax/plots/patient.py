"""One patient: visits and fitted trajectories up to a landmark, and the risks that follow from them."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jmjax.plots import canvas
from jmjax.plots.canvas import COLOURS, GREY, INK, PLAIN

ACROSS = 3
# The risk axis ends at the first of these that holds every band.
TOPS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)
VISITS = {"color": INK, "marker": "o", "markersize": 3, "linestyle": "none"}


def patient(
    measured: pd.DataFrame,
    fitted: pd.DataFrame,
    risks: pd.DataFrame,
    titles: Mapping[float, str],
    clock: str,
    scales: Mapping[str, str],
    binary: Collection[str],
) -> Figure:
    """A panel for each landmark in `titles`, with a row for each marker in `scales`.

    `measured` is `landmark, marker, time, observed`; the others are predictions.
    """
    columns, rows = 2 if len(titles) == 4 else min(len(titles), ACROSS), max(len(scales), 1)
    blocks, width = -(-len(titles) // columns), 4.6 if columns == 1 else canvas.FULL_WIDTH
    page = canvas.blank(width, blocks * (1.4 + 0.85 * rows) + 0.3)
    grid = page.add_gridspec(blocks * rows, columns)
    events = list(dict.fromkeys(risks["event"]))
    # The first colour is the trajectories'.
    looks = {
        event: {
            "color": COLOURS[1 + k % (len(COLOURS) - 1)],
            "linestyle": canvas.DASHES[k % len(canvas.DASHES)],
        }
        for k, event in enumerate(events)
    }
    times = pd.concat([table["time"] for table in (measured, fitted, risks) if len(table)])
    margin = 0.03 * (times.max() - times.min() or 1)
    limits = (times.min() - margin, times.max() + margin * (not events))

    first_of: dict[str, Axes] = {}
    for place, (landmark, title) in enumerate(titles.items()):
        top, column = place // columns * rows, place % columns
        stack = []
        for row, (marker, scale) in enumerate(scales.items()):
            axes = canvas.styled(page.add_subplot(grid[top + row, column], sharey=first_of.get(marker)))
            first_of.setdefault(marker, axes)
            own = fitted[(fitted["marker"] == marker) & (fitted["landmark"] == landmark)]
            seen = measured[(measured["marker"] == marker) & (measured["landmark"] == landmark)]
            # A cluster's column follows the marker's.
            clusters = list(own.columns[2 : list(own.columns).index("landmark")])
            for _, rows_of_one in own.groupby(clusters, dropna=False) if clusters else [(None, own)]:
                canvas.curve(axes, rows_of_one, "estimate", {"color": COLOURS[0]})
            axes.plot(seen["time"], seen["observed"], **VISITS)  # type: ignore[arg-type]
            if marker in binary:
                axes.set(ylim=(-0.1, 1.1), yticks=[0, 0.5, 1])
            axes.tick_params(labelleft=column == 0, labelbottom=row == rows - 1, bottom=row == rows - 1)
            if events and row < rows - 1:
                axes.spines["bottom"].set_bounds(limits[0], landmark)
            canvas.label(axes, y=canvas.wrap(scale, 16 if rows > 1 else 26) * (column == 0))
            stack.append(axes)
        if events:
            axes = canvas.styled(page.add_subplot(grid[top : top + rows, column]))
            for event, own in canvas.each(risks[risks["landmark"] == landmark], "event"):
                canvas.curve(axes, own, "risk", looks[event])
            name = f"Risk of {events[0]}" if len(events) == 1 else "Risk"
            highest = risks[["risk", "upper"]].max().max()
            axes.set_ylim(0, next(top for top in TOPS if top >= highest))
            _as_risk_axis(axes, name * (column == columns - 1), beside_markers=bool(scales))
            stack.append(axes)
        for axes in stack:
            axes.set_xlim(limits)
        for axes in stack[-1:] if events else stack:
            axes.axvline(landmark, color=GREY, linewidth=0.8, linestyle=":")
        stack[0].set_title(canvas.wrap(title, canvas.letters_across(stack[0])), pad=4, **PLAIN)
        stack[rows - 1].set_xlabel(canvas.wrap(clock), labelpad=2, **PLAIN)

    legend: dict[str, Artist] = {}
    if scales:
        legend = {"Measured": canvas.key(**VISITS), "Fitted": canvas.key(color=COLOURS[0])}
    canvas.add_legend(page, legend | {f"Risk of {e}": canvas.key(**looks[e]) for e in events}, width)
    return page


def _as_risk_axis(axes: Axes, name: str, beside_markers: bool) -> None:
    """On the right, and see-through, since it lies over the markers' axes."""
    axes.patch.set_visible(False)
    axes.yaxis.set_label_position("right")
    axes.tick_params(left=False, labelleft=False, right=True, labelright=bool(name))
    axes.spines["right"].set_visible(True)
    axes.spines["left"].set_visible(False)
    axes.xaxis.set_visible(not beside_markers)
    canvas.label(axes, y=name)
