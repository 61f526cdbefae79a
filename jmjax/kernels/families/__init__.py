"""Marker families. Each declares its parameters, its support, its density and where fitting starts."""

from __future__ import annotations

from jmjax.kernels.families.base import Family, Parameter
from jmjax.kernels.families.continuous import (
    ContaminatedNormal,
    Gaussian,
    Quantile,
    SkewNormal,
    SkewT,
    StudentT,
)
from jmjax.kernels.families.counts import Bernoulli, BetaBinomial, Binomial, NegativeBinomial, Poisson
from jmjax.kernels.families.ordinal import ContinuationRatio, Ordinal
from jmjax.kernels.families.positive import Beta, Gamma, LogNormal
from jmjax.kernels.families.two_part import Hurdle, ZeroInflated

__all__ = ["FAMILIES", "Family", "Gaussian", "Parameter"]

FAMILIES: dict[str, Family] = {
    "gaussian": Gaussian(),
    "student_t": StudentT(),
    "skew_normal": SkewNormal(),
    "skew_t": SkewT(),
    "contaminated_normal": ContaminatedNormal(),
    "quantile": Quantile(),
    "lognormal": LogNormal(),
    "gamma": Gamma(),
    "beta": Beta(),
    "bernoulli": Bernoulli(),
    "binomial": Binomial(),
    "beta_binomial": BetaBinomial(),
    "poisson": Poisson(),
    "negative_binomial": NegativeBinomial(),
    "ordinal": Ordinal(),
    "continuation_ratio": ContinuationRatio(),
    "hurdle_lognormal": Hurdle(LogNormal()),
    "hurdle_gamma": Hurdle(Gamma()),
    "hurdle_poisson": Hurdle(Poisson()),
    "hurdle_negative_binomial": Hurdle(NegativeBinomial()),
    "zero_inflated_poisson": ZeroInflated(Poisson()),
    "zero_inflated_negative_binomial": ZeroInflated(NegativeBinomial()),
    "zero_inflated_beta": Hurdle(Beta()),
    "zero_one_inflated_beta": Hurdle(Hurdle(Beta(), 1.0)),
}
