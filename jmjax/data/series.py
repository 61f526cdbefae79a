"""Gaussian markers that are whitened row by row: their groups, their rows in order, and their wiring."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jmjax.data.layout import Layout
from jmjax.data.markers import MarkerVisits
from jmjax.data.ragged import Groups, pad
from jmjax.data.stacks import loading_picks, picks, residual_picks, stack, weight_picks
from jmjax.data.tables import refuse
from jmjax.errors import DataError
from jmjax.kernels.arrays import Array
from jmjax.kernels.filtering import Errors, Serial, Timing
from jmjax.kernels.processes import PROCESSES, RANGE, SD
from jmjax.kernels.series import SeriesData, SeriesMarkers
from jmjax.runtime import collectives, pooled


@dataclass(frozen=True)
class Series:
    """Markers whose errors depend on one another. A *row* is a measurement of any of them, visit by visit."""

    layout: Layout
    markers: Sequence[MarkerVisits]
    origin: float

    @cached_property
    def order(self) -> Int[Array, " row"]:
        """Where each row is among the markers' own, end to end."""
        everyone = np.arange(len(self.groups.count))
        subject = np.concatenate([marker.groups.spread(everyone) for marker in self.markers])
        return np.lexsort((np.concatenate([marker.visit for marker in self.markers]), subject))

    @cached_property
    def groups(self) -> Groups:
        count = np.sum([marker.groups.count for marker in self.markers], 0)
        return Groups(np.cumsum(count) - count, count)

    def merged(self, each: Sequence[Float[Array, "#column visit"]]) -> Float[Array, "column row"]:
        """Padded with columns of zeros."""
        width = max(map(len, each))
        return np.hstack([np.pad(own, [(0, width - len(own)), (0, 0)]) for own in each])[:, self.order]

    @cached_property
    def places(self) -> Float[Array, "3 row"]:
        """Each row's marker, time and visit."""
        return self.merged(
            [np.array([np.full(len(m.time), k), m.time, m.visit]) for k, m in enumerate(self.markers)]
        )

    @property
    def start(self) -> float:
        """Before this there is no process."""
        grows = any(m.design.process and not m.design.process.stationary for m in self.markers)
        return self.origin if grows else -np.inf

    def timing(self, places: Float[Array, "3 slot *lane"], observed: Bool[Array, "slot *lane"]) -> Timing:
        marker, time, visit = places
        time = np.maximum(time, self.start)
        return Timing(
            1.0 * np.equal.outer(np.arange(len(self.markers)), marker),
            np.diff(time, axis=0, prepend=np.minimum(time[:1], self.origin)),
            1.0 * (np.diff(visit, axis=0, prepend=np.nan) != 0),
            1.0 * observed,
        )

    @cached_property
    def errors(self) -> Errors:
        layout, designs, serial = self.layout, [marker.design for marker in self.markers], []
        width = len(layout.coefficients) + 1
        for process in PROCESSES.values():
            if own := [k for k, design in enumerate(designs) if design.process is process]:
                # A process with no range reads the constant.
                at = ([layout.position.get((designs[k].name, term), -1) for k in own] for term in (SD, RANGE))
                serial.append(Serial(process, picks(own, len(designs)), *(picks(k, width) for k in at)))
        gaps = np.concatenate([marker.gaps for marker in self.markers])
        usual_gap = pooled.quantile(gaps[gaps > 0], [0.5]) if collectives.anywhere(gaps.any()) else np.ones(1)
        pairs = layout.error_pairs.get(designs[0].partners)
        return Errors(tuple(serial), None if pairs is None else picks(pairs, width), usual_gap)

    def wire(self) -> SeriesMarkers:
        layout, designs = self.layout, [marker.design for marker in self.markers]
        sums = [design.sum for design in designs]
        return SeriesMarkers(
            self.errors,
            stack(residual_picks(sums, layout), 1),
            stack(weight_picks([design.others[0] for design in designs], layout), 1),
            np.array([1.0 * ((design.name, "sigma") in layout.folded) for design in designs]),
            stack([picks(layout.effects_in(own), len(layout.effects)) for own in sums]),
            loading_picks(sums, layout),
        )

    @cached_property
    def _arrays(self) -> tuple[list[Float[Array, "column row"]], list[Float[Array, "marker _ _ subject"]]]:
        by_row, by_subject = [], []
        for marker in self.markers:
            (fixed, random, offset), spread = marker.columns
            columns, count = np.vstack([random, fixed, marker.response - offset]), len(random)
            triangle, rotated = marker.groups.rotate(columns, count)
            by_row.append((rotated[:count], rotated[count:], np.vstack([spread.fixed, spread.offset])))
            by_subject.append((triangle[:, :count], triangle[:, count:]))
        return [*map(self.merged, zip(*by_row, strict=True))], [*map(stack, zip(*by_subject, strict=True))]

    def slots(
        self, who: Int[Array, " lane"], own: Array = True, size: int | None = None
    ) -> tuple[Array, Array]:
        """The row in each slot of each lane, and whether it is real."""
        count = self.groups.count[who] * own
        return pad(self.groups.first[who], count, size or max(count.max(), 1))

    def data(self, who: Int[Array, " lane"], own: Bool[Array, " lane"], size: int) -> SeriesData:
        (rows, real), (by_row, by_subject) = self.slots(who, own, size), self._arrays
        directions, rest, spread = (gather(each, rows) * real for each in by_row)
        root, between = (each[..., who] * own for each in by_subject)
        return SeriesData(
            self.timing(gather(self.places, rows), real), directions, rest, root, between, spread
        )


