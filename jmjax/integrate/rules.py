"""Rules for an expectation over a standard normal: Laplace, Gauss-Hermite, and `integrate.sobol`'s points."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from typing import TypeAlias

import equinox as eqx
import numpy as np
from jaxtyping import Float, Int

from jmjax.integrate.directions import LATTICE_STEPS
from jmjax.integrate.sobol import Points
from jmjax.kernels.arrays import Array

BLOCK = 5
MAX_NODES = 2**19
MAX_HERMITE_SIZE = 201

# With this many dimensions, of which this many are non-Gaussian markers', too many matter for a grid.
SAMPLED_DIMENSIONS, SAMPLED_FOR_MARKERS = 4, 3
# In those dimensions, a grid of more nodes than this is slower than sampling.
COSTLY_GRID = 2**12
MAX_PRINCIPAL_NODES = 2**15
# Over this many subjects, errors in the curvature average out, and a lattice starts with half the points.
MANY_SUBJECTS = 2000

# The sizes that refinement climbs through.
LADDERS = {
    "gauss_hermite": (5, 7, 10, 15, 21, 31, 45, 65, 101, 151, 201),
    "principal": (1, 3, 5, 7, 10, 15, 21, 31, 45, 65, 101),
    "even": (31, 45, 65, 101, 151, 201),
    **dict.fromkeys(["skewed", "lattice"], (128, 512, 2048, 8192, 32768, 131072)),
}


class Grid(eqx.Module):
    """A rule as data of one fixed size, so that a finer rule needs no compilation.

    Weights are for a plain integral, divided by the normal's constant.
    """

    points: Float[Array, "block node u"]
    log_weights: Float[Array, "block node"]
    # How many blocks are in use. None means all: a loop of fixed length, which JAX can reverse twice.
    blocks: Int[Array, ""] | None
    # Whether the axes follow each subject's principal directions, the most informed first.
    principal: bool = eqx.field(static=True)


class Slices(eqx.Module):
    """For `integrate.slices`: how many there are, as data or else fixed, and the rule within each."""

    count: Int[Array, ""] | None
    fixed_count: int | None = eqx.field(static=True)
    rest: Grid


Nodes: TypeAlias = Grid | Slices | Points


@dataclass(frozen=True)
class Rule:
    """`sizes` is the nodes on every axis for `gauss_hermite` (one is Laplace), and in all for `sobol`.

    `principal` is Gauss-Hermite with a size for each axis. A subject's events inform one or two
    directions however many they read, and the posterior is nearly normal in the others.

    `even` is `integrate.slices` on the first axis, and `principal` on the others.

    `skewed` is `sobol` with each axis fitted to the subject, and `lattice` is that on a lattice's points.
    """

    method: str
    dimension: int
    sizes: tuple[int, ...]

    @classmethod
    def first(cls, dimension: int, of_markers: int) -> "Rule":
        """Where refinement starts, when `of_markers` of the dimensions are non-Gaussian markers' effects."""
        if dimension >= SAMPLED_DIMENSIONS and of_markers >= SAMPLED_FOR_MARKERS:
            return cls.first_sampled(dimension)
        if dimension <= 2:
            return cls("gauss_hermite", dimension, (5,) if dimension else ())
        return cls("principal", dimension, (5, 3, 3) + (1,) * (dimension - 3))

    @classmethod
    def first_sampled(cls, dimension: int) -> "Rule":
        return cls("skewed", dimension, LADDERS["skewed"][:1])

    @classmethod
    def for_curves(cls, dimension: int, subjects: int) -> "Rule":
        # With more room to bend, a posterior needs more points for a smooth search.
        count = LADDERS["skewed"][dimension > 2]
        if dimension not in LATTICE_STEPS:
            return cls("skewed", dimension, (count,))
        return cls("lattice", dimension, (count // 2 if subjects >= MANY_SUBJECTS else count,))

    @classmethod
    def even(cls, dimension: int, generous: bool = False) -> "Rule":
        sizes = (151, 7, 5, 3, 3) if generous else (31, 3, 3)
        return cls("even", dimension, (*sizes, *[1] * dimension)[:dimension])

    @property
    def sampled(self) -> bool:
        return self.method in ("sobol", "skewed", "lattice")

    @property
    def costly(self) -> bool:
        """Whether sampling would do as well for less."""
        adapted = not self.sampled and self.method != "even"
        return adapted and self.dimension >= SAMPLED_DIMENSIONS and self.count > COSTLY_GRID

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
        if self.method == "even":
            return MAX_NODES
        return min(MAX_NODES, MAX_HERMITE_SIZE**self.dimension)

    def finer(self, axis: int = 0) -> "Rule | None":
        """The next rule for one of `sizes`, or None at the limit."""
        ladder = LADDERS["principal" if self.method == "even" and axis else self.method]
        size = next((size for size in ladder if size > self.sizes[axis]), MAX_NODES + 1)
        rule = replace(self, sizes=(*self.sizes[:axis], size, *self.sizes[axis + 1 :]))
        return rule if rule.count <= self.limit else None

    def __str__(self) -> str:
        dimensions = f"{self.dimension} dimension" + "s" * (self.dimension != 1)
        if self.dimension == 0:
            return "exact, in closed form"
        if self.sampled:
            kind = "lattice" if self.method == "lattice" else "Sobol"
            return f"importance sampling at {self.count:,} {kind} points in {dimensions}"
        if self.method == "even":
            rest = f", and at each {Rule('principal', self.dimension - 1, self.sizes[1:])}"
            return f"{self.sizes[0]} even nodes over the stable frailty" + rest * (self.dimension > 1)
        if self.count == 1:
            return f"Laplace approximation in {dimensions}"
        axes = " on each subject's principal axes" * (self.method == "principal")
        return f"adaptive Gauss-Hermite with {' x '.join(map(str, self.per_axis))} nodes{axes}"


@functools.lru_cache(maxsize=16)
def nodes(rule: Rule, padded: bool = True) -> Nodes:
    if rule.sampled:
        return Points.of(rule.method, rule.dimension, rule.count, padded)
    if rule.method != "even":
        return _grid(rule, padded)
    rest = _grid(Rule("principal", rule.dimension - 1, rule.sizes[1:]), padded)
    count = rule.sizes[0]
    return Slices(np.array(count, np.int32), None, rest) if padded else Slices(None, count, rest)


def _grid(rule: Rule, padded: bool) -> Grid:
    points, weights = hermite(rule.per_axis)
    room = max(rule.count, rule.limit if padded else 0)
    shape = (-(-room // BLOCK), BLOCK)
    spare = (0, shape[0] * BLOCK - rule.count)
    with np.errstate(divide="ignore"):
        log_weights = np.log(weights) + (points**2).sum(1) / 2
    return Grid(
        np.pad(points, (spare, (0, 0))).reshape(*shape, rule.dimension),
        np.pad(log_weights, spare, constant_values=-np.inf).reshape(shape),
        np.array(-(-rule.count // BLOCK), np.int32) if padded else None,
        principal=rule.method == "principal",
    )


def hermite(sizes: tuple[int, ...]) -> tuple[Float[Array, "node u"], Float[Array, " node"]]:
    points, weights = np.zeros((1, 0)), np.ones(1)
    for size in sizes:
        line, shares = np.polynomial.hermite_e.hermegauss(size)
        points = np.column_stack([np.repeat(points, size, 0), np.tile(line, len(points))])
        weights = np.outer(weights, shares / shares.sum()).ravel()
    return points, weights
