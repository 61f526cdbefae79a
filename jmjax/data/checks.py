"""`Interval(start, stop, found)`: rows that say what a check at their end found, if there was one."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from jmjax.data.spells import Spells
from jmjax.data.tables import refuse
from jmjax.errors import DataError
from jmjax.kernels.arrays import Array
from jmjax.runtime import collectives
from jmjax.spec.events import Event

# How many rows with two events are expected before a column with none is taken not to count them.
MISSING_PAIRS = 3


def read_checks(name: str, event: Event, rows: Spells, ids: Array) -> Spells:
    """A recurrent event's rows between checks, or else one row a subject, with NaN for any who have none."""
    rows = rows[np.lexsort((rows.stop, rows.start, rows.subject))]
    found = np.asarray(rows.found)
    after_check = rows.is_first | ~np.isnan(np.roll(found, 1))
    gap = (rows.stop < rows.next_start) & np.isfinite(rows.next_start)
    for wrong, problem, remedy in (
        (rows.next_start < rows.stop, "a row overlaps the next", "A subject's rows must follow one another."),
        (
            gap & (np.isnan(found) | (not event.recurrent)),
            f"there is a gap between rows, in which {name!r} might have happened unseen",
            "Start each row where the last one stopped, with what was found empty if there was no check.",
        ),
        (
            event.recurrent & rows.status & after_check & (rows.start == rows.stop),
            f"{name!r} is found in a row of no length",
            "Start each row at the check before.",
        ),
    ):
        if wrong.any():
            refuse(f"{event.table}: {problem}", ids[rows.subject[wrong]], remedy)
    if event.has_window:
        return _bounds(rows, len(ids))
    if event.finds_state:
        return rows
    merged = replace(rows, start=rows.start[after_check][np.cumsum(after_check) - 1])
    return merged[~np.isnan(found) & (merged.start < merged.stop)]


def _bounds(rows: Spells, subjects: int) -> Spells:
    """The first check that found it, and the last before that."""
    none = np.full(subjects, np.nan)
    start, upper = rows.extreme(np.minimum, rows.start, none), rows.first_event(subjects)
    clear = (rows.found == 0) & (rows.stop <= upper[rows.subject])
    lower = rows.extreme(np.maximum, np.where(clear, rows.stop, start[rows.subject]), none)
    seen = np.isfinite(upper)
    return Spells(np.arange(subjects), start, np.where(seen, upper, lower), seen, lower)


def check_counts(name: str, event: Event, rows: Spells) -> None:
    """Whether there were any, read as how many, would understate the rate."""
    # In discrete time, a row has room for two only if it is longer than some period.
    shortest = np.diff(event.knots or (), prepend=0).min() if event.baseline == "discrete" else 0
    found = np.asarray(rows.found)[rows.stop - rows.start > shortest]
    most, (events, count) = collectives.greatest(found), collectives.total((found.sum(), len(found)))
    if most == 1 and events**2 / (2 * count) > MISSING_PAIRS:
        column = event.parsed.response.arguments[-1].text
        raise DataError(
            f"{event.table}: {column!r} is read as a count of {name!r}, but it is 1 in {events:,.0f} "
            f"rows and never more. If 1 means at least one, write {column} > 0."
        )
