"""When each subject's outcome could be seen, and what ended each such stretch."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float, Int

from jmjax.data.design import Dataset
from jmjax.data.events import clock_shift
from jmjax.data.follow_up import FollowUp
from jmjax.data.periods import period_edges, period_slack
from jmjax.data.rows import Rows
from jmjax.data.spells import Spells
from jmjax.kernels.arrays import Array
from jmjax.predict.censoring import CENSORED
from jmjax.spec.model import ModelSpec
from jmjax.spec.processes import alike, hides_paths, reached, unseen_states
from jmjax.spec.systems import living_states


def causes(spec: ModelSpec, event: str) -> list[str]:
    """The event, then those that rule it out."""
    leading, own = _leading_to(spec, event), _together(spec, event)

    def rules_out(name: str) -> bool:
        other = spec.events[name]
        return other.terminal or bool(leading and other.transition and other.transition[1] not in leading)

    return [event, *(name for name in spec.events if name not in own and rules_out(name))]


def scored(spec: ModelSpec) -> dict[str, list[str]]:
    """The events whose outcome in a window is known, each with those that cannot be told from it.

    On a hidden path, that takes exact times, and no state from which the event is out of reach.
    """
    events = spec.events
    if not hides_paths(events):
        return {name: [name] for name, event in events.items() if not event.is_panel}
    if any(event.is_interval and event.terminal for event in events.values()):
        return {}
    in_doubt = set(living_states(events) if unseen_states(events) else ())
    return {
        name: own
        for name, event in events.items()
        if not event.is_interval
        and (own := _together(spec, name))[0] == name
        and (not event.transition or in_doubt <= _leading_to(spec, name))
    }


def cause_at_end(follow_up: FollowUp, names: list[str], spells: Spells) -> Int[Array, " row"]:
    """The first of these events to happen just as each spell ends, counted from 1."""
    ends = spells.subject + 1j * spells.stop
    happened = (own[own.status] for own in (follow_up.outcomes[name].spells for name in names))
    ended = [np.isin(ends, own.subject + 1j * own.stop) for own in happened]
    return np.select(ended, range(1, len(names) + 1), CENSORED) if names else np.full(len(ends), CENSORED)


def next_outcome(
    spec: ModelSpec, follow_up: FollowUp, event: str, landmark: float
) -> tuple[Int[Array, " followed"], Float[Array, " followed"], Int[Array, " followed"]]:
    """Who is followed just after the landmark, until when without a break, and the cause that ended it."""
    moves = spec.events[event].transition
    spells = _on_the_way(spec, follow_up, event) if moves else follow_up.outcomes[event].spells
    spells = spells[spells.stop > landmark]
    cause = cause_at_end(follow_up, causes(spec, event), spells)
    cause[cause_at_end(follow_up, _together(spec, event), spells) != CENSORED] = 1
    ends = np.flatnonzero((cause != CENSORED) | (spells.next_start > spells.stop))
    first = np.flatnonzero(spells.is_first & (spells.start <= landmark))
    last = ends[np.searchsorted(ends, first)]
    return spells.subject[first], spells.stop[last], cause[last]


def on_own_clock(
    dataset: Dataset, event: str, subject: Int[Array, " row"], bounds: Float[Array, "2 row"]
) -> Float[Array, "2 row"]:
    """Stretches within which the clock is not reset, in the time of the event's baseline."""
    design = next(each for each in dataset.design.layout.events if each.name == event)
    if shift := clock_shift(event, design.spec):
        bounds = bounds + dataset.design.evaluator.number(
            shift, Rows(dataset.cohort, subject, None, bounds[0])
        )
    if design.spec.baseline != "discrete":
        return bounds
    # Rounding must not break the ties at a period's end.
    ends, slack = period_edges(design), period_slack(design) / 4
    nearest = ends[np.searchsorted(ends + slack, bounds).clip(max=len(ends) - 1)]
    return np.where(abs(bounds - nearest) < slack, nearest, bounds)


def _leading_to(spec: ModelSpec, event: str) -> set[str]:
    """The states from which a transition, or one that cannot be told from it, can still be made."""
    sources = {state for name in _together(spec, event) for state in (spec.events[name].transition or ())[:1]}
    return {state for state in spec.states if sources & reached(spec.events, state)}


def _together(spec: ModelSpec, event: str) -> list[str]:
    return alike(event, spec.events) if hides_paths(spec.events) and unseen_states(spec.events) else [event]


def _on_the_way(spec: ModelSpec, follow_up: FollowUp, event: str) -> Spells:
    """Time in a state that leads to a transition, with every way out of that state at risk."""
    assert follow_up.states is not None
    moves = [
        (spec.states.index(each.transition[0]), follow_up.outcomes[name].spells)
        for name, each in spec.events.items()
        if each.transition
    ]
    # Complex numbers sort by subject, then time.
    cuts = np.unique(np.concatenate([s.subject + 1j * time for _, s in moves for time in (s.start, s.stop)]))
    subject, start, stop = cuts.real[:-1].astype(int), cuts.imag[:-1], cuts.imag[1:]
    state = follow_up.states.at(subject, start)
    kept = np.isin(state, [*map(spec.states.index, _leading_to(spec, event))])
    for origin, spells in moves:
        kept &= (state != origin) | spells.covers(subject, start)
    return Spells(subject, start, stop, np.zeros(len(stop), bool))[kept]
