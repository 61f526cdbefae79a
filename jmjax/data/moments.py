"""Second moments of a hazard's columns over follow-up, which scale the optimiser and the hazard ratios."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from jaxtyping import Float

from jmjax.data.assemble import atom_positions
from jmjax.data.atoms import CLOCK, CURE, RATE, Slot
from jmjax.data.blocks import in_blocks
from jmjax.data.layout import Layout
from jmjax.data.risk_rows import RiskRows
from jmjax.data.stacks import picks
from jmjax.kernels.arrays import Array
from jmjax.kernels.links import LINKS
from jmjax.kernels.mixture import Mixture
from jmjax.kernels.nonlinear.trees import reads_curve
from jmjax.kernels.parameters import Parameters
from jmjax.runtime import collectives

POINTS_AT_ONCE = 2**13
SAMPLED_POINTS = 4096
GOLDEN = 0.6180339887
# Pieces, a time in each, and its weight.
Points = tuple[Array, Array, Array]
# Of the random effects.
Mean: TypeAlias = Float[Array, " b"] | float


@dataclass(frozen=True)
class HazardMoments:
    """Mean products of 1, the baseline's basis and the atoms: over subjects' time at risk, and at events.

    They are for the terms of one part: the event, or with the slot `CURE` its odds of cure.
    """

    # Of the pilot, in a large cohort. The count of events is always the whole cohort's.
    risk: RiskRows
    events: int
    slot: Slot
    over_subjects: Float[Array, "feature feature"]
    at_events: Float[Array, "feature feature"]

    @property
    def part(self) -> str:
        return self.risk.design.name if self.slot == RATE else self.risk.design.cure_part

    def of_columns(
        self, products: Array, layout: Layout, parameters: Parameters
    ) -> Float[Array, "term term"]:
        """Mean products of 1 and the part's terms, less what a baseline with no terms takes up of them."""
        whole = self.of_all(products, layout, parameters)
        taken = np.arange(1, len(whole) - len(layout.coefficients_of(self.part)))
        if not len(taken):
            return whole
        scaled = whole[taken] / np.sqrt(whole[taken, taken] + 1e-300)[:, None]
        unit = scaled[:, taken] / np.sqrt(whole[taken, taken] + 1e-300)
        left = whole - scaled.T @ np.linalg.pinv(unit, 1e-12, hermitian=True) @ scaled
        return np.delete(np.delete(left, taken, 0), taken, 1)

    def of_all(
        self, products: Array, layout: Layout, parameters: Parameters, mean: Mean = 0.0
    ) -> Float[Array, "term term"]:
        """Mean products of 1, the baseline's basis and the columns, with random effects at their prior."""
        atoms, size = self.risk.atoms, len(layout.effects)
        leading = len(products) - len(atoms)
        gather = self._gather(layout, leading)
        gather[leading:] *= np.append(parameters.coefficients, 1.0)[
            atom_positions(self.risk, layout)[1], None
        ]
        means = np.append(np.broadcast_to(mean, size), 1.0)
        sources = np.pad(parameters.covariance, (0, 1)) + np.outer(means, means)
        source = [size] * leading + [
            layout.effects.index(atom.effect) if atom.effect else size for atom in atoms
        ]
        return gather.T @ (products * sources[np.ix_(source, source)]) @ gather

    def _gather(self, layout: Layout, leading: int) -> Float[Array, "feature term"]:
        own, in_hazard = layout.coefficients_of(self.part), atom_positions(self.risk, layout)[0]
        first = 1 if self.risk.design.baseline.terms() else leading
        term = [*range(leading), *(first + own.index(k) if k in own else -1 for k in in_hazard)]
        return picks(term, first + len(own) + 1)[:, :-1]


