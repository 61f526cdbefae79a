"""Families for yes or no, and for counts."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np
from jaxtyping import Bool, Float

from jmjax.kernels.arrays import Array, namespace
from jmjax.kernels.families.base import Anchored, Parameter
from jmjax.kernels.families.positive import CHANCE, PRECISION, beta_shapes
from jmjax.kernels.links import LINKS, NOISE, log_chance
from jmjax.kernels.special import finite_exp, log_gamma, softplus

DISPERSION = Parameter("log", 1.0, 1.5, 0.2, limit=1e6)
TRIALS = Parameter(is_known=True)


def _is_count(y: Float[Array, " visit"]) -> Bool[Array, " visit"]:
    return np.isfinite(y) & (y >= 0) & (y == np.round(y))


class Bernoulli(Anchored):
    parameters: ClassVar = {"mean": CHANCE}
    support: ClassVar[str] = "0 or 1"
    discrete: ClassVar[bool] = True
    log_concave: ClassVar[bool] = True
    location_is_mean: ClassVar[bool] = True

    def allows(self, y: Float[Array, " visit"], *known: Array) -> Bool[Array, " visit"]:
        return (y == 0) | (y == 1)

    def distribution(self, *values: Array) -> Any:
        from numpyro.distributions import BernoulliProbs

        return BernoulliProbs(*values, validate_args=False)

    def log_varying(self, location: Array, *given: Array) -> Array:
        return log_chance(self.link, location, *given)

    def variance(self, *predictors: Array) -> Array:
        mean = self.mean(*predictors)
        return mean * (1 - mean)

    def quantile(self, probability: Array, *predictors: Array) -> Array:
        return 1.0 * (probability > 1 - self.mean(*predictors))

    def linearise(self, y: Float[Array, " visit"], *known: Array) -> tuple[Float[Array, " visit"], float]:
        mean, unit = y.mean(), NOISE[self.link] / NOISE["logit"]
        weight = mean * (1 - mean)
        return LINKS[self.link].apply(mean) + unit * (y - mean) / max(weight, 0.15), unit**2 / weight

    def prior_unit(self, linearised: Float[Array, " visit"]) -> float:
        return NOISE[self.link]


class Binomial(Anchored):
    parameters: ClassVar = {"chance": CHANCE, "trials": TRIALS}
    support: ClassVar[str] = "a whole number from 0 to its trials, which are whole too"
    discrete: ClassVar[bool] = True
    log_concave: ClassVar[bool] = True

    def allows(self, y: Float[Array, " visit"], *known: Array) -> Bool[Array, " visit"]:
        return _is_count(y) & _is_count(known[0] - y)

    def distribution(self, *values: Array) -> Any:
        from numpyro.distributions import BinomialProbs

        return BinomialProbs(*values, validate_args=False)

    def log_varying(self, location: Array, *given: Array) -> Array:
        y, trials = given
        if self.link == "logit":
            return y * location - trials * softplus(location)
        return y * log_chance(self.link, location, 1.0) + (trials - y) * log_chance(self.link, location, 0.0)

    def mean(self, *predictors: Array) -> Array:
        return LINKS[self.link].inverse(predictors[0]) * predictors[-1]

    def variance(self, *predictors: Array) -> Array:
        return self.mean(*predictors) * (1 - LINKS[self.link].inverse(predictors[0]))

    def quantile(self, probability: Array, *predictors: Array) -> Array:
        from scipy.stats import binom

        return np.maximum(binom.ppf(probability, predictors[1], LINKS[self.link].inverse(predictors[0])), 0)

    def linearise(
        self, y: Float[Array, " visit"], *known: Array
    ) -> tuple[Float[Array, " visit"], float | None]:
        mean, unit = (y.sum() + 0.5) / (known[0].sum() + 1), NOISE[self.link] / NOISE["logit"]
        return LINKS[self.link].apply((y + mean) / (known[0] + 1)), unit**2 / (y.mean() * (1 - mean))

    def prior_unit(self, linearised: Float[Array, " visit"]) -> float:
        return NOISE[self.link]


class BetaBinomial(Binomial):
    parameters: ClassVar = {
        "chance": CHANCE,
        "precision": DISPERSION._replace(usual=PRECISION.usual, information=0.1),
        "trials": TRIALS,
    }
    log_concave: ClassVar[bool] = False

    def log_constant(self, y: Float[Array, " visit"], *known: Array) -> Float[Array, " visit"]:
        """It is the binomial's. NumPyro's `BetaBinomial` is off by up to 1e-6, through JAX's `betaln`."""
        return Binomial().log_constant(y, *known)

    def split(self, y: Array, *others: Array) -> tuple[Array, ...]:
        precision, trials = finite_exp(DISPERSION.levelled(others[0])), others[1]
        return log_gamma(precision, under=[precision + trials]), y, trials - y, precision

    def log_varying(self, location: Array, *given: Array) -> Array:
        a, b = beta_shapes(self.link, location, given[2])
        return log_gamma(a + given[0], b + given[1], under=(a, b))

    def variance(self, *predictors: Array) -> Array:
        _, precision, trials = self.values(*predictors)
        return super().variance(*predictors) * (precision + trials) / (precision + 1)

    def quantile(self, probability: Array, *predictors: Array) -> Array:
        trials, below, count = predictors[2], 0.0, 0.0
        for k in range(int(np.max(trials, initial=0))):
            y = np.minimum(k, trials)
            below = below + np.exp(self.log_kernel(y, *predictors) + self.log_constant(y, trials))
            count = count + ((below < probability) & (k < trials))
        return count + 0 * probability

    def linearise(self, y: Float[Array, " visit"], *known: Array) -> tuple[Float[Array, " visit"], None]:
        return super().linearise(y, *known)[0], None


