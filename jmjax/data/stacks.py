"""Markers of one form side by side: how they are wired into the kernel, and their visits in a batch."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jmjax.data.layout import Layout
from jmjax.data.markers import MarkerVisits
from jmjax.data.places import UNIT
from jmjax.data.predictors import Columns, Sum, Summand
from jmjax.data.ragged import pad
from jmjax.kernels.arrays import Array
from jmjax.kernels.markers import (
    GaussianData,
    GaussianMarkers,
    NumericalMarkers,
    StackedSum,
    SumData,
    VisitData,
)
from jmjax.kernels.sparse import wiring

Markers = Sequence[MarkerVisits]


class Stacks(NamedTuple):
    exact: list[MarkerVisits]
    numerical: list[list[MarkerVisits]]

    @classmethod
    def of(cls, markers: Markers) -> "Stacks":
        markers = [block for marker in markers for block in marker.blocks]
        forms: dict[Hashable, list[MarkerVisits]] = {}
        for marker in (marker for marker in markers if not marker.design.is_normal):
            design = marker.design
            form = (
                design.family,
                design.located,
                *((s.is_constant, bool(s.random)) for s in design.sums[1:]),
            )
            forms.setdefault(form, []).append(marker)
        return cls([marker for marker in markers if marker.design.is_exact], list(forms.values()))

    def effects(self, layout: Layout) -> list[int]:
        """Those that the numerical markers read."""
        sums = (own for markers in self.numerical for marker in markers for own in marker.design.sums)
        return list(dict.fromkeys(k for own in sums for k in layout.effects_in(own)))


def stack(arrays: Sequence[Array], axis: int = 0) -> Array:
    """Stack arrays of different shapes, padded at the end with zeros."""
    stacked = np.zeros((len(arrays), *np.max([array.shape for array in arrays], 0)))
    for target, array in zip(stacked, arrays, strict=True):
        target[tuple(map(slice, array.shape))] = array
    return np.ascontiguousarray(np.moveaxis(stacked, 0, axis)) if axis else stacked


def picks(positions: Sequence[int], size: int) -> Float[Array, "pick size"]:
    matrix = np.zeros((len(positions), size))
    matrix[np.arange(len(positions)), np.array(positions, int)] = 1
    return matrix


def _summand_picks(summands: Sequence[Summand], layout: Layout, *more: int) -> Float[Array, "pick size"]:
    return picks([*layout.loading_positions(summands), *more], len(layout.coefficients) + 1)


def weight_picks(sums: Sequence[Sum], layout: Layout) -> list[Float[Array, "factor column coefficient"]]:
    """For each sum, with a last column of weight 1."""
    loaded, size = any(own.is_loaded for own in sums), len(layout.coefficients) + 1
    return [
        np.stack(
            [picks([*(layout.position[summand.name] for summand in own.fixed), UNIT], size)]
            + [_summand_picks(own.fixed, layout, UNIT)] * loaded
        )
        for own in sums
    ]


def loading_picks(sums: Sequence[Sum], layout: Layout) -> Float[Array, "marker effect coefficient"] | None:
    return (
        stack([_summand_picks(own.random, layout) for own in sums])
        if any(s.is_loaded for s in sums)
        else None
    )


def residual_picks(sums: Sequence[Sum], layout: Layout) -> list[Float[Array, "factor column coefficient"]]:
    """These give minus each column's coefficient, and 1 for the response."""
    weights = weight_picks(sums, layout)
    for own in weights:
        own[0, :-1] *= -1
    return weights


def wire_exact(markers: Markers, layout: Layout, alone: bool) -> GaussianMarkers:
    sums = [marker.design.sum for marker in markers]
    weights = residual_picks(sums, layout)
    within = [own[:, m.regression.compressed.varying] for own, m in zip(weights, markers, strict=True)]
    sigmas = picks([layout.position[m.design.name, "sigma"] for m in markers], len(layout.coefficients) + 1)
    selection = stack([picks(layout.effects_in(own), len(layout.effects)) for own in sums])
    return GaussianMarkers(
        wiring(stack(weights, 1)),
        wiring(stack(within, 1)),
        wiring(sigmas),
        # Factors that are joined to another are dense.
        wiring(selection) if alone else selection,
        loading_picks(sums, layout),
    )


def wire_numerical(markers: Markers, layout: Layout, selected: list[int], dimension: int) -> NumericalMarkers:
    def stacked(sums: Sequence[Sum]) -> StackedSum:
        selection = [picks([*map(selected.index, layout.effects_in(own))], dimension) for own in sums]
        return StackedSum(stack(weight_picks(sums, layout), 1), stack(selection), loading_picks(sums, layout))

    by_parameter = zip(*(marker.design.sums for marker in markers), strict=True)
    return NumericalMarkers(
        markers[0].design.family, tuple(map(stacked, by_parameter)), markers[0].design.located
    )


def exact_data(markers: Markers, who: Int[Array, " lane"], own: Bool[Array, " lane"]) -> GaussianData:
    compressed = [(marker.regression.compressed, marker.groups.count) for marker in markers]
    parts = [(each.root, each.between, each.within, count) for each, count in compressed]

    def gather(arrays: Sequence[Array]) -> Array:
        # Markers may share an array.
        taken = {key: array.take(who, -1) for key, array in {id(array): array for array in arrays}.items()}
        stacked = stack([taken[id(array)] for array in arrays])
        stacked[..., ~own] = 0
        return stacked

    return GaussianData(*map(gather, zip(*parts, strict=True)))


def numerical_data(
    markers: Markers,
    who: Int[Array, " lane"],
    own: Bool[Array, " lane"],
    size: int,
    place: Callable[[MarkerVisits], tuple[Array, Array]] | None = None,
) -> VisitData:
    """`place` puts the visits elsewhere than `pad` does."""
    sums, responses, observed, constant = [], [], [], np.zeros(len(who))
    for marker in markers:
        groups = marker.groups
        rows, real = place(marker) if place else pad(groups.first[who], groups.count[who] * own, size)

        def gather(values: Array, rows: Array = rows) -> Array:
            """Padding repeats a real visit, where the density and its gradient are finite."""
            return (
                values.take(rows, -1, mode="clip")
                if values.shape[-1]
                else np.ones((*values.shape[:-1], *rows.shape))
            )

        def data(columns: Columns, real: Array = real) -> tuple[Array, Array]:
            return np.concatenate([gather(columns.fixed), gather(columns.offset)[None]]), gather(
                columns.random
            ) * real

        response, known = gather(marker.response), map(gather, marker.known)
        response *= 1 if len(marker.response) else marker.design.family.filler
        constant += np.where(real, marker.design.family.log_constant(response, *known), 0).sum(0)
        each = enumerate(zip(marker.design.sums, marker.columns, strict=True))
        sums.append([None if k and of.is_constant else data(columns) for k, (of, columns) in each])
        responses.append(response)
        observed.append(real)
    stacked = [each[0] and SumData(*map(stack, zip(*each, strict=True))) for each in zip(*sums, strict=True)]
    for k in set.intersection(*(marker.steady_parameters for marker in markers)):
        # Padding comes first, so the last visit stands for all.
        stacked[k] = jax.tree.map(lambda values: values[:, :, -1:], stacked[k])
    return VisitData(tuple(stacked), stack(responses), stack(observed), constant)
