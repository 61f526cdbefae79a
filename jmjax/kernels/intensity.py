"""One event's hazard at the nodes of its pieces of time, as a function of `u`.

A *rate* accumulates over time. Under proportional hazards that is the cumulative hazard. An accelerated
failure time and a cure fraction are *warps*: rising functions from what has accumulated to the cumulative
hazard.
"""

from __future__ import annotations

import abc
from collections.abc import Iterable
from dataclasses import replace
from typing import TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Float

from jmjax.kernels.arrays import Array, repeated
from jmjax.kernels.baselines.accelerated import Accelerated
from jmjax.kernels.baselines.discrete import period_hazard
from jmjax.kernels.bends import AtNodes, Bend
from jmjax.kernels.frailties import Frailty, Spread
from jmjax.kernels.links import LINKS
from jmjax.kernels.special import at_least, capped, finite_exp, slight

Effects: TypeAlias = Float[Array, "u #subject"]
AtEdges: TypeAlias = Float[Array, "piece edge subject"]
# A cumulative hazard that nobody survives.
CERTAIN = 60.0
# Below the cap of `finite_exp` in either precision.
ABSURD = 1e12
LEAST_SHARE = 1e-3


class Linear(eqx.Module):
    offset: AtNodes
    loading: Float[Array, "u #piece #node subject"]

    def __call__(self, u: Effects) -> AtNodes:
        if not len(self.loading):
            return self.offset
        # The gradient in `u` then sums over nodes and over pieces in turn, and vectorises.
        return self.offset + (self.loading * repeated(u[:, None, None], -3, self.loading.shape[1])).sum(0)


class Reading(eqx.Module):
    """What one association reads, through a marker's inverse link or a frailty's law if it has one."""

    linear: Linear
    link: str = eqx.field(static=True)
    frailty: tuple[Frailty, Spread] | None

    def __call__(self, u: Effects) -> AtNodes:
        values = self.linear(u)
        if self.frailty:
            law, spread = self.frailty
            return law.log(spread, values)
        return LINKS[self.link].inverse(values)


def bent(
    linear: AtNodes | float, readings: tuple[Reading, ...], bends: Iterable[tuple[AtNodes, Bend]], u: Effects
) -> AtNodes:
    """With each bend of the readings added, times its weight.

    Bends are capped here, as by `finite_exp`, or an event's log hazard could outweigh the hazard accrued.
    """
    values = tuple(reading(u) for reading in readings)
    added = [weight * bend(values) for weight, bend in bends]
    return capped(sum(added, linear)) if added else linear


class Warp(eqx.Module):
    @abc.abstractmethod
    def __call__(self, u: Effects, accumulated: AtEdges, t: AtEdges) -> tuple[AtEdges, AtEdges]:
        """The cumulative hazard, and the log of its derivative in `accumulated`."""


class Law(Warp):
    baseline: Accelerated
    table: Float[Array, "entry #piece 1 subject"]

    def __call__(self, u: Effects, accumulated: AtEdges, t: AtEdges) -> tuple[AtEdges, AtEdges]:
        return self.baseline.law(self.table, accumulated)


class Cure(Warp):
    predictor: Linear
    promotion: bool = eqx.field(static=True)
    # Nobody who is not cured outlasts this time. Without it, a flexible baseline could stand in for cure.
    horizon: Float[Array, "#piece 1 subject"] | None
    # Where it is given, how many times over each subject has the hazard: 0 if they are cured.
    causes: Float[Array, " #subject"] | None = None

    def odds(self, u: Effects) -> Float[Array, " subject"]:
        """On the log scale, before a first recurrence rules cure out."""
        return self.predictor(u).max((0, 1))

    def beyond(self, t: AtEdges) -> AtEdges:
        """What the horizon has added to the cumulative hazard."""
        return jnp.zeros_like(t) if self.horizon is None else CERTAIN * (t > self.horizon)

    def __call__(self, u: Effects, accumulated: AtEdges, t: AtEdges) -> tuple[AtEdges, AtEdges]:
        if self.horizon is not None:
            accumulated = accumulated + self.beyond(t)
        if self.causes is not None:
            return self.causes * accumulated, jnp.log(jnp.maximum(self.causes, 1)) + 0 * accumulated
        odds = self.predictor(u)
        if self.promotion:
            return -finite_exp(-odds) * jnp.expm1(-accumulated), -odds - accumulated
        surviving = jnp.logaddexp(odds, -accumulated)
        return jnp.logaddexp(odds, 0.0) - surviving, -accumulated - surviving


