"""Fixed quasi-random points that stand for a standard normal, and summaries of weighted draws."""

import functools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from jmjax.kernels.arrays import Array


@functools.lru_cache(maxsize=32)
def uniform_points(count: int, dimension: int) -> Float[Array, "point dimension"]:
    """Sobol points in mirrored pairs. Along each axis they are the midpoints of equal steps."""
    from scipy.stats.qmc import Sobol

    half = count // 2
    points = Sobol(max(dimension, 1), rng=0).random(half)[:, :dimension]
    points = (np.floor(points * half) + 0.25) / half
    return np.stack([points, 1 - points], 1).reshape(count, dimension)


@functools.lru_cache(maxsize=32)
def normal_points(
    count: int, widened: int, plain: int = 0
) -> tuple[Float[Array, "point dimension"], Float[Array, " point"]]:
    """Points and log weights. The first `widened` axes have a t's tails, to cover a skewed posterior.

    The weights are for a plain integral over those axes, and for an expectation over the others.
    """
    from scipy.special import ndtri, stdtrit

    uniform, freedom = uniform_points(count, widened + plain), 4 + 2 * widened
    wide = stdtrit(freedom, uniform[:, :widened])
    log_weights = (freedom + 1) / 2 * np.log1p(wide**2 / freedom).sum(1)
    return np.hstack([wide, ndtri(uniform[:, widened:])]), log_weights


def weighted_quantiles(
    values: Float[Array, "*cell draw"],
    weights: Float[Array, "*#cell draw"],
    probabilities: Sequence[float],
    whole: bool = False,
) -> Float[Array, "*cell probability"]:
    """The weights sum to one. Quantiles lie between draws, or on them if `whole`."""
    values = np.ascontiguousarray(values)
    order = values.argsort(-1)
    shares = np.take_along_axis(np.broadcast_to(weights, values.shape), order, -1)
    levels = shares.cumsum(-1) - (0 if whole else shares / 2)
    wanted = np.asarray(probabilities)
    after = np.stack([(levels < p).sum(-1) for p in wanted], -1)
    ends = [np.clip(after + step, 0, values.shape[-1] - 1) for step in (-1, 0)]
    low, high = (np.take_along_axis(values, np.take_along_axis(order, end, -1), -1) for end in ends)
    if whole:
        return high
    first, last = (np.take_along_axis(levels, end, -1) for end in ends)
    return low + (high - low) * np.clip((wanted - first) / np.maximum(last - first, 1e-300), 0, 1)
