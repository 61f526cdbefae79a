"""Pareto-smoothed importance weights (Vehtari and others 2024), from BlackJAX."""

from __future__ import annotations

import jax
import numpy as np
from jaxtyping import Float

from jmjax.kernels.arrays import Array
from jmjax.runtime.compilation import executable
from jmjax.runtime.precision import float64
from jmjax.runtime.threads import map_on_cores

MAX_PARETO_K = 0.7
ROWS = 32
# No weight this close to the mean can do harm, whatever the shape of the tail.
HARMLESS_WEIGHT = 2.0


def pareto_limit(draws: int) -> float:
    """The largest reliable k, which is lower for a few hundred draws."""
    return min(1 - 1 / np.log10(draws), MAX_PARETO_K)


def _smooth_rows(log_ratios: Float[Array, "row draw"]) -> tuple[Array, Array]:
    from blackjax.diagnostics import psis_weights

    return jax.vmap(psis_weights)(log_ratios)


def smooth(log_ratios: Float[Array, "row draw"]) -> tuple[Float[Array, "row draw"], Float[Array, " row"]]:
    """Log weights that sum to one in each row, and each row's Pareto k."""
    width = ROWS if len(log_ratios) > 1 else 1
    padded = np.pad(log_ratios, ((0, -len(log_ratios) % width), (0, 0)), mode="edge")
    compiled = executable(_smooth_rows, padded[:width])
    with float64():
        found = map_on_cores(
            lambda rows: jax.device_get(compiled(rows)), np.split(padded, len(padded) // width)
        )
    log_weights, shapes = (np.concatenate(arrays)[: len(log_ratios)] for arrays in zip(*found, strict=True))
    # No tail can be fitted to ties. They come of equal weights, or of one so large that the rest underflow.
    even = log_weights.max(1) < np.log(HARMLESS_WEIGHT / log_weights.shape[1])
    return log_weights, np.where(np.isnan(shapes), np.where(even, 0.0, np.inf), shapes)
