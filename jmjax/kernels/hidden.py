"""The likelihood of events whose path between checks is hidden, by the forward algorithm of their `System`.

Time comes in pairs of cells. The error of a pass over them goes as the square of their length, so a second
pass, with each pair as one cell, removes its leading term.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jmjax.kernels.ages import IN_CELL, WEIGHTS, AgeTable, cohort_ages, without_clock
from jmjax.kernels.arrays import Array
from jmjax.kernels.hazards import EventData, Hazard, TimeRule
from jmjax.kernels.hidden_steps import Chances, Filter, Sightings
from jmjax.kernels.intensity import Effects, Intensity
from jmjax.kernels.parameters import Parameters
from jmjax.kernels.special import at_least, finite_exp
from jmjax.kernels.systems import Mass
from jmjax.kernels.terms import Density

# Cells in a pair, on the fine pass and on the coarse one.
PARTS = (2, 1)

# The shares in each place at the end, and the log-likelihood.
Pass: TypeAlias = tuple[Mass, Float[Array, " subject"]]


class InSystem(EventData):
    """Its pieces are the cells. Where it is not at risk, one has no length or is not `survived`."""

    # 1 where it may have happened unseen. Elsewhere, whoever has it is not the subject.
    unseen: Float[Array, "pair subject"] | None = None
    # Whether it is ever seen to happen at an exact time.
    timed: bool = eqx.field(static=True, default=True)
    # The atoms that read a hidden count, and their multipliers under each combination of those.
    varying: tuple[int, ...] = eqx.field(static=True, default=())
    variants: Float[Array, "variant varying cell subject"] | None = None


class HiddenData(eqx.Module):
    filter: Filter = eqx.field(static=True)
    bounds: Float[Array, "2 cell subject"]
    first: Float[Array, "state subject"]
    sightings: Sightings


class _Cohorts(eqx.Module):
    """One pass's baseline, for those whose clock was reset unseen in each of its cells."""

    # Each share of a cohort is followed by itself only if a warp needs that.
    gains: Float[Array, "stratum cell cohort #share subject"]
    ages: Float[Array, "cell cohort share subject"]
    # The mean baseline hazard at each pair's end.
    slopes: Float[Array, "stratum pair cohort subject"]

    @classmethod
    def of(cls, bounds: Array, parts: int, table: AgeTable, values: Array, warped: bool) -> "_Cohorts":
        """With no `values` of a cumulative baseline, the clock itself accumulates."""
        bounds = bounds if parts == 2 else jnp.stack([bounds[0, ::2], bounds[1, 1::2]])
        ages, lengths = cohort_ages(bounds), bounds[1] - bounds[0]
        total = ages[None] if values is None else table.read(values, ages)
        ends = total[:, parts - 1 :: parts]
        slopes = (ends[:, :, :, -1] - ends[:, :, :, 0]) / jnp.where(lengths > 0, lengths, 1)
        total = total if warped else (total * WEIGHTS).sum(3, keepdims=True)
        return cls(total - _delayed(total, 1), ages, slopes)

    def hazards(
        self, rest: Intensity, u: Effects, rates: Array, at_end: Array
    ) -> tuple[Float[Array, "cell cohort subject"], Float[Array, "pair cohort subject"]]:
        """From each stratum's mean rate in each of the fine cells, and its rate at each pair's end."""
        strata, cells, _, _, subjects = self.gains.shape
        parts = cells // at_end.shape[1]
        rates = rates.reshape(strata, cells, -1, subjects).mean(2)
        accrued, at_end = (
            (self.gains * rates[:, :, None, None]).sum(0),
            (self.slopes * at_end[:, :, None]).sum(0),
        )
        if rest.warps:
            total = jnp.cumsum(accrued, 0)
            edges, ages = (
                jnp.stack([_delayed(own, 0), own], 1).reshape(cells, -1, subjects)
                for own in (total, self.ages)
            )
            for warp in rest.warps if parts == 2 else jax.tree.map(_of_pairs, rest.warps):
                edges = warp(u, edges, ages)[0]
            before, after = edges.reshape(cells, 2, *total.shape[1:]).swapaxes(0, 1)
            rise, run = ((own[:, :, -1] - own[:, :, 0])[parts - 1 :: parts] for own in (after, total))
            at_end *= jnp.maximum(rise, 0) / at_least(run, 1e-30)
            accrued = (jnp.maximum(after - before, 0) * WEIGHTS).sum(2, keepdims=True)
        return accrued[:, :, 0], at_end


