"""Matrices that are functions of coefficients, under NumPy or JAX.

They are the covariance of a block of random effects, and the correlations of a visit's errors.
"""

from __future__ import annotations

import equinox as eqx
import numpy as np
from jaxtyping import Float

from jmjax.kernels.arrays import Array, HostModule, namespace
from jmjax.kernels.families import Parameter

# A standard deviation whose coefficient may change sign, so that zero is an ordinary point.
FOLDED = Parameter("abs", information=0.2, is_scale=True)


class Structure(HostModule):
    """Effects whose covariance is the square of the first term, times `shape` of the others.

    By itself it is independent effects with one variance.
    """

    size: int = eqx.field(static=True)

    def shape(self, *others: Float[Array, "*draw 1 1"]) -> Float[Array, "*#draw size size"]:
        """It must be positive definite, and take complex numbers."""
        return np.eye(self.size)

    def covariance(self, terms: Float[Array, "*draw term"]) -> Float[Array, "*draw size size"]:
        sd, *others = namespace(terms).moveaxis(terms, -1, 0)[..., None, None]
        return sd**2 * self.shape(*others)

    def root(self, terms: Float[Array, "*draw term"]) -> Float[Array, "*draw size size"]:
        sd, *others = np.moveaxis(terms, -1, 0)[..., None, None]
        return sd * np.linalg.cholesky(self.shape(*others))

    def pull(
        self, terms: Float[Array, " term"], gradient: Float[Array, "size size"]
    ) -> Float[Array, " term"]:
        """A gradient in the covariance, as one in the terms. A complex step is exact to rounding."""
        return (self.covariance(terms + 1e-100j * np.eye(len(terms))).imag * gradient).sum((1, 2)) / 1e-100


class Copies(HostModule):
    """Further effects, in sets that are independent of all else. Each has the covariance of some others."""

    effects: tuple[int, ...] = eqx.field(static=True, default=())
    count: int = eqx.field(static=True, default=0)

    @property
    def size(self) -> int:
        return self.count * len(self.effects)

    def of(self, matrix: Float[Array, "*draw estimated column"]) -> list[Float[Array, "*draw own own"]]:
        """The block of a covariance, or of its factor, for each set. A factor's own columns come last."""
        rows = np.array(self.effects, int)
        columns = rows + matrix.shape[-1] - matrix.shape[-2]
        return [matrix[..., rows[:, None], columns]] * self.count if self.count else []

    def pull(self, gradient: Float[Array, "b b"]) -> Float[Array, "b b"]:
        """With the gradient in the copies, which come last, added to that in their originals."""
        if not self.count:
            return gradient
        sets = gradient[-self.size :, -self.size :].reshape(2 * (self.count, len(self.effects)))
        total = np.array(gradient)
        total[np.ix_(self.effects, self.effects)] += np.trace(sets, 0, 0, 2)
        return total


def block_diagonal(first: Float[Array, "*draw row column"], *others: Array) -> Array:
    xp = namespace(first, *others)
    for other in others:
        leading, (rows, columns) = [(0, 0)] * (first.ndim - 2), first.shape[-2:]
        first = xp.pad(first, [*leading, (0, other.shape[-2]), (0, other.shape[-1])])
        first += xp.pad(other, [*leading, (rows, 0), (columns, 0)])
    return first


class Correlations(HostModule):
    """A correlation matrix, valid for any coefficients: they are its partial correlations on Fisher's scale.

    Pairs go along the rows of the upper triangle, and each is given the members before its first.
    """

    size: int = eqx.field(static=True)

    @property
    def pairs(self) -> tuple[Array, Array]:
        first, second = np.triu_indices(self.size, 1)
        return first, second

    def _square(self, values: Float[Array, "pair *any"]) -> Float[Array, "size size *any"]:
        """Below the diagonal."""
        place = np.eye(self.size**2)[:, self.pairs[1] * self.size + self.pairs[0]]
        return namespace(values).tensordot(place.reshape(self.size, self.size, -1), values, 1)

    def root(self, free: Float[Array, "pair *any"]) -> Float[Array, "size size *any"]:
        xp = namespace(free)
        log_rest = self._square(_log_unexplained(free)) / 2
        unit = np.eye(self.size).reshape(self.size, self.size, *[1] * (free.ndim - 1))
        return (self._square(xp.tanh(free)) + unit) * xp.exp(log_rest.cumsum(1) - log_rest)

    def matrix(self, free: Float[Array, "pair *any"]) -> Float[Array, "size size *any"]:
        root = self.root(free)
        return (root[:, None] * root).sum(2)

    def to_reported(self, free: Float[Array, "pair *any"]) -> Float[Array, "pair *any"]:
        return self.matrix(free)[self.pairs]

    @np.errstate(all="ignore")
    def from_reported(self, reported: Float[Array, " pair"]) -> Float[Array, " pair"]:
        """Not finite unless the matrix is positive definite."""
        xp, lower, partials = namespace(reported), self._square(reported), []
        rest = lower + lower.T + np.eye(self.size)
        while len(rest) > 1:
            partials.append(rest[0, 1:] / xp.sqrt(rest[0, 0] * xp.diag(rest)[1:]))
            rest = rest[1:, 1:] - xp.outer(rest[0, 1:], rest[0, 1:]) / rest[0, 0]
        return xp.arctanh(xp.concatenate(partials))

    def log_determinant(self, free: Float[Array, " pair"]) -> Float[Array, ""]:
        return _log_unexplained(free).sum()

    def log_jacobian(self, free: Float[Array, " pair"]) -> Float[Array, ""]:
        """Of `to_reported`."""
        return _log_unexplained(free) @ (self.size - self.pairs[0]) / 2

    def draw(self, concentration: float, count: int, rng: np.random.Generator) -> Float[Array, "draw pair"]:
        """Under LKJ the partial correlations are independent, with those powers."""
        power = concentration - 1 + (self.size - self.pairs[0]) / 2
        return np.arctanh((2 * rng.beta(power, power, (count, len(power))) - 1) * (1 - 1e-9))


def _log_unexplained(free: Array) -> Array:
    """`log(1 - tanh(free)**2)`."""
    return 2 * (np.log(2) - namespace(free).logaddexp(free, -free))
