"""How much data a fit saw."""

from __future__ import annotations

import functools
import hashlib
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import UInt64

from jmjax.data.cohort import Cohort
from jmjax.data.design import Dataset
from jmjax.data.events import EventDesign
from jmjax.data.fingerprints import hash_groups, hash_rows
from jmjax.data.follow_up import Outcome
from jmjax.data.markers import MarkerVisits, side_of
from jmjax.data.tables import comparable, is_empty
from jmjax.kernels.arrays import Array
from jmjax.runtime import collectives


class EventCount(NamedTuple):
    """An event in an interval counts as if in its middle, and one that was never seen as if it never was."""

    events: int
    time_at_risk: float
    # Those who had it at all.
    subjects: int
    in_intervals: int

    @classmethod
    def of(cls, outcome: Outcome) -> "EventCount":
        spells, window = outcome.spells, outcome.window
        inexact = 0 if window is None else int((outcome.status & (window[0] < window[1])).sum())
        exposure = float((spells.stop - spells.start).sum())
        if spells.found is not None:
            return cls(int(spells.found.sum()), exposure, int(outcome.status.sum()), int(spells.found.sum()))
        return cls(int(spells.status.sum()), exposure, int(outcome.status.sum()), inexact)


@dataclass(frozen=True)
class Counts:
    subjects: int
    late_entrants: int
    # For each marker, its measurements and the subjects who have any.
    markers: dict[str, tuple[int, int]]
    events: dict[str, EventCount]
    dropped: dict[str, int]
    # For each part, a digest of what its likelihood is a density of. Row order and ids do not change it.
    outcomes: dict[str, int]
    # The same of how the parts pair up within subjects, and of each column as it pairs with them.
    pairing: int
    columns: dict[str, int]

    @classmethod
    def of(cls, dataset: Dataset) -> "Counts":
        cohort, follow_up = dataset.cohort, dataset.follow_up
        late = collectives.total(int((follow_up.entry > follow_up.origin).sum()))
        outcomes = {
            m.design.name: hash_groups(m.groups, functools.partial(_of_marker, m)) for m in dataset.markers
        }
        for event in dataset.design.layout.events:
            outcomes[event.name] = _of_event(event, follow_up.outcomes[event.name], bool(late))
        whole = np.sum(list(outcomes.values()), 0)
        columns = {
            name: hash_rows(values) for name, values in cohort.by_subject.items() if name in cohort.source
        }
        columns |= {name: _of_changing(cohort, name) for name in sorted(cohort.changing)}
        fingerprints = {name: _digest(hashed + whole) for name, hashed in columns.items()}
        for risk in dataset.events:
            if risk.part_periods:
                shares = risk.part_periods.share[risk.pieces.event].round(9)
                fingerprints[shares_key(risk.design.name)] = _digest(hash_rows(shares))
        return cls(
            collectives.total(len(cohort.ids)),
            late,
            {
                m.design.name: collectives.total((len(m.response), int(np.count_nonzero(m.groups.count))))
                for m in dataset.markers
            },
            {
                name: EventCount(*collectives.total(EventCount.of(outcome)[:]))
                for name, outcome in follow_up.outcomes.items()
            },
            dict(collectives.total(cohort.dropped)),
            {name: _digest(hashed) for name, hashed in outcomes.items()},
            _digest(whole),
            fingerprints,
        )


def shares_key(event: str) -> str:
    """In `Counts.columns`, for how finely events are placed inside discrete periods."""
    return f"`{event}`"


def _of_event(event: EventDesign, outcome: Outcome, late: bool) -> UInt64[Array, " subject"]:
    """The same history gives the same, however it is cut into rows. Saved fits rely on these values."""
    rows, window, status = outcome.rows, outcome.window, outcome.status
    stop, rest = outcome.stop if window is None else window.mean(0), np.zeros(len(status), np.uint64)
    if window is not None:
        # Past its last check, only a transition may have happened unseen.
        rest += hash_rows(*window) * ((window[0] < window[1]) | (bool(event.spec.transition) & ~status))
    elif rows is not None:
        last = np.isinf(rows.next_start)
        status = np.bincount(rows.subject[last & rows.status], minlength=len(status)) > 0
        breaks = ~last & (rows.status | (rows.stop < rows.next_start))
        np.add.at(rest, rows.subject, hash_rows(rows.stop, rows.next_start, rows.status) * breaks)
        if rows.found is not None:
            np.add.at(
                rest, rows.subject, hash_rows(rows.start, rows.found, event.spec.is_counted) * rows.status
            )
    return hash_rows(late and event.bars_entry, outcome.start, stop, status) + rest


def _of_changing(cohort: Cohort, name: str) -> UInt64[Array, " subject"]:
    def of_rows(rows: slice) -> UInt64[Array, " row"]:
        filled = ~is_empty(values := cohort.by_visit[name][rows])
        if cohort.source[name] not in cohort.tables:
            return hash_rows(cohort.time[rows], values) * filled
        # It may be repeated at visits, so only its own changes count.
        subject, time, values = cohort.subject[rows][filled], cohort.time[rows][filled], values[filled]
        first, hashed = np.diff(subject, prepend=-1) != 0, np.zeros(len(filled), np.uint64)
        changed = first | (np.diff(comparable(values), prepend=0) != 0)
        hashed[filled] = hash_rows(time * ~first, values) * changed
        return hashed

    return hash_groups(cohort.groups, of_rows)


def _of_marker(marker: MarkerVisits, rows: slice) -> UInt64[Array, " row"]:
    """A censored value has a probability, where another has a density."""
    family, response = marker.design.family, marker.response[rows]
    # One flag for all gives the same hashes, with less work.
    hashed = hash_rows(family.discrete | (bool(family.masses) and np.isin(response, family.masses)), response)
    if marker.limits is None:
        return hashed
    side = side_of(response, marker.limits[:, rows])
    return np.where(side == 0, hashed, hash_rows(side, response))


def _digest(hashed: UInt64[Array, " subject"]) -> int:
    """Saved fits hold it, so it is one-way: two plain sums would give away the subject they differ by."""
    total = collectives.total(int(pd.util.hash_array(hashed).sum())) % 2**64
    return int.from_bytes(hashlib.sha256(total.to_bytes(8)).digest()[:8])
