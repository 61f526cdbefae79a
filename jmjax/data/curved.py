"""Terms that are a curve in one variable: the columns of a spline or polynomial, times any other factors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from jaxtyping import Float

from jmjax.data.columns import Column, constant_beside
from jmjax.data.layout import Layout
from jmjax.kernels.arrays import Array
from jmjax.spec.expressions import Expression


@dataclass(frozen=True)
class CurvedTerm:
    """Its numbers are positions among the model's coefficients."""

    part: str
    # Such as `ps(age)` or `drug[T.placebo]:ps(year)`.
    name: str
    basis: Expression
    columns: tuple[int, ...]
    # The coefficient of the other factors by themselves, if the formula has one.
    constant: int | None

    @property
    def penalised(self) -> list[int]:
        """Of a `ps()`. Its first column is a straight line, and the others are its second differences."""
        return list(self.columns[1:])

    def size(self, squares: Float[Array, " coefficient"], spreads: Float[Array, " coefficient"]) -> float:
        """What a second difference of 1 does to the predictor, from columns' mean squares and deviations."""
        spread = 0.0 if self.constant is None else spreads[self.constant]
        return float(spread or squares[self.columns[0]] ** 0.5)


def curved_terms(layout: Layout, *bases: str) -> list[CurvedTerm]:
    parts = [(m.name, m.fixed) for m in layout.predictors] + [(e.name, e.columns) for e in layout.events]
    parts += [(event.cure_part, event.cure_columns) for event in layout.events]
    return [term for part, columns in parts for term in _in_part(layout, part, columns, bases)]


def smooth_terms(layout: Layout, part: str | None = None) -> list[CurvedTerm]:
    """The `ps()` terms, of one part or of all."""
    return [term for term in curved_terms(layout, "ps") if part in (None, term.part)]


def _in_part(
    layout: Layout, part: str, columns: Sequence[Column], bases: tuple[str, ...]
) -> Iterator[CurvedTerm]:
    position = {frozenset(column.choices): layout.position[part, column.name] for column in columns}
    shared = next((event.shared for event in layout.events if event.name == part), {})
    for column in columns:
        for basis in (factor for factor, k in column.choices if k == 0 and factor.is_call(*bases)):
            others, own = frozenset(column.choices) - {(basis, 0)}, list[int]()
            while (choices := others | {(basis, len(own))}) in position:
                own.append(position[choices])
            first = f"{basis.text}[1]"
            beside = constant_beside(others, basis)
            constant = position.get(beside) if beside else None
            instead = f":{basis.arguments[0].text}" * basis.weighs_signal
            if (plain := f":{column.name}".replace(f":{first}", instead)[1:]) in shared:
                constant = layout.position[shared[plain], plain]
            yield CurvedTerm(part, column.name.replace(first, basis.text), basis, tuple(own), constant)
