"""Penalised coefficients: a shared Gaussian block, whose precision is chosen by an outer Laplace step."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jmjax.data.design import Dataset
from jmjax.infer.scaling import FIRST_SMOOTHING
from jmjax.kernels.arrays import Array

LEAST_SMOOTHING = 1e-2


@dataclass
class Penalty:
    """`smoothing * |root @ x[block]|**2 / 2`, in the optimiser's coordinates. The start has no penalty.

    The block is all of an event's coefficients, so that its smoothing allows for estimating the others.
    """

    part: str
    block: list[int]
    root: Float[Array, "rank block"]
    basis_size: int
    # So far above the information that it leaves a straight line.
    infinite: float
    smoothing: float = FIRST_SMOOTHING

    @property
    def precision(self) -> Float[Array, "block block"]:
        return self.smoothing * self.root.T @ self.root

    def update(
        self, x: Array, gradient: Array, information: Float[Array, "free free"], damping: float
    ) -> float:
        """Move towards the best smoothing, given unpenalised derivatives. Returns the change in its log."""
        block = self.block
        best = self._best_smoothing(x[block], gradient[block], information[np.ix_(block, block)])
        change = damping * np.log(best / self.smoothing)
        self.smoothing *= np.exp(change)
        return abs(change)

    def _best_smoothing(self, x: Array, gradient: Array, information: Float[Array, "block block"]) -> float:
        """Maximise the likelihood with the block integrated out, taking it as quadratic about `x`."""
        structure = self.root.T @ self.root
        values, vectors = np.linalg.eigh(information + FIRST_SMOOTHING * structure)
        whiten = vectors / np.sqrt(np.maximum(values, 1e-8))
        roughness, rotation = np.linalg.eigh(whiten.T @ structure @ whiten)
        roughness, rotation = roughness[-len(self.root) :], rotation[:, -len(self.root) :]
        shift = rotation.T @ whiten.T @ (gradient + information @ x)
        from_data = np.maximum(1 - FIRST_SMOOTHING * roughness, 0)

        grid = np.linspace(np.log(LEAST_SMOOTHING), np.log(self.infinite), 200)
        for _ in range(3):
            smoothing = np.exp(grid)[:, None]
            total = from_data + smoothing * roughness
            best = int((shift**2 / total - np.log(total / smoothing)).sum(1).argmax())
            chosen = float(np.exp(grid[best]))
            grid = np.linspace(grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)], 200)
        return chosen if chosen < self.infinite / 100 else self.infinite


def penalties(dataset: Dataset, scale: Float[Array, "free free"]) -> list[Penalty]:
    layout, found = dataset.design.layout, []
    for risk in dataset.events:
        root, block = risk.design.baseline.penalty_root(), layout.coefficients_of(risk.design.name)
        if root is not None:
            scaled = root @ scale[np.ix_(layout.baseline_of(risk.design), block)]
            found.append(Penalty(risk.design.name, block, scaled, root.shape[1], 1e7 * risk.status.sum()))
    return found
