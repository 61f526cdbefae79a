"""A start for a large or factor covariance, from the cross-products of the predictors' own scores.

It is a step of Fisher scoring from independent predictors, which needs no pass over the joint likelihood.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jmjax.data.layout import Layout
from jmjax.infer.inversion import inverse, inverse_root
from jmjax.infer.stand_ins import StandIn
from jmjax.kernels.arrays import Array
from jmjax.runtime.blas import one_blas_thread

FACTOR_ROUNDS = 8
# The least share of what is seen of a direction that starts as its variance, which keeps it off a saddle.
LEAST_SHARE = 0.02


class _Scores(NamedTuple):
    """Each subject's score and information in the mean of some effects, each times its `root`."""

    root: Float[Array, "effect effect"]
    score: Float[Array, "effect subject"]
    information: Float[Array, "effect effect subject"]

    @classmethod
    def of(cls, stand_in: StandIn, root: Float[Array, "effect effect"]) -> "_Scores":
        rows = stand_in.whitened(root @ root.T, stand_in.noise)
        design = root.T @ rows[:, : len(root)]
        residual = np.append(-stand_in.coefficients, 1) @ rows[:, len(root) :]
        return cls(root, np.einsum("kes,ks->es", design, residual), np.einsum("kes,kfs->efs", design, design))


def _step(left: Sequence[_Scores], right: Sequence[_Scores]) -> Float[Array, "left right effect effect"]:
    """The change in each pair's covariance, between their roots. Each side's are all of one size."""
    (m, p), (n, q) = ((len(side), len(side[0].root)) for side in (left, right))

    def products(field: int) -> Array:
        rows = np.vstack([each[field].reshape(-1, each.score.shape[1]) for each in left])
        return (
            rows
            @ (rows if left is right else np.vstack([e[field].reshape(-1, len(rows.T)) for e in right])).T
        )

    slope = products(1).reshape(m, p, n, q).transpose(0, 2, 1, 3).copy()
    for k, each in enumerate(left if left is right else ()):
        slope[k, k] -= each.information.sum(-1)
    curvature = products(2).reshape(m, p, p, n, q, q).transpose(0, 3, 1, 4, 2, 5).reshape(m, n, p * q, -1)
    # The ridge is for pairs that few subjects show.
    return np.linalg.solve(curvature + np.eye(p * q), slope.reshape(m, n, -1, 1)).reshape(m, n, p, q)


def _own_scores(stand_in: StandIn) -> _Scores:
    """At a better covariance of its own, which weighs the subjects better."""
    alone = [_Scores.of(stand_in, np.linalg.cholesky(stand_in.covariance))]
    values, vectors = np.linalg.eigh(_step(alone, alone)[0, 0])
    return _Scores.of(stand_in, alone[0].root @ vectors * np.sqrt(np.maximum(1 + values, LEAST_SHARE)))


def _moments(layout: Layout, stand_ins: Sequence[StandIn], first: Float[Array, "b b"]) -> tuple[Array, Array]:
    """A covariance that need not be positive, and the noise with which a typical subject shows it."""
    covariance, noise = first.copy(), first.copy()
    by_size: dict[int, tuple[list[_Scores], list[list[int]]]] = {}
    for each in (each for each in stand_ins if each.measured and len(each.covariance)):
        found, effects = _own_scores(each), layout.effects_of(each.predictor.name)
        own, (scores, places) = np.ix_(effects, effects), by_size.setdefault(len(effects), ([], []))
        scores.append(found)
        places.append(effects)
        covariance[own] = found.root @ found.root.T
        noise[own] = found.root @ inverse(found.information.mean(-1)) @ found.root.T - covariance[own]
    for (left, rows), (right, columns) in itertools.combinations_with_replacement(by_size.values(), 2):
        roots = [np.array([each.root for each in side]) for side in (left, right)]
        change = (roots[0][:, None] @ _step(left, right) @ roots[1].mT).transpose(0, 2, 1, 3)
        at = np.ix_(np.ravel(rows), np.ravel(columns))
        covariance[at] += change.reshape(np.size(rows), -1)
        covariance.T[at] = covariance[at]
    return covariance, noise


@one_blas_thread()
def moment_factor(
    layout: Layout, stand_ins: Sequence[StandIn], first: Float[Array, "b b"]
) -> tuple[Float[Array, "b column"], Float[Array, " b"]]:
    """A factor with the model's structure but any rotation, and each effect's variance with its noise."""
    covariance, noise = _moments(layout, stand_ins, first)
    allowed = np.outer(*[layout.mask[:, 0]] * 2) | np.eye(len(first), dtype=bool) if layout.rank else None
    covariance, noise = (m * (layout.correlated if allowed is None else allowed) for m in (covariance, noise))
    variances = np.maximum(np.diag(covariance), LEAST_SHARE * np.diag(noise))
    if not layout.rank:
        whiten = inverse_root(np.diag(variances) + noise)
        values, vectors = np.linalg.eigh(whiten.T @ covariance @ whiten)
        factor = np.linalg.solve(whiten.T, vectors * np.sqrt(np.maximum(values, LEAST_SHARE)))
        return factor, variances + np.diag(noise)
    shared, own, loadings = layout.mask[:, 0], variances.copy(), np.zeros((len(first), layout.rank))
    own[shared] /= 2
    for _ in range(FACTOR_ROUNDS):
        rest, common = (
            (m + sign * np.diag(own))[shared][:, shared] for m, sign in ((noise, 1), (covariance, -1))
        )
        whiten = inverse_root(rest)
        values, vectors = np.linalg.eigh(whiten.T @ common @ whiten)
        sizes = np.sqrt(np.maximum(values[-layout.rank :], LEAST_SHARE))
        loadings[shared] = rest @ (whiten @ vectors[:, -layout.rank :] * sizes)
        own = np.maximum(variances - (loadings**2).sum(1), 2 * LEAST_SHARE * variances)
    return np.hstack([loadings, np.diag(np.sqrt(own))]), variances + np.diag(noise)
