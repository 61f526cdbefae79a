"""Discrete time: who is at risk in which period, and for how much of it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Float, Int

from jmjax.data.cohort import Cohort
from jmjax.data.events import EventDesign, clock_shift
from jmjax.data.expressions import Evaluator
from jmjax.data.follow_up import FollowUp
from jmjax.data.records import Records
from jmjax.data.risk_rows import PartPeriods, RiskRows
from jmjax.data.rows import Rows
from jmjax.data.tables import refuse
from jmjax.data.unseen import PeriodEnds
from jmjax.errors import DataError
from jmjax.kernels.arrays import Array
from jmjax.kernels.baselines.base import TIE
from jmjax.kernels.baselines.cox import Cox
from jmjax.kernels.baselines.discrete import Discrete
from jmjax.kernels.baselines.strata import unstratified
from jmjax.runtime import collectives, pooled

# How low a period's hazard may be under turns, as a share of it or in standard errors.
MOST_BIAS, MOST_ERRORS = 0.01, 0.5


def period_edges(design: EventDesign) -> Float[Array, " edge"]:
    """On the baseline's clock."""
    periods = unstratified(design.baseline)
    assert isinstance(periods, Discrete)
    return np.append(periods.origin, periods.ends)


def period_slack(design: EventDesign) -> float:
    """Within this of a period's end is at it."""
    return (len(design.turns or ()) + 1) * TIE * period_edges(design)[-1]


def period_ends(events: Iterable[EventDesign], cohort: Cohort, evaluator: Evaluator) -> dict[str, PeriodEnds]:
    """Of each `Interval` whose baseline rises in jumps."""
    found, rows = {}, Rows.of_subjects(cohort)
    for event in (event for event in events if event.spec.is_interval and event.baseline.stepped):
        reset, offset, shift = event.spec.clock == "reset", clock_shift(event.name, event.spec), None
        if not reset:
            shift = evaluator.number(offset, rows) if offset else np.zeros(len(cohort.ids))
        if isinstance(cox := unstratified(event.baseline), Cox):
            edges, slack = np.append(cox.origin, cox.times), TIE * cox.times[-1]
            found[event.name] = PeriodEnds(edges, shift, slack, scattered=True)
        else:
            found[event.name] = PeriodEnds(period_edges(event), shift, period_slack(event), scattered=reset)
    return found


def check_at_ends(risks: Iterable[RiskRows], ends: Mapping[str, PeriodEnds], records: Records) -> None:
    """Where a time is unseen, nothing says how much of a period anyone was at risk for."""
    names = [risk.design.name for risk in risks if risk.part_periods]
    for name, own in ends.items():
        if (spells := records.spells[name]).lower is None:
            continue
        seen = spells[spells.status & (spells.start < spells.stop)]
        bounds = [seen.stop, np.where(seen.lower > seen.start, seen.lower, seen.stop)]
        names += [name] * any((own.floor(seen.subject, time) + own.slack < time).any() for time in bounds)
    for name in names:
        raise DataError(
            f"{name!r} is recorded inside its periods, so its order with an event whose time is unseen is "
            "not that of discrete time. Record it at the periods' ends, or use baseline='piecewise'."
        )


def earlier_rivals(design: EventDesign) -> list[str]:
    """Those whose turn comes first."""
    turns = design.turns or (design.name,)
    return [name for name in turns[: turns.index(design.name)] if name in design.rivals]


@dataclass(frozen=True)
class _Placed:
    """Each piece's period. `end` is on the model's clock, and `shift` leads from that to the baseline's."""

    edges: Float[Array, " edge"]
    slack: float
    shift: Float[Array, " piece"]
    period: Int[Array, " piece"]
    end: Float[Array, " piece"]

    @classmethod
    def of(cls, risk: RiskRows) -> "_Placed":
        edges, slack, stop = period_edges(risk.design), period_slack(risk.design), risk.pieces.bounds[1]
        shift = risk.clock_shift(np.arange(len(stop)))
        period = np.searchsorted(edges[1:] + slack, stop + shift).clip(max=len(edges) - 2)
        return cls(edges, slack, shift, period, np.maximum(edges[period + 1] - shift, stop))


