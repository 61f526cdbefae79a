"""Fixed quasi-random points that stand for a standard normal, and summaries of weighted draws."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from jmjax.kernels.arrays import Array, namespace

MAX_LATTICE_DIMENSION = 16
# Candidate steps x points that the search for a lattice looks through.
SEARCHED = 2**21


def _lattice(count: int, dimension: int, offset: float) -> Float[Array, "point dimension"]:
    """A rank-1 lattice, built one axis at a time (Sloan and Reztsov 2002). Its first axis rises.

    In a few dimensions it needs a quarter of the points that Sobol's sequence does. In many, that is used.
    """
    index, odd = np.arange(count), np.arange(1, max(count // 2, 2), 2)
    if dimension > min(MAX_LATTICE_DIMENSION, len(odd)):
        from scipy.stats.qmc import Sobol

        cells = np.floor(Sobol(dimension, rng=0).random(count) * count)
        return (cells[cells[:, 0].argsort()] + offset) / count
    others = np.random.default_rng(0).permutation(odd[1:])[: max(SEARCHED // count, MAX_LATTICE_DIMENSION)]
    steps = np.append(1, others)
    x = np.outer(steps, index) % count / count
    errors, product, chosen = 1 + 6 * (x**2 - x + 1 / 6), np.ones(count), [0][:dimension]
    while len(chosen) < dimension:
        product = product * errors[chosen[-1]]
        # Rounded, so that equally good steps are taken in the same order on every machine.
        worth = (errors @ product / product.sum()).round(10)
        chosen.append(next(k for k in np.argsort(worth, stable=True) if k not in chosen))
    return np.outer(index + offset, steps[chosen]) / count % 1


@functools.lru_cache(maxsize=32)
def uniform_points(count: int, dimension: int, whole: bool) -> Float[Array, "point dimension"]:
    """Symmetric about the middle. Unless they are taken `whole`, any run of pairs is well spread too."""
    if whole and dimension <= MAX_LATTICE_DIMENSION:
        return _lattice(count, dimension, 0.5)
    points = _lattice(count // 2, dimension + 1, 0.25)[:, 1:]
    return np.stack([points, 1 - points], 1).reshape(count, dimension)


@functools.lru_cache(maxsize=32)
def normal_points(
    count: int, widened: int, plain: int = 0, whole: bool = False
) -> tuple[Float[Array, "point dimension"], Float[Array, " point"]]:
    """Points and log weights. The first `widened` axes have a t's tails, to cover a skewed posterior.

    The weights are for a plain integral over those axes, and for an expectation over the others. `whole`
    says that all the points serve one integrand, instead of being dealt out among several.
    """
    from scipy.special import ndtri, stdtrit

    uniform = uniform_points(count, widened + plain, whole)
    freedom = max(2 * widened, 4)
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
    xp = namespace(values)
    values = np.ascontiguousarray(values) if xp is np else values
    order = values.argsort(-1)
    shares = xp.take_along_axis(xp.broadcast_to(weights, values.shape), order, -1)
    levels = shares.cumsum(-1) - (0 if whole else shares / 2)
    wanted = xp.asarray(probabilities)
    after = xp.stack([(levels < p).sum(-1) for p in wanted], -1)
    ends = [xp.clip(after + step, 0, values.shape[-1] - 1) for step in (-1, 0)]
    low, high = (xp.take_along_axis(values, xp.take_along_axis(order, end, -1), -1) for end in ends)
    if whole:
        return high
    first, last = (xp.take_along_axis(levels, end, -1) for end in ends)
    return low + (high - low) * xp.clip((wanted - first) / xp.maximum(last - first, 1e-300), 0, 1)
