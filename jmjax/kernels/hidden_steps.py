"""A hidden path's probability, taken over one pair of cells. It runs on NumPy too, where no clock is reset.

Within a cell the events act one after another, and then again in the reverse order (Strang's splitting).
What was seen acts at the end of the pair.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeAlias

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float

from jmjax.kernels.arrays import Array, namespace
from jmjax.kernels.special import at_least
from jmjax.kernels.systems import Mass, Move, System, along, uncounted, with_room

# How many times a clock may be reset again within one cell.
HOPS = 4

Step: TypeAlias = Callable[[Mass], Mass]


class Sightings(eqx.Module):
    """What was seen at the end of each pair."""

    states: Float[Array, "pair state subject"]
    # 1 where the subject is put in that state, whatever went before.
    placed: Float[Array, "pair subject"]
    # The values that each tally may have had. With none, there was no check and it runs on.
    tallies: tuple[Float[Array, "pair level subject"], ...]


class Chances(NamedTuple):
    """One event in one pair. Hazards have the axes of a `Mass`."""

    accrued: Float[Array, "cell *mass"]
    at_end: Mass | None
    seen: Float[Array, " subject"]
    unseen: Float[Array, " subject"] | None


@dataclass(frozen=True)
class Filter:
    """The last cohort is those whose clock has not been reset unseen since it was last seen to be."""

    system: System
    levels: tuple[int, ...]

    def first(self, state: Float[Array, "state subject"], cells: int) -> Mass:
        return with_room(uncounted(state[None], len(self.levels)), self.levels, (cells, 0))

    def step(
        self, mass: Mass, events: Sequence[Chances], seen: Sightings, cell: Array, switch: Step = lambda m: m
    ) -> Mass:
        """Over the pair that starts with this cell. `switch` moves latent states for half of a cell."""
        cohort = np.arange(len(mass)).reshape(-1, *[1] * (mass.ndim - 1))
        each, known = list(zip(self.system.events, events, strict=True)), cohort == len(mass) - 1
        flowing = [(move, own) for move, own in each if move.turn is None]
        for part in range(len(events[0].accrued)):
            born = cohort == cell + part if len(mass) > 1 else known
            mass = switch(self._cross(switch(mass), flowing, part, born) if flowing else switch(mass))
        turns = sorted(
            (pair for pair in each if pair[0].turn is not None), key=lambda pair: pair[0].turn or 0
        )
        timed = sorted(
            (pair for pair in flowing if pair[1].at_end is not None), key=lambda pair: pair[0].ends
        )
        mass = self._in_turn(self._in_turn(mass, turns, known), timed, known)

        allowed = uncounted(seen.states, len(self.levels))
        mass = allowed * (mass + seen.placed * (known * mass.sum((0, 1), keepdims=True) - mass))
        for axis, found in enumerate(seen.tallies, mass.ndim - 1 - len(seen.tallies)):
            kept = mass * found.reshape(len(found), *[1] * (mass.ndim - axis - 2), -1)
            mass = mass * (1 - found.max(0)) + along(mass, axis, 0) * kept.sum(axis, keepdims=True)
        return mass

    def _cross(self, mass: Mass, events: list[tuple[Move, Chances]], part: int, born: Array) -> Mass:
        """Those on the clock compete exactly, in the middle of the others' steps."""
        aged = [(move, own) for move, own in events if move.aged and len(mass) > 1]
        steps = self._steps([pair for pair in events if not (pair[0].aged and aged)], mass, part, born)
        mass = _in_order(steps, mass)
        if not aged:
            return _in_order(steps[::-1], mass)
        hazards = [own.accrued[part] for _, own in aged]
        stayed, arrived = self._competing(aged, hazards, mass, born)(mass * ~born)
        mass = _in_order(steps[::-1], mass * born + stayed + arrived)
        # Each arrival stands all of its cohort's hazard here, since later cells add only what that gains.
        hop = self._competing(aged, [(own * born).sum(0, keepdims=True) for own in hazards], mass, None)
        newest = (mass * born).sum(0, keepdims=True)
        arrived, stayed = jax.lax.scan(lambda own, _: hop(own)[::-1], newest, length=HOPS)
        return mass * ~born + born * (stayed.sum(0) + arrived)

    def _steps(self, events: list[tuple[Move, Chances]], like: Mass, part: int, born: Array) -> list[Step]:
        """Each is exact for half of a cell. Events that only take mass away come first."""
        halves = {move: own.accrued[part] / 2 for move, own in events}
        plain: dict[tuple, Move] = {
            (move.source, move.target): move
            for move, own in events
            if own.at_end is None and move.adds is None and not move.resets and move.source is not None
        }
        steps: list[Step] = []
        for move, own in sorted(events, key=lambda pair: pair[1].unseen is not None):
            back = plain.get((move.target, move.source)) if move in plain.values() else None
            if back is None:
                chance = self._at_risk(move, _chance(halves[move]), like)
                steps += [
                    partial(_flow, move, chance * among, own.unseen, born)
                    for among in self._apart(move, like)
                ]
            elif move.index < back.index:
                steps.append(partial(_exchange, move, halves[move], halves[back]))
        return steps

    def _competing(
        self, events: list[tuple[Move, Chances]], hazards: list[Mass], like: Mass, born: Array
    ) -> Callable[[Mass], tuple[Mass, Mass]]:
        """From a mass to those who stay, and to where the others arrive."""
        hazards = [self._at_risk(move, own, like) for (move, _), own in zip(events, hazards, strict=True)]
        leaving = _chance(total := sum(hazards))
        shares = [
            (move, hazard * own.unseen * (leaving / at_least(total, 1e-30)))
            for (move, own), hazard in zip(events, hazards, strict=True)
            if own.unseen is not None
        ]
        return lambda mass: (
            mass * (1 - leaving),
            sum((m.moved(mass * own, born) for m, own in shares), 0 * mass),
        )

    def _apart(self, move: Move, mass: Mass) -> list[Array]:
        """A step is exact only if none who arrive can leave in it. So even and odd counts take one each."""
        counts = [k for k in (move.tally, move.adds) if k is not None and self.levels[k] > 2]
        if move.source is not None or not counts:
            return [True]
        return [along(mass, 2 + counts[0], *range(first, self.levels[counts[0]], 2)) for first in (0, 1)]

    def _in_turn(self, mass: Mass, events: list[tuple[Move, Chances]], born: Array) -> Mass:
        """At one instant, each with the chance that it had before any of them. One transition can be made."""
        seen: dict[str | None, Array] = {}
        for move, own in events:
            seen[_rivalry(move)] = namespace(mass).maximum(seen.get(_rivalry(move), 0), own.seen)
        layers = dict[tuple[Move, ...], Mass]({(): mass})
        for move, own in events:
            rivalry, in_period = _rivalry(move), move.turn is not None
            chance = self._at_risk(move, _chance(own.accrued.sum(0)) if in_period else own.at_end, mass)
            allowed = own.seen
            if in_period and own.unseen is not None:
                allowed = allowed + own.unseen * (1 - seen[rivalry])
            for made, held in list(layers.items()):
                if any(other.ends or _rivalry(other) == rivalry for other in made):
                    continue
                flow = held * chance
                layers[made] = held - flow if in_period else held
                if move.moves or move.ends:
                    layers[*made, move] = flow * allowed
                else:
                    layers[made] = layers[made] * (1 - own.seen) + flow * own.seen
        needed = {_rivalry(move) for move, _ in events if move.moves or move.ends}

        def arrived(made: tuple[Move, ...], held: Mass) -> Mass:
            for rivalry in sorted(needed - {*map(_rivalry, made)}, key=str):
                held = held * (1 - seen[rivalry])
            return functools.reduce(lambda flow, move: move.moved(flow, born), made, held)

        return sum(map(arrived, layers, layers.values()))

    def _at_risk(self, move: Move, hazard: Mass, mass: Mass) -> Mass:
        if self.system.ends and move.source is None:
            hazard = hazard * along(mass, 1, *range(len(self.system.living)))
        return move.at_risk(hazard, mass)


def _in_order(steps: list[Step], mass: Mass) -> Mass:
    for step in steps:
        mass = step(mass)
    return mass


def _flow(move: Move, chance: Mass, unseen: Array, born: Array, mass: Mass) -> Mass:
    flow = mass * chance
    return mass - flow if unseen is None else mass - flow + move.moved(flow * unseen, born)


def _exchange(move: Move, forth: Mass, back: Mass, mass: Mass) -> Mass:
    """A transition and its reverse, both unseen. In one step, they keep their balance at any speed."""
    assert move.source is not None and move.target is not None
    net = forth * mass[:, move.source, None] - back * mass[:, move.target, None]
    sides = 1.0 * along(mass, 1, move.target) - along(mass, 1, move.source)
    return mass + sides * net * (_chance(forth + back) / at_least(forth + back, 1e-30))


def _rivalry(move: Move) -> str | None:
    return move.name if move.source is None else None


def _chance(hazard: Mass) -> Mass:
    xp = namespace(hazard)
    slight = xp.where(hazard < 1e-3, hazard, 0.0)
    return xp.where(hazard < 1e-3, slight * (1 - slight / 2 + slight**2 / 6), 1 - xp.exp(-hazard))
