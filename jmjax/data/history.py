"""The tables as they stood at a landmark. A *case* is one subject at one landmark."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jmjax.data.cleaning import check_has_times, handle_empty_subjects, handle_empty_visits, timed_rows
from jmjax.data.clusters import check_not_copied, cluster_covariates, with_clusters
from jmjax.data.cohort import Cohort
from jmjax.data.compared import check_categories, check_texts
from jmjax.data.design import Dataset, Design, read_dataset
from jmjax.data.events import EventDesign
from jmjax.data.follow_up import FollowUp, Outcome, check_entries, with_happened
from jmjax.data.further import join_all
from jmjax.data.known import followed_to, read_known
from jmjax.data.markers import read_visits
from jmjax.data.pieces import changing_columns
from jmjax.data.records import Records
from jmjax.data.risk import read_risk
from jmjax.data.rows import Rows
from jmjax.data.spells import Steps
from jmjax.data.tables import as_frame, numbers, refuse
from jmjax.errors import DataError, MissingColumnError, ModelError, unknown
from jmjax.kernels.arrays import Array
from jmjax.runtime.memory import require
from jmjax.spec.model import ModelSpec
from jmjax.spec.parts import as_list, is_number
from jmjax.spec.signals import positions

MAX_TIMES = 1_000
MAX_CASES = 20_000_000
# Memory at the landmarks: copies of each number in their visits, and numbers for each case.
COPIES, CASE_NUMBERS = 2, 40
IN_SEVERAL_CALLS = "Ask for fewer subjects, landmarks or times in one call."
# How far predictions reach, in lengths of the fitted follow-up. Areas under curves are tabulated so far.
REACH = 16
# No formula can name this column.
_CASE = "`case`"


@dataclass(frozen=True)
class History:
    """`past` has a "subject" for each case, followed up to its landmark. Cases are in the tables' order."""

    past: Dataset
    landmark: Float[Array, " case"]
    # For what lies ahead, as in `read_risk`.
    through: Cohort | None = None


@dataclass(frozen=True)
class Reading(ModelSpec):
    """A model whose outcomes need not be in the tables. `once` are read instead, one value a subject."""

    once: frozenset[str] = frozenset()

    @classmethod
    def of(cls, spec: ModelSpec, once: Iterable[str] = ()) -> "Reading":
        return cls(**{f.name: getattr(spec, f.name) for f in fields(ModelSpec)}, once=frozenset(once))

    def __post_init__(self) -> None:
        pass

    @property
    def outcome_columns(self) -> set[str]:
        return set(self.once)


def read_times(name: str, given: Any) -> Float[Array, " time"]:
    """One number or several, as given."""
    values = as_list(given)
    if not 0 < len(values) <= MAX_TIMES or not all(map(is_number, values)):
        raise ModelError(
            f"{name}= must be a number, or a list of up to {MAX_TIMES:,} numbers; got {repr(given)[:80]}."
        )
    return np.array(list(dict.fromkeys(values)), float)


def check_reach(
    design: Design, name: str, times: Float[Array, "*any"], earliest: float | None = None
) -> None:
    if not design.spec.events:
        return
    first, last = design.origin if earliest is None else earliest, design.origin + REACH * design.span
    if times.min() < first:
        raise ModelError(f"{name} is {times.min():g}, before the origin of the clock, {design.origin:g}.")
    if times.max() > last:
        raise ModelError(
            f"{name} is {times.max():g}, but follow-up in the fitted data ended at "
            f"{design.origin + design.span:g}, and predictions reach to {last:g} at most. Check the unit."
        )


def as_frames(spec: ModelSpec, visits: Any, subjects: Any, also: Iterable[str]) -> dict[str, pd.DataFrame]:
    given = {"visits": visits, "subjects": subjects}
    wanted = spec.columns.union(also)
    return {
        name: as_frame(name, table, wanted, spec.id) for name, table in given.items() if table is not None
    }


