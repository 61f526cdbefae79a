"""Gaussian markers whose errors are not independent with one variance, as an exact factor on `b`.

A Kalman filter whitens each subject's rows, in time linear in their number. What it filters is an orthonormal
basis of the random effects' columns, so the cross-products are well conditioned however few the visits.
"""

from __future__ import annotations

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jmjax.kernels.arrays import Array, cholesky, diagonal, identity, matvec, transpose
from jmjax.kernels.filtering import Errors, Row, State, Timing, noise_sd
from jmjax.kernels.markers import picked
from jmjax.kernels.special import is_single
from jmjax.kernels.terms import GaussianFactor


class SeriesData(eqx.Module):
    """Each row has its own marker's columns: `directions @ root` for the random effects, and
    `directions @ between + rest` for the fixed ones, of which the last is the response."""

    timing: Timing
    directions: Float[Array, "effect row subject"]
    rest: Float[Array, "column row subject"]
    root: Float[Array, "marker effect effect subject"]
    between: Float[Array, "marker effect column subject"]
    # Of `sigma`, with its offset last.
    spread: Float[Array, "spread row subject"]


class SeriesMarkers(eqx.Module):
    """One group of markers. Groups of one form are stacked along a leading axis of every array."""

    errors: Errors
    # These give minus each column's coefficient, and 1 for the response.
    weights: Float[Array, "factor marker column coefficient"]
    spread_weights: Float[Array, "factor marker spread coefficient"]
    folded: Float[Array, " marker"]
    selection: Float[Array, "marker effect b"]
    loadings: Float[Array, "marker effect coefficient"] | None

    def factor(self, coefficients: Float[Array, " coefficient"], data: SeriesData) -> GaussianFactor:
        each = jax.vmap(lambda group, own: group._block(coefficients, own))
        selection, root, residual, constant = each(self, data)
        return GaussianFactor(selection, root, residual, jnp.ones(len(root)), constant.sum(0))

    def _block(self, coefficients: Array, data: SeriesData) -> tuple[Array, Array, Array, Array]:
        weights, marker = picked(self.weights, coefficients), data.timing.marker
        size, subjects = len(marker) * len(data.directions), marker.shape[-1]

        def by_row(columns: Array, weights: Array) -> Array:
            return (jnp.tensordot(weights.T, marker, 1) * columns).sum(0)

        spread = by_row(data.spread, picked(self.spread_weights, coefficients))
        sigma = noise_sd(spread, jnp.tensordot(self.folded, marker, 1))
        directions = (marker[:, None] * data.directions).reshape(size, *sigma.shape)
        values = jnp.concatenate([directions, by_row(data.rest, weights)[None]]).swapaxes(0, 1)
        space = self.errors.state_space(coefficients[:, None], data.timing, sigma)

        def step(carried: tuple[State, Array], now: tuple[Row, Array]) -> tuple[tuple[State, Array], Array]:
            (state, products), (row, own) = carried, now
            state, (error, variance, _) = space.observe(space.advance(state, row), row, own)
            return (state, products + error[:, None] * (error / variance)), variance

        first = space.start(size + 1), jnp.zeros((size + 1, size + 1, subjects))
        (_, products), variances = jax.lax.scan(step, first, (space.rows, values))
        deviance = (jnp.log(variances) + np.log(2 * np.pi) * data.timing.observed).sum(0) + products[-1, -1]
        selection = self.selection.reshape(size, self.selection.shape[-1])
        if size == 0:
            return selection, products[:0, :0], products[0, :0], -deviance / 2

        # A subject with few visits has directions that are zero.
        absent = (directions**2).sum(1) == 0
        precision = products[:-1, :-1] + identity(size) * absent
        lower, inverse = cholesky(precision, (1e-6 if is_single(precision) else 1e-13) * diagonal(precision))
        pulled, root = matvec(inverse, products[:-1, -1]), data.root
        if self.loadings is not None:
            root = root * (self.loadings @ coefficients)[:, None, :, None]
        upper = transpose(lower)
        fitted = (data.between * weights[:, None, :, None]).sum(2).reshape(size, subjects)
        root = (upper.reshape(size, len(marker), -1, 1, subjects) * root).sum(2).reshape(upper.shape)
        return selection, root, matvec(upper, fitted) + pulled, ((pulled**2).sum(0) - deviance) / 2
