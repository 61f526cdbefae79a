"""Families for measurements that may be any number."""

from __future__ import annotations

from typing import Any, ClassVar

import equinox as eqx
import numpy as np
from jaxtyping import Float

from jmjax.kernels.arrays import Array, namespace
from jmjax.kernels.families.base import Anchored, Factored, Parameter
from jmjax.kernels.families.tails import beta_odds, bisect, integrated_tail, log_beta, log_beta_tail
from jmjax.kernels.links import LINKS
from jmjax.kernels.special import log_normal_tail, normal_tail, softplus

SIGMA = Parameter("log", information=2.0, is_scale=True)
DF = Parameter("log", 2.0, 1.0, 0.05, limit=1e4)
LOG_ROOT_TWO_PI = np.log(2 * np.pi) / 2
normal_quantile = LINKS["probit"].apply


class Gaussian(Anchored):
    """With the identity link and one `sigma` it is integrated exactly, by `kernels.markers`."""

    parameters: ClassVar = {"mean": Parameter(other_links=("log",)), "sigma": SIGMA}
    anchor: ClassVar[float] = 0.0
    location_is_mean: ClassVar[bool] = True

    @property
    def log_concave(self) -> bool:  # type: ignore[override]
        return self.link == "identity"

    def distribution(self, *values: Array) -> Any:
        from numpyro.distributions import Normal

        return Normal(*values, validate_args=False)

    def split(self, y: Array, *others: Array) -> tuple[Array, ...]:
        return -others[0], y, namespace(*others).exp(-others[0])

    def log_varying(self, location: Array, *given: Array) -> Array:
        return -(((given[0] - self.mean(location)) * given[1]) ** 2) / 2

    def log_tail(self, y: Array, side: Array, *predictors: Array) -> Array:
        mean, sigma = self.values(*predictors)
        return log_normal_tail(side * (y - mean) / sigma)

    def variance(self, *predictors: Array) -> Array:
        return self.values(*predictors)[1] ** 2

    def quantile(self, probability: Array, *predictors: Array) -> Array:
        """SciPy's, so that simulating and predicting Gaussian markers do not wait for NumPyro's import."""
        mean, sigma = self.values(*predictors)
        return mean + sigma * normal_quantile(probability)

    def start(self, y: Float[Array, " visit"], noise: float, *known: Array) -> dict[str, float]:
        return super().start(y, noise * (abs(y).mean() ** 2 if self.link == "log" else 1))


class StudentT(Factored):
    parameters: ClassVar = {"mean": "identity", "sigma": SIGMA, "df": DF}
    location_is_mean: ClassVar[bool] = True

    def values(self, *predictors: Array) -> list[Array]:
        return super().values(*predictors[:2], DF.levelled(predictors[2]))

    def distribution(self, *values: Array) -> Array:
        from numpyro.distributions import StudentT

        return StudentT(values[2], *values[:2], validate_args=False)

    def split(self, y: Array, *others: Array) -> tuple[Array, ...]:
        centre, sigma, df = self.values(np.zeros(()), *others)
        return self._at("log_prob", (centre, *others), centre), y, sigma**-2 / df, (df + 1) / 2

    def log_varying(self, location: Array, *given: Array) -> Array:
        return -given[2] * namespace(location).log1p((given[0] - location) ** 2 * given[1])

    def log_tail(self, y: Array, side: Array, *predictors: Array) -> Array:
        mean, sigma, df = self.values(*predictors)
        return log_beta_tail(_as_odds((y - mean) / sigma, df), side, df / 2, df / 2)

    def quantile(self, probability: Array, *predictors: Array) -> Array:
        from scipy.special import stdtrit

        mean, sigma, df = self.values(*predictors)
        return mean + sigma * stdtrit(df, probability)


def _as_odds(t: Array, df: Array) -> Array:
    """A t variable is a function of a Beta variable's log odds."""
    xp = namespace(t, df)
    return 2 * xp.arcsinh(t / xp.sqrt(df))


