"""The columns whose random effect is shared by all of a centre's subjects."""

from __future__ import annotations

from dataclasses import dataclass

from jmjax.data.columns import Column, expand_terms
from jmjax.data.expressions import Evaluator
from jmjax.data.rows import Rows
from jmjax.errors import ModelError
from jmjax.spec.centres import column_of, is_above, is_spatial
from jmjax.spec.formula import Formula


@dataclass(frozen=True)
class CentreColumn(Column):
    """Its name ends in its group, as in `Intercept|centre`."""

    spatial: bool
    # As in `Predictor.brackets`, among the brackets of its kind.
    bracket: int


def freeze_above(
    name: str, formula: Formula, id: str, rows: Rows, evaluator: Evaluator
) -> tuple[CentreColumn, ...]:
    found: dict[str, CentreColumn] = {}
    before: list[bool] = []
    for bar in (bar for bar in formula.random if is_above(bar, id)):
        spatial = is_spatial(bar.group)
        group = f"icar({column_of(bar.group)})" if spatial else bar.group
        for column in expand_terms(bar.terms, evaluator, rows):
            if (label := f"{column.name}|{group}") in found:
                raise ModelError(
                    f"{name!r} has the random effect {label} twice. Write (0 + x | {group}) to omit it."
                )
            bracket = -1 - len(found) if bar.independent else before.count(spatial)
            found[label] = CentreColumn(label, column.choices, spatial, bracket)
        before.append(spatial)
    return tuple(found.values())
