"""The normal prior of all centres' effects, and its product with a Gaussian *site* for each centre.

Nothing here inverts the prior's covariance, which may be singular. A point is given by its *pull*, which that
covariance turns into effects. Independent centres are a batch of small matrices, and neighbours one large.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float

from jmjax.kernels.arrays import Array

# A site that curves upwards may take this much of the prior's curvature.
MOST_LOST = 0.9

Effects = Float[Array, "centre effect"]
Matrices = Float[Array, "centre effect effect"]


def times(matrices: Float[Array, "*batch row column"], vectors: Float[Array, "*batch column"]) -> Array:
    return (matrices @ vectors[..., None])[..., 0]


def without_upward(curvature: Matrices) -> Matrices:
    values, vectors = np.linalg.eigh(curvature)
    return vectors * np.maximum(values, 0)[:, None] @ vectors.mT


def symmetric(matrices: Float[Array, "*batch n n"]) -> Float[Array, "*batch n n"]:
    return (matrices + matrices.mT) / 2


@dataclass(frozen=True)
class Dependence:
    """How the centres of one batch depend on one another."""

    spatial: Bool[Array, " effect"]
    correlation: Float[Array, "member member"]

    @cached_property
    def pattern(self) -> Float[Array, "member effect member effect"]:
        """What multiplies the covariance of two effects, for each two centres."""
        each = ((np.eye(len(self.correlation)), ~self.spatial), (self.correlation, self.spatial))
        return sum(np.einsum("ij,a,b->iajb", between, own, own) for between, own in each)

    @cached_property
    def roots(self) -> Float[Array, "effect member member"]:
        """For each effect, a root of its correlation between centres."""
        values, vectors = np.linalg.eigh(self.correlation)
        root = vectors * np.sqrt(values.clip(0)) @ vectors.T
        return np.where(self.spatial[:, None, None], root, np.eye(len(root)))

    @cached_property
    def widest(self) -> Float[Array, " effect"]:
        """The largest standard deviation along any direction across centres, for each effect's own of 1."""
        return np.where(self.spatial, np.linalg.eigvalsh(self.correlation)[-1] ** 0.5, 1.0)


@dataclass(frozen=True)
class Prior:
    dependence: Dependence
    # Positive definite, if only just.
    covariance: Float[Array, "effect effect"]

    @property
    def members(self) -> int:
        return len(self.dependence.correlation)

    @cached_property
    def whole(self) -> Float[Array, "n n"]:
        """The covariance of one batch."""
        size = self.members * len(self.covariance)
        return (self.dependence.pattern * self.covariance[:, None]).reshape(size, size)

    def effects(self, pull: Effects) -> Effects:
        return (pull.reshape(-1, len(self.whole)) @ self.whole).reshape(pull.shape)

    def shared(self, values: Float[Array, " centre"]) -> Float[Array, " centre"]:
        """Each batch's mean, for what only makes sense as its sum."""
        return np.repeat(values.reshape(-1, self.members).mean(1), self.members)

    def given(self, curvature: Matrices) -> "Posterior":
        root = self.dependence.widest[:, None] * np.linalg.cholesky(self.covariance)
        upwards = np.linalg.eigvalsh(root.T @ curvature @ root)[:, 0] < -MOST_LOST
        if upwards.any():
            curvature = np.where(upwards[:, None, None], without_upward(curvature), curvature)
        size, effects = len(self.whole), len(self.covariance)
        rows = curvature.reshape(-1, self.members, effects, effects) @ self.whole.reshape(-1, effects, size)
        return Posterior(self, curvature, np.eye(size) + rows.reshape(-1, size, size))


@dataclass(frozen=True)
class Posterior:
    prior: Prior
    curvature: Matrices
    # The identity, plus the curvature times the prior's covariance.
    _matrix: Float[Array, "batch n n"]

    @cached_property
    def _inverse(self) -> Float[Array, "batch n n"]:
        return np.linalg.inv(self._matrix)

    def pull(self, slope: Effects) -> Effects:
        """Of the mean, for sites with this slope at zero."""
        return times(self._inverse, slope.reshape(self._inverse.shape[:2])).reshape(slope.shape)

    @property
    def log_determinant(self) -> Float[Array, " centre"]:
        """Each centre's share."""
        return np.repeat(np.linalg.slogdet(self._matrix)[1] / self.prior.members, self.prior.members)

    def _split(self, matrices: Float[Array, "batch n n"]) -> Float[Array, "batch i effect j effect"]:
        return matrices.reshape(-1, *self.prior.dependence.pattern.shape)

    @cached_property
    def covariance(self) -> Matrices:
        """Of each centre by itself."""
        (members, effects), size = self.prior.dependence.pattern.shape[:2], len(self.prior.whole)
        columns = self._inverse.mT.reshape(-1, members, effects, size)
        found = self.prior.whole.reshape(members, effects, size) @ columns.mT
        return symmetric(found.reshape(self.curvature.shape))

    @property
    def between(self) -> Float[Array, "centre effect centre effect"]:
        """The whole covariance, where all are one batch."""
        return self._split(self.prior.whole @ self._inverse)[0]

    def _in_covariance(self, in_whole: Float[Array, "n n"]) -> Float[Array, "effect effect"]:
        return symmetric((self._split(in_whole)[0] * self.prior.dependence.pattern).sum((0, 2)))

    def gradient(self, pull: Effects, shift: Effects | float = 0.0) -> Float[Array, "effect effect"]:
        """Of the log integral in the prior's covariance, to first order in a `shift` of the mean's pull."""
        (batches, size), (members, effects) = self._inverse.shape[:2], self.prior.dependence.pattern.shape[:2]
        columns = self._inverse.reshape(batches, size, members, effects).swapaxes(1, 2)
        lost = (columns @ self.curvature.reshape(batches, members, effects, effects)).sum(0).swapaxes(0, 1)
        squares = pull.reshape(-1, size).T @ (pull + 2 * shift).reshape(-1, size)
        return self._in_covariance(squares - lost.reshape(size, size)) / 2

    def through_between(self, gradient: Float[Array, "centre effect centre effect"]) -> Array:
        """A gradient in `between`, as one in the prior's covariance."""
        (inverse,) = self._inverse
        return self._in_covariance(inverse @ gradient.reshape(inverse.shape) @ inverse.T)
