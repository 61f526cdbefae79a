"""Special functions under NumPy or JAX, in forms that stay finite and that vectorise on a CPU."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jmjax.kernels.arrays import Array, namespace
from jmjax.runtime.fusing import in_one_piece


def is_single(x: Float[Array, "*any"]) -> bool:
    return getattr(x, "dtype", None) == np.float32


def slight(amount: float, beside: Float[Array, "*any"]) -> float:
    """An amount that keeps a number from 0. In float32 it is more, so that its inverse cube is finite."""
    return max(amount, 1e-12) if is_single(beside) else amount


def at_least(x: Float[Array, "*any"], amount: float) -> Float[Array, "*any"]:
    return namespace(x).maximum(x, slight(amount, x))


def finite_exp(x: Float[Array, "*any"]) -> Float[Array, "*any"]:
    """`exp`, capped far past any rate that data allow: at a distant node, infinity times no weight is NaN."""
    return namespace(x).exp(capped(x))


def capped(x: Float[Array, "*any"]) -> Float[Array, "*any"]:
    """The logarithm of `finite_exp`."""
    cap = np.log(jnp.finfo(x.dtype).max) / 3
    return np.minimum(x, cap) if namespace(x) is np else _at_most(x, float(cap))


# The cap is hidden from derivatives, in which it would take as long as the exponential does.
_at_most = jax.custom_jvp(lambda x, cap: jnp.where(x > cap, cap, x), nondiff_argnums=(1,))
_at_most.defjvp(lambda cap, primals, tangents: (_at_most(*primals, cap), tangents[0]))


def softplus(x: Float[Array, "*any"]) -> Float[Array, "*any"]:
    return np.logaddexp(0, x) if namespace(x) is np else _softplus(x)


_TWICE_ATANH = [2 / (2 * k + 1) for k in range(16)]


@jax.custom_jvp
def _softplus(x: Float[Array, "*any"]) -> Float[Array, "*any"]:
    """By the series for atanh, exact to rounding. JAX 0.10's logarithm is slow."""
    small = jnp.exp(-abs(x))
    ratio = small / (2 + small)
    return jnp.maximum(x, 0) + ratio * horner(_TWICE_ATANH, ratio**2)


_softplus.defjvps(lambda change, _, x: change * jax.nn.sigmoid(x))


def log_gamma(*over: Array, under: Sequence[Array] = ()) -> Array:
    """The log of a product of gamma functions of positive numbers, divided by the product of more."""
    from scipy.special import gammaln

    if namespace(*over, *under) is np:
        return sum(map(gammaln, over)) - sum(map(gammaln, under))
    return _log_gamma(over, tuple(under))[0]


@jax.custom_jvp
def _log_of_large(x: Float[Array, "*any"]) -> Float[Array, "*any"]:
    """Of a finite number past 1, from its exponent's bits and the series for atanh, which vectorise."""
    if is_single(x):
        return jnp.log(x)
    bits = jax.lax.bitcast_convert_type(x, jnp.int64)
    power = (bits - np.float64(0.5**0.5).view(np.int64)) >> 52
    near_one = jax.lax.bitcast_convert_type(bits - (power << 52), x.dtype)
    ratio = (near_one - 1) / (near_one + 1)
    return power.astype(jnp.int32) * np.log(2) + ratio * horner(_TWICE_ATANH[:10], ratio**2)


_log_of_large.defjvps(lambda change, _, x: change / x)


def arcsinh(x: Float[Array, "*any"]) -> Float[Array, "*any"]:
    """Near zero it is exact to 1e-16, but not in relative terms."""
    return np.arcsinh(x) if namespace(x) is np else _arcsinh(x)


@jax.custom_jvp
def _arcsinh(x: Float[Array, "*any"]) -> Float[Array, "*any"]:
    return jnp.sign(x) * _log_of_large(abs(x) + jnp.sqrt(1 + x**2))


_arcsinh.defjvps(lambda change, _, x: change / jnp.sqrt(1 + x**2))

# Bernoulli's numbers, each over its index.
_STIRLING = np.array([1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760])


