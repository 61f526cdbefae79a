"""Markers of one family, stacked and padded so that twenty compile like one.

Coefficients and random effects are picked out by 0/1 matrices: the gradient of an index is a
scatter, which is slow to compile.
"""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jmjax.kernels.arrays import Array
from jmjax.kernels.families import NumericalFamily
from jmjax.kernels.terms import GaussianFactor, NumericalTerm, RowDensity


class GaussianData(eqx.Module):
    """Each subject's visits, rotated so that only `effect` rows involve the random effects.

    The last column is the response. `within` is what the random effects cannot explain, on the few
    columns that have any such part, so neither size nor cost grows with the number of visits.
    """

    root: Float[Array, "marker effect effect subject"]
    between: Float[Array, "marker effect column subject"]
    within: Float[Array, "marker varying varying subject"]
    count: Float[Array, "marker subject"]


class GaussianMarkers(eqx.Module):
    # Applied to the coefficients, these give minus each column's coefficient and 1 for the response.
    between_weights: Float[Array, "marker column coefficient"]
    within_weights: Float[Array, "marker varying coefficient"]
    log_sigma: Float[Array, "marker coefficient"]
    selection: Float[Array, "marker effect b"]

    def factor(self, coefficients: Float[Array, " coefficient"], data: GaussianData) -> GaussianFactor:
        def residuals(rows: Array, weights: Array) -> Array:
            return (rows * (weights @ coefficients)[:, None, :, None]).sum(2)

        log_noise = 2 * self.log_sigma @ coefficients
        squares = (residuals(data.within, self.within_weights) ** 2).sum(1)
        deviance = (
            squares * jnp.exp(-log_noise)[:, None]
            + (data.count - data.root.shape[1]) * log_noise[:, None]
            + data.count * np.log(2 * np.pi)
        )
        residual = residuals(data.between, self.between_weights)
        return GaussianFactor(self.selection, data.root, residual, jnp.exp(log_noise), -deviance.sum(0) / 2)


class VisitData(eqx.Module):
    """The last fixed column is the offset."""

    fixed: Float[Array, "marker column visit subject"]
    random: Float[Array, "marker effect visit subject"]
    response: Float[Array, "marker visit subject"]
    observed: Float[Array, "marker visit subject"]
    constant: Float[Array, " subject"]


class VisitDensity(RowDensity):
    family: NumericalFamily
    response: Float[Array, "row subject"]
    observed: Float[Array, "row subject"]

    def __call__(self, predictor: Float[Array, "*node row subject"]) -> Float[Array, "*node row subject"]:
        return self.observed * self.family.log_kernel(self.response, predictor)


class NumericalMarkers(eqx.Module):
    family: NumericalFamily
    weights: Float[Array, "marker column coefficient"]
    selection: Float[Array, "marker effect u"]

    def term(self, coefficients: Float[Array, " coefficient"], data: VisitData) -> NumericalTerm:
        offset = (data.fixed * (self.weights @ coefficients)[..., None, None]).sum(1)
        loading = jnp.einsum("meu,mevs->umvs", self.selection, data.random)
        rows = (offset.shape[0] * offset.shape[1], offset.shape[2])
        density = VisitDensity(self.family, data.response.reshape(rows), data.observed.reshape(rows))
        return NumericalTerm(offset.reshape(rows), loading.reshape(len(loading), *rows), density)
