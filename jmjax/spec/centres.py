"""Brackets of random effects above the subject: `(1 | centre)`, and `(1 | icar(region))` with neighbours."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

from jmjax.errors import ModelError, unknown
from jmjax.spec.formula import Formula, RandomTerms

# Their effects have one dense covariance.
MAX_REGIONS = 2_000

Neighbours = Mapping[str, tuple[str, ...]]


def is_above(bar: RandomTerms, id: str) -> bool:
    return bar.group != id


def within_subject(formula: Formula, id: str) -> Formula:
    """Without its brackets above the subject."""
    own = tuple(bar for bar in formula.random if not is_above(bar, id))
    return formula if own == formula.random else replace(formula, random=own)


def column_of(group: str) -> str:
    spatial = re.fullmatch(r"icar\(\s*`?(.+?)`?\s*\)", group)
    return spatial[1] if spatial else group


def is_spatial(group: str) -> bool:
    return column_of(group) != group


def label_of(value: Any) -> str:
    """A number matches its own text, since a config's keys are always text."""
    whole = isinstance(value, Real) and float(value).is_integer()
    return str(math.trunc(value)) if whole else str(value).strip()


def centre_column(formulas: Iterable[Formula], id: str) -> str | None:
    bars = [bar for formula in formulas for bar in formula.random if is_above(bar, id)]
    for bar in bars:
        if column_of(bar.group) == id or re.match(r"\w+\(", column_of(bar.group)):
            raise ModelError(
                f"Random effects cannot be grouped by {bar.group}. Write {id!r}, a column of centres, or "
                "icar() of a column of regions."
            )
        for call in (call for term in bar.terms for factor in term for call in factor.calls("ps", "fpca")):
            raise ModelError(f"{call.text} cannot differ by {bar.group}. Write ns() instead.")
    first, *others = dict.fromkeys(column_of(bar.group) for bar in bars) or [None]
    if others:
        raise ModelError(
            f"Random effects are grouped by both {first!r} and {others[0]!r}, and a model has one level "
            f"above the subject, {id!r}. Make the one with fewer groups a fixed term, or strata()."
        )
    return first


def refuse_centres(centre: str | None, what: str, advice: str) -> None:
    if centre:
        raise ModelError(f"{what} is not available with random effects by {centre!r}. {advice}")


def read_neighbours(given: Any, formulas: Iterable[Formula]) -> Neighbours | None:
    spatial = [bar.group for formula in formulas for bar in formula.random if is_spatial(bar.group)]
    if given is None and not spatial:
        return None
    if not spatial:
        raise ModelError("neighbours= is for spatial effects. Write (1 | icar(region)) in a formula.")
    lists = given.values() if isinstance(given, Mapping) else [None]
    if not all(isinstance(own, list | tuple | set | frozenset) for own in lists):
        raise ModelError(
            f"{spatial[0]} needs neighbours=, a list for each region, as in {{'a': ['b'], 'b': ['a']}}."
        )
    found = {label_of(region): tuple(sorted({*map(label_of, own)})) for region, own in given.items()}
    if not 2 <= len(found) == len(given) <= MAX_REGIONS:
        raise ModelError(f"neighbours= must list from 2 to {MAX_REGIONS:,} regions, each once.")
    for region, other in ((region, other) for region, own in found.items() for other in own):
        if other not in found:
            raise ModelError(f"In neighbours= of {region!r}: " + unknown("region", other, found))
        if other == region:
            raise ModelError(f"In neighbours=, {region!r} is its own neighbour. Take it out of its list.")
        if region not in found[other]:
            raise ModelError(
                f"In neighbours=, {region!r} lists {other!r}, which does not list it. Give each pair in both."
            )
    return found
