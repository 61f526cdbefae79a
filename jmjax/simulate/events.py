"""Event times given the random effects, by inverting each cumulative hazard."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jmjax.data.assemble import build_kernel
from jmjax.data.batches import gather_batch, passing_width, round_up, rows_needed, size_classes
from jmjax.data.cohort import Cohort
from jmjax.data.design import Dataset, Design, read_risks
from jmjax.data.follow_up import FollowUp
from jmjax.kernels.arrays import Array, matvec
from jmjax.kernels.fates import drawn_causes
from jmjax.kernels.hazards import EventData, Hazard, TimeRule
from jmjax.kernels.intensity import Cure
from jmjax.kernels.joint import JointKernel, Parameters
from jmjax.runtime.calls import Common
from jmjax.runtime.chunks import InCalls

LANES, TIME_NODES, MAX_STEPS, HALVINGS = 128, 15, 100, 36
# In the logarithm of the hazard accrued.
TOLERANCE = 1e-9
# How many chunks are held at once.
AT_ONCE = 128

# A chunk's time at risk, its random effects, the cumulative hazard at which each event happens, and any
# thresholds of cure.
Drawn = tuple[
    tuple[EventData, ...],
    Float[Array, "b subject"],
    Float[Array, "event subject"],
    dict[int, Float[Array, " subject"]],
]


@functools.cache
def _rule() -> Common:
    return Common(TimeRule.gauss(TIME_NODES, TIME_NODES))


def event_times(
    design: Design,
    cohort: Cohort,
    follow_up: FollowUp,
    parameters: Parameters,
    b: Float[Array, "b subject"],
    random: np.random.Generator,
    roomy: bool = False,
    log_ratios: Float[Array, " event"] | None = None,
    thresholds: dict[int, Float[Array, " subject"]] | None = None,
) -> Float[Array, "event subject"]:
    """When each event would happen if no other did, or infinity if not within follow-up.

    `roomy` suits calls for ever fewer subjects and shorter times, which should share what is compiled.
    `log_ratios` add to the predictors. `thresholds` settle who is cured, by event: see `drawn_causes`.
    """
    dataset, count = (
        Dataset(design, cohort, follow_up, (), read_risks(design, cohort, follow_up)),
        len(cohort.ids),
    )
    kernel = build_kernel(
        dataset, (0.0, max(design.origin + design.span, follow_up.end.max())) if roomy else None
    )
    if log_ratios is not None:
        each = zip(kernel.hazards, log_ratios, strict=True)
        kernel = replace(kernel, hazards=tuple(replace(h, log_ratio=np.array(own)) for h, own in each))
    needed = random.exponential(size=(len(dataset.events), count))
    rows = rows_needed(dataset, np.arange(count), np.ones(count, bool))
    times, size_class = np.empty_like(needed), size_classes(rows, dataset)

    def chunk(members: Array, sizes: list[int], lanes: int) -> Drawn:
        who = np.pad(members, (0, lanes - len(members)), mode="edge")
        events = gather_batch(dataset, who, np.ones(lanes, bool), sizes).events
        return events, b[:, who], needed[:, who], {k: own[who] for k, own in (thresholds or {}).items()}

    for level in np.unique(size_class):
        members = np.flatnonzero(size_class == level)
        sizes = [round_up(most) for most in rows[:, members].max(1)]
        if roomy:
            least = [len(hazard.breaks()) + 1 for hazard in kernel.hazards]
            sizes = [
                k * 4 ** int(np.ceil(np.log(max(n / k, 1)) / np.log(4)))
                for n, k in zip(rows[:, members].max(1), least, strict=True)
            ]
        lanes = max(passing_width(len(b), len(members), sum(sizes)), LANES)
        for some in (members[k : k + AT_ONCE * lanes] for k in range(0, len(members), AT_ONCE * lanes)):
            chunks = InCalls([chunk(some[k : k + lanes], sizes, lanes) for k in range(0, len(some), lanes)])
            (found,) = chunks.run(_invert_all, _rule(), [parameters], chunks.share(kernel), keep=1)
            times[:, some] = found[0][:, : len(some)]
    return times


def _invert_all(
    rule: TimeRule, parameters: Parameters, kernel: JointKernel, drawn: Drawn
) -> tuple[None, Float[Array, "event subject"]]:
    (events, b, needed, thresholds), hazards = drawn, list(kernel.hazards)
    u = matvec(kernel.projection(parameters, events, b.shape[-1]), b)
    for k, own in thresholds.items():
        cure = cast(Cure, hazards[k].intensity(parameters, events[k], rule).cure)
        hazards[k] = hazards[k].with_causes(drawn_causes(cure, u, own))
    each = zip(hazards, events, needed, strict=True)
    return None, jnp.stack([_invert(hazard, parameters, rule, data, u, own) for hazard, data, own in each])


def _invert(
    hazard: Hazard,
    parameters: Parameters,
    rule: TimeRule,
    data: EventData,
    u: Float[Array, "u subject"],
    needed: Float[Array, " subject"],
) -> Float[Array, " subject"]:
    """Find the piece in which the hazard accrued reaches `needed`, then the time in it."""

    if hazard.sharpness > 1:
        rule = TimeRule.gauss(*[TIME_NODES * hazard.sharpness] * 2)
    whole = hazard.intensity(parameters, data, rule)
    total = jnp.cumsum(whole.by_piece(u)[0] * (1.0 if data.survived is None else data.survived), 0)
    before = jnp.concatenate([jnp.zeros_like(total[:1]), total[:-1]])
    piece = jnp.minimum((total < needed).sum(0), len(total) - 1)

    def in_piece(values: Float[Array, "*any #piece subject"]) -> Float[Array, "*any 1 subject"]:
        chosen = np.arange(values.shape[-2])[:, None] == jnp.minimum(piece, values.shape[-2] - 1)
        return jnp.where(chosen, values, 0.0).sum(-2, keepdims=True)

    (start, stop), multipliers, rest = (
        in_piece(data.bounds),
        in_piece(data.multipliers),
        needed - in_piece(before),
    )
    accumulated = in_piece(whole.accumulated_before(u))[0] if hazard.accumulates else 0.0

    def accrued(bounds: Array, multipliers: Array) -> tuple[Float[Array, "1 subject"], Array]:
        """With the hazard at the end, which the kernel works out where there is an event."""
        part = EventData(bounds, multipliers, jnp.ones_like(needed)[None])
        gained, log_hazard = hazard.intensity(parameters, part, rule).by_piece(u, accumulated)
        return gained, jnp.exp(log_hazard[-1])

    def improve(state: tuple[Array, ...]) -> tuple[Array, ...]:
        """Newton's step on logarithmic axes, which is exact for a Weibull. If it strays, halve instead."""
        low, high, time, _, steps = state
        gained, rate = accrued(jnp.stack([start, time]), multipliers)
        miss = jnp.log(rest / gained)
        # Just after the start, a warp's rounding can leave `gained` below zero, and `miss` no number.
        low, high = jnp.where(gained < rest, time, low), jnp.where(gained < rest, high, time)
        step = start + (time - start) * jnp.exp(miss * gained / (rate * (time - start)))
        step = jnp.where((low < step) & (step < high), step, (low + high) / 2)
        found = (abs(miss) < TOLERANCE) | (total[-1] < needed) | (high - low < 1e-14 * high)
        return low, high, jnp.where(found, time, step), found.all(), steps + 1

    def halve(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (bracket[0] + bracket[1]) / 2
        short = accrued(jnp.stack([start, middle]), multipliers)[0] < rest
        return jnp.where(short, middle, bracket[0]), jnp.where(short, bracket[1], middle)

    if hazard.baseline.stepped:
        shift = 0.0 if hazard.clock is None else hazard.shift(multipliers)
        past_jump = jax.lax.fori_loop(0, HALVINGS, halve, (start, stop))[1]
        time = jnp.minimum(hazard.baseline.last_jump(past_jump + shift) - shift, stop)
    else:
        first = (start, stop, stop, jnp.array(False), 0)
        time = jax.lax.while_loop(lambda state: ~state[3] & (state[4] < MAX_STEPS), improve, first)[2]
    return jnp.where(total[-1] >= needed, time[0], jnp.where(jnp.isnan(total[-1]), jnp.nan, jnp.inf))
