"""A marker's arguments that describe its scale: levels, limits, a quantile and an estimated link."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from jmjax.errors import ModelError
from jmjax.kernels.families import Family
from jmjax.kernels.families.continuous import Quantile
from jmjax.kernels.families.monotone import MONOTONE
from jmjax.kernels.families.ordinal import Categorical
from jmjax.spec.formula import Formula
from jmjax.spec.parts import as_list, is_number
from jmjax.spec.predictors import parse_right_side
from jmjax.spec.registry import families

if TYPE_CHECKING:
    from jmjax.spec.markers import Marker

MAX_CATEGORIES = 50


def check_levels(given: Any) -> tuple[str | float, ...]:
    levels = as_list(given)
    usable = all(is_number(level) or (isinstance(level, str) and level.strip()) for level in levels)
    if not (
        usable
        and 2 <= len({str(level).strip().casefold() for level in levels}) == len(levels) <= MAX_CATEGORIES
    ):
        raise ModelError(f"levels= must list from 2 to {MAX_CATEGORIES} different categories; got {given!r}.")
    return tuple(levels)


def scores_of(levels: Sequence[Any]) -> tuple[float, ...]:
    """Rising numbers stand for themselves, and other levels for 1, 2, 3 and so on."""
    numeric = all(map(is_number, levels)) and list(levels) == sorted(levels)
    return tuple(map(float, levels if numeric else range(1, len(levels) + 1)))


def family_on_scale(marker: "Marker") -> Family:
    family = families()[marker.family]
    if isinstance(family, Categorical):
        return replace(
            family, scores=scores_of(marker.levels or ()), shifted=marker.nonproportional is not None
        )
    if isinstance(family, Quantile):
        return replace(family, level=float(marker.quantile or 0.5))
    if not marker.is_monotone:
        return family
    ends = (
        (0.0, 1.0) if marker.left_open else (float(marker.lower_limit or 0), float(marker.upper_limit or 0))
    )
    knots: dict[str, Any] = {} if marker.knots is None else {"knots": marker.knots}
    return replace(MONOTONE[str(marker.link)], ends=ends, **knots)


def check_scale(marker: "Marker", main: Formula) -> None:
    family, limits, left = families()[marker.family], marker.limits, main.response
    ends = [limit.name for limit in limits if limit and limit.kind == "constant"]
    for wrong, message in (
        (
            not marker.is_ordinal and (marker.levels or marker.nonproportional is not None),
            "levels= and nonproportional= are for the ordinal and continuation_ratio families.",
        ),
        (marker.quantile is not None and marker.family != "quantile", "quantile= is for family='quantile'."),
        (
            marker.quantile is not None
            and not (is_number(marker.quantile) and 0.01 <= marker.quantile <= 0.99),
            f"quantile= must be from 0.01 to 0.99; got {marker.quantile!r}.",
        ),
        (marker.knots is not None and marker.link != "ispline", "A marker's knots= are for link='ispline'."),
        (
            any(limits) and family.discrete,
            f"Limits are for continuous families, and {marker.family} is not one.",
        ),
        (ends != sorted(set(ends)), "lower_limit= must be below upper_limit=."),
        (
            (marker.is_ordinal or marker.is_monotone) and left.kind != "column",
            f"The link of this marker is its own transformation, so {left.text} must be a plain column.",
        ),
        (
            marker.is_monotone and len(ends) < sum(map(bool, limits)),
            "The limits of an estimated link are the ends of its scale, so they must be numbers.",
        ),
        (
            marker.knots and len(ends) == 2 and not ends[0] < marker.knots[0] <= marker.knots[-1] < ends[1],
            f"The knots of a link must lie inside its scale, {ends}.",
        ),
    ):
        if wrong:
            raise ModelError(message)
    if marker.nonproportional is not None:
        own = parse_right_side(marker.nonproportional, "nonproportional=")
        if own.random or own.offsets or () not in own.terms or len(own.terms) < 2:
            raise ModelError("nonproportional= takes fixed terms only, as in '~ sex + year'.")
        for term in (term for term in own.terms if term and term in main.terms):
            raise ModelError(
                f"{':'.join(factor.text for factor in term)} has an effect at each threshold from "
                "nonproportional=, so take it out of the main formula."
            )
