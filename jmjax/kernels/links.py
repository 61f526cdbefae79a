"""Links between a parameter's own range and the whole line, under NumPy or JAX."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jmjax.kernels.arrays import Array, finite_exp, log_normal_tail, namespace, softplus


class Link(NamedTuple):
    apply: Callable[[Array], Array]
    inverse: Callable[[Array], Array]


def log_one_minus_exp(x: Array) -> Array:
    """`log(1 - exp(-x))`, which stays finite as `x` falls to zero or below."""
    xp = namespace(x)
    return xp.log(-xp.expm1(-xp.maximum(x, 1e-30)))


def _probit(p: Array) -> Array:
    from scipy.special import ndtri

    return ndtri(p) if namespace(p) is np else jax.scipy.special.ndtri(p)


LINKS = {
    "identity": Link(lambda x: x, lambda x: x),
    "log": Link(lambda x: namespace(x).log(x), finite_exp),
    "logit": Link(lambda p: namespace(p).log(p / (1 - p)), lambda x: 1 / (1 + finite_exp(-x))),
    "probit": Link(_probit, lambda x: namespace(x).exp(log_normal_tail(-x))),
    "cloglog": Link(
        lambda p: namespace(p).log(-namespace(p).log1p(-p)), lambda x: -namespace(x).expm1(-finite_exp(x))
    ),
}

# For the links of a probability: its logarithm, and that of one less it.
LOG_CHANCES: dict[str, Callable[[Array], tuple[Array, Array]]] = {
    "logit": lambda x: (x - (rest := softplus(x)), -rest),
    "probit": lambda x: (log_normal_tail(-x), log_normal_tail(x)),
    "cloglog": lambda x: (log_one_minus_exp(rate := finite_exp(x)), -rate),
}
# The standard deviation of the noise that each implies.
NOISE = {"logit": np.pi / 3**0.5, "probit": 1.0, "cloglog": np.pi / 6**0.5}
