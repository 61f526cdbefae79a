"""A cohort before anything has happened to it: who is in it, and when they are to be seen."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jmjax.data.cleaning import handle_empty_subjects, handle_empty_visits
from jmjax.data.clusters import with_clusters
from jmjax.data.cohort import Cohort
from jmjax.data.design import Design, learn
from jmjax.data.expressions import Evaluator
from jmjax.data.follow_up import FollowUp, Outcome
from jmjax.data.further import join_all
from jmjax.data.gaps import Gaps
from jmjax.data.history import Reading, read_times
from jmjax.data.ragged import Groups
from jmjax.data.records import state_numbers
from jmjax.data.rows import Rows
from jmjax.data.spells import Steps, Timed
from jmjax.data.tables import Table, as_frame, is_empty, numbers, refuse
from jmjax.data.transforms import BASES, learns
from jmjax.errors import DataError, ModelError
from jmjax.kernels.arrays import Array
from jmjax.kernels.associations import ASSOCIATIONS
from jmjax.kernels.baselines import BASELINES
from jmjax.kernels.curves import PiecewisePolynomial
from jmjax.spec.expressions import Expression
from jmjax.spec.model import FROM, ModelSpec
from jmjax.spec.parts import check_choice, is_count, is_number

MAX_SUBJECTS, MAX_VISITS = 10_000_000, 100_000_000
# No formula can name this column.
ROW = "`row`"


@dataclass(frozen=True)
class Planned:
    """`subjects` is row for row with `cohort`, whose measurements are placeholders."""

    # The rows of visits as they were given. Each of the cohort's visits copies one, which is in its `ROW`.
    schedule: pd.DataFrame | None
    subjects: pd.DataFrame
    cohort: Cohort
    starts: dict[str, Float[Array, " subject"]]
    entry: Float[Array, " subject"]
    end: Float[Array, " subject"]
    # The column that each event's time goes in, if there is one.
    written: dict[str, str | None]
    # Numbered as in the model's states.
    first_state: Float[Array, " subject"]
    # The recurrent event at which visits are made, if they are not scheduled.
    visit_event: str | None
    # By table, in a cohort that is to be like an observed one.
    gaps: Mapping[str | None, Gaps] = field(default_factory=dict)

    def of(self, chosen: Int[Array, " subject"]) -> "Planned":
        """Those subjects' cohort and times. The table of `subjects` is left as it is."""
        return replace(
            self,
            cohort=self.cohort.take(chosen),
            starts={name: start[chosen] for name, start in self.starts.items()},
            entry=self.entry[chosen],
            end=self.end[chosen],
            first_state=self.first_state[chosen],
        )

    def take(self, spec: ModelSpec, chosen: Int[Array, " subject"]) -> "Planned":
        """Those subjects, under new ids from 1."""
        _check_size(len(chosen), len(self.cohort.time) * len(chosen) // len(self.end))
        subjects = self.subjects.take(chosen)
        subjects[spec.id] = ids = np.arange(1, len(chosen) + 1)
        taken = self.of(chosen)
        return replace(taken, subjects=subjects, cohort=replace(taken.cohort, ids=ids))

    def with_visits(self, later: Timed) -> "Planned":
        """Each subject's one visit, at entry, and copies of it at these times."""
        cohort = self.cohort
        visits = Timed(
            np.append(cohort.subject, later.subject), np.append(cohort.time, later.start)
        ).in_order()
        copied = {name: values[visits.subject] for name, values in cohort.by_visit.items()}
        return replace(
            self, cohort=replace(cohort, subject=visits.subject, time=visits.start, by_visit=copied)
        )

    def visits(
        self, spec: ModelSpec, kept: Bool[Array, " visit"], measured: Mapping[str, Array]
    ) -> pd.DataFrame | None:
        if self.schedule is None:
            return None
        cohort = self.cohort
        own: dict[Any, Any] = {name: values[kept] for name, values in measured.items()}
        for name in spec.measured if spec.cluster else ():
            if (unmeasured := is_empty(cohort.by_visit[name])[kept]).any():
                own[name] = pd.Series(own[name]).mask(unmeasured).to_numpy()
        own[spec.id], own[spec.time] = (
            self.subjects[spec.id].array.take(cohort.subject[kept]),
            cohort.time[kept],
        )
        rows = np.asarray(cohort.by_visit[ROW])[kept]
        copied = {name: self.schedule[name].array.take(rows) for name in self.schedule if name not in own}
        return pd.DataFrame(dict.fromkeys(self.schedule) | own | copied, copy=False)

    def following(self, origin: float, stop: Float[Array, " subject"], from_origin: bool) -> FollowUp:
        """With no events. `from_origin` includes the time before a delayed entry."""
        none = np.zeros(len(stop), bool)
        outcomes = {name: Outcome(np.minimum(start, stop), stop, none) for name, start in self.starts.items()}
        entry = self.entry if from_origin else np.full(len(stop), origin)
        return FollowUp(outcomes, origin, entry, stop, Steps.steady(self.first_state))


def plan(spec: ModelSpec, subjects: Any, visit_times: Any, follow_up: Any) -> Planned:
    if is_count(subjects):
        _check_size(subjects, 0)
        subjects = pd.DataFrame(index=range(subjects))
    ends = [follow_up] if isinstance(follow_up, str) else []
    subjects = as_frame("subjects", subjects, spec.columns.union(ends), spec.id)
    if spec.id not in subjects:
        subjects = subjects.assign(**{spec.id: np.arange(1, len(subjects) + 1)})
    roster = Table.wrap("subjects", subjects, spec.id, spec.columns)
    if not isinstance(follow_up, str) and (spec.events or follow_up is not None) and not is_number(follow_up):
        raise ModelError(
            f"follow_up= must be the time at which follow-up ends, or a column; got {follow_up!r}."
        )
    visit_event = _visit_event(spec, visit_times)
    visits, listed = _schedule(spec, roster, [0.0] if visit_event else visit_times)
    # A table's rows start where the subjects say, if they have that column.
    starts = {
        name: event.start
        for name, event in spec.events.items()
        if (not event.table or (event.start and event.start.columns() <= set(roster.frame.columns)))
        and (event.start or not event.is_interval)
    }
    once = {name for start in starts.values() if start for name in start.columns()}
    stops = {
        n: e.parsed.response.arguments[-2] for n, e in spec.events.items() if not (e.table or e.is_interval)
    }
    written = {name: _written(spec, stop, once, roster) for name, stop in stops.items()}
    once |= {name for event, stop in stops.items() for name in stop.columns() - {written[event]}}
    for name in sorted(once.intersection(written.values())):
        raise ModelError(f"{name!r} is one event's time, so another's Surv() cannot read it in a simulation.")
    reading = Reading.of(spec, once | ({follow_up} if isinstance(follow_up, str) else set()))
    cohort = join_all(reading, visits, roster.frame, None, False)
    cohort.by_visit[ROW], cohort.by_subject[ROW] = np.arange(len(cohort.time)), np.arange(len(cohort.ids))
    cohort = handle_empty_visits(reading, handle_empty_subjects(reading, cohort))

    rows, zero = Rows.of_subjects(cohort), np.zeros(len(cohort.ids))
    times = {name: Evaluator().number(start, rows) if start else zero for name, start in starts.items()}
    entry, end = (
        np.min(list(times.values()) or [zero + (spec.origin or 0.0) * bool(spec.events)], 0),
        zero + np.inf,
    )
    times = {name: times.get(name, entry) for name in spec.events}
    if visit_event:
        cohort = replace(cohort, time=entry[cohort.subject])
    if isinstance(follow_up, str):
        end = numbers(cohort.by_subject[follow_up], f"subjects: {follow_up!r}", cohort.ids)
        # An event's own column is in the unit that Surv() converts from, as in Surv(days / 365.25, dead).
        for name in [name for name in stops if written[name] == follow_up][:1]:
            end = Evaluator().number(stops[name], rows)
    elif follow_up is not None:
        end = zero + follow_up
    latest = np.max([entry, *times.values()], 0)
    if spec.events and (wrong := ~np.isfinite(end) | (end < latest) | (entry < 0)).any():
        advice = "Both are times on the model's one clock, from 0 up."
        refuse("subjects: follow-up does not end after it starts", cohort.ids[wrong], advice, "subject")
    unheld = cohort.time > end[cohort.subject]
    if listed and spec.events:
        unheld |= cohort.time < entry[cohort.subject]
    kept = roster.frame.take(np.asarray(cohort.by_subject[ROW]))
    first_state = _first_states(spec, roster)[np.asarray(cohort.by_subject[ROW])]
    cohort = with_clusters(spec, cohort.without_visits(unheld))
    return Planned(visits, kept, cohort, times, entry, end, written, first_state, visit_event)


def _visit_event(spec: ModelSpec, visit_times: Any) -> str | None:
    if not isinstance(visit_times, str):
        return None
    check_choice(
        "recurrent event in visit_times=:",
        visit_times,
        [n for n, e in spec.events.items() if e.recurrent and not e.is_panel],
    )
    if any(factor.columns() & spec.measured for factor in spec.hazard_factors()):
        raise ModelError("With visits at events, a hazard that reads first() or last() cannot be simulated.")
    return visit_times


def _first_states(spec: ModelSpec, roster: Table) -> Float[Array, " subject"]:
    if not (spec.states and FROM in roster):
        return np.zeros(len(roster.frame))
    state = state_numbers(spec, roster[FROM])
    direct = {
        e.transition[1] for e in spec.events.values() if e.transition and e.transition[0] == spec.states[0]
    }
    tabled = any(event.table and event.transition for event in spec.events.values())
    left = [e.transition[0] for e in spec.events.values() if e.transition]
    usable = [
        k for k, name in enumerate(spec.states) if k == 0 or (name in left and (tabled or name in direct))
    ]
    if (wrong := ~np.isin(state, usable)).any():
        advice = f"Use one of {', '.join(repr(spec.states[k]) for k in usable)}."
        refuse(f"subjects: {FROM!r} is not a state to start in", roster.ids[wrong], advice, "subject")
    return state


def _written(spec: ModelSpec, stop: Expression, starts: set[str], roster: Table) -> str | None:
    """In `exit - entry`, the column that the subjects lack, or else the first."""
    known = (spec.covariates | starts) - {spec.time}
    free = [node.name for node in stop.walk() if node.kind == "column" and node.name not in known]
    return next(iter([name for name in free if name not in roster] or free), None)


def _schedule(spec: ModelSpec, roster: Table, visit_times: Any) -> tuple[pd.DataFrame | None, bool]:
    """Sorted as a cohort's visits are, and whether it is one list for everybody."""
    clock, placeholders = str(spec.time), dict.fromkeys(sorted(spec.measured), 1.0)
    if visit_times is None:
        if spec.markers or any(event.is_interval for event in spec.events.values()):
            raise ModelError("visit_times= must be a list of times, or a table with a row for each visit.")
        return None, False
    if spec.time is None:
        raise ModelError("This model has no time=, so it has no visits. Leave visit_times= out.")
    if not hasattr(visit_times, "columns"):
        times = np.sort(read_times("visit_times", visit_times))
        _check_size(len(roster.frame), len(roster.frame) * len(times))
        ids = roster.frame[spec.id].repeat(len(times)).array
        return pd.DataFrame({spec.id: ids, clock: np.tile(times, len(roster.frame)), **placeholders}), True
    table = Table.wrap("visit_times", visit_times, spec.id, spec.columns)
    if clock not in table:
        raise DataError(f"visit_times needs the column {clock!r}.")
    time, subject = numbers(table[clock], f"visit_times: {clock!r}", table.ids), table.positions_in(roster)
    if (wrong := ~np.isfinite(time) | (subject < 0)).any():
        refuse(
            "visit_times: the time is empty, or the id is not in subjects,", table.ids[wrong], "Remove them."
        )
    covariates = sorted(spec.covariates.intersection(table.frame.columns) - {clock} - spec.measured)
    frame = table.frame[[spec.id, *covariates]].assign(**{clock: time}, **placeholders)
    for marker in spec.markers.values() if spec.cluster else ():
        if marker.column in table and not (marker.cluster and marker.column in spec.missing_flags):
            frame.loc[is_empty(table[marker.column]), marker.column] = np.nan
        elif not marker.cluster:
            # It is measured once a visit, however many rows the clusters take.
            read = {name for factor in spec.visit_factors(marker) for name in factor.columns()}
            spare = frame.duplicated([spec.id, clock, *read.intersection(covariates)]).to_numpy()
            frame.loc[spare, marker.column] = np.nan
    return frame[list(dict.fromkeys([spec.id, clock, *frame]))].take(np.lexsort((time, subject))), False


def _check_size(subjects: int, visits: int) -> None:
    if subjects > MAX_SUBJECTS or visits > MAX_VISITS:
        raise ModelError(f"A simulated cohort may have {MAX_SUBJECTS:,} subjects and {MAX_VISITS:,} visits.")


def design_of(
    spec: ModelSpec,
    planned: Planned,
    bases: Mapping[Expression, PiecewisePolynomial],
    placed: Collection[str],
    origin: float | None,
) -> Design:
    """Knots and categories from the plan, where a fit would learn them from what was observed.

    A fit may have lent `bases`, its `origin`, and baselines for the events in `placed`.
    """
    for call in spec.calls(*BASES):
        measured = call.columns() & spec.measured or (call.calls(*ASSOCIATIONS) and learns(call))
        if (measured or call.is_call("fpca")) and call not in bases:
            raise ModelError(
                f"{call.text} needs measurements to learn from. Simulate from a fit, or write numbers."
            )
    for name, marker in spec.markers.items():
        if marker.left_open:
            raise ModelError(
                f"To simulate {name!r} without a fit, give it {'= and '.join(marker.left_open)}=."
            )
    for name, event in spec.events.items():
        if event.baseline == "cox" and name not in placed:
            raise ModelError(
                f"A cox baseline has no terms, so simulate {name!r} from a fit, or use 'piecewise'."
            )
        by_events = BASELINES[event.baseline].takes_knots and event.baseline != "pspline"
        if by_events and event.knots is None and name not in placed:
            raise ModelError(
                f"To simulate {name!r} without a fit, give its {event.baseline} baseline knots=."
            )
    if spec.markers and not len(planned.cohort.time):
        raise DataError("No visit falls within follow-up. visit_times and follow_up are on one clock.")
    origin = float(next(time for time in (spec.origin, origin, planned.entry.min()) if time is not None))
    follow_up = planned.following(origin, planned.end, from_origin=True)
    return learn(spec, planned.cohort, follow_up, Evaluator(dict(bases)), 0.0)


def jittered(spec: ModelSpec, planned: Planned, shifts: Float[Array, " visit"]) -> Planned:
    """Each visit but a subject's first is moved, to between that first and the end of follow-up."""
    cohort = planned.cohort
    if not shifts.any() or planned.visit_event:
        return planned
    first = Groups.of(cohort.subject, len(cohort.ids)).first[cohort.subject]
    time = np.where(first == cohort.visit_starts, cohort.time, cohort.time + shifts[cohort.visit_starts])
    # Reflected, since a tie could give a covariate two values at one time.
    time = np.minimum(time, 2 * planned.end[cohort.subject] - time)
    time = cohort.time[first] + abs(time - cohort.time[first])
    # Complex numbers sort by subject, then time, and quickly when they are nearly in order.
    order = np.argsort(cohort.subject + 1j * time, kind="stable")
    cohort = replace(
        cohort, time=time[order], by_visit={name: v[order] for name, v in cohort.by_visit.items()}
    )
    return replace(planned, cohort=with_clusters(spec, cohort, cohort.changing - cohort.nested))
