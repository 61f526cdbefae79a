"""The hazard that each event accrues in each cell of the future, for every count and cohort.

A *variant* is a combination of the counts that a hazard reads. The kernel takes each for another subject.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jmjax.kernels.ages import IN_CELL, tabulated, without_clock
from jmjax.kernels.arrays import Array
from jmjax.kernels.hazards import EventData, Hazard
from jmjax.kernels.intensity import Effects, Intensity
from jmjax.kernels.joint import Parameters
from jmjax.predict.accumulated import Accumulation, accumulated

# From what each cohort has accumulated, and a cell: that again, and the hazard accrued.
InCell: TypeAlias = Callable[[Array, Int[Array, ""]], tuple[Array, Float[Array, "#cohort variant*subject"]]]


class Ages(eqx.Module):
    """What each cohort's clock shows at each edge of a cell, as a place in a table of times."""

    table: Float[Array, " entry"]
    ages: Float[Array, "edge cohort subject"]
    below: Int[Array, "edge cohort subject"]
    share: Float[Array, "edge cohort subject"]

    @classmethod
    def of(
        cls,
        table: Float[Array, " entry"],
        since: Float[Array, "start subject"],
        edges: Float[Array, "edge subject"],
    ) -> "Ages":
        ages = np.maximum(edges[:, None] - np.concatenate([since, (edges[1:] + edges[:-1]) / 2]), 0)
        below = np.minimum(np.searchsorted(table, ages, "right") - 1, len(table) - 2)
        return cls(table, ages, below.astype(np.int32), (ages - table[below]) / np.diff(table)[below])

    def baseline(self, hazard: Hazard, parameters: Parameters) -> Float[Array, "edge cohort stratum subject"]:
        """The cumulative baseline hazard."""
        gained = tabulated(self.table, hazard, parameters)
        before = jnp.cumsum(gained, 0) - gained
        return jnp.stack(
            [a[self.below] + self.share * b[self.below] for a, b in zip(before.T, gained.T, strict=True)], 2
        )


class Cells(eqx.Module):
    """One event's. If it has `ages`, its `past` is that of each cohort at the landmark."""

    bounds: Float[Array, "2 cell subject"]
    multipliers: Float[Array, "atom #cell variant subject"]
    past: Accumulation | None

    def intensity(self, hazard: Hazard, parameters: Parameters, whole: bool) -> Intensity:
        """Unless it is `whole`, all that does not depend on the baseline's clock."""
        hazard = hazard if whole else without_clock(hazard, parameters)
        atoms, rows, variants, lanes = self.multipliers.shape
        bounds, multipliers = (
            jnp.tile(self.bounds, variants),
            self.multipliers.reshape(atoms, rows, variants * lanes),
        )
        found = hazard.intensity(parameters, EventData(bounds, multipliers, 0 * bounds[0, :1]), IN_CELL)
        # A variant's warps are the same in every cell.
        return replace(
            found, warps=jax.tree.map(lambda a: a[..., -1:, :, :] if a.ndim > 2 else a, found.warps)
        )

    def mean_rate(self, intensity: Intensity, u: Effects) -> Float[Array, "cell variant*subject"]:
        length = jnp.maximum(self.bounds[1] - self.bounds[0], 1e-100)
        return intensity.gained(u) / jnp.tile(length, self.multipliers.shape[2])

    def strata(self, hazard: Hazard) -> Float[Array, "stratum variant subject"]:
        """Which baseline's cumulative hazard each follows. Accelerated time is one for all."""
        if hazard.strata is None or hazard.accelerated:
            return jnp.ones((1, *self.multipliers.shape[2:]))
        return jnp.tensordot(hazard.strata, self.multipliers[:, -1], 1)

    def reader(
        self, hazard: Hazard, parameters: Parameters, ages: Ages | None
    ) -> Callable[[Effects], tuple[Array, InCell]]:
        *_, variants, lanes = self.multipliers.shape
        past = self.past.intensity(hazard, parameters) if self.past else None
        if ages is not None:
            return self._by_cohort(hazard, parameters, past, ages)
        intensity = self.intensity(hazard, parameters, whole=True)

        def read(u: Effects) -> tuple[Array, InCell]:
            before = jnp.tile(accumulated(past, u) + jnp.zeros(lanes), variants)
            accrued = jnp.maximum(intensity.by_piece(jnp.tile(u, variants), before)[0], 0)
            return jnp.zeros(()), lambda nothing, cell: (nothing, accrued[cell][None])

        return read

    def _by_cohort(
        self, hazard: Hazard, parameters: Parameters, past: Intensity | None, ages: Ages
    ) -> Callable[[Effects], tuple[Array, InCell]]:
        """The baseline's gain on a cohort's clock, times the mean over the cell of all the rest."""
        (*_, variants, lanes), cells = self.multipliers.shape, self.bounds.shape[1]
        cohorts, strata = ages.ages.shape[1], self.strata(hazard)
        cumulative = ages.ages[:, :, None] if hazard.accelerated else ages.baseline(hazard, parameters)
        intensity, steps = self.intensity(hazard, parameters, whole=False), jnp.diff(cumulative, axis=0)
        starts = cohorts - cells

        def read(u: Effects) -> tuple[Array, InCell]:
            each = jnp.tile(u, variants)
            rate = self.mean_rate(intensity, each)

            def in_cell(before: Array, cell: Array) -> tuple[Array, Array]:
                accrued = (steps[cell][:, :, None] * strata).sum(1).reshape(cohorts, -1) * rate[cell]
                if intensity.warps:
                    edges, before = jnp.stack([before, before + accrued], 1), before + accrued
                    times = jnp.tile(jnp.stack([ages.ages[cell], ages.ages[cell + 1]], 1), variants)
                    for warp in intensity.warps:
                        edges = warp(each, edges, times)[0]
                    accrued = jnp.maximum(edges[:, 1] - edges[:, 0], 0)
                # The newest cohort has had half of the cell, and stands for arrivals throughout it.
                return before, accrued * (1 + (jnp.arange(cohorts) == starts + cell))[:, None]

            if past is None:
                return jnp.zeros(()), in_cell
            before = past.accumulated(jnp.tile(u, starts))[-1].reshape(starts, lanes)
            return jnp.pad(jnp.tile(before, variants), ((0, cells), (0, 0))), in_cell

        return read
