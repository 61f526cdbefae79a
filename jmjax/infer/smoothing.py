"""Penalised coefficients: a shared Gaussian block, whose precision is chosen by an outer Laplace step."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Bool, Float

from jmjax.infer.blocks import BlockDiagonal
from jmjax.infer.horseshoe import horseshoe_moments
from jmjax.infer.inversion import inverse
from jmjax.infer.priors.assign import is_smoothing
from jmjax.infer.priors.shrinkage import HorseshoeBlock, LaplaceBlock, NormalBlock, Shrunk
from jmjax.infer.scaling import FIRST_SMOOTHING
from jmjax.infer.start import Start
from jmjax.kernels.arrays import Array

LEAST_SMOOTHING = 1e-2
# A group's precision before it is estimated: effects of about 0.5 per standard deviation.
FIRST_SHRINKAGE = 4.0
LASSO_SWEEPS = 1000
# A horseshoe is sampled again if the likelihood moves by this many standard errors, or narrows by this share.
RESAMPLE = 0.05


@dataclass
class Penalty:
    """`smoothing * |root @ (x[block] - origin)|**2 / 2`, in the optimiser's coordinates.

    The block is all of a part's coefficients, so that its smoothing allows for estimating the others.
    """

    source: Shrunk
    block: list[int]
    root: Float[Array, "rank block"]
    origin: Float[Array, " block"]
    # So far above the information that it leaves a straight line. More would round away that one's digits.
    infinite: float
    smoothing: float
    # Whether the source's prior on its strength counts in choosing it.
    weighed: bool

    @property
    def precisions(self) -> Float[Array, " rank"]:
        return np.full(len(self.root), self.smoothing)

    @property
    def precision(self) -> Float[Array, "block block"]:
        return self.root.T * self.precisions @ self.root

    @property
    def zeros(self) -> Bool[Array, " coefficient"]:
        """The coefficients that it holds exactly at its source's location."""
        return np.zeros(self.source.root.shape[1], bool)

    def rows(self, x: Float[Array, " free"]) -> Float[Array, " rank"]:
        return self.root @ (x[self.block] - self.origin)

    def cost(self, x: Float[Array, " free"]) -> tuple[float, Float[Array, " block"]]:
        rows = self.rows(x)
        return self.precisions @ rows**2 / 2, self.precisions * rows @ self.root

    def update(self, x: Array, gradient: Array, information: Array, damping: float) -> float:
        """Move towards the best smoothing, given the block's derivatives without this penalty.

        Returns the change in its log.
        """
        if getattr(self.source, "fixed", None) is not None:
            return 0.0
        best = self._best_smoothing(x[self.block] - self.origin, gradient, information)
        change = damping * np.log(best / self.smoothing)
        self.smoothing *= np.exp(change)
        return abs(change)

    def _on_rows(self, x: Array, gradient: Array, information: Array) -> tuple[Array, Array]:
        """The curvature in the rows, and the slope at zero, with the other coefficients profiled out."""
        # A ridge keeps collinear rows finite meanwhile.
        spread = self.root @ np.linalg.inv(information + FIRST_SHRINKAGE * self.root.T @ self.root)
        precision = np.linalg.inv(spread @ self.root.T)
        linear = precision @ spread @ (gradient + information @ (x[self.block] - self.origin))
        return precision - FIRST_SHRINKAGE * np.eye(len(linear)), linear

    def _strength(self, smoothing: Array) -> Array:
        return smoothing

    def _best_smoothing(self, x: Array, gradient: Array, information: Float[Array, "block block"]) -> float:
        """Maximise the likelihood with the block integrated out, taking it as quadratic about `x`."""
        structure = self.root.T @ self.root
        values, vectors = np.linalg.eigh(information + FIRST_SMOOTHING * structure)
        whiten = vectors / np.sqrt(np.maximum(values, 1e-8))
        roughness, rotation = np.linalg.eigh(whiten.T @ structure @ whiten)
        roughness, rotation = roughness[-len(self.root) :], rotation[:, -len(self.root) :]
        shift = rotation.T @ whiten.T @ (gradient + information @ x)
        from_data = np.maximum(1 - FIRST_SMOOTHING * roughness, 0)
        # With no curvature the quadratic rises without end, and would always ask for the least smoothing.
        shift *= from_data > 0
        shape, rate = self.weighed * getattr(self.source, "gamma", np.zeros(2))

        grid = np.linspace(np.log(LEAST_SMOOTHING), np.log(self.infinite), 200)
        for _ in range(3):
            smoothing, strength = np.exp(grid)[:, None], self._strength(np.exp(grid))
            total = from_data + smoothing * roughness
            evidence = (shift**2 / total - np.log(total / smoothing)).sum(1) / 2
            best = int((evidence + shape * np.log(strength) - rate * strength).argmax())
            chosen = float(np.exp(grid[best]))
            grid = np.linspace(grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)], 200)
        return chosen if chosen < self.infinite / 10 else self.infinite


