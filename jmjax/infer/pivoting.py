"""Choosing the order in which the covariance's factor is triangular.

A variance of zero is an ordinary point only if its effect comes last. Earlier, the entries below its
pivot can turn freely against the later columns, and the optimum lies on a circle.
"""

import numpy as np
from jaxtyping import Float

from jmjax.data.layout import Layout
from jmjax.kernels.arrays import Array

# A pivot is poor when an entry below it is this many times larger.
IMBALANCE = 5.0


def better_pivots(
    layout: Layout, free: Float[Array, " free"], variances: Float[Array, " b"]
) -> tuple[int, ...] | None:
    """The effects by falling share of `variances` left unexplained, or None if the present order will do."""
    if layout.rank or not layout.estimated:
        return None
    rest = layout.factor(free) / np.sqrt(variances)[:, None]
    if not (abs(rest).max(0) > IMBALANCE * abs(np.diag(rest)) + 1e-3).any():
        return None
    order: list[int] = []
    for _ in range(layout.estimated):
        lengths = np.linalg.norm(rest, axis=1)
        lengths[order] = -1
        order.append(int(lengths.argmax()))
        direction = rest[order[-1]] / max(lengths.max(), 1e-300)
        rest = rest - np.outer(rest @ direction, direction)
    return tuple(order)
