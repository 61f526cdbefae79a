"""Each subject's eigenvalues and eigenvectors, with subjects along the last axis."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jmjax.kernels.arrays import Array, diagonal, identity, transpose
from jmjax.runtime.devices import placement

LARGEST_ROTATED = 8
MAX_SWEEPS = 12


def eigh(
    matrix: Float[Array, "n n subject"],
) -> tuple[Float[Array, "n subject"], Float[Array, "n n subject"]]:
    """Rising eigenvalues, and their vectors as columns."""
    if len(matrix) <= LARGEST_ROTATED:
        return _in_order(*_by_rotations(matrix))
    stacked = jnp.moveaxis(matrix, -1, 0)
    # On a CPU, JAX hands a batch of matrices to XLA's threads and waits. With a kernel running on each of
    # those threads, it waits for ever.
    values, vectors = (
        jax.lax.map(jnp.linalg.eigh, stacked) if placement().on_cpu else jnp.linalg.eigh(stacked)
    )
    return values.T, jnp.moveaxis(vectors, 0, -1)


def _by_rotations(
    matrix: Float[Array, "n n subject"],
) -> tuple[Float[Array, "n subject"], Float[Array, "n n subject"]]:
    """Jacobi's method, which is elementwise in the subjects. Each round turns disjoint pairs of axes."""
    size, limits = len(matrix), jnp.finfo(matrix.dtype)
    axis = np.arange(size)

    def unfinished(state: tuple[Array, ...]) -> Array:
        matrix, _, count = state
        left, scale = abs(matrix * (1 - identity(size))).max((0, 1)), abs(matrix).max((0, 1))
        return (left > 10 * limits.eps * scale).any() & (count < MAX_SWEEPS * size)

    def turn(state: tuple[Array, ...]) -> tuple[Array, ...]:
        matrix, vectors, count = state
        partner = (count - axis) % size
        paired = (partner[:, None] == axis)[..., None] * (1 - identity(size))
        between, values = ((matrix + transpose(matrix)) * paired).sum(1), diagonal(matrix)
        gap = values[partner] - values
        side = jnp.sign(jnp.where(gap == 0, (partner - axis)[:, None], gap))
        tangent = side * between / (abs(gap) + jnp.hypot(gap, between) + limits.tiny)
        cosine = jax.lax.rsqrt(1 + tangent**2)

        def turned(columns: Array) -> Array:
            return cosine * (columns - tangent * columns[:, partner])

        return turned(transpose(turned(matrix))), turned(vectors), count + 1

    first = matrix, jnp.broadcast_to(identity(size), matrix.shape).astype(matrix.dtype), 0
    matrix, vectors, _ = jax.lax.while_loop(unfinished, turn, first)
    return diagonal(matrix), vectors


def _in_order(
    values: Float[Array, "n subject"], vectors: Float[Array, "n n subject"]
) -> tuple[Float[Array, "n subject"], Float[Array, "n n subject"]]:
    """By counting, since a sort would be a call out of the kernel."""
    earlier = np.tri(len(values), k=-1, dtype=bool)[..., None]
    place = jnp.where(earlier, values <= values[:, None], values < values[:, None]).sum(1)
    moves = place[:, None] == np.arange(len(values))[:, None]
    return (values[:, None] * moves).sum(0), (vectors[:, :, None] * moves).sum(1)
