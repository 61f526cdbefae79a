"""The forward equations of a `System`, given the random effects.

Probability is held by *cohort*, state and counts. A cohort is those whose clock was last reset at one time:
before the landmark, or in the middle of a cell of time. Within a cell, hazards keep their proportions and
arrivals are evenly spread, which leaves an error that falls with the square of its length.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float, Int

from jmjax.kernels.arrays import Array
from jmjax.kernels.systems import Mass, Move, System, with_room

# From what has accumulated, and a cell: that again, and the hazard that each event accrues in it.
Accrue: TypeAlias = Callable[[tuple, Int[Array, ""]], tuple[tuple, Sequence[Mass]]]

# How many further moves within one cell are followed.
HOPS = 6


@dataclass(frozen=True)
class Forward:
    system: System
    levels: tuple[int, ...]
    cells: int
    # Whether a hazard may be infinite just after its clock is reset.
    steep: bool

    def solve(
        self,
        mass: Mass,
        accrue: Accrue,
        accumulated: tuple,
        switch: Callable[[Mass, Int[Array, ""]], Mass] = lambda mass, _: mass,
    ) -> Float[Array, "cell event+state subject"]:
        """By the end of each cell, the expected number of each event, and the chance of each state.

        `switch` moves the mass among latent states for half a cell, before its hazards and again after.
        """
        starts, later = len(mass), self.cells * bool(self.system.aged)
        mass = with_room(mass, self.levels, (0, later))

        def step(carried: tuple, cell: Array) -> tuple[tuple, Array]:
            mass, totals, accumulated = carried
            accumulated, hazards = accrue(accumulated, cell)
            each = [
                (move, move.at_risk(h, mass)) for move, h in zip(self.system.events, hazards, strict=True)
            ]
            continuous = [hazard * (move.turn is None) for move, hazard in each]
            mass, gained = self._cross(switch(mass, cell), continuous, starts + cell)
            mass = switch(mass, cell)
            if any(move.turn is not None for move, _ in each):
                mass, more = self._end_period(mass, [hazard for _, hazard in each])
                gained += more
            occupied = mass.sum((0, *range(2, mass.ndim - 1)))
            return (mass, totals + gained, accumulated), jnp.concatenate([totals + gained, occupied])

        totals = jnp.zeros((len(self.system.events), mass.shape[-1]))
        return jax.lax.scan(step, (mass, totals, accumulated), jnp.arange(self.cells))[1]

    def _cross(
        self, mass: Mass, hazards: list[Mass], newest: Array
    ) -> tuple[Mass, Float[Array, "event subject"]]:
        events, movers = self.system.events, self.system.movers
        leaving = sum(
            (h for move, h in zip(events, hazards, strict=True) if move.ends or move.moves), 0 * mass[:1]
        )
        flows = [mass * mean_survival(leaving) * hazard for hazard in hazards]
        mass, gained = mass * jnp.exp(-leaving), _totals(flows)
        if not movers:
            return mass, gained
        born: Array = (jnp.arange(len(mass)) == newest).reshape(-1, *[1] * (mass.ndim - 1))
        placed: Array = 1.0
        if all(move.resets for move in movers):
            # Everyone who moves is in the newest cohort, so the others can be left out until the end.
            leaving, *hazards = (h if len(h) == 1 else h[newest][None] for h in (leaving, *hazards))
            born, placed = 1.0, born
        staying = mean_survival(leaving)
        if self.steep:
            # Early and late arrivals then fare alike, as in exp(-leaving / 2). This is close to that, but
            # keeps a vast hazard's repeats in bounds.
            staying /= 1 + jnp.log1p(jnp.minimum(leaving, 1e6) ** 2) / 24
        exposure = jnp.where(leaving > 1e-5, (1 - staying) / jnp.maximum(leaving, 1e-5), 0.5 - leaving / 6)
        chances = [exposure * hazard for hazard in hazards]
        arrived = self._arrivals(flows, born)

        def hop(_: Array, carried: tuple[Mass, Mass, Array]) -> tuple[Mass, Mass, Array]:
            arrived, stayed, gained = carried
            flows = [arrived * chance for chance in chances]
            return self._arrivals(flows, born), stayed + arrived * staying, gained + _totals(flows)

        if len(movers) == 1 and movers[0].source is None and movers[0].adds is None:
            # A renewal leads back to where it left, so its repeats are a geometric series.
            arrived /= jnp.maximum(1 - chances[events.index(movers[0])], 1e-12)
            return mass + placed * arrived * staying, gained + _totals([arrived * each for each in chances])
        hops = HOPS if any(move.repeats for move in movers) else len(movers)
        arrived, stayed, gained = jax.lax.fori_loop(0, hops, hop, (arrived, jnp.zeros_like(arrived), gained))
        return mass + placed * (stayed + arrived), gained

    def _end_period(self, mass: Mass, hazards: list[Mass]) -> tuple[Mass, Float[Array, "event subject"]]:
        """Events in discrete time take turns, each with the chance that it had before any of them."""
        events, layers = self.system.events, dict[tuple[Move, ...], Mass]({(): mass})
        gained = jnp.zeros((len(events), mass.shape[-1]))
        for _, k in sorted((move.turn, k) for k, move in enumerate(events) if move.turn is not None):
            move = events[k]
            for made, held in list(layers.items()):
                if move.source is not None and any(other.source is not None for other in made):
                    continue
                flow = held * -jnp.expm1(-hazards[k])
                gained = gained.at[k].add(_totals([flow])[0])
                layers[made] = held - flow * (move.ends or move.moves)
                if move.moves:
                    layers[*made, move] = flow
        return sum(
            functools.reduce(lambda flow, move: move.moved(flow), made, held) for made, held in layers.items()
        ), gained

    def _arrivals(self, flows: list[Mass], born: Bool[Array, "cohort *ones"]) -> Mass:
        return sum(
            move.moved(flow, born) for move, flow in zip(self.system.events, flows, strict=True) if move.moves
        )


def mean_survival(hazard: Mass) -> Mass:
    """Over a cell in which this much accrues evenly."""
    return jnp.where(hazard > 1e-5, (1 - jnp.exp(-hazard)) / jnp.maximum(hazard, 1e-5), 1 - hazard / 2)


def _totals(flows: list[Mass]) -> Float[Array, "event subject"]:
    return jnp.stack([flow.sum(tuple(range(flow.ndim - 1))) for flow in flows])
