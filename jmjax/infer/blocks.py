"""Square block-diagonal matrices, whose products cost what their blocks do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Float

from jmjax.kernels.arrays import Array

# Neighbouring blocks are multiplied as one matrix, up to this size. A small model is thus one product.
PANEL = 128


def _spans(blocks: Sequence[Array]) -> list[slice]:
    first = 0
    return [slice(first, first := first + len(block)) for block in blocks]


def _joined(blocks: Sequence[Array]) -> Float[Array, "n n"]:
    whole = np.zeros((sum(map(len, blocks)),) * 2)
    for span, block in zip(_spans(blocks), blocks, strict=True):
        whole[span, span] = block
    return whole


@dataclass(frozen=True, eq=False)
class BlockDiagonal:
    blocks: Sequence[Float[Array, "own own"]]
    # So that NumPy leaves `array @ self` to this class.
    __array_ufunc__ = None

    @cached_property
    def spans(self) -> list[slice]:
        return _spans(self.blocks)

    @cached_property
    def _panels(self) -> list[tuple[slice, Array]]:
        groups: list[list[Array]] = [[]]
        for block in self.blocks:
            if groups[-1] and sum(map(len, groups[-1])) + len(block) > PANEL:
                groups.append([])
            groups[-1].append(block)
        panels = [_joined(group) for group in groups]
        return list(zip(_spans(panels), panels, strict=True))

    @cached_property
    def T(self) -> "BlockDiagonal":
        return BlockDiagonal([panel.T for _, panel in self._panels])

    @cached_property
    def sizes(self) -> Float[Array, " n"]:
        """The length of each row."""
        return np.concatenate([np.linalg.norm(panel, axis=1) for _, panel in self._panels])

    @cached_property
    def sizes_given_rest(self) -> Float[Array, " n"]:
        """Where `sizes` are standard deviations, each one's given all the others."""
        return np.concatenate([1 / np.linalg.norm(np.linalg.inv(block), axis=0) for block in self.blocks])

    def dense(self) -> Float[Array, "n n"]:
        return _joined(self.blocks)

    def within(self, chosen: Sequence[int]) -> Float[Array, "chosen chosen"]:
        """For positions that are all in one block."""
        span, panel = next(pair for pair in self._panels if chosen[0] < pair[0].stop)
        return panel[np.ix_(*[np.subtract(chosen, span.start)] * 2)]

    def __matmul__(self, other: Float[Array, "n *m"]) -> Float[Array, "n *m"]:
        if len(self._panels) == 1:
            return self._panels[0][1] @ other
        product = np.empty(other.shape)
        for span, panel in self._panels:
            np.matmul(panel, other[span], out=product[span])
        return product

    def __rmatmul__(self, other: Float[Array, "*m n"]) -> Float[Array, "*m n"]:
        if len(self._panels) == 1:
            return other @ self._panels[0][1]
        return np.concatenate([other[..., span] @ panel for span, panel in self._panels], -1)

    def around(self, symmetric: Float[Array, "n n"]) -> Float[Array, "n n"]:
        """`self @ symmetric @ self.T`."""
        product = self @ symmetric
        for span, panel in self._panels:
            product[span.start :, span] = product[span.start :, span] @ panel.T
            product[span, span.stop :] = product[span.stop :, span].T
        return product

    def add_to(self, matrix: Float[Array, "n n"]) -> None:
        for span, panel in self._panels:
            matrix[span, span] += panel

    def map(self, function: Callable[..., Array], *others: "BlockDiagonal") -> "BlockDiagonal":
        return BlockDiagonal([*map(function, self.blocks, *(other.blocks for other in others))])

    def scaled(self, rows: Float[Array, " n"]) -> "BlockDiagonal":
        return BlockDiagonal(
            [rows[s, None] * block for s, block in zip(self.spans, self.blocks, strict=True)]
        )

    def through(self, linear: Callable[[Array], Array]) -> "BlockDiagonal":
        """The image of each column under a map that keeps to the blocks, so one call serves all of them."""
        packed = np.zeros((self.spans[-1].stop, max(map(len, self.blocks))))
        for span, block in zip(self.spans, self.blocks, strict=True):
            packed[span, : len(block)] = block
        images = np.array([linear(column) for column in packed.T]).T
        return BlockDiagonal([images[span, : span.stop - span.start] for span in self.spans])
