"""Each event's left side as it is written in the tables, before the events are set against one another."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Float, Int

from jmjax.data.checks import read_checks
from jmjax.data.cohort import Cohort
from jmjax.data.expressions import Evaluator
from jmjax.data.rows import Rows
from jmjax.data.spells import Spells, Steps
from jmjax.data.tables import Categories, Values, is_empty, refuse
from jmjax.kernels.arrays import Array
from jmjax.runtime import collectives
from jmjax.spec.events import Event
from jmjax.spec.expressions import Expression
from jmjax.spec.model import FROM, TO, ModelSpec
from jmjax.spec.processes import finds_states, state_column

FLAG_ADVICE = "Say which value is the event, as in status == 'dead', or as in status == 2."


@dataclass(frozen=True)
class Records:
    """An event with no `table=` has one row a subject."""

    spells: dict[str, Spells]
    # The earliest start over all events, or NaN for a subject with no rows.
    entry: Float[Array, " subject"]
    # What the tables' `from` columns say, by place in the model's states. These do not start from `EVER`.
    stated: Steps
    # See `data.prevalent`.
    prevalent: Bool[Array, " subject"] | None = None

    @property
    def last(self) -> Float[Array, " subject"]:
        """When each subject's rows stop."""
        return np.max(
            [self.entry, *(s.extreme(np.maximum, s.stop, self.entry) for s in self.spells.values())], 0
        )

    def first_of(self, names: Iterable[str]) -> Float[Array, " subject"]:
        """When one of these events is known to have happened by; infinite if none is."""
        count = len(self.entry)
        return np.min([np.full(count, np.inf), *(self.spells[name].first_event(count) for name in names)], 0)

    def ended(self, spec: ModelSpec) -> Float[Array, " subject"]:
        return self.first_of(name for name, event in spec.events.items() if event.terminal)

    def entering(self, entry: Float[Array, " subject"]) -> "Records":
        """Whoever has no rows in a table of checks is watched for no time, at their entry."""
        spells = dict(self.spells)
        for name, own in self.spells.items():
            if own.lower is not None:
                start, stop, lower = (
                    np.where(np.isnan(t), entry, t) for t in (own.start, own.stop, own.lower)
                )
                spells[name] = replace(own, start=start, stop=stop, lower=lower)
        return replace(self, spells=spells, entry=entry)

    def take(self, chosen: Int[Array, " chosen"]) -> "Records":
        spells = {name: own.take(chosen, len(self.entry)) for name, own in self.spells.items()}
        prevalent = None if self.prevalent is None else self.prevalent[chosen]
        return Records(spells, self.entry[chosen], self.stated.take(chosen, len(self.entry)), prevalent)


def read_records(
    spec: ModelSpec, cohort: Cohort, evaluator: Evaluator, only: Collection[str] | None = None
) -> Records:
    events = {name: event for name, event in spec.events.items() if only is None or name in only}
    spells, stated = {}, [(np.zeros(0, int), np.zeros(0), np.zeros(0))]
    # Where states change unseen, a row's `from` does not say which transitions it is at risk of.
    entry, hides = np.full(len(cohort.ids), np.nan), finds_states(spec.events)
    for name, event in events.items():
        if event.is_interval:
            if event.table:
                own = _read_found(spec, event, cohort, evaluator)
                if event.finds_state and FROM in cohort.tables[event.table].columns:
                    stated.append(_first_states(spec, own, cohort.of_table(event.table)))
                entry = np.fmin(entry, own.extreme(np.minimum, own.start, entry))
                spells[name] = read_checks(name, event, own, cohort.ids)
            continue
        rows = cohort.of_table(event.table) if event.table else cohort
        own = _read_surv(event, rows, evaluator)
        if event.table:
            own = replace(own, subject=cohort.tables[event.table].subject)
        entry = np.fmin(entry, own.extreme(np.minimum, own.start, entry))
        if event.table and event.transition:
            _check_spelling(spec, rows, FROM, TO)
        if event.table and event.transition and FROM in cohort.tables[event.table].columns and not hides:
            state = _states(spec, rows, FROM)
            stated.append((own.subject, own.start, state))
            own = _of_transition(spec, event, own, state, rows)
        spells[name] = _checked_rows(name, event, own, cohort) if event.table else own
    usual_start = np.nan_to_num(entry)
    for name, event in events.items():
        if event.is_interval and not event.table:
            spells[name] = _read_interval(event, cohort, evaluator, usual_start)
            entry = np.fmin(entry, spells[name].start)
    known = Steps(*map(np.concatenate, zip(*stated, strict=True))).in_order()
    return Records({name: spells[name] for name in events}, entry, known)


def where_filled(
    expression: Expression, cohort: Cohort, evaluator: Evaluator, advice: str | None = None
) -> Float[Array, " subject"]:
    """A part of a left side, or NaN where the tables do not say."""
    values = np.full(len(cohort.ids), np.nan)
    columns = [cohort.by_subject.get(name, values) for name in expression.columns()]
    filled = np.flatnonzero(~np.any([np.zeros(len(values), bool), *map(_is_unsaid, columns)], 0))
    if len(filled):
        values[filled] = evaluator.number(expression, Rows(cohort, filled), advice)
    return values


