"""From tables to arrays: freezing a design on the data that are fitted, and applying it to any data."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from jmjax.data.centres import CentreEffects, Centres
from jmjax.data.cleaning import (
    check_has_times,
    check_overlap,
    handle_empty_subjects,
    handle_empty_visits,
    handle_late_visits,
    observed,
    read_between_visits,
    rounding_slack,
)
from jmjax.data.clusters import check_not_copied, check_room, with_clusters, with_room
from jmjax.data.cohort import Cohort
from jmjax.data.compared import check_categories, check_texts, compared_categories
from jmjax.data.components import learn_components
from jmjax.data.drift import check_not_time
from jmjax.data.events import Source, freeze_baseline, freeze_events
from jmjax.data.expressions import Evaluator
from jmjax.data.follow_up import (
    FollowUp,
    alternatives,
    check_entries,
    check_happens,
    read_follow_up,
    with_happened,
)
from jmjax.data.further import join_all
from jmjax.data.hidden import Hidden, PathFineness
from jmjax.data.layout import Layout
from jmjax.data.markers import MarkerVisits, check_varies, freeze_markers, marker_rows, read_markers
from jmjax.data.membership import Membership, steady_rows
from jmjax.data.mixture_layout import MixtureLayout
from jmjax.data.nonlinear import check_solvable
from jmjax.data.periods import check_at_ends, check_turns, period_ends
from jmjax.data.pieces import change_times, changing_columns, cut
from jmjax.data.places import in_order
from jmjax.data.ragged import Groups
from jmjax.data.risk import read_risk
from jmjax.data.risk_checks import check_timed
from jmjax.data.risk_rows import RiskRows
from jmjax.data.rows import Rows, SharedRows
from jmjax.data.scales import settle
from jmjax.data.series import Series, about_curves, check_informed, check_started, find_series
from jmjax.data.shared_bases import freeze_bases_of_readings, freeze_shared_bases
from jmjax.data.spells import Timed
from jmjax.data.stacks import Stacks
from jmjax.data.state_layout import StateLayout
from jmjax.data.tables import refuse
from jmjax.data.timeline import Timeline, timed_visits
from jmjax.data.unseen import Fineness, UnseenRule
from jmjax.kernels.arrays import Array
from jmjax.kernels.baselines import Baseline
from jmjax.kernels.centres import KnownCentres
from jmjax.runtime import collectives
from jmjax.runtime.blas import one_blas_thread
from jmjax.spec.model import ModelSpec
from jmjax.spec.processes import integrated_over
from jmjax.spec.readings import items
from jmjax.spec.switching import has_states

UNSEEN_NODES, SINGULAR_UNSEEN_NODES = 4, 8
MANY = 20_000


@dataclass(frozen=True)
class Design:
    """All that the model learned from the fitted data before estimating: no subject's rows."""

    layout: Layout
    evaluator: Evaluator
    origin: float
    span: float
    # How far past the end of follow-up a visit may fall by rounding.
    slack: float
    # The columns of visits that changed within some subject.
    changing: frozenset[str]
    # The categories of each covariate or marker that a formula compares with text.
    compared: Mapping[str, tuple[str, ...]]
    # Once they are estimated, what a new subject's centre is known to be like.
    centres: CentreEffects | None = field(default=None, kw_only=True)
    membership: Membership | None = None

    @property
    def spec(self) -> ModelSpec:
        return self.layout.spec

    @cached_property
    def whole(self) -> "Design":
        """With all of a mixture's terms, as a result has them."""
        if self.membership is None or isinstance(self.layout, MixtureLayout):
            return self
        kind = StateLayout if has_states(self.spec.latent) else MixtureLayout
        return replace(self, layout=kind.of(self.layout, self.membership))

    @cached_property
    def single(self) -> "Design":
        """With the terms of any one of a mixture's components, under which data are read."""
        return replace(self, layout=self.layout.single) if isinstance(self.layout, MixtureLayout) else self

    def with_baselines(self, baselines: Mapping[str, Baseline]) -> "Design":
        if self is not self.single:
            return self.single.with_baselines(baselines).whole
        events = tuple(replace(e, baseline=baselines.get(e.name, e.baseline)) for e in self.layout.events)
        return replace(self, layout=replace(self.layout, events=events)) if baselines else self


