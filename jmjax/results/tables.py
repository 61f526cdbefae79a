"""Estimates as tables: the summary, and hazard, time and odds ratios."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jmjax.data.columns import Column
from jmjax.data.design import Design
from jmjax.data.layout import Name
from jmjax.errors import ModelError, unknown
from jmjax.infer.estimate import Estimate
from jmjax.infer.sampling.diagnostics import Diagnostics
from jmjax.kernels.arrays import Array
from jmjax.kernels.associations import ASSOCIATIONS
from jmjax.spec.expressions import HISTORY, SPLINES, Expression
from jmjax.spec.parts import check_choice, is_number

Per = str | float | Mapping[str, str | float]
# What the exponential of a coefficient is a ratio of, and which models have such.
RATIOS = {
    "hazard": "an event on the hazard scale",
    "time": "an event with scale='aft'",
    "odds": "a mixture cure model, or a discrete baseline with the logit link",
}


def wald_summary(design: Design, estimate: Estimate, level: float) -> pd.DataFrame:
    return wald_table(design, estimate.values, estimate.variances, level)


def wald_table(
    design: Design, value: Float[Array, " reported"], variance: Float[Array, " reported"], level: float
) -> pd.DataFrame:
    """Wald intervals and tests: on the log scale for positive terms, and on Fisher's for correlations."""
    check_level(level)
    kinds, error = design.layout.kinds, np.sqrt(np.maximum(variance, 0))
    positive, bounded = (
        np.isin(kinds, ["scale", "shape", "sd"]),
        np.isin(kinds, ["cor", "error_cor", "loading"]),
    )
    with np.errstate(all="ignore"):
        centre = np.select([positive, bounded], [np.log(value), np.arctanh(value)], value)
        spread = error / np.select([positive, bounded], [value, 1 - value**2], 1.0)
        ends = centre + np.array([[-1], [1]]) * NormalDist().inv_cdf((1 + level) / 2) * spread
        lower, upper = np.select([positive, bounded], [np.exp(ends), np.tanh(ends)], ends)
        p_value = np.array([math.erfc(abs(z) / math.sqrt(2)) for z in (centre / spread).tolist()])
    # Zero is on the edge for a standard deviation, where a Wald test does not hold.
    p_value[np.isin(kinds, ["scale", "sd"])] = np.nan
    # Nor has a family's shape or threshold a value that stands for no effect.
    p_value[
        [
            design.layout.position[name]
            for name, role in design.layout.constants.items()
            if role.link == "log" or role.usual
        ]
    ] = np.nan
    columns = {"estimate": value, "std_error": error, "lower": lower, "upper": upper, "p_value": p_value}
    return by_term(design, columns)


def posterior_summary(
    design: Design, draws: Float[Array, "draw reported"], diagnostics: Diagnostics, level: float
) -> pd.DataFrame:
    check_level(level)
    lower, upper = np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], 0)
    columns = {"estimate": draws.mean(0), "std_error": draws.std(0, ddof=1), "lower": lower, "upper": upper}
    return by_term(design, columns | diagnostics.columns)


def check_level(level: float) -> None:
    if not (is_number(level) and 0 < level < 1):
        raise ModelError(f"level must be between 0 and 1, such as 0.95; got {level!r}.")


def by_term(design: Design, columns: Mapping[str, Array]) -> pd.DataFrame:
    parts, terms = zip(*design.layout.names, strict=True)
    order, named = display_order(design), {"part": parts, "term": terms, **columns}
    return pd.DataFrame({name: np.asarray(column)[order] for name, column in named.items()})


def display_order(design: Design) -> Float[Array, " reported"]:
    """An event's intercepts, then its covariates, the rest of its baseline, and its cure part."""
    layout = design.layout
    rank = np.arange(len(layout.names), dtype=float)
    for event in layout.events:
        if later := [k for k in layout.baseline_of(event) if not layout.names[k][1].startswith("Intercept")]:
            rank[later] = layout.coefficients_of(event.name)[-1] + 0.5
    return np.argsort(rank, kind="stable")


def chosen_terms(design: Design, wanted: str | Sequence[str | Name] | None) -> Int[Array, " term"]:
    """The terms of these parts and pairs, or all of them, in the order of the summary."""
    names, order = design.layout.names, display_order(design)
    if wanted is None:
        return order
    if not isinstance(wanted, str | list | tuple) or not wanted:
        raise ModelError(f"terms must list some parts or (part, term) pairs; got {wanted!r}.")
    known, chosen = design.layout.nest(names), set()
    for each in [wanted] if isinstance(wanted, str) else wanted:
        pair: Any = each if isinstance(each, tuple | list) and len(each) == 2 else [each]
        check_choice("part", pair[0], known)
        own = known[pair[0]]
        for term in pair[1:]:
            check_choice(f"term of {pair[0]!r}:", term, own)
        chosen |= {own[term] for term in pair[1:] or own}
    return order[[names[k] in chosen for k in order]]