def gather(values: Float[Array, "*any row"], rows: Int[Array, "slot lane"]) -> Float[Array, "*any slot lane"]:
    return (
        values.take(rows, -1, mode="clip") if values.shape[-1] else np.zeros(values.shape[:-1] + rows.shape)
    )


def find_series(layout: Layout, markers: Sequence[MarkerVisits], origin: float) -> list[list[Series]]:
    """By form."""
    groups: dict[Hashable, list[MarkerVisits]] = {}
    for marker in (marker for marker in markers if marker.design.is_filtered):
        groups.setdefault(marker.design.partners or marker.design.name, []).append(marker)
    forms: dict[Hashable, list[Series]] = {}
    for own in groups.values():
        form = tuple((marker.design.process, marker.design.sum.is_loaded) for marker in own)
        forms.setdefault(form, []).append(Series(layout, own, origin))
    return list(forms.values())


def about_curves(layout: Layout, markers: Sequence[MarkerVisits]) -> dict[str, Series]:
    """By marker. The kernel filters these for itself, at each node."""
    return {
        m.design.name: Series(layout, [m], m.origin) for m in markers if m.design.process and m.design.curves
    }


def check_started(series: Series, ids: Array) -> None:
    if (early := series.places[1] < series.start).any():
        name = series.markers[int(series.places[0, early][0])].design.name
        refuse(
            f"visits: {name!r} is measured before its process begins, at {series.origin:g},",
            series.groups.spread(ids)[early],
            "Move the clock so that none is before the origin, or use serial='ar1', which has no beginning.",
        )


def check_informed(markers: Sequence[MarkerVisits]) -> None:
    for one, other in itertools.combinations([marker for marker in markers if marker.design.partners], 2):
        if one.design.name in other.design.partners and not collectives.anywhere(
            np.isin(one.visit, other.visit).any()
        ):
            raise DataError(
                f"visits: {one.design.name!r} and {other.design.name!r} are never in the same row, so their "
                "residual correlation cannot be estimated. Put a visit's values in one row, or regroup them."
            )


def _stacked(each: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: stack(leaves), *each)


def wire_series(form: Sequence[Series]) -> SeriesMarkers:
    return _stacked([series.wire() for series in form])


def series_data(form: Sequence[Series], who: Array, own: Bool[Array, " lane"], size: int) -> SeriesData:
    return _stacked([series.data(who, own, size) for series in form])
