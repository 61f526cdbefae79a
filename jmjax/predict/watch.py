"""When each subject's outcome could be seen, and what ended each such stretch."""

import numpy as np
from jaxtyping import Bool, Float, Int

from jmjax.data.design import Dataset
from jmjax.data.events import clock_shift
from jmjax.data.follow_up import FollowUp
from jmjax.data.periods import period_edges, period_slack
from jmjax.data.rows import Rows
from jmjax.data.spells import Spells
from jmjax.kernels.arrays import Array
from jmjax.predict.censoring import CENSORED
from jmjax.spec.model import ModelSpec


def causes(spec: ModelSpec, event: str) -> list[str]:
    """The event, then those that rule it out."""
    leading = _leading_to(spec, event)

    def rules_out(name: str) -> bool:
        other = spec.events[name]
        return other.terminal or bool(leading and other.transition and other.transition[1] not in leading)

    return [event, *(name for name in spec.events if name != event and rules_out(name))]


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
    ends = np.flatnonzero((cause != CENSORED) | (spells.next_start > spells.stop))
    first = np.flatnonzero(spells.is_first & (spells.start <= landmark))
    last = ends[np.searchsorted(ends, first)]
    return spells.subject[first], spells.stop[last], cause[last]


def covers(
    spells: Spells, subject: Int[Array, " query"], time: Float[Array, " query"]
) -> Bool[Array, " query"]:
    """Whether each subject is at risk just after each time."""
    row = spells.latest(subject, time)
    return (np.append(spells.subject, -1)[row] == subject) & (time < np.append(spells.stop, 0)[row])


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
    """The states from which a transition can still be made."""
    moves = [each.transition for each in spec.events.values() if each.transition]
    found = set((spec.events[event].transition or ())[:1])
    for _ in moves:
        found |= {origin for origin, target in moves if target in found}
    return found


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
        kept &= (state != origin) | covers(spells, subject, start)
    return Spells(subject, start, stop, np.zeros(len(stop), bool))[kept]
