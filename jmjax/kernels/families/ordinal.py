"""Ordered categories. `threshold[k]` lies above the `k`th of them, and the first is 0."""

from __future__ import annotations

import abc
import itertools
from typing import Any, ClassVar

import equinox as eqx
import numpy as np
from jaxtyping import Bool, Float

from jmjax.kernels.arrays import Array, namespace
from jmjax.kernels.families.base import Factored, Family, Parameter
from jmjax.kernels.links import LINKS, NOISE, log_chance, log_one_minus_exp
from jmjax.kernels.special import at_least, finite_exp, is_single, normal_tail, softplus

# Stands for the cuts below the lowest category and above the highest.
FAR = 1e4
LOCATION = Parameter("logit", other_links=("probit", "cloglog"))


class Categorical(Factored):
    """Its parameters are the location, the thresholds and, if `shifted`, what adds to it at each."""

    parameters: ClassVar = {"location": LOCATION}
    threshold: eqx.AbstractClassVar[Parameter]
    discrete: ClassVar[bool] = True
    log_concave: ClassVar[bool] = True

    # The number that stands for each category.
    scores: tuple[float, ...] = eqx.field(static=True, default=())
    shifted: bool = eqx.field(static=True, default=False)

    def declared(self) -> dict[str, Any]:
        cuts = range(1, len(self.scores))
        shift = Parameter(spread=NOISE["logit"], information=0.1, shifts_threshold=True)
        shifts = {f"above[{k}]": shift for k in cuts if self.shifted}
        return {**self.parameters, **{f"threshold[{k}]": self.threshold for k in cuts[1:]}, **shifts}

    @abc.abstractmethod
    def _thresholds(self, free: tuple[Array, ...]) -> list[Array]: ...

    @abc.abstractmethod
    def above(self, location: Array, *others: Array) -> list[Array]:
        """The chance of being above each category but the last."""

    def cuts(self, others: tuple[Array, ...]) -> list[Array]:
        count = len(self.scores) - 2
        shifts = others[count:] or [0.0] * (count + 1)
        return [
            cut - shift for cut, shift in zip([0.0, *self._thresholds(others[:count])], shifts, strict=True)
        ]

    def allows(self, y: Float[Array, " visit"], *known: Array) -> Bool[Array, " visit"]:
        return np.isin(y, self.scores)

    def _expected(self, values: Array, *predictors: Array) -> Array:
        return values[0] + sum(
            step * p for step, p in zip(np.diff(values), self.above(*predictors), strict=True)
        )

    def mean(self, *predictors: Array) -> Float[Array, "*rows"]:
        return self._expected(np.array(self.scores), *predictors)

    def variance(self, *predictors: Array) -> Float[Array, "*rows"]:
        return self._expected(np.square(self.scores), *predictors) - self.mean(*predictors) ** 2

    def quantile(self, probability: Float[Array, "*rows"], *predictors: Array) -> Float[Array, "*rows"]:
        return np.take(self.scores, sum(1 * (probability > 1 - p) for p in self.above(*predictors)))

    def prior_unit(self, linearised: Float[Array, " visit"]) -> float:
        return NOISE[self.link]

    def _shares_above(self, y: Float[Array, " visit"]) -> Float[Array, " cut"]:
        return np.array([np.mean(y > score) for score in self.scores[:-1]]).clip(1e-6, 1 - 1e-6)

    def linearise(self, y: Float[Array, " visit"], *known: Array) -> tuple[Float[Array, " visit"], float]:
        """Each category's middle on a normal scale, widened for the noise that it hides."""
        above, unit = self._shares_above(y), NOISE[self.link]
        edges = np.concatenate([[1], above, [0]])
        middles = -LINKS["probit"].apply((edges[1:] + edges[:-1]) / 2)[np.searchsorted(self.scores, y)]
        noise = unit**2 / max(middles.var(), 0.1)
        return LINKS[self.link].apply(above[0]) + (middles - middles.mean()) * noise / unit, noise


