"""Every family, at parameters on their own scales, beside the same distribution from SciPy."""

from typing import Any, NamedTuple

import numpy as np
import scales
from scipy import special, stats


class Mixture:
    """Weighted distributions, and masses at single values."""

    def __init__(self, parts, masses=None, least=-np.inf):
        self.parts, self.masses, self.least = parts, masses or {}, least

    def density(self, y):
        rest = sum(w * (law.pmf(y) if hasattr(law, "pmf") else law.pdf(y)) for w, law in self.parts) * (
            y >= self.least
        )
        if not any(hasattr(law, "pmf") for _, law in self.parts):
            rest = np.where(np.isin(y, list(self.masses)), 0, rest)
        return rest + sum(w * (y == value) for value, w in self.masses.items())

    def sf(self, y):
        rest = sum(w * law.sf(np.maximum(y, self.least - 1)) for w, law in self.parts)
        return rest + sum(w * (y < value) for value, w in self.masses.items())

    def moment(self, k):
        return sum(w * law.moment(k) for w, law in self.parts) + sum(w * v**k for v, w in self.masses.items())


def plain(law):
    return Mixture([(1, law)])


def hurdle(law, zero):
    return Mixture([((1 - zero) / law.sf(0), law)], {0: zero}, 1 if hasattr(law, "pmf") else 0)


def skew_normal(mean, sd, skew):
    scale = sd / stats.skewnorm.std(skew)
    return stats.skewnorm(skew, mean - scale * stats.skewnorm.mean(skew), scale)


def skew_t(mode, sigma, df, skew):
    a, b = df * special.expit(skew), df * special.expit(-skew)
    return stats.jf_skew_t(a, b, mode - sigma * (a - b) * np.sqrt(df / (2 * a + 1) / (2 * b + 1)), sigma)


class LogF:
    """An F variable's logarithm, moved and scaled to round off an asymmetric Laplace."""

    def __init__(self, location, sigma, level):
        self.shapes, self.location, self.unit = ((1 - level) / 4, level / 4), location, sigma / 4
        self.law = stats.betaprime(*self.shapes)

    def pdf(self, y):
        odds = np.exp((y - self.location) / self.unit)
        return self.law.pdf(odds) * odds / self.unit

    def sf(self, y):
        return self.law.sf(np.exp((y - self.location) / self.unit))

    def moment(self, k):
        """A quantile marker's `mean` is its quantile, and its variance is taken about that."""
        errors = np.linspace(-600, 600, 120_001) * self.unit
        return self.location**k + (k == 2) * np.trapezoid(
            errors**2 * self.pdf(self.location + errors), errors
        )


def categories(chance, location, cuts):
    return stats.rv_discrete(values=([1, 2, 3, 4], [chance(k, location, cuts) for k in range(4)]))


class Row(NamedTuple):
    values: list[float]
    law: Mixture
    arguments: dict[str, Any] = {}  # noqa: RUF012


GAMMA, LOGNORMAL = stats.gamma(0.8, scale=2 / 0.8), stats.lognorm(0.5, scale=2)
BETA, NEGATIVE = stats.beta(0.3 * 9, 0.7 * 9), stats.nbinom(2.5, 2.5 / 5.5)
TABLE = {
    "gaussian": Row([1, 2], plain(stats.norm(1, 2))),
    "student_t": Row([1, 2, 3.5], plain(stats.t(3.5, 1, 2))),
    "skew_normal": Row([1, 2, -4], plain(skew_normal(1, 2, -4))),
    "skew_t": Row([1, 2, 9, 0.6], plain(skew_t(1, 2, 9, 0.6))),
    "contaminated_normal": Row([1, 3, 4, 0.1], Mixture([(0.9, stats.norm(1, 3)), (0.1, stats.norm(1, 5))])),
    "quantile": Row([1, 2], plain(LogF(1, 2, 0.8)), {"quantile": 0.8}),
    "lognormal": Row([2, 0.5], plain(LOGNORMAL)),
    "gamma": Row([2, 0.8], plain(GAMMA)),
    "beta": Row([0.3, 9], plain(BETA), {"link": "probit"}),
    "bernoulli": Row([0.3], plain(stats.bernoulli(0.3)), {"link": "cloglog"}),
    "binomial": Row([0.3, 7], plain(stats.binom(7, 0.3)), {"trials": 7, "link": "probit"}),
    "beta_binomial": Row([0.3, 9, 7], plain(stats.betabinom(7, 2.7, 6.3)), {"trials": 7}),
    "poisson": Row([3], plain(stats.poisson(3))),
    "negative_binomial": Row([3, 2.5], plain(NEGATIVE)),
    "ordinal": Row(
        [0.5, 0.6, 1], plain(categories(scales.ordinal, 0, [0, 0.6, 1.6])), {"levels": list("abcd")}
    ),
    "continuation_ratio": Row(
        [0.5, -0.6, 1], plain(categories(scales.continuation, 0, [0, -0.6, 1])), {"levels": list("abcd")}
    ),
    "hurdle_lognormal": Row([2, 0.5, 0.2], hurdle(LOGNORMAL, 0.2)),
    "hurdle_gamma": Row([2, 0.8, 0.2], hurdle(GAMMA, 0.2)),
    "hurdle_poisson": Row([1.2, 0.2], hurdle(stats.poisson(1.2), 0.2)),
    "hurdle_negative_binomial": Row([3, 2.5, 0.2], hurdle(NEGATIVE, 0.2)),
    "zero_inflated_poisson": Row([3, 0.2], Mixture([(0.8, stats.poisson(3))], {0: 0.2})),
    "zero_inflated_negative_binomial": Row([3, 2.5, 0.2], Mixture([(0.8, NEGATIVE)], {0: 0.2})),
    "zero_inflated_beta": Row([0.3, 9, 0.2], hurdle(BETA, 0.2), {"link": "cloglog"}),
    "zero_one_inflated_beta": Row([0.3, 9, 0.25, 0.2], Mixture([(0.6, BETA)], {0: 0.2, 1: 0.2})),
}
