"""Weighted draws of the parameters and of each case's random effects, given its history.

At each draw of the parameters, Gaussian markers are conditioned on exactly. Fixed points around the mode of
what is left are weighted by its density. Every case gets the same points, so nobody's numbers depend on who
else is there.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jmjax.integrate.mode import expand, find_mode
from jmjax.integrate.switching import Span
from jmjax.kernels.arrays import Array, cholesky, diagonal, transpose
from jmjax.kernels.hazards import TimeRule
from jmjax.kernels.joint import Batch, JointKernel, Parameters
from jmjax.predict.belief import Draws
from jmjax.predict.picking import Moments, Picked

# A round is so many blocks, and a block so many points that share their parameters.
BLOCKS, BLOCK = 128, 4
ROUND = BLOCKS * BLOCK
# Enough that the height of a case's integrand is found between the modes of its latent states.
SPAN_STEPS = 6

# Given `u`, the log weight of each time at which an unseen event in the history may have happened. With
# latent states or a hidden path, where the subject may be instead: see their densities' `each`.
Alternatives: TypeAlias = Callable[..., Any]
# From draws of `u`, and a different number for each, to what is wanted of them.
Read: TypeAlias = Callable[
    [Float[Array, "draw u subject"], Int[Array, "draw #subject"]], Float[Array, "draw ... subject"]
]


class Reader(Protocol):
    def reader(self, kernel: JointKernel, parameters: Parameters, alternatives: Alternatives, /) -> Read: ...


class Round(eqx.Module):
    """One call's draws. Its counts are data, so estimates and intervals share one compiled function."""

    draws: Draws
    # How many of those are in use, and how many blocks each has.
    counts: Int[Array, " 2"]
    points: Float[Array, "block point dimension"]
    log_weights: Float[Array, "block point"]

    @classmethod
    def split(
        cls, draws: Draws, points: Float[Array, "point dimension"], log_weights: Float[Array, " point"]
    ) -> list["Round"]:
        """`draws` is one for all the points, or one for each block."""
        rounds, shared = [], len(draws.coefficients) == 1
        for first in range(0, len(points), ROUND):
            blocks = min(len(points) - first, ROUND) // BLOCK
            chosen = np.minimum(first + np.arange(ROUND), len(points) - 1).reshape(BLOCKS, BLOCK)
            counts = np.array([1, blocks] if shared else [blocks, 1], np.int32)
            own = draws[chosen[:, 0] // BLOCK * (not shared)]
            rounds.append(cls(own, counts, points[chosen], log_weights[chosen]))
        return rounds


def draw_given_history(
    plan: Round, kernel: JointKernel, rules: tuple[TimeRule, ...], batch: Batch, reader: Reader
) -> tuple[Float[Array, "block ... subject"], ...]:
    """Each point's log weight, and what `reader` makes of `u` and of any random effects that it picks.

    For a mixture's component, the log of what each block's weights are relative to comes last.
    """
    size, lanes = kernel.dimension, batch.prior_mean.shape[-1]

    def prepare(index: Array) -> Callable[[Array], tuple[Array, ...]]:
        draw = plan.draws[index]
        parameters = Parameters(draw.coefficients, draw.covariance(kernel.factored))
        given = kernel.contributions(parameters, batch, rules)
        (component,) = kernel.components(parameters, batch)
        centre = component.mean if draw.mean is None else draw.mean[:, None] * jnp.ones(lanes)

        def moments(effects: Float[Array, "member b"]) -> Moments:
            projection = jnp.concatenate([given.projection, effects[..., None] * jnp.ones(lanes)])
            if not len(projection):
                return jnp.zeros((0, lanes)), jnp.zeros((0, 0, lanes))
            u = component.covariance.condition(centre, given.factor, projection)
            return u.mean, u.spread()

        if isinstance(reader, Picked):
            mean, spread = reader.moments(moments, size)
        else:
            mean, spread = moments(np.zeros((0, len(draw.factor))))
        terms = tuple(term.substitute(mean[:size], spread[:size, :size]) for term in given.terms)
        mode, peak, root = mean[:0], 0.0, spread[:0, :0]
        if size and kernel.switches:
            span = Span.of(kernel.staying(parameters, batch, rules), mean[:size], spread[:size, :size], True)
            mode, peak, root = span.centre, span.level(terms, SPAN_STEPS), span.root
        elif size:
            mode = find_mode(terms)
            peak, _, curvature = expand(terms, mode)
            root = transpose(cholesky(curvature)[1])

        levels = []
        if draw.mean is not None:
            level = (
                given.constant
                + component.covariance.condition(centre, given.factor, given.projection).log_evidence
            )
            rest = (
                peak + jnp.log(diagonal(root)).sum(0)
                if size
                else sum(t.log_density(mode) for t in given.terms)
            )
            levels.append(level + rest)

        def alternatives(u: Array, **options: bool) -> Any:
            return given.terms[-1].density.each(u, **options)  # type: ignore[attr-defined]

        read = reader.reader(kernel, parameters, alternatives)

        def at_block(block: Array) -> tuple[Array, ...]:
            x = plan.points[block][..., None]
            w = mode + (root * x[:, None, :size]).sum(2)
            # Over the peak, each draw of the parameters keeps its own share of the weight.
            log_weight = plan.log_weights[block][:, None] - peak - (w**2).sum(1) / 2
            for term in terms if size else ():
                log_weight += term.log_density(w)
            standard = jnp.concatenate([w, x[:, size : spread.shape[1]] * jnp.ones(lanes)], 1)
            numbers = block * BLOCK + np.arange(BLOCK)[:, None]
            return log_weight, read(mean + (spread * standard[:, None]).sum(2), numbers), *levels

        return at_block

    def at_draw(index: Array, results: Any) -> Any:
        at_block, blocks = prepare(index), plan.counts[1]

        def record(block: Array, results: Any) -> Any:
            return jax.tree.map(lambda held, new: held.at[block].set(new), results, at_block(block))

        return jax.lax.fori_loop(index * blocks, (index + 1) * blocks, record, results)

    like = jax.eval_shape(lambda: prepare(plan.counts[0])(plan.counts[0]))
    empty = jax.tree.map(lambda leaf: jnp.zeros((BLOCKS, *leaf.shape)), like)
    return jax.lax.fori_loop(0, plan.counts[0], at_draw, empty)
