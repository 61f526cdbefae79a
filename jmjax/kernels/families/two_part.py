"""Another family with a mass of its own at 0, or at 1. That mass's chance is the last parameter."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Bool, Float

from jmjax.kernels.arrays import Array, namespace
from jmjax.kernels.families.base import Anchored, Factored, Family, Parameter
from jmjax.kernels.links import LINKS, NOISE, log_one_minus_exp
from jmjax.kernels.special import softplus

SHARE = Parameter("logit", 0.0, NOISE["logit"], 0.15)
share = LINKS["logit"].inverse


class TwoPart(Factored):
    inner: Family
    at: float = eqx.field(static=True, default=0.0)

    def __init__(self, inner: Family, at: float = 0.0, chosen_links: Any = ()) -> None:
        self.inner, self.at, self.chosen_links = replace(inner, chosen_links=chosen_links), at, chosen_links

    @property
    def parameters(self) -> dict[str, Any]:  # type: ignore[override]
        return {**self.inner.parameters, "one" if self.at else "zero": SHARE}

    @property
    def support(self) -> str:  # type: ignore[override]
        return self.inner.support if self.discrete else f"{self.at:g}, or {self.inner.support}"

    @property
    def discrete(self) -> bool:  # type: ignore[override]
        return self.inner.discrete

    @property
    def filler(self) -> float:  # type: ignore[override]
        return self.inner.filler

    @property
    def masses(self) -> tuple[float, ...]:  # type: ignore[override]
        return (*self.inner.masses, self.at)

    def allows(self, y: Float[Array, " visit"], *known: Array) -> Bool[Array, " visit"]:
        return (y == self.at) | self.inner.allows(y)

    def _scale(self, *predictors: Array) -> Array:
        """What multiplies the inner family's density."""
        return share(-predictors[-1])

    def mean(self, *predictors: Array) -> Array:
        return share(predictors[-1]) * self.at + self._scale(*predictors) * self.inner.mean(*predictors[:-1])

    def variance(self, *predictors: Array) -> Array:
        square = self.inner.variance(*predictors[:-1]) + self.inner.mean(*predictors[:-1]) ** 2
        return (
            share(predictors[-1]) * self.at + self._scale(*predictors) * square - self.mean(*predictors) ** 2
        )

    def quantile(self, probability: Array, *predictors: Array) -> Array:
        """Counted from the end that the mass is not at."""
        away = probability if self.at else 1 - probability
        inner = np.clip(away / self._scale(*predictors), 1e-15, 1 - 1e-15)
        found = self.inner.quantile(inner if self.at else 1 - inner, *predictors[:-1])
        return np.where(away < share(-predictors[-1]), found, self.at)

    def linearise(
        self, y: Float[Array, " visit"], *known: Array
    ) -> tuple[Float[Array, " visit"], float | None]:
        own, noise = self.inner.linearise(y[y != self.at])
        response = np.full(len(y), own.mean())
        response[y != self.at] = own
        return response, noise

    def start(self, y: Float[Array, " visit"], noise: float, *known: Array) -> dict[str, float]:
        odds = LINKS["logit"].apply(np.clip(np.mean(y == self.at), 0.01, 0.99))
        return self.inner.start(y[y != self.at], noise) | {list(self.parameters)[-1]: odds}

    def prior_unit(self, linearised: Float[Array, " visit"]) -> float:
        return self.inner.prior_unit(linearised)


class Hurdle(TwoPart):
    """The other part never takes the mass's value, so a count is truncated."""

    @property
    def log_concave(self) -> bool:  # type: ignore[override]
        return self.inner.log_concave and not self.discrete

    def log_constant(self, y: Float[Array, " visit"], *known: Array) -> Float[Array, " visit"]:
        return (y != self.at) * self.inner.log_constant(np.where(y != self.at, y, self.filler))

    def _log_positive(self, *predictors: Array) -> Array:
        return log_one_minus_exp(-self.inner.log_kernel(np.float64(0), *predictors))

    def split(self, y: Array, *others: Array) -> tuple[Array, ...]:
        past, odds = 1.0 * (y != self.at), others[-1]
        steady, *given = self.inner.split(namespace(y).where(past, y, self.filler), *others[:-1])
        return past * steady + (1 - past) * odds - softplus(odds), past, *given, *others[:-1]

    def log_varying(self, location: Array, *given: Array) -> Array:
        others = len(given) - len(self.inner.parameters) + 1
        varying = self.inner.log_varying(location, *given[1:others])
        return given[0] * (
            varying - self._log_positive(location, *given[others:]) if self.discrete else varying
        )

    def log_tail(self, y: Array, side: Array, *predictors: Array) -> Array:
        xp, odds = namespace(*predictors), predictors[-1]
        other = self.inner.log_tail(y, side, *predictors[:-1]) - softplus(odds)
        return xp.where(side == 2 * self.at - 1, xp.logaddexp(other, -softplus(-odds)), other)

    def _scale(self, *predictors: Array) -> Array:
        lost = self._log_positive(*predictors[:-1]) if self.discrete else 0.0
        return namespace(*predictors).exp(-softplus(predictors[-1]) - lost)


class ZeroInflated(TwoPart, Anchored):
    """A count whose own zeros add to the mass."""

    def distribution(self, *values: Array) -> Any:
        from numpyro.distributions import ZeroInflatedProbs

        return ZeroInflatedProbs(self.inner.distribution(*values[:-1]), values[-1], validate_args=False)

    def split(self, y: Array, *others: Array) -> tuple[Array, ...]:
        steady, *given = self.inner.split(y, *others[:-1])
        return steady - softplus(others[-1]), 1.0 * (y == 0), others[-1], *given

    def log_varying(self, location: Array, *given: Array) -> Array:
        count = self.inner.log_varying(location, *given[2:])
        return count + given[0] * softplus(given[1] - count)

    def start(self, y: Float[Array, " visit"], noise: float, *known: Array) -> dict[str, float]:
        start = super().start(y, noise)
        return start | {"zero": start["zero"] - 1}
