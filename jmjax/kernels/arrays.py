"""Array vocabulary, and small linear algebra with subjects along the last axis.

A subject's matrices are a few rows across. With subjects last, every step is elementwise over a
long contiguous axis, which vectorises on a CPU and coalesces on a GPU; LAPACK on one small matrix
after another is an order of magnitude slower.
"""

from __future__ import annotations

from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jmjax.runtime.devices import placement
from jmjax.runtime.fusing import in_one_piece

# NumPy on the host or JAX in a kernel: designs and parameter maps run on both.
Array: TypeAlias = Any

SWEEP_BLOCK = 4
LARGEST_SWEPT, LARGEST_HALF = 48, 25
# With no more columns than this, a piece of its own costs a product more to compile than it saves.
FEW_COLUMNS = 2
# From this version, a loop that holds several sums is not vectorised.
SUMS_APART = jax.__version_info__ >= (0, 12)


class HostModule(eqx.Module):
    """For modules that NumPy code calls often. Equinox wraps a method at every look-up, which is slow."""

    __getattribute__ = object.__getattribute__


def namespace(*arrays: Array) -> Any:
    """`jax.numpy` if any argument is a JAX array or tracer, else `numpy`."""
    for array in arrays:
        if type(array) is not np.ndarray and isinstance(array, jax.Array):
            return jnp
    return np


def matmul(
    left: Float[Array, "i k subject"], right: Float[Array, "k j subject"]
) -> Float[Array, "i j subject"]:
    return (left[:, :, None] * right[None]).sum(1)


def matvec(
    matrix: Float[Array, "i k subject"], vector: Float[Array, "k subject"]
) -> Float[Array, "i subject"]:
    return (matrix * vector).sum(1)


def _group(rows: int) -> int:
    return max(size for size in range(1, 9) if rows % size == 0) if rows > 12 else 1


