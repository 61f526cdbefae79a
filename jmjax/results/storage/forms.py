"""Checking JSON against a form: an outline of it, with types in place of the values.

`[form]` is a list, `{str: form}` a mapping from any names, and another dict a record with exactly those keys,
of which one that ends in `?` may be absent. A tuple gives alternatives, and a set the texts allowed. An `int`
is a count and a `float` is finite.
"""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any

from jmjax.spec.parts import is_number

# JSON has no number that is not finite, so those are text. `float` reads both.
ANY_NUMBER = (float, {"inf", "-inf", "nan"})


class Damaged(Exception):
    """What is wrong inside a saved file."""


def require(condition: Any, problem: str) -> None:
    if not condition:
        raise Damaged(problem)


def any_number(value: float | None) -> float | str | None:
    return None if value is None else float(value) if math.isfinite(value) else str(float(value))


def optional_float(value: float | str | None) -> float | None:
    return None if value is None else float(value)


def conform(value: Any, form: Any, where: str = "") -> Any:
    """`value` itself, if it has the form."""
    if isinstance(form, tuple):
        for alternative in form[1:]:
            with suppress(Damaged):
                return conform(value, alternative, where)
        return conform(value, form[0], where)
    require(_is_kind(value, form), f"{where} is not of the right kind")
    if isinstance(form, list):
        for item in value:
            conform(item, form[0], where)
    elif isinstance(form, dict):
        if str not in form:
            form = {key.rstrip("?"): own for key, own in form.items() if key[-1] != "?" or key[:-1] in value}
        for key in sorted(value.keys() ^ form.keys()) if str not in form else ():
            raise Damaged(f"{where}/{key[:80]} is {'missing' if key in form else 'unknown'}")
        for key, item in value.items():
            conform(item, form[str if str in form else key], f"{where}/{key[:80]}")
    return value


def _is_kind(value: Any, form: Any) -> bool:
    if form is float:
        return is_number(value)
    if form is int:
        return type(value) is int and 0 <= value < 2**63
    if isinstance(form, set):
        return isinstance(value, str) and value in form
    return type(value) is (form if isinstance(form, type) else type(form))
