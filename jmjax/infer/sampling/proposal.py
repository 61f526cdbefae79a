"""The distribution that importance sampling draws from: near the normal approximation, with heavy tails."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jmjax.kernels.arrays import Array

# Most draws are Student's t in each direction. Hyperparameters have the heavier tails.
FREEDOM, HYPER_FREEDOM = 15.0, 4.0
# The rest are a wide multivariate t, which reaches where several parameters are large together.
WIDE_FREEDOM, WIDE_SCALE = 3.0, 1.4


@dataclass(frozen=True)
class Proposal:
    centre: Float[Array, " size"]
    covariance: Float[Array, "size size"]
    hyperparameters: int

    def draw(self, count: int, rng: np.random.Generator) -> tuple[Float[Array, "draw size"], Array]:
        """Draws, and their log density up to a constant."""
        size = len(self.centre)
        # In many dimensions, few wide draws land anywhere likely.
        wide = int(count * np.clip(2 / size, 0.1, 0.25))
        freedom = np.where(np.arange(size) < size - self.hyperparameters, FREEDOM, HYPER_FREEDOM)
        x = rng.standard_t(freedom, (count, size))
        stretch = WIDE_SCALE * np.sqrt(WIDE_FREEDOM / rng.chisquare(WIDE_FREEDOM, (wide, 1)))
        x[:wide] = stretch * rng.standard_normal((wide, size))
        apart = sum(_log_t(column[:, None], own) for column, own in zip(x.T, freedom, strict=True))
        together = _log_t(x / WIDE_SCALE, WIDE_FREEDOM) - size * np.log(WIDE_SCALE)
        # Triangular from the last, so that each hyperparameter keeps its own tail.
        root = np.linalg.cholesky(self.covariance[::-1, ::-1])[::-1, ::-1]
        return self.centre + x @ root.T, np.logaddexp(np.log(count - wide) + apart, np.log(wide) + together)

    def matching(self, draws: Float[Array, "draw size"], weights: Float[Array, " draw"]) -> "Proposal":
        """Moved towards the weighted moments, as far as their number allows."""
        trust = 1 / (1 + 3 * len(self.centre) * (weights**2).sum())
        mean, covariance = weights @ draws, np.cov(draws.T, aweights=weights, ddof=0)
        return Proposal(
            self.centre + trust * (mean - self.centre),
            self.covariance + trust * (covariance - self.covariance),
            self.hyperparameters,
        )


def _log_t(x: Float[Array, "draw size"], freedom: float) -> Float[Array, " draw"]:
    size = x.shape[1]
    constant = (
        math.lgamma((freedom + size) / 2) - math.lgamma(freedom / 2) - size / 2 * np.log(np.pi * freedom)
    )
    return constant - (freedom + size) / 2 * np.log1p((x**2).sum(1) / freedom)
