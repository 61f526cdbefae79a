"""A `System` that remembers too much for forward equations, followed along quasi-random walks.

A walk draws only the events that change a hazard. One that would end it takes a share of its weight instead,
so that small risks are as exact as large ones.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jmjax.kernels.ages import tabulated
from jmjax.kernels.arrays import Array
from jmjax.kernels.baselines.discrete import Periods, period_hazard
from jmjax.kernels.hazards import Hazard
from jmjax.kernels.intensity import Effects, Intensity
from jmjax.kernels.joint import JointKernel, Parameters
from jmjax.kernels.systems import Move, System
from jmjax.predict.accumulated import Opening
from jmjax.predict.cells import Cells
from jmjax.predict.conditional import Alternatives
from jmjax.predict.forward import HOPS, mean_survival

# Every subject's first walk, then every subject's second, and so on.
ByWalk: TypeAlias = Float[Array, " walk"]


class Place(NamedTuple):
    """Where each walk has got to."""

    time: ByWalk
    weight: ByWalk
    state: Int[Array, " walk"]
    # Within this cell.
    hops: Int[Array, " walk"]
    jumps: Int[Array, "event walk"]
    # When each clock was at zero, what has accumulated since, and the hazard left until the next jump.
    zero: Float[Array, "event walk"]
    accumulated: Float[Array, "event walk"]
    needed: Float[Array, "event walk"]
    gained: Float[Array, "event walk"]


@dataclass(frozen=True)
class Course:
    """One event's hazard at one draw. A column is a variant of a subject."""

    cells: Cells
    hazard: Hazard
    # Without its baseline, if that is in the `table` or is that of periods.
    intensity: Intensity
    # By stratum: the cumulative baseline at each of the table's times, or each period's term; else None.
    baseline: Float[Array, "stratum entry"]
    table: Float[Array, " entry"]
    u: Effects = None
    # The mean in each cell. In discrete time, the log at each node instead.
    rates: Float[Array, "cell *node column"] = None

    @classmethod
    def of(cls, cells: Cells, hazard: Hazard, parameters: Parameters, table: Array | None) -> "Course":
        """`table` is for a clock that is reset."""
        baseline = None
        if isinstance(hazard.baseline, Periods):
            baseline = hazard.baseline_weights @ parameters.with_unit
        elif table is not None and not hazard.accelerated:
            baseline = jnp.pad(jnp.cumsum(tabulated(table, hazard, parameters), 0), ((1, 0), (0, 0))).T
        whole = baseline is None and table is None
        return cls(cells, hazard, cells.intensity(hazard, parameters, whole), baseline, table)

    def at(self, u: Effects) -> "Course":
        each = jnp.tile(u, self.cells.multipliers.shape[2])
        if isinstance(self.hazard.baseline, Periods):
            return replace(self, u=each, rates=self.intensity.log_rate(each))
        return replace(self, u=each, rates=self.cells.mean_rate(self.intensity, each))

    def period_ends(self, time: ByWalk, zero: ByWalk) -> ByWalk:
        ends = jnp.append(self.hazard.baseline.ends, jnp.inf)  # type: ignore[attr-defined]
        return zero + ends[_passed(self.hazard.baseline.moments, time - zero)]  # type: ignore[attr-defined]

    def accrue(
        self, cell: Array, column: Array, zero: ByWalk, before: ByWalk, times: Float[Array, "edge walk"]
    ) -> tuple[Float[Array, "edge-1 walk"], Float[Array, "edge-1 walk"]]:
        """From the first time to each of the others: the hazard, and what has then accumulated."""
        ages, periods = jnp.maximum(times - zero, 0), self.hazard.baseline
        strata = self.cells.strata(self.hazard).reshape(-1, 1, self.u.shape[-1])[..., column]
        if isinstance(periods, Periods):
            passed, nodes = _passed(periods.moments, times - zero), self.intensity.times[cell][:2, column]
            first, second = self.rates[cell][:2, column]
            along = (times - nodes[0]) / jnp.maximum(nodes[1] - nodes[0], 1e-100)
            own = (strata * self.baseline[:, passed[:1]]).sum(0) + first + (second - first) * along
            due = (passed > passed[0]) & (nodes[1] > nodes[0])
            total = before + jnp.where(due, period_hazard(periods.link, own), 0)
        else:
            clock = ages
            if self.baseline is not None:
                below = jnp.minimum(_passed(self.table, ages), len(self.table) - 1) - 1
                share = (ages - self.table[below]) / jnp.diff(self.table)[below]
                clock = (strata * (self.baseline[:, below] + share * jnp.diff(self.baseline)[:, below])).sum(
                    0
                )
            total = before + (clock - clock[0]) * self.rates[cell][column]
        hazard = total[None]
        for warp in jax.tree.map(lambda leaf: leaf[..., column] if leaf.ndim else leaf, self.intensity.warps):
            hazard = warp(self.u[:, column], hazard, ages[None])[0]
        return jnp.maximum(hazard[0, 1:] - hazard[0, 0], 0), total[1:]


