"""Events known only to lie in an interval, when other risks depend on their time.

The likelihood is then an integral over that time. Each node of a rule over it is an *alternative*: a copy of
the subject, to whom the event happened exactly then.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Bool, Float, Int

from jmjax.data.ragged import Groups
from jmjax.data.records import Records
from jmjax.data.spells import Timed
from jmjax.errors import DataError
from jmjax.kernels.arrays import Array
from jmjax.spec.model import ModelSpec
from jmjax.spec.processes import depth, has_unseen_time

# Subjects, and a time for each.
Cuts: TypeAlias = list[tuple[Array, Array]]
MAX_ALTERNATIVES = 50_000_000
# Nodes are even in this root of the distance to a pole of a hazard.
GRADING = 3


@dataclass(frozen=True)
class PeriodEnds:
    """Of an event in discrete time, which can happen only then; or the jumps of a Cox baseline."""

    # On the baseline's clock, from the first period's start, and what each subject adds to reach that clock.
    # A clock that is reset has no shift until the time of that is placed.
    edges: Float[Array, " edge"]
    shift: Float[Array, " subject"] | None
    slack: float
    # Whether part of a period has its share of the chance.
    in_part: bool = False
    # Whether checks fall anywhere among the edges, and so find only what has happened at those before.
    scattered: bool = False

    def floor(self, subject: Int[Array, " query"], time: Float[Array, " query"]) -> Float[Array, " query"]:
        """The last edge by each time. Empty times stay so."""
        if self.scattered or self.shift is None:
            return time
        edge = np.searchsorted(self.edges, time + self.shift[subject] + self.slack, "right") - 1
        return np.minimum(self.edges[edge.clip(0)] - self.shift[subject], time)

    def between(
        self, shift: Float[Array, " row"], lower: Array, upper: Array, seen: Bool[Array, " row"]
    ) -> tuple[Int[Array, " place"], Float[Array, " place"], Float[Array, " place"]]:
        """Each place's row, time and weight. An event `seen` inside a period may have been in that one."""
        last, inside = len(self.edges) - 1, seen & (not self.scattered)
        first = np.searchsorted(self.edges, lower + shift + self.slack, "right").clip(1)
        final = np.searchsorted(self.edges, upper + shift + np.where(inside, -1, 1) * self.slack) - ~inside
        count = (final.clip(max=last) + 1 - first).clip(0) * (lower < upper)
        row, edge = Groups(first, count).rows_of(np.arange(len(shift)))
        start, stop = self.edges[edge - 1] - shift[row], self.edges[edge] - shift[row]
        time = np.where(stop + self.slack < upper[row], stop, upper[row])
        share = (time - np.maximum(start, lower[row])) / (stop - start)
        return row, time, share if self.in_part else np.ones(len(row))


class Fineness(NamedTuple):
    """Of alternatives. Its last two fields give the other rules that check it, in its shapes."""

    # Gauss-Legendre nodes in each stretch of time.
    nodes: int
    # Sobol's points for `data.between_checks`, a power of two.
    points: int = 64
    # With fewer of the nodes in use.
    rough: bool = False
    # With this later run of the points.
    block: int = 0


@dataclass(frozen=True)
class UnseenRule:
    """Nodes in each stretch over which the likelihood is smooth in the unseen time."""

    fineness: Fineness
    # Whether a hazard may have a pole where its clock starts.
    singular: bool = False
    # When some hazard is not smooth, and the same on the clock of each transition that resets it.
    cuts: Sequence[tuple[Array, Array]] = ()
    knots: Mapping[str, Sequence[float]] = field(default_factory=dict)
    ends: Mapping[str, PeriodEnds] = field(default_factory=dict)
    # Whose likelihood will not be read, so that their events between checks need not be placed.
    unread: Bool[Array, " subject"] | None = None


def unseen_events(spec: ModelSpec) -> list[str]:
    return [name for name in spec.events if has_unseen_time(name, spec.events)]


