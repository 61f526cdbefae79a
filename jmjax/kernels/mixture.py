"""A model as a weighted sum of ordinary ones, which have one class and normal random effects.

A *component* is one latent class, one known group and one of the distribution's normals. All components run
through the ordinary model's kernel, so whatever that can hold can be mixed. `rows` hold each subject's
columns for membership, then an indicator for each group.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float, Int

from jmjax.kernels.arrays import Array, HostModule, namespace
from jmjax.kernels.mixing import Distribution
from jmjax.kernels.parameters import Parameters
from jmjax.kernels.structured import Copies, Structure, block_diagonal


class Components(NamedTuple):
    coefficients: Float[Array, "*draw component own"]
    # Of the effects that are in no block.
    means: Float[Array, "*draw component estimated"]
    scales: Float[Array, "*draw component"]
    added: Float[Array, "*draw component estimated"] | None


def _normalised(logs: Array, axis: int) -> Array:
    xp = namespace(logs)
    logs = logs - logs.max(axis, keepdims=True)
    return logs - xp.log(xp.exp(logs).sum(axis, keepdims=True))


def with_reference(values: Float[Array, "*draw class-1 any"]) -> Float[Array, "*draw class any"]:
    """The last class is the reference, at zero."""
    return namespace(values).pad(values, [(0, 0)] * (values.ndim - 2) + [(0, 1), (0, 0)])


class Mixture(HostModule):
    """Its integers are positions among the whole model's coefficients, or its effects."""

    coefficients: Int[Array, "class own"]
    # Each covariance's effects. One past the last has no variance.
    effects: Int[Array, "covariance estimated"]
    membership: Int[Array, "class-1 column"]
    # Each class's mean of the effects, less the last class's. They have no columns unless classes do differ.
    shifts: Int[Array, "class-1 shifted"]
    distribution: Distribution
    terms: Int[Array, " term"]
    # As in the ordinary model, among whose coefficients these positions are.
    blocks: tuple[tuple[Structure, Int[Array, " term"]], ...]
    copies: Copies
    groups: int = eqx.field(static=True)
    # Whether all components have the same coefficients, and so differ only in their effects' distribution.
    alike: bool = eqx.field(static=True)

    @property
    def classes(self) -> int:
        return len(self.coefficients)

    @property
    def count(self) -> int:
        """Of the components."""
        return self.classes * self.groups * self.distribution.count

    @property
    def indices(self) -> Int[Array, "4 component"]:
        """Each component's class, group, normal and covariance."""
        own = np.indices((self.classes, self.groups, self.distribution.count)).reshape(3, -1)
        return np.vstack([own, own[1] if self.groups > 1 else own[0] % len(self.effects)])

    def log_shares(
        self, coefficients: Float[Array, "*draw coefficient"], rows: Float[Array, "row subject"]
    ) -> Float[Array, "*draw class subject"]:
        """Of the classes."""
        slopes = with_reference(coefficients[..., self.membership])
        return _normalised((slopes[..., None] * rows[: slopes.shape[-1]]).sum(-2), -2)

    def log_normals(self, coefficients: Float[Array, "*draw coefficient"]) -> Float[Array, "*draw normal"]:
        return _normalised(self.distribution.normals(coefficients[..., self.terms]).log_weights, -1)

    def log_weights(
        self, coefficients: Float[Array, "*draw coefficient"], rows: Float[Array, "row subject"]
    ) -> Float[Array, "*draw component subject"]:
        classes, groups, normals, _ = self.indices
        own = self.log_normals(coefficients)
        logs = self.log_shares(coefficients, rows)[..., classes, :] + own[..., normals, None]
        if self.groups == 1:
            return logs
        return namespace(logs).where(rows[-self.groups :][groups] > 0, logs, -np.inf)

    @property
    def shifted(self) -> Int[Array, " shifted"]:
        """The effects that can have a mean or a skew: the subject's own. A cluster's are all alike."""
        return np.setdiff1d(np.arange(self.effects.shape[1]), self.copies.effects)

    def placed(self, values: Float[Array, "*any #shifted"]) -> Float[Array, "*any #estimated"]:
        if not self.copies.effects:
            return values
        return (values[..., None] * np.eye(self.effects.shape[1])[self.shifted]).sum(-2)

    def class_means(self, coefficients: Float[Array, "*draw coefficient"]) -> Float[Array, "*draw class #b"]:
        """They average to zero."""
        if not self.shifts.size:
            return np.zeros((self.classes, 1))
        shifts = with_reference(coefficients[..., self.shifts])
        shares = namespace(shifts).exp(self.log_shares(coefficients, np.ones((1, 1))))
        return self.placed(shifts - (shares * shifts).sum(-2, keepdims=True))

    def components(self, coefficients: Float[Array, "*draw coefficient"]) -> Components:
        xp, (classes, _, normals, _) = namespace(coefficients), self.indices
        _, means, scales, added = self.distribution.normals(coefficients[..., self.terms])
        means = self.placed(means[..., normals % means.shape[-2], :])
        means = means + self.class_means(coefficients)[..., classes, :]
        shape = (*coefficients.shape[:-1], len(classes))
        return Components(
            coefficients[..., self.coefficients][..., classes, :],
            xp.broadcast_to(means, (*shape, self.effects.shape[1])),
            xp.broadcast_to(scales[..., normals % scales.shape[-1]], shape),
            None if added is None else self.placed(added[..., normals, :]),
        )

    def cut(self, matrix: Float[Array, "*draw b b"]) -> Float[Array, "*draw covariance estimated estimated"]:
        """The whole model's covariance, or a square factor of it, as each covariance's own."""
        padded = namespace(matrix).pad(matrix, [(0, 0)] * (matrix.ndim - 2) + [(0, 1), (0, 1)])
        return padded[..., self.effects[:, :, None], self.effects[:, None]]

    def padded(self, means: Float[Array, "*any estimated"]) -> Float[Array, "*any b"]:
        """With zeros for the effects in blocks."""
        size = sum(structure.size for structure, _ in self.blocks) + self.copies.size
        return namespace(means).pad(means, [(0, 0)] * (means.ndim - 1) + [(0, size)])

    def each(self, parameters: Parameters) -> tuple[Parameters, Float[Array, "component b"]]:
        """Every component's ordinary parameters, stacked, and its mean of the effects."""
        coefficients, means, scales, added = self.components(parameters.coefficients)
        covariances = self.cut(parameters.covariance)[self.indices[3]] * scales[:, None, None] ** 2
        if added is not None:
            covariances += added[:, None] * added[..., None]
        blocks = (structure.covariance(coefficients[:, own]) for structure, own in self.blocks)
        return Parameters(
            coefficients, block_diagonal(covariances, *blocks, *self.copies.of(covariances))
        ), self.padded(means)

    def log_sum(
        self,
        log_density: Callable[..., Float[Array, " subject"]],
        parameters: Parameters,
        rows: Float[Array, "row subject"],
        probe: Float[Array, "b+class subject"],
        *stacked: Any,
        at_once: bool = False,
    ) -> Float[Array, " subject"]:
        """Over the components of `log_density(their parameters, their mean, their part of stacked)`.

        `probe` is zero. It tilts the density by `exp(probe @ [b, class indicators])`, so the gradient in it
        is the posterior mean of those. `at_once` takes components side by side, if only their means differ.
        """
        tilt, lift = probe[: -self.classes], probe[-self.classes :]

        def of_one(arguments: tuple[Any, ...]) -> Float[Array, " subject"]:
            own, mean, *rest = arguments
            moved = mean[:, None] + (jax.lax.stop_gradient(own.covariance)[..., None] * tilt).sum(1)
            return log_density(own, moved, *rest) + (mean[:, None] * tilt).sum(0)

        own, *rest = *self.each(parameters), *stacked
        if at_once and self.alike and len(self.effects) == self.distribution.count == 1:
            first = jax.tree.map(lambda leaf: leaf[0], own)
            logs = jax.vmap(lambda *each: of_one((first, *each)))(*rest)
        else:
            logs = jax.lax.map(of_one, (own, *rest))
        logs += lift[self.indices[0]]
        logs += self.log_weights(parameters.coefficients, rows)
        return jax.nn.logsumexp(logs, 0)
