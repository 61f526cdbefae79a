"""The coordinates in which a search moves, and the prior that comes with them."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jmjax.data.layout import Layout
from jmjax.errors import ModelError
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

    def __init__(self, start: Start) -> None:
        self.blocks = smoothing_blocks(start, {})

    def free(self, point: Float[Array, " free"]) -> Float[Array, " free"]:
        return point

    def pull(self, point: Float[Array, " free"], gradient: Float[Array, " free"]) -> tuple[float, Array]:
        """The log prior, and the gradient here of its sum with a function of the free vector."""
        return 0.0, gradient

    def tangent(self, point: Float[Array, " free"], steps: Float[Array, "free step"]) -> Array:
        """What each step does to the free vector."""
        return steps

    def place(self, start: Start, layout: Layout, free: Float[Array, " free"]) -> tuple[Array, Array, Array]:
        """A point for `free`, steps of about a standard error there, and the covariance in those steps."""
        return free, start.scale(layout, free), np.eye(len(free))

    def shrinking(self, point: Float[Array, " free"], steps: Array) -> Float[Array, "step step"]:
        """The prior's information on the coefficients along these steps, which costs degrees of freedom."""
        return np.zeros_like(steps)

    def on_edge(self, point: Float[Array, " free"], steps: Array) -> Bool[Array, " free"]:
        return np.zeros(len(point), bool)


def _pull(point: Array, gradient: Array, coordinates: Coordinates, prior: Prior) -> Array:
    def both(point: Array) -> tuple[Array, Array]:
        parameters, log_jacobian = coordinates.constrain(point)
        return coordinates.free(parameters), prior.log_unshrunk(parameters) + log_jacobian

    (free, log_prior), pull_back = jax.vjp(both, point)
    return jnp.concatenate([free, log_prior[None], *pull_back((gradient, jnp.ones(())))])


class PriorChart(Chart):
    flat = False

    def __init__(self, start: Start, prior: Prior, closed: bool) -> None:
        layout = start.dataset.design.layout
        for k in mixed_terms(layout):
            (part, term), (lower, upper), rises = layout.names[k], prior.bounds[:, k], k in layout.rising
            if lower > (0 if rises else -np.inf) or upper < np.inf:
                raise ModelError(
                    f"The prior of {term} in {part!r} must allow every {'positive ' * rises}value, because "
                    f"{term} moves with {'the thresholds below' if rises else 'the shape of the baseline'}. "
                    "Use an unbounded distribution, such as Normal."
                )
        self.prior, self.coordinates = prior, Coordinates.of(start, prior, closed)
        self.blocks = list(prior.shrunk)
        self._compiled = executable(_pull, start.point, start.point, self.coordinates, prior)
        self._shared = on_device((self.coordinates, prior))

    def _call(self, point: Array, gradient: Array) -> Array:
        with float64():
            return np.asarray(self._compiled(point, gradient, *self._shared))

    def free(self, point: Float[Array, " free"]) -> Float[Array, " free"]:
        return self._call(point, point)[: len(point)]

    def pull(self, point: Float[Array, " free"], gradient: Float[Array, " free"]) -> tuple[float, Array]:
        result = self._call(point, gradient)[len(point) :]
        return float(result[0]), result[1:]

    def tangent(self, point: Float[Array, " free"], steps: Float[Array, "free step"]) -> Array:
        return np.array([self.free(point + d) - self.free(point - d) for d in STEP * steps.T]).T / (2 * STEP)

    def place(self, start: Start, layout: Layout, free: Float[Array, " free"]) -> tuple[Array, Array, Array]:
        point = self.coordinates.unconstrain(layout, free)
        # Coefficients are bent one by one, so the steps keep their blocks.
        count, steps = len(layout.coefficients), start.scale(layout, self.free(point))
        bent = np.append(self.coordinates.edges[:count] > 0, np.ones(len(point) - count, bool))
        sizes = np.where(bent, 1.0, np.linalg.norm(steps, axis=1))
        jacobian = self.tangent(point, np.diag(sizes)) / sizes
        steps[:count] /= np.diag(jacobian)[:count, None]
        steps[count:] = np.linalg.solve(jacobian[count:, count:], steps[count:])

        # A prior may say far more than the data do.
        return point, steps, np.linalg.inv(np.eye(len(point)) + self._curvature(point, steps))

    def shrinking(self, point: Float[Array, " free"], steps: Array) -> Float[Array, "step step"]:
        # In a bent coordinate, curvature is partly the bend's.
        straight = (self.coordinates.edges == 0) & (np.arange(len(point)) < len(self.coordinates.logged))
        return self._curvature(point, steps * straight[:, None])

    def _curvature(self, point: Float[Array, " free"], steps: Array) -> Float[Array, "step step"]:
        zero = np.zeros(len(point))
        slopes = np.array([self.pull(point + d, zero)[1] for d in STEP * steps.T]) - self.pull(point, zero)[1]
        curvature = np.nan_to_num(-slopes @ steps / STEP)
        values, vectors = np.linalg.eigh((curvature + curvature.T) / 2)
        return vectors * np.maximum(values, 0) @ vectors.T

    def on_edge(self, point: Float[Array, " free"], steps: Array) -> Bool[Array, " free"]:
        edges = self.coordinates.edges
        distance = np.where(edges == 2, np.sin(2 * point) / 2, point)
        return (edges > 0) & (abs(distance) < 0.01 * np.linalg.norm(steps, axis=1))
