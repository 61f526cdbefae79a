"""The sampler's picture of the posterior as a normal, and how draws and gradients improve it."""

from __future__ import annotations

import equinox as eqx
import numpy as np
from jaxtyping import Float

from jmjax.kernels.arrays import Array, namespace

# The present metric counts as this many draws, and one more for every few parameters.
PRIOR_DRAWS = 5
PARAMETERS_PER_DRAW = 4
# A warm-up cannot improve on the curvature in more dimensions than this, and would take long to try.
MOST_DENSE = 600


class Metric(eqx.Module):
    """A position is `centre + root @ x` for a near standard normal `x`. The root is dense, then diagonal."""

    centre: Float[Array, " size"]
    dense: Float[Array, "parameter parameter"]
    inverse: Float[Array, "parameter parameter"]
    diagonal: Float[Array, " size-parameter"]

    @classmethod
    def unit(cls, parameters: int, size: int) -> "Metric":
        parameters *= parameters <= MOST_DENSE
        return cls(np.zeros(size), np.eye(parameters), np.eye(parameters), np.ones(size - parameters))

    def times(self, x: Float[Array, "*any size"], inverse: bool = False, transposed: bool = False) -> Array:
        dense, diagonal = (self.inverse, 1 / self.diagonal) if inverse else (self.dense, self.diagonal)
        head, tail = x[..., : len(dense)], x[..., len(dense) :]
        return namespace(x).concatenate([head @ (dense if transposed else dense.T), tail * diagonal], axis=-1)


class Moments(eqx.Module):
    """Sums over draws of `x` and of the gradient in it. They add, and do not grow with the draws."""

    count: Float[Array, ""]
    sums: Float[Array, "2 size"]
    products: Float[Array, "2 parameter parameter"]
    squares: Float[Array, "2 size-parameter"]

    @classmethod
    def of(cls, metric: Metric, positions: Float[Array, "draw size"], gradients: Array) -> "Moments":
        xp = namespace(positions)
        both = xp.stack(
            [metric.times(positions - metric.centre, inverse=True), metric.times(gradients, transposed=True)]
        )
        head, tail = xp.split(both, [len(metric.dense)], axis=2)
        return cls(np.float64(len(positions)), both.sum(1), head.swapaxes(1, 2) @ head, (tail**2).sum(1))

    @classmethod
    def none(cls, metric: Metric) -> "Moments":
        return cls.of(metric, *np.zeros((2, 0, len(metric.centre))))

    def __add__(self, other: "Moments") -> "Moments":
        return Moments(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))

    def refit(self, metric: Metric) -> tuple[Metric, float]:
        """The normal nearest in Fisher divergence, and the largest log change in a standard deviation.

        Its covariance is the geometric mean of the draws' and the inverse of the gradients'. Their noise
        cancels where the posterior is normal, so a few draws suffice.
        """
        size, means = len(metric.dense), self.sums / self.count
        head, tail = np.split(means, [size], axis=1)
        scatter = self.products - self.count * head[:, :, None] * head[:, None]
        of_draws, of_gradients = scatter + (PRIOR_DRAWS + size / PARAMETERS_PER_DRAW) * np.eye(size)
        whiten = np.linalg.cholesky(of_gradients)
        values, vectors = np.linalg.eigh(whiten.T @ of_draws @ whiten)
        root = np.linalg.solve(whiten.T, vectors * values**0.25)
        spreads = self.squares - self.count * tail**2 + PRIOR_DRAWS
        diagonal = (spreads[0] / spreads[1]) ** 0.25
        shift = means[0] + np.concatenate([root @ (head[1] @ root), diagonal**2 * tail[1]])
        dense = metric.dense @ root
        fitted = Metric(
            metric.centre + metric.times(shift), dense, np.linalg.inv(dense), metric.diagonal * diagonal
        )
        changes = np.linalg.svd(root, compute_uv=False) if size else diagonal
        return fitted, float(abs(np.log(changes)).max())