@dataclass(frozen=True)
class SampledMoments(HazardMoments):
    """For nonlinear terms, from fixed draws of the random effects. Its products are the points' weights."""

    features: Float[Array, "feature point"]

    def of_all(
        self, products: Array, layout: Layout, parameters: Parameters, mean: Mean = 0.0
    ) -> Float[Array, "term term"]:
        count, features = len(self.risk.atoms), self.features.copy()
        points = np.random.default_rng(0).standard_normal((len(layout.effects), len(products)))
        features[-count:] = weigh_atoms(self.risk, layout, parameters, features[-count:], points, mean)
        for row, atom in zip(features[-count:], self.risk.atoms, strict=True):
            # Under its prior a curve may have no variance at all, from values that nobody lives to reach.
            if atom.slot.kind == "bend" and reads_curve(self.risk.design.bends[atom.slot.number]):
                row[:] = row.clip(*_usual_range(row))
        columns = self._gather(layout, len(features) - count).T @ features
        return columns * products @ columns.T


@dataclass(frozen=True)
class MixedMoments(HazardMoments):
    """The ordinary model's, averaged over a mixture's components. It takes the whole model's parameters."""

    single: HazardMoments
    mixture: Mixture
    weights: Float[Array, " component"]

    @classmethod
    def of(cls, single: HazardMoments, mixture: Mixture, weights: Array) -> "MixedMoments":
        same = single.risk, single.events, single.slot, single.over_subjects, single.at_events
        return cls(*same, single, mixture, weights)

    def of_all(
        self, products: Array, layout: Layout, parameters: Parameters, mean: Mean = 0.0
    ) -> Float[Array, "term term"]:
        each, means = self.mixture.each(parameters)
        found = (
            self.single.of_all(products, layout, Parameters(coefficients, covariance), mean + own)
            for coefficients, covariance, own in zip(*each, means, strict=True)
        )
        return np.tensordot(self.weights, [*found], 1)


def _usual_range(values: Float[Array, " point"]) -> Float[Array, " 2"]:
    """Of those that are not zero, as most are in an interaction with a rare category."""
    low, high = np.nanquantile(values[values != 0] if values.any() else values, [0.05, 0.95])
    return np.array([min(2 * low - high, 0), max(2 * high - low, 0)])


def weigh_atoms(
    risk: RiskRows,
    layout: Layout,
    parameters: Parameters,
    features: Float[Array, "atom point"],
    normal: Float[Array, "b point"],
    mean: Mean = 0.0,
) -> Float[Array, "atom point"]:
    """What multiplies each atom's hazard coefficient, from its multiplier times its curve."""
    design, atoms = risk.design, risk.atoms
    sd = np.sqrt(np.diag(parameters.covariance)) + 1e-150
    values, vectors = np.linalg.eigh(parameters.covariance / sd / sd[:, None])
    b = sd[:, None] * (vectors * np.sqrt(values.clip(0))) @ vectors.T @ normal + np.reshape(mean, (-1, 1))
    in_hazard, in_marker = np.append(parameters.coefficients, 1.0)[
        np.array(atom_positions(risk, layout), int)
    ]
    # In a reading, a loading takes the place of the hazard's coefficient.
    own = features * (in_marker * np.where([a.slot.kind == "reading" for a in atoms], in_hazard, 1))[:, None]
    sums, spreads = defaultdict[Slot, Array](lambda: np.zeros(own.shape[1])), {}
    for row, atom in zip(own, atoms, strict=True):
        if atom.effect:
            row *= b[k := layout.effects.index(atom.effect)]
            spreads[atom.slot] = sd[k]
        sums[atom.slot] += row
    readings = []
    for k, link in enumerate(design.links):
        reading = sums[Slot("reading", k)]
        if link.frailty:
            reading = link.frailty.log(link.frailty.given(spreads[Slot("reading", k)]), reading)
        readings.append(LINKS[link.name].inverse(reading).ravel())
    for row, atom in zip(own, atoms, strict=True):
        if atom.slot.kind == "bend":
            row *= design.bends[atom.slot.number](tuple(readings))
    return own