def sum_rows(values: Float[Array, "*leading row subject"]) -> Float[Array, "*leading subject"]:
    """XLA's CPU backend vectorises a sum across subjects only if it is short, so this goes in stages."""
    *leading, rows, subjects = values.shape
    group = _group(rows)
    if group == 1:
        return _stage(values) if SUMS_APART and leading and rows > 4 and subjects > 8 else values.sum(-2)
    groups = values.reshape(*leading, rows // group, group, subjects)
    # For one vector of subjects, a piece costs more to call than it saves.
    return sum_rows(_stage(groups) if subjects > 8 else groups.sum(-2))


# A piece of its own, or the stages would be merged again.
_stage = jax.custom_jvp(in_one_piece(lambda groups: groups.sum(-2)))
_stage.defjvps(lambda change, *_: change.sum(-2))


def repeated(values: Array, axis: int, count: int) -> Array:
    """Along an axis of length one, in a piece of its own, so that a gradient sums along it separately."""
    shape = (*values.shape[:axis], count, *values.shape[axis:][1:])
    return (
        values if shape == values.shape else in_one_piece(lambda each: jnp.broadcast_to(each, shape))(values)
    )


# In a piece of its own, since XLA may otherwise work out a factor again for each entry of the product.
matmul_apart = in_one_piece(matmul)


@jax.custom_jvp
def gram(
    columns: Float[Array, "n row subject"], weights: Float[Array, "row subject"]
) -> Float[Array, "n n subject"]:
    """`columns @ diag(weights) @ columns'`. Each row's products are summed as they are made."""
    size, rows, subjects = columns.shape
    group = _group(rows)
    if size <= FEW_COLUMNS:
        return sum_rows(columns[:, None] * columns * weights)
    left, right = (
        x.reshape(size, -1, group if group > 1 else rows, subjects) for x in (columns * weights, columns)
    )
    return sum_rows(_products(left, right))


_products = in_one_piece(lambda left, right: (left[:, None] * right).sum(-2))


@gram.defjvp
def _gram_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    (columns, weights), (d_columns, d_weights) = primals, tangents
    half = ((d_columns * weights + columns * d_weights / 2)[:, None] * columns).sum(-2)
    return gram(*primals), half + transpose(half)


@jax.custom_jvp
def combine(
    columns: Float[Array, "n row subject"], weights: Float[Array, "n k subject"]
) -> Float[Array, "k row subject"]:
    """`weights' @ columns`. Its gradient in the weights is a sum over rows, which is staged."""
    return (columns[:, None] * weights[:, :, None]).sum(0)


_combine_groups = in_one_piece(lambda groups, weights: (groups[:, None] * weights[..., None, :]).sum(0))


@combine.defjvp
def _combine_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    (columns, weights), (d_columns, d_weights) = primals, tangents
    size, rows, subjects = columns.shape
    plain, group = combine.fun, _group(rows)
    if size <= FEW_COLUMNS or group == 1:
        return combine(*primals), plain(d_columns, weights) + plain(columns, d_weights)
    repeated = jnp.repeat(d_weights[:, :, None], rows // group, 2)
    moved = _combine_groups(columns.reshape(size, -1, group, subjects), repeated)
    return combine(*primals), plain(d_columns, weights) + moved.reshape(-1, rows, subjects)


def transpose(matrix: Float[Array, "i j subject"]) -> Float[Array, "j i subject"]:
    return matrix.swapaxes(0, 1)


def identity(size: int) -> Float[Array, "size size 1"]:
    return np.eye(size)[..., None]


def diagonal(matrix: Float[Array, "n n subject"]) -> Float[Array, "n subject"]:
    return (matrix * identity(len(matrix))).sum(1)


def sweep(
    matrix: Float[Array, "n n subject"], floor: Float[Array, "n subject"] | None = None
) -> tuple[Float[Array, "n n subject"], Float[Array, "n n subject"]]:
    """Invert a positive definite matrix by Gauss-Jordan sweeps, with each pivot positive and over `floor`.

    Also returns each pivot's row as it stood when swept. With `matrix = U D U'` and `U` unit lower
    triangular, those rows hold `D U'` from the diagonal on, and `-inverse(U)` before it.
    """
    position = np.arange(len(matrix))[:, None]

    def step(swept: Array, k: Array) -> tuple[Array, Array]:
        row, here = swept[k], position == k
        pivot = row[k] if floor is None else jnp.maximum(abs(row[k]), floor[k])
        edge = jnp.where(here, -1.0, row)
        rest = jnp.where(here[:, None] | here, 0.0, swept)
        return rest - edge[:, None] * (edge / pivot), jnp.where(here, pivot, row)

    # On an accelerator each turn of a loop is launched apart, and a few steps written out can be fused.
    fused = len(matrix) <= SWEEP_BLOCK and placement().accelerated
    swept, rows = jax.lax.scan(step, matrix, np.arange(len(matrix), dtype=np.uint32), unroll=fused)
    return -swept, rows


@jax.custom_jvp
def cholesky(
    matrix: Float[Array, "n n subject"], floor: Float[Array, "n subject"] | None = None
) -> tuple[Float[Array, "n n subject"], Float[Array, "n n subject"]]:
    """The lower Cholesky factor and its inverse. `floor` keeps both finite for a singular matrix."""
    _, rows = sweep(matrix, floor)
    scale = jax.lax.rsqrt(diagonal(rows))[:, None]
    before = np.tri(len(matrix), k=-1, dtype=bool)[..., None]
    return (
        transpose(jnp.where(before, 0.0, rows) * scale),
        jnp.where(before, -rows, identity(len(matrix))) * scale,
    )


@cholesky.defjvp
def _cholesky_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Any, Any]:
    factor, inverse = cholesky(*primals)
    size = len(factor)
    half_lower = np.tri(size)[..., None] - identity(size) / 2
    relative = matmul(matmul(inverse, tangents[0]), transpose(inverse)) * half_lower
    return (factor, inverse), (matmul(factor, relative), -matmul(relative, inverse))


def invert(
    matrix: Float[Array, "n n subject"],
) -> tuple[Float[Array, "n n subject"], Float[Array, " subject"]]:
    """The inverse and log determinant. A large matrix is swept in blocks, to pass over it less often."""
    size = len(matrix)
    if size <= 2 * SWEEP_BLOCK:
        inverse, rows = sweep(matrix)
        return inverse, jnp.log(diagonal(rows)).sum(0)
    if size > LARGEST_SWEPT:
        inverse, log_determinant = _invert_by_halves(jnp.moveaxis(matrix, -1, 0))
        return jnp.moveaxis(inverse, 0, -1), log_determinant
    blocks = -(-size // SWEEP_BLOCK)
    width = -(-size // blocks)
    position = np.arange(blocks * width)
    padded = (
        jnp.pad(matrix, [(0, len(position) - size)] * 2 + [(0, 0)]) + np.diag(position >= size)[..., None]
    )

    def step(swept: Array, first: Array) -> tuple[Array, Array]:
        rows = jax.lax.dynamic_slice_in_dim(swept, first, width)
        inverse, log_determinant = invert(jax.lax.dynamic_slice_in_dim(rows, first, width, axis=1))
        here = 1.0 * (position == first + np.arange(width)[:, None])[..., None]
        keep = 1 - here.sum(0)
        edge = rows * keep - here
        scaled = matmul(inverse, edge)
        update = sum(edge[k, :, None] * scaled[k] for k in range(width))
        return swept * keep[:, None] * keep - update, log_determinant

    swept, log_determinants = jax.lax.scan(step, padded, np.arange(0, len(position), width, dtype=np.uint32))
    return -swept[:size, :size], log_determinants.sum(0)


def _invert_by_halves(
    matrix: Float[Array, "subject n n"],
) -> tuple[Float[Array, "subject n n"], Float[Array, " subject"]]:
    """By Schur complements. At this size a library's matrix products beat sweeps, and LAPACK too."""
    size, half = matrix.shape[-1], matrix.shape[-1] // 2
    if size <= LARGEST_HALF:
        inverse, log_determinant = in_one_piece(invert)(jnp.moveaxis(matrix, 0, -1))
        return jnp.moveaxis(inverse, -1, 0), log_determinant
    first, log_first = _invert_by_halves(matrix[:, :half, :half])
    solved = first @ matrix[:, :half, half:]
    second, log_second = _invert_by_halves(matrix[:, half:, half:] - matrix[:, half:, :half] @ solved)
    corner = -solved @ second
    return jnp.block([[first - corner @ solved.mT, corner], [corner.mT, second]]), log_first + log_second


def _solve(matrix: Array, vectors: Array) -> tuple[Array, Array, tuple[Array, Array]]:
    inverse, log_determinant = invert(matrix)
    solved = matmul(vectors, inverse)
    return inverse, solved, (matmul(solved, transpose(vectors)), log_determinant)


@jax.custom_jvp
def inverse_products(
    matrix: Float[Array, "n n subject"], vectors: Float[Array, "k n subject"]
) -> tuple[Float[Array, "k k subject"], Float[Array, " subject"]]:
    """`vectors @ inverse(matrix) @ vectors'` and the log determinant; the derivative reuses the inverse."""
    return _solve(matrix, vectors)[2]


@inverse_products.defjvp
def _inverse_products_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Any, Any]:
    inverse, solved, result = _solve(*primals)
    d_matrix, d_vectors = tangents
    half = matmul(d_vectors - matmul(solved, d_matrix) / 2, transpose(solved))
    return result, (half + transpose(half), (inverse * d_matrix).sum((0, 1)))
