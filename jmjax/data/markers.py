"""A marker's frozen design, and its visits as arrays."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from jaxtyping import Float, Int

from jmjax.data.centre_columns import freeze_above
from jmjax.data.cleaning import observed
from jmjax.data.cohort import Cohort
from jmjax.data.columns import Column
from jmjax.data.expressions import Evaluator
from jmjax.data.predictors import Block, Columns, Predictor, Sum, Summand, freeze_predictor
from jmjax.data.ragged import Groups
from jmjax.data.regression import Regression, compress_together
from jmjax.data.rows import Rows, SharedRows
from jmjax.data.scales import read_levels, read_limited
from jmjax.data.tables import refuse
from jmjax.errors import DataError
from jmjax.kernels.arrays import Array
from jmjax.kernels.bends import Bend, Combine, Read, fold
from jmjax.kernels.families import Family, Parameter
from jmjax.kernels.families.censored import Censored
from jmjax.kernels.families.ordinal import Categorical
from jmjax.kernels.nonlinear.serial import WithProcess
from jmjax.kernels.nonlinear.trees import Located
from jmjax.kernels.processes import PROCESSES, AtKnots, Process
from jmjax.kernels.structured import FOLDED
from jmjax.runtime import collectives, pooled
from jmjax.spec import readings
from jmjax.spec.centres import within_subject
from jmjax.spec.expressions import Expression, column
from jmjax.spec.markers import Marker
from jmjax.spec.model import ModelSpec
from jmjax.spec.predictors import reads
from jmjax.spec.serial import is_linear_gaussian, obstacle


@dataclass(frozen=True)
class MarkerDesign(Predictor):
    """As a predictor, it is the marker's location."""

    spec: Marker
    family: Family
    # The family's other parameters: those with a formula, and those that are one term of this part, after
    # which come the terms of a process in its errors.
    parts: tuple[Predictor, ...]
    constants: dict[str, Parameter]
    # All of them, in the family's order.
    others: tuple[Sum, ...]
    # What a nonlinear marker's curve reads: its parameters, then the data. The curve adds to its own sum.
    inputs: dict[Expression, Sum]
    # The markers that `weights` multiply.
    followed: tuple["MarkerDesign", ...] = field(default=(), kw_only=True)
    # The markers whose noise is correlated with its own, itself among them.
    partners: tuple[str, ...] = field(default=(), kw_only=True)

    @property
    def curves(self) -> list[tuple[Sum | None, "MarkerDesign"]]:
        """The nonlinear markers in its location: itself, or those that it reads, with their weights."""
        return [(None, self)] if self.inputs else [(self.weights[m.name], m) for m in self.followed]

    @property
    def bent(self) -> tuple[Sum, ...]:
        """Of each of those: any weight, then the inputs."""
        return tuple(own for weight, m in self.curves for own in (weight, *m.inputs.values()) if own)

    @property
    def sums(self) -> tuple[Sum, ...]:
        return (self.sum, *self.others, *self.bent)

    @cached_property
    def located(self) -> Located | None:
        if self.spec.curve:
            return Located(self.spec.curve.of_inputs, len(self.inputs))
        terms, first = list[Bend](), 0
        for curve in filter(None, (marker.spec.curve for marker in self.followed)):
            terms.append(Combine("*", (Read(first), curve.of_inputs_from(first + 1))))
            first += 1 + len(curve.links) + len(curve.data)
        return Located(fold("+", terms), first) if terms else None

    @property
    def process(self) -> Process | None:
        """In its errors. One at knots is a block of random effects instead."""
        return PROCESSES[self.spec.serial] if self.spec.serial and not self.spec.has_grid else None

    @property
    def is_exact(self) -> bool:
        """Whether it is a Gaussian factor on the random effects, with independent errors of one variance."""
        other = self.parts or self.followed or self.is_filtered or self.spec.switches
        return is_linear_gaussian(self.family) and not other

    @cached_property
    def is_filtered(self) -> bool:
        """Whether it is such a factor with other errors, which takes every row."""
        dependent = bool(self.parts or self.process or self.partners)
        return dependent and not (self.curves or self.spec.switches) and obstacle(self.spec) is None

    @property
    def is_normal(self) -> bool:
        return self.is_exact or self.is_filtered


