"""A formula's terms as named design columns, each a product of one column from each factor."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from formulaic import ModelSpec as FormulaicSpec
from jaxtyping import Float

from jmjax.data.blocks import BLOCK, in_blocks
from jmjax.data.expressions import Evaluator
from jmjax.data.rows import Rows
from jmjax.data.tables import Categories
from jmjax.errors import DataError, ModelError
from jmjax.kernels.arrays import Array
from jmjax.runtime.memory import FEWER_SUBJECTS, require
from jmjax.spec.expressions import SPLINES, Expression
from jmjax.spec.formula import Term

MAX_COLUMNS = 2_000
_BASELINE_ADVICE = (
    "Remove a term. The baseline already holds the effect of time, so write one that changes with time as a "
    "contrast alone, as in drug + I(drug == 'placebo'):year or value(bili) + value(bili):year."
)

# A factor, and which of its columns or levels.
Choice = tuple[Expression, int]


@dataclass(frozen=True)
class Column:
    name: str
    choices: tuple[Choice, ...]

    @property
    def penalised(self) -> bool:
        return any(factor.is_call("ps") and k > 0 for factor, k in self.choices)


def constant_beside(choices: Iterable[Choice], basis: Expression) -> frozenset[Choice]:
    """The factors of the column that holds the constant of this one's spline."""
    others = frozenset(choice for choice in choices if choice[0] != basis)
    return others | {(basis.arguments[0], 0)} if basis.weighs_signal else others


def expand_terms(
    terms: Sequence[Term],
    evaluator: Evaluator,
    rows: Rows,
    labels: Mapping[Expression, list[str]] | None = None,
    in_hazard: bool = False,
) -> tuple[Column, ...]:
    """Freeze the factors on these rows. `labels` are the columns of factors that are not data."""
    held = _held_by_baseline(terms, rows.clock) if in_hazard else []
    labels = labels or {}
    written = list(dict.fromkeys(factor for term in terms for factor in term))
    frozen = [factor if factor in labels else evaluator.freeze(factor, rows) for factor in written]
    categorical = tuple(k for k, factor in enumerate(frozen) if factor in evaluator.levels)

    def own_columns(position: int, reduced: bool) -> list[Column]:
        factor = frozen[position]
        names = labels.get(factor) or _column_names(factor, evaluator, reduced)
        return [Column(name, ((factor, k),)) for k, name in enumerate(names)][reduced:]

    columns: list[Column] = []
    every = sorted([*held, *terms], key=len) if held else terms
    for coded in _coding(tuple(tuple(map(written.index, term)) for term in every), categorical):
        if tuple(written[position] for position, _ in coded) in held:
            continue
        # The first factor varies fastest, as in R.
        for backwards in itertools.product(*(own_columns(*factor) for factor in reversed(coded))):
            parts = backwards[::-1]
            name = ":".join(part.name for part in parts) or "Intercept"
            columns.append(Column(name, tuple(part.choices[0] for part in parts)))
            if len(columns) > MAX_COLUMNS:
                raise ModelError(f"A formula expands to more than {MAX_COLUMNS:,} columns, at {name!r}.")
    return tuple(columns)


def _held_by_baseline(terms: Sequence[Term], clock: str | None) -> list[Term]:
    """A baseline stands for `ps(time)` by itself, so that `drug:ps(time)` is a contrast."""
    smooth = dict.fromkeys(factor for term in terms for factor in term if factor.is_call("ps"))
    return [(factor,) for factor in smooth if factor.columns() == {clock} and (factor,) not in terms]


def _column_names(factor: Expression, evaluator: Evaluator, reduced: bool) -> list[str]:
    """`T.` marks a contrast with the reference level."""
    if factor in evaluator.levels:
        return [f"{factor.text}[{'T.' * reduced}{level}]" for level in evaluator.levels[factor]]
    if factor.is_call(*SPLINES):
        return [f"{factor.text}[{k + 1}]" for k in range(len(evaluator.bases[factor].coefficients))]
    return [factor.text]


@functools.lru_cache(maxsize=512)
def _coding(terms: tuple[tuple[int, ...], ...], categorical: tuple[int, ...]) -> list[list[tuple[int, bool]]]:
    """Each term's factors, and whether each drops its reference level: formulaic's, on stand-in data."""
    if not categorical:
        return [[(factor, False) for factor in term] for term in terms]
    stand_in = {f"x{k}": ["a", "b"] if k in categorical else [0.0, 1.0] for term in terms for k in term}
    spec = FormulaicSpec.from_spec([":".join(f"x{k}" for k in term) or "1" for term in terms], output="numpy")
    structure = spec.get_model_matrix(pd.DataFrame(stand_in)).model_spec.structure  # type: ignore[union-attr]
    coding = []
    for row in structure or ():
        written = [factor.expr for factor in row.term.factors]
        for scoped in row.scoped_terms:
            ordered = sorted(scoped.factors, key=lambda part: written.index(part.factor.expr))
            coding.append([(int(part.factor.expr[1:]), part.reduced) for part in ordered])
    return coding


def products(
    choices: Iterable[Sequence[Choice]], evaluator: Evaluator, rows: Rows
) -> Float[Array, "column row"]:
    """For each list of choices, the product of those factors' columns."""
    factor = functools.cache(lambda expression: evaluator.factor(expression, rows))
    listed = [[(factor(expression), k) for expression, k in chosen] for chosen in choices]
    require(
        8 * len(listed) * len(rows.subject),
        f"A design of {len(listed):,} columns and {len(rows.subject):,} rows",
        FEWER_SUBJECTS,
    )
    matrix = np.empty((len(listed), len(rows.subject)))

    def fill(part: slice) -> None:
        matrix[:, part] = 1
        for product, chosen in zip(matrix[:, part], listed, strict=True):
            for values, k in chosen:
                product *= values.codes[part] == k if isinstance(values, Categories) else values[k, part]

    in_blocks(fill, len(rows.subject), BLOCK // 4)
    return matrix


def check_independent(part: str, names: Sequence[str], gram: Float[Array, "column column"]) -> None:
    """Refuse a column that the ones before it determine, given the matrix of their cross-products."""
    norms = np.sqrt(np.diag(gram))
    norms[norms == 0] = 1
    unit = gram / norms / norms[:, None]
    rest = unit.copy()
    for k, name in enumerate(names):
        if rest[k, k] < 1e-12:
            weights = np.linalg.solve(unit[:k, :k], unit[:k, k])
            others = dict.fromkeys(
                other for other, weight in zip(names, weights, strict=False) if abs(weight) > 1e-5
            )
            cause = f"is collinear with {', '.join(others)}" if others else "is always zero"
            advice = _BASELINE_ADVICE if "the baseline" in others else "Remove a term."
            raise DataError(f"In {part!r}, {name} {cause}, so its effect cannot be estimated. {advice}")
        rest[k:, k:] -= np.outer(rest[k:, k], rest[k, k:]) / rest[k, k]