class Ordinal(Categorical):
    """`link(P(y > k)) = location - threshold[k]`. Its free parameters are the logarithms of the gaps.

    NumPyro's `OrderedLogistic` subtracts chances, and so gives minus infinity far out and where cuts meet.
    """

    threshold: ClassVar[Parameter] = Parameter("log", 0.7, 1.5, 0.3, adds_to_last=True)

    def _thresholds(self, free: tuple[Array, ...]) -> list[Array]:
        return list(itertools.accumulate(namespace(gap).exp(gap) for gap in free))

    def cuts(self, others: tuple[Array, ...]) -> list[Array]:
        """Shifts may put them out of order, and the category between then has no chance."""
        cuts = super().cuts(others)
        return list(itertools.accumulate(cuts, namespace(*others).maximum)) if self.shifted else cuts

    def above(self, location: Array, *others: Array) -> list[Array]:
        return [LINKS[self.link].inverse(location - cut) for cut in self.cuts(others)]

    def split(self, y: Float[Array, "*rows"], *others: Array) -> tuple[Array, ...]:
        """The cuts on either side of each value."""
        cuts, scores = [-FAR, *self.cuts(others), FAR], self.scores
        lower, upper = (
            sum((y == k) * cut for k, cut in zip(scores, side, strict=False)) for side in (cuts, cuts[1:])
        )
        return log_one_minus_exp(upper - lower) * (self.link == "logit"), lower, upper

    def log_varying(self, location: Array, *given: Array) -> Array:
        """Each form keeps its digits in both tails."""
        xp, (high, low) = namespace(location), (location - cut for cut in given)
        if self.link == "logit":
            return -softplus(-high) - softplus(low)
        if self.link == "cloglog":
            return log_one_minus_exp(finite_exp(high) - finite_exp(low)) - finite_exp(low)
        near, far = (xp.where(high + low > 0, a, -b) for a, b in ((low, high), (high, low)))
        # Further out than this, the chance would round to zero.
        edge = 6 if is_single(near) else 30
        between = normal_tail(xp.minimum(near, edge)) - normal_tail(far - xp.maximum(near - edge, 0))
        return xp.log(at_least(between, 1e-300)) - (xp.maximum(near, edge) ** 2 - edge**2) / 2

    def start(self, y: Float[Array, " visit"], noise: float, *known: Array) -> dict[str, float]:
        gaps = np.log(np.maximum(-np.diff(LINKS[self.link].apply(self._shares_above(y))), 1e-3))
        return super().start(y, noise) | {f"threshold[{k + 2}]": gap for k, gap in enumerate(gaps)}


class ContinuationRatio(Categorical):
    """`link(P(y > k | y >= k)) = location - threshold[k]`."""

    threshold: ClassVar[Parameter] = Parameter(spread=NOISE["logit"], information=0.1)

    def _thresholds(self, free: tuple[Array, ...]) -> list[Array]:
        return list(free)

    def above(self, location: Array, *others: Array) -> list[Array]:
        onward = (LINKS[self.link].inverse(location - cut) for cut in self.cuts(others))
        return list(itertools.accumulate(onward, lambda reached, chance: reached * chance))

    def split(self, y: Float[Array, "*rows"], *others: Array) -> tuple[Array, ...]:
        return 0 * y, y, *(cut + 0 * y for cut in self.cuts(others))

    def log_varying(self, location: Array, *given: Array) -> Array:
        y, *cuts = given
        each = zip(self.scores, cuts, strict=False)
        return sum((y >= k) * log_chance(self.link, location - cut, y > k) for k, cut in each)

    def start(self, y: Float[Array, " visit"], noise: float, *known: Array) -> dict[str, float]:
        above = self._shares_above(y)
        onward = LINKS[self.link].apply((above / np.append(1, above[:-1])).clip(0.01, 0.99))
        found = {f"threshold[{k + 2}]": onward[0] - each for k, each in enumerate(onward[1:])}
        return super().start(y, noise) | found


class Chance(Family):
    """Its mean is the probability of one of another family's values."""

    family: Family
    score: float = eqx.field(static=True)

    def mean(self, *predictors: Array) -> Float[Array, "*rows"]:
        return np.exp(self.family.log_kernel(np.float64(self.score), *predictors))
