"""Where a search has got to, as plain arrays from which another can go on."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import astuple, replace
from typing import Any

import numpy as np

from jmjax.infer.blocks import BlockDiagonal
from jmjax.infer.objective import Correction
from jmjax.infer.quasi_newton import Ascent
from jmjax.infer.search import Search
from jmjax.infer.smoothing import HorseshoePenalty, LassoPenalty
from jmjax.integrate.accuracy import Accuracy
from jmjax.integrate.rules import Rule
from jmjax.kernels.parameters import Parameters

Position = Mapping[str, Any]


def position_of(search: Search) -> Position:
    objective, ascent, correction = search.objective, search.ascent, search.objective.correction
    plain = {
        "pivots": search.layout.pivots,
        "accuracy": astuple(objective.accuracy),
        "nearly_smooth": search.nearly_smooth,
        "blocks": len(objective.scale.blocks),
        "smoothing": [penalty.smoothing for penalty in objective.penalties],
        "signs": [getattr(penalty, "signs", None) for penalty in objective.penalties],
        "quadratics": [getattr(penalty, "quadratic", None) for penalty in objective.penalties],
        "correction": correction and (astuple(correction.rule), correction.value),
    }
    found = {"centre": objective.centre.copy(), "x": ascent.x.copy(), "inverse": ascent.inverse}
    found |= {f"scale {k}": block for k, block in enumerate(objective.scale.blocks)}
    if correction:
        found |= {f"correction {k}": each for k, each in enumerate([*correction.about, *correction.gradient])}
    if search.rounding and search.rounding.noise is not None:
        found |= {"noise at": search.rounding.noise_at, "noise": search.rounding.noise}
    # One from float32 must not become a standard error in float64.
    if search.measured and search.measured[1] == objective.accuracy and not search.rounding:
        found |= {"measured at": search.measured[0], "measured": search.measured[2]}
    return found | {"plain": json.dumps(plain, default=lambda array: array.tolist())}


def move_to(search: Search, position: Position) -> None:
    """It is left to be evaluated."""
    plain = json.loads(
        str(position["plain"]), object_hook=lambda own: {k: _tuples(v) for k, v in own.items()}
    )
    if plain["pivots"] != search.layout.pivots:
        search.likelihood.use(replace(search.layout, pivots=plain["pivots"]))
    scale = BlockDiagonal([position[f"scale {k}"] for k in range(plain["blocks"])])
    rule, *time_rule = plain["accuracy"]
    ascent = Ascent(position["x"].copy(), position["inverse"])
    search.place(position["centre"].copy(), scale, ascent, Accuracy(Rule(*rule), *time_rule))
    objective, search.nearly_smooth = search.objective, plain["nearly_smooth"]
    if "measured" in position:
        search.measured = position["measured at"], objective.accuracy, position["measured"]
    if search.rounding and "noise" in position:
        search.rounding.noise_at, search.rounding.noise = position["noise at"], position["noise"]
    for penalty, smoothing, signs, quadratic in zip(
        objective.penalties, plain["smoothing"], plain["signs"], plain["quadratics"], strict=True
    ):
        penalty.smoothing = smoothing
        if isinstance(penalty, LassoPenalty) and signs is not None:
            penalty.signs = np.array(signs)
        if isinstance(penalty, HorseshoePenalty) and quadratic is not None:
            penalty.quadratic = np.array(quadratic)
    if plain["correction"]:
        (rule, value), arrays = plain["correction"], [position[f"correction {k}"] for k in range(4)]
        objective.correction = Correction(
            Rule(*rule), Parameters(*arrays[:2]), value, Parameters(*arrays[2:])
        )


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
