"""Checks that find each subject's state, where a transition can happen more than once between two of them."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from jaxtyping import Float, Int

from jmjax.data.records import Records
from jmjax.data.spells import Spells, Steps
from jmjax.data.tables import refuse
from jmjax.kernels.arrays import Array
from jmjax.spec.model import ModelSpec


def sightings(spec: ModelSpec, records: Records) -> Steps:
    """When each subject was seen in some state. These do not start from `EVER`."""
    known = [(records.stated.subject, records.stated.start, records.stated.value)]
    for own in (records.spells[name] for name, event in spec.events.items() if event.finds_state):
        checked = own[~np.isnan(np.asarray(own.found))]
        known.append((checked.subject, checked.stop, checked.found))
    found = Steps(*map(np.concatenate, zip(*known, strict=True))).in_order()
    # A terminal event ends all rows, but one that is a transition would contradict a later check.
    others = [name for name, event in spec.events.items() if event.terminal and not event.transition]
    return found[found.start <= records.first_of(others)[found.subject]]


def with_fewest_moves(spec: ModelSpec, records: Records, ids: Array) -> Records:
    """A stand-in with exact times: the shortest way from each known state to the next, evenly spaced."""
    hops, toward = _shortest_ways(spec)
    known, sources = _known(spec, records)
    before, began = (
        np.where(known.is_first, own, np.roll(own, 1)) for own in (known.value.astype(int), known.start)
    )
    needed = np.where(sources, hops[before], np.inf)
    goal, count = needed.argmin(1), needed.min(1)
    if (wrong := np.isinf(count) | ((count > 0) & (began == known.start))).any():
        first = wrong.argmax()
        refuse(
            f"tables=: no transitions lead to what was found, as from {spec.states[before[first]]!r} at "
            f"{began[first]:g} to {spec.states[int(known.value[first])]!r} at {known.start[first]:g},",
            ids[np.unique(known.subject[wrong])],
            f"Correct the states, or add a transition. Subjects start in {spec.states[0]!r}, unless their "
            "first row has another in `from`.",
            "subject",
        )
    moves, state, ends = [], before.copy(), _end_states(spec)
    for hop in range(1, int(count.max()) + 1):
        row = np.flatnonzero(count >= hop)
        state[row] = toward[state[row], goal[row]]
        time = began[row] + (known.start - began)[row] * hop / (count[row] + 1)
        # Follow-up goes on until an end is found.
        moves.append(
            (known.subject[row], np.where(np.isin(state[row], ends), known.start[row], time), state[row])
        )
    steps = Steps(*map(np.concatenate, zip((known.subject, known.start, known.value), *moves, strict=True)))
    steps, spells, everyone = steps.in_order(), dict(records.spells), np.arange(len(records.entry))
    steps = steps[steps.is_first | (np.diff(steps.value, prepend=-1) != 0)]
    for name, event in spec.events.items():
        if event.finds_state:
            source, target = map(spec.states.index, event.transition or ())
            stays = Spells(everyone, records.entry, records.last, everyone < 0).within(steps, source)
            spells[name] = replace(stays, status=steps.at(stays.subject, stays.stop) == target)
    return replace(records, spells=spells, stated=steps[steps.is_first])


def _end_states(spec: ModelSpec) -> list[int]:
    return [spec.states.index(e.transition[1]) for e in spec.events.values() if e.transition and e.terminal]


def _shortest_ways(spec: ModelSpec) -> tuple[Float[Array, "from to"], Int[Array, "from to"]]:
    """How many unseen transitions lead from one state to another, and the first state on that way."""
    from scipy.sparse.csgraph import shortest_path

    direct = np.zeros((len(spec.states),) * 2)
    for event in (event for event in spec.events.values() if event.finds_state):
        direct[*map(spec.states.index, event.transition or ())] = 1
    hops, before_last = shortest_path(direct.T.copy(), return_predecessors=True)
    return hops.T, before_last.T


def _known(spec: ModelSpec, records: Records) -> tuple[Steps, Array]:
    """The state at entry, at checks and after exact transitions; and which may have come just before."""
    seen, count = sightings(spec, records), len(records.entry)
    unsaid = np.setdiff1d(np.arange(count), seen.subject[seen.start <= records.entry[seen.subject]])
    rows = [
        (unsaid, records.entry[unsaid], 0 * unsaid, 0 * unsaid, unsaid < 0),
        (seen.subject, seen.start, seen.value, seen.value, seen.subject < 0),
    ]
    for name, event in spec.events.items():
        if event.transition and not event.finds_state:
            own = records.spells[name][records.spells[name].status]
            source, target = (np.full(len(own.stop), spec.states.index(state)) for state in event.transition)
            rows.append((own.subject, own.stop, target, source, own.status))
    subject, time, state, source, exact = map(np.concatenate, zip(*rows, strict=True))
    # A check finds the living after their transition at that time, and before their end.
    keys = np.stack([subject, time, np.isin(state, _end_states(spec)), ~exact, state])
    keys, place = np.unique(keys, axis=1, return_inverse=True)
    sources = np.zeros((keys.shape[1], len(spec.states)), bool)
    sources[place, source.astype(int)] = True
    return Steps(keys[0].astype(int), keys[1], keys[-1]), sources
