"""Real coordinates for the range that a prior allows.

They are the coefficients, the standard deviations and the partial correlations, each bent into its own
range. *Open* coordinates put the edges at infinity, for sampling. *Closed* ones fold back at the edges,
which makes a mode there an ordinary point.
"""

from __future__ import annotations

from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jmjax.data.layout import Layout
from jmjax.data.reporting import Reporting, Standardised
from jmjax.infer.priors.assign import CORRELATIONS, POSITIVE, chosen_priors, mixed_terms
from jmjax.infer.priors.density import Prior
from jmjax.infer.start import Start
from jmjax.kernels.arrays import Array
from jmjax.spec.model import RANDOM_PART

# How far inside its range a starting value is put: in standard errors, and for a correlation.
MARGIN, CORRELATION_MARGIN = 0.1, 0.02
# An open coordinate is logarithmic within about this many standard errors of its edge, and linear beyond.
# A plain logarithm would give a variance near zero a steep wall on its other side.
BEND = 3.0


class Coordinates(eqx.Module):
    """A point has the free vector's length and order, with `F`'s diagonal holding the standard deviations."""

    closed: bool = eqx.field(static=True)
    # With one edge, the value is `edge + size * f(point)`. With two, `size` is the width.
    edges: Int[Array, " free"]
    edge: Float[Array, " free"]
    size: Float[Array, " free"]
    margin: Float[Array, " free"]
    # Coefficients that are reported through `exp`.
    logged: Bool[Array, " coefficient"]
    # Where in a point each entry of `F` is read from, and the reverse.
    source: Int[Array, "b column"]
    entries: Int[Array, " entry"]
    below: Bool[Array, "b column"]
    reporting: Reporting

    @classmethod
    def of(cls, start: Start, prior: Prior, closed: bool, pivots: tuple[int, ...] = ()) -> "Coordinates":
        plain = start.layout
        layout = replace(plain, pivots=pivots) if pivots else plain
        count, mask = len(layout.coefficients), layout.mask
        source = np.where(mask, count + np.cumsum(mask).reshape(mask.shape) - 1, 0)
        deviations = np.diagonal(source, layout.rank)
        logged = np.isin(layout.kinds[:count], POSITIVE) & ~layout.is_folded

        bounds = np.array([[-np.inf], [np.inf]]).repeat(layout.size, 1)
        with np.errstate(all="ignore"):
            bounds[:, :count] = np.where(logged, np.log(prior.bounds[:, :count]), prior.bounds[:, :count])
        bounds[:, mixed_terms(layout)] = [[-np.inf], [np.inf]]
        bounds[:, deviations] = prior.bounds[:, count:]
        if closed:
            # A standard deviation may change sign, where its prior is smooth through zero.
            stated = layout.spec.priors and layout.spec.priors.get(RANDOM_PART, {}).keys() - {CORRELATIONS}
            bounds[0, deviations] = bounds[0, deviations] if stated else -np.inf
            bounds[
                0, [layout.position[name] for name in layout.folded - chosen_priors(layout).keys()]
            ] = -np.inf
        finite = np.isfinite(bounds)
        step = start.rough(layout, layout.adopt(plain, start.point)).scale.sizes
        size = np.where(finite.all(0), bounds[1] - bounds[0], step * BEND)
        return cls(
            closed,
            finite.sum(0),
            np.select([*finite], [*bounds], 0.0),
            np.where(finite[1] & ~finite[0], -size, size),
            step * MARGIN,
            logged,
            source,
            np.flatnonzero(mask),
            layout.below,
            layout.reporting,
        )

    def constrain(self, point: Float[Array, " free"]) -> tuple[Standardised, Float[Array, ""]]:
        """The parameters, and the log Jacobian to the reported terms. That is zero for closed coordinates."""
        two = self.edges == 2
        if self.closed:
            share, angle = jnp.where(two, jnp.sin(point) ** 2, point**2), point[self.source]
            partial, log_rest = jnp.sin(angle), jnp.log(jnp.where(self.below, abs(jnp.cos(angle)), 1.0))
        else:
            rising, angle = jax.nn.softplus(point), point[self.source]
            log_slope = point - rising
            share = jnp.where(two, jnp.exp(log_slope), rising)
            partial, log_rest = jnp.tanh(angle), self.below * (np.log(2) + angle - jax.nn.softplus(2 * angle))
        values = jnp.where(self.edges > 0, self.edge + self.size * share, point)

        # Each partial correlation takes its share of what the earlier ones left of the row.
        effects, columns = self.below.shape
        log_left = log_rest @ np.tri(columns, k=-1).T
        unit = jnp.where(self.below, partial, np.eye(effects, columns, columns - effects)) * jnp.exp(log_left)
        coefficients = values[: len(self.logged)]
        standardised = Standardised(coefficients, values[jnp.diagonal(self.source, columns - effects)], unit)
        if self.closed:
            return standardised, jnp.zeros(())
        to_values = ((self.edges > 0) * (log_slope - two * rising)).sum() + (self.logged * coefficients).sum()
        to_values += self.reporting.log_jacobian(coefficients)
        to_unit = (self.below * (2 * log_rest + log_left)).sum()
        to_correlations = self.below.sum(0)[columns - effects :] @ log_rest.sum(1)
        return standardised, to_values + to_unit + to_correlations

    def free(self, point: Standardised) -> Float[Array, " free"]:
        return jnp.concatenate([point.coefficients, point.factor.ravel()[self.entries]])

    @np.errstate(all="ignore")
    def unconstrain(self, layout: Layout, free: Float[Array, " free"]) -> Float[Array, " free"]:
        """The point for these parameters, moved inside the range if need be."""
        factor, values = layout.factor(free), free.copy()
        values[np.flatnonzero(layout.is_folded)] = abs(free[np.flatnonzero(layout.is_folded)])
        values[np.diagonal(self.source, layout.rank)] = np.linalg.norm(factor, axis=1)
        share = (values - self.edge) / self.size
        margin = np.minimum(self.margin / abs(self.size), 0.25)
        share = np.where(share <= 0, margin, np.where((self.edges == 2) & (share >= 1), 1 - margin, share))
        if self.closed:
            bent = np.where(self.edges == 2, np.arcsin(share**0.5), share**0.5)
        else:
            bent = np.where(self.edges == 2, np.log(share / (1 - share)), share + np.log(-np.expm1(-share)))
        point = np.where(self.edges > 0, bent, values)
        partial = factor / np.sqrt(np.cumsum(factor[:, ::-1] ** 2, 1)[:, ::-1])
        partial = np.clip(partial[self.below], CORRELATION_MARGIN - 1, 1 - CORRELATION_MARGIN)
        point[self.source[self.below]] = np.arcsin(partial) if self.closed else np.arctanh(partial)
        return point
