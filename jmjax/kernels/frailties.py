"""Frailties that are not log-normal, as functions of a normal random effect `b`.

The log frailty is `log Q(Phi(b / sd))`, for the law's quantile function `Q`. Neither law has one in closed
form, so its smooth part is a quintic spline in `z = b / sd` and in the spread, tabulated on first use.
"""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Float

from jmjax.kernels.arrays import Array, namespace
from jmjax.kernels.special import arcsinh, derived, horner, softplus
from jmjax.runtime.fusing import in_one_piece

# Past this many standard deviations `Phi` underflows, and the frailty stays level.
REACH = 37.0
# The tables end here. A wider frailty keeps their last shape.
LARGEST_SD = 8.0
# Keeps `b / sd` and its derivatives finite at a variance of zero.
LEAST_SD = 1e-8
Z_PIECES, SPREAD_PIECES = 112, 48
ORDER = 6
# Row `k` holds the coefficients of the `k`th power in the six B-splines that cover a piece.
_QUINTIC = np.array(
    [
        [1, 26, 66, 26, 1, 0],
        [-5, -50, 0, 50, 5, 0],
        [10, 20, -60, 20, 10, 0],
        [-10, 20, 0, -20, 10, 0],
        [5, -20, 30, -20, 5, 0],
        [-1, 5, -10, 10, -5, 1],
    ]
) / math.factorial(ORDER - 1)


def _pieces(coefficients: Float[Array, "k *column"]) -> Float[Array, "power piece *column"]:
    """Each column's spline as polynomials, on equal pieces of [0, 1]."""
    count, weights = len(coefficients) - ORDER + 1, _QUINTIC.T.reshape(ORDER, ORDER, *[1] * coefficients.ndim)
    return sum(own * coefficients[k : k + count] for k, own in enumerate(weights))


def _spline(
    pieces: Float[Array, "power piece *column"], share: Float[Array, "*point"], order: int = 0
) -> Float[Array, "..."]:
    """The derivative of this order, at each point and then for each column."""
    xp, count = namespace(pieces, share), pieces.shape[1]
    piece = xp.clip((share * count).astype(np.int32), 0, count - 1)
    within = (share * count - piece).reshape(*share.shape, *[1] * (pieces.ndim - 2))
    rows = [xp.take(row, piece, 0, mode="clip") for row in derived(pieces, order)]
    return float(count) ** order * horner(rows, within)


def _sites(pieces: int) -> Float[Array, " k"]:
    """As many points as a spline has coefficients: the knots, and the middles of the end pieces."""
    return np.sort(np.append(np.arange(pieces + 1), [0.5, 1.5, pieces - 1.5, pieces - 0.5])) / pieces


def _interpolate(shares: Float[Array, " k"], values: Float[Array, "k *column"]) -> Float[Array, "k *column"]:
    return np.linalg.solve(_spline(_pieces(np.eye(len(shares))), shares), values)


class _Axis:
    """Maps a range to [0, 1], with the finest steps within `width` of `centre`."""

    def __init__(self, lower: float, upper: float, centre: float, width: float) -> None:
        self.centre, self.width = centre, width
        self.first, self.last = (math.asinh((end - centre) / width) for end in (lower, upper))

    def share(self, x: Array) -> Array:
        return (arcsinh((x - self.centre) / self.width) - self.first) / (self.last - self.first)

    def at(self, share: Array) -> Array:
        return self.centre + self.width * np.sinh(self.first + share * (self.last - self.first))


# Both laws bend most sharply about two standard deviations up.
_Z = _Axis(-REACH, REACH, 1.8, 1.2)


