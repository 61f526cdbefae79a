"""`ComparatorFit`: the estimates of a method other than the joint model."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pandas as pd
from jaxtyping import Bool, Float

from jmjax.comparators.method import Method
from jmjax.data.design import Design
from jmjax.data.layout import Name
from jmjax.errors import ModelError
from jmjax.infer.estimate import Errors
from jmjax.kernels.arrays import Array
from jmjax.results import fit_report, report, tables
from jmjax.results.counts import Counts
from jmjax.results.fit import Fit
from jmjax.results.parameters import with_design


class NeedsJointModel(ModelError, AttributeError):
    """Also an `AttributeError`, so that `hasattr` tells what a result can do."""


@dataclass(frozen=True, repr=False, eq=False)
class ComparatorFit:
    """Its terms are those of the joint model that the method estimates. Printing gives the whole report."""

    design: Design
    counts: Counts
    errors: Errors
    # Terms estimated at the edge of their range, with the reason. They have no standard error.
    boundary: dict[Name, str]
    _kind: type[Method]
    _estimated: Bool[Array, " reported"]
    _values: Float[Array, " reported"]
    _variances: Float[Array, " reported"]
    _spreads: dict[Name, float]
    _notes: dict[str, str]

    @property
    def method(self) -> str:
        return self._kind.name

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """A row a parameter: `part, term, estimate, std_error, lower, upper, p_value`."""
        table = tables.wald_table(self.design, self._values, self._variances, level)
        return table[self._estimated[tables.display_order(self.design)]].reset_index(drop=True)

    @property
    def parameters(self) -> dict[str, dict[str, float]]:
        nested: dict[str, dict[str, float]] = {}
        for k in self._estimated.nonzero()[0]:
            part, term = self.design.layout.names[k]
            nested.setdefault(part, {})[term] = float(self._values[k])
        return with_design(self.design, nested)

    def hazard_ratios(self, per: tables.Per = "unit", level: float = 0.95) -> pd.DataFrame:
        """As `Fit.hazard_ratios`."""
        return tables.ratios(self.design, self.summary(level), self._spreads, per)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and hasattr(Fit, name):
            raise NeedsJointModel(
                f"A fit by method={self.method!r} has no {name}: it gives only summary(), parameters and "
                "hazard_ratios(). To predict, check or save, fit with method='joint'."
            )
        raise AttributeError(f"'ComparatorFit' object has no attribute {name!r}")

    def __repr__(self) -> str:
        return report.join(self._sections())

    def _sections(self) -> Iterator[list[str]]:
        kind, summary, spec = self._kind, self.summary(), self.design.spec
        yield [
            f"{kind.title} (method={self.method!r}), not the joint model",
            *report.wrap(kind.description),
            *report.cohort(self.design, self.counts),
        ]
        if summary["part"].isin(list(spec.events)).any():
            yield from report.ratio_table(self.hazard_ratios())
        for part in summary["part"].unique():
            if part in spec.events:
                title = f"Event {part} (no baseline is estimated; Breslow's ties)"
            else:
                title = f"Marker {part}" if part in spec.markers else "Random effects"
            yield [
                title,
                *report.wrap(spec.parts[part].formula if part in spec.parts else ""),
                *report.coefficients(summary[summary["part"] == part], self.boundary),
                *report.wrap(self._notes.get(part, "")),
            ]
        caveat = "They measure the method's spread, and not its bias."
        yield fit_report.std_errors(self.errors, caveat if self.errors.replicates else kind.caveat)
