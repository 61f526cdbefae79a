"""A marker's frozen design, and its visits as arrays."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Float

from jmjax.data.cleaning import observed
from jmjax.data.cohort import Cohort
from jmjax.data.columns import Column, check_independent, expand_terms, products
from jmjax.data.expressions import Evaluator
from jmjax.data.ragged import NEGLIGIBLE, Groups
from jmjax.data.rows import Rows
from jmjax.data.tables import refuse
from jmjax.errors import DataError, ModelError
from jmjax.kernels.arrays import Array
from jmjax.kernels.families import FAMILIES, Family
from jmjax.spec.formula import Formula
from jmjax.spec.parts import Marker


@dataclass(frozen=True)
class MarkerDesign:
    name: str
    spec: Marker
    fixed: tuple[Column, ...]
    random: tuple[Column, ...]
    # Effects with different numbers are independent. Those with 0 follow the model's `covariance=`.
    brackets: tuple[int, ...]

    @property
    def family(self) -> Family:
        return FAMILIES[self.spec.family]


@dataclass(frozen=True)
class Compressed:
    """One marker's share of `kernels.markers.GaussianData`, with the columns that `within` covers."""

    root: Float[Array, "effect effect subject"]
    between: Float[Array, "effect column subject"]
    within: Float[Array, "varying varying subject"]
    varying: list[int]


@dataclass(frozen=True)
class MarkerVisits:
    design: MarkerDesign
    groups: Groups
    fixed: Float[Array, "column visit"]
    random: Float[Array, "effect visit"]
    offset: Float[Array, " visit"]
    response: Float[Array, " visit"]

    @cached_property
    def linearised(self) -> tuple[Float[Array, " visit"], float | None]:
        response, noise = self.design.family.linearise(self.response)
        return response - self.offset, noise

    @cached_property
    def gram(self) -> Float[Array, "column column"]:
        """The fixed columns' cross-products, with a slight ridge on those that their penalty identifies."""
        gram = self.fixed @ self.fixed.T
        return gram + 1e-4 * np.diag(np.diag(gram) * [column.penalised for column in self.design.fixed])

    @cached_property
    def compressed(self) -> Compressed:
        """Exact for a Gaussian marker. For another family it is the stand-in that gives starting values."""
        effects = len(self.random)
        columns = np.vstack([self.random, self.fixed, self.linearised[0]])
        triangle, rest = self.groups.triangulate(columns, effects)
        left, whole = (np.einsum("cv,cv->c", block, block) for block in (rest[:-1], self.fixed))
        varying = [*np.flatnonzero(left > NEGLIGIBLE**2 * whole).tolist(), len(self.fixed)]
        within, _ = self.groups.triangulate(rest[varying], len(varying))
        return Compressed(triangle[:, :effects], triangle[:, effects:], within, varying)


def marker_rows(marker: Marker, cohort: Cohort, clock: str | None) -> Rows:
    return Rows.of_visits(cohort, clock, np.flatnonzero(observed(marker, cohort)))


def freeze_marker(name: str, marker: Marker, rows: Rows, evaluator: Evaluator) -> MarkerDesign:
    if len(rows.subject) == 0:
        raise DataError(f"visits: {marker.column!r} has no values, so the marker {name!r} cannot be fitted.")
    random, brackets = freeze_random(name, marker.parsed, rows, evaluator)
    return MarkerDesign(name, marker, expand_terms(marker.parsed.terms, evaluator, rows), random, brackets)


def freeze_random(
    name: str, formula: Formula, rows: Rows, evaluator: Evaluator
) -> tuple[tuple[Column, ...], tuple[int, ...]]:
    random: list[Column] = []
    brackets: list[int] = []
    for position, bar in enumerate(formula.random):
        for column in expand_terms(bar.terms, evaluator, rows):
            if column in random:
                raise ModelError(
                    f"{name!r} has the random effect {column.name} twice. Write (0 + x | id) to omit it."
                )
            random.append(column)
            brackets.append(-len(random) if bar.independent else position)
    return tuple(random), tuple(brackets)


def read_visits(design: MarkerDesign, rows: Rows, evaluator: Evaluator) -> MarkerVisits:
    parsed, column = design.spec.parsed, design.spec.column
    advice = f"Correct or empty those cells. For two categories, write a comparison: {column} == 'yes' ~ ..."
    response = evaluator.number(parsed.response, rows, advice)
    outside = ~design.family.allows(response)
    if outside.any():
        refuse(
            f"visits: {parsed.response.text!r} is outside the {design.spec.family} range, "
            f"with values such as {response[outside][0]:g},",
            rows.ids[outside],
            f"Each value must be {design.family.support}. Correct them, or choose another family.",
        )
    groups = Groups.of(rows.subject, len(rows.cohort.ids))
    return MarkerVisits(design, groups, *read_columns(design, rows, evaluator), response)


def read_columns(
    design: MarkerDesign, rows: Rows, evaluator: Evaluator
) -> tuple[Float[Array, "column row"], Float[Array, "effect row"], Float[Array, " row"]]:
    """The fixed and random columns, and the offset."""
    matrix = products((column.choices for column in (*design.fixed, *design.random)), evaluator, rows)
    offsets = (evaluator.number(term, rows) for term in design.spec.parsed.offsets)
    return matrix[: len(design.fixed)], matrix[len(design.fixed) :], sum(offsets, np.zeros(len(rows.subject)))


def check_estimable(visits: MarkerVisits) -> None:
    design = visits.design
    if np.ptp(visits.response) == 0:
        raise DataError(
            f"visits: {design.spec.parsed.response.text!r} is {visits.response[0]:g} in all "
            f"{len(visits.response):,} rows, so the marker {design.name!r} cannot be fitted. Remove it."
        )
    check_independent(design.name, [column.name for column in design.fixed], visits.gram)
    effects = [f"the random effect {column.name}" for column in design.random]
    check_independent(design.name, effects, visits.random @ visits.random.T)
