"""Formula functions that learn constants from the data. Their columns are those of R's namesakes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float

from jmjax.errors import DataError, ModelError
from jmjax.kernels import bases
from jmjax.kernels.arrays import Array
from jmjax.kernels.curves import PiecewisePolynomial
from jmjax.runtime import collectives, pooled
from jmjax.spec.expressions import Expression
from jmjax.spec.formula import misplaced_components
from jmjax.spec.parts import MAX_KNOTS, check_knots

MAX_DEGREE = 7
PENALISED_DF = 10
MAX_COMPONENTS, COMPONENT_DF, MAX_COMPONENT_DF = 8, 5, 15


def _whole(call: Expression, name: str, value: Any, least: int, most: int) -> int:
    if type(value) is not int or not least <= value <= most:
        raise ModelError(f"In {call.text}, {name} must be a whole number from {least} to {most}.")
    return value


def _quantile_knots(x: Float[Array, " row"], count: int, lower: float, upper: float) -> Float[Array, " knot"]:
    inside = x[(x >= lower) & (x <= upper)]
    levels = np.arange(1, count + 1) / (count + 1)
    knots = (
        pooled.quantile(inside, levels)
        if collectives.anywhere(len(inside))
        else np.quantile([lower, upper], levels)
    )
    # Many visits at time 0 put a quantile on the boundary. R moves it an eighth of the way to the next.
    if count > 1 and knots[0] == lower:
        knots[0] += (knots[1] - lower) / 8
    if count > 1 and knots[-1] == upper:
        knots[-1] -= (upper - knots[-2]) / 8
    return knots


def _even_knots(x: Float[Array, " row"], count: int, lower: float, upper: float) -> Float[Array, " knot"]:
    return np.linspace(lower, upper, count + 2)[1:-1]


def _edges(
    call: Expression,
    x: Float[Array, " row"],
    least_df: int,
    df: Any,
    knots: Any,
    boundary: Any,
    place: Callable[..., Float[Array, " knot"]] = _quantile_knots,
) -> Float[Array, " edge"]:
    """The boundary and the interior knots, in order."""
    ends = pooled.extent(x) if boundary is None else check_knots(boundary, call.text)
    if len(ends) != 2 or (df is not None and knots is not None):
        raise ModelError(f"In {call.text}, give df or knots but not both, and a boundary as [lower, upper].")
    if knots is None:
        count = _whole(call, "df", least_df if df is None else df, least_df, MAX_KNOTS) - least_df
        interior = place(x, count, *ends)
    else:
        interior = np.array(check_knots(knots, call.text))
    edges = np.array([ends[0], *interior, ends[1]])
    if (np.diff(edges) <= 0).any():
        raise DataError(
            f"The knots of {call.text}, {np.round(interior, 6).tolist()}, must differ and lie strictly "
            f"between {ends[0]:g} and {ends[1]:g}. Lower df, or give knots=[...]."
        )
    return edges


def _ns(call: Expression, x: Float[Array, " row"], df: Any, knots: Any, boundary: Any) -> PiecewisePolynomial:
    return bases.natural_splines(_edges(call, x, 1, df, knots, boundary))


def _bs(
    call: Expression, x: Float[Array, " row"], df: Any, knots: Any, degree: Any, boundary: Any
) -> PiecewisePolynomial:
    degree = _whole(call, "degree", degree, 1, MAX_DEGREE)
    return bases.clamped_splines(_edges(call, x, degree, df, knots, boundary), degree)


def _require_distinct(call: Expression, x: Float[Array, " row"], count: int) -> None:
    if len(pooled.distinct(x, count)) < count:
        raise DataError(f"{call.text} needs at least {count} different values. Simplify or remove the term.")


def _ps(call: Expression, x: Float[Array, " row"], df: Any, knots: Any, boundary: Any) -> PiecewisePolynomial:
    """The baseline's P-spline, as a straight line and a column for each second difference.

    Every column has mean zero, and the line has variance 1 and is uncorrelated with the others: over `x`, or
    evenly between a given boundary, so that the basis then owes nothing to the data.
    """
    if boundary is None:
        _require_distinct(call, x, 3)
    df = PENALISED_DF if df is None and knots is None else df
    edges = _edges(call, x, 3, df, knots, boundary, _even_knots)
    if boundary is not None:
        x = np.linspace(edges[0], edges[-1], 1001)
    splines, averages = bases.extended_splines(edges, 3)
    line = np.array([np.ones(len(averages)), (averages - pooled.mean(x)) / pooled.std(x)])
    bends = np.linalg.pinv(bases.second_differences(averages)).T
    values = splines(x)
    products, count = collectives.total(((bends @ values) @ (line @ values).T, len(x)))
    bends -= products / count @ line
    table = np.tensordot(np.vstack([line[1:], bends]), splines.coefficients, 1)
    return PiecewisePolynomial(splines.edges, splines.anchors, table)


def _fpca(
    call: Expression,
    x: Float[Array, " row"],
    components: Any,
    df: Any,
    knots: Any,
    boundary: Any,
    of: Any = None,
) -> PiecewisePolynomial:
    """Its knots and its number of columns. `data.components` then learns the columns from the response."""
    if of is None:
        raise misplaced_components(call)
    count, distinct = _whole(call, "components", components, 1, MAX_COMPONENTS), pooled.distinct(x)
    _require_distinct(call, x, count + 1)
    if df is None and knots is None:
        df = min(max(COMPONENT_DF, count + 2), len(distinct) - 1)
    # Quantiles of the distinct values never coincide, however regular the visits.
    with collectives.alone():
        edges = _edges(call, distinct, 1, df, knots, boundary)
    if not count <= len(edges) - 1 <= MAX_COMPONENT_DF:
        raise ModelError(
            f"In {call.text}, df must be from {count} to {MAX_COMPONENT_DF}. It is one more than the knots."
        )
    _require_distinct(call, x, len(edges))
    splines = bases.orthonormal_splines(edges)
    return PiecewisePolynomial(edges, splines.anchors, splines.coefficients[:count])


def _poly(call: Expression, x: Float[Array, " row"], degree: Any, raw: Any) -> PiecewisePolynomial:
    if not isinstance(raw, bool):
        raise ModelError(f"In {call.text}, raw must be True or False.")
    _require_distinct(call, x, _whole(call, "degree", degree, 1, MAX_DEGREE) + 1)
    return bases.polynomials(x, degree, raw)


def _center(call: Expression, x: Float[Array, " row"]) -> PiecewisePolynomial:
    return bases.standardised(pooled.mean(x), 1.0)


def _scale(call: Expression, x: Float[Array, " row"]) -> PiecewisePolynomial:
    _require_distinct(call, x, 2)
    return bases.standardised(pooled.mean(x), pooled.std(x, ddof=1))


def _grid(call: Expression, x: Float[Array, " row"], knots: Any) -> PiecewisePolynomial:
    if isinstance(knots, int):
        if np.ptp(ends := pooled.extent(x)) == 0:
            raise DataError("visits: all are at one time, so a serial process cannot be fitted. Remove it.")
        knots = np.linspace(*ends, knots)
    return bases.hats(np.array(knots))


BASES: dict[str, Callable[..., PiecewisePolynomial]] = {
    "ns": _ns,
    "bs": _bs,
    "ps": _ps,
    "fpca": _fpca,
    "poly": _poly,
    "center": _center,
    "scale": _scale,
    "grid": _grid,
}


def learns(expression: Expression) -> bool:
    """Whether it holds a constant that is taken from the data."""
    for call in (call for call in expression.calls(*BASES) if not call.weighs_signal):
        options = dict(call.options)
        placed = (call.name == "ps" or options.get("knots") is not None) and options.get(
            "boundary"
        ) is not None
        if call.name == "fpca" or not (placed or options.get("raw")):
            return True
    return False
