"""The likelihood given `u` of a model with latent states, summed over their paths.

Markers and hazards are the ordinary model's, once under each state's coefficients. All share one timeline of
pieces, which end at the visits and events. Within a piece, the chain moves exactly from each node of the
time rule to the next, and at a node each state loses its own share of the hazard.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, ClassVar, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jmjax.kernels.arrays import Array
from jmjax.kernels.baselines.discrete import log_chance
from jmjax.kernels.chain import Chain, log_forward, product, transitions
from jmjax.kernels.families import Family
from jmjax.kernels.fates import Fates
from jmjax.kernels.hazards import EventData, Hazard, TimeRule
from jmjax.kernels.intensity import Cure, Effects, Intensity
from jmjax.kernels.joint import Batch, Contributions, JointKernel
from jmjax.kernels.markers import NumericalMarkers, Predictors, VisitData
from jmjax.kernels.nonlinear.trees import Located
from jmjax.kernels.parameters import Parameters
from jmjax.kernels.special import finite_exp
from jmjax.kernels.terms import CoupledTerm, Density, Term

TIME_NODES = 6


class InShortPieces(Hazard):
    """The timeline is cut at every visit and knot, and all events must have the same nodes."""

    @property
    def first_time_nodes(self) -> int:
        return TIME_NODES


class SharedRule(TimeRule):
    """The same nodes on every event's clock: even in the root of the youngest one that is singular at 0."""

    # The root of that clock at each piece's start, over its root at the end. It is 1 if there is none.
    ratio: Float[Array, "#piece 1 #subject"]

    @classmethod
    def of(cls, rule: TimeRule, hazards: tuple[Hazard, ...], events: tuple[EventData, ...]) -> "SharedRule":
        ratio = jnp.ones((1, 1))
        for hazard, data in (pair for pair in zip(hazards, events, strict=True) if pair[0].graded):
            start, stop = data.bounds + (0.0 if hazard.clock is None else hazard.shift(data.multipliers))
            own = jnp.maximum(start, 0.0) / stop
            ratio = jnp.minimum(ratio, jnp.where((stop > start) & (stop > 0), own, 1.0))
        return cls(rule.nodes, rule.weights, jax.lax.stop_gradient(jnp.sqrt(ratio))[:, None])

    @property
    def shares(self) -> tuple[Float[Array, "#piece node #subject"], Float[Array, "#piece node #subject"]]:
        """Nodes and weights in a piece of length 1."""
        x, ratio = self.nodes[:, None], self.ratio
        root = ratio + (1 - ratio) * x
        return x * (ratio + root) / (1 + ratio), 2 * self.weights[:, None] * root / (1 + ratio)

    def place(self, bounds: Float[Array, "2 piece subject"], graded: bool) -> tuple[Array, Array]:
        (start, stop), (at, weights) = bounds[:, :, None], self.shares
        return jnp.where(self.nodes[:, None] == 1, stop, start + (stop - start) * at), (
            stop - start
        ) * weights


class Measured(eqx.Module):
    """One stack of markers in one state."""

    family: Family
    response: Float[Array, "marker piece subject"]
    observed: Float[Array, "marker piece subject"]
    sums: tuple[Predictors, ...]
    located: Located | None

    @classmethod
    def of(cls, markers: NumericalMarkers, coefficients: Array, data: VisitData) -> "Measured":
        ones = 1 + 0 * data.constant
        sums = (own.at(coefficients, rows, ones) for own, rows in zip(markers.sums, data.sums, strict=True))
        return cls(markers.family, data.response, data.observed, (*sums,), markers.located)

    def __call__(self, u: Effects) -> Float[Array, "piece subject"]:
        sums = [own(u) for own in self.sums]
        predictors = self.located(sums) if self.located else sums
        return (self.observed * self.family.log_kernel(self.response, *predictors)).sum(0)


class Crossed(eqx.Module):
    """What the hazards make of each piece."""

    # From each state at its start to each at its end, with no event on the way, over a common factor.
    passages: Float[Array, "fate state state piece subject"]
    # The log of that factor, and of the hazard of any event at the end.
    log_ends: Float[Array, "fate state piece subject"]
    fates: Fates

    def __call__(self, u: Effects) -> "Crossed":
        return self


def _cure(intensity: Intensity) -> Cure | None:
    """The only warp that latent states allow."""
    return cast(Cure, intensity.warps[0]) if intensity.warps else None


