"""A model's prior, as a density of its reported terms."""

from __future__ import annotations

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Float, Int

from jmjax.data.reporting import Reporting, Standardised
from jmjax.errors import ModelError
from jmjax.infer.priors.ordered import in_fixed_order, restored
from jmjax.infer.priors.shrinkage import Shrunk
from jmjax.kernels.arrays import Array


class Independent(eqx.Module):
    """A NumPyro distribution for each of some reported terms, cut to their range."""

    terms: Int[Array, " term"]
    _distribution: Any = eqx.field(converter=in_fixed_order)

    @property
    def distribution(self) -> Any:
        return restored(self._distribution)


class Prior(eqx.Module):
    """The independent terms, the shrunk blocks, the other coefficients given those, and the correlations."""

    reporting: Reporting
    independent: tuple[Independent, ...]
    shrunk: tuple[Shrunk, ...]
    # `whitening @ (coefficients - centre)` is standard normal.
    whitening: Float[Array, "default coefficient"]
    centre: Float[Array, " coefficient"]
    concentration: Float[Array, ""]
    # The range of each coefficient and standard deviation, as reported.
    bounds: Float[Array, "2 coefficient+b"]
    error_concentration: Float[Array, ""]

    @property
    def shared(self) -> list[tuple[str, str]]:
        """The names of the hyperparameters that a whole block shares."""
        return [(b.part, h.name) for b in self.shrunk for h in b.hyperparameters() if not h.local]

    def log_unshrunk(self, point: Standardised) -> Float[Array, ""]:
        """The log density of all but the shrunk blocks, up to a constant."""
        values = jnp.concatenate([self.reporting.coefficients(point.coefficients), abs(point.sd)])
        # Rounding can carry a value on the edge of its range past it.
        (lower, upper) = self.bounds
        values = jnp.where(values < lower, lower, jnp.where(values > upper, upper, values))
        total = -((self.whitening @ (point.coefficients - self.centre)) ** 2).sum() / 2
        total += sum(each.distribution.log_prob(values[each.terms]).sum() for each in self.independent)
        for each, own in self.reporting.error_correlations():
            total += (self.error_concentration - 1) * each.log_determinant(point.coefficients[own])
        unexplained = jnp.diagonal(point.unit, point.unit.shape[1] - len(point.sd)) ** 2
        # A uniform prior allows a singular matrix.
        unexplained = jnp.where(self.concentration == 1, 1.0, unexplained)
        return total + (self.concentration - 1) * jnp.log(unexplained).sum()

    def check_has_mode(self) -> None:
        if min(self.concentration, self.error_concentration) < 1:
            raise ModelError(
                "An LKJ prior below 1 has no mode. Use sample(), or a concentration of 1 or more."
            )