def place_unseen(
    spec: ModelSpec, records: Records, origin: float, rule: UnseenRule, events: Sequence[str] = ()
) -> tuple[Int[Array, " alternative"], Float[Array, " alternative"], Records]:
    """Whose each alternative is, its log weight, and its records. Some may contradict themselves.

    `events` are by default the unseen ones.
    """
    subjects = len(records.entry)
    who, log_weights = np.arange(subjects), np.zeros(subjects)
    together: dict[object, list[str]] = {}
    for name in sorted(events or unseen_events(spec), key=lambda name: depth(spec.events[name], spec.events)):
        together.setdefault(spec.events[name].parsed.response, []).append(name)
    for names in together.values():
        own = records.spells[names[0]]
        # It may have happened, unseen, after its last check, unless it would have barred a later event.
        lower, upper = np.asarray(own.lower), np.where(own.status, own.stop, records.last)
        if ends := rule.ends.get(names[0]):
            shift = -_entered(spec, records, origin, names[0]) if ends.shift is None else ends.shift[who]
            parent, times, weights = ends.between(shift, lower, upper, own.status)
            if spec.events[names[0]].baseline == "cox":
                # A new subject's window may hold no jump.
                bare = own.status & (lower < upper) & (np.bincount(parent, minlength=len(who)) == 0)
                parent, times = (
                    np.append(parent, np.flatnonzero(bare)),
                    np.append(times, (lower + upper)[bare] / 2),
                )
                weights = np.ones(len(parent))
        else:
            zeros, reads, knots = _reset_clocks(spec, records, origin, names, rule)
            rough = [Timed(*pair).in_order().take(who, subjects) for pair in rule.cuts] + knots
            parent, start, stop = _stretches(records, lower, upper, rough)
            if len(parent) * rule.fineness.nodes > MAX_ALTERNATIVES:
                raise DataError(
                    f"The unseen times need over {MAX_ALTERNATIVES:,} nodes in all. Fit fewer subjects."
                )
            if rule.singular:
                parent, times, weights = _graded(parent, start, stop, zeros, reads, rule)
            else:
                times, weights = _gauss(start, stop, rule)
            parent = np.repeat(parent, rule.fineness.nodes)
        as_is = np.flatnonzero(~own.status | (lower == upper))
        parent = np.append(as_is, parent)
        time, weight = np.append(upper[as_is], times), np.append(np.ones(len(as_is)), weights)
        status = np.append(own.status[as_is], np.ones(len(parent) - len(as_is), bool))
        order = np.argsort(parent, kind="stable")
        parent, records = parent[order], records.take(parent[order])
        who, log_weights = who[parent], log_weights[parent] + np.log(weight[order])
        placed = replace(records.spells[names[0]], stop=time[order], status=status[order], lower=None)
        records = replace(records, spells=records.spells | dict.fromkeys(names, placed))
    return who, log_weights, records


def _entered(spec: ModelSpec, records: Records, origin: float, name: str) -> Float[Array, " subject"]:
    """When each subject came to the state that this transition leaves, if they did."""
    state, count = (spec.events[name].transition or ("",))[0], len(records.entry)
    stated = records.stated[records.stated.value == spec.states.index(state)]
    time = np.full(count, origin if state == spec.states[0] else np.inf)
    np.minimum.at(time, stated.subject, stated.start)
    for other in (other for other, e in spec.events.items() if e.transition and e.transition[1] == state):
        time = np.minimum(time, records.spells[other].first_event(count))
    return time


