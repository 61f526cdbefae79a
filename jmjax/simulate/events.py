"""Event times given the random effects, by inverting each cumulative hazard."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jmjax.data.assemble import build_kernel
from jmjax.data.batches import gather_batch, round_up, rows_needed, size_classes
from jmjax.data.cohort import Cohort
from jmjax.data.design import Dataset, Design
from jmjax.data.follow_up import FollowUp
from jmjax.data.risk import read_risk
from jmjax.kernels.arrays import Array, matvec
from jmjax.kernels.hazards import EventData, Hazard, HazardDensity, TimeRule
from jmjax.kernels.joint import JointKernel
from jmjax.runtime.compilation import executable, on_device
from jmjax.runtime.threads import map_on_cores

LANES, TIME_NODES, HALVINGS = 128, 15, 44
_RULE = TimeRule.gauss(TIME_NODES, TIME_NODES)


def event_times(
    design: Design,
    cohort: Cohort,
    follow_up: FollowUp,
    coefficients: Float[Array, " coefficient"],
    b: Float[Array, "b subject"],
    random: np.random.Generator,
) -> Float[Array, "event subject"]:
    """When each event would happen if no other did, or infinity if not within follow-up."""
    risks = tuple(
        read_risk(event, cohort, follow_up, design.evaluator, design.spec.time, design.span)
        for event in design.layout.events
    )
    dataset, count = Dataset(design, cohort, follow_up, (), risks), len(cohort.ids)
    kernel, needed = build_kernel(dataset), random.exponential(size=(len(risks), count))
    shared, rows = (coefficients, kernel, _RULE), rows_needed(dataset, np.arange(count), np.ones(count, bool))
    held, times, size_class = on_device(shared), np.empty_like(needed), size_classes(rows)

    def solve(task: tuple[Array, list[int]]) -> None:
        who = np.pad(task[0], (0, LANES - len(task[0])), mode="edge")
        own = (gather_batch(dataset, who, np.ones(LANES, bool), task[1]).events, b[:, who], needed[:, who])
        times[:, who] = executable(_invert_all, *shared, *own)(*held, *jax.tree.leaves(own))

    for level in np.unique(size_class):
        members = np.flatnonzero(size_class == level)
        sizes = [round_up(most) for most in rows[:, members].max(1)]
        map_on_cores(solve, [(members[k : k + LANES], sizes) for k in range(0, len(members), LANES)])
    return times


def _invert_all(
    coefficients: Float[Array, " coefficient"],
    kernel: JointKernel,
    rule: TimeRule,
    events: tuple[EventData, ...],
    b: Float[Array, "b subject"],
    needed: Float[Array, "event subject"],
) -> Float[Array, "event subject"]:
    coefficients = jnp.append(coefficients, 1.0)
    u = matvec(kernel.projection(coefficients, events, b.shape[-1]), b)
    each = zip(kernel.hazards, events, needed, strict=True)
    return jnp.stack([_invert(hazard, coefficients, rule, data, u, own) for hazard, data, own in each])


def _invert(
    hazard: Hazard,
    coefficients: Float[Array, " coefficient"],
    rule: TimeRule,
    data: EventData,
    u: Float[Array, "u subject"],
    needed: Float[Array, " subject"],
) -> Float[Array, " subject"]:
    """Find the piece in which the hazard accrued reaches `needed`, then halve it."""

    def accrued(bounds: Array, multipliers: Array) -> Float[Array, "piece subject"]:
        term = hazard.term(coefficients, EventData(bounds, multipliers, data.status), rule)
        assert isinstance(term.density, HazardDensity)
        return term.density.accrued(term.predictor(u)).reshape(bounds.shape[1], -1, len(needed)).sum(1)

    total = jnp.cumsum(accrued(data.bounds, data.multipliers), 0)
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

    def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        reached = accrued(jnp.stack([start, middle]), multipliers) >= rest
        return jnp.where(reached, ends[0], middle), jnp.where(reached, middle, ends[1])

    _, time = jax.lax.fori_loop(0, HALVINGS, halve, (start, stop))
    return jnp.where(total[-1] >= needed, time[0], jnp.where(jnp.isnan(total[-1]), jnp.nan, jnp.inf))
