"""Power-scaling: what raising the prior or the likelihood to a power does (Kallioinen and others 2024)."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float

from jmjax.infer.sampling.smoothed import pareto_limit, smooth
from jmjax.kernels.arrays import Array

NUDGE = 1.01
THRESHOLD = 0.05


def columns(
    values: Float[Array, "draw term"],
    log_prior: Float[Array, " draw"],
    log_likelihood: Float[Array, " draw"],
    power: float,
) -> dict[str, Array]:
    nudges, powers = np.array([[1 / NUDGE], [NUDGE]]) - 1, np.array([[1 / power], [power]]) - 1
    log_weights, shapes = smooth(np.vstack([nudges * log_prior, nudges * log_likelihood, powers * log_prior]))
    weights = np.exp(log_weights)
    distances = np.maximum(_distances(values, weights[:4]), _distances(-values, weights[:4]))
    prior, likelihood = distances.reshape(2, 2, -1).mean(1) / np.log2(NUDGE)
    diagnosis = np.select(
        [prior < THRESHOLD, likelihood < THRESHOLD],
        ["", "strong prior, weak likelihood"],
        "prior-data conflict",
    )
    weaker, stronger = np.where(shapes[4:, None] > pareto_limit(len(values)), np.nan, weights[4:] @ values)
    return {
        "prior": prior,
        "likelihood": likelihood,
        "diagnosis": diagnosis,
        "estimate": values.mean(0),
        "weaker": weaker,
        "stronger": stronger,
    }


def _distances(
    values: Float[Array, "draw term"], weights: Float[Array, "case draw"]
) -> Float[Array, "case term"]:
    """The cumulative Jensen-Shannon distance between the draws and each reweighting of them."""
    from scipy.special import rel_entr

    order = values.argsort(0)
    widths = np.diff(np.take_along_axis(values, order, 0), axis=0)
    before = (np.arange(1, len(values)) / len(values))[:, None]
    found = []
    for after in (case[order].cumsum(0)[:-1] for case in weights):
        middle = (before + after) / 2
        divergence = (widths * (rel_entr(before, middle) + rel_entr(after, middle))).sum(0) / np.log(2)
        found.append(np.sqrt(np.maximum(divergence, 0) / (2 * widths * middle).sum(0)))
    return np.array(found)
