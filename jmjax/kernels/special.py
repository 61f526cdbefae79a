"""Special functions under NumPy or JAX, in forms that stay finite and that vectorise on a CPU."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jmjax.kernels.arrays import Array, namespace
from jmjax.runtime.fusing import in_one_piece


def finite_exp(x: Float[Array, "*any"]) -> Float[Array, "*any"]:
    """`exp`, capped far past any rate that data allow: at a distant node, infinity times no weight is NaN."""
    xp, cap = namespace(x), np.log(jnp.finfo(x.dtype).max) / 3
    return np.exp(np.minimum(x, cap)) if xp is np else jnp.exp(_at_most(x, float(cap)))


# The cap is hidden from derivatives, in which it would take as long as the exponential does.
_at_most = jax.custom_jvp(lambda x, cap: jnp.where(x > cap, cap, x), nondiff_argnums=(1,))
_at_most.defjvp(lambda cap, primals, tangents: (_at_most(*primals, cap), tangents[0]))


def softplus(x: Float[Array, "*any"]) -> Float[Array, "*any"]:
    return np.logaddexp(0, x) if namespace(x) is np else _softplus(x)


@jax.custom_jvp
def _softplus(x: Float[Array, "*any"]) -> Float[Array, "*any"]:
    """By the series for atanh, exact to rounding. JAX 0.10's logarithm is slow."""
    small = jnp.exp(-abs(x))
    ratio = small / (2 + small)
    return jnp.maximum(x, 0) + ratio * horner([2 / (2 * k + 1) for k in range(16)], ratio**2)


_softplus.defjvps(lambda change, _, x: change * jax.nn.sigmoid(x))


def log_gamma(x: Float[Array, "*any"]) -> Float[Array, "*any"]:
    """Of positive numbers."""
    from scipy.special import gammaln

    return gammaln(x) if namespace(x) is np else _log_gamma(x)


# Bernoulli's numbers, each over its index.
_STIRLING = np.array([1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760])


# Pieces of their own: a sum that took in so long an expression would not vectorise.
@jax.custom_jvp
@in_one_piece
def _log_gamma(x: Float[Array, "*any"]) -> Float[Array, "*any"]:
    """By Stirling's series at `x + 6`. JAX's own takes several times as long."""
    small, pair = 1 / (x + 6), x * (x + 5)
    shifts = (pair * small**2) * ((pair + 4) * small**2) * ((pair + 6) * small**2)
    series = small * horner(list(_STIRLING / np.arange(1, 12, 2)), small**2)
    return (x - 0.5) * jnp.log(x + 6) - x - jnp.log(shifts) + series + (np.log(2 * np.pi) / 2 - 6)


@jax.custom_jvp
@in_one_piece
def _digamma(x: Float[Array, "*any"]) -> Float[Array, "*any"]:
    small, pair = 1 / (x + 6), x * (x + 5)
    shifts = (2 * x + 5) * (1 / pair + (2 * pair + 10) / ((pair + 4) * (pair + 6)))
    return jnp.log(x + 6) - small / 2 - small**2 * horner(list(_STIRLING), small**2) - shifts


@in_one_piece
def _trigamma(x: Float[Array, "*any"]) -> Float[Array, "*any"]:
    return jax.jvp(_digamma.fun, (x,), (jnp.ones_like(x),))[1]


_log_gamma.defjvps(lambda change, _, x: change * _digamma(x))
_digamma.defjvps(lambda change, _, x: change * _trigamma(x))


def horner(coefficients: Sequence[Array], x: Array) -> Array:
    """A polynomial, from its coefficients in rising order."""
    return functools.reduce(lambda value, coefficient: value * x + coefficient, reversed(coefficients), 0.0)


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
