"""Evaluating a formula's expressions, with knots, centres and category levels frozen at first use."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Float

from jmjax.data.cohort import numbers, parse_numbers
from jmjax.data.rows import Rows
from jmjax.data.tables import Categories, Values, is_empty, refuse
from jmjax.data.transforms import BASES
from jmjax.errors import DataError, ModelError, unknown
from jmjax.kernels import curves
from jmjax.kernels.arrays import Array
from jmjax.spec.expressions import Expression
from jmjax.spec.model import HISTORY

MAX_LEVELS = 500


@dataclass
class Evaluator:
    """Equal calls share their frozen state, which keeps the integral over the random effects small."""

    bases: dict[Expression, curves.PiecewisePolynomial] = field(default_factory=dict)
    # A factor's levels with the reference first, or None for a numeric one.
    levels: dict[Expression, tuple[Any, ...] | None] = field(default_factory=dict)

    def factor(self, expression: Expression, rows: Rows) -> Float[Array, "column row"] | Categories:
        """A right side's factor: its columns of numbers, or its codes among the frozen levels."""
        values = self._evaluate(expression, rows, None)
        if expression not in self.levels:
            self.levels[expression] = _find_levels(expression, values, rows)
        levels = self.levels[expression]
        if levels is None:
            return np.atleast_2d(self._finite(expression, self._as_numbers(expression, values, rows), rows))
        found = _as_categories(values)
        codes = found.recode(levels)
        if (codes < 0).any():
            refuse(
                f"{_where(expression, rows)} has a category unseen at fitting, "
                f"{(*found.levels, None)[found.codes[codes < 0][0]]!r},",
                rows.ids[codes < 0],
                f"The fitted ones are {', '.join(map(repr, levels[:20]))}.",
            )
        return Categories(codes, levels)

    def number(self, expression: Expression, rows: Rows, advice: str | None = None) -> Float[Array, " row"]:
        """One finite number a row: a response, a time or an offset."""
        values = self._as_numbers(expression, self._evaluate(expression, rows, None), rows, advice)
        return self._finite(expression, _single(expression, values), rows)

    def curve(self, expression: Expression, column: int = 0) -> curves.Curve:
        """One column of an expression of time alone, which has been evaluated before."""
        if expression.kind == "column":
            return curves.Time()
        if expression.kind == "constant":
            return curves.Constant(expression.name)
        arguments = [self.curve(argument) for argument in expression.arguments]
        if expression in self.bases:
            return self.bases[expression].column(column, arguments[0])
        return arguments[0] if expression.is_call("I") else curves.apply(expression.name, *arguments)

    def _evaluate(self, expression: Expression, rows: Rows, history: str | None) -> Values:
        name = expression.name
        if expression.kind == "column":
            return rows.column(name, history)
        if expression.kind == "constant":
            if isinstance(name, str):
                return Categories(np.zeros(len(rows.subject), int), (name,))
            return np.full(len(rows.subject), float(name))
        inner = name if expression.is_call(*HISTORY) else history
        arguments = [self._evaluate(argument, rows, inner) for argument in expression.arguments]
        if expression.is_call("I", "C", *HISTORY):
            return _as_categories(arguments[0]) if name == "C" else arguments[0]
        if name in ("==", "!=") and all(isinstance(argument, Categories) for argument in arguments):
            return curves.OPERATIONS[name](arguments[0].recode(arguments[1].levels), arguments[1].codes) * 1.0
        if any(
            isinstance(argument.name, str) and argument.kind == "constant"
            for argument in expression.arguments
        ):
            raise DataError(
                f"{_where(expression, rows)} mixes quoted text with numbers. Text can only be compared with "
                "a text column, by == or !=."
            )
        operands = [
            _single(argument, self._as_numbers(argument, values, rows))
            for argument, values in zip(expression.arguments, arguments, strict=True)
        ]
        if expression.is_call(*BASES):
            x = self._finite(expression.arguments[0], operands[0], rows)
            if expression not in self.bases:
                self.bases[expression] = BASES[name](expression, x, **dict(expression.options))
            return self.bases[expression](x)
        if name in curves.COMPARISONS:
            operands = [self._finite(a, x, rows) for a, x in zip(expression.arguments, operands, strict=True)]
        with np.errstate(all="ignore"):
            return curves.OPERATIONS[name](*operands).astype(float)

    def _as_numbers(
        self, expression: Expression, values: Values, rows: Rows, advice: str | None = None
    ) -> Array:
        if not isinstance(values, Categories):
            return values
        return numbers(values, _where(expression, rows), rows.ids, advice or "Correct or empty those cells.")

    def _finite(self, expression: Expression, values: Array, rows: Rows) -> Array:
        if not np.isfinite(values).all():
            refuse(
                f"{_where(expression, rows)} is not a finite number",
                rows.ids[~np.isfinite(np.atleast_2d(values)).all(0)],
                "Correct those values, or change the formula: log() needs numbers above 0, as in log(x + 1).",
            )
        return values


def _where(expression: Expression, rows: Rows) -> str:
    return f"{rows.where(expression.columns()) or 'formula'}: {expression.text!r}"


def _single(expression: Expression, values: Array) -> Float[Array, " row"]:
    if values.ndim == 2 and len(values) > 1:
        raise ModelError(f"{expression.text} has several columns, so it must be a term's factor by itself.")
    return values.reshape(-1)


def _as_categories(values: Values) -> Categories:
    if isinstance(values, Categories):
        return values
    distinct, codes = np.unique(values.reshape(-1), return_inverse=True)
    return Categories(codes, tuple(int(x) if x.is_integer() else x for x in distinct.tolist()), declared=True)


def _find_levels(expression: Expression, values: Values, rows: Rows) -> tuple[Any, ...] | None:
    if not isinstance(values, Categories):
        return None
    counts = np.bincount(values.codes[~is_empty(values)], minlength=len(values.levels))
    if not (values.declared or expression.is_call("C")):
        # Numbers that arrived as text must never become categories.
        as_written = tuple(str(level).replace(",", "").lstrip("<>") for level in values.levels)
        if 2 * counts[~np.isnan(parse_numbers(as_written))].sum() >= counts.sum():
            advice = f"Correct or empty those cells, or write C({expression.text}) if these are categories."
            numbers(values, _where(expression, rows), rows.ids, advice)
            return None
    levels = [level for level, count in zip(values.levels, counts, strict=True) if count]
    if not 2 <= len(levels) <= MAX_LEVELS:
        raise DataError(
            f"{_where(expression, rows)} has {len(levels):,} categor{'y' if len(levels) == 1 else 'ies'}, and "
            f"a term needs from 2 to {MAX_LEVELS}. Remove it from the formula, or regroup it."
        )
    reference = dict(expression.options).get("reference", levels[0])
    if reference not in levels:
        raise ModelError(f"In {expression.text}: " + unknown("reference level", reference, levels))
    return (reference, *(level for level in levels if level != reference))
