"""Latent states, between which a subject switches as a Markov chain in continuous time."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

from jmjax.errors import ModelError
from jmjax.kernels.associations import ASSOCIATIONS
from jmjax.kernels.fates import CAUSES
from jmjax.spec.events import Event
from jmjax.spec.expressions import HAPPENED, Expression
from jmjax.spec.formula import Formula
from jmjax.spec.latent import Latent
from jmjax.spec.markers import Marker
from jmjax.spec.parts import check_whole
from jmjax.spec.predictors import parse_right_side, reads
from jmjax.spec.processes import Events, can_repeat

# The odds of each state at the origin, and the rates of switching.
STATE_PART, SWITCHING_PART = "state", "switching"
STATE_ARGUMENTS = ("latent_states", "switching")
MAX_STATES = 8
# The associations that read only the present.
_PRESENT = ("value", "expected", "slope", "curvature", "ranef", "coef")


@dataclass(frozen=True)
class Switching(Latent):
    """Its `classes` are the states. They have terms of their own, as latent classes do."""

    part: ClassVar[str] = STATE_PART
    switching: str | None = None

    @classmethod
    def of(cls, latent_states: Any, switching: Any = None, membership: Any = None) -> "Switching | None":
        """None for one state."""
        count = check_whole("latent_states", latent_states, 1, MAX_STATES)
        for name, text in (("membership=", membership), ("switching=", switching)):
            if text is not None:
                parse_right_side(text, name)
        return cls(count, membership, switching=switching) if count > 1 else None

    @property
    def arguments(self) -> dict[str, Any]:
        given = {"latent_states": self.classes, "membership": self.membership, "switching": self.switching}
        return {name: value for name, value in given.items() if value is not None}

    @cached_property
    def rates(self) -> Formula:
        return parse_right_side(self.switching or "~ 1", "switching=")

    @cached_property
    def parsed(self) -> Formula:
        """Of membership. Its factors include those of the rates."""
        own = parse_right_side(self.membership or "~ 1", "membership=")
        return replace(own, beside=(*self.rates.trajectory(),))

    def check(
        self, predictors: Mapping[str, Formula], events: Mapping[str, Event], varying: set[str], rank: Any
    ) -> None:
        self._check_rates(varying)
        self._check_membership(varying)
        for name in {STATE_PART, SWITCHING_PART} & {*predictors, *events}:
            raise ModelError(f"{name!r} is kept for the latent states' own terms. Choose another name.")
        for name, event in events.items():
            if event.is_interval and event.baseline == "cox":
                why = "The data do not say when it jumps, and so in which state. Use baseline='pspline'."
                raise _not_with_states(f"A cox baseline for the Interval() of {name!r}", why)
            if event.cure_formula:
                _check_cure(name, events, event.cure_formula, predictors)
            for call in event.associations:
                if _has_memory(call) and _may_differ(call.arguments[0].name, predictors):
                    raise _not_with_states(
                        f"{call.text} in {name!r}",
                        "It would read earlier states. Read the present, or give that marker by_state(0).",
                    )

    def _check_rates(self, varying: set[str]) -> None:
        formula = self.rates
        special = formula.random or formula.offsets or formula.strata or formula.by_class is not None
        calls = formula.calls(*ASSOCIATIONS, *HAPPENED, "last", "ps", "fpca")
        read = {name for factor in formula.factors() for name in factor.columns()}
        if special or calls or read & varying or () not in formula.terms:
            raise ModelError(
                "switching= takes an intercept and plain terms of covariates that are known at the start, "
                f"such as '~ age + drug'; got {self.switching!r}."
            )


def has_states(latent: Latent | None) -> bool:
    return isinstance(latent, Switching)


def count_states(latent: Latent | None) -> int:
    if not isinstance(latent, Switching):
        raise ModelError("This model has no latent states. Give JointModel latent_states=2 or more.")
    return latent.classes


def count_copies(latent: Latent | None, events: Events) -> int:
    """At most so many states and `kernels.fates`, in all their combinations."""
    fates = (
        1 + CAUSES if e.cure and e.cure_model == "promotion" else 1 + bool(e.cure) for e in events.values()
    )
    return count_states(latent) * math.prod(fates)


def refuse_states(latent: Latent | None, what: str, advice: str = "") -> None:
    if has_states(latent):
        raise ModelError(f"{what} is not available for a model with latent_states=. {advice}".strip())


def read_latent(latent_states: Any, switching: Any, *mixing: Any) -> Latent | None:
    """`mixing` are the arguments of `Latent.read`."""
    if latent_states is None:
        if switching is not None:
            raise ModelError("switching= needs latent_states=, such as latent_states=2.")
        return Latent.read(*mixing)
    classes, membership, distribution, covariance_by = mixing
    others = {"classes": classes, "covariance_by": covariance_by}
    others["distribution"] = None if distribution == "normal" else distribution
    for name in (name for name, value in others.items() if value is not None):
        raise _not_with_states(f"{name}=", "Remove one or the other.")
    return Switching.of(latent_states, switching, membership)


def check_wording(predictors: Iterable[Formula], events: Iterable[Event], with_states: bool) -> None:
    formulas = [*predictors, *(own for event in events for own in (event.parsed, event.cure_formula) if own)]
    for formula in (formula for formula in formulas if formula.by_class is not None):
        if formula.by_state and not with_states:
            raise ModelError("by_state() needs latent states. Give JointModel latent_states=2 or more.")
        if with_states and not formula.by_state:
            raise _not_with_states("by_class()", "Write by_state().")


def settled(
    markers: Mapping[str, Marker], correlated: list[tuple[str, ...]], with_states: bool
) -> dict[str, Marker]:
    """Markers whose noise is correlated have one density, so they switch together."""
    if with_states and not markers:
        raise ModelError("latent_states= needs a marker, whose measurements tell the states apart.")
    copies = {name: copy.copy(marker) for name, marker in markers.items()}
    for name, marker in copies.items():
        group = next((group for group in correlated if name in group), (name,))
        marker.switches = with_states and not all(_is_steady(markers[each]) for each in group)
    return copies


def _is_steady(marker: Marker) -> bool:
    """Whether it is sure to be the same in every state."""
    return marker.parsed.by_class == () and not (marker.own_formulas or reads(marker.parsed))


def _may_differ(name: str, predictors: Mapping[str, Formula]) -> bool:
    own = [formula for part, formula in predictors.items() if name in (part, part.rpartition(".")[0])]
    return any(formula.by_class != () or reads(formula) for formula in own)


def _has_memory(call: Expression) -> bool:
    return not call.is_call(*_PRESENT) or any(call.form.delays)


def _check_cure(name: str, events: Events, formula: Formula, predictors: Mapping[str, Formula]) -> None:
    source = (events[name].transition or ("",))[0]
    if any(
        can_repeat(other, events) for other, e in events.items() if e.transition and e.transition[0] == source
    ):
        why = "Cure is settled once, at the origin."
        raise _not_with_states(f"cure= of {name!r}, whose state can be entered again,", why)
    read = (call.arguments[0].name for call in formula.calls(*ASSOCIATIONS) if not call.is_call("ranef"))
    if formula.by_class or any(_may_differ(own, predictors) for own in read):
        why = "Cure is settled at the origin. Give it covariates and ranef()."
        raise _not_with_states(f"cure= of {name!r}, whose odds would change with time,", why)


def _not_with_states(what: str, advice: str) -> ModelError:
    return ModelError(f"{what} cannot be combined with latent_states=. {advice}")
