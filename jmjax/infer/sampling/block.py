"""A block of transitions in one compiled call, which tunes the step and sums the moments as it goes."""

from __future__ import annotations

from dataclasses import fields

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, UInt32

from jmjax.infer.sampling.metric import Metric, Moments
from jmjax.infer.sampling.nuts import State, Statistics, transition
from jmjax.infer.sampling.schedule import BLOCK, DRAWING, LEARNING, tune
from jmjax.infer.sampling.target import Target
from jmjax.kernels.arrays import Array

STATISTICS = [field.name for field in fields(Statistics)]
# Draws improve the metric only after a divergence, so one in this many is enough.
THINNING = 4


class Block(eqx.Module):
    state: State
    steps: Float[Array, " chain"]
    moments: Moments
    records: Float[Array, "chain iteration record"]

    @classmethod
    def begin(cls, state: State, step: float, metric: Metric, widths: tuple[int, ...]) -> "Block":
        """`widths` are those of a draw's fields."""
        chains, record = len(state.position), sum(widths) + len(STATISTICS)
        return cls(state, np.full(chains, step), Moments.none(metric), np.zeros((chains, BLOCK, record)))


class Orders(eqx.Module):
    keys: UInt32[Array, "iteration chain 2"]
    # The block's iterations from the first of these up to the second.
    limits: Int[Array, " 2"]
    stage: Int[Array, ""]
    quarter: bool = eqx.field(static=True)


def advance(block: Block, orders: Orders, metric: Metric, target: Target) -> Block:
    def once(k: Array, block: Block) -> Block:
        state, record = transition(block.state, orders.keys[k], block.steps, metric, target, orders.quarter)
        drawing = orders.stage == DRAWING
        tuned = tune(block.steps, statistic(record, "acceptance_rate"), k, orders.quarter)
        steps = jnp.where(drawing, block.steps, tuned)
        moments = jax.lax.cond(
            (orders.stage == LEARNING) | (drawing & (k % THINNING == 0)),
            lambda: block.moments + Moments.of(metric, state.position, state.gradient),
            lambda: block.moments,
        )
        return Block(state, steps, moments, jax.lax.dynamic_update_index_in_dim(block.records, record, k, 1))

    return jax.lax.fori_loop(orders.limits[0], orders.limits[1], once, block)


def statistic(records: Float[Array, "*any record"], name: str) -> Float[Array, "*any"]:
    return records[..., STATISTICS.index(name) - len(STATISTICS)]
