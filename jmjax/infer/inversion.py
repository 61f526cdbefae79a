"""Inverses of positive definite matrices whose rows differ in unit."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float

from jmjax.kernels.arrays import Array

# From this size, matrices go to LAPACK's own routines for triangles, which repay importing SciPy's.
LARGE = 600
SLAB = 256


def inverse_root(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    norms = np.sqrt(np.diag(matrix))
    unit = matrix / norms / norms[:, None] + 1e-13 * np.eye(len(matrix))
    return np.linalg.inv(np.linalg.cholesky(unit)).T / norms[:, None]


def inverse(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    root = inverse_root(matrix)
    return root @ root.T


def cholesky(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    if len(matrix) < LARGE:
        return np.linalg.cholesky(matrix)
    from scipy import linalg

    return linalg.cholesky(matrix.T, check_finite=False).T


def invert_in_place(matrix: Float[Array, "n n"]) -> Float[Array, "n n"] | None:
    """For a large matrix, which it uses up. None unless it is positive definite."""
    from scipy.linalg import lapack

    factor, failed = lapack.dpotrf(matrix.T, clean=False, overwrite_a=True)
    if failed:
        return None
    lower = lapack.dpotri(factor, overwrite_c=True)[0].T
    for first in range(0, len(lower), SLAB):
        own = slice(first, first + SLAB)
        lower[own, own] = np.tril(lower[own, own]) + np.tril(lower[own, own], -1).T
        lower[own, own.stop :] = lower[own.stop :, own].T
    return lower