def in_periods(risk: RiskRows, follow_up: FollowUp, ids: Array, in_part: bool) -> RiskRows:
    """Pieces that reach a period's end just if the subject stood the event's chance in that period.

    Events inside a period are counted from those at risk for only part of it, so their time must count too.
    """
    design, pieces, placed = risk.design, risk.pieces, _Placed.of(risk)
    (start, stop), subject, end, slack = pieces.bounds, pieces.subject, placed.end, placed.slack
    # An event within a period is at its end, so nothing after it in that period counts.
    again, found = np.zeros(len(stop), bool), risk.ends_in_event
    if len(events := np.flatnonzero(pieces.event)) and design.spec.clock != "reset":
        last = events[(np.searchsorted(events, np.arange(len(stop))) - 1).clip(0)]
        again = (last < np.arange(len(stop))) & (subject[last] == subject) & (stop <= end[last] + slack)
    opens = pieces.window & ((np.diff(pieces.window * 1, prepend=0) > 0) | (np.diff(subject, prepend=-1) > 0))
    too_late = opens & (start + placed.shift + slack >= placed.edges[-1])
    if (wrong := too_late | (pieces.event & (again | (start + slack >= end)))).any():
        refuse(
            f"{design.name!r} happens twice in one period, or in one that ends before its risk starts,",
            ids[np.unique(subject[wrong])],
            "Use shorter periods, or a baseline in continuous time such as 'piecewise'.",
            "subject",
        )
    inside = found & (stop + slack < end)
    if design.spec.knots:
        inside |= opens & (start + placed.shift - slack > placed.edges[placed.period]) & ~_at_entry(risk)
    if design.switches and inside.any():
        refuse(
            f"{design.name!r} is recorded inside a period, but would read the latent state at its end,",
            ids[np.unique(subject[inside])],
            "Record it at the periods' ends, or use baseline='piecewise'.",
            "subject",
        )
    in_part &= collectives.anywhere(inside.any())
    stop = np.where(pieces.event if in_part else found, end, np.where(again, start, stop))
    forfeited = np.zeros(len(stop), bool)
    for rival in design.rivals:
        cut_short = _ended_by(risk, follow_up, rival) & ~found & (start < stop)
        if rival in earlier_rivals(design):
            stop, forfeited = np.where(cut_short, start, stop), forfeited | cut_short
        elif design.spec.knots:
            stop = np.where(cut_short, end, stop)
    moved = replace(risk, pieces=replace(pieces, bounds=np.stack([start, stop])))
    return _in_shares(moved, placed, pieces.bounds[1], forfeited) if in_part else moved


def periods_ended(risk: RiskRows) -> Int[Array, " piece"]:
    placed = _Placed.of(risk)
    edges = placed.edges[1:] - placed.slack / (len(risk.design.turns or ()) + 1) / 4
    return np.diff(np.searchsorted(edges, risk.pieces.bounds + placed.shift), axis=0)[0]


def check_room(risk: RiskRows, ids: Array) -> None:
    """A check finds what has happened at the ends of the periods since the last."""
    pieces, reached = risk.pieces, periods_ended(risk)
    room = np.bincount(pieces.closing, reached * (pieces.window & (pieces.level == 0)), len(reached))
    if (wrong := pieces.found > room).any():
        refuse(
            f"a check finds {risk.design.name!r} more often than periods have ended since the last",
            ids[np.unique(pieces.subject[wrong])],
            "It happens at most once a period, at the end. Use shorter periods, or baseline='piecewise'.",
            "subject",
        )


def _at_entry(risk: RiskRows) -> Bool[Array, " piece"]:
    """Each subject's first piece since their entry."""
    return np.arange(len(risk.early)) == (risk.groups.first + risk.before_entry)[risk.pieces.subject]


def _ended_by(risk: RiskRows, follow_up: FollowUp, rival: str) -> Bool[Array, " piece"]:
    spells, pieces = follow_up.outcomes[rival].spells, risk.pieces
    return np.isin(pieces.subject + 1j * pieces.bounds[1], (spells.subject + 1j * spells.stop)[spells.status])


