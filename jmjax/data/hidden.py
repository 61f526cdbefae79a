"""Follow-up in the pairs of cells over which `kernels.hidden` sums out the paths that were not seen."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jmjax.data.atoms import Atom
from jmjax.data.cohort import Cohort
from jmjax.data.follow_up import FollowUp, Outcome
from jmjax.data.periods import periods_ended
from jmjax.data.pieces import Pieces
from jmjax.data.ragged import Groups, pad
from jmjax.data.risk_rows import RiskRows
from jmjax.data.spells import Spells, Steps, Timed
from jmjax.data.tables import refuse
from jmjax.data.watched import Watched
from jmjax.errors import DataError
from jmjax.kernels.arrays import Array
from jmjax.kernels.baselines.base import TIE
from jmjax.kernels.baselines.cox import Cox
from jmjax.kernels.baselines.strata import unstratified
from jmjax.kernels.hazards import EventData
from jmjax.kernels.hidden import HiddenData, InSystem
from jmjax.kernels.hidden_steps import Chances, Filter, Sightings
from jmjax.kernels.systems import Move
from jmjax.runtime import collectives
from jmjax.runtime.memory import require
from jmjax.spec.model import ModelSpec
from jmjax.spec.switching import count_copies

# A stretch of this share of follow-up has as many pairs as one between checks.
LONG = 0.25
# Cells x cohorts x states x counts, for one subject.
MOST_WORK = 2**22
# What one event takes in one cell, and how many cells are tried at once.
CELL_BYTES, CELLS_AT_ONCE = 200, 2**18

# `read_risk` of the event at this place, with its cohort, follow-up and recounted cohorts.
ReadRisk = Callable[[int, Cohort, FollowUp, Iterable[Cohort]], RiskRows]


class PathFineness(NamedTuple):
    """Its last two fields give the other rules that check it, in its shapes."""

    # Between two checks.
    pairs: int = 2
    # The levels of a count beyond twice the most that anyone is seen to have.
    spare_levels: int = 8
    # With every other pair of no length.
    rough: bool = False
    # With a lower level standing for the highest ones.
    capped: bool = False


@dataclass(frozen=True)
class _Cells:
    """One event's."""

    risk: RiskRows
    unseen: Bool[Array, " pair"] | None
    # As in `InSystem`, but for each of the pieces that the cells were cut from.
    varying: tuple[int, ...]
    variants: Float[Array, "variant varying piece"]
    piece: Int[Array, " cell"]