def _uncured(
    intensity: Intensity, u: Effects
) -> tuple[Float[Array, "piece node subject"], Float[Array, "piece subject"]]:
    """The hazard accrued at each node, and the log hazard at the last, which is the piece's end."""
    log_rate = intensity.log_rate(u)
    accrued, log_hazard = intensity.exposure * finite_exp(log_rate), log_rate[:, -1]
    is_last = np.arange(accrued.shape[1])[:, None] == accrued.shape[1] - 1
    if intensity.link:
        # A period's chance is stood at its end, in the state then.
        whole = accrued.sum(1)
        accrued, log_hazard = is_last * whole[:, None], log_chance(whole) + whole
    if cure := _cure(intensity):
        accrued += is_last * (cure.beyond(intensity.times[:, -1:]) - cure.beyond(intensity.starts))
    return accrued, log_hazard


class AtRisk(eqx.Module):
    # Each leaf has the states first.
    intensities: tuple[Intensity, ...]
    events: tuple[Float[Array, "piece subject"], ...]
    windows: tuple[Float[Array, "piece subject"] | None, ...]
    # To each node from the one before, or from the piece's start.
    moves: Float[Array, "node state state piece subject"]
    # Each node's part in half the mean square of how far a switch is displaced, over its squared weight.
    displacement: Float[Array, "#piece node-1 #subject"]

    def rates(self, u: Effects) -> list[tuple[Float[Array, "state piece node subject"], Array]]:
        """For each event, of the uncured: the hazard accrued at each node, and the log hazard at the end."""
        return [jax.vmap(_uncured, (0, None))(each, u) for each in self.intensities]

    def fates(self, u: Effects) -> Fates:
        fates = Fates.one(len(self.events), *self.events[0].shape)
        for k, (cure, window) in enumerate(zip(map(_cure, self.intensities), self.windows, strict=True)):
            if cure is not None or window is not None:
                odds = cure and jax.vmap(lambda own: own.predictor(u))(cure)[0, -1, 0]
                fates = fates.doubled(k, self.events[k], window, odds)
        return fates

    def _cross(self, accrued: Float[Array, "state piece node subject"]) -> tuple[Array, Array]:
        """The passages, and the log of what they leave out."""
        accrued, at_end = accrued[:, :, :-1], accrued[:, :, -1]
        least = jax.lax.stop_gradient(accrued.min(0))
        # Displacing a switch overstates survival, to second order (Laskar and Robutel 2001).
        apart = jnp.clip(accrued[:, None] - accrued, -1e6, 1e6)
        kept = 1 / (1 + (self.displacement * apart**2).sum(3))

        def step(passage: Array, node: tuple[Array, Array]) -> tuple[Array, None]:
            return product(passage * node[0], node[1] * kept), None

        nodes = jnp.moveaxis(jnp.exp(least - accrued), 2, 0), self.moves[1:]
        return jax.lax.scan(step, self.moves[0] * kept, nodes)[0], -least.sum(1) - at_end

    def __call__(self, u: Effects) -> Crossed:
        rates, fates = self.rates(u), self.fates(u)
        accrued = sum(fates.exposed[:, k, None, :, None] * own for k, (own, _) in enumerate(rates))
        passages, log_rest = jax.vmap(self._cross)(accrued)
        ends = (events * log for events, (_, log) in zip(self.events, rates, strict=True))
        return Crossed(passages, sum(ends, log_rest), fates)


class Paths(Density):
    first: Float[Array, "state subject"]
    crossing: AtRisk | Crossed
    # Each leaf has the states first.
    measured: tuple[Measured, ...]

    def _seen(self, u: Effects) -> tuple[Crossed, Float[Array, "fate state piece subject"]]:
        crossed = self.crossing(u)
        each = (jax.vmap(lambda own: own(u))(stack) for stack in self.measured)
        return crossed, sum(each, crossed.log_ends)

    def _log_sum(self, crossed: Crossed, log_seen: Array) -> Float[Array, " subject"]:
        each = jax.vmap(log_forward, (None, 0, 0))(self.first, crossed.passages, log_seen)
        return crossed.fates.log_sum(each)

    def log_density(self, u: Effects) -> Float[Array, " subject"]:
        return self._log_sum(*self._seen(u))

    def each(self, u: Effects) -> Float[Array, "fate state piece subject"]:
        """Each fate's part in a state's chance at each piece's end, given all data: the backward pass."""
        crossed, log_seen = self._seen(u)
        return jax.grad(lambda seen: self._log_sum(crossed, seen).sum())(log_seen)


