"""A rough information matrix in closed form, which sets the scale on which the optimiser steps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Float

from jmjax.data.atoms import CURE
from jmjax.data.curved import smooth_terms
from jmjax.data.design import Dataset
from jmjax.data.layout import Layout
from jmjax.data.moments import HazardMoments
from jmjax.infer.blocks import BlockDiagonal
from jmjax.infer.centres.start import centre_sizes
from jmjax.infer.inversion import LARGE, inverse, inverse_root, invert_in_place
from jmjax.infer.stand_ins import StandIn
from jmjax.kernels.arrays import Array
from jmjax.kernels.joint import Parameters
from jmjax.runtime.blas import one_blas_thread

# The P-spline penalty before it is estimated: second differences of about 0.1 in the log hazard.
FIRST_SMOOTHING = 100.0
RIDGE = 0.1


def is_wide(layout: Layout) -> bool:
    return layout.size - len(layout.coefficients) >= LARGE


@dataclass(frozen=True)
class Rough:
    layout: Layout
    # On each part's coefficients.
    parts: list[Float[Array, "own own"]]
    factor: Float[Array, "b column"]
    # The effects' covariance as a typical subject's data show it, noise and all.
    seen: Float[Array, "b b"]
    # The shift in the effects' means that best mimics each coefficient.
    mimics: Float[Array, "b coefficient"]
    subjects: int
    # As in `Start`.
    realised: Float[Array, " b"]

    @cached_property
    def _spans(self) -> list[slice]:
        """The entries of `F`: all together, or in a wide model each part's rows."""
        layout, first = self.layout, 0
        counts = [layout.mask[layout.effects_of(part.name)].sum() for part in layout.parts]
        counts += [layout.mask[layout.centre_effects].sum()] * bool(layout.centre_columns)
        return [slice(first, first := first + n) for n in (counts if is_wide(layout) else [sum(counts)])]

    @cached_property
    def scale(self) -> BlockDiagonal:
        """Roots of the inverses of its diagonal blocks: one unit is about one standard error."""
        entries = (self._on_entries(span, span) for span in self._spans)
        return BlockDiagonal([inverse_root(block) for block in (*self.parts, *entries)])

    def covariance(self, more: BlockDiagonal | None = None) -> Float[Array, "free free"]:
        """Its inverse in the steps of `scale`, with any `more` information in those steps added."""
        if not is_wide(self.layout):
            unit = np.eye(self.layout.size)
            return unit if more is None else np.linalg.inv(unit + more.dense())
        layout, split, count = self.layout, len(self.parts), len(self.layout.coefficients)
        on_entries = np.empty((layout.size - count,) * 2)
        for span in self._spans:
            on_entries[span] = self._on_entries(span, slice(None))
        owners = np.array([part for part, _ in layout.effects[: layout.estimated]])
        between = self._products[0] - inverse(self.seen * (owners[:, None] == owners))
        on_coefficients = self.subjects * self.mimics.T @ between @ self.mimics
        BlockDiagonal(self.parts).add_to(on_coefficients)
        whole = np.zeros((layout.size,) * 2)
        for information, blocks, own in (
            (on_coefficients, slice(split), slice(count)),
            (on_entries, slice(split, None), slice(count, None)),
        ):
            scaled = BlockDiagonal(self.scale.blocks[blocks]).T.around(information)
            if more:
                BlockDiagonal(more.blocks[blocks]).add_to(scaled)
            inverted = invert_in_place(scaled)
            whole[own, own] = np.eye(len(scaled)) if inverted is None else inverted
        return whole

    @cached_property
    @one_blas_thread()
    def _products(self) -> tuple[Array, ...]:
        """The ridge is for where a column of `F` nears zero."""
        precision = inverse(self.seen)
        cross = precision @ self.factor
        inner = self.factor.T @ cross + RIDGE * np.eye(self.factor.shape[1])
        of_columns = np.append(np.full(self.layout.rank, self.subjects), self.realised)
        return precision, *np.nonzero(self.layout.mask), of_columns * inner, of_columns**0.5 * cross

    def _on_entries(self, left: slice, right: slice) -> Float[Array, "left right"]:
        """The expected information between two runs of the entries of `F`."""
        precision, row, column, inner, cross = self._products
        direct = precision[row[left]].take(row[right], 1) * inner[column[left]].take(column[right], 1)
        return direct + cross[row[left]].take(column[right], 1) * cross.T[column[left]].take(row[right], 1)


