"""Wiring matrices of models with many markers, whose dense products would grow with the markers' square."""

from __future__ import annotations

from typing import TypeAlias

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jmjax.kernels.arrays import Array
from jmjax.runtime.fusing import in_one_piece

# Below this many entries a dense product is as quick, and quicker to compile than a gradient's scatter.
LARGE = 2**12
# A piece of its own, because on a CPU its gradient is a loop over the positions.
_take = in_one_piece(lambda values, position: values.at[position].get(mode="promise_in_bounds"))


class Sparse(eqx.Module):
    """A few entries of each row. Like an array, it takes `* weights` and `@ values` along its columns."""

    position: Int[Array, "*row entry"]
    entries: Float[Array, "*row entry"]

    @classmethod
    def of(cls, matrix: Float[Array, "*row column"]) -> "Sparse":
        most = np.count_nonzero(matrix, -1).max(initial=1)
        position = np.argsort(matrix == 0, -1, kind="stable")[..., :most]
        return cls(position.astype(np.int32), np.take_along_axis(matrix, position, -1))

    def __len__(self) -> int:
        return len(self.position)

    def __mul__(self, weights: Float[Array, " column"]) -> "Sparse":
        return Sparse(self.position, self.entries * _take(weights, self.position))

    def __matmul__(self, values: Float[Array, "column *rest"]) -> Float[Array, "*row_and_rest"]:
        entries = self.entries.reshape(*self.entries.shape, *[1] * (values.ndim - 1))
        return (entries * _take(values, self.position)).sum(self.entries.ndim - 1)


Wiring: TypeAlias = Array | Sparse


def wiring(matrix: Float[Array, "*row column"]) -> Wiring:
    return Sparse.of(matrix) if matrix.size > LARGE else matrix


def dense(matrix: Wiring, columns: int) -> Float[Array, "*row column"]:
    if not isinstance(matrix, Sparse):
        return matrix
    whole = np.zeros((*matrix.position.shape[:-1], columns))
    np.put_along_axis(whole, matrix.position, matrix.entries, -1)
    return whole


def apply(matrix: Wiring, values: Float[Array, "column *rest"]) -> Float[Array, "*row_and_rest"]:
    return matrix @ values if isinstance(matrix, Sparse) else jnp.tensordot(matrix, values, 1)
