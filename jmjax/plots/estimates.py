"""Parameters: hazard ratios with their intervals, and a sampler's chains."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.axes import Axes

from jmjax.kernels.arrays import Array
from jmjax.plots import canvas
from jmjax.plots.canvas import COLOURS, GREY, PLAIN, Section

# A wider interval runs off the axis, so that it does not squeeze all the others.
WIDEST_RATIO = 1e3
NAME_WIDTH = 30


def forest(ratios: pd.DataFrame, level: float, kind: str) -> Section:
    """From `hazard_ratios()`, or the table of another `kind`."""
    lines = sum(name.count("\n") + 1 for name in _names(ratios)) + ratios["part"].nunique()
    panel = functools.partial(_forest, ratios=ratios, level=level, kind=kind)
    return Section([panel], height=0.55 + canvas.LINE_HEIGHT * lines)


def _names(ratios: pd.DataFrame) -> list[str]:
    return [
        canvas.wrap(term + f", per {per:.3g}" * (per != 1), NAME_WIDTH)
        for term, per in zip(ratios["term"], ratios["per"], strict=True)
    ]


def _forest(axes: Axes, ratios: pd.DataFrame, level: float, kind: str) -> None:
    names, first = _names(ratios), (~ratios["part"].duplicated()).to_numpy()
    lines = np.array([name.count("\n") + 1 for name in names])
    place = np.cumsum(lines + first) - lines / 2
    values = ratios[[f"{kind}_ratio", "lower", "upper"]].to_numpy()
    shown = values.clip(1 / WIDEST_RATIO, WIDEST_RATIO)
    low, high = np.nanmin(shown, initial=0.95), np.nanmax(shown, initial=1.05)
    margin = (high / low) ** 0.05
    canvas.log_scale(axes, "x", (low / margin, high * margin))
    colours = [COLOURS[k % len(COLOURS)] for k in np.cumsum(first) - 1]
    axes.axvline(1, color=GREY, linewidth=0.7)
    lower, upper = values[:, 1:].clip(low / margin, high * margin).T
    axes.hlines(place, lower, upper, colors=colours, linewidth=1.2)
    axes.scatter(values[:, 0], place, s=14, c=colours, marker="s", zorder=3)

    parts = [canvas.wrap(part, NAME_WIDTH, lines=1) for part in ratios["part"][first]]
    axes.set_yticks([*(place - lines / 2 - 0.45)[first], *place], [*parts, *names], **PLAIN)
    for heading in axes.get_yticklabels()[: len(parts)]:
        heading.set_fontweight("bold")
    figures = axes.secondary_yaxis("right")
    figures.set_yticks(place, list(map(_in_words, values)), **PLAIN)
    for side in (axes, figures):
        side.tick_params(axis="y", length=0, pad=4)
        side.spines[["left", "right"]].set_visible(False)
    axes.set_ylim((lines + first).sum() + 0.2, 0)
    canvas.label(axes, f"{kind.title()} ratio ({100 * level:g}% interval)")


def _in_words(ratio: Float[Array, " 3"]) -> str:
    estimate, lower, upper = (f"{value:#.3g}".rstrip(".") for value in ratio)
    return estimate if np.isnan(ratio[1:]).any() else f"{estimate} ({lower} to {upper})"


def traces(summary: pd.DataFrame, draws: Mapping[str, Mapping[str, Float[Array, "chain draw"]]]) -> Section:
    """A panel for each row of a posterior's `summary()`."""
    panels = [
        functools.partial(_trace, chains=draws[part][term], name=f"{part}: {term}", r_hat=r_hat, ess=ess)
        for part, term, r_hat, ess in summary[["part", "term", "r_hat", "ess_bulk"]].to_numpy()
    ]
    return Section(panels, columns=min(len(panels), 3), height=1.45)


def _trace(axes: Axes, chains: Float[Array, "chain draw"], name: str, r_hat: float, ess: float) -> None:
    kept = canvas.evenly(chains.shape[1], 1000)
    for k, chain in enumerate(chains):
        axes.plot(kept + 1, chain[kept], color=COLOURS[k % len(COLOURS)], linewidth=0.4, alpha=0.75)
    axes.margins(x=0)
    canvas.label(
        axes, f"Draw (R-hat {r_hat:.3f}, ESS {ess:,.0f})" if np.isfinite(r_hat) else "Draw", title=name
    )
