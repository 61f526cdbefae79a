"""Rules for an expectation over a standard normal: Laplace, Gauss-Hermite and Sobol."""

import functools
from dataclasses import dataclass

import equinox as eqx
import numpy as np
from jaxtyping import Float, Int

from jmjax.kernels.arrays import Array

BLOCK = 5
MAX_NODES = 2**17
MAX_HERMITE_SIZE = 201
TAIL_DEGREES_OF_FREEDOM = 5
ROTATIONS = 256

HERMITE_LADDERS = {
    0: (1,),
    1: (5, 9, 15, 25, 41, 65, 101, 151, 201),
    2: (5, 7, 10, 15, 21, 31, 45, 65),
    3: (3, 5, 7, 10, 15, 21, 31, 45),
    4: (3, 5, 7, 10, 14, 19),
    5: (3, 4, 5, 7, 10),
}
SOBOL_LADDER = (128, 512, 2048, 8192, 32768, 131072)


class Nodes(eqx.Module):
    """A rule as data of one fixed size, so that a finer rule needs no compilation.

    Weights are for a plain integral, divided by the normal's constant.
    """

    points: Float[Array, "block node u"]
    log_weights: Float[Array, "block node"]
    blocks: Int[Array, ""]
    # Subjects take turns through these, so that their sampling errors cancel instead of adding up.
    rotations: Float[Array, "u u rotation"] | None


@dataclass(frozen=True)
class Rule:
    """`size` is nodes per dimension for Gauss-Hermite (one is Laplace), and nodes in all for Sobol."""

    method: str
    size: int
    dimension: int

    @property
    def count(self) -> int:
        return self.size if self.method == "sobol" else self.size**self.dimension

    def __str__(self) -> str:
        dimensions = f"{self.dimension} dimension" + "s" * (self.dimension != 1)
        if self.dimension == 0:
            return "exact, in closed form"
        if self.method == "sobol":
            return f"importance sampling at {self.size:,} Sobol points in {dimensions}"
        if self.size == 1:
            return f"Laplace approximation in {dimensions}"
        return f"adaptive Gauss-Hermite, {self.size} nodes in each of {dimensions}"


def ladder(dimension: int) -> list[Rule]:
    """Ever finer rules for refinement to climb."""
    if dimension in HERMITE_LADDERS:
        return [Rule("gauss_hermite", size, dimension) for size in HERMITE_LADDERS[dimension]]
    return [Rule("sobol", size, dimension) for size in SOBOL_LADDER]


@functools.lru_cache(maxsize=16)
def nodes(rule: Rule, padded: bool = True) -> Nodes:
    points, weights = (_sobol if rule.method == "sobol" else _hermite)(rule.size, rule.dimension)
    room = max(rule.count, ladder(rule.dimension)[-1].count if padded else 0)
    shape = (-(-room // BLOCK), BLOCK)
    spare = (0, shape[0] * BLOCK - rule.count)
    with np.errstate(divide="ignore"):
        log_weights = np.log(weights) + (points**2).sum(1) / 2
    return Nodes(
        np.pad(points, (spare, (0, 0))).reshape(*shape, rule.dimension),
        np.pad(log_weights, spare, constant_values=-np.inf).reshape(shape),
        np.array(-(-rule.count // BLOCK), np.int32),
        _rotations(rule.dimension) if rule.method == "sobol" else None,
    )


def _hermite(size: int, dimension: int) -> tuple[Float[Array, "node u"], Float[Array, " node"]]:
    points, weights = np.polynomial.hermite_e.hermegauss(size)
    grid = np.indices((size,) * dimension).reshape(dimension, size**dimension).T
    return points[grid], (weights / weights.sum())[grid].prod(1)


def _sobol(size: int, dimension: int) -> tuple[Float[Array, "node u"], Float[Array, " node"]]:
    """Mirrored draws from a multivariate t, adjusted so that a normal's first three moments are exact.

    A normal proposal stalls on sparse binary markers, whose posteriors have one heavy side.
    """
    from scipy.special import chdtri, ndtri
    from scipy.stats.qmc import Sobol

    uniform = Sobol(dimension + 1, bits=52, rng=0).random(size // 2)
    freedom = TAIL_DEGREES_OF_FREEDOM
    points = ndtri(uniform[:, 1:]) * np.sqrt(freedom / chdtri(freedom, uniform[:, :1]))
    points = np.concatenate([points, -points])
    radius = (points**2).sum(1)
    weights = np.exp((freedom + dimension) / 2 * np.log1p(radius / freedom) - radius / 2)
    weights /= weights.sum()
    root = np.linalg.cholesky(points.T * weights @ points)
    whitened = np.linalg.solve(root, points.T).T
    return whitened, weights


def _rotations(dimension: int) -> Float[Array, "u u rotation"]:
    draws = np.random.default_rng(0).standard_normal((ROTATIONS, dimension, dimension))
    orthogonal, triangle = np.linalg.qr(draws)
    return (orthogonal * np.sign(np.einsum("rii->ri", triangle))[:, None]).transpose(1, 2, 0).copy()