class Walks(eqx.Module):
    """One system at the landmark, and the cells that lie ahead. Each event's past is that of each start."""

    system: System = eqx.field(static=True)
    levels: tuple[int, ...] = eqx.field(static=True)
    count: int = eqx.field(static=True)
    opening: Opening
    events: tuple[Cells, ...]
    edges: Float[Array, "edge subject"]
    zero: Float[Array, "event start subject"]
    table: Float[Array, " entry"] | None

    def reader(self, kernel: JointKernel, parameters: Parameters, alternatives: Alternatives) -> Callable:
        moves, (_, starts, lanes) = self.system.events, self.zero.shape
        hazards = [kernel.hazards[move.index] for move in moves]
        courses = [
            Course.of(cells, hazard, parameters, self.table if move.aged else None)
            for move, cells, hazard in zip(moves, self.events, hazards, strict=True)
        ]
        pasts = [
            c.past and c.past.intensity(h, parameters) for c, h in zip(self.events, hazards, strict=True)
        ]
        walk, lane = np.divmod(np.arange(self.count * lanes), lanes)

        def read(u: Effects, number: Int[Array, " #subject"]) -> Float[Array, "cell event+state subject"]:
            index = jnp.broadcast_to(number, lanes)[lane] * self.count + walk
            mass, nothing = self.opening.mass(alternatives, u), jnp.zeros((len(moves), len(lane)))
            so_far = jnp.cumsum(mass.reshape(-1, lanes), 0)[:, lane]
            below = (so_far[:-1] <= _uniform(index, 0) * so_far[-1]) & (so_far[:-1] < so_far[-1])
            start, state, *counts = jnp.unravel_index(below.sum(0), mass.shape[:-1])
            start = start * lanes + lane
            jumps = jnp.stack([0 * state if move.adds is None else counts[move.adds] for move in moves])
            before = [p.accumulated(jnp.tile(u, starts))[-1, start] if p else nothing[0] for p in pasts]
            place = Place(
                self.edges[0, lane],
                jnp.ones(len(lane)),
                state,
                jnp.zeros(len(lane), int),
                jumps,
                self.zero.reshape(len(moves), -1)[:, start],
                jnp.stack(before),
                self._needed(index, jumps),
                nothing,
            )
            step = functools.partial(self._step, [course.at(u) for course in courses], index, lane)

            def cross(place: Place, cell: Array) -> tuple[Place, Array]:
                end = self.edges[cell + 1][lane]
                place = jax.lax.while_loop(
                    lambda place: (place.time < end).any(),
                    functools.partial(step, cell, end),
                    place._replace(hops=0 * place.hops),
                )
                occupied = place.weight * (place.state == np.arange(len(self.opening.state))[:, None])
                return place, jnp.concatenate([place.gained, occupied]).reshape(-1, self.count, lanes).mean(1)

            return jax.lax.scan(cross, place, jnp.arange(len(self.edges) - 1))[1]

        return read

    def _step(
        self, courses: list[Course], index: Array, lane: Array, cell: Array, end: ByWalk, place: Place
    ) -> Place:
        """To the next jump, the end of a period, or the end of the cell."""
        moves, now = self.system.events, place.time
        at_risk = [self._at_risk(k, place) for k in range(len(moves))]

        def accrue(k: int, *times: ByWalk) -> tuple[Array, Array]:
            column = self._variant(moves[k], place) * self.opening.state.shape[-1] + lane
            found = courses[k].accrue(
                cell, column, place.zero[k], place.accumulated[k], jnp.stack([now, *times])
            )
            return found[0] * at_risk[k], found[1]

        turns = sorted((move.turn, k) for k, move in enumerate(moves) if move.turn is not None)
        for _, k in turns:
            end = jnp.where(at_risk[k], jnp.minimum(end, courses[k].period_ends(now, place.zero[k])), end)
        # Past so many hops in a cell, an event that repeats is only counted.
        drawn = {
            k: (place.hops < HOPS) | (not m.repeats)
            for k, m in enumerate(moves)
            if m.moves and m.turn is None
        }
        due = {
            k: _jump_time(now, end, accrue(k, (now + end) / 2, end)[0] * drawn[k], place.needed[k])
            for k in drawn
        }
        time = functools.reduce(jnp.minimum, due.values(), end)
        hazards, accumulated = map(
            jnp.concatenate, zip(*(accrue(k, time) for k in range(len(moves))), strict=True)
        )

        ending = sum((h for m, h in zip(moves, hazards, strict=True) if m.ends and m.turn is None), 0 * now)
        gained, weight = list(place.weight * mean_survival(ending) * hazards), place.weight * jnp.exp(-ending)
        jumped, needed, moved = [now < now] * len(moves), list(place.needed), now < now
        for k in drawn:
            jumped[k], needed[k] = due[k] == time, needed[k] - hazards[k] * drawn[k]
            gained[k] = weight * jumped[k] + gained[k] * (1 - drawn[k])
        for _, k in turns:
            hazard = hazards[k] if moves[k].source is None else hazards[k] * ~moved
            if moves[k].moves:
                jumped[k], needed[k] = hazard > needed[k], needed[k] - hazard
                moved |= jumped[k] & (moves[k].source is not None)
            gained[k] = weight * (jumped[k] if moves[k].moves else -jnp.expm1(-hazard))
            weight -= gained[k] * moves[k].ends

        happened, state = jnp.stack(jumped), place.state
        for k, move in enumerate(moves):
            if move.moves and move.target is not None:
                state = jnp.where(jumped[k], move.target, state)
        resets = np.array([[own.aged and own.shares_clock(other) for other in moves] for own in moves])
        reset, jumps = (resets[..., None] & happened).any(1), place.jumps + happened
        return Place(
            time,
            weight,
            state,
            place.hops + sum(jumped[k] for k in drawn),
            jumps,
            jnp.where(reset, time, place.zero),
            jnp.where(reset, 0, accumulated),
            jnp.where(happened, self._needed(index, jumps), jnp.maximum(jnp.stack(needed), 1e-12)),
            place.gained + jnp.stack(gained),
        )

    def _at_risk(self, k: int, place: Place) -> Bool[Array, " walk"]:
        move = self.system.events[k]
        return (place.jumps[k] == 0) | move.repeats if move.source is None else place.state == move.source

    def _variant(self, move: Move, place: Place) -> Int[Array, " walk"]:
        """The highest count stands for any higher."""
        variant, events = 0 * place.state, self.system.events
        for k in move.reads:
            count = place.jumps[events.index(self.system.counted[k])]
            variant = variant * self.levels[k] + jnp.minimum(count, self.levels[k] - 1)
        return variant

    def _needed(self, index: Array, jumps: Int[Array, "event walk"]) -> Float[Array, "event walk"]:
        """Each wait of each event that is drawn has an axis of its own."""
        movers, needed = self.system.movers, [jnp.ones(len(index))] * len(jumps)
        for place, k in enumerate(map(self.system.events.index, movers)):
            needed[k] = -jnp.log(_uniform(index, 1 + place + len(movers) * jumps[k]) + 1e-100)
        return jnp.stack(needed)