def moments_of(
    risk: RiskRows, whole: tuple[RiskRows, Float[Array, " subject"]] | None = None
) -> list[HazardMoments]:
    """In the order of the layout's parts. If `risk` is a pilot's, `whole` has the cohort's, and its lots."""
    source, lots = whole or (risk, None)
    add: Any = collectives.total if whole else lambda own: own
    sets, events = _points(source, lots), add(source.count)

    def exact(slot: Slot) -> HazardMoments:
        sums = (add((_products(source, slot, points), points[2].sum())) for points in sets)
        return HazardMoments(risk, events, slot, *(products / weight for products, weight in sums))

    bent = any(atom.slot.kind == "bend" and atom.column is not None for atom in risk.atoms)
    return [
        _sampled(risk, events, _points(risk, None)) if bent else exact(RATE),
        *(exact(CURE) for _ in risk.design.cure_columns[:1]),
    ]


def _points(risk: RiskRows, lots: Float[Array, " subject"] | None) -> list[Points]:
    """Over subjects' time at risk, and at the events."""
    start, stop = risk.pieces.bounds
    length = (stop - start) * risk.pieces.at_risk + 1e-300
    share = length / risk.groups.spread(risk.groups.sum(length))
    if risk.design.spec.has_rows or risk.design.spec.transition:
        share *= risk.pieces.at_risk
    # Scattered through each piece, so that functions of time differ even if all follow-up is equal.
    order = np.arange(len(stop))
    if lots is None:
        order = np.lexsort((share.astype(np.float32), start, *risk.multiplier_columns(order), stop))
        scatter = np.argsort(order) * GOLDEN
    else:
        scatter = (order - risk.groups.spread(risk.groups.first)) * GOLDEN + risk.groups.spread(lots)
    time, last = start + (0.02 + 0.96 * (scatter % 1)) * (stop - start), order[risk.ends_in_event[order]]
    return [(order, time[order], share[order]), (last, stop[last], np.ones(len(last)))]


def _sampled(risk: RiskRows, events: int, sets: list[Points]) -> SampledMoments:
    features = []
    for piece, time, weight in sets:
        chosen = np.searchsorted(
            weight.cumsum(), (np.arange(SAMPLED_POINTS) + 0.5) / SAMPLED_POINTS * weight.sum()
        )
        features.append(_features(risk, RATE, piece[chosen], time[chosen]))
    over_subjects, at_events = np.repeat(np.eye(2), SAMPLED_POINTS, 1) / SAMPLED_POINTS
    return SampledMoments(risk, events, RATE, over_subjects, at_events, np.hstack(features))


def _products(risk: RiskRows, slot: Slot, points: Points) -> Float[Array, "feature feature"]:
    piece, time, weight = points

    def of_block(part: slice) -> Float[Array, "feature feature"]:
        features = _features(risk, slot, piece[part], time[part]) * np.sqrt(weight[part])
        return features @ features.T

    # One process of several may have no events.
    return sum(in_blocks(of_block, len(time), POINTS_AT_ONCE) if len(time) else [])


def _features(risk: RiskRows, slot: Slot, piece: Array, t: Array) -> Float[Array, "feature point"]:
    with np.errstate(all="ignore"):
        curves = np.array([curve(t) for curve in risk.curves]).reshape(-1, len(t))
    atoms = risk.multiplier_columns(piece) * np.where(np.isfinite(curves), curves, 0)[risk.curve_of_atom]
    basis = np.zeros((0, len(t)))
    if slot == RATE:
        basis = risk.design.baseline.sensitivity(t + atoms[[a.slot == CLOCK for a in risk.atoms]].sum(0))
        if len(strata := atoms[[atom.slot.kind == "stratum" for atom in risk.atoms]]):
            basis = (strata[:, None] * basis).reshape(-1, len(t))
    # An accelerated event's terms lower its hazard. Products are the same if the baseline's turn instead.
    return np.vstack([np.ones_like(t), -basis if risk.design.spec.scale == "aft" else basis, atoms])
