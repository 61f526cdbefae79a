"""Quantiles of a mixture, from those of its components."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import NormalDist

import numpy as np
from jaxtyping import Float, Int

from jmjax.kernels.arrays import Array

# Straight lines between these put a normal's 95% bounds within 0.01 standard deviations.
OUTLINE = tuple(NormalDist().cdf(z / 5) for z in range(-18, 19))
ROWS_AT_ONCE = 10_000


def outline(wanted: Sequence[float]) -> list[float]:
    """The probabilities at which each component's quantiles are needed."""
    return sorted({*OUTLINE, *wanted}) if wanted else []


def quantiles(
    outlines: Float[Array, "outline probability"],
    components: Int[Array, "row component"],
    weights: Float[Array, "row component"],
    wanted: Sequence[float],
) -> Float[Array, "row wanted"]:
    """Each row mixes the distributions with some of these outlines."""
    result = np.empty((len(components), len(wanted)))
    for first in range(0, len(components) if wanted else 0, ROWS_AT_ONCE):
        rows = slice(first, first + ROWS_AT_ONCE)
        knots, total = _distribution(outlines[components[rows]], weights[rows], np.array(outline(wanted)))
        result[rows] = _invert(knots, total, wanted)
    return result


def _distribution(
    components: Float[Array, "row component probability"],
    weights: Float[Array, "row component"],
    probabilities: Float[Array, " probability"],
) -> Float[Array, "2 row knot"]:
    """Every component's quantiles in order, and the mixture's probability up to each."""
    knots = components.reshape(len(components), -1)
    order = knots.argsort(1, kind="stable")
    knots, total = np.take_along_axis(knots, order, 1), np.zeros(knots.shape)
    for k, own in enumerate(components.swapaxes(0, 1)):
        passed = (order // len(probabilities) == k).cumsum(1)
        below, above = np.maximum(passed - 1, 0), np.minimum(passed, len(probabilities) - 1)
        left, right = (np.take_along_axis(own, end, 1) for end in (below, above))
        share = np.divide(knots - left, right - left, out=np.zeros(knots.shape), where=right > left)
        total += weights[:, [k]] * (
            probabilities[below] + share * (probabilities[above] - probabilities[below])
        )
    return np.stack([knots, total])


def _invert(
    knots: Float[Array, "row knot"], total: Float[Array, "row knot"], wanted: Sequence[float]
) -> Float[Array, "row wanted"]:
    after = np.stack([(total < p).sum(1) for p in wanted], 1).clip(1, knots.shape[1] - 1)
    left, right, low, high = (
        np.take_along_axis(a, at, 1) for a in (knots, total) for at in (after - 1, after)
    )
    share = np.divide(np.array(wanted) - low, high - low, out=np.zeros(low.shape), where=high > low)
    between = left + share.clip(0, 1) * (right - left)
    # A count's quantile is a count.
    return np.where((knots % 1 == 0).all(1, keepdims=True), between.round(), between)
