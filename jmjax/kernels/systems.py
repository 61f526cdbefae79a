"""Events that bear on one another, and how they move probability among states, counts and clocks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from jaxtyping import Bool, Float

from jmjax.kernels.arrays import Array, namespace

# The one state of a model with no transitions, beside those of its terminal events.
EVENT_FREE = "event-free"

# A *cohort* is those whose clock was last reset at one time.
Mass: TypeAlias = Float[Array, "#cohort #state *#count subject"]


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
    # The count of it since the last check. These come after the counts that hazards read.
    tally: int | None = None

    def shares_clock(self, other: "Move") -> bool:
        """Transitions have one between them."""
        return self == other or None not in (self.source, other.source)

    def variants(self, levels: tuple[int, ...]) -> list[int]:
        """The sizes of its hazard's axes."""
        return [size if k in self.reads else 1 for k, size in enumerate(levels)]

    def at_risk(self, hazard: Mass, mass: Mass) -> Mass:
        if self.source is not None:
            return hazard * along(mass, 1, self.source)
        return hazard if self.repeats or self.adds is None else hazard * along(mass, 2 + self.adds, 0)

    def moved(self, flow: Mass, born: Bool[Array, "cohort *ones"] | float | None = None) -> Mass:
        """Where those who make it arrive. If it resets the clock, that is in the cohort `born`."""
        states = flow
        if self.target is not None:
            flow = flow.sum(1, keepdims=True) if self.source is None else flow[:, self.source, None]
        if self.resets and born is not None:
            flow = flow.sum(0, keepdims=True)
        for count in (count for count in (self.adds, self.tally) if count is not None):
            flow = _one_more(flow, 2 + count)
        if self.resets and born is not None:
            flow = born * flow
        return flow if self.target is None else flow * along(states, 1, self.target)


@dataclass(frozen=True)
class System:
    """Unless it is `tangled`, it is Markov in a state, some counts, and when one clock was last reset."""

    events: tuple[Move, ...]
    # Those that no terminal event leads to; none if no transition matters.
    states: tuple[str, ...]
    tangled: bool
    # Those that a terminal event may have led to unseen. They come after the others.
    ends: tuple[str, ...] = ()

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
    def living(self) -> tuple[str, ...]:
        return self.states or (EVENT_FREE,)

    @property
    def is_plain(self) -> bool:
        """Whether each hazard is known, and nothing can happen that changes one."""
        return not (self.movers or self.states or self.counted or self.aged)

    def event(self, name: str) -> tuple["System", int]:
        """Where its expected number is among what this system gives: its events, and then its states."""
        return self, [move.name for move in self.events].index(name)

    def state(self, name: str) -> tuple["System", int]:
        return self, len(self.events) + self.living.index(name)

    def levels(self, most: int) -> tuple[int, ...]:
        """How many values of each count are told apart."""
        return tuple(most if move.repeats else 2 for move in self.counted)


def uncounted(mass: Float[Array, "*leading subject"], counts: int) -> Mass:
    """With an axis of one level for each count."""
    return mass.reshape(*mass.shape[:-1], *[1] * counts, -1)


def with_room(mass: Mass, levels: tuple[int, ...], cohorts: tuple[int, int]) -> Mass:
    """With so many levels, and so many empty cohorts before and after its own."""
    higher = ((0, size - own) for size, own in zip(levels, mass.shape[2:], strict=False))
    return namespace(mass).pad(mass, [cohorts, (0, 0), *higher, (0, 0)])


def along(mass: Mass, axis: int, *places: int) -> Mass:
    """True at these places on that axis."""
    return np.isin(np.arange(mass.shape[axis]), places).reshape(-1, *[1] * (mass.ndim - axis - 1))


def _one_more(flow: Mass, axis: int) -> Mass:
    """The highest count stands for any higher."""
    xp = namespace(flow)
    lower, next_to_top, top = xp.split(flow, [flow.shape[axis] - 2, flow.shape[axis] - 1], axis)
    return xp.concatenate([xp.zeros_like(top), lower, next_to_top + top], axis)
