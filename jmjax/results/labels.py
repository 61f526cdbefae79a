"""What a figure's axes and titles say, and which markers it shows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import pandas as pd

from jmjax.data.design import Design
from jmjax.errors import ModelError
from jmjax.kernels.curves import COMPARISONS
from jmjax.results.event_checks import counts_hazard
from jmjax.results.forecasts import choose_markers
from jmjax.spec.events import Event
from jmjax.spec.model import ModelSpec

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from jmjax.plots.canvas import Section

Names = str | Sequence[str] | None


def clock(spec: ModelSpec) -> str:
    """Without `time=`, the name of an event's follow-up time."""
    event = next(iter(spec.events.values()), None)
    if spec.time or event is None or event.table or event.is_interval:
        return spec.time or "time"
    return event.parsed.response.arguments[-2].text


def _clock_of(spec: ModelSpec, event: Event) -> str:
    if event.clock == "reset":
        return f"{clock(spec)} " + ("since the last event" if event.recurrent else "in the state")
    return f"{clock(spec)} + {event.time_offset}" if event.time_offset else clock(spec)


def check_axes(spec: ModelSpec) -> dict[str, tuple[str, str]]:
    def height(event: Event) -> str:
        if event.recurrent and event.clock == "forward":
            return "Mean number of events"
        return "Cumulative hazard" if counts_hazard(event) else "Cumulative incidence"

    return {name: (_clock_of(spec, event), height(event)) for name, event in spec.events.items()}


def baseline_axes(spec: ModelSpec) -> dict[str, tuple[str, str]]:
    def height(event: Event) -> str:
        kind = "chance in the period" if event.baseline == "discrete" else "hazard"
        return f"Baseline {kind}" + ", if not cured" * bool(event.cure)

    return {name: (_clock_of(spec, event), height(event)) for name, event in spec.events.items()}


def left_out(spec: ModelSpec, timed: list[str]) -> str:
    names = ", ".join(name for name in spec.events if name not in timed)
    return names and f"Not checked, for want of exact times: {names}"


def of_family(spec: ModelSpec, family: str) -> set[str]:
    return {name for name, marker in spec.markers.items() if marker.family == family}


def scales(design: Design, markers: Names, back_transform: bool = False) -> dict[str, str]:
    """What each marker's axis shows: its left side as written, or the column that it measures."""
    found = {}
    for marker in choose_markers(design, markers):
        side = marker.spec.parsed.response
        undone = back_transform and not any(node.name in COMPARISONS for node in side.walk())
        found[marker.name] = marker.spec.column if undone or side.kind == "column" else side.text
    return found


def only(table: pd.DataFrame, markers: dict[str, str]) -> pd.DataFrame:
    table = table[table["marker"].isin(list(markers))]
    if table.empty:
        raise ModelError(f"These tables hold no measurement of {' or '.join(map(repr, markers))} to plot.")
    return table


def draw(*sections: "Section", width: float | None = None) -> "Figure":
    """Importing this does not import matplotlib."""
    from jmjax.plots import canvas

    return canvas.draw(*sections, width=width)