def _stirling(x: Array) -> tuple[Array, Array, Array]:
    """`exp(first) / second` is the gamma function, from the series at `x + 6`. The last is the digamma."""
    small, pair, log = 1 / (x + 6), x * (x + 5), _log_of_large(x + 6)
    series = small * horner(list(_STIRLING / np.arange(1, 12, 2)), small**2)
    shifts = (pair * small**2) * ((pair + 4) * small**2) * ((pair + 6) * small**2)
    slope = log - small / 2 - small**2 * horner(list(_STIRLING), small**2)
    slope -= (2 * x + 5) * (1 / pair + (2 * pair + 10) / ((pair + 4) * (pair + 6)))
    return (x - 0.5) * log - x + series + (np.log(2 * np.pi) / 2 - 6), shifts, slope


# Pieces of their own: a sum that took in so long an expression would not vectorise.
@jax.custom_jvp
@in_one_piece
def _log_gamma(over: tuple[Array, ...], under: tuple[Array, ...]) -> tuple[Array, list[Array]]:
    """With its gradient. Logarithms take most of the time, so the factors and the gradient share theirs."""
    top, bottom = [_stirling(x) for x in over], [_stirling(x) for x in under]
    shifts = math.prod(each[1] for each in top) / math.prod(each[1] for each in bottom)
    value = sum(each[0] for each in top) - sum(each[0] for each in bottom) - jnp.log(shifts)
    return value, [each[2] for each in top] + [-each[2] for each in bottom]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _polygamma(order: int, x: Array) -> Array:
    """That derivative of the digamma. Left to JAX, each would store all the steps of the one before."""

    def series(x: Array) -> Array:
        small, whole = 1 / (x + 6), math.factorial(order)
        terms = [own * math.perm(2 * k + 1 + order, order) for k, own in enumerate(_STIRLING.tolist())]
        far = small**order * (whole / order + small * (whole / 2 + small * horner(terms, small**2)))
        return (-1) ** (order + 1) * (far + whole * sum((1 / (x + k)) ** (order + 1) for k in range(6)))

    return in_one_piece(series)(x)


@_polygamma.defjvp
def _polygamma_jvp(order: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return _polygamma(order, *primals), _polygamma(order + 1, *primals) * tangents[0]


@_log_gamma.defjvp
def _log_gamma_jvp(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
    (value, slopes), changes = _log_gamma(*primals), jax.tree.leaves(tangents)
    bends = [*(_polygamma(1, x) for x in primals[0]), *(-_polygamma(1, x) for x in primals[1])]
    return (value, slopes), (sum(map(jnp.multiply, slopes, changes)), list(map(jnp.multiply, bends, changes)))


def horner(coefficients: Sequence[Array], x: Array) -> Array:
    """A polynomial, from its coefficients in rising order."""
    return functools.reduce(lambda value, coefficient: value * x + coefficient, reversed(coefficients), 0.0)


def derived(coefficients: Sequence[Array], order: int = 1) -> list[Array]:
    """Those of a polynomial's derivative."""
    return [math.perm(power, order) * own for power, own in enumerate(coefficients) if power >= order]


def normal_tail(z: Float[Array, "*any"]) -> Float[Array, "*any"]:
    """The chance that a standard normal exceeds `z`."""
    from scipy.special import ndtr

    return ndtr(-z) if namespace(z) is np else jax.lax.erfc(z / 2**0.5) / 2


def log_normal_tail(z: Float[Array, "*any"]) -> Float[Array, "*any"]:
    from scipy.special import log_ndtr

    return log_ndtr(-z) if namespace(z) is np else _log_normal_tail(z)


@jax.custom_jvp
def _log_normal_tail(z: Float[Array, "*any"]) -> Float[Array, "*any"]:
    # Shorter to compile than JAX's `log_ndtr`. Past 12, the series is good to 1e-10.
    near, far = jnp.minimum(z, 12.0), jnp.maximum(z, 12.0)
    q = far**-2
    series = 1 - q * (1 - 3 * q * (1 - 5 * q * (1 - 7 * q * (1 - 9 * q * (1 - 11 * q)))))
    tail = normal_tail(abs(near))
    # Below 0, what rounding takes from one less the tail is put back.
    inner = jnp.where(z < 0, 1 - tail, jnp.where(z < 12, tail, series / far))
    return jnp.log(inner) + jnp.where(z < 0, (1 - inner) - tail, jnp.where(z < 12, 0, _log_bell(far)))


def _log_bell(z: Float[Array, "*any"]) -> Float[Array, "*any"]:
    return -(z**2 + np.log(2 * np.pi)) / 2


_log_normal_tail.defjvps(lambda change, value, z: -change * jnp.exp(_log_bell(z) - value))
