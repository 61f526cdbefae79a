"""A bounded score that is Gaussian after a rising link, which is estimated.

The link takes the score's ends to 0 and 1. A value at an end is censored there.
"""

from __future__ import annotations

import abc
import functools
import itertools
from typing import Any, ClassVar

import equinox as eqx
import numpy as np
from jaxtyping import Float

from jmjax.kernels.arrays import Array, namespace
from jmjax.kernels.bases import b_splines, integrals
from jmjax.kernels.curves import PiecewisePolynomial
from jmjax.kernels.families.base import Factored, Parameter
from jmjax.kernels.links import LINKS
from jmjax.kernels.special import log_normal_tail, normal_tail, softplus

# The Beta density may be infinite at 0 and 1, so the ends lie this share of the range inside them.
MARGIN = 0.02
BETA_NODES = 20
# Of the score's range, for its moments and quantiles.
SEGMENTS = 48


class Monotone(Factored):
    parameters: ClassVar = {"mean": "identity", "sigma": Parameter("log", -2.0, 1.0, 2.0, is_scale=True)}
    log_concave: ClassVar[bool] = True

    ends: tuple[float, float] = eqx.field(static=True, default=(0.0, 1.0))

    @abc.abstractmethod
    def transform(self, share: Array, *shape: Array) -> tuple[Array, Array]:
        """The link at this share of the range, and the logarithm of its slope."""

    @property
    def _range(self) -> float:
        return self.ends[1] - self.ends[0]

    def _share(self, y: Array) -> Array:
        return namespace(y).clip((y - self.ends[0]) / self._range, 0, 1)

    def split(self, y: Float[Array, "*rows"], *others: Array) -> tuple[Array, ...]:
        log_sigma, *shape = others
        linked, log_slope = self.transform(self._share(y), *shape)
        constant = log_slope - log_sigma - np.log(self._range * np.sqrt(2 * np.pi))
        return constant, linked, namespace(log_sigma).exp(-log_sigma)

    def log_varying(self, location: Array, *given: Array) -> Array:
        return -(((given[0] - location) * given[1]) ** 2) / 2

    def log_tail(self, y: Array, side: Array, *predictors: Array) -> Array:
        location, log_sigma = predictors[:2]
        return log_normal_tail(side * (self._share(y) - location) * namespace(log_sigma).exp(-log_sigma))

    def _moment(self, power: int, location: Array, log_sigma: Array, *shape: Array) -> Array:
        """Of the share of the range, as an integral of the chance of exceeding each."""
        nodes, weights = np.polynomial.legendre.leggauss(SEGMENTS)
        xp = namespace(location, log_sigma, *shape)
        share, weights = (nodes + 1) / 2, weights / 2
        linked = self.transform(share, *(xp.asarray(each)[..., None] for each in shape))[0]
        factors, precision = weights * power * share ** (power - 1), xp.exp(-log_sigma)
        if xp is np:
            return sum(
                w * normal_tail((linked[..., k] - location) * precision) for k, w in enumerate(factors)
            )
        return (normal_tail((linked - location[..., None]) * precision[..., None]) * factors).sum(-1)

    def mean(self, *predictors: Array) -> Float[Array, "*rows"]:
        return self.ends[0] + self._range * self._moment(1, *predictors)

    def variance(self, *predictors: Array) -> Float[Array, "*rows"]:
        return self._range**2 * (self._moment(2, *predictors) - self._moment(1, *predictors) ** 2)

    def quantile(self, probability: Float[Array, "*rows"], *predictors: Array) -> Float[Array, "*rows"]:
        """From a table of the link, then Newton steps within the segment found."""
        location, log_sigma, *shape = predictors
        wanted = location + np.exp(log_sigma) * LINKS["probit"].apply(probability)
        table = [self.transform(np.array(k / SEGMENTS), *shape)[0] for k in range(SEGMENTS + 1)]
        rises = (np.clip((wanted - a) / (b - a + 1e-300), 0, 1) for a, b in itertools.pairwise(table))
        share = sum(rises) / SEGMENTS
        linked, log_slope = self.transform(share, *shape)
        step = np.clip((wanted - linked) * np.exp(-log_slope), -0.5 / SEGMENTS, 0.5 / SEGMENTS)
        return self.ends[0] + self._range * np.clip(share + step, 0, 1)

    def linearise(self, y: Float[Array, " visit"], *known: Array) -> tuple[Float[Array, " visit"], None]:
        return self._share(y), None


class BetaLink(Monotone):
    """A Beta distribution function, rescaled. Short of 0 and 1, any shapes give a rising curve."""

    def declared(self) -> dict[str, Any]:
        return {
            **self.parameters,
            **dict.fromkeys(["shape1", "shape2"], Parameter(usual=1.0, information=0.5)),
        }

    def transform(self, share: Array, *shape: Array) -> tuple[Array, Array]:
        xp, (first, second) = namespace(share, *shape), shape
        nodes, weights = np.polynomial.legendre.leggauss(BETA_NODES)

        def inside(share: Array) -> Array:
            return (share + MARGIN) / (1 + 2 * MARGIN)

        def area(share: Array) -> Array:
            """Over log odds, in which the integrand is smooth."""
            low, high = (LINKS["logit"].apply(inside(xp.asarray(end))) for end in (0.0, share))
            odds = low + (high - low)[..., None] * (nodes + 1) / 2
            a, b = (xp.asarray(each)[..., None] for each in shape)
            return (xp.exp(a * odds - (a + b) * softplus(odds)) * weights).sum(-1) * (high - low) / 2

        whole, at = area(1.0), inside(share)
        log_density = (first - 1) * xp.log(at) + (second - 1) * xp.log1p(-at)
        return area(share) / whole, log_density - xp.log(whole * (1 + 2 * MARGIN))


class SplineLink(Monotone):
    """A sum of I-splines. Its slope is a quadratic spline, whose coefficients are relative to the first."""

    knots: tuple[float, ...] = eqx.field(static=True, default=())

    def declared(self) -> dict[str, Any]:
        role = Parameter("log", spread=1.5, information=0.1)
        return {**self.parameters, **{f"slope[{k}]": role for k in range(2, len(self.knots) + 4)}}

    def transform(self, share: Array, *shape: Array) -> tuple[Array, Array]:
        xp, (slopes, areas) = namespace(share, *shape), _splines(tuple(self._share(np.array(self.knots))))
        weights, share = [1.0, *map(xp.exp, shape)], xp.asarray(share)

        def total(columns: Array) -> Array:
            return sum(weight * column for weight, column in zip(weights, columns, strict=True))

        whole = total(areas(np.array(1.0)))
        return total(areas(share)) / whole, xp.log(total(slopes(share)) / whole)


@functools.lru_cache(maxsize=32)
def _splines(knots: tuple[float, ...]) -> tuple[PiecewisePolynomial, PiecewisePolynomial]:
    slopes = b_splines(np.pad([0, *knots, 1], 2, mode="edge"), 2)
    return slopes, integrals(slopes)


MONOTONE: dict[str, Monotone] = {"beta": BetaLink(), "ispline": SplineLink()}