@dataclass(frozen=True)
class MarkerVisits:
    design: MarkerDesign
    groups: Groups
    # For each of the design's sums.
    columns: tuple[Columns, ...]
    response: Float[Array, " visit"]
    time: Float[Array, " visit"]
    # The row of the cohort's visits.
    visit: Int[Array, " visit"]
    # On the left side's scale. A response that equals one is censored.
    limits: Float[Array, "2 visit"] | None = None
    # When a process in its errors begins.
    origin: float = 0.0

    @property
    def side(self) -> Float[Array, " visit"]:
        """-1 for a value at its lower limit, 1 at its upper, and otherwise 0."""
        if self.limits is None:
            return np.zeros(len(self.response))
        return side_of(self.response, self.limits)

    @cached_property
    def blocks(self) -> tuple["MarkerVisits", ...]:
        """What the kernel takes as markers. Apart from the censored values, a Gaussian one stays exact."""
        design = self.design
        if design.process and design.curves:
            terms = [Sum((Summand((), (design.name, term)),)) for term in design.process.parameters]
            gaps, first = self.gaps, self.groups.first[self.groups.count > 0]
            gaps[first] = np.maximum(self.time[first] - self.origin, 0)
            return (self._as(WithProcess(design.process, "sigma" in design.constants), terms, gaps),)
        if self.limits is None:
            return (self,)
        side = self.side
        measured, censored = (
            replace(self.take(np.flatnonzero(rows), self.groups.among(rows)), limits=None)
            for rows in (side == 0, side != 0)
        )
        return measured, censored._as(Censored(design.family), [], side[side != 0])

    def _as(self, family: Family, constants: list[Sum], known: Float[Array, " visit"]) -> "MarkerVisits":
        """In a family with further parameters: some that need no data, then one that is known."""
        design, none, added = self.design, np.zeros((0, len(known))), (*constants, Sum())
        columns, end = list(self.columns), 1 + len(design.others)
        columns[end:end] = [Columns(none, none, known)] * len(added)
        design = replace(design, family=family, others=(*design.others, *added))
        return replace(self, design=design, columns=tuple(columns))

    @property
    def gaps(self) -> Float[Array, " visit"]:
        """Since the subject's last measurement, or 0 at their first."""
        gaps = np.diff(self.time, prepend=0.0)
        gaps[self.groups.first[self.groups.count > 0]] = 0
        return gaps

    @property
    def known(self) -> list[Float[Array, " visit"]]:
        roles = self.design.family.roles.values()
        return [own.offset for role, own in zip(roles, self.columns, strict=False) if role.is_known]

    @cached_property
    def linearised(self) -> tuple[Float[Array, " visit"], float | None]:
        response, noise = self.design.family.linearise(self.response, *self.known)
        return (response - self.columns[0].offset if self.design.sum.offsets else response), noise

    @cached_property
    def regression(self) -> Regression:
        """Exact for a Gaussian marker. For another family it is the stand-in that gives starting values."""
        return Regression(self.groups, *self.columns[0][:2], self.linearised[0])

    def is_steady(self, columns: Columns) -> bool:
        """Whether they are the same at all of each subject's visits."""
        first = self.groups.spread(self.groups.first)
        return all(np.array_equal(part, part[..., first]) for part in columns)

    @cached_property
    def steady_parameters(self) -> set[int]:
        """The positions among the sums of a curve's parameters that need working out only once a subject."""
        first = len(self.columns) - len(self.design.inputs)
        own = range(first, first + len(self.design.spec.curve_parameters))
        return {k for k in own if self.is_steady(self.columns[k])}

    def take(self, rows: Int[Array, " visit"], groups: Groups) -> "MarkerVisits":
        columns = tuple(own.take(rows) for own in self.columns)
        limits = None if self.limits is None else self.limits[:, rows]
        return replace(
            self,
            groups=groups,
            columns=columns,
            response=self.response[rows],
            time=self.time[rows],
            visit=self.visit[rows],
            limits=limits,
        )


