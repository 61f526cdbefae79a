"""Rules for an expectation over a standard normal: Laplace, Gauss-Hermite and Sobol."""

import functools
import math
from dataclasses import dataclass, replace

import equinox as eqx
import numpy as np
from jaxtyping import Float, Int

from jmjax.kernels.arrays import Array

BLOCK = 5
MAX_NODES = 2**17
MAX_HERMITE_SIZE = 201
TAIL_DEGREES_OF_FREEDOM = 5
ROTATIONS = 256

MAX_HERMITE_DIMENSION = 5

# Gauss-Hermite nodes in each dimension, for a group of one dimension and of several.
SINGLE_LADDER = (5, 9, 15, 25, 41, 65, 101, 151, 201)
JOINT_LADDER = (3, 5, 7, 10, 15, 21, 31, 45, 65)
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
    """A rule over groups of dimensions: those of non-Gaussian markers, then those that only hazards read.

    For Gauss-Hermite, `sizes` is each group's nodes per dimension, and one node is Laplace. A sparse
    binary marker needs many more than a hazard does. For Sobol, it is the one total.
    """

    method: str
    groups: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def first(cls, groups: tuple[int, ...]) -> "Rule":
        if sum(groups) > MAX_HERMITE_DIMENSION:
            return cls("sobol", groups, SOBOL_LADDER[:1])
        return cls("gauss_hermite", groups, tuple(5 if size == 1 or groups == (2,) else 3 for size in groups))

    @property
    def dimension(self) -> int:
        return sum(self.groups)

    @property
    def per_dimension(self) -> list[int]:
        return np.repeat(self.sizes, self.groups).tolist() if self.groups else []

    @property
    def count(self) -> int:
        return self.sizes[0] if self.method == "sobol" else math.prod(self.per_dimension)

    def finer(self, group: int) -> "Rule | None":
        """The next rule for one of `sizes`, or None at the limit."""
        ladder = SOBOL_LADDER if self.method == "sobol" else JOINT_LADDER if self.groups[group] > 1 else SINGLE_LADDER
        size = next((size for size in ladder if size > self.sizes[group]), MAX_NODES + 1)
        rule = replace(self, sizes=(*self.sizes[:group], size, *self.sizes[group + 1 :]))
        return rule if rule.count <= MAX_NODES else None

    def __str__(self) -> str:
        dimensions = f"{self.dimension} dimension" + "s" * (self.dimension != 1)
        if self.dimension == 0:
            return "exact, in closed form"
        if self.method == "sobol":
            return f"importance sampling at {self.count:,} Sobol points in {dimensions}"
        if self.count == 1:
            return f"Laplace approximation in {dimensions}"
        return f"adaptive Gauss-Hermite with {' x '.join(map(str, self.per_dimension))} nodes"


@functools.lru_cache(maxsize=16)
def nodes(rule: Rule, padded: bool = True) -> Nodes:
    points, weights = _sobol(rule.count, rule.dimension) if rule.method == "sobol" else _hermite(rule.per_dimension)
    room = min(MAX_NODES, MAX_HERMITE_SIZE**rule.dimension) if padded else 0
    room = max(room, rule.count)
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


def _hermite(sizes: list[int]) -> tuple[Float[Array, "node u"], Float[Array, " node"]]:
    points, weights = np.zeros((1, 0)), np.ones(1)
    for size in sizes:
        line, shares = np.polynomial.hermite_e.hermegauss(size)
        points = np.column_stack([np.repeat(points, size, 0), np.tile(line, len(points))])
        weights = np.outer(weights, shares / shares.sum()).ravel()
    return points, weights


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
