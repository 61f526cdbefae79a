"""Each subject's events in order. After one that changes what may follow, the next is drawn afresh."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Float, Int

from jmjax.data.cohort import Cohort
from jmjax.data.design import Design
from jmjax.data.follow_up import FollowUp, Outcome, with_happened
from jmjax.data.planned import Planned
from jmjax.data.spells import Spells, Steps, Timed
from jmjax.errors import ModelError
from jmjax.kernels.arrays import Array
from jmjax.kernels.baselines.cox import Cox
from jmjax.kernels.baselines.strata import unstratified, with_each
from jmjax.simulate.variants import Truth
from jmjax.spec import processes
from jmjax.spec.model import ModelSpec

MOST_EVENTS = 5_000


@dataclass(frozen=True)
class Happenings(Timed):
    """`start` is when each event happened."""

    event: Int[Array, " row"]

    def of(self, event: int) -> Timed:
        own = self[self.event == event]
        return Timed(own.subject, own.start)

    def with_more(self, subject: Array, time: Array, event: Array) -> "Happenings":
        return Happenings(
            *map(np.append, (self.subject, self.start, self.event), (subject, time, event))
        ).in_order()

    def in_table(self, spec: ModelSpec, table: str | None) -> Timed:
        return self[np.array([event.table == table for event in spec.events.values()])[self.event]]


NOTHING = Happenings(np.zeros(0, int), np.zeros(0), np.zeros(0, int))


@dataclass(frozen=True)
class Paths:
    happenings: Happenings
    # When each subject's follow-up ended, by censoring or by a terminal event.
    end: Float[Array, " subject"]


def draw_paths(
    design: Design,
    planned: Planned,
    cohort: Cohort,
    censored: Float[Array, " subject"],
    truth: Truth,
    b: Float[Array, "b subject"],
    random: np.random.Generator,
    before: Happenings = NOTHING,
) -> Paths:
    """What happened `before` entry sets counts and clocks, and is not among the result."""
    design, spec, count = _with_grains(design), design.spec, len(censored)
    terminal = np.array([event.terminal for event in spec.events.values()])
    in_turn = processes.counted(spec.events) or any(e.recurrent or e.transition for e in spec.events.values())
    past, active, now, end = before, np.arange(count), planned.entry, censored.copy()
    for _ in range(MOST_EVENTS):
        own, follow_up = _ahead(design, planned, cohort, active, past.take(active, count), now)
        times = truth.event_times(design, own, follow_up, b[:, active], random, bool(in_turn))
        if np.isnan(times).any():
            raise ModelError("A hazard is not finite under these parameters. Check their sizes.")
        limit = np.minimum(end[active], (times if in_turn else times[terminal]).min(0, initial=np.inf))
        event, place = np.nonzero(_in_turn(spec, times <= limit))
        new = (active[place], times[event, place], event)
        past = past.with_more(*new)
        end[active[place[terminal[event]]]] = new[1][terminal[event]]
        place = np.unique(place[new[1] < end[new[0]]])
        if not (in_turn and len(place)):
            return Paths(past[past.start > planned.entry[past.subject]] if len(before.start) else past, end)
        active, now = active[place], limit[place]
    raise ModelError(
        f"Under these parameters, id {cohort.ids[active[0]]} has over {MOST_EVENTS:,} events. Lower the "
        "hazard, or the effect of count()."
    )


def _with_grains(design: Design) -> Design:
    grained = {
        event.name: with_each(event.baseline, cox.in_grains())
        for event in design.layout.events
        if event.spec.is_counted and isinstance(cox := unstratified(event.baseline), Cox)
    }
    return design.with_baselines(grained) if grained else design


def states_of(spec: ModelSpec, first: Float[Array, " subject"], past: Happenings) -> Steps:
    entered = [spec.states.index(e.transition[1]) if e.transition else -1.0 for e in spec.events.values()]
    state = np.array(entered, float)[past.event]
    return Steps.of(first, past.subject[state >= 0], past.start[state >= 0], state[state >= 0])


def _in_turn(spec: ModelSpec, due: Bool[Array, "event subject"]) -> Bool[Array, "event subject"]:
    """Of events at one time, as at a baseline's jump, the first listed ends its rivals' risk."""
    for (j, first), (k, later) in itertools.combinations(enumerate(spec.events.values()), 2):
        if (first.terminal and (later.terminal or later.transition)) or (
            first.transition and later.transition
        ):
            due[k] &= ~due[j]
    return due


def _ahead(
    design: Design, planned: Planned, cohort: Cohort, active: Array, past: Happenings, now: Array
) -> tuple[Cohort, FollowUp]:
    """These subjects from now to the planned end, at risk of whatever can happen next."""
    spec, end, everyone = design.spec, planned.end[active], np.arange(len(active))
    states = states_of(spec, planned.first_state[active], past) if spec.states else None
    so_far, ahead = {}, {}
    for k, (name, event) in enumerate(spec.events.items()):
        start, had = np.minimum(planned.starts[name][active], end), past.of(k)
        rows = Spells(had.subject, had.start, had.start, np.ones(len(had.start), bool))
        so_far[name] = Outcome(start, now, np.bincount(had.subject, minlength=len(active)) > 0, rows)
        possible = event.recurrent | ~so_far[name].status
        if event.transition and states:
            possible = states.at(everyone, now) == spec.states.index(event.transition[0])
        ahead[name] = Outcome(np.where(possible, np.maximum(start, now), end), end, np.zeros(len(end), bool))
        if gaps := planned.gaps.get(event.table):
            before = past.in_table(spec, event.table)
            left = gaps.left_of(
                replace(ahead[name].spells, subject=active), replace(before, subject=active[before.subject])
            )
            ahead[name] = replace(
                ahead[name], rows=replace(left, subject=np.searchsorted(active, left.subject))
            )
    follow_up = FollowUp(ahead, design.origin, np.full(len(end), design.origin), end, states)
    own = cohort if len(active) == len(cohort.ids) else cohort.take(active)
    return with_happened(spec, own, replace(follow_up, outcomes=so_far)), follow_up
