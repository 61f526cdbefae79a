"""A rough information matrix in closed form, which sets the scale on which the optimiser steps."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from jmjax.data.atoms import CURE
from jmjax.data.curved import smooth_terms
from jmjax.data.design import Dataset
from jmjax.data.layout import Layout
from jmjax.data.moments import HazardMoments
from jmjax.infer.inversion import inverse, inverse_root
from jmjax.infer.stand_ins import StandIn
from jmjax.kernels.arrays import Array
from jmjax.kernels.joint import Parameters

# The P-spline penalty before it is estimated: second differences of about 0.1 in the log hazard.
FIRST_SMOOTHING = 100.0


def step_scale(
    subjects: int,
    pilot: Dataset,
    stand_ins: Sequence[StandIn],
    hazards: Sequence[HazardMoments],
    layout: Layout,
    point: Float[Array, " free"],
) -> Float[Array, "free free"]:
    """A block-diagonal root of a rough inverse information: one unit is about one standard error."""
    sampled, parameters = len(pilot.cohort.ids), layout.parameters(point)
    blocks, noise = [], np.zeros_like(parameters.covariance)
    for each in stand_ins:
        own = np.ix_(*[layout.effects_of(each.predictor.name)] * 2)
        information, precision = _predictor_information(each, layout, parameters)
        information *= subjects / sampled
        if any(column.penalised for column in each.predictor.fixed):
            columns = each.rows.fixed / each.unit
            _penalise(information, layout, each.predictor.name, (columns**2).mean(1), columns.mean(1))
        blocks.append(information)
        noise[own] = inverse(precision / sampled) - parameters.covariance[own]
    for moments in hazards:
        for k in layout.effects_of(moments.part):
            noise[k, k] = subjects / moments.events / moments.risk.mean_square(layout.effects[k])
    blocks += [event_information(moments, layout, parameters) for moments in hazards]
    for group, pairs in layout.error_pairs.items():
        visits = min(len(marker.response) for marker in pilot.markers if marker.design.name in group)
        blocks.append(visits * (subjects / sampled) / 2 * np.eye(len(pairs)))
    seen = (parameters.covariance + noise)[: layout.estimated, : layout.estimated]
    blocks.append(subjects * _factor_information(layout, point, inverse(seen)))
    scale, first = np.zeros((layout.size, layout.size)), 0
    for block in blocks:
        scale[first : first + len(block), first : first + len(block)] = inverse_root(block)
        first += len(block)
    return scale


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
    """Information on its coefficients, and the summed precision with which it shows its effects."""
    name, compressed, noise = (
        stand_in.predictor.name,
        stand_in.rows.compressed,
        stand_in.noise_at(layout, parameters),
    )
    effects = layout.effects_of(name)
    half = np.einsum("aes,ef->afs", compressed.root, parameters.covariance[np.ix_(effects, effects)])
    marginal = np.einsum("afs,bfs->abs", half, compressed.root) + noise * np.eye(len(effects))[..., None]
    # Eliminating down the marginal covariance whitens every subject's rows at once.
    rows = np.concatenate([marginal, compressed.root, compressed.between], 1)
    for k in range(len(effects)):
        rows[k] /= np.sqrt(np.maximum(rows[k, k], noise))
        rows[k + 1 :] -= rows[k, k + 1 : len(effects), None] * rows[k]
    whitened = rows[:, len(effects) :]
    products = np.tensordot(whitened, whitened, ((0, 2), (0, 2)))
    information = products[len(effects) :, len(effects) :]
    varying = np.ix_(compressed.varying, compressed.varying)
    information[varying] += np.tensordot(compressed.within, compressed.within, ((0, 2), (0, 2))) / noise
    visits, columns = len(stand_in.rows.response), len(information) - 1
    freedom = max(visits - len(effects) * len(stand_in.rows.groups.count), visits / 4)
    whole = np.diag([0.0] * columns + [freedom * role.information for role, _ in stand_in.constants.values()])
    whole[:columns, :columns] = information[:-1, :-1]
    return whole, products[: len(effects), : len(effects)]


def _factor_information(
    layout: Layout, point: Array, precision: Float[Array, "b b"]
) -> Float[Array, "entry entry"]:
    """One subject's expected information on `F`, with a ridge for where a column of it nears zero."""
    factor = layout.factor(point)
    row, column = np.nonzero(layout.mask)
    cross = precision @ factor
    inner = factor.T @ cross + 0.1 * np.eye(factor.shape[1])
    swapped = cross[np.ix_(row, column)]
    return precision[np.ix_(row, row)] * inner[np.ix_(column, column)] + swapped * swapped.T
