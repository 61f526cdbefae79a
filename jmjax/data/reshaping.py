"""Making the tables that events read from those that a study keeps: `transitions` and `onset`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jmjax.data.cohort import Cohort
from jmjax.data.expressions import Evaluator, check_compared_text
from jmjax.data.records import FLAG_ADVICE, where_filled
from jmjax.data.spells import Steps
from jmjax.data.tables import Table, refuse
from jmjax.errors import MissingColumnError, ModelError, unknown
from jmjax.kernels.arrays import Array
from jmjax.kernels.associations import ASSOCIATIONS
from jmjax.spec.expressions import HAPPENED, HISTORY, Expression, column, parse_expression
from jmjax.spec.model import FROM, TO
from jmjax.spec.parts import as_list, check_choice

CENSORED = "censored"


def transitions(
    subjects: Any,
    states: Mapping[str, str | Sequence[str]],
    *,
    initial: str,
    end: str,
    entry: str | None = None,
    absorbing: str | Sequence[str] = (),
    keep: str | Sequence[str] = (),
    id: str = "id",
) -> pd.DataFrame:
    """A row for each stay in a state: `id, start, stop, from, to`. `to` is `"censored"` if it was not left.

    Args:
        subjects: a row for each subject, as a pandas, polars or Arrow table.
        states: for each state that can be entered, the column of that time, which is empty for never; or
            `(time, flag)`, where the flag is a 0/1 column or a condition such as `"status == 'dead'"`.
        initial: the state that everyone is in at first.
        end, entry: the columns of the times at which follow-up ends, and begins if not at 0. Someone who
            entered a state by then starts in it.
        absorbing: the states that end follow-up, even before `end`.
        keep: more columns to carry over.

    Raises:
        DataError: two states are entered at one time, or one after follow-up ended.
    """
    entered, kept = _read_states(states, initial), as_list(keep)
    names, final = [str(initial), *entered], list(map(str, as_list(absorbing)))
    for name in final:
        check_choice("state in absorbing=", name, entered)
    limits = [_name("end", end), *([] if entry is None else [_name("entry", entry)])]
    for name in {id, *kept} & {"start", "stop", FROM, TO}:
        raise ModelError(f"The rows have a column {name!r} of their own. Rename that one.")
    read = [*limits, *(part for parts in entered.values() for part in parts)]
    table, cohort = _as_cohort("subjects", subjects, id, read, [_name("keep", name).name for name in kept])
    _require(~pd.Index(table.id_codes).duplicated(), cohort, f"{id!r} repeats", "Give each subject one row.")
    last, *given = (_filled(limit, cohort) for limit in limits)
    first = given[0] if given else np.zeros(len(last))
    _require(
        (first >= 0) & (first <= last), cohort, f"{end!r} is before the entry, or 0,", "Correct the times."
    )

    times = np.array([_time_entered(name, cohort, *parts) for name, parts in entered.items()])
    last = np.fmin.reduce([last, *times[np.isin(list(entered), final)]])
    for k, (name, time) in enumerate(zip(entered, times, strict=True)):
        problem = f"{name!r} is entered, but follow-up ends as it begins,"
        _require(np.isnan(time) | (first < last), cohort, problem, "Correct the times, or leave them out.")
        _require(~(time > last), cohort, f"{name!r} is entered after follow-up ended", "Correct the times.")
        for other, earlier in zip(entered, times[:k], strict=False):
            advice = "If one followed the other, give the earlier a slightly earlier time."
            _require(time != earlier, cohort, f"{other!r} and {name!r} are entered at one time", advice)

    state, subject = np.nonzero(~np.isnan(times))
    stays = Steps.of(np.zeros(len(last), int), subject, times[state, subject], state + 1)
    start = np.maximum(stays.start, first[stays.subject])
    stop = np.minimum(stays.next_start, last[stays.subject])
    labels, lasting = np.array([*names, CENSORED], object), start < stop
    target = np.where(np.isinf(stays.next_start), -1, np.roll(stays.value, -1))
    columns = {"start": start, "stop": stop, FROM: labels[stays.value], TO: labels[target]}
    carried = table.frame[list(dict.fromkeys([id, *kept]))].take(stays.subject).reset_index(drop=True)
    rows = pd.concat([carried[[id]], pd.DataFrame(columns), carried.drop(columns=id)], axis=1)
    return rows[lasting].reset_index(drop=True)


def onset(visits: Any, condition: str, *, time: str, id: str = "id") -> pd.DataFrame:
    """When a condition such as `"ascites == 1"` first held, for `Interval()`: `id, lower, upper`.

    `upper` is the first visit with it, or empty. `lower` is the last visit without it before then, or 0.
    A visit at which one of its columns is empty says nothing, and recovery is ignored.
    """
    flag, clock = _condition("condition", condition), _name("time", time)
    table, cohort = _as_cohort("visits", visits, id, [flag, clock])
    holds, subject = _zero_or_one(flag, cohort), table.id_codes
    seen = where_filled(clock, cohort, Evaluator())
    _require(np.isnan(holds) | ~np.isnan(seen), cohort, f"{time!r} is empty", "Fill it in.")
    lower, upper = np.zeros(len(table.keys)), np.full(len(table.keys), np.nan)
    np.fmin.at(upper, subject[holds == 1], seen[holds == 1])
    before = (holds == 0) & ~(seen >= upper[subject])
    np.maximum.at(lower, subject[before], seen[before])
    # Whoever had it before time 0 has it from the start.
    return pd.DataFrame({id: table.given_ids, "lower": lower, "upper": np.maximum(upper, 0)})


def _read_states(states: Any, initial: Any) -> dict[str, list[Expression]]:
    if not (isinstance(states, Mapping) and states):
        raise ModelError(
            "states must map each state to its time, as in {'ill': 'onset', 'dead': ('years', 'died')}."
        )
    names = [str(initial), *map(str, states), CENSORED]
    for name in (name for name in names if names.count(name) > 1):
        raise ModelError(f"initial=, each state and {CENSORED!r} need different names; got {name!r} twice.")
    found = {}
    for name, given in states.items():
        if len(parts := as_list(given)) not in (1, 2):
            raise ModelError(f"The state {name!r} needs a time, or (time, flag); got {given!r}.")
        flags = [_condition(f"The flag of {name!r}", flag) for flag in parts[1:]]
        found[str(name)] = [_name(f"The time of {name!r}", parts[0]), *flags]
    return found


def _name(what: str, given: Any) -> Expression:
    if not isinstance(given, str):
        raise ModelError(f"{what} must name a column; got {given!r}.")
    return column(given)


def _condition(what: str, given: Any) -> Expression:
    parsed = parse_expression(given) if isinstance(given, str) else None
    if parsed is None or not parsed.columns() or parsed.calls(*HISTORY, *HAPPENED, *ASSOCIATIONS):
        raise ModelError(f'{what} must be a 0/1 column, or a comparison such as "grade > 2"; got {given!r}.')
    return parsed


def _as_cohort(
    name: str, given: Any, id: str, read: Iterable[Expression], kept: Iterable[str] = ()
) -> tuple[Table, Cohort]:
    """Each row stands for a subject."""
    wanted, none = {name for expression in read for name in expression.columns()}, np.zeros(0, int)
    table = Table.wrap(name, given, _name("id", id).name, frozenset({id, *wanted, *kept}))
    for absent in sorted(wanted.union(kept).difference(table.frame.columns)):
        raise MissingColumnError(f"{name}: " + unknown("column", absent, table.frame.columns))
    columns = {each: table[each] for each in wanted}
    return table, Cohort(table.ids, None, none, none, columns, {}, dict.fromkeys(columns, name))


def _require(sound: Bool[Array, " row"], cohort: Cohort, problem: str, advice: str) -> None:
    if not sound.all():
        refuse(f"{next(iter(cohort.source.values()))}: {problem}", cohort.ids[~sound], advice)


def _filled(time: Expression, cohort: Cohort) -> Float[Array, " row"]:
    values = where_filled(time, cohort, Evaluator())
    _require(~np.isnan(values), cohort, f"{time.text!r} is empty", "Fill it in.")
    return values


def _zero_or_one(flag: Expression, cohort: Cohort) -> Float[Array, " row"]:
    """Or NaN, where the table does not say."""
    check_compared_text(flag, cohort, fitting=False)
    values = where_filled(flag, cohort, Evaluator(), FLAG_ADVICE)
    _require(
        np.isnan(values) | np.isin(values, (0, 1)), cohort, f"{flag.text!r} is neither 0 nor 1", FLAG_ADVICE
    )
    return values


def _time_entered(
    name: str, cohort: Cohort, time: Expression, flag: Expression | None = None
) -> Float[Array, " row"]:
    values = where_filled(time, cohort, Evaluator())
    if flag is not None:
        happened = _zero_or_one(flag, cohort)
        _require(~np.isnan(happened), cohort, f"{flag.text!r} is empty", "Fill it in.")
        problem = f"{name!r} is entered, but {time.text!r} is empty"
        _require((happened == 0) | ~np.isnan(values), cohort, problem, "Give its time.")
        values[happened == 0] = np.nan
    _require(~(values < 0), cohort, f"{time.text!r} is negative", "Write 0 for a state held from the start.")
    return values