def join_new(
    design: Design, visits: Any, subjects: Any, also: Iterable[str] = (), tables: Any = None
) -> Cohort:
    """Tables that need hold no outcomes and no visits. `also` are further columns, one value a subject."""
    spec, also = design.spec, set(also)
    frames = as_frames(spec, visits, subjects, also)
    present = {
        column
        for name, frame in frames.items()
        for column in spec.outcome_columns.intersection(frame.columns)
        if column != spec.time or name == "subjects" or not spec.markers
    }
    if spec.markers and list(frames) == ["visits"] and not spec.measured & set(frames["visits"].columns):
        wanted = min(spec.measured)
        raise MissingColumnError(
            f"visits: {unknown('column', wanted, frames['visits'].columns)} For subjects with no visits, "
            "write subjects=."
        )
    if "subjects" in frames and not len(frames.get("visits", ())):
        frames.pop("visits", None)
        if spec.markers:
            own = (spec.limit_columns | positions(spec)).difference(frames["subjects"].columns)
            frames["visits"] = pd.DataFrame(columns=sorted({spec.id, str(spec.time), *spec.measured, *own}))
    cohort = join_all(
        Reading.of(spec, present | also), frames.get("visits"), frames.get("subjects"), tables, False
    )
    check_has_times(cohort)
    check_texts(spec, cohort, fitting=False)
    return cohort


def read_history(design: Design, visits: Any, subjects: Any, landmark: Any, tables: Any = None) -> History:
    """`landmark` is a number, several, a column, or None for each subject's last visit."""
    spec = design.spec
    column = isinstance(landmark, str) and landmark != spec.time
    cohort = join_new(design, visits, subjects, [landmark] * column, tables)
    records = read_known(spec, cohort, design.evaluator, design.origin)
    if not spec.events:
        records = replace(records, entry=np.full(len(cohort.ids), -np.inf))
    subject, time = _cases(design, cohort, records, landmark)
    check_reach(design, "The landmark", time)
    at_risk = (time >= records.entry[subject]) & (time < records.ended(spec)[subject])
    if not at_risk.any():
        raise DataError(
            "Every subject has had a terminal event by the landmark, or enters after it, so none is at risk."
        )
    # Each case has a copy of its subject's visits.
    copied = int(cohort.groups.count[subject[at_risk]].sum())
    need = 8 * (COPIES * (len(cohort.by_visit) + 2) * copied + CASE_NUMBERS * int(at_risk.sum()))
    require(need, f"Predicting from {at_risk.sum():,} landmarks in all", IN_SEVERAL_CALLS)
    cohort = replace(cohort, tables={}).take(subject[at_risk])
    cohort = replace(cohort, by_subject=cohort.by_subject | {_CASE: np.flatnonzero(at_risk) * 1.0})
    cohort = clean_new(design, _until(design, cohort, time[at_risk]))
    case = np.asarray(cohort.by_subject[_CASE], int)
    follow_up = followed_to(spec, records.take(subject[case]), time[case], design.origin, cohort.ids)
    check_entries(spec, follow_up, cohort)
    return History(read_dataset(design, cohort, follow_up), time[case])


def clean_new(design: Design, cohort: Cohort) -> Cohort:
    spec = Reading.of(design.spec)
    check_categories(design.compared, cohort)
    cohort = handle_empty_subjects(spec, handle_empty_visits(spec, handle_empty_subjects(spec, cohort)))
    check_not_copied(spec, cohort)
    return with_clusters(spec, cohort, design.changing)


