"""A whole model without data, checked for what can be checked without it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from jmjax.errors import ModelError, unknown
from jmjax.kernels.associations import ASSOCIATIONS
from jmjax.spec.expressions import HISTORY, Expression
from jmjax.spec.parts import Event, Marker, check_choice, is_count, is_number
from jmjax.spec.priors import Choices

RANDOM_PART = "ranef"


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

    def __post_init__(self) -> None:
        self._check_names()
        self._check_roles()
        self._check_covariance()
        check_choice("missing=", self.missing, ["error", "drop"])
        check_choice("late_visits=", self.late_visits, ["error", "drop"])
        if self.origin is not None and not (is_number(self.origin) and self.origin >= 0):
            raise ModelError(f"origin must be a time, 0 or more; got {self.origin!r}.")
        for name, marker in self.markers.items():
            self._check_marker(name, marker)
        for name, event in self.events.items():
            self._check_event(name, event)

    @property
    def parts(self) -> dict[str, Marker | Event]:
        return {**self.markers, **self.events}

    @property
    def outcome_columns(self) -> set[str]:
        return {name for event in self.events.values() for name in event.parsed.response.columns()}

    @property
    def covariates(self) -> set[str]:
        """The columns on right sides, and those that a marker's left side reads beside its measurement."""
        beside = {name for m in self.markers.values() for name in m.parsed.response.columns() - {m.column}}
        return beside | {name for _, factor in self.factors() for name in factor.columns()}

    @property
    def measured(self) -> set[str]:
        return {marker.column for marker in self.markers.values()}

    @property
    def columns(self) -> frozenset[str]:
        """Every column that the model reads."""
        clock = {self.time} if self.time else set()
        return frozenset({self.id} | clock | self.outcome_columns | self.measured | self.covariates)

    def factors(self) -> Iterator[tuple[str, Expression]]:
        """Every factor of every right side, with its part's name."""
        return ((name, factor) for name, part in self.parts.items() for factor in part.parsed.factors())

    def hazard_factors(self) -> list[Expression]:
        """The factors that a hazard reads, itself or through a marker's trajectory."""
        factors = [factor for event in self.events.values() for factor in event.parsed.factors()]
        for call in self.calls(*ASSOCIATIONS):
            if not ASSOCIATIONS[call.name].per_effect:
                factors += self.markers[call.arguments[0].name].parsed.trajectory()
        return factors

    def calls(self, *names: str) -> list[Expression]:
        return [call for part in self.parts.values() for call in part.parsed.calls(*names)]

    def _check_names(self) -> None:
        if not self.parts:
            raise ModelError("A model needs at least one marker or event.")
        for kind, parts in ((Marker, self.markers), (Event, self.events)):
            for name, part in parts.items():
                if not isinstance(part, kind):
                    raise ModelError(f"{name!r} must be a jm.{kind.__name__}(...); got {part!r}.")
                if not isinstance(name, str) or name in ("", RANDOM_PART, "class"):
                    raise ModelError(f"{name!r} cannot name a marker or an event. Choose another name.")
        for name in self.markers.keys() & self.events.keys():
            raise ModelError(f"{name!r} names both a marker and an event. Rename one.")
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
                check_choice("marker in covariance=", name, self.markers)
                if listed.count(name) > 1:
                    raise ModelError(f"{name!r} is in more than one group of covariance=.")
        if self.covariance != "factor":
            if self.rank is not None:
                raise ModelError("rank= applies only to covariance='factor'.")
        elif not is_count(self.rank):
            raise ModelError("covariance='factor' needs rank=, a whole number of factors from 1 up.")

    def _check_right_side(self, name: str, part: Marker | Event) -> None:
        # A start time is known at entry, so it may be a covariate.
        surv = [event.parsed.response.arguments for event in self.events.values()]
        starts = {column for arguments in surv if len(arguments) == 3 for column in arguments[0].columns()}
        outcomes = self.outcome_columns - starts - {self.time}
        for factor in part.parsed.factors():
            for outcome in sorted(factor.columns() & outcomes):
                hint = f" For the running time, write {self.time!r}." if self.time else ""
                raise ModelError(f"{name!r} has the outcome {outcome!r} on its right side.{hint}")

    def _check_marker(self, name: str, marker: Marker) -> None:
        self._check_right_side(name, marker)
        for bar in marker.parsed.random:
            if bar.group != self.id:
                raise ModelError(
                    f"{name!r} groups random effects by {bar.group!r}; they must be by {self.id!r}."
                )
        for factor in marker.parsed.factors():
            for own in factor.columns(stop_at=("first",)) & {marker.column}:
                raise ModelError(f"{name!r} has its own response, {own!r}, on its right side.")

    def _check_event(self, name: str, event: Event) -> None:
        self._check_right_side(name, event)
        for association in event.associations:
            target = association.arguments[0]
            if target.kind != "column" or target.name not in self.markers:
                raise ModelError(f"In {association.text}: " + unknown("marker", target.text, self.markers))
            if ASSOCIATIONS[association.name].per_effect and not self.markers[target.name].parsed.random:
                raise ModelError(f"{association.text} needs random effects, and {target.name!r} has none.")
        for marker_name, marker in self.markers.items():
            for factor in event.parsed.factors():
                for raw in factor.columns(stop_at=HISTORY) & {marker.column}:
                    raise ModelError(
                        f"{name!r} reads {raw!r}, the raw column of a marker. Write value({marker_name}) for "
                        f"its true trajectory, first({raw}) for the first measurement or last({raw}) for the "
                        "latest."
                    )
