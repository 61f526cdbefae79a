"""Links between a parameter's own range and the whole line, under NumPy or JAX."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jmjax.kernels.arrays import Array, namespace
from jmjax.kernels.special import at_least, finite_exp, log_normal_tail, normal_tail, softplus


class Link(NamedTuple):
    apply: Callable[[Array], Array]
    inverse: Callable[[Array], Array]


def log_one_minus_exp(x: Array) -> Array:
    """`log(1 - exp(-x))`, which stays finite as `x` falls to zero or below."""
    xp = namespace(x)
    return xp.log(-xp.expm1(-at_least(x, 1e-30)))


def _probit(p: Array) -> Array:
    from scipy.special import ndtri

    return ndtri(p) if namespace(p) is np else jax.scipy.special.ndtri(p)


LINKS = {
    "identity": Link(lambda x: x, lambda x: x),
    "log": Link(lambda x: namespace(x).log(x), finite_exp),
    "logit": Link(lambda p: namespace(p).log(p / (1 - p)), lambda x: 1 / (1 + finite_exp(-x))),
    "probit": Link(_probit, lambda x: normal_tail(-x)),
    "cloglog": Link(
        lambda p: namespace(p).log(-namespace(p).log1p(-p)), lambda x: -namespace(x).expm1(-finite_exp(x))
    ),
}


def log_chance(link: str, x: Array, happened: Array) -> Array:
    """Of a yes or no, where the link of the chance of a yes is `x`."""
    if link == "cloglog":
        return namespace(x).where(happened, log_one_minus_exp(rate := finite_exp(x)), -rate)
    return happened * x - softplus(x) if link == "logit" else log_normal_tail((1 - 2 * happened) * x)


# The standard deviation of the noise that each link of a probability implies.
NOISE = {"logit": np.pi / 3**0.5, "probit": 1.0, "cloglog": np.pi / 6**0.5}