def moment_after(
    design: Design, cohort: Cohort, time: Float[Array, " case"], through: Cohort | None = None
) -> Dataset:
    """A moment at risk, with no visits, which gives the covariates from `time` on. See `read_risk`.

    Unless the cohort knows what has `happened`, nothing has. An event's moment lasts until every earlier
    change of a covariate has passed through its lags and windows.
    """

    def moment(event: EventDesign) -> Outcome:
        reads = ((atom.form, factor) for atom in event.atoms for factor, _ in atom.read.covariates)
        delays = [form.delays[-1] for form, factor in reads if changing_columns(factor, cohort, cohort.clock)]
        longest = min(max(delays, default=0), REACH * design.span) * (time > design.origin)
        return Outcome(time, time + longest + 1e-6 * design.span, np.zeros(len(time), bool))

    design = design.single
    moments = {event.name: moment(event) for event in design.layout.events}
    origin, evaluator = np.full(len(time), design.origin), design.evaluator
    follow_up = FollowUp(moments, design.origin, origin, time + 1e-6 * design.span)
    if not cohort.happened:
        first = Steps.steady(np.zeros(len(time)))
        unchanged = with_happened(design.spec, cohort, replace(follow_up, states=first))
        cohort, through = unchanged, through and replace(through, happened=unchanged.happened)
    no_visits = Rows.of_visits(cohort, cohort.clock, np.zeros(0, int))
    markers = tuple(read_visits(marker, no_visits, evaluator) for marker in design.layout.markers)
    risks = tuple(
        read_risk(event, cohort, follow_up, evaluator, cohort.clock, design.span, through)
        for event in design.layout.events
    )
    return Dataset(design, cohort, follow_up, markers, risks)


def _cases(
    design: Design, cohort: Cohort, records: Records, landmark: Any
) -> tuple[Int[Array, " case"], Float[Array, " case"]]:
    everyone = np.arange(len(cohort.ids))
    if landmark is None or (isinstance(landmark, str) and landmark == design.spec.time):
        seen = timed_rows(design.spec, cohort) & ~np.isnan(cohort.time)
        marks = [(cohort.subject[seen], cohort.time[seen])]
        # With no markers, the ends of start-stop rows stand for visits.
        for name, event in design.spec.events.items():
            if event.table and not design.spec.markers:
                marks.append((records.spells[name].subject, records.spells[name].stop))
        subject, time = map(np.concatenate, zip(*marks, strict=True))
        unseen = everyone[np.bincount(subject, minlength=len(everyone)) == 0]
        subject, time = np.append(subject, unseen), np.append(time, np.full(len(unseen), -np.inf))
        time = np.maximum(time, records.entry[subject])
        # Complex numbers sort by subject, then time.
        keys = np.unique(subject + 1j * np.where(np.isfinite(time), time, design.origin))
        if landmark is None:
            keys = keys[np.diff(keys.real, append=-1) != 0]
        return keys.real.astype(int), keys.imag
    if isinstance(landmark, str):
        if landmark not in cohort.by_subject:
            raise ModelError(f"landmark={landmark!r} is a marker's column. Name a column of times.")
        where = f"{cohort.source[landmark]}: the landmark {landmark!r}"
        time = numbers(cohort.by_subject[landmark], where, cohort.ids)
        if not np.isfinite(time).all():
            refuse(f"{where} is empty", cohort.ids[~np.isfinite(time)], "Fill it in.", "subject")
        return everyone, time
    if type(landmark).__name__ == "Series":
        raise ModelError(
            "For a landmark of each subject's own, give the column's name. For several that apply to "
            "everybody, give a list."
        )
    times = read_times("landmark", landmark)
    if len(times) * len(everyone) > MAX_CASES:
        raise ModelError(f"Subjects times landmarks is over {MAX_CASES:,}. Predict them in several calls.")
    return np.repeat(everyone, len(times)), np.tile(times, len(everyone))


def _until(design: Design, cohort: Cohort, time: Float[Array, " case"]) -> Cohort:
    """No later visit. Whether a covariate can change is as at fitting, whoever else is in these tables."""
    before = cohort.without_visits(cohort.time > time[cohort.subject])
    by_subject = {
        name: values
        for name, values in cohort.by_subject.items()
        if not (name in design.changing and name in cohort.by_visit)
    }
    nested = cluster_covariates(design.spec, before)
    for name in sorted(cohort.changing - design.changing):
        if (changes := before.changes(before.by_visit[name])).any():
            if name in nested:
                continue
            refuse(
                f"visits: {name!r} was fitted as constant within a subject, but changes",
                before.ids_at(changes),
                "Give each subject the value that it stood for at fitting, such as the one at entry.",
            )
        by_subject[name] = cohort.first_filled(cohort.by_visit[name])
    return replace(before, by_subject=by_subject)