class SwitchingKernel(JointKernel):
    """Its `parameters` are the whole model's. The markers in `gaussian` are the same in every state."""

    switches: ClassVar[bool] = True
    chain: Chain = eqx.field(kw_only=True)
    # If no hazard reads a random effect, the pieces are crossed once instead of at each of their nodes.
    hazards_read_effects: bool = eqx.field(static=True, kw_only=True)

    def in_state(self, parameters: Parameters, state: Array | int) -> tuple[Parameters, list[Hazard]]:
        """The ordinary model's parameters there, and its hazards."""
        own, ratios = (
            read(parameters.coefficients)[state] for read in (self.chain.own, self.chain.log_ratios)
        )
        hazards = [replace(hazard, log_ratio=ratios[k]) for k, hazard in enumerate(self.hazards)]
        return Parameters(own, parameters.covariance), hazards

    def _in_each_state(self, function: Any, parameters: Parameters) -> Any:
        """`function` of what `in_state` gives, with the states first."""
        return jax.vmap(lambda k: function(*self.in_state(parameters, k)))(jnp.arange(self.chain.states))

    def at_risk(
        self,
        parameters: Parameters,
        rows: Float[Array, "row subject"],
        bounds: Float[Array, "2 piece subject"],
        events: tuple[EventData, ...],
        rule: TimeRule,
    ) -> AtRisk:
        shared = SharedRule.of(rule, self.hazards, events)

        def intensities(own: Parameters, hazards: list[Hazard]) -> tuple[Intensity, ...]:
            return tuple(h.intensity(own, data, shared) for h, data in zip(hazards, events, strict=True))

        at, weights = shared.shares
        steps = jnp.maximum(jnp.diff(at, axis=1, prepend=0.0), 0.0)
        squares, gaps = (
            (steps * (jnp.cumsum(weights, 1) - weights) ** 2).sum(1),
            steps * jnp.diff(bounds, axis=0)[0, :, None],
        )
        moves = transitions(self.chain.switching(parameters.coefficients, rows), gaps.swapaxes(0, 1))
        return AtRisk(
            self._in_each_state(intensities, parameters),
            tuple(data.events_by_piece for data in events),
            tuple(data.window for data in events),
            jnp.moveaxis(moves, 2, 0),
            (weights * (squares[:, None] - 1 / 3) / 2 / (weights**3).sum(1, keepdims=True))[:, :-1],
        )

    def contributions(
        self, parameters: Parameters, batch: Batch, rules: tuple[TimeRule, ...], with_events: bool = True
    ) -> Contributions:
        assert with_events and batch.timeline is not None, "The paths tie the events to the markers."
        coefficients, rows, bounds = parameters.coefficients, batch.membership, batch.timeline
        subjects, crossing = bounds.shape[-1], None
        if self.hazards:
            at_risk = self.at_risk(parameters, rows, bounds, batch.events, rules[0])
            crossing = at_risk if self.hazards_read_effects else at_risk(jnp.zeros((self.dimension, 1)))
        else:
            moves = transitions(self.chain.switching(coefficients, rows), bounds[1] - bounds[0])
            crossing = Crossed(moves[None], jnp.zeros(moves.shape[1:])[None], Fates.one(0, *bounds.shape[1:]))

        def measured(own: Parameters, _: list[Hazard]) -> tuple[Measured, ...]:
            each = zip(self.numerical, batch.visits, strict=True)
            return tuple(Measured.of(markers, own.with_unit, data) for markers, data in each)

        paths = Paths(
            self.chain.first(coefficients, rows), crossing, self._in_each_state(measured, parameters)
        )
        steady, factor = self.in_state(parameters, 0)[0], None
        if self.gaussian is not None and batch.gaussian is not None:
            factor = self.gaussian.factor(steady.with_unit, batch.gaussian)
        constant = sum((data.constant for data in batch.visits), jnp.zeros(subjects))
        return Contributions(
            constant, factor, (CoupledTerm(paths),), self.projection(steady, batch.events, subjects)
        )

    def staying(self, parameters: Parameters, batch: Batch, rules: tuple[TimeRule, ...]) -> tuple[Term, ...]:
        """Roughly, the terms of a subject who never leaves one state. Each leaf has the states first."""

        def terms(own: Parameters, hazards: list[Hazard]) -> tuple[Term, ...]:
            each = zip(self.numerical, batch.visits, strict=True)
            found = [markers.term(own.with_unit, data)[0] for markers, data in each]
            if self.hazards_read_effects:
                found += [h.term(own, data, rules[0]) for h, data in zip(hazards, batch.events, strict=True)]
            return tuple(found)

        return self._in_each_state(terms, parameters)
