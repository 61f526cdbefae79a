"""Stretches of time, any number for each subject, sorted by subject and then by time."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np
from jaxtyping import Bool, Float, Int

from jmjax.data.ragged import Groups
from jmjax.kernels.arrays import Array

# Earlier than any time on the clock.
EVER = -1.0


@dataclass(frozen=True)
class Timed:
    subject: Int[Array, " row"]
    start: Float[Array, " row"]

    def __getitem__(self, rows: Array) -> Self:
        columns = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(self, **{name: values[rows] for name, values in columns.items() if values is not None})

    def in_order(self) -> Self:
        # Complex numbers sort by subject, then time, and a stable sort is quick on runs that are in order.
        keys = self.subject + 0j
        keys.imag = np.fmin(self.start, np.inf)
        return self[keys.argsort(kind="stable")]

    def take(self, chosen: Int[Array, " chosen"], subjects: int) -> Self:
        place, rows = Groups.of(self.subject, subjects).rows_of(chosen)
        return replace(self[rows], subject=place)

    def latest(self, subject: Int[Array, " query"], time: Array, side: str = "right") -> Int[Array, " query"]:
        """The last row to start by each time (from the `"left"`: before it). It may be another subject's."""
        return np.searchsorted(self.subject + 1j * self.start, subject + 1j * time, side) - 1  # type: ignore[call-overload]

    @property
    def is_first(self) -> Bool[Array, " row"]:
        return np.diff(self.subject, prepend=-1) != 0

    @property
    def next_start(self) -> Float[Array, " row"]:
        return np.where(np.roll(self.is_first, -1), np.inf, np.roll(self.start, -1))


@dataclass(frozen=True)
class Steps(Timed):
    """A value that holds from each start until the next. Every subject has one from `EVER`."""

    value: Float[Array, " row"]

    @classmethod
    def of(cls, first: Float[Array, " subject"], subject: Array, start: Array, value: Array) -> "Steps":
        since_ever = (np.arange(len(first)), np.full(len(first), EVER), first)
        return cls(*map(np.concatenate, zip(since_ever, (subject, start, value), strict=True))).in_order()

    @classmethod
    def steady(cls, value: Float[Array, " subject"]) -> "Steps":
        return cls(np.arange(len(value)), np.full(len(value), EVER), value)

    def at(self, subject: Int[Array, " query"], time: Array, side: str = "right") -> Float[Array, " query"]:
        return self.value[self.latest(subject, time, side)]


@dataclass(frozen=True)
class Spells(Timed):
    """Time at risk, `(start, stop]`, and whether an event ends it."""

    stop: Float[Array, " row"]
    status: Bool[Array, " row"]
    # Of an `Interval`: when the event was last known not to have happened.
    lower: Float[Array, " row"] | None = None
    # Of one that repeats: how many events, or which state, each row's check found. NaN if there was none.
    found: Float[Array, " row"] | None = None

    def until(self, time: Float[Array, " subject"]) -> Self:
        limit = time[self.subject]
        cut = replace(self, stop=np.minimum(self.stop, limit), status=self.status & (self.stop <= limit))
        return cut[cut.start < cut.stop]

    def with_rows(
        self,
        who: Int[Array, " chosen"],
        start: Float[Array, " subject"],
        stop: Float[Array, " subject"],
        found: float = np.nan,
    ) -> "Spells":
        """One more for each of these, with no event and by default no check."""
        rows = (self.subject, self.start, self.stop, self.status), (who, start[who], stop[who], who < 0)
        counts = None if self.found is None else np.append(self.found, np.full(len(who), found))
        return replace(Spells(*map(np.concatenate, zip(*rows, strict=True))), found=counts).in_order()

    def spread(self) -> "Spells":
        """With what each check found at even steps through its row, as rows of their own."""
        found = np.nan_to_num(np.asarray(self.found)).astype(int)
        row, step = Groups(0 * found + 1, found).rows_of(np.arange(len(found)))
        return self.ending_at(row, self.start[row] + (self.stop - self.start)[row] * step / (found[row] + 1))

    def ending_at(self, row: Int[Array, " event"], time: Float[Array, " event"]) -> "Spells":
        """Cut at these events, which are in order, and with no others."""
        columns = (
            (self.subject, row, self.subject[row]),
            (self.start, row + 1, time),
            (self.stop, row, time),
            (self.subject < 0, row, True),
        )
        return Spells(*(np.insert(*column) for column in columns))

    def joined(self) -> "Spells":
        """As few rows as hold the same time at risk and the same events."""
        own = self[self.start < self.stop]
        last = own.status | (own.next_start != own.stop)
        return replace(own[last], start=own.start[np.roll(last, 1)])

    def covers(self, subject: Int[Array, " query"], time: Float[Array, " query"]) -> Bool[Array, " query"]:
        """Whether each subject is at risk just after each time."""
        row = self.latest(subject, time)
        return (np.append(self.subject, -1)[row] == subject) & (time < np.append(self.stop, 0)[row])

    def ending(self, subject: Int[Array, " query"], time: Float[Array, " query"]) -> Int[Array, " query"]:
        """The first of each subject's rows to stop at each time, or later."""
        return np.searchsorted(self.subject + 1j * self.stop, subject + 1j * time)

    def first_event(self, subjects: int) -> Float[Array, " subject"]:
        return self.extreme(np.minimum, np.where(self.status, self.stop, np.inf), np.full(subjects, np.inf))

    def extreme(self, which: np.ufunc, values: Array, otherwise: Float[Array, " subject"]) -> Array:
        """Each subject's least or greatest value, or `otherwise` if they have no rows."""
        found, first = otherwise.copy(), np.flatnonzero(self.is_first)
        found[self.subject[first]] = which.reduceat(values, first)
        return found

    def within(self, steps: Steps, value: float) -> "Spells":
        """The parts during which `steps` has this value."""
        first = steps.latest(self.subject, self.start)
        last = steps.latest(self.subject, self.stop, "left")
        row, step = Groups(first, np.maximum(last - first + 1, 0)).rows_of(np.arange(len(first)))
        start, stop = (
            np.maximum(self.start[row], steps.start[step]),
            np.minimum(self.stop[row], steps.next_start[step]),
        )
        parts = Spells(self.subject[row], start, stop, self.status[row] & (stop == self.stop[row]))
        return parts[(steps.value[step] == value) & (start < stop)]