class Spread(eqx.Module):
    """All the work that depends on the standard deviation alone."""

    # The standard deviation, its share of the table's range, and the law's own constants.
    numbers: Float[Array, "k #subject"]
    # The spline in `z` at that share, with its derivatives in the share. It counts as a constant.
    table: Float[Array, "order power piece"]

    @classmethod
    def of(cls, along_z: Callable[[float], Array], sd: Array, share: Array, *more: Array) -> "Spread":
        xp = namespace(sd)
        share = xp.minimum(share, 1.0)
        held = share if xp is np else jax.lax.stop_gradient(share)
        table = xp.stack([_pieces(_spline(_table(along_z), held, order)) for order in range(ORDER)])
        return cls(xp.stack([sd, share, *more])[:, None], table)

    def standardised(self, b: Array) -> Array:
        return namespace(b, self.numbers).clip(b / self.numbers[0], -REACH, REACH)

    def spline(self, z: Array) -> Array:
        if namespace(z) is np:
            return _spline(self.table[0], _Z.share(z))
        return _surface((0, 0), self.table, self.numbers[1], _Z.share(z))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _surface(orders: tuple[int, int], table: Array, spread: Array, share: Array) -> Array:
    """A mixed derivative. A gradient in the table itself would be a scatter for each subject and node."""
    if max(orders) >= ORDER:
        return 0 * share
    return in_one_piece(functools.partial(_spline, order=orders[1]))(table[orders[0]], share)


@functools.partial(_surface.defjvp, symbolic_zeros=True)
def _surface_jvp(orders: tuple[int, int], primals: Any, tangents: Any) -> tuple[Array, Array]:
    value, higher = _surface(orders, *primals), ((orders[0] + 1, orders[1]), (orders[0], orders[1] + 1))
    moving = (pair for pair in zip(higher, tangents[1:], strict=True) if type(pair[1]) is not SymbolicZero)
    return value, sum((_surface(own, *primals) * change for own, change in moving), 0 * value)


class Frailty(eqx.Module):
    @abc.abstractmethod
    def given(self, sd: Float[Array, ""]) -> Spread: ...

    @abc.abstractmethod
    def log(self, spread: Spread, b: Float[Array, "*node subject"]) -> Float[Array, "*node subject"]: ...


def _floored(sd: Float[Array, ""]) -> Float[Array, ""]:
    return namespace(sd).sqrt(sd**2 + LEAST_SD**2)


@functools.cache
def _table(along_z: Callable[[float], Float[Array, " z"]]) -> Float[Array, "power piece z"]:
    """From a function that gives the spline in `z` at one share of the spread's range."""
    shares = _sites(SPREAD_PIECES)
    return _pieces(_interpolate(shares, np.array([along_z(share) for share in shares])))


_GAMMA_SD = _Axis(0.0, LARGEST_SD, 0.0, 0.7)


class GammaFrailty(Frailty):
    """Mean 1 and variance `sd**2`. Its logarithm is `b + sd**2 * spline`."""

    def given(self, sd: Float[Array, ""]) -> Spread:
        xp, sd = namespace(sd), _floored(sd)
        return Spread.of(_gamma_spline, sd, _GAMMA_SD.share(sd), sd * xp.minimum(sd, LARGEST_SD))

    def log(self, spread: Spread, b: Float[Array, "*node subject"]) -> Float[Array, "*node subject"]:
        (sd, _, weight), z = spread.numbers, spread.standardised(b)
        return sd * z + weight * spread.spline(z)


def _gamma_spline(share: float) -> Float[Array, " z"]:
    from scipy import special

    shares, sd = _sites(Z_PIECES), _GAMMA_SD.at(share)
    z = _Z.at(shares)
    if sd == 0:
        return _interpolate(shares, -(z**2 + 2) / 6)
    shape, tail = sd**-2, special.ndtr(-np.abs(z))
    quantile = np.where(z < 0, special.gammaincinv(shape, tail), special.gammainccinv(shape, tail))
    # Where the quantile underflows, the distribution function is a power.
    power = (special.log_ndtr(z) + special.gammaln(shape + 1)) / shape
    logged = np.where(power < -40, power, np.log(np.maximum(quantile, 1e-300))) - np.log(shape)
    return _interpolate(shares, (logged - sd * z) / sd**2)


def _stable_gap(sd: Float[Array, ""]) -> Float[Array, ""]:
    """`1 - alpha`, where `sd**2 = pi**2 / 6 * (1 / alpha**2 - 1)` is the variance of the logarithm."""
    xp = namespace(sd)
    return -xp.expm1(-xp.log1p(6 * (sd / np.pi) ** 2) / 2)


