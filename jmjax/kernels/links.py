"""Links between a parameter's own range and the whole line, under NumPy or JAX."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jmjax.kernels.arrays import Array, finite_exp, log_normal_tail, namespace


class Link(NamedTuple):
    apply: Callable[[Array], Array]
    inverse: Callable[[Array], Array]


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