def _is_unsaid(values: Values) -> Array:
    return is_empty(values) if isinstance(values, Categories) else ~(values < np.inf)


def _refuse_any(event: Event, cohort: Cohort, checks: list[tuple[Array, str, str]]) -> None:
    response = event.parsed.response
    where = f"{Rows.of_subjects(cohort).where(response.columns())}: in {response.text},"
    for wrong, problem, remedy in checks:
        if wrong.any():
            refuse(f"{where} {problem}", cohort.ids[wrong], remedy, "row" if event.table else "subject")


def _time_checks(
    event: Event, start: Array, stop: Array, status: Array, last: str
) -> list[tuple[Array, str, str]]:
    singular = event.is_singular and not event.transition
    return [
        ((start < 0) | (stop < 0), "a time is negative", "Correct it, or count time from an earlier origin."),
        (stop < start, f"{last!r} is before the start", "Correct the times."),
        (
            (stop == 0) & status & (singular and not event.time_offset),
            f"the event is at time 0, where a {event.baseline} hazard is not finite,",
            'Give it a small positive time, or use baseline="pspline".',
        ),
    ]


def _read_surv(event: Event, cohort: Cohort, evaluator: Evaluator) -> Spells:
    rows = Rows.of_subjects(cohort)
    *_, last, flag = event.parsed.response.arguments
    status, stop = evaluator.number(flag, rows, FLAG_ADVICE), evaluator.number(last, rows)
    start = evaluator.number(event.start, rows) if event.start else np.zeros(len(stop))
    not_flag = ((status != 0) & (status != 1), f"{flag.text!r} is neither 0 nor 1", FLAG_ADVICE)
    _refuse_any(event, cohort, [not_flag, *_time_checks(event, start, stop, status == 1, last.text)])
    return Spells(rows.subject, start, stop, status == 1)


def _read_found(spec: ModelSpec, event: Event, cohort: Cohort, evaluator: Evaluator) -> Spells:
    assert event.table
    table, (first, last, flag) = cohort.of_table(event.table), event.parsed.response.arguments
    start, stop = (evaluator.number(time, Rows.of_subjects(table)) for time in (first, last))
    subject = cohort.tables[event.table].subject
    if event.finds_state:
        column, target = str(state_column(event)), spec.states.index((event.transition or ("", ""))[1])
        _check_spelling(spec, table, column)
        state = state_numbers(spec, table.by_subject[column])
        _refuse_any(event, table, _time_checks(event, start, stop, state == target, last.text))
        named = (state >= 0) & (state < len(spec.states))
        return Spells(subject, start, stop, state == target, found=np.where(named, state, np.nan))
    found = where_filled(flag, table, evaluator, FLAG_ADVICE)
    wrong = (found < 0) | (found % 1 > 0) | ((found > 1) & event.has_window)
    advice = "With table=, Interval(start, stop, found) says what a check at each row's end found."
    invalid = (wrong, f"{flag.text!r} is {'not a count' if event.recurrent else 'neither 0 nor 1'}", advice)
    _refuse_any(event, table, [invalid, *_time_checks(event, start, stop, found > 0, last.text)])
    return Spells(subject, start, stop, found > 0, found=found)


def _first_states(spec: ModelSpec, own: Spells, rows: Cohort) -> tuple[Array, Array, Array]:
    """What `from` says in each subject's first row. In later ones it may only be carried forward."""
    _check_spelling(spec, rows, FROM)
    order = np.lexsort((own.stop, own.start, own.subject))
    first = order[own[order].is_first]
    first = first[~is_empty(rows.by_subject[FROM])[first]]
    state = state_numbers(spec, rows.by_subject[FROM])[first]
    if (unnamed := state >= len(spec.states)).any():
        problem = f"{rows.source[FROM]}: the first {FROM!r} is not a state of the model"
        refuse(problem, rows.ids[first[unnamed]], f"Use one of {', '.join(map(repr, spec.states))}.")
    return own.subject[first], own.start[first], state


def _read_interval(
    event: Event, cohort: Cohort, evaluator: Evaluator, start: Float[Array, " subject"]
) -> Spells:
    """Without a start of its own, it is watched from when the other events are."""
    rows = Rows.of_subjects(cohort)
    *_, first, last = event.parsed.response.arguments
    lower, upper = (where_filled(side, cohort, evaluator) for side in (first, last))
    start, seen = evaluator.number(event.start, rows) if event.start else start, ~np.isnan(upper)
    # A subject who was already in the state at entry starts there.
    stop = np.where(seen, np.maximum(upper, start) if event.transition else upper, np.fmax(lower, start))
    checks = [
        (np.isnan(lower) & ~seen, "both times are empty", f"Give {first.text!r} the time of the last check."),
        (upper < lower, f"{last.text!r} is before {first.text!r}", "Correct the times."),
        (
            (lower < 0) | (upper < 0),
            "a time is negative",
            "Correct it, or count time from an earlier origin.",
        ),
    ]
    _refuse_any(event, cohort, checks + _time_checks(event, start, stop, seen, last.text))
    return Spells(rows.subject, start, stop, seen, np.fmax(lower, start))


