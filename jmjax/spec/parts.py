"""The checks of arguments that the parts of a model share."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any

from jmjax.errors import ModelError, unknown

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
