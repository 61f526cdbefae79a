"""Undoing a marker's left side, to give a prediction in the unit that was measured."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from jmjax.data.expressions import Evaluator
from jmjax.data.rows import Rows
from jmjax.errors import ModelError
from jmjax.kernels.arrays import Array
from jmjax.kernels.curves import COMPARISONS
from jmjax.spec.parts import Marker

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


@np.errstate(divide="ignore", over="ignore")
def undo_left_side(
    marker: Marker, values: Float[Array, "*any row"], rows: Rows, evaluator: Evaluator
) -> Float[Array, "*any row"]:
    """A comparison stays a probability. Under a power or a ratio, the measurement is taken as positive."""
    node = marker.parsed.response
    while node.kind != "column" and node.name not in (*COMPARISONS, "&", "|"):
        holds = [marker.column in argument.columns(("first", "last")) for argument in node.arguments]
        if node.is_call("center", "scale"):
            intercept, slope = evaluator.bases[node](np.array([0.0, 1.0]))[0] @ [[1, -1], [0, 1]]
            values = (values - intercept) / slope
        elif node.name in _SOLVE and sum(holds) == 1:
            others = [
                evaluator.number(a, rows) for a, own in zip(node.arguments, holds, strict=True) if not own
            ]
            values = _SOLVE[node.name][holds.index(True)](values, *others)
        else:
            raise ModelError(
                f"back_transform cannot undo {marker.parsed.response.text}. Leave it off, and transform the "
                "estimates and bounds yourself."
            )
        node = node.arguments[holds.index(True)]
    return values
