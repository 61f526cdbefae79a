"""Tail probabilities that JAX can differentiate in every parameter, by integrating the density."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from jmjax.kernels.arrays import Array, namespace
from jmjax.kernels.links import log_one_minus_exp
from jmjax.kernels.special import log_gamma, softplus

# A double-exponential rule for the half line.
STEP = 0.2
_T = np.arange(-2.8, 5.5, STEP)
DISTANCES = np.exp(_T - np.exp(-_T))
WEIGHTS = STEP * DISTANCES * (1 + np.exp(-_T))


def integrated_tail(
    log_density: Callable[[Array], Array], x: Array, side: Array, centre: Array, scale: Array
) -> Array:
    """As `Family.log_tail`, of a density that falls at least exponentially either side of about `centre`."""
    xp, here = namespace(x, centre, scale), log_density(x)
    outward = xp.where(x < centre, -1.0, 1.0)
    fall = xp.clip((here - log_density(x + outward * scale / 100)) * 100, 0, 1e12)
    reach = scale / xp.sqrt(1 + fall**2)
    along = (-1, *[1] * xp.ndim(here + reach))
    ratios = xp.exp(log_density(x + outward * reach * DISTANCES.reshape(along)) - here)
    beyond = here + xp.log(reach * (WEIGHTS.reshape(along) * ratios).sum(0))
    return xp.where(outward == side, beyond, log_one_minus_exp(-beyond))


def log_beta(a: Array, b: Array) -> Array:
    return log_gamma(a, b, under=[a + b])


def log_beta_tail(odds: Array, side: Array, a: Array, b: Array) -> Array:
    """Of a Beta variable, at these log odds."""
    xp, constant = namespace(a, b), log_beta(a, b)
    centre, scale = xp.log((a + 1) / (b + 1)), xp.sqrt(1 / a + 1 / b)
    return integrated_tail(lambda x: a * x - (a + b) * softplus(x) - constant, odds, side, centre, scale)


def beta_odds(probability: Array, a: Array, b: Array) -> Array:
    """The quantiles of a Beta variable's log odds, with all their digits in both tails."""
    from scipy.special import betaincinv

    return np.log(betaincinv(a, b, probability) + 1e-300) - np.log(betaincinv(b, a, 1 - probability) + 1e-300)


def bisect(below: Callable[[Array], Array], probability: Array, low: Array, high: Array) -> Array:
    """Where a distribution function reaches each probability."""
    for _ in range(40):
        middle = (low + high) / 2
        short = below(middle) < probability
        low, high = np.where(short, middle, low), np.where(short, high, middle)
    return high
