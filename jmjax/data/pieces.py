"""Follow-up cut into pieces, within each of which a hazard is smooth and the covariates are constant."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace

import numpy as np
from jaxtyping import Bool, Float, Int

from jmjax.data.cohort import Cohort
from jmjax.data.follow_up import FollowUp
from jmjax.data.ragged import Groups
from jmjax.data.spells import Steps
from jmjax.data.tables import comparable, is_empty
from jmjax.data.unseen import Cuts
from jmjax.kernels.arrays import Array
from jmjax.spec.expressions import HAPPENED, Expression


@dataclass(frozen=True)
class Pieces:
    """Intervals `(start, stop]`, sorted by subject and time. Every subject has one, if only of no length."""

    subject: Int[Array, " piece"]
    bounds: Float[Array, "2 piece"]
    at_risk: Bool[Array, " piece"]
    # Whether the event happens at its end, or somewhere in the run of pieces in the `window`.
    event: Bool[Array, " piece"]
    window: Bool[Array, " piece"]
    # At a window's last piece, how many events were found in it.
    found: Float[Array, " piece"]
    # See `Checks.levels`.
    level: Int[Array, " piece"]

    def __getitem__(self, kept: Array) -> "Pieces":
        kept = np.arange(len(self.subject))[kept]
        return Pieces(*(getattr(self, field.name).take(kept, -1) for field in fields(self)))

    @property
    def is_last(self) -> Bool[Array, " piece"]:
        return np.diff(self.subject, append=-1) != 0

    @property
    def closing(self) -> Int[Array, " piece"]:
        """For a piece in a window, that window's last."""
        ends = np.append(np.flatnonzero(self.found), len(self.found) - 1)
        return ends[np.searchsorted(ends, np.arange(len(self.found)))]

    def in_levels(self) -> "Pieces":
        """Each piece of a window, once for each number of events that there may have been so far in it."""
        most = (self.found[self.closing] * self.window).astype(int)
        piece, level = Groups(0 * most, most + 1).rows_of(np.arange(len(most)))
        return replace(self[piece], found=self.found[piece] * (level == most[piece]), level=level)

    def hidden_from(self, opens: Float[Array, " subject"]) -> "Pieces":
        """With each subject's one event somewhere after this time, instead of at their last piece's end."""
        window = self.at_risk & (self.bounds[0] >= opens[self.subject]) & (self.bounds[0] < self.bounds[1])
        return replace(self, event=self.event & ~window, window=window, found=1.0 * (self.event & window))


def changing_columns(expression: Expression, cohort: Cohort, clock: str | None) -> set[str]:
    """The columns, and counts of events, through which an expression can change between visits."""
    carried = {
        name for node in expression.walk(("first",)) if node.is_call("last") for name in node.columns()
    }
    plain = expression.columns(stop_at=("first", "last")) - cohort.by_subject.keys() - {clock, *cohort.nested}
    return plain | (carried & {*cohort.by_visit, clock}) | {call.key for call in expression.calls(*HAPPENED)}


def change_times(columns: set[str], cohort: Cohort, clock: str | None) -> Cuts:
    cuts = []
    for name in sorted(columns):
        if name in cohort.happened:
            cuts.append((cohort.happened[name].subject, cohort.happened[name].start))
            continue
        values = cohort.time if name == clock else cohort.by_visit[name]
        rows = np.flatnonzero(~is_empty(values))
        rows = rows[np.diff(comparable(values)[rows], prepend=np.nan) != 0]
        cuts.append((cohort.subject[rows], cohort.time[rows]))
    return cuts


def at_times(times: Float[Array, " time"], subjects: int) -> tuple[Array, Array]:
    return np.repeat(np.arange(subjects), len(times)), np.tile(times, subjects)


def on_own_clock(
    times: Float[Array, " time"], shift: Steps, last: Float[Array, " subject"]
) -> tuple[Array, Array]:
    """When a shifted clock shows these times."""
    moved = times - shift.value[:, None]
    # Rounding must not put a knot just before an event that is exactly at it.
    before = np.minimum(shift.next_start, last[shift.subject])[:, None] - 1e-11 * (abs(moved) + abs(times))
    row, knot = np.nonzero((moved > shift.start[:, None]) & (moved < before))
    return shift.subject[row], moved[row, knot]


def cut(name: str, from_origin: Array | bool, follow_up: FollowUp, cuts: Cuts, since: Array = None) -> Pieces:
    """Follow-up from the origin or from `since`, cut at entry, at each row's ends and at these times."""
    outcome, everyone, origin = follow_up.outcomes[name], np.arange(len(follow_up.entry)), follow_up.origin
    rows, since = outcome.rows, np.zeros(len(everyone)) + (origin if since is None else since)
    # Where there are alternatives, these pieces follow the stand-in for the unseen time.
    window = outcome.window if follow_up.records is None else None
    end = outcome.stop if window is None else outcome.last
    cuts = [(everyone, follow_up.entry), (everyone, outcome.start), *cuts]
    cuts += [] if rows is None else [(rows.subject, rows.start), (rows.subject, rows.stop)]
    cuts += [] if window is None else [(everyone, window[0])]
    cuts += [at_times(np.array([0.0, origin]), len(everyone))] if (since < origin).any() else []
    subject, time = (np.concatenate(column) for column in zip(*cuts, strict=True))
    inside = (time > since[subject]) & (time < end[subject])
    # Complex numbers sort by subject, then time.
    keys = np.concatenate([everyone + 1j * since, subject[inside] + 1j * time[inside]])
    keys.sort(kind="stable")
    keys = keys[np.diff(keys, prepend=-1) != 0]
    subject, start = keys.real.astype(int), keys.imag
    last = np.diff(subject, append=-1) != 0
    stop = np.where(last, end[subject], np.roll(start, -1))
    at_risk, event, hidden = start >= outcome.start[subject], last & outcome.status[subject], last & False
    found = np.zeros(len(stop))
    if rows is not None:
        row = rows.latest(subject, start)
        own, ends, flagged = (np.append(column, -1)[row] for column in (rows.subject, rows.stop, rows.status))
        at_risk = (own == subject) & (start < ends)
        event = at_risk & (stop == ends) & (flagged == 1)
        if rows.found is not None:
            in_row = np.append(rows.found, 0)[row]
            at_risk &= ~np.isnan(in_row)
            event, hidden, found = hidden, at_risk & (in_row > 0), np.where(event, in_row, 0)
    if window is not None:
        hidden = (start >= window[0, subject]) & (window[0] < window[1])[subject]
        event, found = event & ~hidden, 1.0 * (hidden & last)
    # Given the random effects, a late entrant is known to have survived from the origin.
    at_risk |= (
        np.broadcast_to(from_origin, len(everyone))[subject]
        & (start >= origin)
        & (stop <= follow_up.entry[subject])
    )
    return Pieces(
        subject, np.stack([start, stop]), at_risk, event, hidden, found, np.zeros(len(stop), np.int32)
    )
