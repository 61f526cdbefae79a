"""Panels on a page, and their common look. pyplot is never used, so nothing global is kept or changed."""

from __future__ import annotations

import io
import itertools
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from jmjax.kernels.arrays import Array

# Okabe and Ito's colours, which colour-blind readers can tell apart, without their pale yellow.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
DASHES = ("-", (0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1.5, 1, 1.5)))
INK, GREY = "#222222", "#888888"
# Names come from users, so a dollar sign or a backslash in one must not start mathematics.
PLAIN: dict[str, Any] = {"fontsize": 8, "parse_math": False, "usetex": False}
# In inches: a journal's column and its full width.
COLUMN, FULL_WIDTH = 3.4, 7.0
LINE_HEIGHT = 0.19

Panel = Callable[[Axes], None]


class Page(Figure):
    def _repr_png_(self) -> bytes:
        """A notebook shows a plain `Figure` only once pyplot has been started."""
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


@dataclass(frozen=True)
class Section:
    """A grid of panels over one legend. `height` is a row's, in inches; None leaves a cell empty."""

    panels: Sequence[Panel | None]
    legend: Mapping[str, Artist] = field(default_factory=dict)
    columns: int | None = None
    height: float | None = None
    title: str = ""

    @property
    def shape(self) -> tuple[int, int]:
        count = len(self.panels)
        columns = self.columns or (2 if count == 4 else min(count, 3) if count <= 9 else 4)
        return -(-count // columns), columns

    def total_height(self, width: float) -> float:
        rows, columns = self.shape
        legend_rows = -(-len(self.legend) // _legend_columns(self.legend, width))
        extra = LINE_HEIGHT * (legend_rows + 1.5 * bool(self.title))
        return rows * (self.height or (2.5, 2.5, 2.0, 1.6)[min(columns, 4) - 1]) + extra

    def draw_on(self, figure: FigureBase, width: float) -> None:
        grid = figure.add_gridspec(*self.shape)
        for place, panel in enumerate(self.panels):
            if panel is not None:
                panel(styled(figure.add_subplot(grid[place])))
        add_legend(figure, self.legend, width)
        if self.title:
            figure.suptitle(self.title, x=0.01, ha="left", fontweight="bold", **PLAIN | {"fontsize": 9})


def blank(width: float, height: float) -> Page:
    return Page(figsize=(width, height), dpi=150, layout="constrained")


def draw(*sections: Section, width: float | None = None) -> Figure:
    """The sections one below another."""
    width = width or (COLUMN if max(section.shape[1] for section in sections) == 1 else FULL_WIDTH)
    heights = [section.total_height(width) for section in sections]
    page = blank(width, sum(heights))
    parts: Any = page.subfigures(len(sections), height_ratios=heights) if len(sections) > 1 else [page]
    for section, part in zip(sections, parts, strict=True):
        section.draw_on(part, width)
    return page


def styled(axes: Axes) -> Axes:
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[:].set_linewidth(0.6)
    axes.tick_params(which="both", labelsize=7, width=0.6)
    axes.tick_params(length=2.5, pad=2)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], min_n_ticks=3))
        axis.set_major_formatter(FuncFormatter(_tick))
    return axes


def log_scale(axes: Axes, name: str, limits: tuple[float, float]) -> None:
    """`name` is `"x"` or `"y"`. Ticks are plain numbers, however narrow or wide the range."""
    axes.set(**{f"{name}scale": "log", f"{name}lim": limits})
    axis, decades = getattr(axes, f"{name}axis"), np.log10(limits[1] / limits[0])
    steps = (1, 2, 5) if decades < 2.3 else (1,)
    axis.set_major_locator(
        MaxNLocator(6, steps=[1, 2, 5, 10]) if decades < 0.8 else LogLocator(subs=steps, numticks=6)
    )
    axis.set_major_formatter(FuncFormatter(_power_tick if limits[0] < 1e-5 else _tick))
    axis.set_minor_formatter(NullFormatter())


def _tick(value: float, _: Any) -> str:
    text = f"{value:.8f}".rstrip("0") if 1e-5 <= abs(value) < 1e-4 else f"{value:.8g}"
    return text.replace("-", "\N{MINUS SIGN}")


def _power_tick(value: float, _: Any) -> str:
    return np.format_float_scientific(value, 3, trim="-", exp_digits=1).replace("-", "\N{MINUS SIGN}")


