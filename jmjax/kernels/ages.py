"""A hazard on a clock that was reset at an unknown time: the baseline's gain, times the rest's rate."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jmjax.kernels import bases
from jmjax.kernels.arrays import Array
from jmjax.kernels.baselines.laws import Exponential
from jmjax.kernels.hazards import EventData, Hazard, TimeRule
from jmjax.kernels.parameters import Parameters

# Cells of time are short.
IN_CELL = TimeRule.gauss(2, 2)
ENTRIES = 1024
# How long before its cell's end a cohort's clock was reset, as shares of the cell, and their weights. This is
# Lobatto's rule in the root of that time, since a cumulative hazard may rise steeply from 0.
_ROOTS = np.array([0, (4 - 2**0.5) / 7, (4 + 2**0.5) / 7, 1])
SHARES = _ROOTS[:, None] ** 2
WEIGHTS = np.linalg.solve(np.vander(_ROOTS, increasing=True).T, 2 / np.arange(2, 6))[:, None]


def without_clock(hazard: Hazard, parameters: Parameters) -> Hazard:
    """All of it that does not depend on the baseline's clock."""
    if hazard.accelerated:
        return replace(hazard, clock=None)
    flat, nothing = Exponential(bases.steps(np.zeros(0))), jnp.zeros(len(parameters.with_unit))
    return replace(hazard, clock=None, baseline=flat, baseline_weights=nothing[None, None], strata=None)


def tabulated(
    table: Float[Array, " entry"], hazard: Hazard, parameters: Parameters
) -> Float[Array, "entry-1 stratum"]:
    """What the cumulative baseline hazard gains between one time and the next."""
    strata = jnp.zeros((1, hazard.placement.shape[-1])) if hazard.strata is None else hazard.strata
    bounds = jnp.stack([table[:-1], table[1:]])[..., None] * jnp.ones(len(strata))
    alone = replace(hazard, clock=None, cure=None, readers=(), bends=(), log_ratio=None)
    intensity = alone.intensity(parameters, EventData(bounds, strata.T[:, None], 0 * bounds[0, :1]), IN_CELL)
    return intensity.gained(jnp.zeros((len(hazard.placement) - 1, 1)))


class AgeTable(eqx.Module):
    """Times that are even in their root, so that an age's place needs no search, and the knots among them."""

    times: Float[Array, " time"]
    even: Int[Array, " entry"]

    @classmethod
    def up_to(cls, oldest: float, knots: Iterable[float]) -> "AgeTable":
        even = oldest * np.linspace(0, 1, ENTRIES + 1) ** 2
        times = np.sort(np.append(even, np.clip([*knots], 0, oldest)))
        return cls(times, np.searchsorted(times, even).astype(np.int32))

    def cumulative(self, hazard: Hazard, parameters: Parameters) -> Float[Array, "stratum entry"]:
        gained = tabulated(self.times, hazard, parameters)
        return jnp.pad(jnp.cumsum(gained, 0), ((1, 0), (0, 0)))[self.even].T

    def read(self, values: Float[Array, "stratum entry"], ages: Array) -> Float[Array, "stratum *ages"]:
        square = ages / self.times[-1] * ENTRIES**2
        below = jnp.minimum(jnp.floor(jnp.sqrt(square)), ENTRIES - 1)
        share, below = (square - below**2) / (2 * below + 1), below.astype(int)
        return values[:, below] + share * jnp.diff(values)[:, below]


def cohort_ages(bounds: Float[Array, "2 cell subject"]) -> Float[Array, "cell cohort share subject"]:
    """At each cell's end, for a cohort whose clocks were reset throughout each cell."""
    resets = bounds[1, :, None] - (bounds[1] - bounds[0])[:, None] * SHARES
    return jnp.maximum(bounds[1, :, None, None] - resets, 0)
