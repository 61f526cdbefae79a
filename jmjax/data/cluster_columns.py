"""The columns of clusters' random effects. The first slot's are estimated, and the others are its copies."""

from __future__ import annotations

from dataclasses import dataclass

from jmjax.data.cohort import COUNT, SLOT
from jmjax.data.columns import Choice, Column
from jmjax.spec.expressions import IN_SLOT, Expression, column, constant, operate


@dataclass(frozen=True)
class ClusterColumn(Column):
    """Its name ends in its group, as in `Intercept|lesion`. Its last factor picks the rows of its slot."""

    @classmethod
    def of(cls, plain: Column, cluster: str) -> "ClusterColumn":
        return cls(f"{plain.name}|{cluster}", (*plain.choices, is_slot(0)))

    def copy(self, slot: int) -> Column:
        return Column(f"{self.name}[{slot + 1}]", (*self.choices[:-1], is_slot(slot)))


def is_slot(slot: int) -> Choice:
    return operate("==", column(SLOT), constant(slot)), 0


def slot_of(choices: tuple[Choice, ...]) -> int | None:
    """The slot that a cluster's effect is in."""
    last = choices[-1][0] if choices else None
    return last.arguments[1].name if last and last.columns() == {SLOT} else None


def in_slot(factor: Expression, slot: int) -> Expression:
    """A factor of covariates, with those of that cluster."""
    return Expression("call", IN_SLOT, (factor,), (("slot", slot),), factor.text)


def share(slot: int, averaged: bool) -> Expression:
    """A cluster's weight in a sum or a mean: none until it has been seen."""
    seen = operate(">", column(COUNT), constant(slot))
    return operate("/", seen, column(COUNT)) if averaged else seen