def wrap(name: object, width: int = 26, lines: int = 3) -> str:
    rows = textwrap.wrap(str(name)[: 2 * lines * width], width)
    return "\n".join(rows[:lines]) + "\N{HORIZONTAL ELLIPSIS}" * (len(rows) > lines)


def letters_across(axes: Axes) -> int:
    """How many fit over a panel, which depends on how many panels share its row."""
    grid = axes.get_gridspec()
    return min(78 // (grid.ncols if grid else 1), 36)


def label(axes: Axes, x: str = "", y: str = "", title: str = "") -> None:
    room = letters_across(axes)
    axes.set_xlabel(wrap(x, room + 6), labelpad=2, **PLAIN)
    axes.set_ylabel(wrap(y), labelpad=3, **PLAIN)
    axes.set_title(wrap(title, room), pad=4, **PLAIN)


def looks(names: Iterable[Any]) -> dict[Any, dict[str, Any]]:
    """A colour and a dash for each different name, so that lines differ in black and white too."""
    pairs = zip(itertools.cycle(COLOURS), itertools.cycle(DASHES))
    return {
        name: {"color": c, "linestyle": d} for name, (c, d) in zip(dict.fromkeys(names), pairs, strict=False)
    }


def key(**look: Any) -> Line2D:
    """A legend's sample of a line."""
    look = {"color": INK, "linewidth": 1.3, "markersize": 3.5, **look}
    return Line2D([], [], **look)


def keys(styles: Mapping[Any, dict[str, Any]]) -> dict[str, Artist]:
    """A legend for `looks`, if there is anything to tell apart."""
    return {str(name): key(**look) for name, look in styles.items() if len(styles) > 1}


def add_legend(figure: FigureBase, entries: Mapping[str, Artist], width: float) -> None:
    if not entries:
        return
    legend = figure.legend(
        list(entries.values()),
        ["-"] * len(entries),
        loc="outside lower center",
        ncols=_legend_columns(entries, width),
        frameon=False,
        fontsize=8,
        borderpad=0,
        columnspacing=1.2,
        handletextpad=0.5,
    )
    # Named afterwards, because a legend may leave out a name that starts with an underscore.
    for text, name in zip(legend.get_texts(), entries, strict=True):
        text.set(text=wrap(name, 44), **PLAIN)


def _legend_columns(entries: Mapping[str, Artist], width: float) -> int:
    widths = [0.42 + 0.062 * min(len(name), 44) for name in entries]
    return max(len(widths) if sum(widths) < width else int(width / max(widths)), 1)


def curve(axes: Axes, rows: pd.DataFrame, y: str, look: Mapping[str, Any], x: str = "time") -> None:
    """A line, over the band from `lower` to `upper` if there is one."""
    if "lower" in rows and rows["lower"].notna().any():
        step: Any = "post" if look.get("drawstyle") == "steps-post" else None
        axes.fill_between(
            rows[x], rows["lower"], rows["upper"], step=step, color=look["color"], alpha=0.17, linewidth=0
        )
    axes.plot(rows[x].to_numpy(), rows[y].to_numpy(), **{"linewidth": 1.3, **look})


def reference(axes: Axes, slope: float, through: float = 0.0) -> None:
    """The line that points should follow."""
    axes.axline((0, through), slope=slope, color=GREY, linewidth=0.7, zorder=1.5)


def from_zero(axes: Axes) -> None:
    """For a cumulative incidence."""
    axes.margins(x=0)
    axes.set_ylim(0, np.clip(axes.get_ylim()[1], 1e-6, 1))


def panels(
    paint: Callable[..., None], table: pd.DataFrame, column: str | list[str], **shared: Any
) -> list[Panel]:
    """For each value of the column, `paint(axes, its rows, the value, **shared)`."""

    def panel(value: Any, rows: pd.DataFrame) -> Panel:
        return lambda axes: paint(axes, rows, value, **shared)

    return [panel(*group) for group in each(table, column)]


def each(table: pd.DataFrame, column: str | list[str]) -> Iterator[tuple[Any, pd.DataFrame]]:
    """The rows of each value, in order of appearance."""
    return iter(table.groupby(column, sort=False, observed=True, dropna=False))


def evenly(count: int, most: int) -> Int[Array, " chosen"]:
    """Up to `most` of `count` positions, the first and last among them, so that a figure stays small."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)
