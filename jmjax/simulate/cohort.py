"""What happens to a planned cohort: random effects, then measurements, then events and censoring."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from jmjax.data.cohort import COUNT, Cohort
from jmjax.data.design import Design
from jmjax.data.inverse import encode, solve
from jmjax.data.markers import MarkerDesign
from jmjax.data.planned import Planned
from jmjax.data.rows import Rows
from jmjax.data.scales import raw_limits
from jmjax.data.spells import Timed
from jmjax.data.tables import Categories, Values, pick
from jmjax.data.trajectory import Trajectory
from jmjax.errors import ModelError
from jmjax.kernels.arrays import Array
from jmjax.kernels.curves import COMPARISONS
from jmjax.kernels.families.ordinal import Categorical
from jmjax.kernels.joint import Parameters
from jmjax.simulate.centres import AmongCentres
from jmjax.simulate.entry import at_entry
from jmjax.simulate.errors import correlated_noise, serial_errors
from jmjax.simulate.paths import NOTHING, Paths, draw_paths
from jmjax.simulate.recording import noticed
from jmjax.simulate.switching import Switches
from jmjax.simulate.variants import Truth
from jmjax.spec.switching import has_states

# The share of a marker's draws that may fall outside its left side's range without biasing a fit.
MOST_IMPOSSIBLE = 0.001


@dataclass(frozen=True)
class Drawn:
    # Each marker's own column, at every planned visit.
    columns: dict[str, Any]
    # By marker: its left side, and where that is outside its range, so that the column is on the edge.
    left_sides: dict[str, Array]
    impossible: dict[str, Bool[Array, " visit"]]
    attended: Bool[Array, " visit"]
    # Within the subject's follow-up.
    held: Bool[Array, " visit"]
    # The visits are those of `planned`, to which events may have added.
    planned: Planned
    paths: Paths
    # When follow-up stopped, which is after a terminal event if that is only found at a visit.
    end: Float[Array, " subject"]
    classes: Int[Array, " subject"]
    states: Int[Array, " visit"] | None = None

    @property
    def checks(self) -> Timed:
        return Timed(self.planned.cohort.subject, self.planned.cohort.time)[self.attended]


def draw(
    design: Design,
    planned: Planned,
    parameters: Parameters,
    dropout: float,
    missed: float,
    random: np.random.Generator,
) -> Drawn:
    design, truth = design.single, _truth(design, parameters, planned)
    if design.spec.centre:
        truth = AmongCentres.drawn(design.layout, parameters, planned.cohort, random)
    spec, (b, before) = design.spec, at_entry(design, planned, truth, random)

    def follow(cohort: Cohort) -> tuple[Paths, Float[Array, " subject"]]:
        leaves = planned.entry + random.exponential(size=len(planned.end)) / max(dropout, 1e-300)
        # Follow-up cannot end before some event's own start.
        end = np.max([np.minimum(planned.end, leaves), *planned.starts.values()], 0)
        if not spec.events:
            return Paths(NOTHING, end), end
        return draw_paths(design, planned, cohort, end, truth, b, random, before), end

    followed = None
    if planned.visit_event:
        followed = follow(planned.cohort)
        planned = planned.with_visits(followed[0].happenings.of(list(spec.events).index(planned.visit_event)))
    cohort = planned.cohort
    attended = (random.uniform(size=len(cohort.time)) >= missed) | (np.diff(cohort.subject, prepend=-1) != 0)
    if spec.cluster not in (None, spec.time):
        # A cluster joins the hazard when it is first measured.
        attended |= np.diff(np.asarray(cohort.by_visit[COUNT]), prepend=0) > 0
    attended = attended[cohort.visit_starts]
    columns: dict[str, Any] = {}
    left_sides: dict[str, Array] = {}
    impossible: dict[str, Array] = {}
    noise = correlated_noise(design, truth.parameters.coefficients, len(cohort.time), random)
    for marker in design.layout.markers:
        for name in sorted(
            _columns_read(design, marker) & spec.measured - columns.keys()
            | {marker.spec.column} & columns.keys()
        ):
            raise ModelError(
                f"{marker.name!r} cannot be drawn: it reads {name!r} before that is drawn, or draws it twice."
            )
        rows = Rows.of_visits(cohort, cohort.clock, np.arange(len(cohort.time)))
        left = left_sides[marker.name] = _measure(
            design, marker, rows, truth, b, noise.get(marker.name), random
        )
        values, impossible[marker.name] = column_for(design, marker, rows, left)
        columns[marker.spec.column] = values
        name = marker.spec.misses or marker.spec.column
        if name in columns and (flag := spec.missing_flags.get(name)) in columns:
            columns[name] = np.where(
                columns[flag] == 1, None if columns[name].dtype == object else np.nan, columns[name]
            )
        for each in {name, marker.spec.column} & columns.keys():
            seen = pick(as_values(columns[each]), np.where(attended, np.arange(len(attended)), -1))
            cohort = replace(cohort, by_visit=cohort.by_visit | {each: seen})

    paths, censored = followed or follow(cohort)
    end = noticed(design, cohort, paths, Timed(cohort.subject, cohort.time)[attended], censored)
    held = cohort.time <= end[cohort.subject]
    latent = truth.classes(b), truth.states_at(b, cohort)
    return Drawn(columns, left_sides, impossible, attended, held, planned, paths, end, *latent)


def _truth(design: Design, parameters: Parameters, planned: Planned) -> Truth:
    if has_states(design.spec.latent):
        return Switches.for_plan(design, parameters, planned)
    return Truth.of(design, parameters, planned.cohort)


def check_possible(design: Design, drawn: Drawn) -> None:
    spec, held = design.spec, drawn.held
    for name, flagged in drawn.impossible.items():
        if (flagged & held).sum() > MOST_IMPOSSIBLE * held.sum():
            left = spec.markers[name].parsed.response.text
            raise ModelError(
                f"Under these parameters, {flagged[held].mean():.1%} of the draws of {left} are values that "
                f"no measurement gives. Put {left} in a column of its own, and model that column."
            )


def _columns_read(design: Design, marker: MarkerDesign) -> set[str]:
    beside = marker.spec.parsed.response.columns() - {marker.spec.column}
    return beside | {name for factor in design.spec.visit_factors(marker.spec) for name in factor.columns()}


def _measure(
    design: Design,
    marker: MarkerDesign,
    rows: Rows,
    truth: Truth,
    b: Float[Array, "b subject"],
    noise: Float[Array, "visit 1"] | None,
    random: np.random.Generator,
) -> Float[Array, " visit"]:
    """The marker's left side."""
    trajectory = Trajectory.at(design.layout, marker, rows, design.evaluator)
    noise = random.uniform(size=(len(rows.subject), 1)) if noise is None else noise

    def measure(parameters: Parameters, own: Float[Array, "b visit"]) -> Float[Array, " visit"]:
        return trajectory.measure(noise, parameters.coefficients[None], own[None]).flatten()

    values = truth.at_visits(b, rows.cohort, measure)
    return values + serial_errors(design, marker, rows.cohort, truth.parameters.coefficients, random)


