"""`Marker`, and the checks of arguments that the parts of a model share."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from jmjax.errors import ModelError, unknown
from jmjax.kernels.associations import ASSOCIATIONS
from jmjax.kernels.families import FAMILIES
from jmjax.spec.expressions import HISTORY, RESPONSES
from jmjax.spec.formula import Formula, parse_formula

MAX_KNOTS = 100


def check_choice(kind: str, value: object, choices: Iterable[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ModelError(unknown(kind, value, choices))


def check_whole(name: str, value: Any, least: int, most: int) -> int:
    if not (is_count(value, least) and value <= most):
        raise ModelError(f"{name} must be a whole number from {least} to {most:,}; got {value!r}.")
    return int(value)


def refuse_unknown(owner: str, extra: Mapping[str, Any], valid: Iterable[str]) -> None:
    for name in extra:
        raise ModelError(unknown(f"{owner} argument", name, valid))


def is_number(value: object) -> bool:
    """Finite, and not a boolean."""
    try:
        return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    except OverflowError:
        return False


def is_count(value: object, least: int = 1) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def as_list(given: Any) -> list[Any]:
    """One value, or several."""
    values = given.tolist() if hasattr(given, "tolist") else given
    return list(values) if isinstance(values, list | tuple | range) else [values]


def check_knots(knots: Any, owner: str) -> tuple[float, ...]:
    values = as_list(knots)
    if not all(map(is_number, values)) or len(set(values)) < len(values) or len(values) > MAX_KNOTS:
        raise ModelError(f"The knots of {owner} must be a list of at most {MAX_KNOTS} different numbers.")
    return tuple(sorted(map(float, values)))


def check_text(formula: object, example: str) -> None:
    if not isinstance(formula, str):
        raise ModelError(f"A formula is text, such as {example!r}; got {formula!r}.")


@dataclass(init=False)
class Marker:
    """A repeated measurement: `Marker("log(bili) ~ year + (year | id)", family="gaussian")`.

    `family` is `"gaussian"`, `"bernoulli"` (logit link) or `"poisson"` (log link).
    """

    formula: str
    family: str

    def __init__(
        self, /, formula: str, family: str = "gaussian", *, link: str | None = None, **extra: Any
    ) -> None:
        refuse_unknown("Marker", extra, ["formula", "family", "link"])
        check_text(formula, "y ~ year + (1 | id)")
        check_choice("family", family, FAMILIES)
        if link is not None:
            check_choice(f"{family} link", link, [FAMILIES[family].link])
        self.formula, self.family = formula, family
        parsed = self.parsed
        if parsed.response.is_call(*RESPONSES) or not parsed.response.columns():
            raise ModelError(f"The left side of the marker {formula!r} must be a measured column.")
        for call in parsed.calls("count", *ASSOCIATIONS):
            raise ModelError(f"{call.text} belongs in an event's formula, not in {formula!r}.")
        if parsed.strata:
            raise ModelError(f"strata() belongs in an event's formula, not in {formula!r}.")
        if not parsed.terms and not parsed.random:
            raise ModelError(f"{formula!r} has no terms. Write ~ 1 for an intercept alone.")
        if self.column not in parsed.response.columns(stop_at=HISTORY):
            raise ModelError(f"The left side of {formula!r} must read {self.column!r} at the visit itself.")

    @property
    def parsed(self) -> Formula:
        return parse_formula(self.formula)

    @property
    def column(self) -> str:
        """The measurement: the left side's first column. Others, as in `dose / weight`, may be covariates."""
        return next(node.name for node in self.parsed.response.walk() if node.kind == "column")
