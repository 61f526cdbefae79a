"""Families for amounts above 0, and for shares between 0 and 1."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np
from jaxtyping import Bool, Float

from jmjax.kernels.arrays import Array, namespace
from jmjax.kernels.families.base import Anchored, Factored, Family, Parameter
from jmjax.kernels.families.continuous import SIGMA
from jmjax.kernels.families.tails import beta_odds, integrated_tail, log_beta_tail
from jmjax.kernels.links import LINKS, NOISE
from jmjax.kernels.special import at_least, finite_exp, log_gamma, log_normal_tail

CHANCE = Parameter("logit", other_links=("probit", "cloglog"))
# Of a Beta distribution: the sum of its shapes.
PRECISION = Parameter("log", 2.5, 1.5, 0.5)


class Positive(Family):
    support: ClassVar[str] = "above 0"
    log_concave: ClassVar[bool] = True

    def allows(self, y: Float[Array, " visit"], *known: Array) -> Bool[Array, " visit"]:
        return y > 0

    def linearise(self, y: Float[Array, " visit"], *known: Array) -> tuple[Float[Array, " visit"], None]:
        return np.log(y), None


class LogNormal(Positive):
    parameters: ClassVar = {"median": "log", "sigma": SIGMA}

    def values(self, *predictors: Array) -> list[Array]:
        """The median stays on the log scale."""
        return [predictors[0], finite_exp(predictors[1])]

    def distribution(self, *values: Array) -> Any:
        from numpyro.distributions import LogNormal

        return LogNormal(*values, validate_args=False)

    def log_tail(self, y: Array, side: Array, *predictors: Array) -> Array:
        return log_normal_tail(side * (namespace(y).log(y) - predictors[0]) / self.values(*predictors)[1])

    def mean(self, *predictors: Array) -> Array:
        return finite_exp(predictors[0] + self.values(*predictors)[1] ** 2 / 2)

    def variance(self, *predictors: Array) -> Array:
        return self.mean(*predictors) ** 2 * np.expm1(self.values(*predictors)[1] ** 2)


class Gamma(Factored, Positive):
    parameters: ClassVar = {"mean": "log", "shape": Parameter("log", 1.5, 1.5, 0.5)}
    location_is_mean: ClassVar[bool] = True

    def distribution(self, *values: Array) -> Any:
        from numpyro.distributions import Gamma

        return Gamma(values[1], values[1] / values[0], validate_args=False)

    def split(self, y: Array, *others: Array) -> tuple[Array, ...]:
        """The density where the mean is `y`, from that of a mean of 1."""
        log, zero = namespace(y).log(y), np.zeros(())
        return self._at("log_prob", (zero, *others), zero + 1) - log, log, finite_exp(others[0])

    def log_varying(self, location: Array, *given: Array) -> Array:
        log_ratio = given[0] - location
        return given[1] * (1 + log_ratio - finite_exp(log_ratio))

    def log_tail(self, y: Array, side: Array, *predictors: Array) -> Array:
        steady, log, shape = self.split(y, predictors[1])

        def log_density(log_ratio: Array) -> Array:
            return steady + log + self.log_varying(0.0, log_ratio, shape)

        centre = namespace(shape).log1p(1 / shape) / 2
        return integrated_tail(log_density, log - predictors[0], side, centre, shape**-0.5)

    def variance(self, *predictors: Array) -> Array:
        mean, shape = self.values(*predictors)
        return mean**2 / shape

    def quantile(self, probability: Array, *predictors: Array) -> Array:
        from scipy.special import gammaincinv

        mean, shape = self.values(*predictors)
        return np.maximum(mean * gammaincinv(shape, probability) / shape, 1e-300)

    def start(self, y: Float[Array, " visit"], noise: float, *known: Array) -> dict[str, float]:
        return {"shape": np.log(1 / noise + noise**-0.5 / 2)}


def beta_shapes(link: str, location: Array, precision: Array) -> tuple[Array, ...]:
    mean = LINKS[link].inverse(location)
    return tuple(at_least(side, 1e-16) * precision for side in (mean, 1 - mean))


class Beta(Anchored):
    parameters: ClassVar = {"mean": CHANCE, "precision": PRECISION}
    support: ClassVar[str] = "between 0 and 1, and neither of them"
    location_is_mean: ClassVar[bool] = True
    filler: ClassVar[float] = 0.5

    def allows(self, y: Float[Array, " visit"], *known: Array) -> Bool[Array, " visit"]:
        return (y > 0) & (y < 1)

    def distribution(self, *values: Array) -> Any:
        from numpyro.distributions import BetaProportion

        return BetaProportion(*values, validate_args=False)

    def split(self, y: Array, *others: Array) -> tuple[Array, ...]:
        precision = finite_exp(others[0])
        return log_gamma(precision), namespace(y).log(y), namespace(y).log1p(-y), precision

    def log_varying(self, location: Array, *given: Array) -> Array:
        a, b = beta_shapes(self.link, location, given[2])
        return a * given[0] + b * given[1] - log_gamma(a, b)

    def log_tail(self, y: Array, side: Array, *predictors: Array) -> Array:
        shapes = beta_shapes(self.link, predictors[0], finite_exp(predictors[1]))
        return log_beta_tail(LINKS["logit"].apply(y), side, *shapes)

    def variance(self, *predictors: Array) -> Array:
        mean, precision = self.values(*predictors)
        return mean * (1 - mean) / (1 + precision)

    def quantile(self, probability: Array, *predictors: Array) -> Array:
        odds = beta_odds(probability, *beta_shapes(self.link, predictors[0], finite_exp(predictors[1])))
        return LINKS["logit"].inverse(np.minimum(odds, 36))

    def linearise(self, y: Float[Array, " visit"], *known: Array) -> tuple[Float[Array, " visit"], None]:
        return LINKS[self.link].apply(0.98 * y + 0.02 * y.mean()), None

    def start(self, y: Float[Array, " visit"], noise: float, *known: Array) -> dict[str, float]:
        return {"precision": -np.log(noise * (NOISE["logit"] / NOISE[self.link]) ** 2 * np.mean(y * (1 - y)))}
