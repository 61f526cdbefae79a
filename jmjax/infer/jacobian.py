"""How the reported terms move with the free vector. Each reads only a few of its entries."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jmjax.data.layout import Layout
from jmjax.infer.inversion import LARGE
from jmjax.kernels.arrays import Array
from jmjax.runtime.blas import one_blas_thread

STEP = 1e-4
# Variances are taken for the terms of this many effects at a time, or for the pairs between two such sets.
TILE = 8
# Reported terms, the entries of the free vector that they read, and the derivatives. They broadcast.
Slopes = tuple[Int[Array, "..."], Int[Array, "..."], Float[Array, "..."]]


@dataclass(frozen=True)
class Jacobian:
    layout: Layout
    # Reported by free: a NumPy array, or for a large model one of SciPy's sparse ones.
    matrix: Any

    @classmethod
    def at(cls, layout: Layout, free: Float[Array, " free"], sizes: Float[Array, " free"]) -> "Jacobian":
        """`sizes` are rough standard errors."""
        count, shape = len(layout.coefficients), (len(layout.names), layout.size)
        parts = [*_of_coefficients(layout, free[:count], sizes), *_of_covariance(layout, free)]
        if layout.size < LARGE:
            matrix = np.zeros(shape)
            for terms, entries, slopes in parts:
                np.add.at(matrix, (terms, entries), slopes)
            return cls(layout, matrix)
        from scipy.sparse import csr_array

        broadcast = [np.broadcast_arrays(*part) for part in parts]
        terms, entries, slopes = (
            np.concatenate([part[k][part[2] != 0] for part in broadcast]) for k in range(3)
        )
        return cls(layout, csr_array((slopes, (terms, entries)), shape))

    def __matmul__(self, steps: Float[Array, "free *step"]) -> Float[Array, "reported *step"]:
        return self.matrix @ steps

    def rows(self, terms: Int[Array, " term"]) -> Float[Array, "term free"]:
        return self.matrix[terms] if isinstance(self.matrix, np.ndarray) else self.matrix[terms].toarray()

    def variances(self, covariance: Float[Array, "free free"]) -> Float[Array, " reported"]:
        if isinstance(self.matrix, np.ndarray):
            return (self.matrix @ covariance * self.matrix).sum(1)
        found = np.zeros(self.matrix.shape[0])
        with one_blas_thread():
            for terms in _tiles(self.layout):
                rows = self.matrix[terms]
                read = np.flatnonzero(np.bincount(rows.indices))
                local = rows[:, read].toarray()
                found[terms] = (local @ covariance[read[:, None], read] * local).sum(1)
        return found


def _tiles(layout: Layout) -> list[Int[Array, " term"]]:
    """The reported terms, in sets that read much the same entries."""
    own, loaded = np.arange(layout.estimated), layout.reporting.loadings[0]
    first, second = (np.concatenate([own, side, loaded]) // TILE for side in layout.pairs)
    tile = np.append(np.full(len(layout.coefficients), -1), first * layout.estimated + second)
    order = np.argsort(tile, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(tile[order])) + 1)


def _of_coefficients(layout: Layout, free: Float[Array, " coefficient"], sizes: Array) -> Iterator[Slopes]:
    """By differences. Only the terms of one span mix, so a step moves one of each span and all the rest."""
    reporting, count = layout.reporting, len(free)
    first = np.arange(count)
    for start, stop in reporting.spans:
        first[start:stop] = start
    for k in layout.rising:
        first[k] = first[k - 1] if k - 1 in layout.rising else k
    place, members = np.arange(count) - first, np.bincount(first)[first]
    for k in range(place.max(initial=-1) + 1):
        step, terms = STEP * sizes[:count] * (place == k), np.flatnonzero(members > k)
        change = reporting.coefficients(free + step) - reporting.coefficients(free - step)
        moved = first[terms] + k
        yield terms, moved, change[terms] / np.where(step[moved] > 0, 2 * step[moved], 1.0)


def _of_covariance(layout: Layout, free: Float[Array, " free"]) -> Iterator[Slopes]:
    factor, rank, first = layout.factor(free), layout.rank, len(layout.coefficients)
    if not len(factor):
        return
    sd = np.linalg.norm(factor, axis=1, keepdims=True)
    sd[sd < 1e-100] = np.inf
    unit, effects = factor / sd, np.arange(len(factor))[:, None]
    # The columns that each row may use: all of them, or the loadings and then its own.
    used = np.hstack([0 * effects + np.arange(rank), rank + effects]) if rank else 0 * effects + effects.T
    is_free, entries, own = layout.mask[effects, used], layout.entry[effects, used], unit[effects, used]

    def of_products(terms: Array, rows: Array, others: Array) -> Slopes:
        """Of each of these rows of `unit` times a fixed vector, given in the columns that the row uses."""
        across = others - (others * own[rows]).sum(1, keepdims=True) * own[rows]
        return terms[:, None], entries[rows], is_free[rows] * across / sd[rows]

    yield first + effects, entries, is_free * own
    terms = first + len(factor) + np.arange(len(layout.pairs[0]))
    for rows, others in (layout.pairs, layout.pairs[::-1]):
        yield of_products(terms, rows, unit[others[:, None], used[rows]])
    if not rank:
        return
    rows, columns = layout.reporting.loadings
    terms, anchors = len(layout.names) - len(rows) + np.arange(len(rows)), layout.reporting.anchors
    turn = layout.turn(unit, anchors)
    yield of_products(terms, rows, np.pad(turn.T, ((0, 0), (0, 1)))[columns])
    if layout.pivots:
        # The turn moves too, so as to keep the anchors' loadings triangular.
        loadings, index = unit[:, :rank] @ turn, np.arange(rank)
        pairs = np.repeat(index, rank), np.tile(index, rank)
        moves = of_products(index, anchors[pairs[0]], np.pad(turn.T, ((0, 0), (0, 1)))[pairs[1]])[2]
        spin = np.einsum("ia,ajk->akij", np.linalg.pinv(loadings[anchors]), moves.reshape(rank, rank, -1))
        spin = np.triu(spin, 1).reshape(-1, rank, rank)
        yield terms[:, None], entries[anchors].ravel(), (loadings @ (spin.mT - spin))[:, rows, columns].T
