"""The coordinates in which a search moves, and the prior that comes with them."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jmjax.data.layout import Layout
from jmjax.errors import ModelError
from jmjax.infer.blocks import BlockDiagonal
from jmjax.infer.priors.assign import mixed_terms, smoothing_blocks
from jmjax.infer.priors.coordinates import Coordinates
from jmjax.infer.priors.density import Prior
from jmjax.infer.start import Start
from jmjax.kernels.arrays import Array
from jmjax.runtime.compilation import executable, on_device
from jmjax.runtime.precision import float64

STEP = 1e-4


class Chart:
    """The free vector itself, with no prior but the P-splines' penalties."""

    flat = True
    # Those of the layout that its coordinates are made for.
    pivots: tuple[int, ...] = ()

    def __init__(self, start: Start) -> None:
        self.blocks = smoothing_blocks(start, {})

    def free(self, point: Float[Array, " free"]) -> Float[Array, " free"]:
        return point

    def point(self, layout: Layout, free: Float[Array, " free"]) -> Float[Array, " free"]:
        return free

    def pull(self, point: Float[Array, " free"], gradient: Float[Array, " free"]) -> tuple[float, Array]:
        """The log prior, and the gradient here of its sum with a function of the free vector."""
        return 0.0, gradient

    def tangent(self, point: Float[Array, " free"], steps: BlockDiagonal) -> BlockDiagonal:
        """What each step does to the free vector."""
        return steps

    def place(
        self, start: Start, layout: Layout, free: Float[Array, " free"]
    ) -> tuple[Array, BlockDiagonal, Array]:
        """A point for `free`, steps of about a standard error there, and the covariance in those steps."""
        rough = start.rough(layout, free)
        return free, rough.scale, rough.covariance()

    def shrinking(self, point: Float[Array, " free"], steps: BlockDiagonal, covariance: Array) -> float:
        """The degrees of freedom that the prior costs, given the covariance in these steps."""
        return 0.0

    def on_edge(self, point: Float[Array, " free"], steps: BlockDiagonal) -> Bool[Array, " free"]:
        return np.zeros(len(point), bool)


def _pull(point: Array, gradient: Array, coordinates: Coordinates, prior: Prior) -> Array:
    def both(point: Array) -> tuple[Array, Array]:
        parameters, log_jacobian = coordinates.constrain(point)
        return coordinates.free(parameters), prior.log_unshrunk(parameters) + log_jacobian

    (free, log_prior), pull_back = jax.vjp(both, point)
    return jnp.concatenate([free, log_prior[None], *pull_back((gradient, jnp.ones(())))])


class PriorChart(Chart):
    flat = False

    def __init__(self, start: Start, prior: Prior, closed: bool, pivots: tuple[int, ...] = ()) -> None:
        layout = self.layout = start.layout
        for k in mixed_terms(layout):
            (part, term), (lower, upper), rises = layout.names[k], prior.bounds[:, k], k in layout.rising
            if lower > (0 if rises else -np.inf) or upper < np.inf:
                raise ModelError(
                    f"The prior of {term} in {part!r} must allow every {'positive ' * rises}value, because "
                    f"{term} moves with {'the thresholds below' if rises else 'the shape of the baseline'}. "
                    "Use an unbounded distribution, such as Normal."
                )
        # The prior at a mode is the same for any rotation of the loadings. Its Jacobian is not, so whoever
        # gives `pivots` must allow for it.
        self.pivots = start.pivots if closed and layout.rank else pivots
        self.prior, self.coordinates = prior, Coordinates.of(start, prior, closed, self.pivots)
        self.blocks = list(prior.shrunk)
        self._compiled = executable(_pull, start.point, start.point, self.coordinates, prior)
        self._shared = on_device((self.coordinates, prior))

    def _call(self, point: Array, gradient: Array) -> Array:
        with float64():
            return np.asarray(self._compiled(point, gradient, *self._shared))

    def free(self, point: Float[Array, " free"]) -> Float[Array, " free"]:
        return self._call(point, point)[: len(point)]

    def point(self, layout: Layout, free: Float[Array, " free"]) -> Float[Array, " free"]:
        return self.coordinates.unconstrain(layout, free)

    def pull(self, point: Float[Array, " free"], gradient: Float[Array, " free"]) -> tuple[float, Array]:
        result = self._call(point, gradient)[len(point) :]
        return float(result[0]), result[1:]

    def tangent(self, point: Float[Array, " free"], steps: BlockDiagonal) -> BlockDiagonal:
        # Neither the coordinates nor the prior join two parts' coefficients, or two rows of `F`.
        return steps.through(
            lambda d: (self.free(point + STEP * d) - self.free(point - STEP * d)) / (2 * STEP)
        )

    def place(
        self, start: Start, layout: Layout, free: Float[Array, " free"]
    ) -> tuple[Array, BlockDiagonal, Array]:
        point = self.point(layout, free)
        count, rough = len(layout.coefficients), start.rough(layout, self.free(point))
        bent = np.append(self.coordinates.edges[:count] > 0, np.ones(len(point) - count, bool))
        sizes = np.where(bent, 1.0, rough.scale.sizes)
        jacobian = self.tangent(point, rough.scale.map(lambda block: np.eye(len(block))).scaled(sizes))
        steps = jacobian.map(np.linalg.solve, rough.scale).scaled(sizes)
        # A prior may say far more than the data do.
        return point, steps, rough.covariance(self._prior_information(point, steps))

    def shrinking(self, point: Float[Array, " free"], steps: BlockDiagonal, covariance: Array) -> float:
        # In a bent coordinate, curvature is partly the bend's.
        straight = (self.coordinates.edges == 0) & (np.arange(len(point)) < len(self.coordinates.logged))
        found = self._prior_information(point, steps.scaled(straight))
        return sum(
            (covariance[s, s] * block).sum() for s, block in zip(found.spans, found.blocks, strict=True)
        )

    def curvature(self, point: Float[Array, " free"], steps: BlockDiagonal, gradient: Array) -> BlockDiagonal:
        """Along these steps, of minus the log prior and a linear function of the free vector."""
        here = self.pull(point, gradient)[1]
        slopes = steps.through(lambda d: (here - self.pull(point + STEP * d, gradient)[1]) / STEP)
        return steps.map(lambda own, slope: (own.T @ slope + slope.T @ own) / 2, slopes)

    def _prior_information(self, point: Float[Array, " free"], steps: BlockDiagonal) -> BlockDiagonal:
        def positive(block: Array) -> Array:
            values, vectors = np.linalg.eigh(np.nan_to_num(block))
            return vectors * np.maximum(values, 0) @ vectors.T

        return self.curvature(point, steps, np.zeros(len(point))).map(positive)

    def on_edge(self, point: Float[Array, " free"], steps: BlockDiagonal) -> Bool[Array, " free"]:
        edges = self.coordinates.edges
        distance = np.where(edges == 2, np.sin(2 * point) / 2, point)
        return (edges > 0) & (abs(distance) < 0.01 * steps.sizes)
