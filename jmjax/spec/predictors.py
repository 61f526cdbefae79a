"""Right sides that give a trajectory, and `Trait`, which is one with no measurements of its own."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from jmjax.errors import ModelError
from jmjax.kernels.associations import ASSOCIATIONS
from jmjax.spec.expressions import Expression, constant
from jmjax.spec.formula import Formula, parse_formula
from jmjax.spec.parts import refuse_unknown


def parse_right_side(text: str, owner: str) -> Formula:
    if not isinstance(text, str) or not text.lstrip().startswith("~"):
        raise ModelError(f"{owner} must be a formula with no left side, such as '~ age'; got {text!r}.")
    return replace(parse_formula("0" + text), response=constant(0))


def reads(formula: Formula) -> list[Expression]:
    """The calls by which it reads a trait or another marker."""
    return [call for factor in formula.trajectory() for call in factor.calls(*ASSOCIATIONS)]


def check_predictor(formula: Formula, text: str) -> None:
    for call in formula.calls("count"):
        raise ModelError(f"{call.text} belongs in an event's formula, not in {text!r}.")
    if formula.strata:
        raise ModelError(f"strata() belongs in an event's formula, not in {text!r}.")
    plain = {factor for term in formula.terms for factor in term}
    elsewhere = (formula.response, *formula.offsets, *(f for b in formula.random for t in b.terms for f in t))
    for call in formula.calls(*ASSOCIATIONS):
        if not call.is_call("value", "ranef") or any(value for _, value in call.options):
            raise ModelError(f"{call.text} belongs in an event's formula, not in {text!r}.")
        if any(call in factor.walk() for factor in (*elsewhere, *(plain - {call}))):
            raise ModelError(f"In {text!r}, {call.text} must be a factor of a fixed term, by itself.")
    if any(sum(factor.is_call(*ASSOCIATIONS) for factor in term) > 1 for term in formula.terms):
        raise ModelError(f"In {text!r}, a term may hold only one value() or ranef().")


@dataclass(init=False)
class Trait:
    """A latent trajectory that markers measure with `value()`: `Trait("~ year + (year | id)")`.

    It has no intercept, since each marker has its own. It is in the unit of the first marker that reads no
    other trait, whose loading is 1.
    """

    formula: str

    def __init__(self, /, formula: str, **extra: Any) -> None:
        refuse_unknown("Trait", extra, ["formula"])
        self.formula = formula
        check_predictor(self.parsed, formula)
        for call in reads(self.parsed):
            raise ModelError(f"A trait reads only covariates and time, and {formula!r} has {call.text}.")
        if self.parsed.offsets:
            raise ModelError(f"A trait takes no offset(), as {formula!r} has. Give it to the markers.")
        if not self.parsed.random:
            raise ModelError(f"The trait {formula!r} is the same for all. Add (1 | id) or more.")

    @property
    def parsed(self) -> Formula:
        return parse_right_side(self.formula, "A trait")
