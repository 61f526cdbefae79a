"""Rules for an expectation over a standard normal: Laplace, Gauss-Hermite and Sobol."""

import functools
import math
from dataclasses import dataclass, replace

import equinox as eqx
import numpy as np
from jaxtyping import Float, Int

from jmjax.kernels.arrays import Array

BLOCK = 5
MAX_NODES = 2**19
MAX_HERMITE_SIZE = 201
TAIL_DEGREES_OF_FREEDOM = 8
# A skewed posterior is wider than its curvature at the mode says.
WIDENING = 1.15
ROTATIONS = 256

# With more dimensions than this from non-Gaussian markers, too many matter for a grid.
MAX_GRID_DIMENSION = 4
MAX_PRINCIPAL_NODES = 2**15

# The sizes that refinement climbs through.
LADDERS = {
    "gauss_hermite": (5, 7, 10, 15, 21, 31, 45, 65, 101, 151, 201),
    "principal": (1, 3, 5, 7, 10, 15, 21, 31, 45, 65, 101),
    "sobol": (512, 2048, 8192, 32768, 131072, 524288),
}


class Nodes(eqx.Module):
    """A rule as data of one fixed size, so that a finer rule needs no compilation.

    Weights are for a plain integral, divided by the normal's constant.
    """

    points: Float[Array, "block node u"]
    log_weights: Float[Array, "block node"]
    # How many blocks are in use. None means all: a loop of fixed length, which JAX can reverse twice.
    blocks: Int[Array, ""] | None
    # Whether the axes follow each subject's principal directions, the most informed first.
    principal: bool = eqx.field(static=True)
    # Subjects take turns through these, so that their sampling errors cancel instead of adding up.
    rotations: Float[Array, "u u rotation"] | None
    # Sampling error puts a kink where a covariance turns singular. This share of each variance, added,
    # rounds it off; it shrinks with the number of points, so refinement sees its effect too.
    ridge: Float[Array, ""] | None


@dataclass(frozen=True)
class Rule:
    """`sizes` is the nodes on every axis for `gauss_hermite` (one is Laplace), and in all for `sobol`.

    `principal` is Gauss-Hermite with a size for each axis. A subject's events inform one or two
    directions however many they read, and the posterior is nearly normal in the others.
    """

    method: str
    dimension: int
    sizes: tuple[int, ...]

    @classmethod
    def first(cls, dimension: int, of_markers: int) -> "Rule":
        """Where refinement starts, when `of_markers` of the dimensions are non-Gaussian markers' effects."""
        if of_markers > MAX_GRID_DIMENSION:
            return cls("sobol", dimension, LADDERS["sobol"][:1])
        if dimension <= 2:
            return cls("gauss_hermite", dimension, (5,) if dimension else ())
        return cls("principal", dimension, (5, 3, 3) + (1,) * (dimension - 3))

    @property
    def per_axis(self) -> tuple[int, ...]:
        return self.sizes * self.dimension if self.method == "gauss_hermite" else self.sizes

    @property
    def count(self) -> int:
        return math.prod(self.per_axis)

    @property
    def limit(self) -> int:
        if self.method == "principal":
            return MAX_PRINCIPAL_NODES
        return min(MAX_NODES, MAX_HERMITE_SIZE**self.dimension)

    def finer(self, axis: int = 0) -> "Rule | None":
        """The next rule for one of `sizes`, or None at the limit."""
        size = next((size for size in LADDERS[self.method] if size > self.sizes[axis]), MAX_NODES + 1)
        rule = replace(self, sizes=(*self.sizes[:axis], size, *self.sizes[axis + 1 :]))
        return rule if rule.count <= self.limit else None

    def __str__(self) -> str:
        dimensions = f"{self.dimension} dimension" + "s" * (self.dimension != 1)
        if self.dimension == 0:
            return "exact, in closed form"
        if self.method == "sobol":
            return f"importance sampling at {self.count:,} Sobol points in {dimensions}"
        if self.count == 1:
            return f"Laplace approximation in {dimensions}"
        axes = " on each subject's principal axes" * (self.method == "principal")
        return f"adaptive Gauss-Hermite with {' x '.join(map(str, self.per_axis))} nodes{axes}"


@functools.lru_cache(maxsize=16)
def nodes(rule: Rule, padded: bool = True) -> Nodes:
    sampled = rule.method == "sobol"
    points, weights = _sobol(rule.count, rule.dimension) if sampled else _hermite(rule.per_axis)
    room = max(rule.count, rule.limit if padded else 0)
    shape = (-(-room // BLOCK), BLOCK)
    spare = (0, shape[0] * BLOCK - rule.count)
    with np.errstate(divide="ignore"):
        log_weights = np.log(weights) + (points**2).sum(1) / 2
    return Nodes(
        np.pad(points, (spare, (0, 0))).reshape(*shape, rule.dimension),
        np.pad(log_weights, spare, constant_values=-np.inf).reshape(shape),
        np.array(-(-rule.count // BLOCK), np.int32) if padded else None,
        principal=rule.method == "principal",
        rotations=_rotations(rule.dimension) if sampled else None,
        ridge=np.array(0.1 / rule.count) if sampled else None,
    )


def _hermite(sizes: tuple[int, ...]) -> tuple[Float[Array, "node u"], Float[Array, " node"]]:
    points, weights = np.zeros((1, 0)), np.ones(1)
    for size in sizes:
        line, shares = np.polynomial.hermite_e.hermegauss(size)
        points = np.column_stack([np.repeat(points, size, 0), np.tile(line, len(points))])
        weights = np.outer(weights, shares / shares.sum()).ravel()
    return points, weights


def _sobol(size: int, dimension: int) -> tuple[Float[Array, "node u"], Float[Array, " node"]]:
    """Mirrored draws from a multivariate t, weighted so that a normal posterior is integrated exactly.

    A normal proposal stalls on sparse binary markers, whose posteriors have one heavy side.
    """
    from scipy.special import fdtri, ndtri
    from scipy.stats.qmc import Sobol

    half, freedom = size // 2, TAIL_DEGREES_OF_FREEDOM
    uniform = Sobol(dimension + 1, bits=52, rng=0).random(half)
    directions = ndtri(uniform[:, 1:])
    # All subjects share the radii, so an error in them would add up: they are spaced evenly instead.
    squares = dimension * fdtri(dimension, freedom, (np.floor(uniform[:, 0] * half) + 0.5) / half)
    points = directions * (WIDENING * np.sqrt(squares / (directions**2).sum(1)))[:, None]
    weights = np.exp((freedom + dimension) / 2 * np.log1p(squares / freedom) - WIDENING**2 * squares / 2)
    return np.concatenate([points, -points]), np.tile(weights / weights.sum() / 2, 2)


def _rotations(dimension: int) -> Float[Array, "u u rotation"]:
    draws = np.random.default_rng(0).standard_normal((ROTATIONS, dimension, dimension))
    orthogonal, triangle = np.linalg.qr(draws)
    return (orthogonal * np.sign(np.einsum("rii->ri", triangle))[:, None]).transpose(1, 2, 0).copy()