class SkewT(Factored):
    """Jones and Faddy's, whose tails have `df / (1 + exp(+-skew))` times 2 degrees of freedom."""

    parameters: ClassVar = {"mode": "identity", "sigma": SIGMA, "df": DF, "skew": Parameter(information=0.1)}

    def _shapes(self, *others: Array) -> tuple[Array, ...]:
        """`sigma`, the two shapes, and the standard variable's mode."""
        _, sigma, df, skew = self.values(others[0], others[0], DF.levelled(others[1]), others[2])
        a, b = (df * LINKS["logit"].inverse(sign * skew) for sign in (1, -1))
        return sigma, a, b, (a - b) * (df / (2 * a + 1) / (2 * b + 1)) ** 0.5

    def split(self, y: Array, *others: Array) -> tuple[Array, ...]:
        sigma, a, b, mode = self._shapes(*others)
        unit = sigma * (a + b) ** 0.5
        constant = -log_beta(a, b) - (a + b - 1) * np.log(2) - namespace(unit).log(unit)
        return constant, (y + sigma * mode) / unit, 1 / unit, a - b, (a + b + 1) / 2

    def log_varying(self, location: Array, *given: Array) -> Array:
        xp, t = namespace(location), given[0] - location * given[1]
        sign = xp.where(t < 0, -1.0, 1.0)
        return given[2] * sign * xp.log(sign * t + xp.sqrt(1 + t**2)) - given[3] * xp.log(1 + t**2)

    def log_tail(self, y: Array, side: Array, *predictors: Array) -> Array:
        sigma, a, b, mode = self._shapes(*predictors[1:])
        return log_beta_tail(_as_odds((y - predictors[0]) / sigma + mode, a + b), side, a, b)

    def _standard_mean(self, a: Array, b: Array) -> Array:
        xp = namespace(a, b)
        ratio = xp.exp(log_beta(a - 0.5, b - 0.5) - log_beta(a, b)) / (a + b - 1)
        return xp.where((a > 0.5) & (b > 0.5), (a - b) * (a + b) ** 0.5 / 2 * ratio, np.nan)

    def mean(self, *predictors: Array) -> Array:
        sigma, a, b, mode = self._shapes(*predictors[1:])
        return predictors[0] + sigma * (self._standard_mean(a, b) - mode)

    def variance(self, *predictors: Array) -> Array:
        sigma, a, b, _ = self._shapes(*predictors[1:])
        square = (a + b) / 4 * ((a - b) ** 2 + a + b - 2) / ((a - 1) * (b - 1))
        return sigma**2 * np.where((a > 1) & (b > 1), square - self._standard_mean(a, b) ** 2, np.inf)

    def quantile(self, probability: Array, *predictors: Array) -> Array:
        sigma, a, b, mode = self._shapes(*predictors[1:])
        return predictors[0] + sigma * (np.sqrt(a + b) * np.sinh(beta_odds(probability, a, b) / 2) - mode)


class SkewNormal(Factored):
    """Azzalini's, by its mean and standard deviation."""

    parameters: ClassVar = {
        "mean": "identity",
        "sigma": SIGMA,
        "skew": Parameter(spread=2.0, information=0.02, follows_skew=True),
    }
    location_is_mean: ClassVar[bool] = True
    log_concave: ClassVar[bool] = True

    def _standard(self, log_sigma: Array, skew: Array) -> tuple[Array, Array]:
        """The standard variable's mean, and the scale."""
        mean = skew * (2 / np.pi / (1 + skew**2)) ** 0.5
        return mean, namespace(log_sigma).exp(log_sigma) / (1 - mean**2) ** 0.5

    def split(self, y: Array, *others: Array) -> tuple[Array, ...]:
        mean, scale = self._standard(*others)
        return -namespace(scale).log(scale / 2) - LOG_ROOT_TWO_PI, y / scale + mean, 1 / scale, others[1]

    def log_varying(self, location: Array, *given: Array) -> Array:
        z = given[0] - location * given[1]
        return log_normal_tail(-given[2] * z) - z**2 / 2

    def log_tail(self, y: Array, side: Array, *predictors: Array) -> Array:
        (mean, scale), skew = self._standard(*predictors[1:]), predictors[2]
        z = (y - predictors[0]) / scale + mean

        def log_density(z: Array) -> Array:
            return log_normal_tail(-skew * z) - z**2 / 2 + np.log(2) - LOG_ROOT_TWO_PI

        return integrated_tail(log_density, z, side, 0.0, (1 + skew**2 * (skew * z < 0)) ** -0.5)

    def variance(self, *predictors: Array) -> Array:
        return self.values(*predictors)[1] ** 2

    def quantile(self, probability: Array, *predictors: Array) -> Array:
        from scipy.stats import skewnorm

        mean, scale = self._standard(*predictors[1:])
        return predictors[0] + scale * (skewnorm.ppf(probability, predictors[2]) - mean)


