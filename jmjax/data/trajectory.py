"""A marker's parameters on the host, at any rows and for draws of the coefficients and random effects."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from jmjax.data.expressions import Evaluator
from jmjax.data.layout import Layout
from jmjax.data.markers import MarkerDesign, MarkerVisits
from jmjax.data.predictors import Columns, Sum
from jmjax.data.rows import Rows
from jmjax.kernels.arrays import Array


@dataclass(frozen=True)
class Trajectory:
    """The columns of each of a marker's sums, by time and subject."""

    layout: Layout
    marker: MarkerDesign
    columns: tuple[Columns, ...]

    @classmethod
    def at(
        cls, layout: Layout, marker: MarkerDesign, rows: Rows, evaluator: Evaluator, times: int = 1
    ) -> "Trajectory":
        """`rows` go through the subjects at each of so many times."""
        shape = (times, len(rows.subject) // times)
        read = (own.read(rows, evaluator) for own in marker.sums)
        return cls(
            layout, marker, tuple(Columns(*(a.reshape(*a.shape[:-1], *shape) for a in c)) for c in read)
        )

    @classmethod
    def of_visits(cls, layout: Layout, visits: MarkerVisits) -> "Trajectory":
        """Each visit stands for a subject."""
        columns = tuple(Columns(*(part[..., None, :] for part in own)) for own in visits.columns)
        return cls(layout, visits.design, columns)

    def __getitem__(self, who: Int[Array, " lane"]) -> "Trajectory":
        return Trajectory(self.layout, self.marker, tuple(own.take(who) for own in self.columns))

    def predictors(
        self, coefficients: Float[Array, "#draw coefficient"], b: Float[Array, "draw b #subject"] | None
    ) -> list[Float[Array, "#time #subject #draw"]]:
        """What the family's methods take. With no `b`, the random effects are zero."""
        each = zip(self.marker.sums, self.columns, strict=True)
        sums = [self._sum(own, columns, coefficients, b) for own, columns in each]
        return self.marker.located(sums) if self.marker.located else sums

    def mean(
        self, coefficients: Float[Array, "#draw coefficient"], b: Float[Array, "draw b #subject"]
    ) -> Float[Array, "time subject draw"]:
        shape = (*self.columns[0].offset.shape, len(b))
        return np.broadcast_to(self.marker.family.mean(*self.predictors(coefficients, b)), shape)

    def measure(
        self, probability: Array, coefficients: Float[Array, "#draw coefficient"], b: Array
    ) -> Float[Array, "time subject draw"]:
        """A measurement for each uniform number."""
        shape = (*self.columns[0].offset.shape, len(b))
        return np.broadcast_to(self.marker.family.draw(probability, *self.predictors(coefficients, b)), shape)

    def loadings(self, coefficients: Float[Array, " coefficient"]) -> Float[Array, "effect time subject"]:
        """Of the location, on the effects that its sum reads."""
        return (
            self.layout.loadings(self.marker.sum.random, coefficients)[:, None, None] * self.columns[0].random
        )

    def _sum(self, own: Sum, columns: Columns, coefficients: Array, b: Array | None) -> Array:
        layout = self.layout
        weights = layout.weights(own.fixed, coefficients)
        if own.is_constant:
            return (
                np.log(abs(weights.T[None]) + 1e-300)
                if own.fixed[0].name in layout.folded
                else weights.T[None]
            )
        total = np.tensordot(columns.fixed, weights, (0, 1)) + columns.offset[..., None]
        if b is None or not own.random:
            return total
        effects = b[:, layout.effects_in(own)] * layout.loadings(own.random, coefficients)[..., None]
        if len(b) == 1:
            return total + (columns.random * effects[0, :, None]).sum(0)[..., None]
        return total + (columns.random.T @ np.ascontiguousarray(effects.T)).swapaxes(0, 1)
