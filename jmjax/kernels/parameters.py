"""What the kernels are given in place of a model's reported terms."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Float

from jmjax.kernels.arrays import Array


class Parameters(NamedTuple):
    """Every part's coefficients in one vector, and the covariance of the random effects."""

    coefficients: Float[Array, " coefficient-1"]
    covariance: Float[Array, "b b"]

    @property
    def with_unit(self) -> Float[Array, " coefficient"]:
        """The final 1 is the coefficient of offsets and responses."""
        return jnp.append(self.coefficients, 1.0)