@one_blas_thread()
def rough_information(
    subjects: int,
    pilot: Dataset,
    stand_ins: Sequence[StandIn],
    hazards: Sequence[HazardMoments],
    layout: Layout,
    point: Float[Array, " free"],
    realised: Float[Array, " b"],
) -> Rough:
    sampled, parameters = len(pilot.cohort.ids), layout.parameters(point)
    blocks, noise = [], np.zeros_like(parameters.covariance)
    mimics = np.zeros((layout.estimated, len(layout.coefficients)))
    for each in stand_ins:
        effects, terms = layout.effects_of(each.predictor.name), layout.coefficients_of(each.predictor.name)
        information, with_effects = _predictor_information(each, layout, parameters)
        information *= subjects / sampled
        if any(column.penalised for column in each.predictor.fixed):
            columns = each.rows.fixed / each.unit
            _penalise(information, layout, each.predictor.name, (columns**2).mean(1), columns.mean(1))
        blocks.append(information)
        own, spread = np.ix_(effects, effects), inverse(with_effects[:, : len(effects)])
        noise[own] = sampled * spread - parameters.covariance[own]
        mimics[np.ix_(effects, terms[: len(each.coefficients)])] = spread @ with_effects[:, len(effects) :]
    for moments in hazards:
        for k in layout.effects_of(moments.part):
            noise[k, k] = subjects / moments.events / moments.risk.mean_square(layout.effects[k])
    above, events = layout.centre_effects, {moments.part: moments.events for moments in hazards}
    telling = [events.get(part, subjects) for part, _ in layout.centre_columns]
    noise[above, above] = np.diag(centre_sizes(pilot, stand_ins) ** 2 * realised[above] / telling)
    blocks += [event_information(moments, layout, parameters) for moments in hazards]
    for group, pairs in layout.error_pairs.items():
        visits = min(len(marker.response) for marker in pilot.markers if marker.design.name in group)
        blocks.append(visits * (subjects / sampled) / 2 * np.eye(len(pairs)))
    seen = (parameters.covariance + noise)[: layout.estimated, : layout.estimated]
    return Rough(layout, blocks, layout.factor(point), seen, mimics, subjects, realised[: layout.estimated])


def event_information(
    moments: HazardMoments, layout: Layout, parameters: Parameters
) -> Float[Array, "term term"]:
    # Information is the sum of products at the events; time at risk fills in where they are few.
    products = 0.7 * moments.at_events + 0.3 * moments.over_subjects
    products = moments.of_columns(products, layout, parameters)
    information = products[1:, 1:] * moments.events / (4 if moments.slot == CURE else 1)
    _penalise(information, layout, moments.part, np.diag(products)[1:], products[0, 1:])
    if moments.slot == CURE:
        return information
    root = moments.risk.design.baseline.penalty_root()
    if root is not None:
        information[: root.shape[1], : root.shape[1]] += FIRST_SMOOTHING * root.T @ root
    return information


def _penalise(information: Float[Array, "term term"], layout: Layout, part: str, *moments: Array) -> None:
    """Add each `ps()` term's first penalty, given the mean squares and means of the part's columns."""
    own, (squares, means) = layout.coefficients_of(part), np.zeros((2, len(layout.coefficients)))
    squares[own[: len(moments[0])]], means[own[: len(moments[0])]] = moments
    for term in smooth_terms(layout, part):
        size = term.size(squares, np.sqrt(np.maximum(squares - means**2, 0)))
        rows = [own.index(k) for k in term.penalised]
        information[rows, rows] += FIRST_SMOOTHING * size**2


def _predictor_information(stand_in: StandIn, layout: Layout, parameters: Parameters) -> tuple[Array, Array]:
    """Information on its coefficients, and between its effects' means and those means and its columns."""
    name, compressed, noise = (
        stand_in.predictor.name,
        stand_in.rows.compressed,
        stand_in.noise_at(layout, parameters),
    )
    effects = layout.effects_of(name)
    whitened = stand_in.whitened(parameters.covariance[np.ix_(effects, effects)], noise)
    products = np.tensordot(whitened, whitened, ((0, 2), (0, 2)))
    information = products[len(effects) :, len(effects) :]
    varying = np.ix_(compressed.varying, compressed.varying)
    information[varying] += np.tensordot(compressed.within, compressed.within, ((0, 2), (0, 2))) / noise
    visits, columns = len(stand_in.rows.response), len(information) - 1
    freedom = max(visits - len(effects) * len(stand_in.rows.groups.count), visits / 4)
    whole = np.diag([0.0] * columns + [freedom * role.information for role, _ in stand_in.constants.values()])
    whole[:columns, :columns] = information[:-1, :-1]
    return whole, products[: len(effects), :-1]
