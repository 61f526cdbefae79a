"""The pieces of time that a model with latent states shares between all its markers and events."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int

from jmjax.data.cohort import Cohort
from jmjax.data.follow_up import FollowUp
from jmjax.data.hidden import Hidden
from jmjax.data.markers import MarkerVisits
from jmjax.data.ragged import Groups, pad
from jmjax.data.risk_rows import RiskRows
from jmjax.data.spells import Timed
from jmjax.data.stacks import Markers
from jmjax.data.tables import refuse
from jmjax.kernels.arrays import Array
from jmjax.kernels.hazards import EventData

# No piece at risk is longer than the fitted follow-up over this.
PIECES_IN_SPAN = 6

Risks = Sequence[RiskRows]


@dataclass(frozen=True)
class Timeline:
    """Pieces from the origin on, without gaps. Each visit ends its own, so some have no length."""

    subject: Int[Array, " piece"]
    bounds: Float[Array, "2 piece"]
    # The row of the cohort's visits that ends each, or -1.
    visit: Int[Array, " piece"]
    groups: Groups
    before_entry: Int[Array, " subject"]

    @classmethod
    def of(
        cls,
        cohort: Cohort,
        follow_up: FollowUp,
        markers: Markers,
        events: Risks,
        span: float,
        marks: Timed | None,
    ) -> "Timeline":
        """`marks` are further times at which a piece must end."""
        origin, count = follow_up.origin, len(cohort.ids)
        visits, seen = _visits(cohort, origin, markers, events)
        cuts = [np.arange(count) + 1j * origin]
        cuts += [] if marks is None else [marks.subject + 1j * marks.start]
        for pieces in (risk.pieces for risk in events):
            cuts += [pieces.subject + 1j * edge for edge in pieces.bounds]
        others = np.setdiff1d(np.concatenate(cuts), seen)
        others = others[others.imag >= origin]
        if events:
            others = np.append(others, _halts(np.union1d(seen, others), span / PIECES_IN_SPAN))
        keys = np.append(seen, others)
        order = np.argsort(keys, stable=True)
        subject, stop = keys.real[order].astype(int), keys.imag[order]
        start = np.where(np.diff(subject, prepend=-1) != 0, origin, np.roll(stop, 1))
        early = np.bincount(subject[stop <= follow_up.entry[subject]], minlength=count)
        visit = np.append(visits, np.full(len(others), -1))[order]
        return cls(subject, np.stack([start, stop]), visit, Groups.of(subject, count), early)

    @classmethod
    def on_path(
        cls, hidden: Hidden, cohort: Cohort, origin: float, markers: Markers, events: Risks
    ) -> "Timeline":
        """Its pieces are the pairs of cells. Any before the origin have no length."""
        (visits, seen), pairs = _visits(cohort, origin, markers, events), hidden.pairs
        visit, ties = np.full(len(pairs.stop), -1), np.arange(len(seen)) - np.searchsorted(seen, seen)
        visit[pairs.ending(seen.real, seen.imag) + ties] = visits
        bounds = np.maximum(np.stack([pairs.start, pairs.stop]), origin)
        return cls(pairs.subject, bounds, visit, hidden.groups, hidden.before_entry)

    def needed(self, who: Int[Array, " lane"], own: Bool[Array, " lane"]) -> Int[Array, " lane"]:
        return np.where(own, self.groups.count[who], self.before_entry[who])

    def from_end(self, who: Int[Array, " lane"], times: Float[Array, "time lane"]) -> Int[Array, "time lane"]:
        """The last piece to have ended by each time, counted back from -1."""
        first = self.groups.first[who]
        piece = np.maximum(Timed(self.subject, self.bounds[1]).latest(who, times), first)
        return piece - first - self.groups.count[who]

    def lanes(self, who: Int[Array, " lane"], own: Bool[Array, " lane"], size: int) -> "Lanes":
        return Lanes(self, who, own, *pad(self.groups.first[who], self.needed(who, own), size))


def timed_visits(cohort: Cohort, markers: Markers) -> tuple[Int[Array, " visit"], Array]:
    """Those of any of these markers. Complex numbers hold their subjects and times, and sort so."""
    visits = np.unique(np.concatenate([marker.visit for marker in markers]))
    return visits, cohort.subject[visits] + 1j * cohort.time[visits]


def _visits(cohort: Cohort, origin: float, markers: Markers, events: Risks) -> tuple[Array, Array]:
    """As `timed_visits`, if the states can be followed through them and the events."""
    visits, seen = timed_visits(cohort, markers)
    if (early := seen.imag < origin).any():
        refuse(
            f"visits: {cohort.clock!r} is before the origin, {origin:g}, where the latent states begin,",
            cohort.ids_at(visits[early]),
            "Give an earlier origin=, or leave those visits out.",
        )
    for risk in (risk for risk in events if risk.design.spec.cure):
        _check_watched(risk, cohort)
    return visits, seen


def _check_watched(risk: RiskRows, cohort: Cohort) -> None:
    """Being free of it after a gap is a condition, whose chance would depend on the whole path of states."""
    pieces = risk.pieces
    resumes = pieces.at_risk[1:] & ~pieces.at_risk[:-1] & ~pieces.is_last[:-1]
    if risk.restarts is not None and risk.design.spec.transition:
        resumes &= ~risk.restarts[1:]
    if resumes.any():
        refuse(
            f"{risk.design.name!r} has cure= beside latent_states=, but is not watched from the origin on",
            cohort.ids[np.unique(pieces.subject[1:][resumes])],
            "Only a terminal event can then have delayed entry, and its rows may leave no gaps.",
            "subject",
        )


def _halts(keys: Array, longest: float) -> Array:
    """Even cuts in the gaps that are longer."""
    gaps = np.diff(keys.imag) * (np.diff(keys.real) == 0)
    parts = np.ceil(gaps / longest - 1e-6).clip(1).astype(int)
    gap, step = Groups(0 * parts + 1, parts - 1).rows_of(np.arange(len(gaps)))
    return keys[gap] + 1j * gaps[gap] * step / parts[gap]


@dataclass(frozen=True)
class Lanes:
    """One batch's pieces. Padding comes first, and has no length."""

    timeline: Timeline
    who: Int[Array, " lane"]
    # False for the divisor of a delayed entry, which has no visits and no events.
    own: Bool[Array, " lane"]
    rows: Int[Array, "piece lane"]
    real: Bool[Array, "piece lane"]

    @property
    def bounds(self) -> Float[Array, "2 piece lane"]:
        start, stop = self.timeline.bounds[:, self.rows]
        return np.stack([start, np.where(self.real, stop, start)])

    def visits(self, marker: MarkerVisits) -> tuple[Int[Array, "piece lane"], Bool[Array, "piece lane"]]:
        """As `ragged.pad` gives them, but each at the end of its piece."""
        visit = self.timeline.visit[self.rows]
        found = np.searchsorted(marker.visit, visit)
        real = (np.append(marker.visit, -2)[found] == visit) & self.real & self.own
        return np.where(real, found, marker.groups.first[self.who]), real

    def event(self, risk: RiskRows) -> EventData:
        """Where it is not at risk, a piece has no length. A discrete period goes to the one that ends it."""
        pieces, (start, stop), first = risk.pieces, self.bounds, risk.groups.first[self.who]
        within = Timed(pieces.subject, pieces.bounds[1]).latest(self.who, stop, "left") + 1
        within = np.clip(within, first, first + risk.groups.count[self.who] - 1)
        opens, closes = pieces.bounds[:, within]
        at_risk = pieces.at_risk[within] & (opens <= start) & (stop <= closes)
        # Of several pieces that end at one time, the first has the event.
        is_new = self.real & ((start < stop) | (self.rows == self.timeline.groups.first[self.who]))
        ends, event = (stop == closes) & is_new, risk.design.spec
        if event.baseline == "discrete":
            start, at_risk = opens, at_risk & ends
        window = pieces.window[within] & at_risk & self.real & self.own
        return EventData(
            np.where(at_risk, np.stack([start, stop]), closes),
            risk.multiplier_columns(within if risk.changes.any() else within[-1:]),
            1.0 * (pieces.event[within] & ends & self.own),
            survived=1.0 * ~window if event.is_interval else None,
            window=1.0 * window if event.is_interval else None,
        )
