"""A batch's Hessian in all the parameters at once: `pairs` for the Gaussian part, and `local` for the rest.

The covariance's coordinates are pairs of effects, in the order of the upper triangle. With common factors
they are the loadings, and then each effect paired with itself.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jmjax.integrate.factor_pairs import FactorPart
from jmjax.integrate.local import Local, local_curvature
from jmjax.integrate.pairs import DensePart, GaussianPart, Indices, Lanes, row_products
from jmjax.integrate.rules import Nodes
from jmjax.kernels.arrays import Array, matmul
from jmjax.kernels.hazards import TimeRule
from jmjax.kernels.joint import Batch, JointKernel, Parameters
from jmjax.kernels.markers import picked


class Roles(eqx.Module):
    """How each coefficient reaches the likelihood."""

    indices: Indices
    # Each mean's column among its marker's.
    column: Int[Array, " mean"]
    # Beside `indices.effect`: the atom whose multiplier it has, counting through the events, and a constant.
    atom: Int[Array, "association u slot"]
    share: Float[Array, "association u slot"]
    # Each coefficient's place among the means, the sigmas and the associations, or one past them.
    place: Int[Array, " coefficient"]
    # Whether it reaches the hazards through their lifts alone. Others that reach them are differenced.
    lifted: Bool[Array, " coefficient"]
    direct: Int[Array, " direct"]
    steps: Float[Array, " local+direct"]
    # The effects' upper triangle. As a constant, XLA would work out every index made from it while compiling.
    triangle: Int[Array, "2 pair"]


class Hessian(eqx.Module):
    """The square blocks are the means of these and their transposes."""

    coefficients: Float[Array, "coefficient coefficient"]
    crossed: Float[Array, "coefficient pair"]
    covariance: Float[Array, "pair pair"]
    # The gradient in the covariance. With common factors the loadings have their share, so it is diagonal.
    slope: Float[Array, "b b"]


class Sums(NamedTuple):
    """Over subjects, of all that needs the whole of `X`."""

    # The narrow parameters' rows of products, in blocks.
    narrow: list[list[Array]]
    # Of each marker's block.
    traces: Float[Array, " marker"]
    # The effects' block times the common factors'.
    same: Float[Array, "pair factor_pair"] | None


def pair_positions(size: int) -> Int[Array, "b b"]:
    positions = np.zeros((size, size), np.int32)
    positions[np.triu_indices(size)] = np.arange(size * (size + 1) // 2)
    return np.maximum(positions, positions.T)


@dataclass(frozen=True)
class BatchHessian:
    # The most subjects whose square matrices are held at once.
    lanes: int
    # Within the covariance's block, what hazards add beyond a Gaussian comes from one subject in this many.
    thinning: int
    # Under common factors, the type of the products between markers, which are most of the work.
    real: type = np.float64

    def __call__(
        self,
        nodes: Nodes,
        point: tuple[Parameters, Roles],
        model: tuple[JointKernel, tuple[TimeRule, ...]],
        subjects: tuple[Batch, Float[Array, " subject"]],
    ) -> Hessian:
        (parameters, roles), (kernel, time_rules), (batch, sign) = point, model, subjects
        given, (component,) = (
            kernel.contributions(parameters, batch, time_rules),
            kernel.components(parameters, batch),
        )
        factor, covariance, data = given.factor, component.covariance, batch.gaussian
        assert factor is not None and data is not None
        u = covariance.condition(component.mean, factor, given.projection)
        local = local_curvature(model, parameters, subjects, u, nodes, roles.direct, roles.steps)
        multipliers = jnp.concatenate([*(event.multipliers[:, -1] for event in batch.events), 0 * sign[None]])
        lanes = Lanes(
            factor.root,
            factor.residual,
            data.between[roles.indices.marker, :, roles.column],
            given.projection,
            multipliers[roles.atom] * roles.share[..., None],
            local.site,
            sign,
        )
        kind = functools.partial(FactorPart, self.real) if kernel.factored else DensePart
        part_of = functools.partial(kind, covariance, factor, roles.indices)
        part, size = part_of(lanes), len(component.mean)
        squares = functools.partial(_of_squares, roles.triangle)
        blocks, traces, same = (
            self._in_turn(lambda few: squares(part_of(few), few.sign), lanes)
            if len(sign) > self.lanes
            else squares(part, sign)
        )
        *found, (wide_scores, in_pairs) = map(part.changes, (*part.narrow, part.wide))
        scores, moved = map(jnp.concatenate, zip(*found, strict=True))
        scores, wide_scores, in_pairs, weight = (
            each.astype(self.real) for each in (scores, wide_scores, in_pairs, sign)
        )
        narrow = jnp.block(blocks) - 2 * (scores * weight) @ jnp.concatenate([scores, wide_scores]).T
        count = len(scores) - size * kernel.factored
        effects = part.block(part.wide.x, part.wide.x)
        if kernel.factored:
            square = _of_loadings(part, same, wide_scores, weight)
            own, edge = narrow[:, count : len(scores)], narrow[:, len(scores) :]
            square = jnp.block([[square, edge[count:].T], [edge[count:], own[count:]]])
            narrow, in_pairs = (
                jnp.hstack([narrow[:, :count], edge, own]),
                jnp.concatenate([in_pairs, moved[count:]], dtype=self.real),
            )
            slope = jnp.diag(effects[np.diag_indices(size)] @ sign / 2)
        else:
            rows, columns = roles.triangle
            upper = rows * size + columns
            square = _of_pairs(effects[rows, columns], wide_scores[upper], sign, roles.triangle)
            narrow, in_pairs = jnp.hstack([narrow[:, :count], narrow[:, count + upper]]), in_pairs[upper]
            slope = effects @ sign / 2

        weights = jnp.concatenate([jnp.ones(len(roles.column)), factor.noise, jnp.ones(len(roles.atom))])

        def in_order(rows: Array) -> Array:
            return jnp.concatenate([(rows[:count].T * weights).T, 0 * rows[:1]])[roles.place]

        narrow = in_order(narrow)
        own, crossed, beyond = self._numerical(
            kernel, parameters, roles, subjects, local, in_order(moved), in_pairs
        )
        own += in_order(narrow[:, :count].T) + _second_order(
            kernel, parameters, roles, subjects, local, traces
        )
        return Hessian(own, crossed + narrow[:, count:], square + beyond, slope)

    def _in_turn(self, function: Callable[[Lanes], Sums], lanes: Lanes) -> Sums:
        """Its sum, for a few subjects at a time."""
        subjects = len(lanes.sign)
        width = max(k for k in range(1, self.lanes + 1) if subjects % k == 0)

        @jax.jit
        def of_some(first: Array) -> Sums:
            own = jax.tree.map(lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, first, width, -1), lanes)
            return function(own)

        firsts = np.arange(0, subjects, width)
        zeros = jax.tree.map(jnp.zeros_like, of_some.eval_shape(firsts[0]))
        return jax.lax.scan(lambda total, k: (jax.tree.map(jnp.add, total, of_some(k)), None), zeros, firsts)[
            0
        ]

    def _numerical(
        self,
        kernel: JointKernel,
        parameters: Parameters,
        roles: Roles,
        subjects: tuple[Batch, Float[Array, " subject"]],
        local: Local,
        moved: Float[Array, "coefficient moment subject"],
        in_pairs: Float[Array, "pair moment subject"],
    ) -> tuple[Array, Array, Array]:
        """What the integral adds to each block, beyond its Gaussian site."""
        (batch, sign), moments = subjects, moved.shape[1]
        lifts = jax.jacfwd(_lifts)(parameters.coefficients, kernel, roles, batch)
        whole = jnp.concatenate([moved, jnp.moveaxis(lifts, -1, 0)], 1)
        pulled, crossed = matmul(whole, local.curvature * sign), local.crossed * sign
        in_moments = pulled[:, :moments].at[roles.direct].add(crossed)
        own = row_products(pulled.at[roles.direct, :moments].add(2 * crossed), whole)
        # The differences cover their own rows whole, and so the corner where two of them meet twice.
        twice = jnp.full(len(own), 2.0).at[roles.direct].set(1.0)
        few = slice(None, None, self.thinning)
        curved = matmul(
            in_pairs[..., few], (local.curvature[:moments, :moments] * sign)[..., few] * self.thinning
        )
        return (
            own.at[roles.direct].add(local.direct * twice),
            row_products(in_moments.astype(self.real), in_pairs),
            row_products(curved.astype(self.real), in_pairs[..., few]),
        )


def _of_squares(triangle: Int[Array, "2 pair"], part: GaussianPart, sign: Float[Array, " subject"]) -> Sums:
    groups = part.narrow
    pairs = itertools.combinations_with_replacement(range(len(groups)), 2)
    blocks = {(a, b): part.products(groups[a], groups[b]) for a, b in pairs}
    rows = [
        [
            *(blocks[a, b] if a <= b else blocks[b, a].T for b in range(len(groups))),
            part.products(own, part.wide),
        ]
        for a, own in enumerate(groups)
    ]
    noise = part.block(groups[1].x, groups[1].x)
    marker, effect = np.indices(noise.shape[:2])
    same = None
    if isinstance(part, FactorPart):
        effects, factors, _ = part.wide
        square, inner = part.block(effects, effects)[*triangle], part.block(factors, factors)
        same = square @ (inner[np.triu_indices(len(inner))] * sign.astype(inner.dtype)).T
    return Sums(rows, noise[marker, effect, marker, effect].sum(1) @ sign, same)


def _lifts(
    coefficients: Float[Array, " coefficient"], kernel: JointKernel, roles: Roles, batch: Batch
) -> Float[Array, "lift subject"]:
    at = Parameters(jnp.where(roles.lifted, coefficients, jax.lax.stop_gradient(coefficients)), None)
    each = (hazard.levels(at, data) for hazard, data in zip(kernel.hazards, batch.events, strict=True))
    return jnp.concatenate([batch.prior_mean[:0], *each])


def _second_order(
    kernel: JointKernel,
    parameters: Parameters,
    roles: Roles,
    subjects: tuple[Batch, Float[Array, " subject"]],
    local: Local,
    traces: Float[Array, " marker"],
) -> Float[Array, "coefficient coefficient"]:
    """From what no effect explains, and from noises and lifts, which are not linear in their terms."""
    (batch, sign), markers = subjects, kernel.gaussian
    assert markers is not None and batch.gaussian is not None
    within = jnp.einsum("mvcs,mvds->mcd", batch.gaussian.within * sign, batch.gaussian.within)

    def held(coefficients: Float[Array, " coefficient"]) -> Float[Array, ""]:
        whole = jnp.append(coefficients, 1.0)
        weights, noise = picked(markers.within_weights, whole), jnp.exp(2 * (markers.log_sigma @ whole))
        squares = (weights[:, :, None] * within * weights[:, None]).sum((1, 2))
        lifted = local.in_lifts * sign * _lifts(coefficients, kernel, roles, batch)
        return (traces * noise - squares / noise).sum() / 2 + lifted.sum()

    return jax.hessian(held)(parameters.coefficients)


def _of_pairs(
    square: Float[Array, "pair subject"],
    scores: Float[Array, "pair subject"],
    sign: Float[Array, " subject"],
    triangle: Int[Array, "2 pair"],
) -> Float[Array, "pair pair"]:
    """Both terms are one sum of products, read in two ways."""
    products, (left, right) = (square - scores) * sign @ (square + scores).T, triangle
    products = (products + products.T) / 2
    at = jnp.asarray(pair_positions(int(np.sqrt(2 * len(square)))))
    first, second = at[left], at[right]
    return products[first[:, left], second[:, right]] + products[first[:, right], second[:, left]]


def _of_loadings(
    part: GaussianPart,
    same: Float[Array, "pair factor_pair"],
    scores: Float[Array, "loading subject"],
    sign: Float[Array, " subject"],
) -> Float[Array, "loading loading"]:
    effects, factors, _ = part.wide
    cross = part.block(effects, factors)
    size, rank, _ = cross.shape
    same, cross = same[:, pair_positions(rank)][pair_positions(size)], cross.reshape(scores.shape)
    swapped = (cross - 2**0.5 * scores) * sign @ (cross + 2**0.5 * scores).T
    total = same.transpose(0, 2, 1, 3) + swapped.reshape(size, rank, size, rank).transpose(0, 3, 2, 1)
    return total.reshape(size * rank, -1)
