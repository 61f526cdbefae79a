"""A subject's random effects where some of them are their centre's, and that centre has been fitted."""

from __future__ import annotations

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jmjax.kernels.arrays import Array
from jmjax.kernels.latent import Component, DenseCovariance
from jmjax.kernels.parameters import Parameters
from jmjax.kernels.terms import GaussianFactor


class OwnCovariance(DenseCovariance):
    """`matrix`, plus each subject's `own`."""

    own: Float[Array, "b b subject"]

    def times(self, vectors: Float[Array, "k b subject"]) -> Float[Array, "k b subject"]:
        return super().times(vectors) + (vectors[:, None] * self.own).sum(2)

    def marginal(self, factor: GaussianFactor) -> Float[Array, "row row subject"]:
        def observed(rows: Float[Array, "k b subject"]) -> Float[Array, "row k subject"]:
            return factor.observe(rows).reshape(len(rows), -1, rows.shape[-1]).swapaxes(0, 1)

        return super().marginal(factor) + observed(observed(self.own))


class KnownCentres(eqx.Module):
    """All is zero for a subject of a new centre, whose effects then keep their prior."""

    # Where the centre's effects begin in `b`.
    first: int = eqx.field(static=True)
    # The mean is linear in the coefficients, the last of which is 1.
    weights: Float[Array, "effect coefficient subject"]
    covariance: Float[Array, "effect effect subject"]
    known: Float[Array, " subject"]

    def take(self, lanes: Int[Array, " subject"]) -> "KnownCentres":
        return jax.tree.map(lambda leaf: leaf[..., lanes], self)

    def component(self, parameters: Parameters, mean: Float[Array, "b subject"]) -> Component:
        size, count = len(mean), len(self.weights)
        around = (self.first, size - self.first - count)
        own = slice(self.first, self.first + count)
        shift = (self.weights * parameters.with_unit[:, None]).sum(1)
        spread = self.covariance + (1 - self.known) * parameters.covariance[own, own, None]
        others = parameters.covariance * (1 - np.pad(np.ones(count), around))
        covariance = OwnCovariance(others, jnp.pad(spread, (around, around, (0, 0))))
        return Component(0.0, mean + jnp.pad(shift, (around, (0, 0))), covariance)