def _in_shares(
    risk: RiskRows, placed: _Placed, recorded: Float[Array, " piece"], forfeited: Bool[Array, " piece"]
) -> RiskRows:
    """A *stay* is a run of pieces in one period, with the same covariates. `recorded` are their true ends."""
    pieces, (start, stop), width = risk.pieces, risk.pieces.bounds, np.diff(placed.edges)[placed.period]
    over = start + placed.shift + placed.slack >= placed.edges[-1]
    # A forfeited piece has no length, but belongs to the stay that it cancels.
    empty = (start == stop) & ~forfeited
    keys = [
        pieces.subject,
        placed.period,
        placed.shift,
        pieces.at_risk,
        pieces.window,
        risk.early,
        over,
        empty,
    ]
    if risk.changes.any():
        keys += list(risk.multipliers[risk.changes])
    last = np.append(np.diff(np.array(keys, float)).any(0), True)
    stay = np.cumsum(last) - last
    length, counted = np.bincount(stay, stop - start)[stay], last & (start < stop)
    bounds = np.stack([start, np.where(counted, placed.end, stop)])
    if risk.design.rivals:
        return replace(risk, part_periods=PartPeriods(bounds, (length / width).clip(max=1)))

    # To have an event "by the period's end" takes being watched until then, which nobody can know of them.
    # So it is placed between the nearest times at which anyone's stay ends: they would have been seen there.
    left = counted & pieces.at_risk & ~pieces.event & ~risk.early
    marks = np.union1d(placed.edges, pooled.distinct((stop + placed.shift)[left]))
    after = np.searchsorted(marks, recorded + placed.shift - placed.slack).clip(1, len(marks) - 1)
    began = stop - length
    lower, upper = np.maximum(marks[after - 1] - placed.shift, began), marks[after] - placed.shift
    length = np.where(pieces.event, upper - lower, length)
    # The time survived before that is a copy of the event's piece.
    chosen = np.repeat(np.arange(len(stop)), 1 + (pieces.event & (lower > began + placed.slack)))
    copy = np.append(np.diff(chosen) == 0, False)
    risk, share = (
        risk.of_pieces(chosen),
        np.where(copy, (lower - began)[chosen], length[chosen]) / width[chosen],
    )
    own = risk.pieces.bounds
    own = np.stack([np.where(np.roll(copy, 1), own[1], own[0]), own[1]])
    return replace(
        risk,
        pieces=replace(risk.pieces, bounds=own, event=risk.pieces.event & ~copy),
        part_periods=PartPeriods(bounds[:, chosen], share.clip(max=1)),
    )


def check_turns(risk: RiskRows, follow_up: FollowUp) -> None:
    """Under turns, whoever has an event is taken as watched to its period's end. Some would not have been."""
    if not (risk.part_periods and risk.design.rivals):
        return
    placed, pieces, name = _Placed.of(risk), risk.pieces, risk.design.name
    spells, periods = follow_up.outcomes[name].spells, len(placed.edges) - 1
    each = (follow_up.outcomes[other].spells for other in (name, *risk.design.rivals))
    keys = np.concatenate([(own.subject + 1j * own.stop)[own.status] for own in each])
    spells = spells[np.isin(spells.subject + 1j * spells.stop, keys)]
    # The piece in which each of those rows stops.
    piece = np.searchsorted(pieces.subject + 1j * pieces.bounds[0], spells.subject + 1j * spells.stop) - 1
    period, rest = placed.period[piece], (placed.end[piece] - spells.stop).clip(0)
    (start, stop), watched = pieces.bounds, pieces.at_risk & ~risk.early

    def summed(among: Int[Array, " row"], values: Array) -> Float[Array, " period"]:
        return collectives.total(np.bincount(among, values, periods))

    exposure = summed(placed.period, (stop - start) * watched) + 1e-300
    left = watched & (risk.part_periods.bounds[1] > stop + placed.slack)
    rate = summed(placed.period, left) / exposure
    bias = summed(period, rest * -np.expm1(-rate[period] * rest / 2)) / exposure
    errors = bias * np.sqrt(summed(period, spells.status))
    for k in np.flatnonzero((bias > MOST_BIAS) & (errors > MOST_ERRORS)):
        raise DataError(
            f"{name!r} and {risk.design.rivals[0]!r} take turns at each period's end, which cannot be "
            f"estimated from {placed.edges[k]:g} to {placed.edges[k + 1]:g}: too many have an event inside "
            "that period, while others are censored or change covariates there. Give more knots= in it, or "
            "use baseline='piecewise'."
        )