def _reset_clocks(
    spec: ModelSpec, records: Records, origin: float, names: list[str], rule: UnseenRule
) -> tuple[Timed, Timed, list[Timed]]:
    """When clocks that run up to the unseen time began, and when those that begin at it are read.

    With these come the unseen times that would put either kind of clock at a knot.
    """
    moves = {name: event.transition for name, event in spec.events.items() if event.transition}
    before, after = ({moves[name][end] for name in names if name in moves} for end in (0, 1))
    everyone = np.arange(len(records.entry))
    zeros, reads, knots = [Timed(everyone, np.zeros(len(everyone)))], [], []
    for name, times in rule.knots.items():
        state, own = moves[name][0], records.spells[name]
        if state in before:
            entering = [records.spells[other] for other, move in moves.items() if move[1] == state]
            began = [Timed(each.subject, each.stop)[each.status] for each in entering]
            began += [Timed(everyone, np.full(len(everyone), origin))] * (state == spec.states[0])
            knots += [replace(each, start=each.start + knot) for each in began for knot in times]
            zeros += began
        if state in after:
            ends = [Timed(own.subject, end) for end in (own.stop, own.lower) if end is not None]
            ends += [] if records.prevalent is None else [Timed(everyone, records.entry)[records.prevalent]]
            knots += [replace(each, start=each.start - knot) for each in ends for knot in times]
            reads += ends
    return _joined(zeros), _joined(reads), knots


def _joined(parts: list[Timed]) -> Timed:
    subject = np.concatenate([np.zeros(0, int), *(part.subject for part in parts)])
    return Timed(subject, np.concatenate([[], *(part.start for part in parts)])).in_order()


def _gauss(start: Array, stop: Array, rule: UnseenRule) -> tuple[Array, Array]:
    """A rough rule's spare nodes have next to no weight."""
    spare = rule.fineness.nodes // 4 * rule.fineness.rough
    x, weights = np.polynomial.legendre.leggauss(rule.fineness.nodes - spare)
    x, weights = np.append(x, np.zeros(spare)), np.append(weights, np.full(spare, 1e-100))
    return start[:, None] + np.outer(stop - start, x + 1) / 2, np.outer(abs(stop - start), weights) / 2


def _graded(
    parent: Int[Array, " stretch"], start: Array, stop: Array, zeros: Timed, reads: Timed, rule: UnseenRule
) -> tuple[Int[Array, " part"], Float[Array, "part node"], Float[Array, "part node"]]:
    """Nodes crowd towards the nearer pole. A stretch with one close to each end is halved."""
    following = reads.latest(parent, stop, "left") + 1
    left = zeros.start[zeros.latest(parent, start)]
    right = np.where(
        np.append(reads.subject, -1)[following] == parent, np.append(reads.start, 0)[following], np.inf
    )
    both = np.maximum(start - left, right - stop) < (stop - start) / 4
    middle = np.where(both, (start + stop) / 2, stop)
    parent, left, right = (np.append(each, each[both]) for each in (parent, left, right))
    start, stop = np.append(start, middle[both]), np.append(middle, stop[both])
    pole = np.where(start - left <= right - stop, left, right)
    first, last = abs(np.stack([start, stop]) - pole) ** (1 / GRADING)
    roots, weights = _gauss(first, last, rule)
    times = pole[:, None] + np.where(pole == left, 1, -1)[:, None] * roots**GRADING
    return parent, times, weights * GRADING * roots ** (GRADING - 1)


def _stretches(
    records: Records, lower: Float[Array, " subject"], upper: Float[Array, " subject"], rough: list[Timed]
) -> tuple[Int[Array, " stretch"], Float[Array, " stretch"], Float[Array, " stretch"]]:
    """Each interval, cut where a hazard is not smooth and where any other event's record says something."""
    cuts = [(each.subject, each.start) for each in rough]
    for spells in records.spells.values():
        cuts += [
            (spells.subject, time) for time in (spells.start, spells.stop, spells.lower) if time is not None
        ]
    subject, time = map(np.concatenate, zip(*cuts, strict=True))
    inside, everyone = (lower[subject] < time) & (time < upper[subject]), np.arange(len(lower))
    # Complex numbers sort by subject, then time.
    keys = np.unique(
        np.concatenate([everyone + 1j * lower, everyone + 1j * upper, (subject + 1j * time)[inside]])
    )
    same = np.diff(keys.real) == 0
    return keys.real[1:][same].astype(int), keys.imag[:-1][same], keys.imag[1:][same]
