"""Risks, counts and states that depend on what may happen first.

Each case's cells are halved, and its counts followed higher, until that no longer matters.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jmjax.data.batches import round_up
from jmjax.data.history import History, moment_after
from jmjax.data.tables import refuse
from jmjax.errors import ModelError
from jmjax.kernels.arrays import Array
from jmjax.kernels.baselines.cox import Jumps, just_before
from jmjax.kernels.hazards import Hazard
from jmjax.kernels.joint import JointKernel, Parameters
from jmjax.kernels.systems import Move, System
from jmjax.predict.accumulated import Opening, Starts, as_seen
from jmjax.predict.belief import Belief
from jmjax.predict.cells import Ages, Cells
from jmjax.predict.conditional import Alternatives, Read
from jmjax.predict.forecast import NARROW, Forecast, Forecaster
from jmjax.predict.forward import Accrue, Forward
from jmjax.predict.incidence import Grid
from jmjax.predict.summaries import Summary, Values
from jmjax.predict.walks import Walks

# How far cells of twice the length may move a probability, and a count. The error is half of that or less.
TOLERANCE, COUNT_TOLERANCE = 0.0015, 0.006
# A check takes so small a part of the estimate's points, but no fewer than this.
CHECK_PART, CHECK_POINTS = 16, 32
# The future is first cut at these shares of its length, which are closer where a hazard may be steep.
SHARES = (np.arange(1, 6) / 6) ** 2
# Cohorts x states x counts x cells, for one case at one draw.
MAX_WORK, MAX_HALVINGS, MAX_LEVELS = 2**22, 6, 512
# Cohorts x states x counts x lanes that stay in cache.
MASS_AT_ONCE = 2**12
# Walks at each draw: with random effects in the hazards, with none, and for each lane of a population.
WALKS, WALKS_ALONE, WALKS_IN_CROWD = 128, 512, 2
# Behind a fit's estimate.
LEAST_WALKS = 2**15
# Entries in a cumulative baseline's table, over the fitted follow-up. They are even in the root of time.
ENTRIES = 192
# A Cox baseline with more jumps than this is smooth enough to interpolate.
MAX_JUMPS = 2_000

# Each part is the sum of these: a system, and one of its events or, after them, one of its states.
Parts = Sequence[Sequence[tuple[System, int]]]


@dataclass(frozen=True)
class Resolution:
    halvings: int = 1
    levels: int = 8
    # To check it in the same shapes: with every other edge left out, or with the highest counts.
    coarse: bool = False
    low: bool = False


class Start(eqx.Module):
    """One system at the landmark, and the cells that lie ahead."""

    forward: Forward = eqx.field(static=True)
    opening: Opening
    events: tuple[Cells, ...]
    ages: Ages | None

    def reader(self, kernel: JointKernel, parameters: Parameters, alternatives: Alternatives) -> Callable:
        accruing = self._accruing(parameters, kernel.hazards)
        return lambda u, _: self.forward.solve(self.opening.mass(alternatives, u), *accruing(u))

    def _accruing(
        self, parameters: Parameters, hazards: Sequence[Hazard]
    ) -> Callable[[Float[Array, "u subject"]], tuple[Accrue, tuple]]:
        """With what has accumulated by the landmark."""
        forward, moves, lanes = self.forward, self.forward.system.events, self.opening.state.shape[-1]
        readers = [
            cells.reader(hazards[move.index], parameters, self.ages if move.aged else None)
            for move, cells in zip(moves, self.events, strict=True)
        ]

        def given(u: Float[Array, "u subject"]) -> tuple[Accrue, tuple]:
            accumulated, in_cell = zip(*(reader(u) for reader in readers), strict=True)

            def accrue(before: tuple, cell: Array) -> tuple[tuple, list[Array]]:
                after, accrued = zip(
                    *(f(own, cell) for f, own in zip(in_cell, before, strict=True)), strict=True
                )
                return after, [
                    own.reshape(len(own), 1, *move.variants(forward.levels), lanes)
                    for move, own in zip(moves, accrued, strict=True)
                ]

            return accrue, accumulated

        return given


class Paths(eqx.Module):
    starts: tuple[Start | Walks, ...]
    # Each part's terms: a place among `starts`, and a row of what that gives.
    parts: tuple[tuple[tuple[int, int], ...], ...] = eqx.field(static=True)
    # The cell that ends at each time.
    cell: Int[Array, "time subject"]

    def reader(self, kernel: JointKernel, parameters: Parameters, alternatives: Alternatives) -> Read:
        readers = [start.reader(kernel, parameters, alternatives) for start in self.starts]

        def read(u: Float[Array, "u subject"], number: Array) -> Float[Array, "part time subject"]:
            found = [reader(u, number) for reader in readers]
            parts = jnp.stack([sum(found[start][:, row] for start, row in terms) for terms in self.parts])
            return jnp.take_along_axis(parts, self.cell[None], 1)

        return jax.vmap(read)


class PathForecaster(Forecaster):
    def __init__(
        self,
        belief: Belief,
        history: History,
        times: Float[Array, "case time"],
        parts: Parts,
        counts: bool = False,
    ) -> None:
        """The parts are probabilities, unless they are `counts`."""
        super().__init__(belief, history)
        past, landmark, self.counts = history.past, history.landmark, counts
        self.systems = list(dict.fromkeys(system for terms in parts for system, _ in terms))
        self.parts = tuple(
            tuple((self.systems.index(system), row) for system, row in terms) for terms in parts
        )
        self.now = moment_after(past.design, as_seen(past), landmark, history.through)
        self.grid = Grid(self.now, self.kernel, landmark, times, shares=SHARES)
        self.tangled = any(system.tangled for system in self.systems)
        self.endless = max(sum(move.repeats for move in system.counted) for system in self.systems)
        # Higher counts cost a walk next to nothing, where trying again would cost a compilation.
        self.first = self.resolution = (
            Resolution(levels=32) if self.tangled and self.endless <= 2 else Resolution()
        )
        self.walks = WALKS if self.kernel.dimension else WALKS_ALONE
        self.starts = Starts(
            history, self.kernel, self.now, self.tangled or any(s.aged for s in self.systems)
        )
        # When each event's clock was at zero.
        self.zeros = [
            np.zeros(len(risk.status)) if hazard.clock is None else -hazard.shift(risk.final_multipliers)
            for risk, hazard in zip(self.starts.now.events, self.kernel.hazards, strict=True)
        ]
        self.tables = [self._table(system) for system in self.systems]
        self.states = [self._states(system) for system in self.systems]

    def run(self, probabilities: Sequence[float], count: int | None) -> Forecast:
        groups: dict[Resolution, list[Array]] = {}
        for resolution, cases in self._settle(self.first, np.arange(len(self.history.landmark))):
            groups.setdefault(resolution, []).append(cases)
        plans, found = self._plans(probabilities, count), []
        for self.resolution, cases in groups.items():
            found.append(self._forecast(plans, probabilities, np.concatenate(cases)))
        return Forecast.joined(found, [np.sort(np.concatenate(own)) for own in groups.values()])

    def settle_for_all(self, cases: Int[Array, " case"]) -> None:
        """From now on, `prepare` is as fine as any of these cases needs."""
        needed = [resolution for resolution, _ in self._settle(self.first, cases)]
        self.resolution = Resolution(max(r.halvings for r in needed), max(r.levels for r in needed))
        self.walks = WALKS_IN_CROWD

    def _points_at_estimate(self) -> int:
        return max(super()._points_at_estimate(), LEAST_WALKS // self.walks * self.tangled)

    def _settle(
        self, resolution: Resolution, cases: Array
    ) -> Iterator[tuple[Resolution, Int[Array, " case"]]]:
        cases = np.sort(cases)
        points = self._points_at_estimate()
        plans = [self._plan(self._drawn_from.centre, min(points, max(points // CHECK_PART, CHECK_POINTS)))]

        def estimate(**changes: bool) -> Float[Array, "case part time"]:
            self.resolution = replace(resolution, **changes)
            return self._forecast(plans, (), cases).estimate

        def excess(other: Float[Array, "case part time"]) -> Float[Array, " case"]:
            allowed = np.maximum(COUNT_TOLERANCE * best, TOLERANCE / 3) if self.counts else TOLERANCE
            return (abs(other - best) / allowed).max((1, 2))

        best, endless = estimate(), self.endless
        in_time, in_counts = (
            excess(estimate(coarse=True)),
            4 * excess(estimate(low=True) if endless else best),
        )
        for finer, higher in ((True, True), (False, True), (True, False), (False, False)):
            chosen = np.flatnonzero(((in_time > 1) == finer) & ((in_counts > 1) == higher))
            chosen = cases[chosen[np.argsort(-np.maximum(in_time, in_counts)[chosen])]]
            if len(chosen) and not (finer or higher):
                yield resolution, chosen
            elif len(chosen):
                levels = resolution.levels * (4 if endless == 1 else 2) ** higher
                better = Resolution(resolution.halvings + finer, levels)
                self._check_work(better, chosen[0])
                # The worst goes first, so that what cannot be settled is refused soon.
                for some in filter(len, (chosen[:1], chosen[1:])):
                    yield from self._settle(better, some)

    def _check_work(self, resolution: Resolution, case: int) -> None:
        work = self._size(resolution) * (self.grid.pieces << resolution.halvings)
        if work <= MAX_WORK and resolution.halvings <= MAX_HALVINGS and resolution.levels <= MAX_LEVELS:
            return
        where = f"for id {self.now.cohort.ids[case]} by time {self.grid.times[case].max():g}"
        counted = [move.name for system in self.systems for move in system.counted if move.repeats]
        if counted and resolution.levels > self.first.levels:
            raise ModelError(
                f"The count of {counted[0]!r} runs too high to follow {where}. If each event raises the "
                "hazard of the next by a fixed ratio, the expected number is infinite: write "
                f"log(count({counted[0]}) + 1) in the formula, or predict less far ahead."
            )
        raise ModelError(
            f"Following the events {where} takes too many steps. Ask for fewer times, or less far ahead."
        )

    def _size(self, resolution: Resolution) -> int:
        cohorts = self.starts.count + (self.grid.pieces << resolution.halvings)

        def size(system: System) -> int:
            counts = math.prod(system.levels(resolution.levels))
            if system.tangled:
                return counts + self.walks
            return counts * (len(system.states) or 1) * cohorts ** bool(system.aged)

        return max(map(size, self.systems))

    def values_per_draw(self) -> int:
        return len(self.parts) * self.grid.times.shape[1]

    def _widths(self, draws: int) -> tuple[int, int]:
        self._check_work(self.resolution, 0)
        fitting = 1 << max(MASS_AT_ONCE // self._size(self.resolution), 1).bit_length() - 1
        widest = min(super()._widths(draws)[0], fitting, 1 << (len(self.history.landmark) - 1).bit_length())
        return widest, min(widest, NARROW)

    def prepare(self, who: Int[Array, " lane"]) -> tuple[Paths, Summary]:
        (bounds, piece), split = self.grid.pieces_of(who), 2**self.resolution.halvings
        steps = np.arange(split)[:, None] // 2**self.resolution.coarse * 2**self.resolution.coarse
        edges = bounds[0, :, None] + (bounds[1] - bounds[0])[:, None] * steps / split
        edges = np.concatenate([edges.reshape(-1, len(who)), bounds[1, -1:]])
        starts = tuple(self._start(k, who, edges) for k in range(len(self.systems)))
        return Paths(starts, self.parts, (piece + 1) * split - 1), Values(np.inf if self.counts else 1)

    def _start(self, index: int, who: Int[Array, " lane"], edges: Float[Array, "edge lane"]) -> Start | Walks:
        system, ages, events = self.systems[index], None, []
        levels = system.levels(self.resolution.levels)
        cohorts = self.starts.of(who)
        for move in system.events:
            bounds = np.stack([edges[:-1], edges[1:]])
            if not move.repeats and move.source is None:
                bounds = np.where(self.history.past.events[move.index].status[who], bounds[1], bounds)
            past = self.starts.pasts[move.index].of(
                cohorts.ravel() if move.aged or system.tangled else cohorts[-1]
            )
            events.append(Cells(bounds, self._multipliers(system, move, who, bounds), past))
        table, apart = self.tables[index], bool(system.tangled or system.aged)
        opening = self.starts.opening(system, levels, self.states[index][:, who], apart)
        if system.tangled:
            zero = np.stack([self.zeros[move.index][cohorts] for move in system.events])
            return Walks(system, levels, self.walks, opening, tuple(events), edges, zero, table)
        if table is not None:
            ages = Ages.of(table, self.zeros[system.aged[0].index][cohorts], edges)
        aged = [self.kernel.hazards[move.index] for move in system.aged]
        forward = Forward(system, levels, len(edges) - 1, any(h.graded or h.accelerated for h in aged))
        return Start(forward, opening, tuple(events), ages)

    def _multipliers(
        self, system: System, move: Move, who: Int[Array, " lane"], bounds: Float[Array, "2 cell lane"]
    ) -> Float[Array, "atom #cell variant lane"]:
        if not move.reads:
            return self.now.events[move.index].multipliers_ahead(who, bounds)[:, :, None]
        levels = move.variants(system.levels(self.resolution.levels))
        more = np.array(list(itertools.product(*map(range, levels))))
        more = np.minimum(more, self.resolution.levels * 3 // 4 - 1) if self.resolution.low else more
        cases = np.tile(who, len(more))
        cohort = self.now.cohort.take(cases)
        for k in move.reads:
            steps = cohort.happened[key := f"count({system.counted[k].name})"]
            cohort.happened[key] = replace(steps, value=steps.value + more[steps.subject // len(who), k])
        through = self.history.through and self.history.through.take(cases)
        risk = moment_after(self.now.design, cohort, self.history.landmark[cases], through).events[move.index]
        found = risk.multipliers_ahead(np.arange(len(cases)), np.tile(bounds, len(more)))
        return found.reshape(*found.shape[:2], len(more), len(who))

    def _table(self, system: System) -> Float[Array, " entry"] | None:
        """Its entries do not depend on the cases; only how many there are does."""
        if not system.aged:
            return None
        span = self.now.design.span
        oldest = self.grid.times.max() - min(self.zeros[move.index].min() for move in system.aged)
        roots = np.arange(round_up(int(ENTRIES * max(oldest / span, 1) ** 0.5) + 1) + 1) / ENTRIES
        knots = []
        for hazard in (self.kernel.hazards[move.index] for move in system.aged):
            knots += hazard.baseline_breaks()
            if isinstance(jumps := hazard.baseline, Jumps) and len(jumps.times) <= MAX_JUMPS:
                knots += [*just_before(jumps.times), *just_before(just_before(jumps.times))]
        return np.union1d(span * roots**2, np.clip(knots, 0, None))

    def _states(self, system: System) -> Float[Array, "state case"]:
        past, landmark = self.history.past, self.history.landmark
        if not (system.states and past.follow_up.states):
            return np.ones((1, len(landmark)))
        now = past.follow_up.states.at(np.arange(len(landmark)), landmark)
        found = np.array([now == past.design.spec.states.index(state) for state in system.states])
        if not found.any(0).all():
            refuse(
                "tables=: the state at the landmark is not one that the model follows",
                past.cohort.ids[~found.any(0)],
                f"Those are {', '.join(map(repr, system.states))}.",
                "subject",
            )
        return found * 1.0
