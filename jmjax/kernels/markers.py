"""Markers of one form, stacked and padded so that twenty compile like one.

Coefficients and random effects are picked out by 0/1 matrices: the gradient of an index is a
scatter, which is slow to compile. Only large ones are `Sparse`.
"""

from __future__ import annotations

import functools
import operator

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jmjax.kernels.arrays import Array, sum_rows
from jmjax.kernels.families import Family
from jmjax.kernels.nonlinear.serial import SerialVisits, WithProcess
from jmjax.kernels.nonlinear.trees import Located
from jmjax.kernels.nonlinear.visits import CurveTerm, CurveVisits
from jmjax.kernels.sparse import Wiring
from jmjax.kernels.terms import CoupledTerm, Density, GaussianFactor, NumericalTerm, RowDensity, Term


def picked(picks: Wiring, coefficients: Float[Array, " coefficient"]) -> Float[Array, "*shape"]:
    """A coefficient, times a loading if `picks` has a second factor along its first axis."""
    return functools.reduce(operator.mul, picks @ coefficients)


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

        log_noise = 2 * (self.log_sigma @ coefficients)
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
        self, coefficients: Float[Array, " coefficient"], data: SumData | None, ones: Float[Array, " subject"]
    ) -> Predictors:
        weights = picked(self.weights, coefficients)
        if data is None:
            return Predictors(weights[:, :1, None] * ones, None)
        offset, random = (data.fixed * weights[..., None, None]).sum(1), data.random
        if data.fixed.shape[1] == 1:
            # It is all data, and has no gradient to accumulate.
            offset = data.fixed[:, 0]
        if self.loadings is not None:
            random = random * (self.loadings @ coefficients)[..., None, None]
        return Predictors(
            offset, jnp.einsum("meu,mevs->umvs", self.selection, random) if random.size else None
        )


def _as_rows(values: Float[Array, "*node marker visit subject"]) -> Float[Array, "*node row subject"]:
    return values.reshape(*values.shape[:-3], -1, values.shape[-1])


class VisitDensity(RowDensity):
    """Only the location has random effects. It leaves out the part that `Family.split` gives first."""

    family: Family
    observed: Float[Array, "marker visit subject"]
    given: tuple[Float[Array, "marker #visit subject"], ...]

    @property
    def concave(self) -> bool:
        return self.family.log_concave

    def __call__(self, predictor: Float[Array, "*node row subject"]) -> Float[Array, "*node row subject"]:
        location = predictor.reshape(*predictor.shape[:-2], *self.observed.shape)
        return _as_rows(self.observed * self.family.log_varying(location, *self.given))


class CoupledVisits(Density):
    family: Family
    response: Float[Array, "marker visit subject"]
    observed: Float[Array, "marker visit subject"]
    predictors: tuple[Predictors, ...]

    def log_density(self, u: Float[Array, "u #subject"]) -> Float[Array, " subject"]:
        each = self.family.log_kernel(self.response, *(predictor(u) for predictor in self.predictors))
        return sum_rows(_as_rows(self.observed * each))


class NumericalMarkers(eqx.Module):
    family: Family
    sums: tuple[StackedSum, ...]
    located: Located | None = None

    def term(
        self, coefficients: Float[Array, " coefficient"], data: VisitData
    ) -> tuple[Term, Float[Array, " subject"]]:
        """With the rest of the log density, which is the same for any random effects."""
        # Made from data: XLA gives up, with a message, on moving a plain broadcast through a long density.
        ones, size = 1 + 0 * data.constant, self.sums[0].selection.shape[-1]
        location, *others = (s.at(coefficients, d, ones) for s, d in zip(self.sums, data.sums, strict=True))
        if self.located:
            kind: type[CurveVisits] = SerialVisits if isinstance(self.family, WithProcess) else CurveVisits
            visits = kind(self.family, data.response, data.observed, (location, *others), self.located)
            return CurveTerm(visits), data.constant
        if any(each.loading is not None for each in others):
            coupled = CoupledVisits(self.family, data.response, data.observed, (location, *others))
            return CoupledTerm(coupled), data.constant
        steady, *given = self.family.split(data.response, *(each.offset for each in others))
        offset = _as_rows(location.offset)
        loading = jnp.zeros((size, *offset.shape)) if location.loading is None else _as_rows(location.loading)
        term = NumericalTerm(offset, loading, VisitDensity(self.family, data.observed, tuple(given)))
        return term, data.constant + (data.observed * steady).sum((0, 1))