@dataclass(frozen=True)
class Unseen:
    """Each subject's alternatives: see `data.unseen`. `events` take each alternative for a subject."""

    groups: Groups
    log_weights: Float[Array, " alternative"]
    events: tuple[RiskRows, ...]
    fineness: Fineness
    follow_up: FollowUp

    @cached_property
    def split(self) -> tuple[tuple[RiskRows, ...], tuple[RiskRows, ...]]:
        """Each event's pieces that are the same in all of a subject's alternatives, and the others."""
        masks = [risk.common_to(self.groups) for risk in self.events]
        return tuple(map(RiskRows.only, self.events, masks)), tuple(
            map(RiskRows.only, self.events, map(np.invert, masks))
        )


@dataclass(frozen=True)
class Dataset:
    design: Design
    cohort: Cohort
    follow_up: FollowUp
    markers: tuple[MarkerVisits, ...]
    events: tuple[RiskRows, ...]
    unseen: Unseen | None = None
    # With latent states, times other than the visits' at which their chances are wanted.
    marks: Timed | None = None
    hidden: Hidden | None = None

    @property
    def fineness(self) -> Fineness | PathFineness | None:
        return own.fineness if (own := self.unseen or self.hidden) else None

    @property
    def laid_out(self) -> tuple[RiskRows, ...]:
        """The events as the kernel takes them."""
        cells = self.hidden.events if self.hidden else {}
        return tuple(cells[k].risk if k in cells else risk for k, risk in enumerate(self.events))

    @property
    def switches(self) -> bool:
        """Whether latent states are to be summed out. Events are drawn without the markers, given them."""
        return has_states(self.design.spec.latent) and bool(self.markers)

    @property
    def on_timeline(self) -> list[MarkerVisits]:
        """With latent states, the markers whose visits each end a piece."""
        return [marker for stack in self.stacks.numerical for marker in stack]

    @cached_property
    def timeline(self) -> Timeline:
        cohort, markers = self.cohort, self.on_timeline
        if self.hidden:
            return Timeline.on_path(self.hidden, cohort, self.follow_up.origin, markers, self.events)
        return Timeline.of(cohort, self.follow_up, markers, self.events, self.design.span, self.marks)

    def near(self, free: Float[Array, " free"]) -> "Dataset":
        """For a search that must find the same latent classes as an earlier fit did."""
        if (membership := self.design.membership) is None:
            return self
        return replace(self, design=replace(self.design, membership=replace(membership, near=free)))

    @cached_property
    def membership(self) -> Float[Array, "row subject"]:
        """What a mixture reads of each subject, or None."""
        return self.design.membership and self.design.membership.read(self.cohort, self.design.evaluator)

    @cached_property
    def stacks(self) -> Stacks:
        return Stacks.of(self.markers)

    @cached_property
    def series(self) -> list[list[Series]]:
        """The markers that are whitened row by row, by form."""
        return find_series(self.design.layout, self.markers, self.design.origin)

    @cached_property
    def centres(self) -> Centres:
        return Centres.of(self.design.spec, self.cohort)

    @cached_property
    def known_centres(self) -> tuple[KnownCentres, Int[Array, " subject"]] | None:
        learnt = self.design.centres
        return learnt.for_subjects(self.design.layout, self.cohort) if learnt else None

    @property
    def every_series(self) -> list[Series]:
        return [*itertools.chain(*self.series), *about_curves(self.design.layout, self.markers).values()]


@one_blas_thread()
def freeze(spec: ModelSpec, visits: Any, subjects: Any, tables: Any = None) -> Dataset:
    """Learn knots, levels and baselines from these tables, and check that they can identify the model."""
    evaluator = Evaluator()
    cohort, follow_up, slack = _clean(spec, join_all(spec, visits, subjects, tables), evaluator, None)
    for name, event in spec.events.items():
        check_happens(name, event, follow_up.outcomes[name], cohort)
    design = learn(settle(spec, cohort), cohort, follow_up, evaluator, slack)
    dataset = read_dataset(design, cohort, follow_up, complete=True)
    for marker in dataset.markers:
        check_varies(marker)
        check_solvable(marker)
    check_informed(dataset.markers)
    for risk in dataset.events:
        check_turns(risk, follow_up)
    if spec.centre:
        dataset.centres.check_estimable(spec, cohort)
    collectives.require_same("terms", design.whole.layout.names)
    return dataset


