"""Which events bear on a prediction, and what must be remembered of the way that they go."""

from collections.abc import Iterable
from dataclasses import dataclass

from jmjax.spec import processes
from jmjax.spec.events import Event
from jmjax.spec.model import ModelSpec

# The one state of a model with no transitions, beside those of its terminal events.
EVENT_FREE = "event-free"


@dataclass(frozen=True)
class Move:
    """An event, as one system sees it. One that neither `ends` nor `moves` changes no hazard."""

    name: str
    # Its place among the model's events.
    index: int
    ends: bool
    moves: bool
    repeats: bool
    # Places among the system's states.
    source: int | None
    target: int | None
    # The counts, by place in the system's, that its hazard reads, and the one that it adds to.
    reads: tuple[int, ...]
    adds: int | None
    # Whether its hazard runs on the system's clock, and whether it sets that clock to zero.
    aged: bool
    resets: bool
    # In discrete time, its place in the order in which events take their chance at a period's end.
    turn: int | None

    def shares_clock(self, other: "Move") -> bool:
        """Transitions have one between them."""
        return self == other or None not in (self.source, other.source)


@dataclass(frozen=True)
class System:
    """Unless it is `tangled`, it is Markov in a state, some counts, and when one clock was last reset."""

    events: tuple[Move, ...]
    # Those that no terminal event leads to; none if no transition matters.
    states: tuple[str, ...]
    tangled: bool

    @property
    def counted(self) -> list[Move]:
        return [move for move in self.events if move.adds is not None]

    @property
    def movers(self) -> list[Move]:
        return [move for move in self.events if move.moves]

    @property
    def aged(self) -> list[Move]:
        return [move for move in self.events if move.aged]

    @property
    def is_plain(self) -> bool:
        """Whether nothing can happen that changes a hazard."""
        return not (self.movers or self.states)

    def event(self, name: str) -> tuple["System", int]:
        """Where its expected number is among what this system gives: its events, and then its states."""
        return self, [move.name for move in self.events].index(name)

    def state(self, name: str) -> tuple["System", int]:
        return self, len(self.events) + (self.states or (EVENT_FREE,)).index(name)

    def levels(self, most: int) -> tuple[int, ...]:
        """How many values of each count are told apart."""
        return tuple(most if move.repeats else 2 for move in self.counted)


def living_states(spec: ModelSpec) -> tuple[str, ...]:
    moves = [event for event in spec.events.values() if event.transition]
    living = {state for e in moves for state in (e.transition or ())[: 1 if e.terminal else 2]}
    return tuple(state for state in spec.states if state in living)


def end_states(spec: ModelSpec) -> dict[str, str]:
    """Where each terminal event leads."""
    return {name: e.transition[1] if e.transition else name for name, e in spec.events.items() if e.terminal}


def of_first(spec: ModelSpec, name: str) -> System:
    """The one in which the expected number of this event is the chance that it happens."""
    once = spec.events[name].transition and not processes.can_repeat(name, spec.events)
    return system_of(spec, [name], None if once else name)


def system_of(spec: ModelSpec, wanted: Iterable[str], first: str | None = None) -> System:
    """With the terminal events, and all that any of their hazards depend on. It stops at a `first`."""
    events, transitions = spec.events, {name for name, event in spec.events.items() if event.transition}
    ending = {name for name, event in events.items() if event.terminal or name == first}
    involved = ending.union(wanted)
    for _ in events:
        read = {other for name in involved for other in _reads(name, events[name])}
        involved |= read | (transitions if involved & transitions else set())
    names = [name for name in events if name in involved]
    counted = [name for name in names if name in read - ending]
    movers = {n for n in involved - ending if n in {*counted, *transitions} or events[n].clock == "reset"}
    # What resets each clock that can be reset.
    resetting = {n: frozenset(movers & (transitions if n in transitions else {n})) for n in names}
    clocks = {name: own for name, own in resetting.items() if own and events[name].clock == "reset"}
    states = living_states(spec) if involved & transitions else ()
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

    return System(tuple(map(move, names)), states, _is_tangled(spec, names, counted, clocks))


def _reads(name: str, event: Event) -> set[str]:
    """Whoever has had a recurrent event is not cured of it."""
    return event.counts_read | ({name} if event.cure and event.recurrent else set())


def _is_tangled(spec: ModelSpec, names: list[str], counted: list[str], clocks: dict[str, frozenset]) -> bool:
    """With two clocks, one that is reset in discrete time, or a hazard that remembers when counts rose.

    So is one with three clocks and endless counts in all, whose equations would take minutes.
    """

    def remembers(name: str, event: Event) -> bool:
        # Once it has happened, cure no longer bears on a recurrent event.
        harmless = clocks.get(name, frozenset()) | ({name} if event.scale != "aft" else set())
        return event.accumulates and bool(event.counts_read.intersection(counted) - harmless)

    return (
        len(set(clocks.values())) > 1
        or bool(clocks) + sum(processes.can_repeat(name, spec.events) for name in counted) > 2
        or any(spec.events[name].baseline == "discrete" for name in set(clocks).union(*clocks.values()))
        or any(remembers(name, spec.events[name]) for name in names)
    )
