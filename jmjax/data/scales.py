"""The scale on which a marker is measured: its ordered categories, its limits, and the knots of its link."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jmjax.data.cleaning import observed
from jmjax.data.cohort import Cohort
from jmjax.data.expressions import Evaluator, as_categories
from jmjax.data.rows import Rows
from jmjax.data.tables import Categories, Values, loosely, numbers, parse_numbers, refuse
from jmjax.errors import DataError
from jmjax.kernels.arrays import Array
from jmjax.runtime import collectives, pooled
from jmjax.spec.expressions import column
from jmjax.spec.markers import Marker
from jmjax.spec.model import ModelSpec
from jmjax.spec.parts import is_number
from jmjax.spec.scales import MAX_CATEGORIES

LINK_KNOTS = 3


def settle(spec: ModelSpec, cohort: Cohort) -> ModelSpec:
    """The model, with what its markers left open taken from their measurements."""
    settled = {}
    for name, marker in spec.markers.items():
        if marker.left_open and collectives.anywhere((seen := observed(marker, cohort)).any()):
            values, ids = cohort.by_visit[marker.column][seen], cohort.ids_at(seen)
            learnt = (
                {"levels": _levels(marker, values, ids)} if marker.is_ordinal else _link(marker, values, ids)
            )
            settled[name] = Marker(**learnt | marker.arguments)
    return replace(spec, markers={**spec.markers, **settled}) if settled else spec


def _levels(marker: Marker, values: Values, ids: Array) -> list[Any]:
    where = f"visits: {marker.column!r}"
    if isinstance(values, Categories) and values.ordered:
        # They may be intervals, as from `pandas.cut`.
        used = (values.levels[code] for code in pooled.distinct(values.codes))
        levels = [level if is_number(level) else str(level) for level in used]
    else:
        advice = "List the categories from lowest to highest, as in levels=['none', 'mild', 'severe']."
        levels = [
            int(x) if x.is_integer() else x
            for x in pooled.distinct(numbers(values, where, ids, advice)).tolist()
        ]
    if not 2 <= len(levels) <= MAX_CATEGORIES:
        raise DataError(
            f"{where} has {len(levels):,} different value(s), and an ordinal marker takes from 2 to "
            f"{MAX_CATEGORIES}. For a score with many, write family='gaussian' with link='ispline'."
        )
    return levels


def _link(marker: Marker, values: Values, ids: Array) -> dict[str, Any]:
    y = numbers(values, f"visits: {marker.column!r}", ids)
    lower = float(collectives.least(y) if marker.lower_limit is None else marker.lower_limit)
    upper = float(collectives.greatest(y) if marker.upper_limit is None else marker.upper_limit)
    inside = y[(y > lower) & (y < upper)]
    if len(pooled.distinct(inside, 5)) < 5:
        raise DataError(
            f"visits: {marker.column!r} has too few values to learn a link. Write family='ordinal'."
        )
    knots = np.unique(pooled.quantile(inside, np.arange(1, LINK_KNOTS + 1) / (LINK_KNOTS + 1))).tolist()
    return {"lower_limit": lower, "upper_limit": upper} | (
        {"knots": knots} if marker.link == "ispline" else {}
    )


def read_levels(marker: Marker, rows: Rows) -> Int[Array, " visit"]:
    """Each value's place among the marker's levels, whatever its letter case or a number's spelling."""

    def keys(levels: tuple[Any, ...]) -> list[Any]:
        return [loosely(x) if np.isnan(n) else n for x, n in zip(levels, parse_numbers(levels), strict=True)]

    values = as_categories(column(marker.column), rows.column(marker.column), rows)
    levels = marker.levels or ()
    place = {key: k for k, key in enumerate(keys(levels))}
    found = np.array([place.get(key, -1) for key in keys(values.levels)], int)[values.codes]
    if (wrong := found < 0).any():
        refuse(
            f"visits: {marker.column!r} has {values.levels[values.codes[wrong][0]]!r}, which is not a level,",
            rows.ids[wrong],
            f"Recode it as one of {', '.join(map(repr, levels))}, or empty it.",
        )
    return found


def raw_limits(marker: Marker, rows: Rows, evaluator: Evaluator) -> Float[Array, "2 visit"]:
    limits = np.array([[-np.inf], [np.inf]]).repeat(len(rows.subject), 1)
    for k, limit in enumerate(marker.limits):
        if limit is not None:
            limits[k] = evaluator.number(limit, rows)
    if (wrong := limits[0] >= limits[1]).any():
        refuse(
            f"visits: the lower limit of {marker.column!r} is not below its upper",
            rows.ids[wrong],
            "Correct them.",
        )
    return limits


def left_side_at(marker: Marker, raw: Float[Array, " visit"], rows: Rows, evaluator: Evaluator) -> Array:
    """With these values in the marker's column."""
    values = np.full(len(rows.cohort.time), np.nan)
    values[rows.visit] = raw
    cohort = replace(rows.cohort, by_visit=rows.cohort.by_visit | {marker.column: values})
    return evaluator.number(marker.parsed.response, replace(rows, cohort=cohort))


def _left_limits(
    marker: Marker, raw: Float[Array, "2 visit"], rows: Rows, evaluator: Evaluator
) -> Float[Array, "2 visit"]:
    """On the left side's scale, where a falling transformation swaps them."""
    ends = [
        left_side_at(marker, end, rows, evaluator)
        for end, given in zip(raw, marker.limits, strict=True)
        if given
    ]
    if len(ends) == 1:
        end, inward = (raw[0], 1) if marker.limits[0] else (raw[1], -1)
        moved = left_side_at(marker, end + inward * 1e-6 * np.where(end == 0, 1, abs(end)), rows, evaluator)
        ends.append(np.where(moved > ends[0], np.inf, -np.inf))
    return np.sort(ends, 0)


def read_limited(marker: Marker, rows: Rows, evaluator: Evaluator) -> tuple[Array, Float[Array, "2 visit"]]:
    """The left side, with each value that is past a limit put on it; and the limits."""
    advice = "Write a value past its limit as the limit itself, or as any number beyond."
    raw = evaluator.number(column(marker.column), rows, advice)
    lower, upper = limits = raw_limits(marker, rows, evaluator)
    # A limit and a value on it may have been rounded differently, as in a column of single precision.
    raw = np.select([np.isclose(raw, lower, 1e-7, 0), np.isclose(raw, upper, 1e-7, 0)], [lower, upper], raw)
    response = left_side_at(marker, raw.clip(lower, upper), rows, evaluator)
    return response, _left_limits(marker, limits, rows, evaluator)