_STABLE_GAP = _Axis(0.0, _stable_gap(np.float64(LARGEST_SD)), 0.0, 0.5)
# Puts the floor below the frailty at `-REACH`, whatever `alpha` is.
_STABLE_DEPTH = 8.0


def _stable_constants(gap: Float[Array, ""]) -> tuple[Array, Array, Array]:
    """`alpha`, and the logarithms of the floor and the unit in `frailty = floor + unit * exp(excess)`.

    As `alpha` nears 1 the law is a spike with rare, large jumps. The excess stays smooth in that limit.
    """
    xp, alpha = namespace(gap), 1 - gap
    size = gap * xp.log(gap) / alpha + xp.log1p(-gap)
    return alpha, size - _STABLE_DEPTH * gap / alpha, size + xp.log(gap)


class PositiveStableFrailty(Frailty):
    """The law with Laplace transform `exp(-s**alpha)`. The spline is `alpha` times its excess."""

    def given(self, sd: Float[Array, ""]) -> Spread:
        gap = _stable_gap(sd := _floored(sd))
        return Spread.of(_stable_spline, sd, _STABLE_GAP.share(gap), *_stable_constants(gap))

    def log(self, spread: Spread, b: Float[Array, "*node subject"]) -> Float[Array, "*node subject"]:
        alpha, floor, unit = spread.numbers[2:]
        above = unit + spread.spline(spread.standardised(b)) / alpha
        return floor + softplus(above - floor)


def _stable_spline(share: float) -> Float[Array, " z"]:
    """The distribution function is the easy direction, so this moves its arguments until `z` is near the
    sites, and interpolates where they fall."""
    from scipy import special

    gap, sites = max(float(_STABLE_GAP.at(share)), 1e-8), _sites(Z_PIECES)
    alpha, floor, unit = _stable_constants(np.float64(gap))
    z = _Z.at(sites)
    # Right in both tails: Gumbel's quantile below, and one large jump above.
    gumbel = floor + gap / alpha * (_STABLE_DEPTH - np.log(-special.log_ndtr(z)))
    jump = (special.log_ndtr(z) - special.log_ndtr(-z) - special.gammaln(gap)) / alpha
    excess = np.logaddexp(gumbel + np.log(-np.expm1(floor - gumbel)), jump) - unit
    for _ in range(2):
        excess = np.interp(sites, _Z.share(_stable_z(gap, excess)), excess)
    return _interpolate(_Z.share(_stable_z(gap, excess)), alpha * excess)


def _stable_z(gap: float, excess: Float[Array, " point"]) -> Float[Array, " point"]:
    """The normal score of each frailty: by Zolotarev's integral below, and Pollard's in the upper tail."""
    from scipy import special

    alpha, floor, unit = _stable_constants(np.float64(gap))
    logged = np.logaddexp(floor, unit + excess)
    height = alpha * (logged - floor) / gap - _STABLE_DEPTH
    low, z = height < 2, np.empty(len(excess))

    angle = np.pi * (np.arange(256)[:, None] + 0.5) / 256
    sines = [weight * np.log(np.sinc(weight * angle / np.pi)) for weight in (alpha, gap, 1)]
    rate = np.exp(np.minimum((sines[0] + sines[1] - sines[2]) / gap - height[low], 600))
    z[low] = special.ndtri_exp(special.logsumexp(-rate, 0) - np.log(len(angle)))

    # The trapezoid rule in the logarithm of `r`, which is scaled to where the integrand dies away.
    step, turn = 0.2 * alpha, np.pi * gap
    log_r = np.arange(-22, 5, step)[:, None] - (scale := alpha * (unit + excess[~low]))
    r = np.exp(log_r)
    decay = np.exp(r * np.cos(turn) - np.exp(log_r / alpha + logged[~low]) + log_r + scale)
    total = (decay * np.sinc(r * np.sin(turn) / np.pi)).sum(0) * step * np.sin(turn) / np.pi / alpha
    z[~low] = -special.ndtri_exp(np.log(total) - scale)
    return z


FRAILTIES: dict[str, Frailty | None] = {
    "normal": None,
    "gamma": GammaFrailty(),
    "positive_stable": PositiveStableFrailty(),
}
