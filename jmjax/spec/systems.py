"""Which events bear on a prediction or on a hidden path, and what must be remembered of the way they go."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from jmjax.errors import ModelError
from jmjax.kernels.systems import Move, System
from jmjax.spec import processes
from jmjax.spec.events import Event
from jmjax.spec.processes import Events


def living_states(events: Events) -> tuple[str, ...]:
    moves = [event for event in events.values() if event.transition]
    living = {state for e in moves for state in (e.transition or ())[: 1 if e.terminal else 2]}
    return tuple(state for state in processes.states(events) if state in living)


def end_states(events: Events) -> dict[str, str]:
    """Where each terminal event leads."""
    return {name: e.transition[1] if e.transition else name for name, e in events.items() if e.terminal}


def may_be_uncounted(event: Event) -> bool:
    """Whether its count so far may be unknown at a landmark."""
    return bool(event.transition) or (event.is_panel and not event.is_counted)


def of_first(events: Events, name: str) -> System:
    """The one in which the expected number of this event is the chance that it happens."""
    once = events[name].transition and not processes.can_repeat(name, events)
    return system_of(events, [name], None if once else name)


def system_of(events: Events, wanted: Iterable[str], first: str | None = None) -> System:
    """With the terminal events, and all that any of their hazards depend on. It stops at a `first`."""
    transitions = {name for name, event in events.items() if event.transition}
    ending = {name for name, event in events.items() if event.terminal or name == first}
    involved = ending.union(wanted)
    for _ in events:
        read = {other for name in involved for other in _reads(name, events[name])}
        involved |= read | (transitions if involved & transitions else set())
    names = [name for name in events if name in involved]
    counted = [
        name for name in names if name in read and (name not in ending or may_be_uncounted(events[name]))
    ]
    movers = {n for n in involved - ending if n in {*counted, *transitions} or events[n].clock == "reset"}
    # The clock of a recurrent Interval() was last reset at an unseen time.
    clocks = _clocks(events, names, movers | {name for name in names if events[name].is_panel})
    states = living_states(events) if involved & transitions else ()
    moves = _moves(events, names, ending, movers, counted, clocks, states)
    return System(moves, states, _is_tangled(events, names, counted, clocks))


def hidden_system(events: Events, unseen_past: bool) -> System:
    """The events that may happen unseen, and those that depend on them. See `kernels.hidden`."""
    transitions = {name for name, event in events.items() if event.transition}
    hidden = set(processes.integrated_over(events))
    hidden |= transitions if unseen_past or hidden & transitions else set()
    for _ in events:
        unseen_end = any(events[name].terminal and events[name].is_interval for name in hidden)
        names = [
            n for n, e in events.items() if e.switches or unseen_end or n in hidden or _reads(n, e) & hidden
        ]
        hidden |= {name for name in names if events[name].is_interval}
    ending = {name for name in names if events[name].terminal}
    read = {other for name in names for other in _reads(name, events[name])}
    once = {name for name in hidden - transitions if events[name].has_window}
    counted = [name for name in names if name in (hidden - ending) & (read | once)]
    clocks = _clocks(events, names, hidden - ending)
    _check_hidden(events, names, counted, clocks)
    states = living_states(events) if hidden & transitions else ()
    ends = {name: state for name, state in end_states(events).items() if events[name].is_interval}
    system = System((), states, False, tuple(dict.fromkeys(ends.values())))
    # Transitions that read one Interval() have one tally.
    checks = {
        name: (events[name].parsed.response, events[name].table, name in transitions or name)
        for name in names
        if events[name].is_interval and not events[name].finds_state
    }
    tallies, every = list(dict.fromkeys(checks.values())), (*system.living, *system.ends)
    moves = (
        replace(
            move,
            target=every.index(ends[move.name]) if move.name in ends else None if move.ends else move.target,
            tally=len(counted) + tallies.index(checks[move.name]) if move.name in checks else None,
        )
        for move in _moves(events, names, ending, hidden - ending, counted, clocks, states)
    )
    return replace(system, events=tuple(moves))


def _clocks(events: Events, names: Sequence[str], movers: set[str]) -> dict[str, frozenset[str]]:
    """What resets each clock that can be reset."""
    transitions = {name for name, event in events.items() if event.transition}
    resetting = {name: frozenset(movers & (transitions if name in transitions else {name})) for name in names}
    return {name: own for name, own in resetting.items() if own and events[name].clock == "reset"}


def _moves(
    events: Events,
    names: Sequence[str],
    ending: Collection[str],
    movers: Collection[str],
    counted: Sequence[str],
    clocks: Mapping[str, frozenset[str]],
    states: Sequence[str],
) -> tuple[Move, ...]:
    turns = processes.turns(events) or names

    def move(name: str) -> Move:
        source, target = (
            states.index(s) if s in states else None for s in events[name].transition or ("", "")
        )
        return Move(
            name,
            list(events).index(name),
            name in ending,
            name in movers,
            processes.can_repeat(name, events),
            source,
            target,
            tuple(k for k, other in enumerate(counted) if other in _reads(name, events[name])),
            counted.index(name) if name in counted else None,
            name in clocks,
            any(name in own for own in clocks.values()),
            turns.index(name) if events[name].baseline == "discrete" else None,
        )

    return tuple(map(move, names))


def _reads(name: str, event: Event) -> set[str]:
    """Whoever has had a recurrent event is not cured of it."""
    return event.counts_read | ({name} if event.cure and event.recurrent else set())


def _remembers(name: str, event: Event, counted: Iterable[str], harmless: Iterable[str] = ()) -> set[str]:
    """The counts whose times its hazard depends on. Once it has happened, cure no longer bears on it."""
    read = event.counts_read.intersection(counted).difference(harmless, [name] * (event.scale != "aft"))
    return read if event.accumulates else set()


def _on_periods(events: Events, clocks: Mapping[str, frozenset[str]]) -> list[str]:
    """Those in discrete time that read or reset a clock."""
    return sorted(name for name in set(clocks).union(*clocks.values()) if events[name].baseline == "discrete")


def _is_tangled(events: Events, names: list[str], counted: list[str], clocks: dict[str, frozenset]) -> bool:
    """With two clocks, one that is reset in discrete time, or a hazard that remembers when counts rose.

    So is one with three clocks and endless counts in all, whose equations would take minutes.
    """
    return (
        len(set(clocks.values())) > 1
        or bool(clocks) + sum(processes.can_repeat(name, events) for name in counted) > 2
        or bool(_on_periods(events, clocks))
        or any(_remembers(name, events[name], counted, clocks.get(name, ())) for name in names)
    )


def _check_hidden(events: Events, names: list[str], counted: list[str], clocks: dict[str, frozenset]) -> None:
    """A hidden path is summed over by its state, its counts and one clock."""
    if len(apart := {own: name for name, own in clocks.items()}) > 1:
        raise ModelError(
            "The clocks of {!r} and {!r} are both reset at unseen times, and only one such can be followed. "
            "Give one clock='forward'.".format(*apart.values())
        )
    for name in _on_periods(events, clocks):
        raise ModelError(
            f"{name!r} is in discrete time, where a clock that is reset unseen cannot be followed. "
            "Use baseline='piecewise'."
        )
    unseen_states = processes.unseen_states(events)
    for name, event in ((name, events[name]) for name in names):
        for other in sorted(_remembers(name, event, counted)):
            raise ModelError(
                f"With scale='aft' or cure=, {name!r} depends on when each unseen {other!r} happened, and "
                f"only their number is followed. Remove count({other}), or that argument."
            )
        if event.baseline == "cox" and (
            event.is_interval or name in clocks or (unseen_states and len(processes.alike(name, events)) > 1)
        ):
            raise ModelError(
                f"The data do not say when, on its own clock, {name!r} happened, and so where a cox baseline "
                "would jump. Use baseline='pspline'."
            )
