"""Choosing the order in which the covariance's factor is triangular.

A variance of zero is an ordinary point only if its effect comes last. Earlier, the entries below its
pivot can turn freely against the later columns, and the optimum lies on a circle. Likewise, loadings
turn almost freely unless they are triangular in effects that load well on different factors.
"""

from __future__ import annotations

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
    if not layout.estimated:
        return None
    rest = layout.factor(free)[:, : layout.rank or None] / np.sqrt(variances)[:, None]
    anchors = [k for k in layout.pivots or range(len(rest)) if layout.mask[k, 0]][: layout.rank]
    if not (abs(rest).max(0) > IMBALANCE * abs(np.diag(rest[anchors] if anchors else rest)) + 1e-3).any():
        return None
    return best_pivots(rest)


def best_pivots(rest: Float[Array, "b column"]) -> tuple[int, ...]:
    """For each column, the longest row that is left once the earlier ones are taken out. Then the others."""
    order: list[int] = []
    for _ in rest.T:
        lengths = np.linalg.norm(rest, axis=1)
        lengths[order] = -1
        order.append(int(lengths.argmax()))
        direction = rest[order[-1]] / max(lengths.max(), 1e-300)
        rest = rest - np.outer(rest @ direction, direction)
    return (*order, *sorted(set(range(len(rest))) - set(order)))