def _check_spelling(spec: ModelSpec, rows: Cohort, *columns: str) -> None:
    """A state that the model does not name is read as censoring, or as time not at risk."""
    for column in columns:
        if not isinstance(values := rows.by_subject.get(column), Categories):
            continue
        others = [
            code
            for code in np.unique(values.codes[values.codes >= 0])
            if str(values.levels[code]) not in spec.states
        ]
        for code, state in itertools.product(others, spec.states):
            if _is_slip(written := str(values.levels[code]), state):
                refuse(
                    f"{rows.source[column]}: {column!r} is {written!r}, which is not quite {state!r},",
                    rows.ids[values.codes == code],
                    "Correct it. If it is another state, give it a name that is less alike.",
                )


def _is_slip(written: str, state: str) -> bool:
    """Whether they differ by case, spaces or a letter. A word such as 2, B or IV numbers a series."""
    ours, theirs = (re.findall(r"\d+|[^\W\d_]+", name.casefold()) for name in (written, state))
    if "".join(ours) == "".join(theirs):
        return bool(ours) and re.sub(r"[\w\s]", "", written) == re.sub(r"[\w\s]", "", state)
    differing = [pair for pair in zip(ours, theirs, strict=False) if pair[0] != pair[1]]
    if len(ours) != len(theirs) or len(differing) != 1 or re.fullmatch(r"\d+|[ivx]+|..?", differing[0][1]):
        return False
    one, other = ({word, *(word[:k] + word[k + 1 :] for k in range(len(word)))} for word in differing[0])
    return bool(one & other)


def _states(spec: ModelSpec, rows: Cohort, column: str) -> Float[Array, " row"]:
    values = rows.by_subject[column]
    if column == FROM and (empty := is_empty(values)).any():
        refuse(f"{rows.source[column]}: {column!r} is empty", rows.ids[empty], "Give each row its state.")
    return state_numbers(spec, values)


def state_numbers(spec: ModelSpec, values: Values) -> Float[Array, " row"]:
    """A state that the model does not name gets a number past its own."""
    if isinstance(values, Categories):
        names, codes = [str(level) for level in values.levels], values.codes
    else:
        numbers, codes = np.unique(values, return_inverse=True)
        names = [f"{number:g}" for number in numbers]
    known = spec.states + [name for name in names if name not in spec.states]
    return np.array([*map(known.index, names), -1.0])[codes]


def _of_transition(spec: ModelSpec, event: Event, spells: Spells, state: Array, rows: Cohort) -> Spells:
    """A table may have a row for each stay in a state, or one for each way out of it."""
    origin, target = map(spec.states.index, event.transition or ())
    kept = state == origin
    if TO not in rows.by_subject or _repeats_flag(event):
        return spells[kept]
    leads, keys = _states(spec, rows, TO), spells.subject + 1j * spells.start
    lasting = kept & (spells.start < spells.stop)
    counts = len(np.unique(keys[lasting])), lasting.sum(), (lasting & (leads == target)).sum()
    stays, ways_out, own = collectives.total(counts)
    if stays < ways_out and stays == own:
        return spells[kept & (leads == target)]
    elsewhere = (leads != target) & (leads >= 0) & collectives.anywhere((leads == target).any())
    return replace(spells, status=spells.status & ~elsewhere)[kept]


def _repeats_flag(event: Event) -> bool:
    """Whether `to` is itself the flag, and so cannot also say which transition a row is for."""
    return event.parsed.response.arguments[-1].columns() == {TO}


def _checked_rows(name: str, event: Event, spells: Spells, cohort: Cohort) -> Spells:
    spells = spells[np.lexsort((spells.stop, spells.start, spells.subject))]
    once = not (event.recurrent or event.transition)
    first = spells.first_event(len(cohort.ids))[spells.subject]
    for wrong, problem, remedy in (
        (
            spells.next_start < spells.stop,
            "a row overlaps the next",
            "A subject's rows must follow one another.",
        ),
        (
            spells.status & (spells.start == spells.stop),
            f"{name!r} ends a row of no length",
            "Give events that were recorded at one time slightly different times.",
        ),
        (
            (spells.status | event.terminal) & (spells.stop > first) & once,
            f"rows go on after {name!r}",
            "Flag only the row that it ends or, if it can happen again, write recurrent=True.",
        ),
    ):
        if wrong.any():
            refuse(f"{event.table}: {problem}", cohort.ids[spells.subject[wrong]], remedy)
    return spells[(spells.start < spells.stop) & ~(once & (spells.stop > first))]
