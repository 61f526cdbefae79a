"""Empty cells and late visits: refused by default, or left out and counted."""

from dataclasses import replace

import numpy as np
from jaxtyping import Bool, Float

from jmjax.data.cohort import Cohort
from jmjax.data.follow_up import FollowUp
from jmjax.data.tables import is_empty, refuse
from jmjax.errors import DataError
from jmjax.kernels.arrays import Array
from jmjax.spec.model import HISTORY, ModelSpec
from jmjax.spec.parts import Marker

# A visit this far past the end of follow-up, as a share of the longest, is there by rounding.
ROUNDING = 1e-4
_EMPTY_ADVICE = 'Fill it in, or leave those {} out with missing="drop".'


def observed(marker: Marker, cohort: Cohort) -> Bool[Array, " visit"]:
    return ~is_empty(cohort.by_visit[marker.column])


def read_between_visits(spec: ModelSpec) -> set[str]:
    """Covariates that a hazard reads, itself or through a marker's trajectory."""
    factors = [factor for name, factor in spec.factors() if name in spec.events]
    for marker in spec.trajectories_read:
        parsed = spec.markers[marker].parsed
        factors += [factor for factor in parsed.factors() if factor not in parsed.offsets]
    return {name for factor in factors for name in factor.columns(stop_at=HISTORY)} - {spec.time}


def handle_empty(spec: ModelSpec, cohort: Cohort) -> Cohort:
    cohort = _with_outcomes_by_subject(spec, cohort)
    at_visits = {name: np.zeros(len(cohort.time), bool) for name in (*cohort.by_visit, *cohort.by_subject)}
    measured = _any_observed(spec, cohort)
    for marker in spec.markers.values():
        expressions = (marker.parsed.response, *marker.parsed.factors())
        for name in {name for e in expressions for name in e.columns(stop_at=HISTORY)} - {spec.time}:
            at_visits[name] |= observed(marker, cohort)
    between = read_between_visits(spec)
    for name in between & cohort.by_visit.keys():
        at_visits[name] |= measured if spec.markers else True

    lacking = np.zeros(len(cohort.time), bool)
    for name, values in {spec.time: cohort.time, **cohort.by_visit}.items():
        empty = is_empty(values) & (at_visits[name] if name != spec.time else _any_filled(spec, cohort))
        if empty.any() and spec.missing != "drop":
            refuse(
                f"visits: {name!r} is empty", cohort.ids[cohort.subject[empty]], _EMPTY_ADVICE.format("rows")
            )
        lacking |= empty
    if np.isinf(cohort.time).any():
        refuse(
            f"visits: {spec.time!r} is infinite",
            cohort.ids[cohort.subject[np.isinf(cohort.time)]],
            "Correct it.",
        )

    # A subject's own value is needed if any hazard, or any of their measurements, reads it.
    visited = {
        name: np.bincount(cohort.subject[rows], minlength=len(cohort.ids)) > 0
        for name, rows in at_visits.items()
    }
    cohort = cohort.without("visits with an empty covariate", visits=lacking) if lacking.any() else cohort
    if np.isnan(cohort.time).any():
        cohort = replace(cohort.without("", visits=np.isnan(cohort.time)), dropped=cohort.dropped)
    cohort = cohort.with_constants_by_subject()
    in_history = {
        name for _, f in spec.factors() for n in f.walk() if n.is_call(*HISTORY) for name in n.columns()
    }
    incomplete = np.zeros(len(cohort.ids), bool)
    for name in sorted(visited):
        always = name in between | in_history | spec.outcome_columns
        if name not in cohort.by_subject and not always:
            continue
        values = (
            cohort.by_subject[name]
            if name in cohort.by_subject
            else cohort.first_filled(cohort.by_visit[name])
        )
        empty = is_empty(values) & (always | (visited[name] & (name not in cohort.by_visit)))
        if empty.any() and spec.missing != "drop":
            where = f"{cohort.source[name]}: {name!r} is empty"
            refuse(where, cohort.ids[empty], _EMPTY_ADVICE.format("subjects"), "subject")
        incomplete |= empty
    if incomplete.all():
        raise DataError("Every subject has an empty covariate or outcome, so none is left to fit.")
    return (
        cohort.without("subjects with an empty covariate or outcome", incomplete)
        if incomplete.any()
        else cohort
    )


def _any_observed(spec: ModelSpec, cohort: Cohort) -> Bool[Array, " visit"]:
    return np.any(
        [np.zeros(len(cohort.time), bool), *(observed(m, cohort) for m in spec.markers.values())], 0
    )


def _any_filled(spec: ModelSpec, cohort: Cohort) -> Bool[Array, " visit"]:
    """Rows whose time matters. In a single table, a subject with no visits has a row with no time."""
    changing = (
        cohort.by_visit.keys() - cohort.with_constants_by_subject().by_subject.keys()
        if np.isnan(cohort.time).any()
        else ()
    )
    return np.any([_any_observed(spec, cohort), *(~is_empty(cohort.by_visit[name]) for name in changing)], 0)


def _with_outcomes_by_subject(spec: ModelSpec, cohort: Cohort) -> Cohort:
    outcomes = {}
    for name in sorted(spec.outcome_columns - cohort.by_subject.keys()):
        outcomes[name] = cohort.first_filled(cohort.by_visit[name])
        differs = cohort.differs_from(cohort.by_visit[name], outcomes[name])
        if differs.any():
            refuse(
                f"visits: the outcome {name!r} changes within a subject",
                cohort.ids[cohort.subject[differs]],
                "Give each subject one value, or put it in a table of subjects.",
            )
    by_visit = {name: values for name, values in cohort.by_visit.items() if name not in outcomes}
    return replace(cohort, by_subject=cohort.by_subject | outcomes, by_visit=by_visit)


def handle_late_visits(spec: ModelSpec, cohort: Cohort, follow_up: FollowUp, fitting: bool) -> Cohort:
    measured = _any_observed(spec, cohort)
    if not spec.events or not measured.any():
        return cohort
    slack = ROUNDING * follow_up.span
    if fitting:
        _check_overlap(spec, cohort, follow_up, measured, slack)
    late = measured & (cohort.time > follow_up.end[cohort.subject] + slack)
    if not late.any():
        return cohort
    if spec.late_visits != "drop":
        refuse(
            f"visits: {spec.time!r} is after the end of follow-up",
            cohort.ids[cohort.subject[late]],
            "Check that visits and events use one time unit. If visits go on after the event, write "
            'Event(..., terminal=False); to leave them out, late_visits="drop".',
        )
    return cohort.without("visits after the end of follow-up", visits=late)


def _check_overlap(
    spec: ModelSpec, cohort: Cohort, follow_up: FollowUp, measured: Array, slack: float
) -> None:
    time: Float[Array, " visit"] = cohort.time
    last = np.max([outcome.stop for outcome in follow_up.outcomes.values()], 0)
    during = (time >= follow_up.entry[cohort.subject] - slack) & (time <= last[cohort.subject] + slack)
    if not (during & measured).any():
        refuse(
            f"visits: {spec.time!r} runs from {time.min():g} to {time.max():g} and time at risk from "
            f"{follow_up.entry.min():g} to {last.max():g}; they never overlap",
            cohort.ids[cohort.subject[measured]],
            "Put visits and Surv() on one clock, such as age or time since entry.",
        )
