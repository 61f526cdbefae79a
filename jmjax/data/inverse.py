"""Undoing a left side, to give a prediction or a simulated value in the user's own column."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from jmjax.data.cohort import Cohort
from jmjax.data.expressions import Evaluator
from jmjax.data.rows import Rows
from jmjax.data.tables import Categories, Values
from jmjax.errors import ModelError
from jmjax.kernels.arrays import Array
from jmjax.kernels.curves import COMPARISONS
from jmjax.spec.expressions import Expression
from jmjax.spec.markers import Marker
from jmjax.spec.parts import is_number

# Given the result and the other operand, the unknown one: when it is first, and when it is second.
_SOLVE: dict[str, tuple[Callable[..., Array], ...]] = {
    "+": (lambda y, c: y - c, lambda y, c: y - c),
    "-": (lambda y, c: y + c, lambda y, c: c - y),
    "*": (lambda y, c: y / c, lambda y, c: y / c),
    "/": (lambda y, c: y * c, lambda y, c: c / np.maximum(y * np.sign(c), 0) * np.sign(c)),
    "**": (lambda y, c: np.maximum(y, 0) ** (1 / c), lambda y, c: np.log(np.maximum(y, 0)) / np.log(c)),
    "I": (lambda y: y,),
    "log": (np.exp,),
    "exp": (lambda y: np.log(np.maximum(y, 0)),),
    "sqrt": (lambda y: np.maximum(y, 0) ** 2,),
}


def undo_left_side(
    marker: Marker, values: Float[Array, "*any row"], rows: Rows, evaluator: Evaluator
) -> Float[Array, "*any row"]:
    """A comparison stays a probability."""
    advice = "Leave back_transform off, and transform the estimates and bounds yourself."
    return solve(marker.parsed.response, marker.column, values, rows, evaluator, advice)


@np.errstate(divide="ignore", over="ignore")
def solve(
    whole: Expression,
    column: str,
    values: Float[Array, "*any row"],
    rows: Rows,
    evaluator: Evaluator,
    advice: str,
) -> Float[Array, "*any row"]:
    """The column that gives these values, down to a comparison. Under a power or a ratio, it is positive."""
    node = whole
    while node.kind != "column" and node.name not in (*COMPARISONS, "&", "|"):
        holds = [column in argument.columns(("first", "last")) for argument in node.arguments]
        if node.is_call("center", "scale") and node in evaluator.bases:
            intercept, slope = evaluator.bases[node](np.array([0.0, 1.0]))[0] @ [[1, -1], [0, 1]]
            values = (values - intercept) / slope
        elif node.name in _SOLVE and sum(holds) == 1:
            others = [
                evaluator.number(a, rows) for a, own in zip(node.arguments, holds, strict=True) if not own
            ]
            values = _SOLVE[node.name][holds.index(True)](values, *others)
        else:
            raise ModelError(f"{whole.text} cannot be solved for {column!r}. {advice}")
        node = node.arguments[holds.index(True)]
    return values


def encode(flags: Sequence[Expression], wanted: Bool[Array, "flag row"], usual: Sequence[Any] = ()) -> Array:
    """Values of the flags' one column that make each true or false as wanted, from `usual` if they can."""
    columns = {name for flag in flags for name in flag.columns()}
    constants = [node.name for flag in flags for node in flag.walk() if node.kind == "constant"]
    if texts := [constant for constant in constants if isinstance(constant, str)]:
        candidates: list[Any] = list(
            dict.fromkeys([*(v for v in usual if isinstance(v, str)), *texts, "none", "other"])
        )
        values: Values = Categories(np.arange(len(candidates)), tuple(candidates))
    else:
        near = [constant + step for step in (0, -1, 1) for constant in constants]
        candidates = [int(c) if c % 1 == 0 else c for c in (*filter(is_number, usual), 0, 1, *near)]
        values = np.array(candidates, float)
    choice = np.full(wanted.shape[1], -1)
    if len(columns) == 1:
        none = np.zeros(0, int)
        cohort = Cohort(np.arange(len(candidates)), None, none, none, dict.fromkeys(columns, values), {}, {})
        gives = np.array([Evaluator().number(flag, Rows.of_subjects(cohort)) for flag in flags])
        for k in reversed(range(len(candidates))):
            choice[(wanted == gives[:, k, None]).all(0)] = k
    if (choice < 0).any():
        raise ModelError(
            f"No value of one column can give what was drawn for {' and '.join(f.text for f in flags)}. "
            "Write each as a 0/1 column of its own, or as one column compared with a constant."
        )
    return np.array(candidates, object if texts else None)[choice]
