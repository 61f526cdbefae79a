"""Families for yes or no, and for counts."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np
from jaxtyping import Bool, Float

from jmjax.kernels.arrays import Array, finite_exp, softplus
from jmjax.kernels.families.base import Family, Parameter


class Bernoulli(Family):
    parameters: ClassVar[Mapping[str, Parameter | str]] = {"mean": "logit"}
    support: ClassVar[str] = "0 or 1"
    discrete: ClassVar[bool] = True
    log_concave: ClassVar[bool] = True
    location_is_mean: ClassVar[bool] = True

    def allows(self, y: Float[Array, " visit"], *known: Array) -> Bool[Array, " visit"]:
        return (y == 0) | (y == 1)

    def linearise(self, y: Float[Array, " visit"], *known: Array) -> tuple[Float[Array, " visit"], float]:
        mean = y.mean()
        weight = mean * (1 - mean)
        return np.log(mean / (1 - mean)) + (y - mean) / max(weight, 0.15), 1 / weight

    def quantile(self, probability: Float[Array, "*rows"], *predictors: Array) -> Float[Array, "*rows"]:
        return 1.0 * (probability > 1 - self.mean(*predictors))

    def prior_unit(self, linearised: Float[Array, " visit"]) -> float:
        """The standard deviation of the logistic noise that the link implies."""
        return np.pi / 3**0.5

    def log_kernel(self, y: Float[Array, "*rows"], *predictors: Array) -> Float[Array, "*rows"]:
        return y * predictors[0] - softplus(predictors[0])

    def variance(self, *predictors: Array) -> Float[Array, "*rows"]:
        mean = self.mean(*predictors)
        return mean * (1 - mean)


class Poisson(Family):
    parameters: ClassVar[Mapping[str, Parameter | str]] = {"mean": "log"}
    support: ClassVar[str] = "a whole number, 0 or more"
    discrete: ClassVar[bool] = True
    log_concave: ClassVar[bool] = True
    location_is_mean: ClassVar[bool] = True

    def allows(self, y: Float[Array, " visit"], *known: Array) -> Bool[Array, " visit"]:
        return np.isfinite(y) & (y >= 0) & (y == np.round(y))

    def linearise(self, y: Float[Array, " visit"], *known: Array) -> tuple[Float[Array, " visit"], float]:
        return np.log(y + min(y.mean(), 0.5)), 1 / y.mean()

    def quantile(self, probability: Float[Array, "*rows"], *predictors: Array) -> Float[Array, "*rows"]:
        from scipy.special import pdtrik

        mean = self.mean(*predictors)
        # Past this, a count's own noise is lost in rounding.
        return np.ceil(np.where(mean < 1e9, pdtrik(probability, np.minimum(mean, 1e9)), mean))

    def prior_unit(self, linearised: Float[Array, " visit"]) -> float:
        return max(float(linearised.std()), 1.0)

    def log_kernel(self, y: Float[Array, "*rows"], *predictors: Array) -> Float[Array, "*rows"]:
        return y * predictors[0] - finite_exp(predictors[0])

    def log_constant(self, y: Float[Array, " visit"], *known: Array) -> Float[Array, " visit"]:
        from scipy.special import gammaln

        return -gammaln(y + 1)

    def variance(self, *predictors: Array) -> Float[Array, "*rows"]:
        return self.mean(*predictors)
