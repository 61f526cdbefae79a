"""What a mixture reads of each subject: the columns of `membership=`, and the group of `covariance_by=`."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Float

from jmjax.data.cohort import Cohort
from jmjax.data.columns import Column, expand_terms, products
from jmjax.data.expressions import Evaluator
from jmjax.data.rows import Rows
from jmjax.errors import DataError
from jmjax.kernels.arrays import Array
from jmjax.spec.expressions import Expression
from jmjax.spec.latent import MAX_CLASSES, Latent
from jmjax.spec.switching import Switching


@dataclass(frozen=True)
class Membership:
    columns: tuple[Column, ...]
    group: Expression | None
    levels: tuple[str, ...]
    # The whole model's free vector from an earlier fit. A search starts there alone, and keeps its labels.
    near: Float[Array, " free"] | None = field(default=None, compare=False)
    # Of the log rates at which latent states switch.
    switching: tuple[Column, ...] = ()

    @classmethod
    def freeze(cls, latent: Latent, rows: Rows, evaluator: Evaluator) -> "Membership":
        columns = expand_terms(latent.parsed.terms, evaluator, rows)
        group = latent.group and evaluator.freeze(latent.group, rows)
        levels = tuple(map(str, evaluator.levels[group])) if group else ()
        if len(levels) > MAX_CLASSES:
            raise DataError(
                f"covariance_by={latent.covariance_by!r} has {len(levels):,} values; the limit is "
                f"{MAX_CLASSES}. Band them."
            )
        rates = expand_terms(latent.rates.terms, evaluator, rows) if isinstance(latent, Switching) else ()
        return cls(columns, group, levels, switching=rates)

    @property
    def factors(self) -> list[Expression]:
        """As frozen."""
        return [factor for column in (*self.columns, *self.switching) for factor, _ in column.choices] + [
            *filter(None, [self.group])
        ]

    def read(self, cohort: Cohort, evaluator: Evaluator) -> Float[Array, "row subject"]:
        """The `rows` of `kernels.mixture`."""
        choices = [column.choices for column in (*self.columns, *self.switching)]
        choices += [((self.group, k),) for k in range(len(self.levels)) if self.group]
        return np.asarray(products(choices, evaluator, steady_rows(self.factors, cohort)))


def steady_rows(factors: list[Expression], cohort: Cohort) -> Rows:
    read = {name for factor in factors for name in factor.columns(stop_at=("first",))}
    for name in sorted(read - cohort.by_subject.keys()):
        raise DataError(
            f"{cohort.source[name]}: {name!r} changes within a subject, whose class and covariance do not. "
            f"Use its value at the start: in membership= or switching=, write first({name})."
        )
    return Rows.of_subjects(cohort)