@dataclass(frozen=True)
class Hidden:
    filter: Filter
    fineness: PathFineness
    # As in `read_risk`.
    complete: bool
    # In it, hidden counts are 0, and clocks are reset only by what was seen.
    cohort: Cohort
    pairs: Spells
    before_entry: Int[Array, " subject"]
    first: Float[Array, "state subject"]
    # With no axis for subjects: each pair is one subject's.
    sightings: Sightings
    # By place among the model's events.
    events: dict[int, _Cells]
    # Of each subject, for latent states and fates.
    copies: int

    @classmethod
    def of(
        cls,
        spec: ModelSpec,
        cohort: Cohort,
        follow_up: FollowUp,
        span: float,
        read: ReadRisk,
        fineness: PathFineness,
        complete: bool,
        ends: Array = None,
    ) -> "Hidden":
        """With latent states, each of `ends`, which are `subject + 1j * time`, ends a pair of its own."""
        watched, count = Watched(spec, follow_up), len(cohort.ids)
        system, origin = watched.system, np.full(count, follow_up.origin, float)
        cohort = replace(cohort, happened=cohort.happened | watched.happened())
        outcomes = {
            name: Outcome.of_rows(Spells(rows.subject, rows.start, rows.stop, rows.subject < 0), origin)
            for name, rows in watched.rows.items()
        }
        throughout = FollowUp(follow_up.outcomes | outcomes, follow_up.origin, origin, follow_up.end)
        most = 2 * watched.most_counted() + fineness.spare_levels
        levels = (*system.levels(4 * -(-most // 4)), *watched.tally_levels())
        risks = [read(move.index, cohort, throughout, ()) for move in system.events]
        pairs = _pairs(watched, risks, fineness, span, ends)
        groups = Groups.of(pairs.subject, count)
        early = (pairs.stop <= follow_up.entry[pairs.subject]) & watched.selected[pairs.subject]
        before_entry = groups.sum(early * 1.0).astype(int)
        hidden = cls(
            Filter(system, levels),
            fineness,
            complete,
            cohort,
            pairs,
            before_entry,
            watched.first(),
            watched.sightings(pairs, alive=not complete),
            {},
            1 if ends is None else count_copies(spec.latent, spec.events),
        )
        hidden._check_work()
        for move, risk in zip(system.events, risks, strict=True):
            counts = [system.counted[k].name for k in move.reads]
            varying = [k for k, atom in enumerate(risk.atoms) if _reads(atom, counts)]
            recounted = _recounted(cohort, hidden.filter, fineness.capped, move)
            each = read(move.index, cohort, throughout, recounted).recounted if varying else ()
            variants = [own[varying] for own in each]
            rows = watched.rows[move.name]
            cells, piece = _in_cells(risk, rows, pairs, before_entry)
            unseen = rows.room_in(pairs) > 0 if watched.may_be_unseen(move) else None
            hidden.events[move.index] = _Cells(cells, unseen, tuple(varying), np.array(variants), piece)
        return hidden

    @cached_property
    def groups(self) -> Groups:
        return Groups.of(self.pairs.subject, len(self.before_entry))

    @cached_property
    def _bounds(self) -> Float[Array, "2 cell"]:
        return _cell_bounds(self.pairs)

    def work(self, cells: int) -> int:
        """The numbers in one subject's `Mass`, over all of so many cells."""
        cohorts = 1 + cells * bool(self.filter.system.aged)
        return cells * cohorts * self.copies * len(self.first) * math.prod(self.filter.levels)

    def _check_work(self) -> None:
        cells = 2 * int(collectives.greatest(self.groups.count))
        if self.work(cells) > MOST_WORK:
            raise DataError(
                f"One subject's unseen path would take {cells:,} steps of {self.work(cells) // cells:,} "
                f"states, counts and clocks, and the limit is {MOST_WORK:,} in all. Leave out clock='reset' "
                "or count(), or use fewer checks."
            )
        need = CELL_BYTES * 2 * len(self.pairs.subject) * len(self.filter.system.events)
        require(need, "Laying out the unseen paths", "Fit fewer subjects.")

    def gather(
        self, who: Int[Array, " lane"], own: Bool[Array, " lane"], size: int, events: list[EventData]
    ) -> tuple[HiddenData, list[EventData]]:
        """The `events` of the system have `size` cells each."""
        rows, real, seen = self._lanes(who, own, size // 2)
        cells, events = _halves(rows), list(events)
        for index, each in self.events.items():
            flags = each.risk.pieces.event[cells] * real.repeat(2, 0) * own * 1.0
            events[index] = InSystem(
                **vars(replace(events[index], events=flags)),
                unseen=None if each.unseen is None else each.unseen[rows] * 1.0,
                timed=not each.risk.design.spec.is_panel,
                varying=each.varying,
                variants=each.variants[:, :, each.piece[cells]] if each.varying else None,
            )
        bounds = np.where(real.repeat(2, 0), self._bounds[:, cells], self.pairs.start[self.groups.first[who]])
        return HiddenData(self.filter, bounds, self.first[:, who], seen), events

    def _lanes(self, who: Array, own: Array, size: int) -> tuple[Array, Array, Sightings]:
        rows, real = pad(
            self.groups.first[who], np.where(own, self.groups.count[who], self.before_entry[who]), size
        )
        seen = self.sightings
        states, *tallies = (np.moveaxis(each[rows], 1, 2) for each in (seen.states, *seen.tallies))
        tallies = [each * real[:, None] for each in tallies]
        return (
            rows,
            real,
            Sightings(np.where(real[:, None], states, 1.0), seen.placed[rows] * real, (*tallies,)),
        )

    def check_possible(self) -> None:
        """By the filter itself, with a hazard wherever an event can happen, and no clocks or counts."""
        system, counted = self.filter.system, len(self.filter.system.counted)
        plain = Filter(system, (2,) * counted + self.filter.levels[counted:])
        possible = {index: _can_happen(own.risk) for index, own in self.events.items()}
        order, ones = np.argsort(self.groups.count), (1,) * (2 + len(plain.levels))
        lost = np.full(len(order), np.nan)

        def chances(move: Move, rows: Int[Array, " lane"], real: Bool[Array, " lane"]) -> Chances:
            own, cells = self.events[move.index], _halves(rows[None])
            hazard = (possible[move.index][cells] * real / 4).reshape(2, *ones, -1)
            unseen = None if own.unseen is None else own.unseen[rows]
            return Chances(
                hazard,
                None if own.risk.design.spec.is_panel else 1.0,
                own.risk.pieces.event[cells[1]] * real * 1.0,
                unseen,
            )

        for who in np.array_split(order, min(len(self.pairs.subject) // CELLS_AT_ONCE + 1, len(order))):
            rows, real, seen = self._lanes(who, who >= 0, self.groups.count[who].max())
            mass = plain.first(self.first[:, who], 0)
            for k in range(len(rows)):
                now = Sightings(seen.states[k], seen.placed[k], tuple(own[k] for own in seen.tallies))
                mass = 1.0 * (
                    plain.step(mass, [chances(m, rows[k], real[k]) for m in system.events], now, 0) > 0
                )
                gone = ~mass.reshape(-1, len(who)).any(0) & np.isnan(lost[who])
                lost[who[gone]] = self.pairs.stop[rows[k, gone]]
        if (impossible := ~np.isnan(lost)).any():
            in_periods = any(move.turn is not None for move in system.events)
            refuse(
                f"subjects: no path of events gives what was seen, as by time {lost[impossible][0]:g},",
                self.cohort.ids[impossible],
                "Correct the data, or add a transition."
                + " A discrete event happens only at a period's end, which has room for one transition."
                * in_periods,
                "subject",
            )

    def by_cohort(self, cohort: Cohort) -> tuple[Groups, Cohort]:
        """A copy of each subject for each of the filter's cohorts, with its clock reset in mid-cell."""
        count = 2 * self.groups.count + 1
        owner, cell = Groups(2 * self.groups.first, count).rows_of(np.arange(len(count)))
        copies, reset = cohort.take(owner), np.flatnonzero(np.diff(owner, append=-1) == 0)
        times, happened = self._bounds[:, cell[reset]].mean(0), dict(copies.happened)
        for key in (f"since({move.name})" for move in self.filter.system.aged):
            seen = happened[key]
            last = np.full(len(owner), np.inf)
            last[reset] = times
            seen = seen[seen.start < last[seen.subject]]
            steps = zip((seen.subject, seen.start, seen.value), (reset, times, times), strict=True)
            happened[key] = Steps(*map(np.concatenate, steps)).in_order()
        return Groups(np.cumsum(count) - count, count), replace(copies, happened=happened)


def _can_happen(risk: RiskRows) -> Bool[Array, " cell"]:
    pieces = risk.pieces
    room = (
        periods_ended(risk) if risk.design.spec.baseline == "discrete" else np.diff(pieces.bounds, axis=0)[0]
    )
    return pieces.at_risk & (room > 0)


def _reads(atom: Atom, counts: list[str]) -> bool:
    calls = (call for factor, _ in atom.own.covariates for call in factor.calls("count"))
    return any(call.arguments[0].name in counts for call in calls)


def _recounted(cohort: Cohort, filter: Filter, capped: bool, move: Move) -> Iterator[Cohort]:
    """One for each combination of the hidden counts that this event reads."""
    each = []
    for k in move.reads:
        name, size = filter.system.counted[k].name, filter.levels[k]
        counts = np.arange(size, dtype=float).clip(max=size * 3 // 4 - 1 if capped and size > 2 else size)
        each.append([(f"count({name})", Steps.steady(np.full(len(cohort.ids), n))) for n in counts])
    for steps in itertools.product(*each):
        yield replace(cohort, happened=cohort.happened | dict(steps))


def _halves(pairs: Int[Array, "pair lane"]) -> Int[Array, "cell lane"]:
    return 2 * pairs.repeat(2, 0) + np.arange(2 * len(pairs))[:, None] % 2


def _cell_bounds(pairs: Spells) -> Float[Array, "2 cell"]:
    edges = np.stack([pairs.start, (pairs.start + pairs.stop) / 2, pairs.stop], 1)
    return np.stack([edges[:, :2].ravel(), edges[:, 1:].ravel()])


def _between(keys: Array) -> Spells:
    """From each time to the subject's next. Complex numbers sort by subject, then time."""
    same = np.flatnonzero(np.diff(keys.real) == 0)
    return Spells(keys.real[same].astype(int), keys.imag[same], keys.imag[same + 1], same < 0)


def _pairs(
    watched: Watched, risks: list[RiskRows], fineness: PathFineness, span: float, ends: Array
) -> Spells:
    """Even steps between the times at which something is seen, cut again where a hazard is not smooth."""
    marks, rows = np.unique(watched.marks()), list(watched.rows.values())
    tied = marks[:0]
    if ends is not None:
        ends = np.sort(ends[ends.imag >= watched.follow_up.origin])
        marks = np.union1d(marks, ends)
        tied = ends[(np.diff(ends, prepend=-1) == 0) | (ends.imag == watched.follow_up.origin)]
    stretches = _between(marks)
    length, room = stretches.stop - stretches.start, np.max([own.room_in(stretches) for own in rows], 0)
    # Latent states may switch anywhere.
    hiding = np.maximum(room, ends is not None)
    count = np.ceil(fineness.pairs * np.maximum(length / (LONG * span), hiding) - 1e-9).astype(int).clip(1)
    early = late = hiding < 0
    if any(risk.has_pole for risk in risks):
        # A hazard may have a pole where its clock starts, which for a hidden clock is just before an event.
        zeros, reads = watched.poles()
        early, late = (
            np.isin(stretches.subject + 1j * time, keys) & (hiding > 0)
            for time, keys in ((stretches.start, zeros), (stretches.stop, reads))
        )
        count *= 1 + (early | late)
    row, step = Groups(0 * count + 1, count - 1).rows_of(np.arange(len(count)))
    share = (step - step % 2 * fineness.rough) / count[row]
    share = 1 - (1 - share ** (1 + early[row])) ** (1 + late[row])
    steps = stretches.subject[row] + 1j * (stretches.start[row] + length[row] * share)
    cuts = np.unique(
        np.concatenate([marks, *((r.pieces.subject + 1j * r.pieces.bounds).ravel() for r in risks)])
    )
    cuts = np.union1d(cuts, jumps := np.concatenate([_jumps(r, stretches[room > 0]) for r in risks]))
    if watched.system.aged:
        # A clock that is reset at a jump starts just then.
        cuts = np.union1d(cuts, jumps - 8j * TIE * span)
    alone = cuts[np.bincount(cuts.real.astype(int))[cuts.real.astype(int)] == 1]
    return _between(np.sort(np.concatenate([cuts, steps, alone, tied])))


def _jumps(risk: RiskRows, stretches: Spells) -> Array:
    """A Cox baseline's, in these stretches. Each needs a pair of its own, since their order matters there."""
    if not isinstance(cox := unstratified(risk.design.baseline), Cox):
        return np.zeros(0)
    pieces, piece = risk.pieces, np.flatnonzero(risk.pieces.at_risk)
    shift = risk.clock_shift(piece)
    first, last = np.searchsorted(cox.times, pieces.bounds[:, piece] + shift)
    require(
        CELL_BYTES * int((last - first).sum()),
        "Following unseen paths past each jump",
        "Use baseline='pspline'.",
    )
    row, jump = Groups(first, last - first).rows_of(np.arange(len(piece)))
    subject, time = pieces.subject[piece[row]], cox.times[jump] - shift[row]
    return (subject + 1j * time)[stretches.covers(subject, time)]


def _in_cells(
    risk: RiskRows, rows: Spells, pairs: Spells, before_entry: Int[Array, " subject"]
) -> tuple[RiskRows, Int[Array, " cell"]]:
    """With the piece that each cell is of. Outside the pieces, cells have no length."""
    subject, bounds = pairs.subject.repeat(2), _cell_bounds(pairs)
    piece = Timed(risk.pieces.subject, risk.pieces.bounds[0]).latest(pairs.subject, pairs.start)
    piece = np.maximum(piece, risk.groups.first[pairs.subject]).repeat(2)
    cells, event = risk.of_pieces(piece), np.zeros(len(subject), bool)
    event[2 * pairs.ending(rows.subject[rows.status], rows.stop[rows.status]) + 1] = True
    own: Pieces = replace(cells.pieces, bounds=bounds.clip(*cells.pieces.bounds), event=event)
    return replace(cells, pieces=own, before_entry=2 * before_entry), piece