class Poisson(Anchored):
    parameters: ClassVar[dict[str, Parameter | str]] = {"mean": "log"}
    support: ClassVar[str] = "a whole number, 0 or more"
    discrete: ClassVar[bool] = True
    log_concave: ClassVar[bool] = True
    location_is_mean: ClassVar[bool] = True

    def allows(self, y: Float[Array, " visit"], *known: Array) -> Bool[Array, " visit"]:
        return _is_count(y)

    def distribution(self, *values: Array) -> Any:
        from numpyro.distributions import Poisson

        return Poisson(*values, validate_args=False)

    def log_varying(self, location: Array, *given: Array) -> Array:
        return given[0] * location - finite_exp(location)

    def variance(self, *predictors: Array) -> Array:
        return self.mean(*predictors)

    def quantile(self, probability: Array, *predictors: Array) -> Array:
        from scipy.special import pdtrik

        mean = self.mean(*predictors)
        # Past this, a count's own noise is lost in rounding.
        return np.ceil(np.where(mean < 1e9, pdtrik(probability, np.minimum(mean, 1e9)), mean))

    def linearise(
        self, y: Float[Array, " visit"], *known: Array
    ) -> tuple[Float[Array, " visit"], float | None]:
        return np.log(y + min(y.mean(), 0.5)), 1 / y.mean()

    def prior_unit(self, linearised: Float[Array, " visit"]) -> float:
        return max(float(linearised.std()), 1.0)


class NegativeBinomial(Poisson):
    """Its variance is `mean + mean**2 / shape`."""

    parameters: ClassVar = {"mean": "log", "shape": DISPERSION}

    def distribution(self, *values: Array) -> Any:
        """Not `NegativeBinomial2`, which is off by up to 1e-6, through JAX's `betaln`."""
        from numpyro.distributions import NegativeBinomialLogits

        mean, shape = values
        return NegativeBinomialLogits(shape, namespace(*values).log(mean / shape), validate_args=False)

    def split(self, y: Array, *others: Array) -> tuple[Array, ...]:
        shape = finite_exp(log_shape := DISPERSION.levelled(others[0]))
        return log_gamma(y + shape, under=[shape]) - y * log_shape, y, y + shape, log_shape

    def log_varying(self, location: Array, *given: Array) -> Array:
        return given[0] * location - given[1] * softplus(location - given[2])

    def variance(self, *predictors: Array) -> Array:
        mean, shape = self.values(*predictors)
        return mean + mean**2 / shape

    def quantile(self, probability: Array, *predictors: Array) -> Array:
        from scipy.stats import nbinom

        mean, shape = self.values(predictors[0], DISPERSION.levelled(predictors[1]))
        return np.maximum(nbinom.ppf(probability, shape, shape / (shape + np.minimum(mean, 1e12))), 0)

    def linearise(self, y: Float[Array, " visit"], *known: Array) -> tuple[Float[Array, " visit"], None]:
        return super().linearise(y)[0], None

    def start(self, y: Float[Array, " visit"], noise: float, *known: Array) -> dict[str, float]:
        return {"shape": -np.log(max(noise - 1 / y.mean(), noise / 2))}
