"""A batch's Hessian in all the parameters at once: `pairs` for the Gaussian part, and `local` for the rest.

The covariance's coordinates are pairs of effects, in the order of the upper triangle. With common factors
they are the loadings, and then each effect paired with itself.
"""

from collections.abc import Callable
from dataclasses import dataclass

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jmjax.integrate.local import Local, local_curvature
from jmjax.integrate.pairs import GaussianPart, Indices, Lanes
from jmjax.integrate.rules import Nodes
from jmjax.kernels.arrays import Array, diagonal, matmul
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


class Hessian(eqx.Module):
    """The square blocks are the means of these and their transposes."""

    coefficients: Float[Array, "coefficient coefficient"]
    crossed: Float[Array, "coefficient pair"]
    covariance: Float[Array, "pair pair"]
    # The gradient in the whole covariance.
    slope: Float[Array, "b b"]


def pair_positions(size: int) -> Int[Array, "b b"]:
    positions = np.zeros((size, size), np.int32)
    positions[np.triu_indices(size)] = np.arange(size * (size + 1) // 2)
    return np.maximum(positions, positions.T)


@dataclass(frozen=True)
class BatchHessian:
    hold_nodes: bool
    # The most subjects whose square matrices are held at once.
    lanes: int
    # Within the covariance's block, what hazards add beyond a Gaussian comes from one subject in this many.
    thinning: int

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
        local = local_curvature(
            model, parameters, subjects, u, nodes, self.hold_nodes, roles.direct, roles.steps
        )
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
        sums, by_lane = self._in_turn(lambda own: GaussianPart(covariance, factor, roles.indices, own), lanes)
        (narrow, traces, slope), (slopes, *squares) = sums, by_lane

        part = GaussianPart(covariance, factor, roles.indices, lanes)
        *found, (wide_scores, wide_moved) = (part.changes(p, slopes.T) for p in (*part.narrow, part.wide))
        scores, moved = map(jnp.concatenate, zip(*found, strict=True))
        narrow -= 2 * (scores * sign) @ jnp.concatenate([scores, wide_scores]).T
        count, size = len(found[0][0]) + len(found[1][0]) + len(found[2][0]), len(slope)
        if kernel.factored:
            square = _of_loadings(*squares, wide_scores.T, sign)
            edge = narrow[count:]
            square = jnp.block(
                [[square, edge[:, len(scores) :].T], [edge[:, len(scores) :], edge[:, count : len(scores)]]]
            )
            narrow = jnp.concatenate(
                [narrow[:, :count], narrow[:, len(scores) :], narrow[:, count : len(scores)]], 1
            )
            in_pairs = jnp.concatenate([wide_moved, moved[count:]])
        else:
            upper = np.ravel_multi_index(np.triu_indices(size), (size, size))
            square = _of_pairs(*squares, wide_scores[upper].T, sign, size)
            narrow, in_pairs = (
                jnp.concatenate([narrow[:, :count], narrow[:, count + upper]], 1),
                wide_moved[upper],
            )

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

    def _in_turn(self, part_of: Callable[[Lanes], GaussianPart], lanes: Lanes) -> tuple[Array, Array]:
        """Sums, and rows for each subject, of all that takes a subject's square matrices."""
        subjects = len(lanes.sign)
        width = max(k for k in range(1, self.lanes + 1) if subjects % k == 0)

        def of_some(first: Array) -> tuple[Array, Array]:
            own = jax.tree.map(lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, first, width, -1), lanes)
            part = part_of(own)
            groups, (effects, others, _) = part.narrow, part.wide
            blocks = {
                (a, b): part.products(groups[a], groups[b]) for b in range(len(groups)) for a in range(b + 1)
            }
            narrow = [
                [
                    *(blocks[a, b] if a <= b else blocks[b, a].T for b in range(len(groups))),
                    part.products(first, part.wide),
                ]
                for a, first in enumerate(groups)
            ]
            noise, square = part.block(groups[1].x, groups[1].x), part.block(effects, effects)
            rows = diagonal(noise.reshape(noise.shape[0] * noise.shape[1], -1, width)) @ own.sign
            sums = narrow, rows.reshape(len(noise), -1).sum(1), square @ own.sign / 2
            squares = [square[np.triu_indices(len(square))]]
            if len(groups) > 3:
                inner = part.block(others, others)
                squares += [
                    inner[np.triu_indices(len(inner))],
                    part.block(effects, others).reshape(-1, width),
                ]
            return sums, [each.T for each in (part.slopes, *squares)]

        def add(total: Array, first: Array) -> tuple[Array, Array]:
            sums, rows = once(first)
            return jax.tree.map(jnp.add, total, sums), rows

        once, firsts = jax.jit(of_some), np.arange(0, subjects, width)
        zeros = jax.tree.map(jnp.zeros_like, once.eval_shape(firsts[0])[0])
        (narrow, *sums), rows = jax.lax.scan(add, zeros, firsts)
        return (jnp.block(narrow), *sums), [each.reshape(subjects, *each.shape[2:]) for each in rows]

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
        own = jnp.einsum("ims,jms->ij", pulled.at[roles.direct, :moments].add(2 * crossed), whole)
        # The differences cover their own rows whole, and so the corner where two of them meet twice.
        twice = jnp.full(len(own), 2.0).at[roles.direct].set(1.0)
        few = slice(None, None, self.thinning)
        curved = matmul(
            in_pairs[..., few], (local.curvature[:moments, :moments] * sign)[..., few] * self.thinning
        )
        return (
            own.at[roles.direct].add(local.direct * twice),
            jnp.einsum("ims,jms->ij", in_moments, in_pairs),
            jnp.einsum("ims,jms->ij", curved, in_pairs[..., few]),
        )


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
    square: Float[Array, "subject pair"], scores: Float[Array, "subject pair"], sign: Array, size: int
) -> Float[Array, "pair pair"]:
    """Both terms are one sum of products, read in two ways."""
    products, at = ((square - scores).T * sign) @ (square + scores), jnp.asarray(pair_positions(size))
    first, second = (at[each] for each in np.triu_indices(size))
    left, right = np.triu_indices(size)
    # Its transpose takes away the products of one with the other.
    products = (products + products.T) / 2
    return products[first[:, left], second[:, right]] + products[first[:, right], second[:, left]]


def _of_loadings(
    square: Float[Array, "subject pair"],
    inner: Float[Array, "subject factor_pair"],
    cross: Float[Array, "subject loading"],
    scores: Float[Array, "subject loading"],
    sign: Float[Array, " subject"],
) -> Float[Array, "loading loading"]:
    rank = int(np.sqrt(2 * inner.shape[1]))
    size = cross.shape[1] // rank
    same = (square.T @ (inner * sign[:, None]))[:, pair_positions(rank)][pair_positions(size)]
    swapped = ((cross - 2**0.5 * scores).T * sign) @ (cross + 2**0.5 * scores)
    total = same.transpose(0, 2, 1, 3) + swapped.reshape(size, rank, size, rank).transpose(0, 3, 2, 1)
    return total.reshape(size * rank, -1)
