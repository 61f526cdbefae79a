"""How subjects differ, beyond one normal distribution of their random effects."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar

from jmjax.errors import ModelError
from jmjax.kernels.associations import ASSOCIATIONS
from jmjax.kernels.mixing import DISTRIBUTIONS
from jmjax.spec.events import Event
from jmjax.spec.expressions import HAPPENED, Expression, call, column
from jmjax.spec.formula import Formula
from jmjax.spec.parts import check_choice, check_whole
from jmjax.spec.predictors import parse_right_side

CLASS_PART = "class"
MAX_CLASSES, MAX_STARTS = 20, 10_000
ARGUMENTS = ("classes", "membership", "distribution", "covariance_by")


@dataclass(frozen=True)
class Latent:
    # What each is called, and the part that has their odds.
    part: ClassVar[str] = CLASS_PART
    classes: int = 1
    membership: str | None = None
    distribution: str = "normal"
    covariance_by: str | None = None
    # How many places a search sets out from, if not the default. It is no part of the model.
    starts: int | None = field(default=None, compare=False)

    @classmethod
    def read(cls, classes: Any, membership: Any, distribution: Any, covariance_by: Any) -> "Latent | None":
        """None for one class of one normal distribution."""
        check_choice("distribution", distribution, DISTRIBUTIONS)
        kind = DISTRIBUTIONS[distribution]
        if covariance_by is not None and not (isinstance(covariance_by, str) and covariance_by):
            raise ModelError(f"covariance_by must be 'class' or a column; got {covariance_by!r}.")
        if classes is None and (membership is not None or covariance_by == CLASS_PART):
            raise ModelError("membership= and covariance_by='class' need classes=, such as classes=2.")
        if kind.has_shifts and (classes or kind.classes) is None:
            raise ModelError(f"distribution={distribution!r} needs classes=, the number of its components.")
        if kind.has_shifts and membership is not None:
            raise ModelError(
                f"distribution={distribution!r} is the same for all subjects, so it takes no membership=. "
                "Remove distribution= for latent classes."
            )
        if kind.is_discrete and covariance_by is not None:
            raise ModelError("Mass points have no covariance. Remove covariance_by=.")
        count = (kind.classes or 1) if classes is None else classes
        count = check_whole("classes", count, 1 + kind.is_discrete, MAX_CLASSES)
        if membership is not None:
            parse_right_side(membership, "membership=")
        if count == 1:
            membership, distribution = None, "normal" if kind.has_shifts else distribution
            covariance_by = None if covariance_by == CLASS_PART else covariance_by
        found = cls(count, membership, distribution, covariance_by)
        return None if found == cls() else found

    def with_starts(self, starts: Any) -> "Latent":
        return replace(self, starts=check_whole("starts", starts, 1, MAX_STARTS))

    @property
    def has_optima(self) -> bool:
        """Whether the likelihood may have several, so that a search needs many starts."""
        return self.classes > 1 or self.distribution == "skew_normal"

    @property
    def arguments(self) -> dict[str, Any]:
        """Those that are not at their defaults."""
        return {
            name: getattr(self, name) for name in ARGUMENTS if getattr(self, name) != getattr(Latent, name)
        }

    @property
    def has_shifts(self) -> bool:
        """Whether its classes differ in the mean of the random effects, and in nothing else."""
        return DISTRIBUTIONS[self.distribution].has_shifts

    @property
    def is_process(self) -> bool:
        return self.distribution == "dirichlet_process"

    @property
    def has_terms(self) -> bool:
        """Whether terms of the formulas differ by class."""
        return self.classes > 1 and not self.has_shifts

    @property
    def group(self) -> Expression | None:
        """The categories that each have a covariance, if they are known."""
        if self.covariance_by in (None, CLASS_PART):
            return None
        return call("C", column(str(self.covariance_by)))

    @cached_property
    def parsed(self) -> Formula:
        """Of membership. Its factors include the group."""
        beside = (self.group,) if self.group else ()
        return replace(parse_right_side(self.membership or "~ 1", "membership="), beside=beside)

    def check(
        self, predictors: Mapping[str, Formula], events: Mapping[str, Event], varying: set[str], rank: Any
    ) -> None:
        """`varying` are the columns that are not known of a subject from the start."""
        self._check_membership(varying)
        formulas = [*predictors.values(), *(event.parsed for event in events.values())]
        shaped = "distribution" if self.distribution != "normal" else self.covariance_by and "covariance_by"
        if shaped and not any(formula.random for formula in formulas):
            raise ModelError(f"{shaped}= is of the random effects, and this model has none.")
        if rank and (self.covariance_by or DISTRIBUTIONS[self.distribution].is_discrete):
            raise ModelError("covariance='factor' takes no covariance_by=, and no mass points.")
        if self.has_shifts and uses_by_class(predictors.values(), events.values()):
            raise ModelError(
                f"Under distribution={self.distribution!r}, classes differ only in their random effects. "
                "Remove distribution= to use by_class()."
            )
        for name, event in events.items():
            if event.frailty != "normal" and self.distribution != "normal":
                raise ModelError(
                    f"The frailty of {name!r} cannot be both {event.frailty} and {self.distribution}. Remove "
                    "frailty= or distribution=."
                )
            if event.baseline == "cox" and self.has_terms and has_own_baselines(event):
                raise ModelError(
                    f"The classes cannot each have a cox baseline of {name!r}. Use baseline='pspline', or "
                    "give them one in common with by_class(0) or by_class(0 + some terms)."
                )

    def _check_membership(self, varying: set[str]) -> None:
        formula = self.parsed
        special = formula.random or formula.offsets or formula.strata or formula.by_class is not None
        if (
            special
            or formula.calls(*ASSOCIATIONS, *HAPPENED, "last", "ps", "fpca")
            or () not in formula.terms
        ):
            raise ModelError(
                "membership= takes an intercept and plain terms of covariates, such as '~ age + sex' or "
                f"'~ ns(age, 3)'; got {self.membership!r}."
            )
        for name in sorted({name for factor in formula.factors() for name in factor.columns()} & varying):
            raise ModelError(
                f"membership= and covariance_by= cannot read {name!r}, which is the time, a marker or an "
                "outcome. Use covariates that are known at the start."
            )


def has_own_baselines(event: Event) -> bool:
    """Whether latent classes would each have one."""
    return event.parsed.by_class is None or () in event.parsed.by_class


def uses_by_class(predictors: Iterable[Formula], events: Iterable[Event]) -> bool:
    formulas = [*predictors, *(own for event in events for own in (event.parsed, event.cure_formula) if own)]
    return any(formula.by_class is not None for formula in formulas)