def _jump_time(now: ByWalk, end: ByWalk, hazards: Float[Array, "2 walk"], needed: ByWalk) -> ByWalk:
    """From the hazard by halfway and by the end, as a power of time: exact after a Weibull's reset."""
    power = jnp.log2(hazards[1] / hazards[0]).clip(0.02, 50)
    time = jnp.minimum(now + (end - now) * (needed / hazards[1]) ** (1 / power), end)
    return jnp.where(hazards[1] > needed, time, jnp.inf)


def _passed(marks: Float[Array, " mark"], times: Array) -> Array:
    return jnp.searchsorted(marks, times, "right", method="scan_unrolled")


def _uniform(index: Int[Array, " walk"], axis: Int[Array, " walk"] | int) -> ByWalk:
    """Richtmyer's sequence, which has any number of axes, and is well spread in any run of its points."""
    steps = jnp.asarray(_roots_of_primes())
    return abs(2 * ((index + 0.5) * steps[axis % len(steps)] % 1) - 1)


@functools.cache
def _roots_of_primes(below: int = 2**14) -> Float[Array, " axis"]:
    prime = np.arange(below) > 1
    for factor in range(2, int(below**0.5) + 1):
        prime[factor**2 :: factor] = False
    return np.sqrt(np.flatnonzero(prime))
