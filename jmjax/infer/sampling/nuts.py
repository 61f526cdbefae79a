"""One transition of BlackJAX's NUTS, with an integrator that is exact for a standard normal.

Leapfrog's step must shrink as subjects are added, even if their effects are exactly normal. Here the
normal part of the motion is a rotation, and only the rest is stepped (Shahbaba and others 2014).

A quarter of that turn already makes a normal's draws independent. NUTS goes on to half a turn, which flips
their signs but hardly changes their sizes. So a posterior that is near normal takes `quarter` turns instead.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Float, UInt32

from jmjax.infer.sampling.metric import Metric
from jmjax.infer.sampling.target import Target
from jmjax.kernels.arrays import Array

MAX_DOUBLINGS = 10
QUARTER, MOST_STEPS = jnp.pi / 2, 64


class State(eqx.Module):
    position: Float[Array, "*chain size"]
    log_density: Float[Array, "*chain"]
    gradient: Float[Array, "*chain size"]


class Statistics(eqx.Module):
    diverging: Array
    acceptance_rate: Array
    n_steps: Array
    tree_depth: Array
    energy: Array
    lp: Array
    step_size: Array


def _split_integrator(
    value_and_gradient: Callable[[Array], tuple[Array, Array]], _: Any
) -> Callable[..., Any]:
    def one_step(state: Any, angle: Array) -> Any:
        x, momentum, _, gradient = state
        momentum += angle / 2 * (gradient + x)
        cos, sin = jnp.cos(angle), jnp.sin(angle)
        x, momentum = cos * x + sin * momentum, cos * momentum - sin * x
        value, gradient = value_and_gradient(x)
        return type(state)(x, momentum + angle / 2 * (gradient + x), value, gradient)

    return one_step


def _momenta(target: Target) -> Any:
    """Standard normal ones. Each device has its own subjects' effects, and a copy of the parameters."""
    from blackjax.mcmc import metrics

    head = target.head

    def sample(key: Array, position: Array) -> Array:
        if (part := target.part) is None:
            return jax.random.normal(key, position.shape)
        own = jax.random.fold_in(key, part[0])
        shared = jax.random.normal(jax.random.fold_in(key, part[1]), (head,))
        return jnp.concatenate([shared, jax.random.normal(own, (len(position) - head,))])

    def counted_once(vector: Array) -> Array:
        return vector if target.part is None else vector.at[:head].multiply(target.is_first)

    def energy(momentum: Array, position: Array = None) -> Array:
        return target.total(momentum @ counted_once(momentum)) / 2

    def is_turning(left: Array, right: Array, total: Array, *_: Any, **__: Any) -> Array:
        span = counted_once(total - (left + right) / 2)
        return target.total(jnp.array([left @ span, right @ span])).min() <= 0

    unscaled: Any = None
    return metrics.Metric(sample, energy, is_turning, unscaled)


def _transition(
    state: State, key: UInt32[Array, " 2"], step: Array, metric: Metric, target: Target, quarter: bool
) -> tuple[State, Float[Array, " record"], Statistics]:
    from blackjax.mcmc import hmc, nuts

    def value_and_gradient(x: Array) -> tuple[Array, Array]:
        value, gradient = target.value_and_gradient(metric.centre + metric.times(x))
        return value, metric.times(gradient, transposed=True)

    x = metric.times(state.position - metric.centre, inverse=True)
    before = hmc.HMCState(x, state.log_density, metric.times(state.gradient, transposed=True))
    key = jax.random.wrap_key_data(key, impl="threefry2x32")
    if quarter:
        count = jnp.minimum(jnp.ceil(QUARTER / step), MOST_STEPS)
        step, kernel = jnp.minimum(QUARTER / count, step), hmc.build_kernel(_split_integrator)
        after, info = kernel(key, before, value_and_gradient, step, _momenta(target), count.astype(int))
    else:
        kernel = nuts.build_kernel(_split_integrator)
        after, info = kernel(key, before, value_and_gradient, step, _momenta(target), MAX_DOUBLINGS)
    position = metric.centre + metric.times(after.position)
    statistics = Statistics(
        info.is_divergent,
        info.acceptance_rate,
        info.num_integration_steps,
        0 if quarter else info.num_trajectory_expansions,
        info.energy,
        after.logdensity,
        step,
    )
    gradient = metric.times(after.logdensity_grad, inverse=True, transposed=True)
    return State(position, after.logdensity, gradient), target.record(position), statistics


def transition(
    state: State,
    keys: UInt32[Array, "chain 2"],
    steps: Float[Array, " chain"],
    metric: Metric,
    target: Target,
    quarter: bool,
) -> tuple[State, Float[Array, "chain record"]]:
    """Of some chains at once. A record is the draw and the statistics, flat."""

    def one(state: State, key: Array, step: Array) -> tuple[State, Array]:
        state, draw, statistics = _transition(state, key, step, metric, target, quarter)
        return state, jnp.concatenate([draw, jnp.array(jax.tree.leaves(statistics), float)])

    if len(steps) > 1:
        return jax.vmap(one)(state, keys, steps)
    # Under `vmap`, both sides of every branch would run.
    return jax.tree.map(
        lambda leaf: leaf[None], one(*jax.tree.map(lambda leaf: leaf[0], (state, keys, steps)))
    )
