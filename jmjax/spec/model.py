"""A whole model without data, checked for what can be checked without it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from jmjax.errors import ModelError
from jmjax.kernels.associations import ASSOCIATIONS
from jmjax.spec import processes, readings, serial, switching
from jmjax.spec.centres import (
    Neighbours,
    centre_column,
    is_above,
    read_neighbours,
    refuse_centres,
    within_subject,
)
from jmjax.spec.clusters import check_clusters, cluster_column
from jmjax.spec.events import Event
from jmjax.spec.expressions import HISTORY, SIGNAL, SUMMARIES, Expression, column
from jmjax.spec.formula import Formula
from jmjax.spec.latent import CLASS_PART, Latent
from jmjax.spec.markers import Marker
from jmjax.spec.parts import check_choice, is_count, is_number
from jmjax.spec.predictors import Trait
from jmjax.spec.priors import Choices
from jmjax.spec.signals import check_signals, without_positions
from jmjax.spec.systems import hidden_system

RANDOM_PART = "ranef"
# The columns in which start-stop rows may give their states.
FROM, TO = "from", "to"


@dataclass(frozen=True)
class ModelSpec:
    markers: Mapping[str, Marker]
    events: Mapping[str, Event]
    id: str
    time: str | None
    covariance: str | Sequence[Sequence[str]]
    rank: int | None
    missing: str
    late_visits: str
    origin: float | None
    priors: Choices | None = None
    traits: Mapping[str, Trait] = field(default_factory=dict)
    residual_correlation: bool | Sequence[Sequence[str]] = False
    latent: Latent | None = None
    neighbours: Neighbours | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        self._check_names()
        states = switching.has_states(self.latent)
        object.__setattr__(self, "events", processes.settled(self.events, states))
        object.__setattr__(self, "markers", switching.settled(self.markers, self.correlated, states))
        self._check_roles()
        check_clusters(self)
        self._check_centres()
        self._check_covariance()
        object.__setattr__(self, "residual_correlation", self.correlated or False)
        if self.correlated and serial.RESIDUAL_PART in self.parts:
            raise ModelError(
                f"{serial.RESIDUAL_PART!r} is kept for residual_correlation=. Choose another name."
            )
        check_choice("missing=", self.missing, ["error", "drop"])
        check_choice("late_visits=", self.late_visits, ["error", "drop"])
        if self.origin is not None and not (is_number(self.origin) and self.origin >= 0):
            raise ModelError(f"origin must be a time, 0 or more; got {self.origin!r}.")
        for name, marker in self.markers.items():
            self._check_marker(name, marker)
        for name, trait in self.traits.items():
            self._check_right_side(name, trait)
        readings.check_readings(self.traits, self.markers, self._within_subjects)
        for name, event in self.events.items():
            self._check_event(name, event)
        if processes.takes_hidden_path(self.events):
            hidden_system(self.events, unseen_past=False)
        check_signals(self)
        if self.latent and self.latent.is_process and self.priors is None:
            object.__setattr__(self, "priors", {})
        if self.latent:
            varying = self.measured.union(*map(self.outcomes_in, (None, *self.tables)), [str(self.time)])
            self.latent.check(self.predictors, self.events, varying - self._start_columns, self.rank)

    @property
    def parts(self) -> dict[str, Marker | Trait | Event]:
        return {**self.traits, **self.markers, **self.events}

    @property
    def formulas(self) -> dict[str, Formula]:
        """Each part's, with all that it reads, and that of membership."""
        own = {name: part.parsed for name, part in self.parts.items()}
        return own | {CLASS_PART: self.latent.parsed} if self.latent else own

    @property
    def classes(self) -> int:
        return self.latent.classes if self.latent and not switching.has_states(self.latent) else 1

    @cached_property
    def predictors(self) -> dict[str, Formula]:
        """Each trait's formula, then each marker's, followed by those of its other parameters."""
        found = {name: trait.parsed for name, trait in self.traits.items()}
        for name, marker in self.markers.items():
            found |= {name: marker.parsed} | {f"{name}.{own}": f for own, f in marker.own_formulas.items()}
        return found

    @property
    def _right_sides(self) -> list[Formula]:
        return [*self.predictors.values(), *(event.parsed for event in self.events.values())]

    @cached_property
    def centre(self) -> str | None:
        """The column that groups the subjects, if any random effects are by it."""
        return centre_column(self._right_sides, self.id)

    @cached_property
    def cluster(self) -> str | None:
        """The column that tells a subject's clusters apart, if any random effects are by them."""
        return cluster_column(self)

    @property
    def max_clusters(self) -> int:
        """Zero until it is given, or taken from the data."""
        return max((marker.max_clusters or 0 for marker in self.markers.values()), default=0)

    @property
    def unit(self) -> str:
        """What is resampled, and left out."""
        return "centre" if self.centre else "subject"

    @cached_property
    def _within_subjects(self) -> dict[str, Formula]:
        return {name: within_subject(formula, self.id) for name, formula in self.predictors.items()}

    @property
    def part_names(self) -> list[str]:
        """All that have terms."""
        cures = [f"{name}.cure" for name, event in self.events.items() if event.cure]
        return [
            *self.predictors,
            *self.events,
            *cures,
            *[serial.RESIDUAL_PART] * bool(self.correlated),
            *[CLASS_PART] * (self.classes > 1),
            *[switching.STATE_PART, switching.SWITCHING_PART] * switching.has_states(self.latent),
            RANDOM_PART,
        ]

    @cached_property
    def correlated(self) -> list[tuple[str, ...]]:
        """The groups of markers whose noise is correlated within a visit."""
        return serial.correlated_groups(self.residual_correlation, self.markers)

    @cached_property
    def grids(self) -> dict[str, Expression]:
        """By marker, the basis of the process in its predictor."""
        return {name: serial.grid(m, str(self.time)) for name, m in self.markers.items() if m.has_grid}

    def owner(self, predictor: str) -> str:
        """The trait or marker that it belongs to."""
        return predictor if predictor in self.parts else predictor.rpartition(".")[0]

    def link_of(self, predictor: str) -> str:
        if predictor in self.traits:
            return "identity"
        marker, own = self.markers[self.owner(predictor)], predictor.rpartition(".")[2]
        if predictor in self.markers:
            return marker.distribution.link
        return marker.curve_parameters.get(own) or marker.distribution.roles[own].link

    def has_level(self, predictor: str) -> bool:
        """Other terms hold the level of a trait, and that of what adds to a threshold."""
        if predictor in self.parts:
            return predictor in self.markers
        role = self.markers[self.owner(predictor)].distribution.roles.get(predictor.rpartition(".")[2])
        return not (role and role.shifts_threshold)

    def trajectory(self, predictor: str) -> Iterator[Expression]:
        """The factors of its terms, and of those of what it reads."""
        formula = self.predictors[predictor]
        if predictor in self.markers and (curve := self.markers[predictor].curve):
            yield from curve.data
            for own in (f"{predictor}.{name}" for name in curve.links):
                yield from (*self.trajectory(own), *self.predictors[own].offsets)
            return
        yield from formula.trajectory()
        for call in formula.calls("value"):
            yield from self.trajectory(call.arguments[0].name)

    def visit_factors(self, marker: Marker) -> Iterator[Expression]:
        """All that a marker reads at its visits, but for its left side."""
        yield from marker.parsed.factors()
        yield from [serial.grid(marker, str(self.time))] if marker.has_grid else ()
        for call in marker.parsed.calls("value"):
            yield from self.trajectory(call.arguments[0].name)

    def has_plain_mean(self, predictor: str) -> bool:
        """Whether `expected()` of it is just its inverse link."""
        return predictor not in self.markers or self.markers[predictor].distribution.location_is_mean

    @property
    def outcome_columns(self) -> set[str]:
        """Those with one value a subject."""
        return self.outcomes_in(None)

    def outcomes_in(self, table: str | None) -> set[str]:
        return {
            name for e in self.events.values() if e.table == table for name in e.parsed.response.columns()
        }

    @property
    def tables(self) -> list[str]:
        """The names of the tables of start-stop rows."""
        return list(dict.fromkeys(event.table for event in self.events.values() if event.table))

    @property
    def states(self) -> list[str]:
        return processes.states(self.events)

    @property
    def past_matters(self) -> bool:
        """Whether a late entrant's state says too little about their risk of the next transition."""
        return bool(self.latent and self.latent.has_terms) or processes.past_matters(self.events)

    @property
    def covariates(self) -> set[str]:
        """The columns on right sides, and those that a marker's left side reads beside its measurement."""
        beside = {name for m in self.markers.values() for name in m.parsed.response.columns() - {m.column}}
        beside |= {self.centre} if self.centre else set()
        return beside | {name for _, factor in self.factors() for name in factor.columns()}

    @property
    def limit_columns(self) -> set[str]:
        """The covariates that are nothing but detection limits, which only a measurement needs."""
        limits = Counter(limit for m in self.markers.values() for limit in m.limits if limit)
        others = [
            *(Counter(f for _, f in self.factors()) - limits),
            *(m.parsed.response for m in self.markers.values()),
        ]
        return {c for limit in limits for c in limit.columns()}.difference(*(f.columns() for f in others))

    @property
    def measured(self) -> set[str]:
        return {marker.column for marker in self.markers.values()}

    @property
    def missing_flags(self) -> dict[str, str]:
        """For each column whose empty cells are modelled, the column of 0 and 1 that is made for them."""
        return {marker.misses: marker.column for marker in self.markers.values() if marker.misses}

    @property
    def columns(self) -> frozenset[str]:
        """Every column that the model reads."""
        clock = {self.time} if self.time else set()
        measured = self.measured - set(self.missing_flags.values())
        return frozenset({self.id} | clock | self.outcome_columns | measured | self.covariates)

    def columns_of(self, table: str) -> frozenset[str]:
        """Those that are read from a table of start-stop rows, if it has them."""
        states = {FROM, TO} if self.states else set()
        return frozenset({self.id, *self.outcomes_in(table), *states} | self.covariates - {self.time})

    def require_plain_events(self, purpose: str) -> None:
        """For what needs one time a subject, and a log hazard that is linear in `b` and its own terms."""
        for name, event in self.events.items():
            parsed = event.parsed
            found = [f"{argument}=" for argument in list(event.arguments)[4:]]
            found += ["Interval()"] * event.is_interval + ["strata()"] * len(parsed.strata)
            found += ["a frailty"] * len(parsed.random) + [call.text for call in parsed.calls("count")]
            for term in parsed.terms:
                reading = [factor for factor in term if factor.calls(*ASSOCIATIONS)]
                if len(reading) > 1 or any(
                    f.is_call("expected") or not f.is_call(*ASSOCIATIONS) for f in reading
                ):
                    found.append(":".join(factor.text for factor in term))
            if found:
                raise ModelError(f"{purpose} is not available for {name!r}, which has {found[0]}.")

    def factors(self) -> Iterator[tuple[str, Expression]]:
        """Every factor of every right side, with its part's name."""
        return ((name, factor) for name, formula in self.formulas.items() for factor in formula.factors())

    def hazard_factors(self) -> list[Expression]:
        """The factors that a hazard reads, itself or through a marker's trajectory."""
        factors = [factor for event in self.events.values() for factor in event.parsed.factors()]
        signals = [call for factor in factors for call in factor.calls(SIGNAL)]
        if any(factor.calls(*SUMMARIES) for factor in factors):
            # Everybody needs a cluster, and it is not carried from visit to visit.
            factors.append(Expression("call", "first", (column(str(self.cluster)),)))
        for call in (call for event in self.events.values() for call in event.associations):
            form, target = ASSOCIATIONS[call.name], call.arguments[0].name
            if form.inverts_link and not self.has_plain_mean(target):
                marker = self.markers[target]
                factors += Counter(self.visit_factors(marker)) - Counter(filter(None, marker.limits))
            elif not form.per_effect:
                factors += without_positions(signals, call, self.trajectory(target))
        return factors

    def calls(self, *names: str) -> list[Expression]:
        written = [call for formula in self.formulas.values() for call in formula.calls(*names)]
        return written + [call for call in self.grids.values() if call.is_call(*names)]

    @property
    def _frail(self) -> list[str]:
        return [name for name, event in self.events.items() if event.parsed.random]

    def _check_names(self) -> None:
        if not self.markers and not self.events:
            raise ModelError("A model needs at least one marker or event.")
        for kind, parts in ((Marker, self.markers), (Event, self.events), (Trait, self.traits)):
            for name, part in parts.items():
                if not isinstance(part, kind):
                    raise ModelError(f"{name!r} must be a jm.{kind.__name__}(...); got {part!r}.")
                if not isinstance(name, str) or name in ("", RANDOM_PART, CLASS_PART):
                    raise ModelError(f"{name!r} cannot name a marker or an event. Choose another name.")
        for name in self.markers.keys() & self.events.keys():
            raise ModelError(f"{name!r} names both a marker and an event. Rename one.")
        for name in self.traits.keys() & {*self.markers, *self.events}:
            raise ModelError(f"{name!r} names both a trait and a marker or an event. Rename one.")
        for name, marker in self.markers.items():
            for own in (own for own in marker.own_formulas if f"{name}.{own}" in self.parts):
                raise ModelError(f"'{name}.{own}' is kept for a parameter of {name!r}. Choose another name.")
        for name in (name for name, event in self.events.items() if f"{name}.cure" in self.parts):
            raise ModelError(f"'{name}.cure' is kept for the cure formula of {name!r}. Choose another name.")
        if not isinstance(self.id, str):
            raise ModelError(f"id= must name the column that identifies subjects; got {self.id!r}.")
        if not isinstance(self.time, str) and (self.markers or self.time is not None):
            raise ModelError(f"time= must name the column of visit times; got {self.time!r}.")

    def _check_roles(self) -> None:
        if self.id == self.time or self.id in self.outcome_columns:
            raise ModelError(f"{self.id!r} identifies subjects, so it cannot also be a time or an outcome.")
        for name, marker in self.markers.items():
            if marker.column in {self.id, self.time, *self.outcome_columns}:
                raise ModelError(
                    f"{name!r} measures {marker.column!r}, which is the id, the time or an event's outcome. "
                    "Start its left side with the measured column."
                )

    def _check_centres(self) -> None:
        object.__setattr__(self, "neighbours", read_neighbours(self.neighbours, self._right_sides))
        if self.latent:
            refuse_centres(self.centre, f"{next(iter(self.latent.arguments))}=", "Remove one or the other.")
        outcomes = {name for table in (None, *self.tables) for name in self.outcomes_in(table)}
        if self.centre and self.centre in {self.time, *self.measured, *outcomes}:
            raise ModelError(
                f"Random effects cannot be grouped by {self.centre!r}, which is the time, a marker or an "
                f"outcome. Group them by {self.id!r}, or by a column of centres."
            )

    def _check_covariance(self) -> None:
        if isinstance(self.covariance, str) or not isinstance(self.covariance, Sequence):
            check_choice("covariance", self.covariance, ["full", "blocks", "diagonal", "factor"])
        else:
            if not all(isinstance(group, list | tuple) for group in self.covariance):
                raise ModelError(
                    "Write groups of markers as a list of lists: covariance=[['a', 'b'], ['c']]."
                )
            listed = [name for group in self.covariance for name in group]
            for name in listed:
                check_choice("marker in covariance=", name, [*self.predictors, *self._frail])
                if listed.count(name) > 1:
                    raise ModelError(f"{name!r} is in more than one group of covariance=.")
        if self.covariance != "factor":
            if self.rank is not None:
                raise ModelError("rank= applies only to covariance='factor'.")
        elif not is_count(self.rank):
            raise ModelError("covariance='factor' needs rank=, a whole number of factors from 1 up.")

    @property
    def _start_columns(self) -> set[str]:
        """A start time is known at entry, so it may be a covariate."""
        return {name for event in self.events.values() if event.start for name in event.start.columns()}

    def _check_right_side(self, name: str, part: Marker | Trait | Event) -> None:
        outcomes = {name for table in (None, *self.tables) for name in self.outcomes_in(table)}
        outcomes -= {*self._start_columns, self.time}
        for factor in part.parsed.factors():
            for outcome in sorted(factor.columns() & outcomes):
                hint = f" For the running time, write {self.time!r}." if self.time else ""
                raise ModelError(f"{name!r} has the outcome {outcome!r} on its right side.{hint}")
        formulas = [part.parsed, *(part.own_formulas.values() if isinstance(part, Marker) else ())]
        for bar in (bar for formula in formulas for bar in formula.random):
            if bar.group != self.id and not is_above(bar, self.id):
                raise ModelError(
                    f"{name!r} groups random effects by {bar.group!r}; they must be by {self.id!r}."
                )

    def _check_marker(self, name: str, marker: Marker) -> None:
        self._check_right_side(name, marker)
        serial.check_grid(marker)
        if marker.misses:
            check_choice(
                f"marker's column in {marker.column}:", marker.misses, self.measured - {marker.column}
            )
        for own in marker.curve_parameters.keys() & {self.id, self.time}:
            raise ModelError(f"{own!r} is the id or the time, so it cannot be a parameter of {name!r}.")
        for factor in marker.parsed.factors():
            for own in factor.columns(stop_at=("first",)) & {marker.column, marker.misses}:
                raise ModelError(f"{name!r} has its own response, {own!r}, on its right side.")

    def _check_event(self, name: str, event: Event) -> None:
        self._check_right_side(name, event)
        processes.check_event(name, self._within_subjects, self.events, self.id)
        for factor in event.parsed.factors():
            processes.check_smooth(factor, self.link_of)
        for call in (call for call in event.associations if call.arguments[0].name in self.predictors):
            values = (call, *self.predictors[call.arguments[0].name].calls("value"))
            read = [each.arguments[0].name for each in values]
            serial.check_derivative(call, {own: self.markers[own] for own in read if own in self.markers})
        processes.check_frailty(name, self.events, self.covariance, self.id)
        if event.time_offset is not None and event.time_offset == self.time:
            raise ModelError(
                f"time_offset= of {name!r} is added to {self.time!r}, so it must be another column, such as "
                "the age at time 0."
            )
        columns = {raw for factor in event.parsed.factors() for raw in factor.columns(stop_at=HISTORY)}
        for marker_name, marker in self.markers.items():
            for raw in columns & {marker.column}:
                raise ModelError(
                    f"{name!r} reads {raw!r}, the raw column of a marker. Write value({marker_name}) for "
                    f"its true trajectory, first({raw}) for the first measurement or last({raw}) for the "
                    "latest."
                )
