"""`Marker` and `Trait`: what is measured at visits, and latent trajectories that markers measure."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from jmjax.errors import ModelError, unknown
from jmjax.kernels.associations import ASSOCIATIONS
from jmjax.kernels.families import FAMILIES, Family
from jmjax.spec.expressions import HISTORY, RESPONSES, Expression, column, constant
from jmjax.spec.formula import Formula, parse_formula
from jmjax.spec.parts import check_choice, check_text, is_number, refuse_unknown


def parse_right_side(text: str, owner: str) -> Formula:
    if not isinstance(text, str) or not text.lstrip().startswith("~"):
        raise ModelError(f"{owner} must be a formula with no left side, such as '~ age'; got {text!r}.")
    return replace(parse_formula("0" + text), response=constant(0))


def reads(formula: Formula) -> list[Expression]:
    """The calls by which it reads a trait or another marker."""
    return [call for factor in formula.trajectory() for call in factor.calls(*ASSOCIATIONS)]


def _check_predictor(formula: Formula, text: str) -> None:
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


def _by_parameter(argument: str, given: Any) -> dict[str, Any]:
    if given is not None and not (isinstance(given, Mapping) and all(isinstance(k, str) for k in given)):
        raise ModelError(f"{argument}= must map parameters' names to text; got {given!r}.")
    return dict(given or {})


def number_or_column(argument: str, given: Any) -> Expression:
    if not (is_number(given) or (isinstance(given, str) and given)):
        raise ModelError(f"{argument}= must be a number or a column's name; got {given!r}.")
    return column(given) if isinstance(given, str) else constant(float(given))


@dataclass(init=False)
class Marker:
    """A repeated measurement: `Marker("log(bili) ~ year + (year | id)", family="gaussian")`.

    Args:
        formula: of the family's location. It may read a trait or another marker with `value()`.
        family, link: the distribution, and its location's link.
        formulas, links: for other parameters, by name: `formulas={"sigma": "~ age + (1 | id)"}`.
        trials: of a binomial family, a number or a column.
    """

    formula: str
    family: str
    link: str | None
    formulas: Mapping[str, str]
    links: Mapping[str, str]
    trials: int | str | None

    def __init__(
        self,
        /,
        formula: str,
        family: str = "gaussian",
        *,
        link: str | None = None,
        formulas: Mapping[str, str] | None = None,
        links: Mapping[str, str] | None = None,
        trials: int | str | None = None,
        **extra: Any,
    ) -> None:
        refuse_unknown("Marker", extra, [field.name for field in fields(Marker)])
        check_text(formula, "y ~ year + (1 | id)")
        check_choice("family", family, FAMILIES)
        self.formula, self.family, self.link = formula, family, link
        self.formulas, self.links = _by_parameter("formulas", formulas), _by_parameter("links", links)
        self.trials = trials
        self._check_parameters()
        self._check_formula()

    @property
    def arguments(self) -> dict[str, Any]:
        """The first two, and any other that is given."""
        given = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in given.items() if value is not None and value != {}}

    @functools.cached_property
    def distribution(self) -> Family:
        """The family, with this marker's choices."""
        family = FAMILIES[self.family]
        chosen = {**self.links, next(iter(family.roles)): self.link or family.link}
        changed = [(name, link) for name, link in chosen.items() if link != family.roles[name].link]
        return replace(family, chosen_links=tuple(sorted(changed)))

    @functools.cached_property
    def own_formulas(self) -> dict[str, Formula]:
        """Of the parameters that are parts. One that is a share has a formula even if it is constant."""
        _, *others = self.distribution.roles.items()
        shares = {name: "~ 1" for name, p in others if p.link not in ("identity", "log")}
        texts = shares | dict(self.formulas)
        return {n: parse_right_side(texts[n], f"The formula of {n!r}") for n, _ in others if n in texts}

    @property
    def known(self) -> dict[str, Expression]:
        """The family's parameters that are read from the data."""
        roles = self.distribution.roles
        return {name: number_or_column(name, getattr(self, name)) for name in roles if roles[name].is_known}

    @functools.cached_property
    def parsed(self) -> Formula:
        """Its factors include those of its other arguments."""
        beside = [factor for formula in self.own_formulas.values() for factor in formula.factors()]
        return replace(parse_formula(self.formula), beside=(*beside, *self.known.values()))

    @property
    def column(self) -> str:
        """The measurement: the left side's first column. Others, as in `dose / weight`, may be covariates."""
        return next(node.name for node in self.parsed.response.walk() if node.kind == "column")

    def _check_parameters(self) -> None:
        roles = FAMILIES[self.family].roles
        location, *others = roles
        unknowns = [name for name in others if not roles[name].is_known]
        for name in (*self.formulas, *self.links):
            if name not in unknowns:
                hint = " The main formula and link= are the location's." * (name == location)
                raise ModelError(unknown(f"{self.family} parameter", name, unknowns) + hint)
        for name, link in {**self.links, location: self.link}.items():
            if link is not None:
                check_choice(f"{self.family} link", link, [roles[name].link, *roles[name].other_links])
        if (self.trials is None) == ("trials" in roles):
            raise ModelError(
                f"A {self.family} marker {'needs' if 'trials' in roles else 'takes no'} trials=."
            )

    def _check_formula(self) -> None:
        parsed, formula = parse_formula(self.formula), self.formula
        if parsed.response.is_call(*RESPONSES) or not parsed.response.columns():
            raise ModelError(f"The left side of the marker {formula!r} must be a measured column.")
        texts = [formula, *(self.formulas.get(name, "") for name in self.own_formulas)]
        for each, text in zip([parsed, *self.own_formulas.values()], texts, strict=True):
            _check_predictor(each, text)
            if not each.terms and not each.random:
                raise ModelError(f"{text!r} has no terms. Write ~ 1 for an intercept alone.")
        if self.column not in parsed.response.columns(stop_at=HISTORY):
            raise ModelError(f"The left side of {formula!r} must read {self.column!r} at the visit itself.")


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
        _check_predictor(self.parsed, formula)
        for call in reads(self.parsed):
            raise ModelError(f"A trait reads only covariates and time, and {formula!r} has {call.text}.")
        if self.parsed.offsets:
            raise ModelError(f"A trait takes no offset(), as {formula!r} has. Give it to the markers.")
        if not self.parsed.random:
            raise ModelError(f"The trait {formula!r} is the same for all. Add (1 | id) or more.")

    @property
    def parsed(self) -> Formula:
        return parse_right_side(self.formula, "A trait")