def ratio_kinds(design: Design) -> dict[str, str]:
    """For each part whose coefficients are logarithms of ratios, of which."""
    kinds = {}
    for event in design.layout.events:
        odds = event.spec.baseline == "discrete" and event.spec.link == "logit"
        kinds[event.name] = "time" if event.spec.scale == "aft" else "odds" if odds else "hazard"
        if event.spec.cure and event.spec.cure_model == "mixture":
            kinds[event.cure_part] = "odds"
    return kinds


def ratio_columns(design: Design, kind: str = "hazard") -> dict[Name, Column]:
    """The columns that have a ratio of this kind."""
    kinds = ratio_kinds(design)
    return {
        (part, column.name): column
        for event in design.layout.events
        for part, columns in ((event.name, event.columns), (event.cure_part, event.cure_columns))
        if kinds.get(part) == kind
        for column in _straight(columns)
    }


def _straight(columns: Sequence[Column]) -> Iterator[Column]:
    """Not those of a curve, or of a product of associations: no one number is their effect."""

    def is_curve(factor: Expression) -> bool:
        powers = any(node.name == "**" and node.calls(*ASSOCIATIONS) for node in factor.walk())
        return powers or any(
            node.name != "poly" or dict(node.options)["degree"] > 1 for node in factor.calls(*SPLINES)
        )

    def readings(column: Column) -> list[Expression]:
        return [call for factor, _ in column.choices for call in factor.calls(*ASSOCIATIONS)]

    factors = {factor for column in columns for factor, _ in column.choices}
    # Beside its spline, a signal is only the constant of a coefficient function.
    levels = {factor.arguments[0] for factor in factors if factor.weighs_signal}
    # One that is read in two ways, as beside its own square, cannot change in only one of them.
    ways = Counter(call for factor in factors for call in set(factor.calls(*ASSOCIATIONS)))
    for column in columns:
        single = sum(ways[call] for call in readings(column)) <= 1
        if column.choices and single and not any(f in levels or is_curve(f) for f, _ in column.choices):
            yield column


@np.errstate(over="ignore")
def ratios(
    design: Design, table: pd.DataFrame, spreads: Mapping[Name, float], per: Per, kind: str = "hazard"
) -> pd.DataFrame:
    columns, kinds = ratio_columns(design, kind), sorted(set(ratio_kinds(design).values()))
    if kinds and kind not in kinds:
        others = " or ".join(f"{other}_ratios()" for other in kinds)
        raise ModelError(f"{kind}_ratios() is for {RATIOS[kind]}, and this model has none. Use {others}.")
    indicators = {part: e.indicators for e in design.layout.events for part in (e.name, e.cure_part)}
    if isinstance(per, Mapping):
        for term in per.keys() - {term for _, term in columns}:
            raise ModelError(unknown(f"{kind} term", term, {term for _, term in columns}))
    for wanted in per.values() if isinstance(per, Mapping) else [per]:
        if wanted not in ("unit", "sd", "doubling") and not (is_number(wanted) and wanted != 0):
            raise ModelError(
                unknown("per=", wanted, ["unit", "sd", "doubling"]) + " Or give a number other than 0."
            )

    def increment(name: tuple[str, str]) -> float:
        wanted = per.get(name[1], 1.0) if isinstance(per, Mapping) else per
        numeric = [factor for factor, _ in columns[name].choices if factor not in indicators[name[0]]]
        if wanted == "unit" or not numeric:
            return 1.0
        if wanted == "doubling":
            return math.log(2) if len(numeric) == 1 and _is_logarithm(numeric[0], design) else 1.0
        if wanted == "sd":
            return spreads[_main_effect(name, columns, numeric)]
        return float(wanted)

    names = list(zip(table["part"], table["term"], strict=True))
    table = table[[name in columns for name in names]].reset_index(drop=True)
    step = np.array([increment(name) for name in names if name in columns])
    ends = np.sort(np.exp(table[["lower", "upper"]].to_numpy() * step[:, None]), axis=1)
    found = {
        "per": step,
        f"{kind}_ratio": np.exp(table["estimate"] * step),
        "lower": ends[:, 0],
        "upper": ends[:, 1],
    }
    return table[["part", "term"]].assign(**found).join(table.filter(["p_value"]))


def _main_effect(
    name: tuple[str, str], columns: dict[tuple[str, str], Column], numeric: list[Expression]
) -> tuple[str, str]:
    """`age:sex[T.m]` is per standard deviation of `age`, so that the two ratios multiply."""
    choices = tuple(choice for choice in columns[name].choices if choice[0] in numeric)
    return next((other for other, c in columns.items() if other[0] == name[0] and c.choices == choices), name)


def _is_logarithm(factor: Expression, design: Design) -> bool:
    if factor.is_call("I", "center", *HISTORY):
        return _is_logarithm(factor.arguments[0], design)
    if factor.is_call(*ASSOCIATIONS):
        if (target := factor.arguments[0].name) in design.spec.events:
            return True  # of a frailty
        if (marker := design.spec.markers.get(target)) is None:
            return factor.form.on_marker_scale and design.spec.link_of(target) == "log"
        written = _is_logarithm(marker.parsed.response, design)
        if factor.form.inverts_link:
            return written
        return factor.form.on_marker_scale and (written or marker.distribution.link == "log")
    return factor.is_call("log")
