"""The weights of a truncated Dirichlet process (Ishwaran and Zarepour 2002)."""

from __future__ import annotations

from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Float

from jmjax.kernels.arrays import Array

CONCENTRATION = 1.0


class DirichletOdds(eqx.Module):
    """Of the log odds of each component against the last. It stands in for a NumPyro distribution."""

    components: int = eqx.field(static=True)
    batch_shape: ClassVar[tuple[int, ...]] = ()

    def log_prob(self, odds: Float[Array, " component-1"]) -> Float[Array, ""]:
        return CONCENTRATION * jax.nn.log_softmax(jnp.append(odds, 0.0)).mean()

    def sample(self, key: Array, shape: tuple[int, ...]) -> Float[Array, "*draw component-1"]:
        logs = jax.random.loggamma(key, CONCENTRATION / self.components, (*shape, self.components))
        return logs[..., :-1] - logs[..., -1:]