def column_for(
    design: Design, marker: MarkerDesign, rows: Rows, left: Float[Array, " visit"]
) -> tuple[Array, Bool[Array, " visit"]]:
    """The marker's column, and where the left side was drawn outside its range, as below 0 for a root."""
    response = marker.spec.parsed.response
    if isinstance(marker.family, Categorical):
        levels = marker.spec.levels or ()
        kind = object if any(isinstance(level, str) for level in levels) else None
        return np.array(levels, kind)[np.searchsorted(marker.family.scores, left)], np.zeros(len(left), bool)
    if any(node.kind == "operator" and node.name in COMPARISONS for node in response.walk()):
        return encode([response], left[None] == 1, design.compared.get(marker.spec.column, ())), np.zeros(
            len(left), bool
        )
    advice = "Simulate a column that holds the left side itself."
    nearby = np.stack([left, left + 1e-6 * (1 + abs(left))])
    raw, moved = solve(response, marker.spec.column, nearby, rows, design.evaluator, advice)
    off_range = raw == moved
    if any(marker.spec.limits):
        limits = raw_limits(marker.spec, rows, design.evaluator)
        raw, off_range = raw.clip(*limits), off_range & (raw > limits[0]) & (raw < limits[1])
    usable = abs(raw) < 1e18
    whole = marker.family.discrete and response.kind == "column" and usable.all()
    return raw.astype(int) if whole else np.where(usable, raw, np.nan), ~usable | off_range


def as_values(column: Array) -> Values:
    if column.dtype != object:
        return column.astype(float)
    filled, codes = column.astype(bool) | (column == 0), np.full(len(column), -1)
    levels, codes[filled] = np.unique(column[filled].astype(str), return_inverse=True)
    return Categories(codes, tuple(levels.tolist()))
