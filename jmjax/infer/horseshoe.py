"""The horseshoe's posterior under a normal likelihood, by Gibbs sampling in NumPy.

The horseshoe has no mode, so `fit()` uses this mean and covariance. Each scale is drawn on a grid, whose
cells carry their exact prior mass.
"""

from __future__ import annotations

import numpy as np
from jaxtyping import Float, Int

from jmjax.infer.priors.shrinkage import SLAB_FREEDOM, HorseshoeBlock
from jmjax.kernels.arrays import Array

CHAINS, WARM_UP, SWEEPS = 128, 40, 160
# The rows are drawn all together after this many sweeps. That lets correlated ones trade places.
JOINTLY_EVERY = 10
# The spacing of the grids, in the logarithm.
SPACING = 0.4
SLABS = 24


def _choose(random: np.random.Generator, log_weights: Float[Array, "cell chain"]) -> Int[Array, " chain"]:
    running = np.exp(log_weights - log_weights.max(0)).cumsum(0)
    return (running < random.random(CHAINS) * running[-1]).sum(0)


def _log_masses(grid: Float[Array, " cell"], scale: Float[Array, " #scale"]) -> Float[Array, "cell scale"]:
    """Of a half-Cauchy. The outer cells take its tails."""
    edges = np.concatenate([[0], np.sqrt(grid[1:] * grid[:-1]), [np.inf]])
    return np.log(np.diff(np.arctan(edges[:, None] / scale), axis=0) + 1e-300)


def horseshoe_moments(
    prior: HorseshoeBlock, precision: Float[Array, "row row"], linear: Float[Array, " row"]
) -> tuple[Float[Array, " row"], Float[Array, "row row"]]:
    """Given the log-likelihood `linear @ rows - rows @ precision @ rows / 2`. It is the same at each call."""
    random, count, curvatures = np.random.default_rng(0), len(linear), np.diag(precision)
    usual, slab, half = float(prior.global_scale), float(prior.slab), SLAB_FREEDOM / 2
    errors = np.maximum(curvatures, 1e-8) ** -0.5
    largest = max(slab, (abs(linear) * errors**2)[errors < 10 * slab].max(initial=0))
    # One grid serves the shared scale, and each row's product of that and its own.
    grid = np.exp(np.arange(np.log(min(usual, errors.min(), slab) / 100), np.log(30 * largest), SPACING))
    slabs = np.geomspace(1e-2 / largest**2, 10 / slab**2, SLABS)
    variances = prior.scales(grid[:, None], 1.0, slabs) ** 2
    of_own, of_shared = _log_masses(grid, grid), _log_masses(grid, np.array([usual]))
    of_slab = (half * np.log(slabs) - half * slab**2 * slabs)[:, None]

    shared, slab_cell = np.full(CHAINS, np.searchsorted(grid, usual)), np.full(CHAINS, SLABS // 2)
    rows = np.tile(np.linalg.solve(precision + np.eye(count) / slab**2, linear)[:, None], CHAINS)
    cells, means, within = np.zeros((count, CHAINS), int), [], np.zeros((count, count))
    for sweep in range(1 - WARM_UP, SWEEPS + 1):
        log_prior, variance = of_own[:, shared], variances[:, slab_cell]
        for k, curvature in enumerate(curvatures):
            # Its scale is drawn with the row integrated out, so neither holds the other near zero.
            pull = linear[k] - precision[k] @ rows + curvature * rows[k]
            kept = 1 / (1 + curvature * variance)
            cells[k] = _choose(random, log_prior + (np.log(kept) + pull**2 * variance * kept) / 2)
            left = 1 / (1 / variance[cells[k], np.arange(CHAINS)] + curvature)
            rows[k] = left * pull + np.sqrt(left) * random.standard_normal(CHAINS)
        if sweep % JOINTLY_EVERY == 0:
            for chain, own in enumerate(variances[cells, slab_cell].T):
                root = np.linalg.inv(np.linalg.cholesky(precision + np.diag(1 / own)))
                whitened = root @ linear
                rows[:, chain] = (whitened + random.standard_normal(count)) @ root
                if sweep > 0:
                    means.append(whitened @ root)
                    within += root.T @ root
        places = (cells * CHAINS + np.arange(CHAINS)).ravel()
        members, squares = (
            np.bincount(places, weights, len(grid) * CHAINS).reshape(-1, CHAINS)
            for weights in (None, rows.ravel() ** 2)
        )
        shared = _choose(random, of_shared + of_own.T @ members)
        slab_cell = _choose(
            random, of_slab - (np.log(variances).T @ members + (1 / variances).T @ squares) / 2
        )
    return np.mean(means, 0), within / len(means) + np.atleast_2d(np.cov(np.transpose(means)))
