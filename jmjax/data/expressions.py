"""Evaluating a formula's expressions, with knots, centres and category levels frozen at first use."""

from __future__ import annotations

import itertools
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jmjax.data.cohort import Cohort
from jmjax.data.rows import Rows
from jmjax.data.tables import Categories, Values, is_empty, loosely, numbers, parse_numbers, refuse
from jmjax.data.transforms import BASES
from jmjax.errors import DataError, ModelError, unknown
from jmjax.kernels import curves
from jmjax.kernels.arrays import Array
from jmjax.runtime import collectives
from jmjax.spec.expressions import HAPPENED, HISTORY, IN_SLOT, SIGNAL, Expression
from jmjax.spec.signals import domain, signal_rule

MAX_LEVELS = 500
# Past this, sums of squares could overflow.
LARGEST = 1e100


@dataclass
class Evaluator:
    """Equal calls share their frozen state, which keeps the integral over the random effects small."""

    bases: dict[Expression, curves.PiecewisePolynomial] = field(default_factory=dict)
    # For each categorical factor that `freeze` returned, its levels with the reference first.
    levels: dict[Expression, tuple[Any, ...]] = field(default_factory=dict)

    def freeze(self, expression: Expression, rows: Rows) -> Expression:
        """Learn a factor's constants from these rows, and return the expression to evaluate from then on.

        Each part has the categories of its own rows, as in R, so a categorical factor comes back marked
        with its levels.
        """
        levels = _find_levels(expression, self._evaluate(expression, rows, None), rows)
        if levels is None:
            return expression
        marked = replace(expression, options=(*expression.options, ("levels", levels)))
        self.levels[marked] = levels
        return marked

    def factor(self, expression: Expression, rows: Rows) -> Float[Array, "column row"] | Categories:
        """A frozen factor's columns of numbers, or its codes among its levels."""
        if expression.is_call(IN_SLOT):
            return self.factor(expression.arguments[0], rows.in_slot(dict(expression.options)["slot"]))
        values = self._evaluate(expression, rows, None)
        if expression in self.levels:
            return _among(self.levels[expression], expression, values, rows)
        return np.atleast_2d(_finite(expression, _as_numbers(expression, values, rows), rows))

    def number(self, expression: Expression, rows: Rows, advice: str | None = None) -> Float[Array, " row"]:
        """One finite number a row: a response, a time or an offset."""
        values = _single(expression, self._evaluate(expression, rows, None))
        return _finite(expression, _as_numbers(expression, values, rows, advice), rows)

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
        if expression.is_text:
            return Categories(np.zeros(len(rows.subject), int), (name,))
        if expression.kind == "constant":
            return np.full(len(rows.subject), float(name))
        if expression.is_call(*HAPPENED):
            return rows.cohort.happened[expression.key].at(rows.subject, rows.time)
        if expression.is_call(SIGNAL) or expression.weighs_signal:
            return self._integral(expression, rows, history)
        inner = name if expression.is_call(*HISTORY) else history
        operands = [_single(below, self._evaluate(below, rows, inner)) for below in expression.arguments]
        if expression.is_call("I", *HISTORY):
            return operands[0]
        if expression.is_call("C"):
            return as_categories(expression, operands[0], rows)
        if name in ("==", "!=") and all(isinstance(operand, Categories) for operand in operands):
            return curves.OPERATIONS[name](operands[0].recode(operands[1].levels), operands[1].codes) * 1.0
        return self._calculate(expression, operands, rows)

    def rule_over(self, factor: Expression) -> tuple[Float[Array, " point"], Float[Array, "column point"]]:
        """The positions of a signal or of its coefficient function, and each column's weights on them."""
        if not factor.weighs_signal:
            points, weights = signal_rule(factor)
            return points, weights[None]
        points, weights = signal_rule(signal := factor.arguments[0])
        if factor not in self.bases:
            with collectives.alone():
                self.bases[factor] = BASES[factor.name](factor, domain(signal), **dict(factor.options))
        return points, self.bases[factor](points) * weights

    def _integral(self, factor: Expression, rows: Rows, history: str | None) -> Float[Array, "column row"]:
        columns = (factor.arguments[0] if factor.weighs_signal else factor).arguments
        values = [_as_numbers(each, rows.column(each.name, history), rows) for each in columns]
        return self.rule_over(factor)[1] @ np.array(values)

    def _calculate(
        self, expression: Expression, operands: list[Values], rows: Rows
    ) -> Float[Array, "*column row"]:
        name, arguments = expression.name, expression.arguments
        if any(argument.is_text for argument in arguments):
            raise DataError(
                f"{_where(expression, rows)} mixes quoted text with numbers. Text can only be compared with "
                "a text column, by == or !=."
            )
        xs = [_as_numbers(*pair, rows) for pair in zip(arguments, operands, strict=True)]
        # These would turn a NaN into an ordinary number.
        if name in (*BASES, *curves.COMPARISONS, "&", "|"):
            xs = [_finite(*pair, rows) for pair in zip(arguments, xs, strict=True)]
        with np.errstate(all="ignore"):
            if name not in BASES:
                return curves.OPERATIONS[name](*xs).astype(float)
            if expression not in self.bases:
                self.bases[expression] = BASES[name](expression, xs[0], **dict(expression.options))
            return self.bases[expression](xs[0])


