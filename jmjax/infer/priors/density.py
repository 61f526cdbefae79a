"""A model's prior, as a density of its reported terms."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Float, Int

from jmjax.data.reporting import Reporting, Standardised
from jmjax.errors import ModelError
from jmjax.infer.priors.shrinkage import Shrunk
from jmjax.kernels.arrays import Array


class _Sorted(eqx.Module):
    """A NumPyro distribution's fields. Its own order is a set's, so each process would compile anew."""

    data: dict[str, Any]
    kind: Any = eqx.field(static=True)
    settings: tuple[tuple[str, Any], ...] = eqx.field(static=True)

    @classmethod
    def of(cls, own: Any) -> "_Sorted":
        data, settings = own.tree_flatten()
        data = dict(zip(own.gather_pytree_data_fields(), _sorted(data), strict=True))
        return cls(data, type(own), tuple(sorted(zip(own.gather_pytree_aux_fields(), settings, strict=True))))

    def restored(self) -> Any:
        settings, data = dict(self.settings), _restored(self.data)
        return self.kind.tree_unflatten(
            [settings[name] for name in self.kind.gather_pytree_aux_fields()],
            [data[name] for name in self.kind.gather_pytree_data_fields()],
        )


def _sorted(tree: Any) -> Any:
    from numpyro.distributions import Distribution

    return _convert(tree, Distribution, _Sorted.of)


def _restored(tree: Any) -> Any:
    return _convert(tree, _Sorted, _Sorted.restored)


def _convert(tree: Any, kind: type, how: Callable[[Any], Any]) -> Any:
    return jax.tree.map(
        lambda x: how(x) if isinstance(x, kind) else x, tree, is_leaf=lambda x: isinstance(x, kind)
    )


class Independent(eqx.Module):
    """A NumPyro distribution for each of some reported terms, cut to their range."""

    terms: Int[Array, " term"]
    _distribution: Any = eqx.field(converter=_sorted)

    @property
    def distribution(self) -> Any:
        return _restored(self._distribution)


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