def learn(spec: ModelSpec, cohort: Cohort, follow_up: FollowUp, evaluator: Evaluator, slack: float) -> Design:
    check_texts(spec, cohort, fitting=True)
    spec, changing = with_room(spec, cohort), frozenset(cohort.changing - cohort.nested)
    for name in sorted(read_between_visits(spec) & changing):
        if cohort.source[name] not in cohort.tables:
            check_not_time(name, _many_of(cohort))
    cohort = with_happened(spec, cohort, follow_up)
    # In a simulation, a fit has lent them.
    unlearnt = set(spec.calls("fpca")) - evaluator.bases.keys()
    freeze_shared_bases(spec, cohort, evaluator)
    shared = SharedRows(cohort, spec.time)
    markers, traits = freeze_markers(
        spec, lambda name: (shared.at(_measuring(spec, name, cohort)), evaluator)
    )
    for marker in markers:
        for call in unlearnt.intersection(marker.spec.parsed.calls("fpca")):
            rows = marker_rows(marker.spec, cohort, spec.time)
            evaluator.bases[call] = learn_components(call, marker, rows, evaluator)
    freeze_bases_of_readings(spec, cohort, evaluator)

    def source(name: str) -> Source:
        rows = _event_rows(spec, name, cohort, follow_up)
        return Source(rows, evaluator, *freeze_baseline(name, spec.events, follow_up, cohort, evaluator))

    events = freeze_events(spec, {each.name: each for each in in_order(markers, traits)}, source)
    layout = Layout(spec, markers, events, traits)
    compared = compared_categories(spec, cohort)
    membership = None
    if latent := spec.latent:
        membership = Membership.freeze(latent, steady_rows([*latent.parsed.factors()], cohort), evaluator)
    return Design(layout, evaluator, follow_up.origin, follow_up.span, slack, changing, compared, membership)


