"""A linear predictor of visits: its frozen columns, the sum that they make, and its values in the data."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jmjax.data.centre_columns import CentreColumn
from jmjax.data.cluster_columns import ClusterColumn
from jmjax.data.columns import Choice, Column, expand_terms, products
from jmjax.data.expressions import Evaluator
from jmjax.data.rows import Rows
from jmjax.errors import ModelError
from jmjax.kernels.arrays import Array
from jmjax.kernels.families import Parameter
from jmjax.kernels.structured import FOLDED, Structure
from jmjax.spec.expressions import Expression
from jmjax.spec.formula import Formula
from jmjax.spec.predictors import reads

# A part, and one of its terms.
Name = tuple[str, str]


class Summand(NamedTuple):
    """A column of data, times the fixed coefficient or random effect `name`, times any `loading`."""

    choices: tuple[Choice, ...]
    name: Name
    loading: Name | None = None


@dataclass(frozen=True)
class Sum:
    fixed: tuple[Summand, ...] = ()
    random: tuple[Summand, ...] = ()
    offsets: tuple[Expression, ...] = ()

    @property
    def is_constant(self) -> bool:
        """It is one coefficient, and needs no data."""
        return [(s.choices, s.loading) for s in self.fixed] == [((), None)] and not (
            self.random or self.offsets
        )

    @property
    def is_loaded(self) -> bool:
        return any(summand.loading for summand in (*self.fixed, *self.random))

    def read(self, rows: Rows, evaluator: Evaluator) -> "Columns":
        fixed, random = ([summand.choices for summand in side] for side in (self.fixed, self.random))
        # Random effects mostly vary the first fixed terms, whose columns then serve both.
        every, first = (fixed, 0) if random == fixed[: len(random)] else (fixed + random, len(fixed))
        matrix = products(every, evaluator, rows)
        offset = sum((evaluator.number(term, rows) for term in self.offsets), np.zeros(len(rows.subject)))
        return Columns(matrix[: len(fixed)], matrix[first : first + len(random)], offset)


class Columns(NamedTuple):
    """The data in a `Sum`."""

    fixed: Float[Array, "column *row"]
    random: Float[Array, "effect *row"]
    offset: Float[Array, "*row"]

    def take(self, rows: Array) -> "Columns":
        return Columns(*(part[..., rows] for part in self))


class Block(NamedTuple):
    """Random effects that are independent of all others, with a covariance that a few terms give."""

    columns: tuple[Column, ...]
    structure: Structure
    # A folded standard deviation, then what the structure's shape takes. They are terms of the part.
    terms: Mapping[str, Parameter]
    # Whether only the marker's own measurements have it, so that `value()` leaves it out.
    is_error: bool = False


@dataclass(frozen=True)
class Predictor:
    """A part with a trajectory: a marker's location, another of its parameters, or a trait."""

    name: str
    link: str
    # The columns that have a coefficient or a random effect in this part.
    fixed: tuple[Column, ...]
    random: tuple[Column, ...]
    # Effects with different numbers are independent. Those with 0 follow the model's `covariance=`.
    brackets: tuple[int, ...]
    # Its own columns come first, then those of what it reads.
    sum: Sum
    # Further random effects, which come last in the sum.
    blocks: tuple[Block, ...] = field(default=(), kw_only=True)
    # Those that a centre's subjects share. They too are in the sum, after what it reads.
    above: tuple[CentreColumn, ...] = field(default=(), kw_only=True)
    # For each slot after the first, its clusters' effects, which are in the sum too.
    copies: tuple[tuple[Column, ...], ...] = field(default=(), kw_only=True)
    # By nonlinear marker that it reads, what multiplies that curve.
    weights: Mapping[str, Sum] = field(default_factory=dict, kw_only=True)

    @property
    def trajectory(self) -> Sum:
        """What other parts read."""
        errors = {(self.name, c.name) for block in self.blocks if block.is_error for c in block.columns}
        return replace(self.sum, random=tuple(s for s in self.sum.random if s.name not in errors))

    @property
    def by_subject(self) -> tuple[Column, ...]:
        """The random columns that are not a cluster's, which come first."""
        return tuple(column for column in self.random if not isinstance(column, ClusterColumn))

    def with_slots(self, count: int) -> "Predictor":
        own = [column for column in self.random if isinstance(column, ClusterColumn)]
        copies = tuple(tuple(column.copy(slot) for column in own) for slot in range(1, count) if own)
        return replace(self, sum=self._plus([*itertools.chain(*copies)]), copies=copies) if copies else self

    def with_block(self, block: Block) -> "Predictor":
        return replace(self, sum=self._plus(block.columns), blocks=(*self.blocks, block))

    def with_above(self, columns: tuple[CentreColumn, ...]) -> "Predictor":
        return replace(self, sum=self._plus(columns), above=columns) if columns else self

    def _plus(self, random: Sequence[Column]) -> Sum:
        effects = (Summand(column.choices, (self.name, column.name)) for column in random)
        return replace(self.sum, random=(*self.sum.random, *effects))


