"""Rows grouped by subject: least squares within each group, and padding to a rectangle."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int

from jmjax.data.blocks import Result
from jmjax.kernels.arrays import Array
from jmjax.runtime.threads import map_on_cores

# A column that shrinks below this share of its length when projected is rounding error.
NEGLIGIBLE = 1e-11


@dataclass(frozen=True)
class Groups:
    """Runs of consecutive rows, one for each subject; some may be empty."""

    first: Int[Array, " subject"]
    count: Int[Array, " subject"]

    @classmethod
    def of(cls, subject: Int[Array, " row"], subjects: int) -> "Groups":
        count = np.bincount(subject, minlength=subjects)
        return cls(np.cumsum(count) - count, count)

    def among(self, kept: Bool[Array, " row"]) -> "Groups":
        return Groups.of(self.spread(np.arange(len(self.count)))[kept], len(self.count))

    def sum(self, values: Float[Array, "*column row"]) -> Float[Array, "*column subject"]:
        filled = self.count > 0
        if filled.all():
            return np.add.reduceat(values, self.first, axis=-1).astype(float, copy=False)
        totals = np.zeros((*values.shape[:-1], len(self.count)))
        totals[..., filled] = np.add.reduceat(values, self.first[filled], axis=-1)
        return totals

    def any(self, flagged: Bool[Array, " row"]) -> Bool[Array, " subject"]:
        found = self.count > 0
        if not flagged.all():
            found[found] = flagged.any() and np.logical_or.reduceat(flagged, self.first[found])
        return found

    def spread(self, values: Float[Array, "*column subject"]) -> Float[Array, "*column row"]:
        return np.repeat(values, self.count, axis=-1)

    def rows_of(self, chosen: Int[Array, " chosen"]) -> tuple[Int[Array, " row"], Int[Array, " row"]]:
        """These subjects' rows: the position of each one's subject in `chosen`, and its own."""
        count = self.count[chosen]
        place = np.repeat(np.arange(len(chosen)), count)
        return place, np.arange(len(place)) + (self.first[chosen] - np.cumsum(count) + count)[place]

    def in_blocks(self, function: Callable[["Groups", slice, slice], Result], size: int) -> list[Result]:
        """Of runs of groups with about `size` rows: those groups alone, their subjects and their rows."""
        rows = int(self.count.sum())
        if rows <= size:
            return [function(self, slice(None), slice(None))]
        cuts = np.unique([*np.searchsorted(self.first, np.arange(0, rows, max(size, 1))), len(self.first)])

        def of_block(k: int) -> Result:
            who = slice(cuts[k], cuts[k + 1])
            first, count = self.first[who], self.count[who]
            return function(Groups(first - first[0], count), who, slice(first[0], first[-1] + count[-1]))

        return map_on_cores(of_block, range(len(cuts) - 1))

    def triangulate(
        self,
        columns: Float[Array, "column row"],
        pivots: int,
    ) -> tuple[Float[Array, "pivot column subject"], Float[Array, "rest row"]]:
        """Gram-Schmidt in every group at once: the first rows of R, and the other columns' residuals."""
        triangle, rotated = self.rotate(columns, pivots)
        return triangle, rotated[pivots:]

    def rotate(self, columns: Float[Array, "column row"], pivots: int) -> tuple[Array, Array]:
        """The same, with the orthonormal directions before the residuals."""
        columns = columns.copy()
        norms = np.sqrt(self.sum(columns[:pivots] ** 2))
        triangle = np.zeros((pivots, len(columns), len(self.count)))
        for k in range(pivots):
            length = np.sqrt(self.sum(columns[k] ** 2))
            direction = columns[k] / self.spread(np.where(length > NEGLIGIBLE * norms[k], length, np.inf))
            triangle[k, k:] = self.sum(columns[k:] * direction)
            columns[k + 1 :] -= self.spread(triangle[k, k + 1 :]) * direction
            columns[k] = direction
        return triangle, columns


def pad(
    first: Int[Array, " subject"], count: Int[Array, " subject"], size: int
) -> tuple[Int[Array, "slot subject"], Bool[Array, "slot subject"]]:
    """The row for each slot, and whether it is real. Padding comes first and repeats a real row."""
    position = np.add.outer(np.arange(-size, 0), count)
    return first + np.maximum(position, 0), position >= 0