def _many_of(cohort: Cohort) -> Cohort:
    """Enough subjects to see a pattern in, which one process's share may not be."""
    count = min(MANY // collectives.processes() + 1, len(cohort.ids))
    return cohort.take(np.arange(count)).pooled() if collectives.is_shared() else cohort


def apply(design: Design, visits: Any, subjects: Any, tables: Any = None) -> Dataset:
    """Other tables under a frozen design."""
    cohort, follow_up, _ = _clean(
        design.spec, join_all(design.spec, visits, subjects, tables), design.evaluator, design
    )
    check_texts(design.spec, cohort, fitting=False)
    check_categories(design.compared, cohort)
    return read_dataset(design, cohort, follow_up, complete=True)


def _clean(
    spec: ModelSpec, joined: Cohort, evaluator: Evaluator, frozen: Design | None
) -> tuple[Cohort, FollowUp, float]:
    origin = frozen.origin if frozen else spec.origin
    whole = handle_empty_subjects(spec, joined)
    check_has_times(whole)
    follow_up = read_follow_up(spec, whole, evaluator, origin)
    check_entries(spec, follow_up, whole)
    if not frozen:
        check_overlap(spec, whole, follow_up)
    slack = frozen.slack if frozen else rounding_slack(whole, follow_up)
    cohort = handle_empty_visits(spec, handle_late_visits(spec, whole, follow_up, slack))
    if not collectives.everywhere(cohort is whole):
        # The visits left out may have held a subject's only value of a covariate.
        cohort = handle_empty_subjects(spec, cohort)
        follow_up = read_follow_up(spec, cohort, evaluator, origin)
    check_not_copied(spec, cohort)
    return with_clusters(spec, cohort, frozen.changing if frozen else ()), follow_up, slack


def read_dataset(design: Design, cohort: Cohort, follow_up: FollowUp, complete: bool = False) -> Dataset:
    dataset = read_stand_in(design, cohort, follow_up, complete)
    return with_unseen(dataset, complete=complete) if follow_up.records else dataset


def read_stand_in(design: Design, cohort: Cohort, follow_up: FollowUp, complete: bool) -> Dataset:
    """With one way that follow-up may have gone, which is all that starting values need."""
    design, clock, evaluator = design.single, design.spec.time, design.evaluator
    cohort = with_happened(design.spec, cohort, follow_up)
    check_room(design.spec, cohort)
    markers = read_markers(design.layout.markers, cohort, clock, evaluator)
    markers = tuple(replace(m, origin=design.origin) if m.design.process else m for m in markers)
    dataset = Dataset(design, cohort, follow_up, markers, read_risks(design, cohort, follow_up, complete))
    for series in dataset.every_series:
        check_started(series, cohort.ids)
    return dataset


def read_risks(
    design: Design, cohort: Cohort, follow_up: FollowUp, complete: bool = False
) -> tuple[RiskRows, ...]:
    events, clock = design.layout.events, design.spec.time
    return tuple(
        read_risk(event, cohort, follow_up, design.evaluator, clock, design.span, complete=complete)
        for event in events
    )


def with_unseen(
    dataset: Dataset,
    fineness: Fineness | PathFineness | None = None,
    complete: bool = False,
    unread: Bool[Array, " subject"] | None = None,
) -> Dataset:
    """With a rule over what its records leave open. See `read_risk` and `UnseenRule` for the last two."""
    design, singular = dataset.design, any(risk.has_pole for risk in dataset.events)
    first = Fineness(SINGULAR_UNSEEN_NODES if singular else UNSEEN_NODES)
    fineness = fineness or (PathFineness() if dataset.follow_up.is_hidden else first)
    if isinstance(fineness, PathFineness):
        return _with_hidden(dataset, fineness, complete)
    cuts = [cut for risk in dataset.events for cut in risk.cuts]
    reset = [event for event in design.layout.events if event.spec.transition and event.spec.clock == "reset"]
    knots = {event.name: event.baseline.breaks() for event in reset}
    unseen = [event for event in design.layout.events if event.name in integrated_over(design.spec.events)]
    ends = period_ends(unseen, dataset.cohort, design.evaluator)
    rule = UnseenRule(fineness, singular, cuts, knots, ends, unread)
    who, log_weights, each = alternatives(design.spec, dataset.follow_up, rule, dataset.cohort.ids)
    events = read_risks(design, with_happened(design.spec, dataset.cohort.take(who), each), each, complete)
    if complete and dataset.follow_up.records:
        check_at_ends(events, ends, dataset.follow_up.records)
        check_timed(events, who, dataset.cohort.ids)
    if (impossible := np.bincount(who, minlength=len(dataset.cohort.ids)) == 0).any():
        refuse(
            f"subjects: no period is left for {' and '.join(map(repr, ends))} to have happened in",
            dataset.cohort.ids[impossible],
            "A period has room for one transition, or one of a recurrent event. "
            "Use shorter periods, or baseline='piecewise'.",
            "subject",
        )
    groups = Groups.of(who, len(dataset.cohort.ids))
    return replace(dataset, unseen=Unseen(groups, log_weights, events, fineness, each))


def _with_hidden(dataset: Dataset, fineness: PathFineness, complete: bool) -> Dataset:
    design, before = dataset.design, dataset.hidden
    complete = before.complete if before else complete

    def read(index: int, cohort: Cohort, follow_up: FollowUp, recounted: Iterable[Cohort]) -> RiskRows:
        event, clock = design.layout.events[index], design.spec.time
        return read_risk(
            event, cohort, follow_up, design.evaluator, clock, design.span, None, complete, recounted
        )

    ends = None
    if dataset.switches:
        marks, ends = dataset.marks, timed_visits(dataset.cohort, dataset.on_timeline)[1]
        ends = np.append(ends, np.setdiff1d(marks.subject + 1j * marks.start, ends)) if marks else ends
    hidden = Hidden.of(
        design.spec, dataset.cohort, dataset.follow_up, design.span, read, fineness, complete, ends
    )
    if not before:
        hidden.check_possible()
    return replace(dataset, hidden=hidden)


def _measuring(spec: ModelSpec, name: str, cohort: Cohort) -> Bool[Array, " visit"]:
    """A marker's visits, or those of all the markers that measure a trait."""
    markers = items(name, spec.markers) if name in spec.traits else [name]
    return np.any([observed(spec.markers[each], cohort) for each in markers], 0)


def _event_rows(spec: ModelSpec, name: str, cohort: Cohort, follow_up: FollowUp) -> Rows:
    """Where an event's own factors are frozen: a row for each subject and each change of a covariate."""
    event = spec.events[name]
    changing = {
        column for factor in event.parsed.factors() for column in changing_columns(factor, cohort, spec.time)
    }
    if not changing:
        outcome = follow_up.outcomes[name]
        who = np.unique(outcome.spells.subject) if outcome.rows else np.arange(len(cohort.ids))
        return Rows(cohort, who, spec.time, outcome.stop[who])
    # Cut as if not terminal, which leaves out the time before a delayed entry.
    pieces = cut(name, False, follow_up, change_times(changing, cohort, spec.time))
    pieces = pieces[pieces.at_risk]
    return Rows(cohort, pieces.subject, spec.time, pieces.bounds.mean(0))
