"""Late entrants: their random effects and their past are drawn again until they lead to how they enter."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

import numpy as np
from jaxtyping import Bool, Float, Int

from jmjax.data.design import Design
from jmjax.data.follow_up import with_happened, with_unseen_way
from jmjax.data.planned import Planned
from jmjax.errors import ModelError
from jmjax.kernels.arrays import Array
from jmjax.simulate.paths import NOTHING, Happenings, draw_paths, states_of
from jmjax.simulate.variants import Truth
from jmjax.spec.switching import has_states

# Tries at reaching entry: the most in one round, and the most for one subject.
TRIES_AT_ONCE, MOST_TRIES = 2**16, 2**18

# From a plan for copies of subjects, and their effects: which enter as planned, and what happened before.
Attempt: TypeAlias = Callable[[Planned, Float[Array, "b copy"]], tuple[Bool[Array, " copy"], Happenings]]


def at_entry(
    design: Design, planned: Planned, truth: Truth, random: np.random.Generator
) -> tuple[Float[Array, "b subject"], Happenings]:
    """Everyone's effects, and the transitions that they made unseen before their entry."""
    spec, origin, b = design.spec, design.origin, truth.effects(np.arange(len(planned.end)), random)
    bars = np.array([event.bars_entry for event in design.layout.events], bool)
    selects = any(atom.effect for e in design.layout.events if e.bars_entry for atom in e.atoms)
    selects |= (spec.classes > 1 or has_states(spec.latent)) and bool(bars.any())

    def stay(trying: Planned, tried: Array) -> tuple[Array, Happenings]:
        before = trying.following(origin, trying.entry, from_origin=True)
        times = truth.event_times(design, with_happened(spec, trying.cohort, before), before, tried, random)
        return np.isinf(times[bars]).all(0), NOTHING

    def arrive(trying: Planned, tried: Array) -> tuple[Array, Happenings]:
        entry, start = trying.entry, 0 * trying.entry + origin
        starts = {n: start if e.transition or e.terminal else entry for n, e in spec.events.items()}
        early = replace(trying, starts=starts, entry=start, end=entry, first_state=0 * entry, gaps={})
        past = draw_paths(design, early, trying.cohort, entry, truth, tried, random).happenings
        state = states_of(spec, early.first_state, past).at(np.arange(len(entry)), entry)
        ended = past.subject[np.array([event.terminal for event in spec.events.values()])[past.event]]
        return (state == trying.first_state) & (np.bincount(ended, minlength=len(entry)) == 0), past

    moved = with_unseen_way(spec, planned.following(origin, planned.end, from_origin=True))
    groups = (stay, (planned.entry > origin) & selects & ~moved), (arrive, moved)
    pasts = [_redraw(design, planned, truth, b, np.flatnonzero(own), how, random) for how, own in groups]
    return b, pasts[-1]


def _redraw(
    design: Design,
    planned: Planned,
    truth: Truth,
    b: Float[Array, "b subject"],
    waiting: Int[Array, " late"],
    attempt: Attempt,
    random: np.random.Generator,
) -> Happenings:
    """Replaces these subjects' effects in `b`."""
    if len(waiting) and any(f.columns() & design.spec.measured for f in design.spec.hazard_factors()):
        raise ModelError(
            "With delayed entry, a hazard that reads first() or last() of a marker cannot be simulated."
        )
    copies, tries, kept = 1, 0, NOTHING
    while len(waiting):
        who = np.repeat(waiting, copies)
        tried = truth.effects(who, random)
        entered, past = attempt(planned.of(who), tried)
        entered = entered.reshape(-1, copies)
        chosen, done = np.arange(len(waiting)) * copies + entered.argmax(1), entered.any(1)
        b[:, waiting], past = tried[:, chosen], past.take(chosen[done], len(who))
        kept = kept.with_more(waiting[done][past.subject], past.start, past.event)
        waiting, tries = waiting[~done], tries + copies
        if len(waiting) and (tries > MOST_TRIES or (tries * len(waiting) > 64 * MOST_TRIES)):
            raise ModelError(
                f"Under these parameters, almost nobody like id {planned.cohort.ids[waiting[0]]} lives from "
                f"the origin, {design.origin:g}, to enter so. Change the hazards, or give a later origin=."
            )
        copies = max(min(4 * copies, TRIES_AT_ONCE // max(len(waiting), 1)), 1)
    return kept
