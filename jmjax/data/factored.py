"""A wide `covariance="factor"` as its kernel takes it: the loadings, beside each effect's own variance."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jmjax.data.layout import Layout
from jmjax.kernels.arrays import Array
from jmjax.kernels.parameters import Parameters

# With fewer effects, the whole covariance is as quick.
FACTORED_FROM = 24
# The subjects in a chunk on a CPU. None has a square matrix of all the effects.
FACTORED_WIDTH = 64


@dataclass(frozen=True)
class Factored:
    """It stands in for the layout's own `parameters` and `pull`."""

    layout: Layout

    def _split(self, free: Float[Array, " free"]) -> tuple[Float[Array, "b rank"], Float[Array, " b"]]:
        factor, rank = self.layout.factor(free), self.layout.rank
        return factor[:, :rank], np.diagonal(factor, rank)

    def parameters(self, free: Float[Array, " free"]) -> Parameters:
        loadings, own = self._split(free)
        return Parameters(free[: len(self.layout.coefficients)], np.column_stack([loadings, own**2]))

    def pull(
        self, free: Float[Array, " free"], in_coefficients: Array, in_covariance: Float[Array, "b rank+1"]
    ) -> Float[Array, " free"]:
        in_own = np.diag(2 * self._split(free)[1] * in_covariance[:, -1])
        return np.concatenate([in_coefficients, np.hstack([in_covariance[:, :-1], in_own])[self.layout.mask]])