def side_of(response: Float[Array, " visit"], limits: Float[Array, "2 visit"]) -> Float[Array, " visit"]:
    return 1.0 * (response >= limits[1]) - (response <= limits[0])


def marker_rows(marker: Marker, cohort: Cohort, clock: str | None) -> Rows:
    return Rows.of_flagged(cohort, clock, observed(marker, cohort))


def freeze_markers(
    spec: ModelSpec, source: Callable[[str], tuple[Rows, Evaluator]]
) -> tuple[tuple[MarkerDesign, ...], tuple[Predictor, ...]]:
    """With the traits. `source` gives what each marker or trait is frozen from."""
    sources = {name: source(name) for name in (*spec.markers, *spec.traits)}
    for name, marker in spec.markers.items():
        if not collectives.anywhere(len(sources[name][0].subject)):
            raise DataError(
                f"visits: {marker.column!r} has no values, so the marker {name!r} cannot be fitted."
            )
    units = {readings.anchor(name, spec.markers): f"value({name})" for name in spec.traits}
    frozen: dict[str, Predictor] = {}
    curves = {name for name, marker in spec.markers.items() if marker.curve}
    # What is read reads nothing, and comes first.
    for name, formula in sorted(spec.predictors.items(), key=lambda pair: bool(reads(pair[1]))):
        frozen[name] = freeze_predictor(
            name,
            spec.link_of(name),
            within_subject(formula, spec.id),
            *sources[spec.owner(name)],
            frozen,
            units.get(name),
            spec.has_level(name),
            curves,
        ).with_above(freeze_above(name, formula, spec.id, *sources[spec.owner(name)]))
        frozen[name] = frozen[name].with_slots(spec.max_clusters)
        if name in spec.grids:
            frozen[name] = frozen[name].with_block(_process_at_knots(spec, name, *sources[name]))
    for name, marker in spec.markers.items():
        for piece in marker.curve.data if marker.curve else ():
            sources[name][1].number(piece, sources[name][0])
    markers = tuple(_marker(spec, name, frozen) for name in spec.markers)
    return markers, tuple(frozen[name] for name in spec.traits)


def _process_at_knots(spec: ModelSpec, name: str, rows: Rows, evaluator: Evaluator) -> Block:
    """Its values at the knots. One that has a beginning is zero at the first."""
    marker = spec.markers[name]
    process, grid = PROCESSES[str(marker.serial)], evaluator.freeze(spec.grids[name], rows)
    knots = evaluator.bases[grid].edges
    used = np.arange(not process.stationary, len(knots))
    columns = tuple(Column(f"serial[{k + 1}]", ((grid, k),)) for k in used.tolist())
    structure = AtKnots(len(used), process, knots[used] - knots[0])
    return Block(columns, structure, process.parameters, is_error=not marker.shared)


