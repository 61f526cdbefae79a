"""Marker families. Each declares its parameters, its support, its density and where fitting starts."""

from jmjax.kernels.families.base import Family, Parameter
from jmjax.kernels.families.continuous import Gaussian
from jmjax.kernels.families.counts import Bernoulli, Poisson
from jmjax.kernels.families.ordinal import ContinuationRatio, Ordinal

__all__ = ["FAMILIES", "Family", "Gaussian", "Parameter"]

FAMILIES: dict[str, Family] = {
    "gaussian": Gaussian(),
    "bernoulli": Bernoulli(),
    "poisson": Poisson(),
    "ordinal": Ordinal(),
    "continuation_ratio": ContinuationRatio(),
}
