"""Empty cells and late visits: refused by default, or left out and counted."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from jaxtyping import Bool, Float

from jmjax.data.blocks import BLOCK, by_rows
from jmjax.data.cohort import Cohort
from jmjax.data.follow_up import FollowUp, at_rest
from jmjax.data.tables import is_empty, refuse
from jmjax.errors import DataError, MissingColumnError
from jmjax.kernels.arrays import Array
from jmjax.runtime import collectives
from jmjax.spec.expressions import HISTORY, Expression
from jmjax.spec.markers import Marker
from jmjax.spec.model import ModelSpec

# How far past the end of follow-up, as a share of the longest, rounding can always and can ever put a visit.
ROUNDING, COARSEST_ROUNDING = 1e-4, 1e-3


def observed(marker: Marker, cohort: Cohort) -> Bool[Array, " visit"]:
    return ~is_empty(cohort.by_visit[marker.column])


def read_between_visits(spec: ModelSpec) -> set[str]:
    """Covariates whose current value a hazard reads."""
    return _columns(spec, spec.hazard_factors(), stop_at=HISTORY)


def _columns(spec: ModelSpec, expressions: Iterable[Expression], stop_at: tuple[str, ...] = ()) -> set[str]:
    return {name for expression in expressions for name in expression.columns(stop_at)} - {spec.time}


def _any_filled(cohort: Cohort, columns: Iterable[str]) -> Bool[Array, " visit"]:
    filled = np.zeros(len(cohort.time), bool)
    for name in columns:
        filled |= ~is_empty(cohort.by_visit[name])
    return filled


def timed_rows(spec: ModelSpec, cohort: Cohort, without: Iterable[str] = ()) -> Bool[Array, " visit"]:
    """Rows whose time matters: those with a measurement, or a value that is read at other times."""
    carried = _columns(spec, (*spec.hazard_factors(), *spec.calls(*HISTORY))) & cohort.changing
    return _any_filled(cohort, spec.measured | carried.difference(without))


def _read_at_visits(
    spec: ModelSpec, cohort: Cohort, stop_at: tuple[str, ...] = ()
) -> dict[str, Bool[Array, " visit"]]:
    """For each column, the visits at which some marker's formula reads it."""
    needed: dict[str, Array] = {}
    for marker in spec.markers.values():
        measured = observed(marker, cohort)
        for name in _columns(spec, (marker.parsed.response, *spec.visit_factors(marker)), stop_at):
            needed[name] = needed[name] | measured if name in needed else measured
    return needed


def handle_empty_subjects(spec: ModelSpec, cohort: Cohort) -> Cohort:
    """Subjects with no value at all for a column that a hazard, or one of their measurements, reads."""
    in_history = _columns(spec, spec.calls(*HISTORY))
    needed = {
        name: cohort.has_any(visits)
        for name, visits in _read_at_visits(spec, cohort).items()
        if name in cohort.by_subject or name in in_history
    }
    everyone = np.ones(len(cohort.ids), bool)
    bounds = [
        side for e in spec.events.values() if e.is_interval for side in e.parsed.response.arguments[-2:]
    ]
    strict = [e.parsed.response for e in spec.events.values() if not e.is_interval]
    outcomes = spec.outcome_columns - (_columns(spec, bounds) - _columns(spec, strict))
    needed |= dict.fromkeys(outcomes | _columns(spec, spec.hazard_factors()), everyone)
    needed |= {spec.centre: everyone} if spec.centre else {}
    incomplete = ~everyone
    for name in sorted(needed):
        empty = needed[name] & _has_no_value(cohort, name)
        if empty.any() and spec.missing != "drop":
            refuse(
                f"{cohort.source[name]}: {name!r} is empty",
                cohort.ids[empty],
                'Fill it in, or leave those subjects out with missing="drop".',
                "subject",
            )
        incomplete |= empty
    if incomplete.all():
        raise DataError("Every subject has an empty covariate or outcome, so none is left.")
    return cohort.without_subjects(incomplete, "subjects with an empty covariate or outcome")


def _has_no_value(cohort: Cohort, name: str) -> Bool[Array, " subject"]:
    if name in cohort.by_subject:
        return is_empty(cohort.by_subject[name])
    return ~cohort.has_any(~is_empty(cohort.by_visit[name]))


