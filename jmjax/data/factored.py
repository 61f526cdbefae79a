"""A wide `covariance="factor"` as its kernel takes it: the loadings, beside each effect's own variance."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jmjax.data.layout import Layout
from jmjax.kernels.arrays import Array, namespace
from jmjax.kernels.parameters import Parameters

# With fewer effects, the whole covariance is as quick as any way around it.
MANY_EFFECTS = 24
# The subjects in a chunk on a CPU. None has a square matrix of all the effects.
FACTORED_WIDTH = 64


def has_many_effects(count: int) -> bool:
    return count >= MANY_EFFECTS


def factored(coefficients: Float[Array, " coefficient"], factor: Float[Array, "b rank+b"]) -> Parameters:
    xp, rank = namespace(factor), factor.shape[1] - len(factor)
    return Parameters(coefficients, xp.column_stack([factor[:, :rank], xp.diagonal(factor, rank) ** 2]))


@dataclass(frozen=True)
class Factored:
    """It stands in for the layout's own `parameters` and `pull`."""

    layout: Layout

    def parameters(self, free: Float[Array, " free"]) -> Parameters:
        return factored(free[: len(self.layout.coefficients)], self.layout.factor(free))

    def pull(
        self, free: Float[Array, " free"], in_coefficients: Array, in_covariance: Float[Array, "b rank+1"]
    ) -> Float[Array, " free"]:
        in_own = np.diag(2 * np.diagonal(self.layout.factor(free), self.layout.rank) * in_covariance[:, -1])
        return np.concatenate([in_coefficients, np.hstack([in_covariance[:, :-1], in_own])[self.layout.mask]])
