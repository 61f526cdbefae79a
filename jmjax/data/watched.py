"""What was seen of a hidden path: when each event could have happened unseen, and what each check found."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

import numpy as np
from jaxtyping import Bool, Float

from jmjax.data.follow_up import FollowUp, with_unseen_way
from jmjax.data.found_states import sightings
from jmjax.data.records import Records
from jmjax.data.spells import Spells, Steps
from jmjax.kernels.arrays import Array
from jmjax.kernels.hidden_steps import Sightings
from jmjax.kernels.systems import Move, System
from jmjax.runtime import collectives
from jmjax.spec import processes
from jmjax.spec.model import ModelSpec
from jmjax.spec.systems import hidden_system


@dataclass(frozen=True, kw_only=True)
class Exposed(Spells):
    """Time at risk, where `status` is an event that was seen exactly."""

    # The unseen events that each row has cells for. With none, the event cannot happen unseen in it.
    room: Float[Array, " row"]

    def room_in(self, stretches: Spells) -> Float[Array, " stretch"]:
        """That of the row that covers each, or 0."""
        room = np.append(self.room, 0)[self.latest(stretches.subject, stretches.start)]
        return room * self.covers(stretches.subject, stretches.start)


@dataclass(frozen=True)
class Watched:
    spec: ModelSpec
    # Its outcomes are a stand-in wherever its records leave them open.
    follow_up: FollowUp

    @cached_property
    def _records(self) -> Records:
        return cast(Records, self.follow_up.records)

    @cached_property
    def _unseen_way(self) -> Bool[Array, " subject"]:
        return with_unseen_way(self.spec, self.follow_up)

    @cached_property
    def _any_unseen_way(self) -> bool:
        return collectives.anywhere(self._unseen_way.any())

    @cached_property
    def system(self) -> System:
        return hidden_system(self.spec.events, self._any_unseen_way)

    @cached_property
    def _ended(self) -> Float[Array, " subject"]:
        return np.minimum(self._records.last, self._records.ended(self.spec))

    def _bears_on_entry(self, move: Move) -> bool:
        if self.spec.events[move.name].transition:
            selects = move.source is not None or processes.bars_entry(move.name, self.spec.events)
            return selects and self.spec.past_matters
        return move.ends

    @cached_property
    def selected(self) -> Bool[Array, " subject"]:
        """Whose likelihood is divided by the chance of how things stood at their entry."""
        return (self.follow_up.entry > self.follow_up.origin) & any(
            map(self._bears_on_entry, self.system.events)
        )

    def may_be_unseen(self, move: Move) -> bool:
        return self.spec.events[move.name].is_interval or (
            move.moves and move.source is not None and self._any_unseen_way
        )

    @cached_property
    def rows(self) -> dict[str, Exposed]:
        found, entry = {}, self.follow_up.entry
        for move in self.system.events:
            late = np.flatnonzero(self.selected & self._bears_on_entry(move))
            unseen = self._unseen_way[late] & move.moves
            before = (late, 0 * entry[late] + self.follow_up.origin, entry[late], late < 0, unseen)
            columns = map(np.concatenate, zip(before, *self._since_entry(move.name), strict=True))
            subject, start, stop, status, hides = columns
            found[move.name] = (
                Exposed(subject, start, stop, status, room=1.0 * hides).until(self._ended).in_order()
            )
        return found

    def _since_entry(self, name: str) -> list[tuple[Array, ...]]:
        event, own, entry = self.spec.events[name], self._records.spells[name], self.follow_up.entry
        everyone = np.arange(len(entry))
        never, always = everyone < 0, everyone >= 0
        if event.finds_state:
            return [(everyone, entry, self._ended, never, always)]
        if event.is_panel:
            hides, last = (
                np.nan_to_num(np.asarray(own.found), nan=1),
                own.extreme(np.maximum, own.stop, entry),
            )
            return [
                (own.subject, own.start, own.stop, own.subject < 0, hides),
                (everyone, last, self._ended, never, always),
            ]
        if event.is_interval:
            exact, upper = own.status & (own.lower == own.stop), np.where(own.status, own.stop, self._ended)
            return [
                (everyone, own.start, own.lower, exact, never),
                (everyone, own.lower, upper, never, always),
            ]
        if not processes.unseen_states(self.spec.events):
            # With the state known, so is which of several transitions a flag stands for.
            own = self.follow_up.outcomes[name].spells
        return [(own.subject, own.start, own.stop, own.status, own.subject < 0)]

    @cached_property
    def _states(self) -> tuple[Steps, Bool[Array, " row"]]:
        """Those seen after the origin, and whether the subject came to each in a way that is not modelled."""
        follow_up, none = self.follow_up, np.zeros(0, int)
        if not self.system.states:
            return Steps(none, none, none), none > 0
        states, late = cast(Steps, follow_up.states), np.flatnonzero(follow_up.entry > follow_up.origin)
        at_entry = (late, follow_up.entry[late], states.at(late, follow_up.entry[late]))
        if processes.finds_states(self.spec.events):
            seen, placed = sightings(self.spec, self._records), False
        else:
            spells = (follow_up.outcomes[m.name].spells for m in self.system.events if m.source is not None)
            made = np.concatenate([(own.subject + 1j * own.stop)[own.status] for own in spells])
            seen, placed = states[~np.isin(states.subject + 1j * states.start, made)], True
        seen = seen[(seen.start > follow_up.entry[seen.subject]) & (seen.start <= self._ended[seen.subject])]
        found = Steps(
            *map(np.concatenate, zip(at_entry, (seen.subject, seen.start, seen.value), strict=True))
        )
        is_placed = np.repeat([not self.spec.past_matters, placed], [len(late), len(seen.start)])
        found = replace(found, value=self._places(found.value))
        return found[found.value >= 0], is_placed[found.value >= 0]

    def _places(self, states: Float[Array, " row"]) -> Array:
        """Among the system's, or -1."""
        own = (*self.system.states, *self.system.ends)
        places = [own.index(state) if state in own else -1 for state in self.spec.states]
        return np.array([*places, -1])[np.minimum(states, len(places)).astype(int)]

    def first(self) -> Float[Array, "state subject"]:
        follow_up, everyone = self.follow_up, np.arange(len(self.follow_up.entry))
        state = 0 * everyone
        if self.system.states and follow_up.states:
            state = self._places(follow_up.states.at(everyone, follow_up.entry)).clip(0)
        size = len(self.system.living) + len(self.system.ends)
        return 1.0 * (np.arange(size)[:, None] == state * (follow_up.entry <= follow_up.origin))

    def happened(self) -> dict[str, Steps]:
        """As in `Cohort`, with no unseen event."""
        zero = np.zeros(len(self.follow_up.entry))
        found = {f"count({move.name})": Steps.steady(zero) for move in self.system.counted}
        for move in self.system.aged:
            if move.source is None:
                start = self.follow_up.outcomes[move.name].start
                found[f"since({move.name})"] = Steps.steady(start)
            else:
                subject, time = self._resets.real.astype(int), self._resets.imag
                found[f"since({move.name})"] = Steps.of(zero + self.follow_up.origin, subject, time, time)
        return found

    @cached_property
    def _resets(self) -> Array:
        """When a state was seen to be entered. Complex numbers hold a subject and a time."""
        states, placed = self._states
        made = [self._exact(move) for move in self.system.events if move.source is not None]
        return np.unique(np.concatenate([(states.subject + 1j * states.start)[placed], *made]))

    def _exact(self, move: Move) -> Array:
        rows = self.rows[move.name]
        return (rows.subject + 1j * rows.stop)[rows.status]

    def poles(self) -> tuple[Array, Array]:
        """When a clock is seen to start, and when an event reads one that may only just have."""
        everyone = np.arange(len(self.follow_up.entry))
        starts = [
            everyone + 0j,
            *(own.subject + 1j * own.value for k, own in self.happened().items() if "since" in k),
        ]
        return np.concatenate(starts), np.concatenate([np.zeros(0), *map(self._exact, self.system.aged)])

    def marks(self) -> Array:
        """All the times at which something is seen."""
        everyone, states = np.arange(len(self.follow_up.entry)), self._states[0]
        keys = [everyone + 1j * time for time in (self.follow_up.origin, self.follow_up.entry)]
        keys += [own.subject + 1j * time for own in self.rows.values() for time in (own.start, own.stop)]
        return np.concatenate([*keys, states.subject + 1j * states.start])

    def most_counted(self) -> int:
        """The most times that anyone is seen to have an event whose count is hidden."""
        counts = [0.0]
        for own in (self.follow_up.outcomes[move.name].spells for move in self.system.counted):
            each = own.status if own.found is None else np.nan_to_num(own.found)
            counts.append(np.bincount(own.subject, each).max(initial=0))
        return int(collectives.greatest(np.array(counts)))

    @cached_property
    def _tallied(self) -> dict[int, str]:
        return {move.tally: move.name for move in self.system.events if move.tally is not None}

    def tally_levels(self) -> list[int]:
        """The highest is any at all, or more than a check counted."""

        def most(name: str) -> int:
            return int(
                collectives.greatest(np.fmax(np.append(np.asarray(self._records.spells[name].found), 1), 1))
            )

        return [
            2 + (most(name) if self.spec.events[name].is_counted else 0) for name in self._tallied.values()
        ]

    def sightings(self, pairs: Spells, alive: bool) -> Sightings:
        """A row for each pair. Subjects may be known to be `alive` at their last."""
        (seen, placed), size = self._states, len(self.system.living) + len(self.system.ends)
        states, is_placed = np.ones((len(pairs.subject), size)), np.zeros(len(pairs.subject))
        at = pairs.ending(seen.subject, seen.start)
        states[at], is_placed[at] = np.eye(size)[seen.value], placed
        if alive:
            states[np.isinf(pairs.next_start), len(self.system.living) :] = 0
        late, tallies = np.flatnonzero(self.follow_up.entry > self.follow_up.origin), []
        for name, levels in zip(self._tallied.values(), self.tally_levels(), strict=True):
            own, found = self._records.spells[name], np.zeros((len(pairs.subject), levels))
            own = own[own.status & ((own.start if own.lower is None else own.lower) < own.stop)]
            own = own[own.stop <= self._ended[own.subject]]
            found[pairs.ending(own.subject, own.stop), 1 if own.found is None else own.found.astype(int)] = 1
            found[pairs.ending(late, self.follow_up.entry[late])] = 1
            tallies.append(found)
        return Sightings(states, is_placed, tuple(tallies))