def _delayed(values: Array, axis: int) -> Array:
    """By one cell."""
    earlier, last = jnp.split(values, [values.shape[axis] - 1], axis)
    return jnp.concatenate([jnp.zeros_like(last), earlier], axis)


def _of_pairs(leaf: Array) -> Array:
    return leaf[..., 1::2, :, :] if leaf.ndim > 2 and leaf.shape[-3] > 1 else leaf


class _Variant(eqx.Module):
    """One event's hazard under one combination of the counts that it reads."""

    known: Intensity
    # On a clock that may have been reset unseen: all but the baseline, and each stratum's indicator.
    rest: Intensity | None
    strata: Float[Array, "stratum #cell #subject"] | None


class _Course(eqx.Module):
    data: InSystem
    # Each leaf has the variants first.
    variants: _Variant
    cohorts: tuple[_Cohorts, ...]

    @classmethod
    def of(
        cls, hazard: Hazard, parameters: Parameters, data: InSystem, rule: TimeRule, ages: tuple | None
    ) -> "_Course":
        """`ages` are the bounds of the cells and an `AgeTable`."""
        # The areas in a nonlinear term are refined with the hazard's own rule.
        rule, stratified = (
            rule if hazard.bends else IN_CELL,
            hazard.strata is not None and not hazard.accelerated,
        )

        def variant(values: Array) -> _Variant:
            own = data
            if data.varying:
                own = replace(
                    data, multipliers=jnp.asarray(data.multipliers).at[np.array(data.varying)].set(values)
                )
            if ages is None:
                return _Variant(hazard.intensity(parameters, own, rule), None, None)
            strata = (
                jnp.tensordot(jnp.asarray(hazard.strata), own.multipliers, 1)
                if stratified
                else jnp.ones((1, 1, 1))
            )
            rest = without_clock(hazard, parameters).intensity(parameters, own, rule)
            return _Variant(hazard.intensity(parameters, own, rule), rest, strata)

        variants, cohorts = jax.vmap(variant)(data.variants if data.varying else jnp.zeros(1)), []
        if ages is not None:
            values = None if hazard.accelerated else ages[1].cumulative(hazard, parameters)
            cohorts = [_Cohorts.of(ages[0], parts, ages[1], values, hazard.accumulates) for parts in PARTS]
        return cls(replace(data, variants=None), variants, tuple(cohorts))

    def chances(self, u: Effects, axes: Sequence[int], passes: Sequence[int]) -> list[Chances]:
        """On each pass, for every pair."""
        data = self.data
        pairs, subjects = len(data.events) // 2, data.events.shape[-1]
        at_risk = 1.0 if data.survived is None else data.survived[1::2, None, None]

        def on_passes(variant: _Variant) -> list[tuple[Array, Array]]:
            accrued, log_hazard = variant.known.by_piece(u)
            at_end, found = finite_exp(log_hazard[1::2, None]), []
            if rest := variant.rest:
                rates = variant.strata * rest.gained(u) / at_least(data.bounds[1] - data.bounds[0], 1e-100)
                last = (variant.strata * finite_exp(rest.log_rate(u)[:, -1]))[:, 1::2]
            for parts in passes:
                own, end = accrued.reshape(pairs * parts, -1, subjects).sum(1, keepdims=True), at_end
                if rest:
                    earlier = self.cohorts[PARTS.index(parts)].hazards(rest, u, rates, last)
                    own, end = (jnp.concatenate(pair, 1) for pair in zip(earlier, (own, end), strict=True))
                found.append((own.reshape(pairs, parts, -1, subjects) * at_risk, end))
            return found

        def as_mass(hazard: Array) -> Array:
            return hazard.reshape(*hazard.shape[:-2], 1, *axes, subjects)

        return [
            Chances(as_mass(accrued), as_mass(at_end) if data.timed else None, data.events[1::2], data.unseen)
            for accrued, at_end in jax.vmap(on_passes, out_axes=-2)(self.variants)
        ]


