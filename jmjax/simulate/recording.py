"""Simulated events, written into the columns and tables that the model reads them from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from jmjax.data.cohort import Cohort
from jmjax.data.design import Design
from jmjax.data.inverse import encode, solve
from jmjax.data.periods import period_ends
from jmjax.data.planned import Planned
from jmjax.data.rows import Rows
from jmjax.data.spells import EVER, Spells, Steps, Timed
from jmjax.errors import ModelError
from jmjax.kernels.arrays import Array
from jmjax.simulate.paths import Paths, states_of
from jmjax.spec.events import Event
from jmjax.spec.expressions import Expression
from jmjax.spec.model import FROM, TO
from jmjax.spec.processes import finds_states, state_column

CENSORED_WORDS, EVENT_WORDS = ("alive", "censored", "none", "no"), ("dead", "death", "died")
# Where no state was seen, among states that are text or numbers.
NOT_FOUND = ("censored", -1)
_ADVICE = "Give each event that is not terminal a time column of its own, and write it plainly in Surv()."


def noticed(
    design: Design, cohort: Cohort, paths: Paths, checks: Timed, censored: Float[Array, " subject"]
) -> Float[Array, " subject"]:
    """When follow-up stopped. A terminal `Interval` is found at the next visit, or at the very end."""
    end, periods = paths.end.copy(), period_ends(design.layout.events, cohort, design.evaluator)
    for k, (name, event) in enumerate(design.spec.events.items()):
        if event.is_interval and event.terminal:
            own = paths.happenings.of(k)
            found = np.fmin(_bracket(checks, own.subject, own.start)[1], censored[own.subject])
            end[own.subject] = periods[name].floor(own.subject, found) if name in periods else found
    return end


def _bracket(checks: Timed, subject: Array, time: Array) -> tuple[Array, Array]:
    """The last check before each time, and the first at or after it. NaN where there is none."""
    before = checks.latest(subject, time, "left")
    owner, when = np.append(checks.subject, -1), np.append(checks.start, np.nan)
    lower, upper = (np.where(owner[row] == subject, when[row], np.nan) for row in (before, before + 1))
    return lower, upper


class Recorder:
    """`end` is as from `noticed`, and `checks` are the visits that were made."""

    def __init__(self, design: Design, planned: Planned, paths: Paths, end: Array, checks: Timed) -> None:
        self.design, self.spec, self.planned = design, design.spec, planned
        self.paths, self.end, self.checks = paths, end, checks
        self.states = states_of(self.spec, planned.first_state, paths.happenings)
        self.periods = period_ends(design.layout.events, planned.cohort, design.evaluator)
        self.had = {name: paths.happenings.of(k) for k, name in enumerate(self.spec.events)}

    def subject_columns(self) -> dict[str, Any]:
        together: dict[Expression, list[str]] = {}
        for name, event in self.spec.events.items():
            if not event.table:
                together.setdefault(event.parsed.response, []).append(name)
        columns: dict[str, Any] = {}
        stops: dict[str, list[tuple[Expression, Array, Array]]] = {}
        flags: dict[Expression, Array] = {}
        for response, names in together.items():
            time, (*_, first, second) = self._time(names), response.arguments
            if response.is_call("Interval"):
                bounds = zip((first, second), self._interval(names[0], time), strict=True)
                columns |= dict(self._solved(side, values, self.planned.cohort) for side, values in bounds)
                continue
            if not (column := self.planned.written[names[0]]) or not second.columns():
                raise ModelError(f"The outcome of {names[0]!r} cannot be written back. {_ADVICE}")
            stops.setdefault(column, []).append((first, np.minimum(time, self._last_at_risk(names)), time))
            flags[second] = flags.get(second, False) | np.isfinite(time)
        for column, each in stops.items():
            stop = np.max([own for _, own, _ in each], 0)
            stop = np.where(np.isfinite(stop), stop, self.end)
            rows, evaluator = Rows.of_subjects(self.planned.cohort), self.design.evaluator
            values = [solve(written, column, stop, rows, evaluator, _ADVICE) for written, _, _ in each]
            if any((time < stop).any() for *_, time in each) or not np.allclose(
                values, values[0], rtol=1e-12, atol=0
            ):
                raise ModelError(
                    f"{column!r} cannot hold the times of two events that can both happen. {_ADVICE}"
                )
            columns[column] = values[0]
        return columns | self._flags(flags, self.planned.subjects)

    def table(self, table: str) -> tuple[Array, dict[str, Any]]:
        """Each row's subject, and the columns. Rows end at the table's events, and at changes of state."""
        events = {name: event for name, event in self.spec.events.items() if event.table == table}
        if any(event.finds_state for event in events.values()):
            return self._table_of_states(events)
        if any(event.is_interval for event in events.values()):
            return self._table_of_checks(events)
        moves = any(event.transition for event in events.values())
        start = self.planned.starts[next(iter(events))]
        # States that change unseen must not show in another table.
        moves &= not finds_states(self.spec.events)
        cuts = [self.had[name] for name in events] + [self.states[self.states.start > EVER]] * moves
        rows = self._rows(start, cuts)
        if gaps := self.planned.gaps.get(table):
            rows = gaps.left_of(rows, self.paths.happenings.in_table(self.spec, table))
        state = self.states.at(rows.subject, rows.start).astype(int)
        if moves and all(event.transition for event in events.values()):
            left = [
                self.spec.states.index(event.transition[0]) for event in events.values() if event.transition
            ]
            rows, state = rows[np.isin(state, left)], state[np.isin(state, left)]
        columns: dict[str, Any] = {}
        flags: dict[Expression, Array] = {}
        for name, event in events.items():
            columns |= self._times(event, rows)
            flag = event.parsed.response.arguments[-1]
            flags[flag] = flags.get(flag, False) | self._ends(rows, self.had[name])
        if moves:
            labels = self._labels
            columns[FROM] = labels[state]
            # Unless it is itself a flag, `to` says which way out of a state a flagged row took.
            after = self.states.at(rows.subject, rows.stop).astype(int)
            columns[TO] = np.where(after == state, None, labels[after].astype(object))
        return rows.subject, columns | self._flags(flags, {})

    def _rows(self, start: Float[Array, " subject"], cuts: Sequence[Timed]) -> Spells:
        """Follow-up from `start`, cut at these times."""
        subject, time = (
            np.concatenate([getattr(cut, name) for cut in cuts]) for name in ("subject", "start")
        )
        whole = Spells(np.arange(len(start)), start, self.end, np.zeros(len(start), bool))
        return whole.within(Steps.of(0 * start, subject, time, 0 * time), 0)

    @property
    def _labels(self) -> Array:
        names = self.spec.states
        return np.array([*map(int, names)] if all(map(str.isdigit, names)) else names)

    @staticmethod
    def _ends(rows: Spells, times: Timed) -> Bool[Array, " row"]:
        return np.isin(rows.subject + 1j * rows.stop, times.subject + 1j * times.start)

    def _table_of_states(self, events: dict[str, Event]) -> tuple[Array, dict[str, Any]]:
        """Rows end at each visit, at the table's exact events, and with follow-up."""
        if any(event.is_interval and not event.finds_state for event in events.values()):
            raise ModelError(
                f"{min(events.values(), key=str).table!r} cannot be simulated with checks of both states and "
                "other events. Give those a table of their own."
            )
        start, exact = self.planned.entry, [name for name, event in events.items() if not event.is_interval]
        rows = self._rows(start, [self.checks, *(self.had[name] for name in exact)])
        # A terminal Interval() is found as follow-up stops.
        seen = self._ends(rows, self.checks) & (rows.stop <= self.paths.end[rows.subject])
        for name in (name for name, event in events.items() if event.transition):
            last = np.isin(rows.subject, self.had[name].subject) & np.isinf(rows.next_start)
            seen |= last if events[name].terminal else self._ends(rows, self.had[name]) & (name in exact)
        labels, columns, flags = self._labels, dict[str, Any](), dict[Expression, Array]()
        state = self.states.at(rows.subject, rows.stop).astype(int)
        found = np.where(seen, labels[state], NOT_FOUND[labels.dtype.kind == "i"])
        known = Steps.of(self.planned.first_state, rows.subject[seen], rows.stop[seen], state[seen])
        columns[FROM] = labels[known.at(rows.subject, rows.start).astype(int)]
        columns |= {str(state_column(event)): found for event in events.values() if event.finds_state}
        for name, event in events.items():
            columns |= self._times(event, rows)
            if (flag := event.parsed.response.arguments[-1]).columns().isdisjoint(columns):
                flags[flag] = flags.get(flag, False) | self._ends(rows, self.had[name])
        return rows.subject, columns | self._flags(flags, {})

    def _table_of_checks(self, events: dict[str, Event]) -> tuple[Array, dict[str, Any]]:
        """Rows end at each visit for a recurrent event, and at the bounds of any other."""
        name, everyone = next(iter(events)), np.arange(len(self.end))
        if not all(event.is_interval for event in events.values()):
            raise ModelError(
                f"{events[name].table!r} cannot be simulated with both exact times and checks. Give the "
                "Interval() a table of its own."
            )
        start, sides = (
            self.planned.starts[name],
            {n: e.parsed.response for n, e in events.items() if e.has_window},
        )
        bounds = {
            n: self._interval(n, self._time([other for other in sides if sides[other] == side]))
            for n, side in sides.items()
        }
        # Complex numbers sort by subject, then time.
        checked = (self.checks.subject + 1j * self.checks.start)[
            self.checks.start <= self.paths.end[self.checks.subject]
        ]
        keys = [everyone + 1j * np.fmax(time, start) for pair in ([start], *bounds.values()) for time in pair]
        ends = np.unique(np.concatenate(keys + [checked] * (len(bounds) < len(events))))
        stops = Timed(ends.real.astype(int), ends.imag)
        stops = stops[stops.start >= start[stops.subject]]
        before = np.where(stops.is_first, stops.start, np.roll(stops.start, 1))
        at_entry = np.any([everyone < 0, *(upper == start for _, upper in bounds.values())], 0)
        rows = Spells(stops.subject, before, stops.start, stops.is_first & False)
        rows = rows[~rows.is_first | np.isinf(rows.next_start) | at_entry[rows.subject]]
        columns: dict[str, Any] = {}
        flags, known = dict[Expression, Array](), dict[str, Array]()
        for name, event in events.items():
            columns |= self._times(event, rows)
            flag = event.parsed.response.arguments[-1]
            if name in bounds:
                lower, upper = (time[rows.subject] for time in bounds[name])
                found, seen = rows.stop >= upper, (rows.stop >= upper) | (rows.stop <= lower)
            else:
                seen, had = np.isin(rows.subject + 1j * rows.stop, checked), self.had[name]
                subject, found = rows.subject[seen], np.zeros(len(seen), int)
                since = np.where(rows[seen].is_first, start[subject], np.roll(rows.stop[seen], 1))
                found[seen] = had.latest(subject, rows.stop[seen]) - had.latest(subject, since)
            if event.is_counted:
                columns.update([self._solved(flag, found, self._of_rows(rows))])
            else:
                flags[flag] = found > 0
            known[min(flag.columns())] = known.get(min(flag.columns()), True) & seen
        columns |= self._flags(flags, {})
        blanked = {c: np.where(seen, columns[c], np.nan) for c, seen in known.items() if not seen.all()}
        return rows.subject, columns | blanked

    def _of_rows(self, rows: Spells) -> Cohort:
        none = np.zeros(0, int)
        return Cohort(self.planned.cohort.ids[rows.subject], None, none, none, {}, {}, {})

    def _times(self, event: Event, rows: Spells) -> dict[str, Array]:
        sides = zip(event.parsed.response.arguments[:2], (rows.start, rows.stop), strict=True)
        return dict(self._solved(*pair, self._of_rows(rows)) for pair in sides)

    def _time(self, names: list[str]) -> Float[Array, " subject"]:
        """Of whichever of these happened, or infinity. Starting in a later state is a transition at entry."""
        time, first = np.full(len(self.end), np.inf), self.planned.first_state
        for name in names:
            own, transition = self.had[name], self.spec.events[name].transition
            if not own.is_first.all():
                raise ModelError(f"{name!r} can happen more than once, so it needs rows: give it a table=.")
            time[own.subject] = own.start
            if transition and transition[0] == self.spec.states[0]:
                time = np.where(first == self.spec.states.index(transition[1]), self.planned.entry, time)
        return time

    def _last_at_risk(self, names: list[str]) -> Float[Array, " subject"]:
        """Minus infinity for someone who never was."""
        moves = [move for name in names if (move := self.spec.events[name].transition)]
        if len(moves) < len(names) or any(self.spec.events[name].is_interval for name in self.spec.events):
            return self.end
        stays = self.states[np.isin(self.states.value, [self.spec.states.index(move[0]) for move in moves])]
        left = self.states.next_start[self.states.latest(stays.subject, stays.start)]
        last = np.where(self.planned.first_state == 0, -np.inf, self.planned.entry)
        np.maximum.at(last, stays.subject, np.minimum(left, self.end[stays.subject]))
        return last

    def _interval(self, name: str, time: Float[Array, " subject"]) -> tuple[Array, Array]:
        start, everyone = self.planned.starts[name], np.arange(len(time))
        checks = self.checks[self.checks.start <= self.end[self.checks.subject]]
        lower, upper = _bracket(checks, everyone, np.minimum(time, 2 * self.end + 1))
        if self.spec.events[name].terminal:
            lower, upper = (
                np.where(np.isfinite(time), lower, self.end),
                np.where(np.isfinite(time), self.end, np.nan),
            )
        if own := self.periods.get(name):
            # A check inside a period finds what there was at its start.
            lower, upper = own.floor(everyone, lower), own.floor(everyone, upper)
        return np.fmax(lower, start), np.where(time == start, start, upper)

    def _solved(self, written: Expression, values: Array, cohort: Cohort) -> tuple[str, Array]:
        if len(columns := written.columns()) != 1:
            raise ModelError(f"{written.text} cannot be written back. Give it a column of its own.")
        return min(columns), solve(
            written, min(columns), values, Rows.of_subjects(cohort), self.design.evaluator, _ADVICE
        )

    def _flags(self, flags: dict[Expression, Bool[Array, " row"]], given: Any) -> dict[str, Array]:
        columns = {}
        for column in dict.fromkeys(min(flag.columns()) for flag in flags):
            own = [flag for flag in flags if min(flag.columns()) == column]
            usual = (
                given[column].dropna().unique().tolist() if column in given else ["censored"] * (column == TO)
            )
            # With a third value about, the one left over may name an event that the model does not have.
            if len(usual) > 2 or any(str(value).casefold() in EVENT_WORDS for value in usual):
                usual = [value for value in usual if str(value).casefold() in CENSORED_WORDS]
            columns[column] = encode(own, np.array([flags[flag] for flag in own]), usual)
        return columns
