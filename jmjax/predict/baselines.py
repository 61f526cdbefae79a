"""Baseline hazards and their integrals, at the estimate and at draws of the parameters."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jmjax.data.events import EventDesign
from jmjax.data.stepped import kernel_baseline
from jmjax.kernels.arrays import Array
from jmjax.kernels.baselines import Accelerated, Baseline, KernelBaseline
from jmjax.kernels.baselines.discrete import Periods, log_chance, period_hazard
from jmjax.kernels.baselines.strata import Stratified, unstratified
from jmjax.kernels.hazards import TimeRule
from jmjax.predict.belief import Belief
from jmjax.predict.population import with_estimate
from jmjax.runtime.compilation import executable, on_device
from jmjax.runtime.precision import float64

TIME_NODES = 21


def baseline_hazards(
    belief: Belief, event: EventDesign, times: Float[Array, " time"], cumulative: bool
) -> Float[Array, "stratum 1+draw time"]:
    """On its own clock and, under cure, of those who are not cured."""
    each, strata = unstratified(event.baseline), 1
    if isinstance(event.baseline, Stratified):
        strata = len(event.baseline.levels)
    free = with_estimate(belief)[:, belief.design.layout.baseline_of(event)]
    free = free.reshape(len(free), strata, len(each.terms())).swapaxes(0, 1)
    beyond = times > (np.inf if event.horizon is None else event.horizon)
    seen = kernel_baseline(event, ())

    def evaluate(function: Callable[..., Array], baseline: KernelBaseline, *given: Array) -> Array:
        with float64():
            calls = [(baseline.of_stratum(np.int64(k)), own, *given) for k, own in enumerate(free)]
            return np.array([executable(function, *call)(*on_device(call)) for call in calls])

    if not cumulative:
        hazards = evaluate(_hazard, seen if isinstance(seen, Periods) else each, times)
        at_pole = (times <= 0) & event.spec.is_singular
        return np.where(beyond | at_pole | (hazards == 0), np.nan, hazards)
    first = _clock_start(belief, event, each)
    edges = np.unique(np.clip([first, *times, *each.breaks()], first, max(first, times.max())))
    bounds = np.stack([np.append(first, edges[:-1]), edges])[..., None]
    return np.where(beyond, np.nan, evaluate(_accrued, seen, bounds)[..., np.searchsorted(edges, times)])


def _clock_start(belief: Belief, event: EventDesign, each: Baseline) -> float:
    if isinstance(each, Accelerated):
        return 0.0
    if event.spec.time_offset and each.spline and not each.singular:
        return min(each.breaks())
    return 0.0 if event.spec.time_offset or event.spec.clock == "reset" else belief.design.origin


def _hazard(
    baseline: KernelBaseline, free: Float[Array, "draw free"], times: Float[Array, " time"]
) -> Float[Array, "draw time"]:
    def at(own: Float[Array, " free"]) -> Float[Array, " time"]:
        log_rate = baseline.log_hazard(own, times[:, None, None])[:, 0, 0]
        if isinstance(baseline, Accelerated):
            return log_rate + baseline.law(baseline.table(own), times * jnp.exp(log_rate))[1]
        if isinstance(baseline, Periods):
            chance = log_chance(period_hazard(baseline.link, log_rate))
            return jnp.where(times > baseline.ends[-1], -jnp.inf, chance)
        return log_rate

    return jnp.exp(jax.vmap(at)(free))


def _accrued(
    baseline: KernelBaseline, free: Float[Array, "draw free"], bounds: Float[Array, "2 piece 1"]
) -> Float[Array, "draw piece"]:
    count = 1 if baseline.stepped else TIME_NODES
    nodes, weights = TimeRule.gauss(count, count).place(bounds, baseline.singular)

    def at(own: Float[Array, " free"]) -> Float[Array, " piece"]:
        log_rate = baseline.log_hazard(own, baseline.read_at(bounds, nodes))
        rate = period_hazard(baseline.link, log_rate) if isinstance(baseline, Periods) else jnp.exp(log_rate)
        total = jnp.cumsum((baseline.weights(own, bounds, nodes, weights) * rate).sum((1, 2)))
        return baseline.law(baseline.table(own), total)[0] if isinstance(baseline, Accelerated) else total

    return jax.vmap(at)(free)