@dataclass
class LassoPenalty(Penalty):
    """A ridge until the first update. After it, linear in the rows that it keeps, and holding the rest at 0.

    Its rate gives the variance that a ridge would choose.
    """

    signs: Float[Array, " rank"] | None = field(default=None, init=False)

    @property
    def precisions(self) -> Float[Array, " rank"]:
        return super().precisions if self.signs is None else self.infinite * (self.signs == 0)

    @property
    def zeros(self) -> Bool[Array, " coefficient"]:
        return super().zeros if self.signs is None else self.source.root[self.signs == 0].any(0)

    def _strength(self, smoothing: Array) -> Array:
        return np.sqrt(2 * smoothing)

    def cost(self, x: Float[Array, " free"]) -> tuple[float, Float[Array, " block"]]:
        value, gradient = super().cost(x)
        if self.signs is None:
            return value, gradient
        slopes = self._strength(self.smoothing) * self.signs
        return value + slopes @ self.rows(x), gradient + slopes @ self.root

    def update(self, x: Array, gradient: Array, information: Array, damping: float) -> float:
        change = super().update(x, gradient, information, damping)
        precision, linear = self._on_rows(x, gradient, information)
        before, self.signs = self.signs, np.sign(_lasso(precision, linear, self._strength(self.smoothing)))
        return change if np.array_equal(before, self.signs) else 1.0  # type: ignore[arg-type]


@dataclass
class HorseshoePenalty(Penalty):
    """A ridge until the first update. After it, the quadratic that gives the posterior's mean and covariance.

    Those are exact for a likelihood that is normal in the rows.
    """

    # Its curvature in the rows, and in a last row minus its slope at zero.
    quadratic: Float[Array, "rank+1 rank"] | None = field(default=None, init=False)
    # The mean that it gave, with the likelihood's slope and curvature there.
    _given: tuple[Array, Array, Array] | None = field(default=None, init=False)

    @property
    def precision(self) -> Float[Array, "block block"]:
        return super().precision if self.quadratic is None else self.root.T @ self.quadratic[:-1] @ self.root

    def cost(self, x: Float[Array, " free"]) -> tuple[float, Float[Array, " block"]]:
        if self.quadratic is None:
            return super().cost(x)
        rows, linear = self.rows(x), self.quadratic[-1]
        pull = self.quadratic[:-1] @ rows
        return (pull / 2 - linear) @ rows, (pull - linear) @ self.root

    def update(self, x: Array, gradient: Array, information: Array, damping: float) -> float:
        precision, linear = self._on_rows(x, gradient, information)
        values, vectors = np.linalg.eigh((precision + precision.T) / 2)
        precision = vectors * np.maximum(values, 0) @ vectors.T
        curvatures = np.diag(precision) + FIRST_SHRINKAGE
        if self._given:
            mean, slope, before = self._given
            moved = abs(linear - precision @ mean - slope) / np.sqrt(curvatures)
            if max(moved.max(), abs(curvatures / before - 1).max()) < RESAMPLE / damping:
                return 0.0
        assert isinstance(self.source, HorseshoeBlock)
        mean, covariance = horseshoe_moments(self.source, precision, linear)
        total = inverse(covariance)
        self.quadratic = np.vstack([total - precision, total @ mean - linear])
        self._given = mean, linear - precision @ mean, curvatures
        return 1.0


def _lasso(precision: Float[Array, "n n"], linear: Float[Array, " n"], rate: float) -> Float[Array, " n"]:
    """Maximise `linear @ c - c @ precision @ c / 2 - rate * |c|` by coordinate ascent."""
    found, curvatures = np.zeros(len(linear)), np.maximum(np.diag(precision), 1e-8)
    for _ in range(LASSO_SWEEPS):
        before = found.copy()
        for k, curvature in enumerate(curvatures):
            pull = linear[k] - precision[k] @ found + curvature * found[k]
            found[k] = np.sign(pull) * max(abs(pull) - rate, 0) / curvature
        if (found - before) ** 2 @ curvatures < 1e-12:
            break
    return found


def penalties(
    start: Start, blocks: list[Shrunk], centre: Array, scale: BlockDiagonal, weighed: bool
) -> list[Penalty]:
    layout, found = start.layout, []
    counts = {moments.risk.design.name: moments.events for moments in start.moments}
    for source in blocks:
        block, fixed = layout.coefficients_of(source.part), getattr(source, "fixed", None)
        root = source.root[:, block] @ scale.within(block)
        offsets = getattr(source, "location", 0.0) - centre[block]
        origin = np.linalg.pinv(root) @ (source.root[:, block] @ offsets)
        smoothing = FIRST_SMOOTHING if is_smoothing(source.name) else FIRST_SHRINKAGE
        if fixed is not None:
            smoothing = float(fixed if isinstance(source, NormalBlock) else fixed**2 / 2)
        kind = {LaplaceBlock: LassoPenalty, HorseshoeBlock: HorseshoePenalty}.get(type(source), Penalty)
        infinite = 1e6 * counts.get(source.part, start.subjects)
        found.append(kind(source, block, root, origin, infinite, smoothing, weighed))
    return found
