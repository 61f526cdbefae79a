"""One event's likelihood: `status * log hazard at the end - cumulative hazard`.

The log hazard is the baseline plus a sum of *atoms*. An atom is a hazard coefficient, times a
marker's fixed coefficient or random effect (or one), times a multiplier from the data, times a curve.
Any number of markers and association forms is then one small matrix product.
"""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jmjax.kernels.arrays import Array, finite_exp
from jmjax.kernels.baselines import Baseline
from jmjax.kernels.curves import Curve
from jmjax.kernels.terms import NumericalTerm, RowDensity


class EventData(eqx.Module):
    """Time at risk, in pieces within which the hazard is smooth and the covariates are constant.

    Padding comes first and has no length, so the last piece always ends where follow-up does.
    `multipliers` has one row for all pieces when no covariate changes.
    """

    bounds: Float[Array, "2 piece subject"]
    multipliers: Float[Array, "atom #piece subject"]
    status: Float[Array, " subject"]


class TimeRule(eqx.Module):
    """Quadrature on [0, 1]. The last node is 1, with no weight: it gives the hazard at a piece's end."""

    nodes: Float[Array, " node"]
    weights: Float[Array, " node"]

    @classmethod
    def gauss(cls, count: int, slots: int) -> "TimeRule":
        """Gauss-Legendre, padded to `slots` nodes so that a coarser rule needs no compilation."""
        nodes, weights = np.polynomial.legendre.leggauss(count)
        padding = (0, slots + 1 - count)
        return cls(np.pad((nodes + 1) / 2, padding, constant_values=1), np.pad(weights / 2, padding))

    def place(
        self, bounds: Float[Array, "2 piece subject"], graded: bool
    ) -> tuple[Float[Array, "piece node subject"], Float[Array, "piece node subject"]]:
        """Times and weights; if `graded`, evenly in the square root of time."""
        start, stop = (jnp.sqrt(bounds) if graded else bounds)[:, :, None]
        at, weights = start + (stop - start) * self.nodes[:, None], (stop - start) * self.weights[:, None]
        if graded:
            at, weights = at**2, 2 * at * weights
        # An event exactly at a knot must not be rounded past it.
        return jnp.where(self.nodes[:, None] == 1, bounds[1, :, None], at), weights


class HazardDensity(RowDensity):
    exposure: Float[Array, "row subject"]
    events: Float[Array, "row subject"]

    def __call__(self, predictor: Float[Array, "*node row subject"]) -> Float[Array, "*node row subject"]:
        return self.events * predictor - self.accrued(predictor)

    def accrued(self, predictor: Float[Array, "*node row subject"]) -> Float[Array, "*node row subject"]:
        """Each row's share of the cumulative hazard."""
        return self.exposure * finite_exp(predictor)


class Hazard(eqx.Module):
    baseline: Baseline
    curves: tuple[Curve, ...]
    graded: bool = eqx.field(static=True)
    baseline_weights: Float[Array, "free coefficient"]
    # An atom's weight is the product of these two picks from the coefficients.
    atom_weights: Float[Array, "2 atom coefficient"]
    # Where each atom lands: on the offset (row 0) or on a coordinate of `u`, and on which curve.
    placement: Float[Array, "1+u curve atom"]
    # Atoms that act through this event's own coordinates of `u = projection @ b` instead.
    projected: Float[Array, "own b atom"]
    own_loading: Float[Array, "1+u curve"]

    @property
    def first_time_nodes(self) -> int:
        """Nodes in each piece before refinement. Knots make the pieces short."""
        if len(self.baseline.breaks()) >= 4:
            return 5 if self.graded else 4
        return 11

    def breaks(self) -> set[float]:
        return {*self.baseline.breaks(), *(time for curve in self.curves for time in curve.breaks())}

    def _weights(self, coefficients: Float[Array, " coefficient"]) -> Float[Array, " atom"]:
        picks = self.atom_weights @ coefficients
        return picks[0] * picks[1]

    def projection(
        self, coefficients: Float[Array, " coefficient"], data: EventData
    ) -> Float[Array, "own b subject"]:
        return jnp.tensordot(self.projected * self._weights(coefficients), data.multipliers[:, -1], 1)

    def term(
        self, coefficients: Float[Array, " coefficient"], data: EventData, rule: TimeRule
    ) -> NumericalTerm:
        t, weights = rule.place(data.bounds, self.graded)
        events = jnp.zeros(t.shape[:2]).at[-1, -1].set(1)[..., None] * data.status
        # Unused nodes may sit where a curve is not finite, such as log(0).
        used = (weights > 0) | (events > 0)
        curves = jnp.where(used, jnp.stack([curve(t) for curve in self.curves]), 0.0)

        on_curves = jnp.tensordot(self.placement * self._weights(coefficients), data.multipliers, 1)
        on_curves += self.own_loading[..., None, None]
        path = (on_curves[:, :, :, None] * curves).sum(1)

        free = self.baseline_weights @ coefficients
        offset = jnp.where(used, path[0] + self.baseline.log_hazard(free, t), 0.0)
        exposure = self.baseline.weights(free, data.bounds, t, weights)
        rows = (t.shape[0] * t.shape[1], t.shape[2])
        density = HazardDensity(exposure.reshape(rows), events.reshape(rows))
        return NumericalTerm(offset.reshape(rows), path[1:].reshape(len(path) - 1, *rows), density)
