"""Loadings that are sampled as triangular in some effects, but reported as triangular in the first ones.

If the first effects load on the same factor, the reported loadings can turn almost freely, along a ring
that no sampler follows.
"""

from __future__ import annotations

from dataclasses import replace

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Float, Int

from jmjax.data.layout import Layout
from jmjax.data.reporting import Standardised
from jmjax.kernels.arrays import Array


class Anchors(eqx.Module):
    sampled: Int[Array, " rank"]
    reported: Int[Array, " rank"]
    # Of the reported `F`, flat.
    entries: Int[Array, " entry"]

    @classmethod
    def of(cls, layout: Layout, pivots: tuple[int, ...]) -> "Anchors":
        mask = replace(layout, pivots=pivots).mask
        sampled = [k for k in pivots if mask[k, 0]][: layout.rank]
        return cls(np.array(sampled), layout.reporting.anchors, np.flatnonzero(layout.mask))

    def turn(self, point: Standardised) -> tuple[Standardised, Float[Array, ""]]:
        """The same covariance as it is reported, and the log Jacobian, by Bartlett's decomposition."""
        loadings, own = jnp.split(point.unit, [len(self.sampled)], 1)
        first = loadings[self.reported]
        triangle = jnp.linalg.cholesky(first @ first.T)
        turned = loadings @ solve_triangular(triangle, first, lower=True).T
        ratios = abs(jnp.diag(loadings[self.sampled])) / jnp.diag(triangle)
        return point._replace(unit=jnp.hstack([turned, own])), np.arange(len(first))[::-1] @ jnp.log(ratios)

    def free(self, turned: Standardised) -> Float[Array, " free"]:
        return jnp.concatenate([turned.coefficients, turned.factor.ravel()[self.entries]])