class ContaminatedNormal(Anchored):
    """A share of the measurements, `outlier`, have a further normal error of sd `outlier_sigma`."""

    parameters: ClassVar = {
        "mean": "identity",
        "sigma": SIGMA,
        "outlier_sigma": SIGMA._replace(information=0.1),
        "outlier": Parameter("logit", -2.0, 0.7, 0.03),
    }
    anchor: ClassVar[float] = 0.0
    location_is_mean: ClassVar[bool] = True

    def _parts(self, *predictors: Array) -> list[tuple[Array, Array]]:
        """Each normal's log weight and standard deviation."""
        _, sigma, further, _ = self.values(*predictors)
        return [
            (-softplus(predictors[3]), sigma),
            (-softplus(-predictors[3]), (sigma**2 + further**2) ** 0.5),
        ]

    def distribution(self, *values: Array) -> Any:
        from numpyro.distributions import CategoricalProbs, MixtureGeneral, Normal

        mean, sigma, further, share = values
        shares = CategoricalProbs(namespace(share).stack([1 - share, share], -1))
        return MixtureGeneral(shares, [Normal(mean, sigma), Normal(mean, (sigma**2 + further**2) ** 0.5)])

    def split(self, y: Array, *others: Array) -> tuple[Array, ...]:
        (usual, narrow), (rare, wide) = self._parts(others[0], *others)
        log = namespace(*others).log
        odds = usual - rare + log(wide / narrow)
        return rare - log(wide), y, odds, wide**-2 / 2, (narrow**-2 - wide**-2) / 2

    def log_varying(self, location: Array, *given: Array) -> Array:
        square = (given[0] - location) ** 2
        return softplus(given[1] - given[3] * square) - given[2] * square

    def log_tail(self, y: Array, side: Array, *predictors: Array) -> Array:
        each = (
            share + log_normal_tail(side * (y - predictors[0]) / sd) for share, sd in self._parts(*predictors)
        )
        return namespace(*predictors).logaddexp(*each)

    def variance(self, *predictors: Array) -> Array:
        return sum(np.exp(share) * sd**2 for share, sd in self._parts(*predictors))

    def quantile(self, probability: Array, *predictors: Array) -> Array:
        parts = self._parts(*predictors)

        def below(error: Array) -> Array:
            return sum(np.exp(share) * normal_tail(-error / sd) for share, sd in parts)

        return predictors[0] + bisect(below, probability, -9 * parts[1][1], 9 * parts[1][1])

    def start(self, y: Float[Array, " visit"], noise: float, *known: Array) -> dict[str, float]:
        return super().start(y, noise / 2) | {"outlier_sigma": np.log(4 * noise) / 2}


class Quantile(Anchored):
    """The asymmetric Laplace with its kink rounded off: the extended log-F.

    A kink could not be integrated accurately. Its `mean` is the quantile that is modelled.
    """

    parameters: ClassVar = {"quantile": "identity", "sigma": SIGMA._replace(information=1.0)}
    anchor: ClassVar[float] = 0.0
    location_is_mean: ClassVar[bool] = True
    log_concave: ClassVar[bool] = True
    # In units of `sigma`.
    rounding: ClassVar[float] = 0.25

    level: float = eqx.field(static=True, default=0.5)

    @property
    def _shapes(self) -> Array:
        return self.rounding * np.array([1 - self.level, self.level])

    def distribution(self, *values: Array) -> Any:
        """That of a Beta variable's log odds."""
        from numpyro.distributions import Beta, TransformedDistribution
        from numpyro.distributions.transforms import AffineTransform, SigmoidTransform

        steps = [SigmoidTransform().inv, AffineTransform(values[0], values[1] * self.rounding)]
        return TransformedDistribution(Beta(*self._shapes), steps, validate_args=False)

    def split(self, y: Array, *others: Array) -> tuple[Array, ...]:
        return -others[0], y, namespace(*others).exp(-others[0]) / self.rounding

    def log_varying(self, location: Array, *given: Array) -> Array:
        odds = (given[0] - location) * given[1]
        return self._shapes[0] * odds - self.rounding * softplus(odds)

    def log_tail(self, y: Array, side: Array, *predictors: Array) -> Array:
        location, sigma = self.values(*predictors)
        return log_beta_tail((y - location) / sigma / self.rounding, side, *self._shapes)

    def variance(self, *predictors: Array) -> Array:
        from scipy.special import digamma, polygamma

        square = polygamma(1, self._shapes).sum() + np.diff(digamma(self._shapes))[0] ** 2
        return square * (self.values(*predictors)[1] * self.rounding) ** 2

    def quantile(self, probability: Array, *predictors: Array) -> Array:
        location, sigma = self.values(*predictors)
        return location + sigma * self.rounding * beta_odds(probability, *self._shapes)

    def start(self, y: Float[Array, " visit"], noise: float, *known: Array) -> dict[str, float]:
        return super().start(y, noise * np.exp(-(normal_quantile(self.level) ** 2)) / (2 * np.pi))