def freeze_predictor(
    name: str,
    link: str,
    formula: Formula,
    rows: Rows,
    evaluator: Evaluator,
    readable: Mapping[str, Predictor],
    unit: str | None,
    has_level: bool,
    curves: Collection[str],
) -> Predictor:
    """The column named `unit` has the coefficient 1: it is a trait's loading on its anchor."""
    labels = {
        call: [f"{call.text}[{column.name}]" for column in readable[call.arguments[0].name].random]
        if call.is_call("ranef")
        else [call.text]
        for call in reads(formula)
    }
    every, brackets = freeze_random(name, formula, rows, evaluator)
    random = tuple(column for column in every if not column.penalised)
    brackets = tuple(k for k, column in zip(brackets, every, strict=True) if not column.penalised)
    columns = expand_terms(formula.terms, evaluator, rows, labels)
    columns = tuple(column for column in columns if has_level or column.choices)
    plain = [c for c in columns if not any(factor in labels for factor, _ in c.choices)]
    fixed = [Summand(c.choices, (name, c.name)) for c in plain]
    effects = [Summand(c.choices, (name, c.name)) for c in random]
    weights: dict[str, Sum] = {}
    for column in (column for column in columns if column not in plain):
        ((call, k),) = (choice for choice in column.choices if choice[0] in labels)
        own, target = tuple(c for c in column.choices if c[0] != call), call.arguments[0].name
        read = readable[target].trajectory
        loading = None if column.name == unit else (name, column.name)
        if target in curves:
            weights[target] = Sum((*weights.get(target, Sum()).fixed, Summand(own, (name, column.name))))
        if call.is_call("ranef"):
            effects.append(Summand(own, read.random[k].name, loading))
        else:
            fixed += [Summand(own + s.choices, s.name, loading) for s in read.fixed]
            effects += [Summand(own + s.choices, s.name, loading) for s in read.random]
    kept = tuple(column for column in columns if column.name != unit)
    own_sum = Sum(tuple(fixed), tuple(effects), formula.offsets)
    return functools.reduce(
        Predictor.with_block,
        _bends(every),
        Predictor(name, link, kept, random, brackets, own_sum, weights=weights),
    )


def _bends(random: Sequence[Column]) -> Iterator[Block]:
    """The second differences of each subject's own `ps()` share one variance."""
    curves: dict[str, list[Column]] = {}
    for column in (column for column in random if column.penalised):
        ((basis, k),) = (choice for choice in column.choices if choice[0].is_call("ps"))
        curves.setdefault(column.name.replace(f"{basis.text}[{k + 1}]", basis.text), []).append(column)
    return (Block(tuple(own), Structure(len(own)), {f"sd({name})": FOLDED}) for name, own in curves.items())


def freeze_random(
    name: str, formula: Formula, rows: Rows, evaluator: Evaluator
) -> tuple[tuple[Column, ...], tuple[int, ...]]:
    random: list[Column] = []
    brackets: list[int] = []
    own, clusters = ([bar for bar in formula.random if bool(bar.cluster) == below] for below in (False, True))
    for position, bar in (*enumerate(own), *enumerate(clusters)):
        for plain in expand_terms(bar.terms, evaluator, rows):
            column = ClusterColumn.of(plain, bar.cluster) if bar.cluster else plain
            if column in random:
                raise ModelError(
                    f"{name!r} has the random effect {column.name} twice. Write (0 + x | id) to omit it."
                )
            random.append(column)
            brackets.append(-len(random) if bar.independent else position)
    return tuple(random), tuple(brackets)