def _marker(spec: ModelSpec, name: str, frozen: dict[str, Predictor]) -> MarkerDesign:
    marker, partners = spec.markers[name], next((group for group in spec.correlated if name in group), ())
    family, known = marker.distribution, marker.known
    _, *roles = family.roles.items()
    parts = {own: frozen[f"{name}.{own}"] for own in marker.own_formulas}
    constants = {own: role for own, role in roles if own not in parts and own not in known}
    sums = {own: part.sum for own, part in parts.items()}
    sums |= {own: Sum(offsets=(expression,)) for own, expression in known.items()}
    sums |= {own: Sum((Summand((), (name, own)),)) for own in constants}
    inputs = {column(own): sums[own] for own in marker.curve_parameters}
    inputs |= {piece: Sum(offsets=(piece,)) for piece in (marker.curve.data if marker.curve else ())}
    if marker.serial and not marker.has_grid:
        # Beside a serial process, the noise is often zero.
        constants = dict.fromkeys(constants, FOLDED) if not partners else constants
        constants |= PROCESSES[marker.serial].parameters
    return MarkerDesign(
        **vars(frozen[name]),
        spec=marker,
        family=family,
        parts=tuple(parts.values()),
        constants=constants,
        others=tuple(sums[own] for own, _ in roles),
        inputs=inputs,
        followed=tuple(_marker(spec, target, frozen) for target in frozen[name].weights),
        partners=partners,
    )


def read_markers(
    designs: Sequence[MarkerDesign], cohort: Cohort, clock: str | None, evaluator: Evaluator
) -> tuple[MarkerVisits, ...]:
    """Those with the same visits and terms share their columns."""
    shared, known = SharedRows(cohort, clock), dict[Hashable, Columns]()
    markers = tuple(read_visits(d, shared.at(observed(d.spec, cohort)), evaluator, known) for d in designs)
    compress_together(m.regression for m in markers if m.design.is_exact and m.limits is None)
    return markers


def read_visits(
    design: MarkerDesign, rows: Rows, evaluator: Evaluator, known: dict[Hashable, Columns] | None = None
) -> MarkerVisits:
    """`known` keeps the columns that have been read."""
    parsed, column = design.spec.parsed, design.spec.column
    advice = f"Correct or empty those cells. For two categories, write a comparison: {column} == 'yes' ~ ..."
    limits = None
    if isinstance(design.family, Categorical):
        response = np.take(design.family.scores, read_levels(design.spec, rows))
    elif any(design.spec.limits):
        response, limits = read_limited(design.spec, rows, evaluator)
    else:
        response = evaluator.number(parsed.response, rows, advice)
    known, columns = {} if known is None else known, []
    for own in design.sums:
        key = (id(rows), own.offsets, *(tuple(s.choices for s in side) for side in (own.fixed, own.random)))
        if key not in known:
            known[key] = own.read(rows, evaluator)
        columns.append(known[key])
    visits = MarkerVisits(design, rows.groups, tuple(columns), response, rows.time, rows.visit, limits)
    outside = ~design.family.allows(response, *visits.known)
    if outside.any():
        refuse(
            f"visits: {parsed.response.text!r} is outside the {design.spec.family} range, "
            f"with values such as {response[outside][0]:g},",
            rows.ids[outside],
            f"Each value must be {design.family.support}. Correct them, or choose another family.",
        )
    return visits


def check_varies(visits: MarkerVisits) -> None:
    design, (least, most) = visits.design, pooled.extent(visits.response)
    count = collectives.total(len(visits.response))
    if least == most:
        raise DataError(
            f"visits: {design.spec.parsed.response.text!r} is {least:g} in all "
            f"{count:,} rows, so the marker {design.name!r} cannot be fitted. Remove it."
        )
    for value in design.family.masses:
        others = visits.response[visits.response != value]
        if np.ptp(pooled.extent(others)) == 0 or collectives.total(len(others)) == count:
            raise DataError(
                f"visits: a {design.spec.family} marker needs values of {value:g}, and others that vary. "
                f"Choose another family for {design.spec.column!r}."
            )
    if visits.limits is not None and collectives.everywhere(visits.side.all()):
        raise DataError(
            f"visits: every value of {design.spec.column!r} is at or past a limit. Check their unit."
        )
    if isinstance(design.family, Categorical):
        for level, score in zip(design.spec.levels or (), design.family.scores, strict=True):
            if not collectives.anywhere(score in visits.response):
                raise DataError(
                    f"visits: {design.spec.column!r} is never {level!r}. Take that out of levels=."
                )
