"""Inverses of positive definite matrices whose rows differ in unit."""

import numpy as np
from jaxtyping import Float

from jmjax.kernels.arrays import Array


def inverse_root(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    norms = np.sqrt(np.diag(matrix))
    unit = matrix / norms / norms[:, None] + 1e-13 * np.eye(len(matrix))
    return np.linalg.inv(np.linalg.cholesky(unit)).T / norms[:, None]


def inverse(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    root = inverse_root(matrix)
    return root @ root.T