def handle_empty_visits(spec: ModelSpec, cohort: Cohort) -> Cohort:
    """Visits with no time, or without a covariate that is read there or carried on from there."""
    needed = _read_at_visits(spec, cohort, stop_at=HISTORY)
    timed = timed_rows(spec, cohort)
    # A change in a table of rows is a visit at which nothing else is recorded.
    from_rows = [name for name, table in cohort.source.items() if table in cohort.tables]
    carried_from = _any_filled(cohort, spec.measured) if spec.markers else timed_rows(spec, cohort, from_rows)
    if spec.cluster in cohort.by_visit:
        # A row of the whole subject has no cluster's covariates.
        carried_from = carried_from & _any_filled(cohort, [str(spec.cluster)])
    needed |= {name: carried_from | needed.get(name, False) for name in read_between_visits(spec)}
    empty = {str(spec.time): timed & np.isnan(cohort.time)}
    for name in sorted(needed.keys() & cohort.by_visit.keys()):
        empty[name] = needed[name] & is_empty(cohort.by_visit[name])
    for name, rows in empty.items():
        if rows.any() and spec.missing != "drop":
            carry = f" Or write last({name}) to carry the previous value on." * (name in cohort.by_visit)
            refuse(
                f"visits: {name!r} is empty",
                cohort.ids_at(rows),
                f'Fill it in, or leave those rows out with missing="drop".{carry}',
            )
    cohort = cohort.without_visits(np.any(list(empty.values()), 0), "visits with an empty covariate")
    # In a single table, a row with no time stands for a subject with no visits.
    return cohort.without_visits(np.isnan(cohort.time))


def check_has_times(cohort: Cohort) -> None:
    """A survival model may be given untimed visits, so long as nothing in them changes."""
    if cohort.changing and len(cohort.time) and np.isnan(cohort.time).all():
        raise MissingColumnError(
            f"visits: {min(cohort.changing)!r} changes within a subject, and time={cohort.clock!r} gives no "
            "visit a time. Set time= to the column of visit times."
        )


def handle_late_visits(spec: ModelSpec, cohort: Cohort, follow_up: FollowUp, slack: float) -> Cohort:
    latest = np.where(at_rest(spec, follow_up), np.inf, follow_up.end + slack)
    late = by_rows(lambda rows: cohort.time[rows] > latest[cohort.subject[rows]], len(cohort.time))
    if late.any():
        late &= timed_rows(spec, cohort)
    if late.any() and spec.late_visits != "drop":
        refuse(
            f"visits: {spec.time!r} is after the end of follow-up",
            cohort.ids_at(late),
            "Check that visits and events use one time unit. If visits go on after the event, write "
            'Event(..., terminal=False); to leave them out, late_visits="drop".',
        )
    return cohort.without_visits(late, "visits after the end of follow-up")


def rounding_slack(cohort: Cohort, follow_up: FollowUp) -> float:
    """What rounding can explain: half of the last decimal place that either table has."""
    half_place = max(collectives.least(_last_place(times)) for times in (cohort.time, follow_up.end)) * 0.501
    return float(np.clip(half_place, ROUNDING * follow_up.span, COARSEST_ROUNDING * follow_up.span))


def _last_place(times: Float[Array, " row"]) -> float:
    def is_round(places: int) -> bool:
        blocks = (times[k : k + BLOCK] for k in range(0, len(times), BLOCK))
        return all(
            np.allclose(each, each.round(places), rtol=1e-7, atol=0, equal_nan=True) for each in blocks
        )

    return next((10.0**-k for k in range(5) if is_round(k)), 0.0)


def check_overlap(spec: ModelSpec, cohort: Cohort, follow_up: FollowUp) -> None:
    timed = timed_rows(spec, cohort) & ~np.isnan(cohort.time)
    if not spec.events or not collectives.anywhere(timed.any()):
        return
    slack, last = ROUNDING * follow_up.span, np.max([o.last for o in follow_up.outcomes.values()], 0)

    def overlap(rows: slice) -> bool:
        time, subject = cohort.time[rows], cohort.subject[rows]
        return (
            timed[rows] & (time >= follow_up.entry[subject] - slack) & (time <= last[subject] + slack)
        ).any()

    overlaps = any(overlap(slice(k, k + BLOCK)) for k in range(0, len(timed), BLOCK))
    if not collectives.anywhere(overlaps) and timed.any():
        time, subject = cohort.time[timed], cohort.subject[timed]
        refuse(
            f"visits: {spec.time!r} runs from {time.min():g} to {time.max():g} and time at risk from "
            f"{follow_up.entry.min():g} to {last.max():g}; they never overlap",
            cohort.ids[subject],
            "Put visits and Surv() on one clock, such as age or time since entry.",
        )
