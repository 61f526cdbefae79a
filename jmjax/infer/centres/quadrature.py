"""Adaptive Gauss-Hermite rules over each centre's effects, which correct Laplace's approximation.

For independent centres that is all. Neighbours' sites are then matched to the rule's moments (expectation
propagation), and the leading term that this leaves out is added (Opper, Paquet and Winther 2013).
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jmjax.infer.centres.gaussian import Effects, Matrices, Posterior, symmetric, times
from jmjax.infer.centres.laplace import Integral, Laplace, Unsettled
from jmjax.integrate.rules import hermite
from jmjax.kernels.arrays import Array

# A level moves every axis one place up this list. Each later axis is one place lower, being nearer to normal.
# The first level has four nodes, since three would share most of Laplace's error and so confirm it.
SIZES = (2, 3, 4, 6, 8, 11, 15, 21, 30, 42, 60)
MAX_NODES = 20_000
MATCHING_ROUNDS = 5


def sizes_at(level: int, effects: int) -> tuple[int, ...]:
    return tuple(SIZES[max(level + 1 - axis, 0)] for axis in range(effects))


def has_level(level: int, effects: int) -> bool:
    return level + 1 < len(SIZES) and math.prod(s for s in sizes_at(level, effects) if s > 2) <= MAX_NODES


def describe_level(level: int, effects: int, spatial: bool) -> str:
    if not level:
        return "Laplace approximation"
    rule = f"adaptive Gauss-Hermite with {' x '.join(map(str, sizes_at(level, effects)))} nodes"
    return f"expectation propagation between regions, with {rule} in each" if spatial else rule


@functools.lru_cache(maxsize=16)
def nodes(level: int, effects: int) -> tuple[Float[Array, "node effect"], Float[Array, " node"]]:
    """Points for a standard normal, and their log weights. The axes of two share an orthogonal array."""
    points, weights = hermite(tuple(size for size in sizes_at(level, effects) if size > 2))
    if rest := effects - points.shape[1]:
        signs: Array = np.ones((1, 1))
        while len(signs) < rest:
            signs = np.kron([[1, 1], [1, -1]], signs)
        signs = np.vstack([signs, -signs])[:, :rest]
        points = np.hstack([np.repeat(points, len(signs), 0), np.tile(signs, (len(points), 1))])
        weights = np.repeat(weights / len(signs), len(signs))
    return points, np.log(weights)


def _quadratic(slope: Effects, curvature: Matrices, z: Float[Array, "*node #centre effect"]) -> Array:
    return np.einsum("...ja,ja->...j", z, slope) - np.einsum("...ja,jab,...jb->...j", z, curvature, z) / 2


@dataclass(frozen=True)
class Quadrature(Integral):
    # The gradient in anything else is the sum of the passes at these nodes, with each centre's weights.
    nodes: Float[Array, "node centre effect"]
    weights: Float[Array, "node centre"]
    # The log density of each centre's data, given those of all the others.
    given_others: Float[Array, " centre"]

    @classmethod
    def around(cls, laplace: Laplace, values_at: Callable[[Effects], Array], level: int) -> "Quadrature":
        """Sites and moments are in the coordinates `z` of the nodes, which stay where they are."""
        posterior, pull, centre, root = laplace.posterior, laplace.pull, laplace.mean, laplace.root
        prior, whiten, unit = posterior.prior, np.linalg.inv(root), np.eye(centre.shape[1])
        points, log_weights = nodes(level, len(unit))
        z, placed = points[:, None], centre + np.einsum("jab,kb->kja", root, points)
        found = np.nan_to_num([values_at(each) for each in placed], nan=-np.inf, neginf=-np.inf)
        found += (log_weights + (points**2).sum(1) / 2)[:, None]
        slope, mean, precision = pull, np.zeros_like(centre), unit + 0 * root
        for _ in range(MATCHING_ROUNDS if prior.members > 1 else 1):
            site = times(root.mT, slope), root.mT @ posterior.curvature @ root
            log_shares = found - _quadratic(*site, z) + _quadratic(0 * mean, precision, z - mean)
            peak = log_shares.max(0)
            if not np.isfinite(peak).all():
                raise Unsettled
            weights = np.exp(log_shares - peak)
            own = (
                peak + np.log(weights.sum(0)) + np.linalg.slogdet(precision)[1] / 2 + _quadratic(*site, mean)
            )
            values = (
                prior.shared(own - (pull * prior.effects(pull)).sum(1) / 2) - posterior.log_determinant / 2
            )
            given_others = own - _log_mean_without_site(posterior, pull)

            weights /= weights.sum(0)
            tilted = weights.T @ points
            spread = np.einsum("kj,kja,kjb->jab", weights, z - tilted, z - tilted)
            narrowed = np.linalg.inv(spread + 1e-14 * unit)
            slope = slope + times(whiten.mT, times(narrowed, tilted) - times(precision, mean))
            posterior = prior.given(
                posterior.curvature + symmetric(whiten.mT @ (narrowed - precision) @ whiten)
            )
            pull = posterior.pull(slope + times(posterior.curvature, centre))
            mean, precision = times(whiten, prior.effects(pull) - centre), narrowed
            if prior.members > 1:
                precision = np.linalg.inv(whiten @ posterior.covariance @ whiten.mT)
        gradient = posterior.gradient(pull)
        if prior.members > 1:
            value, more = _between_skews(posterior, whiten, weights, z - tilted)
            values, gradient = values + value / len(values), gradient + more
        return cls(values, gradient, posterior, pull, placed, weights, given_others)


def _log_mean_without_site(posterior: Posterior, pull: Effects) -> Float[Array, " centre"]:
    """Under the posterior, of the reciprocal of each centre's site, taken as 1 at the mean."""
    left = np.eye(pull.shape[1]) - posterior.curvature @ posterior.covariance
    squares = (times(posterior.covariance, pull) * times(np.linalg.inv(left), pull)).sum(1)
    return (squares - np.linalg.slogdet(left)[1]) / 2


def _between_skews(
    posterior: Posterior, whiten: Matrices, weights: Float[Array, "node centre"], deviations: Array
) -> tuple[float, Float[Array, "effect effect"]]:
    """What pairs of centres add through their third cumulants, and its gradient in the prior's covariance."""
    cumulants = np.einsum("kj,kja,kjb,kjc->jabc", weights, deviations, deviations, deviations)
    correlations = whiten[:, None] @ posterior.between.swapaxes(1, 2) @ whiten.mT
    correlations[np.diag_indices(len(whiten))] = 0
    half = np.einsum("iabc,ijbe,ijcf->ijaef", cumulants, correlations, correlations, optimize=True)
    slopes = np.einsum("ijaef,jdef->ijad", half, cumulants) / 4
    in_between = (whiten.mT[:, None] @ slopes @ whiten).swapaxes(1, 2)
    return float((slopes * correlations).sum() / 3), posterior.through_between(in_between)
