"""Families for measurements on a continuous scale."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np
from jaxtyping import Float

from jmjax.kernels.arrays import Array, log_normal_tail, namespace
from jmjax.kernels.families.base import Family, Parameter

SIGMA = Parameter("log", information=2.0, is_scale=True)


class Gaussian(Family):
    """With one `sigma` and a linear predictor it is integrated exactly, by `kernels.markers`."""

    parameters: ClassVar[Mapping[str, Parameter | str]] = {"mean": "identity", "sigma": SIGMA}
    log_concave: ClassVar[bool] = True
    location_is_mean: ClassVar[bool] = True

    def log_kernel(self, y: Float[Array, "*rows"], *predictors: Array) -> Float[Array, "*rows"]:
        mean, log_sigma = self.mean(*predictors), predictors[1]
        return -(((y - mean) * namespace(log_sigma).exp(-log_sigma)) ** 2 + np.log(2 * np.pi)) / 2 - log_sigma

    def log_tail(self, y: Float[Array, "*rows"], side: Array, *predictors: Array) -> Float[Array, "*rows"]:
        mean, sigma = self.values(*predictors)
        return log_normal_tail(side * (y - mean) / sigma)

    def variance(self, *predictors: Array) -> Float[Array, "*rows"]:
        return self.values(*predictors)[1] ** 2

    def quantile(self, probability: Float[Array, "*rows"], *predictors: Array) -> Float[Array, "*rows"]:
        from scipy.special import ndtri

        mean, sigma = self.values(*predictors)
        return mean + sigma * ndtri(probability)
