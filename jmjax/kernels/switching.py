"""The likelihood given `u` of a model with latent states, summed over their paths.

Markers and hazards are the ordinary model's, once under each state's coefficients. All share one timeline of
pieces, which end at the visits and events. Within a piece, the chain moves exactly from each node of the
time rule to the next, and at a node each state loses its own share of the hazard. Events that need more
than that are followed on a hidden path, by `kernels.hidden_switching`.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jmjax.kernels.ages import IN_CELL
from jmjax.kernels.arrays import Array
from jmjax.kernels.baselines.discrete import log_chance
from jmjax.kernels.chain import Chain, log_forward, product, transitions
from jmjax.kernels.fates import Fates
from jmjax.kernels.hazards import EventData, Hazard, TimeRule
from jmjax.kernels.hidden import HiddenPaths
from jmjax.kernels.hidden_switching import HiddenSwitching
from jmjax.kernels.intensity import Cure, Effects, Intensity
from jmjax.kernels.joint import Batch, Contributions, JointKernel
from jmjax.kernels.over_states import Measurements, Now, OverStates, Partners, Seen, Staying
from jmjax.kernels.parameters import Parameters
from jmjax.kernels.special import finite_exp
from jmjax.kernels.terms import CoupledTerm, Term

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


class Crossed(eqx.Module):
    """What the hazards make of each piece."""

    # From each state at its start to each at its end, with no event on the way, over a common factor.
    passages: Float[Array, "fate state state piece subject"]
    # The log of that factor, and of the hazard of any event at the end.
    log_ends: Float[Array, "fate state piece subject"]
    fates: Fates

    def __call__(self, u: Effects) -> "Crossed":
        return self


def _uncured(
    intensity: Intensity, u: Effects
) -> tuple[Float[Array, "piece node subject"], Float[Array, "piece subject"]]:
    """The hazard accrued at each node, and the log hazard at the last, which is the piece's end."""
    assert all(warp is intensity.cure and not warp.promotion for warp in intensity.warps), (
        "It takes a hidden path."
    )
    log_rate = intensity.log_rate(u)
    accrued, log_hazard = intensity.exposure * finite_exp(log_rate), log_rate[:, -1]
    is_last = np.arange(accrued.shape[1])[:, None] == accrued.shape[1] - 1
    if intensity.link:
        # A period's chance is stood at its end, in the state then.
        whole = accrued.sum(1)
        accrued, log_hazard = is_last * whole[:, None], log_chance(whole) + whole
    if cure := intensity.cure:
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
        for k, (intensity, window) in enumerate(zip(self.intensities, self.windows, strict=True)):
            if (cure := intensity.cure) or window is not None:
                odds = cure and jax.vmap(lambda own: own.odds(u))(cure)[0]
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


class Paths(OverStates):
    crossing: AtRisk | Crossed

    def _log_sum(self, crossed: Crossed, log_seen: Array) -> Float[Array, " subject"]:
        each = jax.vmap(log_forward, (None, 0, 0))(self.first, crossed.passages, crossed.log_ends + log_seen)
        return crossed.fates.log_sum(each)

    def given_seen(self, u: Effects, log_seen: Seen) -> Float[Array, " subject"]:
        return self._log_sum(self.crossing(u), log_seen)

    def now(self, u: Effects) -> Now:
        crossed = self.crossing(u)
        by_fate = self.seen(u) + jnp.zeros_like(crossed.log_ends)
        shares = jax.grad(lambda seen: self._log_sum(crossed, seen).sum())(by_fate)
        return Now(shares[:, :, -1], crossed.fates.ahead)


class SwitchingKernel(JointKernel):
    """Its `parameters` are the whole model's. The markers in `gaussian` are the same in every state."""

    switches: ClassVar[bool] = True
    chain: Chain = eqx.field(kw_only=True)
    partners: tuple[Partners, ...] = eqx.field(kw_only=True)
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
        first, subjects = self.chain.first(coefficients, rows), bounds.shape[-1]
        own = self.in_state(parameters, 0)[0]
        measured = self._measured(parameters, batch)
        paths: OverStates
        if batch.hidden is not None:
            paths = HiddenSwitching(
                first,
                measured,
                self._in_each_state(partial(self._hidden, batch, rules, True), parameters),
                self.cures(parameters, batch.events),
                self.chain.switching(coefficients, rows),
                bounds[1] - bounds[0],
            )
        elif self.hazards:
            at_risk = self.at_risk(parameters, rows, bounds, batch.events, rules[0])
            steady = None if self.hazards_read_effects else at_risk(jnp.zeros((self.dimension, 1)))
            paths = Paths(first, measured, steady or at_risk)
        else:
            moves = transitions(self.chain.switching(coefficients, rows), bounds[1] - bounds[0])
            still = Crossed(moves[None], jnp.zeros(moves.shape[1:])[None], Fates.one(0, *bounds.shape[1:]))
            paths = Paths(first, measured, still)
        constant = sum((data.constant for data in batch.visits), jnp.zeros(subjects))
        return Contributions(
            constant,
            self.factor(own, batch),
            (CoupledTerm(paths),),
            self.projection(own, batch.events, subjects),
        )

    def cures(self, parameters: Parameters, events: tuple[EventData, ...]) -> tuple[Cure | None, ...]:
        """They are the same in every state."""
        own, each = self.in_state(parameters, 0)[0], zip(self.hazards, events, strict=True)
        return tuple(h.intensity(own, data, IN_CELL).cure if h.cure else None for h, data in each)

    def _hidden(
        self, batch: Batch, rules: tuple[TimeRule, ...], uncured: bool, own: Parameters, hazards: list[Hazard]
    ) -> HiddenPaths:
        assert batch.hidden is not None
        hazards = [hazard.with_causes(jnp.ones(1)) for hazard in hazards] if uncured else hazards
        return HiddenPaths.of(
            own, batch.hidden, list(zip(hazards, batch.events, rules, strict=True)), self.ages
        )

    def _measured(self, parameters: Parameters, batch: Batch) -> Measurements:
        return self._in_each_state(
            lambda own, _: Measurements.of(self.numerical, self.partners, own, batch), parameters
        )

    def staying(self, parameters: Parameters, batch: Batch, rules: tuple[TimeRule, ...]) -> Staying:
        def markers(own: Parameters, _: list[Hazard]) -> tuple[Term, ...]:
            each = zip(self.numerical, batch.visits, strict=True)
            return tuple(stack.term(own.with_unit, data)[0] for stack, data in each)

        def events(own: Parameters, hazards: list[Hazard]) -> tuple[Term, ...]:
            if batch.hidden is not None:
                return (CoupledTerm(self._hidden(batch, rules, False, own, hazards).roughly()),)
            return tuple(h.term(own, data, rules[0]) for h, data in zip(hazards, batch.events, strict=True))

        return Staying(
            self._in_each_state(markers, parameters),
            self._in_each_state(events, parameters) if self.hazards_read_effects else (),
            self._measured(parameters, batch),
            self.chain.first(parameters.coefficients, batch.membership),
            self.chain.switching(parameters.coefficients, batch.membership),
            jnp.diff(cast(Array, batch.timeline), axis=0)[0],
        )
