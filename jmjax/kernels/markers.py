"""Markers of one form, stacked and padded so that twenty compile like one.

Coefficients and random effects are picked out by 0/1 matrices: the gradient of an index is a
scatter, which is slow to compile.
"""

import functools
import operator

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jmjax.kernels.arrays import Array, sum_rows
from jmjax.kernels.families import Family
from jmjax.kernels.terms import CoupledTerm, Density, GaussianFactor, NumericalTerm, RowDensity, Term


def picked(
    picks: Float[Array, "factor *shape coefficient"], coefficients: Float[Array, " coefficient"]
) -> Float[Array, "*shape"]:
    """A coefficient, times a loading if there is a second factor."""
    return functools.reduce(operator.mul, [each @ coefficients for each in picks])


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
    # These give minus each column's coefficient, and 1 for the response.
    between_weights: Float[Array, "factor marker column coefficient"]
    within_weights: Float[Array, "factor marker varying coefficient"]
    log_sigma: Float[Array, "marker coefficient"]
    selection: Float[Array, "marker effect b"]
    loadings: Float[Array, "marker effect coefficient"] | None

    def factor(self, coefficients: Float[Array, " coefficient"], data: GaussianData) -> GaussianFactor:
        def residuals(rows: Array, weights: Array) -> Array:
            return (rows * picked(weights, coefficients)[:, None, :, None]).sum(2)

        log_noise = 2 * self.log_sigma @ coefficients
        squares = (residuals(data.within, self.within_weights) ** 2).sum(1)
        deviance = (
            squares * jnp.exp(-log_noise)[:, None]
            + (data.count - data.root.shape[1]) * log_noise[:, None]
            + data.count * np.log(2 * np.pi)
        )
        residual, root = residuals(data.between, self.between_weights), data.root
        if self.loadings is not None:
            root = root * (self.loadings @ coefficients)[:, None, :, None]
        return GaussianFactor(self.selection, root, residual, jnp.exp(log_noise), -deviance.sum(0) / 2)


class SumData(eqx.Module):
    """The last fixed column is the offset."""

    fixed: Float[Array, "marker column visit subject"]
    random: Float[Array, "marker effect visit subject"]


class VisitData(eqx.Module):
    # None for a parameter that is a constant.
    sums: tuple[SumData | None, ...]
    response: Float[Array, "marker visit subject"]
    observed: Float[Array, "marker visit subject"]
    constant: Float[Array, " subject"]


class Predictors(eqx.Module):
    """One parameter's predictor at each visit, as a function of `u`."""

    offset: Float[Array, "marker #visit subject"]
    loading: Float[Array, "u marker visit subject"] | None

    def __call__(self, u: Float[Array, "u #subject"]) -> Float[Array, "marker #visit subject"]:
        return self.offset if self.loading is None else self.offset + (self.loading * u[:, None, None]).sum(0)


class StackedSum(eqx.Module):
    weights: Float[Array, "factor marker column coefficient"]
    selection: Float[Array, "marker effect u"]
    loadings: Float[Array, "marker effect coefficient"] | None

    def at(
        self, coefficients: Float[Array, " coefficient"], data: SumData | None, subjects: int
    ) -> Predictors:
        weights = picked(self.weights, coefficients)
        if data is None:
            return Predictors(weights[:, :1, None] * jnp.ones(subjects), None)
        offset, random = (data.fixed * weights[..., None, None]).sum(1), data.random
        if self.loadings is not None:
            random = random * (self.loadings @ coefficients)[..., None, None]
        return Predictors(
            offset, jnp.einsum("meu,mevs->umvs", self.selection, random) if random.size else None
        )


class Measurements(eqx.Module):
    family: Family
    response: Float[Array, "marker visit subject"]
    observed: Float[Array, "marker visit subject"]

    def __call__(self, *predictors: Array) -> Float[Array, "*node row subject"]:
        each = self.observed * self.family.log_kernel(self.response, *predictors)
        return each.reshape(*each.shape[:-3], -1, each.shape[-1])


class VisitDensity(RowDensity):
    """Only the location has random effects."""

    measurements: Measurements
    others: tuple[Float[Array, "marker #visit subject"], ...]

    @property
    def concave(self) -> bool:
        return self.measurements.family.log_concave

    def __call__(self, predictor: Float[Array, "*node row subject"]) -> Float[Array, "*node row subject"]:
        shape = (*predictor.shape[:-2], *self.measurements.response.shape)
        return self.measurements(predictor.reshape(shape), *self.others)


class CoupledVisits(Density):
    measurements: Measurements
    predictors: tuple[Predictors, ...]

    def log_density(self, u: Float[Array, "u #subject"]) -> Float[Array, " subject"]:
        return sum_rows(self.measurements(*(each(u) for each in self.predictors)))


class NumericalMarkers(eqx.Module):
    family: Family
    sums: tuple[StackedSum, ...]

    def term(self, coefficients: Float[Array, " coefficient"], data: VisitData) -> Term:
        measurements, subjects = Measurements(self.family, data.response, data.observed), len(data.constant)
        location, *others = (
            s.at(coefficients, d, subjects) for s, d in zip(self.sums, data.sums, strict=True)
        )
        if any(each.loading is not None for each in others):
            return CoupledTerm(CoupledVisits(measurements, (location, *others)))
        offset, size = location.offset.reshape(-1, subjects), self.sums[0].selection.shape[-1]
        loading = jnp.zeros((size, *offset.shape)) if location.loading is None else location.loading
        density = VisitDensity(measurements, tuple(each.offset for each in others))
        return NumericalTerm(offset, loading.reshape(size, *offset.shape), density)