class HiddenPaths(Density):
    data: HiddenData
    courses: tuple[_Course, ...]
    # The passes to make.
    parts: tuple[int, ...] = eqx.field(static=True, default=PARTS)

    @classmethod
    def of(
        cls,
        parameters: Parameters,
        data: HiddenData,
        events: Sequence[tuple[Hazard, InSystem, TimeRule]],
        table: AgeTable | None,
    ) -> "HiddenPaths":
        """`events` are all of the model's."""
        courses = []
        for move in data.filter.system.events:
            hazard, own, rule = events[move.index]
            courses.append(
                _Course.of(hazard, parameters, own, rule, (data.bounds, table) if move.aged else None)
            )
        return cls(data, tuple(courses))

    def log_density(self, u: Effects) -> Float[Array, " subject"]:
        return combined(self.passes(u))

    def roughly(self) -> "HiddenPaths":
        return replace(self, parts=PARTS[1:])

    def each(self, u: Effects) -> Mass:
        return self.at_end(self.passes(u))

    def at_end(self, passes: list[Pass]) -> Mass:
        """Where the living may be at the end, by cohort, state and the counts that hazards read."""
        system = self.data.filter.system
        fine, coarse = (
            mass[:, : len(system.living)].sum(tuple(range(2 + len(system.counted), mass.ndim - 1)))
            for mass, _ in passes
        )
        logs = [jnp.log(at_least(mass.sum(0), 1e-100)) for mass in (fine, coarse)]
        return self._normalised(fine * jnp.exp(_extrapolated(*logs) - logs[0]))[0]

    def chances(self, u: Effects) -> list[tuple[Chances, ...]]:
        """For each pass, of each event."""
        moves, levels = self.data.filter.system.events, self.data.filter.levels
        each = (
            c.chances(u, m.variants(levels), self.parts) for c, m in zip(self.courses, moves, strict=True)
        )
        return list(zip(*each, strict=True))

    def passes(self, u: Effects) -> list[Pass]:
        data, each = self.data, zip(self.parts, self.chances(u), strict=True)
        return [self.forward(parts, data.first, data.filter.step, own, data.sightings) for parts, own in each]

    def forward(
        self, parts: int, first: Float[Array, "state lane"], advance: Callable, *by_pair: Any
    ) -> Pass:
        """`advance` takes a mass, a pair's part of `by_pair`, and its first cell. Lanes may be copies."""
        filter, pairs = self.data.filter, len(self.data.sightings.placed)

        def step(carried: Pass, pair: tuple) -> tuple[Pass, None]:
            mass, log_scale = self._normalised(advance(carried[0], *pair))
            return (mass, carried[1] + log_scale), None

        start = (
            filter.first(jnp.asarray(first), pairs * parts * bool(filter.system.aged)),
            0 * self.data.first[0],
        )
        mass, log_scale = jax.lax.scan(jax.checkpoint(step), start, (*by_pair, parts * jnp.arange(pairs)))[0]
        return mass, log_scale + jnp.log(self._total(mass))

    def _total(self, mass: Mass) -> Float[Array, " subject"]:
        by_lane = mass.sum(tuple(range(mass.ndim - 1)))
        return at_least(by_lane.reshape(-1, self.data.first.shape[-1]).sum(0), 1e-100)

    def _normalised(self, mass: Mass) -> tuple[Mass, Float[Array, " subject"]]:
        scale = self._total(jax.lax.stop_gradient(mass))
        return mass / jnp.tile(scale, mass.shape[-1] // len(scale)), jnp.log(scale)


def combined(passes: list[Pass]) -> Float[Array, " subject"]:
    fine, *coarse = (log_likelihood for _, log_likelihood in passes)
    if not coarse:
        return fine
    # Where events are too fast for the cells, an error must not make a maximum.
    return _extrapolated(fine, coarse[0]) - jnp.log1p((3 * jnp.clip(fine - coarse[0], -1e3, 1e3)) ** 6)


def _extrapolated(fine: Array, coarse: Array) -> Array:
    """Of logarithms. Where the passes differ much, their difference says little."""
    return fine + jnp.tanh(fine - coarse) / 3
