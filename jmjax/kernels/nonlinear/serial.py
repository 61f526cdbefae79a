"""Serial errors about a curve. It is not linear in the random effects, so each node's are filtered."""

from __future__ import annotations

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jmjax.kernels.arrays import Array
from jmjax.kernels.families import Family, Gaussian, Parameter
from jmjax.kernels.filtering import Errors, Row, Serial, State, Timing, noise_sd
from jmjax.kernels.nonlinear.visits import CurveVisits
from jmjax.kernels.processes import Process


class WithProcess(Family):
    """A Gaussian's parameters, the process's, then the time since the last visit or since its start."""

    process: Process
    # Whether the predictor of `sigma` is itself, instead of its logarithm.
    folded: bool = eqx.field(static=True)

    def declared(self) -> dict[str, Any]:
        return {**Gaussian.parameters, **self.process.parameters, "gap": Parameter(is_known=True)}


class SerialVisits(CurveVisits):
    """Its predictors are each visit's error given the earlier ones, and the variance of that."""

    family: WithProcess

    def predictors(self, u: Float[Array, "u #subject"]) -> list[Float[Array, "marker visit subject"]]:
        location, sigma, *terms, gap = (each.swapaxes(0, 1) for each in super().predictors(u))
        observed, coefficients = self.observed.swapaxes(0, 1), jnp.concatenate(terms)
        gap, ones, picks = gap * observed, jnp.ones_like(observed), np.eye(len(terms))
        # A process with no range never reads the second pick.
        serial = Serial(self.family.process, np.ones((1, 1)), picks[:1], picks[-1:])
        space = Errors((serial,), None, gap.sum(0) / jnp.maximum(observed.sum(0), 1)).state_space(
            coefficients, Timing(ones[None], gap, ones, observed), noise_sd(sigma, self.family.folded) * ones
        )

        def step(state: State, now: tuple[Row, Array]) -> tuple[State, list[Array]]:
            state, (error, variance, _) = space.observe(space.advance(state, now[0]), *now)
            return state, [error[0], variance]

        residuals = self.response.swapaxes(0, 1) - location
        found = jax.lax.scan(step, space.start(1), (space.rows, residuals[:, None]))[1]
        return [each.swapaxes(0, 1) for each in found]

    def by_visit(self, *predictors: Array) -> Float[Array, "marker visit subject"]:
        error, variance = predictors
        return -self.observed * (error**2 / variance + jnp.log(2 * np.pi * variance)) / 2