class Intensity(eqx.Module):
    """A piece's last node has no exposure, and gives the rate at its end."""

    times: Float[Array, "piece node subject"]
    starts: Float[Array, "piece 1 subject"]
    exposure: Float[Array, "piece node subject"]
    linear: Linear
    # The log rate also has each bend of the readings, times its weight.
    readings: tuple[Reading, ...]
    bends: tuple[tuple[Float[Array, "piece node subject"], Bend], ...]
    warps: tuple[Warp, ...]
    # 1 where accumulation starts again.
    restarts: Float[Array, "piece subject"] | None
    # In discrete time, from the predictor to a period's probability. The rate is then the period's hazard.
    link: str | None = eqx.field(static=True, default=None)
    # Whether exposures of either sign meet a rate that may be far from any polynomial.
    signed: bool = eqx.field(static=True, default=False)

    @property
    def cure(self) -> Cure | None:
        return next((warp for warp in self.warps if isinstance(warp, Cure)), None)

    def log_rate(self, u: Effects) -> Float[Array, "piece node subject"]:
        predictor = bent(self.linear(u), self.readings, self.bends, u)
        if self.link != "logit":
            return predictor
        return jnp.log(period_hazard(self.link, predictor) + slight(1e-100, predictor))

    def merged(self, loading: Float[Array, "u 1 1 subject"]) -> "Intensity":
        """The same `by_piece`, where `u` acts alike at all times: one node for all that a piece gains."""
        return self._in_two_nodes(self.exposure, self.linear.offset, self.linear.offset[:, -1], loading)

    def joined(self, events: Float[Array, "piece subject"]) -> "Intensity":
        """A `merged` one with no warps, as one piece. Its end has the mean log rate of the events."""
        offset, loading = self.linear.offset, self.linear.loading
        at_events = (events * offset[:, 1]).sum(0, keepdims=True) / jnp.maximum(events.sum(0), 1)
        return self._in_two_nodes(self.exposure[None, :, 0], offset[None, :, 0], at_events, loading)

    def _in_two_nodes(self, exposure: AtNodes, offset: AtNodes, at_end: Array, loading: Array) -> "Intensity":
        # The effects may undo an offset that would overflow by itself.
        top = jnp.where(exposure != 0, jax.lax.stop_gradient(offset), -jnp.inf).max(1)
        top = jnp.where(top > -jnp.inf, top, 0.0)
        gained = (exposure * finite_exp(offset - top[:, None])).sum(1)
        # In the offset, it shows a sampler how coefficients move the hazard.
        level = at_least(gained, 1e-30)
        return replace(
            self,
            times=self.times[-len(gained) :, -2:],
            starts=self.starts[: len(gained)],
            exposure=jnp.stack([gained / level, 0 * gained], 1),
            linear=Linear(jnp.stack([top + jnp.log(level), at_end], 1), loading),
        )

    def by_piece(
        self, u: Effects, before: Float[Array, " subject"] | float = 0.0
    ) -> tuple[Float[Array, "piece subject"], Float[Array, "piece subject"]]:
        """The hazard accrued in each piece, and the log hazard at its end. `before` has accumulated."""
        log_rate = self.log_rate(u)
        gained = self._summed(finite_exp(log_rate))[:, None]
        if not self.warps:
            return gained[:, 0], log_rate[:, -1]
        hazard, log_slope = self._warp(u, gained, before, self.times[:, -1:])
        # A difference of two capped hazards is only rounding, and would make an absurd point look likely.
        accrued = hazard[:, 1] - jnp.where(hazard[:, 1] > ABSURD, 0.0, hazard[:, 0])
        return accrued, log_rate[:, -1] + log_slope[:, 1]

    def by_node(
        self, u: Effects, before: Float[Array, " subject"] | float = 0.0
    ) -> Float[Array, "piece node subject"]:
        """Each node's share of the hazard accrued."""
        gained = self.exposure * finite_exp(self.log_rate(u))
        return jnp.diff(self._warp(u, gained, before, self.times)[0], axis=1) if self.warps else gained

    def gained(self, u: Effects) -> Float[Array, "piece subject"]:
        """What the rate adds up to in each piece."""
        return self._summed(finite_exp(self.log_rate(u)))

    def _summed(self, rate: Float[Array, "piece node subject"]) -> Float[Array, "piece subject"]:
        total = (self.exposure * rate).sum(1)
        if not self.signed:
            return total
        # At a distant `u`, one node's rate outweighs the rest, and must not count as less than no hazard.
        least = LEAST_SHARE * (abs(self.exposure) * rate).sum(1)
        return jnp.where(total < least, least, total)

    def accumulated(self, u: Effects) -> Float[Array, "piece subject"]:
        """By the end of each piece. Only warps depend on it."""
        gained = self.gained(u)
        return self._before(gained) + gained

    def accumulated_before(self, u: Effects) -> Float[Array, "piece subject"]:
        return self._before(self.gained(u))

    def _before(self, gained: Float[Array, "piece subject"]) -> Float[Array, "piece subject"]:
        if len(gained) == 1:
            return jnp.zeros_like(gained)
        restarts = jnp.zeros_like(gained) if self.restarts is None else self.restarts

        def step(total: Array, piece: tuple[Array, Array]) -> tuple[Array, Array]:
            kept = total * (1 - piece[1])
            return kept + piece[0], kept

        return jax.lax.scan(step, jnp.zeros_like(gained[0]), (gained, restarts), unroll=12)[1]

    def _warp(
        self, u: Effects, gained: AtEdges, before: Array, times: Float[Array, "piece edge-1 subject"]
    ) -> tuple[AtEdges, AtEdges]:
        """At each piece's start, and after each of its parts."""
        start = (self._before(gained.sum(1)) + before)[:, None]
        hazard = jnp.concatenate([start, start + jnp.cumsum(gained, 1)], 1)
        edges, log_slope = jnp.concatenate([self.starts, times], 1), jnp.zeros_like(hazard)
        for warp in self.warps:
            hazard, own = warp(u, hazard, edges)
            log_slope += own
        return hazard, log_slope