def check_compared_text(expression: Expression, cohort: Cohort, fitting: bool) -> None:
    """A misspelt category would quietly never match. New data may lack one, but not spell it otherwise."""
    for node in expression.walk():
        texts = [argument.name for argument in node.arguments if argument.is_text]
        for text, name in itertools.product(texts, sorted(node.columns())):
            values = cohort.by_subject.get(name, cohort.by_visit.get(name))
            if not isinstance(values, Categories) or text in values.levels:
                continue
            if fitting or loosely(text) in map(loosely, values.levels):
                raise DataError(
                    f"{cohort.source[name]}: in {node.text}, none of the {len(values.codes):,} rows of "
                    f"{name!r} has that value. " + unknown("category", text, values.levels)
                )


def _where(expression: Expression, rows: Rows) -> str:
    return f"{rows.where(expression.columns()) or 'formula'}: {expression.text!r}"


def _single(expression: Expression, values: Values) -> Values:
    if isinstance(values, Categories):
        return values
    if values.ndim == 2 and len(values) > 1:
        raise ModelError(f"{expression.text} has several columns, so it must be a term's factor by itself.")
    return values.reshape(-1)


def _as_numbers(
    expression: Expression, values: Values, rows: Rows, advice: str | None = None
) -> Float[Array, "*column row"]:
    if not isinstance(values, Categories):
        return values
    return numbers(values, _where(expression, rows), rows.ids, advice)


def _finite(
    expression: Expression, values: Float[Array, "*column row"], rows: Rows
) -> Float[Array, "*column row"]:
    if not -LARGEST < values.min(initial=0) <= values.max(initial=0) < LARGEST:
        usable = np.abs(values) < LARGEST
        hint = ": log() needs numbers above 0, as in log(x + 1)" if expression.calls("log") else ""
        refuse(
            f"{_where(expression, rows)} is not a finite number below {LARGEST:g}",
            rows.ids[~np.atleast_2d(usable).all(0)],
            f"Correct those values, or change the formula{hint}.",
        )
    return values


def as_categories(expression: Expression, values: Values, rows: Rows) -> Categories:
    if isinstance(values, Categories):
        return values
    distinct, codes = np.unique(_finite(expression, values, rows), return_inverse=True)
    return Categories(codes, tuple(int(x) if x.is_integer() else x for x in distinct.tolist()), declared=True)


def _among(levels: tuple[Any, ...], expression: Expression, values: Values, rows: Rows) -> Categories:
    found = as_categories(expression, values, rows)
    codes = found.recode(levels)
    if rows.idle is not None:
        codes = np.where(rows.idle, codes.clip(0), codes)
    unseen = codes < 0
    if unseen.any():
        level = (*found.levels, None)[found.codes[unseen][0]]
        refuse(
            f"{_where(expression, rows)} has a category unseen at fitting, {level!r},",
            rows.ids[unseen],
            f"Recode it as one that this term has an estimate for: {', '.join(map(repr, levels[:20]))}. "
            "An event's terms have one only for the categories of those who were seen at risk of it.",
        )
    return Categories(codes, levels)


def _find_levels(expression: Expression, values: Values, rows: Rows) -> tuple[Any, ...] | None:
    """The categories in these rows with the reference first, or None for a factor of numbers."""
    if not isinstance(values, Categories):
        return None
    counts = np.bincount(values.codes[~is_empty(values)], minlength=len(values.levels))
    known, counts = _pooled_counts(values.levels, counts)
    if not (values.declared or expression.is_call("C")) and _mostly_numbers(known, counts):
        advice = f"Correct or empty those cells, or write C({expression.text}) if these are categories."
        _as_numbers(expression, values, rows, advice)
        return None
    levels = [level for level, count in zip(known, counts, strict=True) if count]
    if not 2 <= len(levels) <= MAX_LEVELS:
        raise DataError(
            f"{_where(expression, rows)} has {len(levels):,} categor{'y' if len(levels) == 1 else 'ies'}, "
            f"and a term needs from 2 to {MAX_LEVELS}. Remove it from the formula, or regroup it."
        )
    reference = dict(expression.options).get("reference")
    if reference is not None and reference not in levels:
        raise ModelError(f"In {expression.text}: " + unknown("reference level", reference, levels))
    return tuple(sorted(levels, key=lambda level: level != reference))


def _pooled_counts(levels: tuple[Any, ...], counts: Int[Array, " level"]) -> tuple[tuple[Any, ...], Array]:
    """Over a job's processes. Their levels differ only where they are numbers."""
    found = collectives.gather((levels, counts))
    if all(own == levels for own, _ in found):
        return levels, np.sum([own for _, own in found], 0)
    totals = sum((Counter(dict(zip(*pair, strict=True))) for pair in found), Counter[Any]())
    return tuple(sorted(totals)), np.array([totals[level] for level in sorted(totals)])


def _mostly_numbers(levels: tuple[Any, ...], counts: Int[Array, " level"]) -> bool:
    """Numbers that arrived as text, such as `1,5` or `<0.1`, must never become categories."""
    bare = tuple(str(level).replace(",", "").lstrip("<>") for level in levels)
    return 2 * counts[~np.isnan(parse_numbers(bare))].sum() >= counts.sum()
