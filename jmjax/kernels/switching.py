"""The likelihood given `u` of a model with latent states, summed over their paths.

Markers and hazards are the ordinary model's, once under each state's coefficients. All share one timeline of
pieces, which end at the visits and events. Within a piece, the chain moves exactly from each node of the
time rule to the next, and at a node each state loses its own share of the hazard.
"""

import functools
from dataclasses import replace
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Float

from jmjax.kernels.arrays import Array
from jmjax.kernels.chain import Chain, log_forward, product, transitions
from jmjax.kernels.families import Family
from jmjax.kernels.hazards import EventData, Hazard, TimeRule
from jmjax.kernels.intensity import Effects, Intensity
from jmjax.kernels.joint import Batch, Contributions, JointKernel
from jmjax.kernels.markers import NumericalMarkers, Predictors, VisitData
from jmjax.kernels.nonlinear.trees import Located
from jmjax.kernels.parameters import Parameters
from jmjax.kernels.special import finite_exp
from jmjax.kernels.terms import CoupledTerm, Density, NumericalTerm, Term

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
            ratio = jnp.minimum(ratio, jnp.where((stop > start) & (stop > 0), start.clip(0) / stop, 1.0))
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
    passages: Float[Array, "state state piece subject"]
    # The log of that factor, and of the hazard of any event at the end.
    log_ends: Float[Array, "state piece subject"]

    def __call__(self, u: Effects) -> "Crossed":
        return self


class AtRisk(eqx.Module):
    # Each leaf has the states first.
    intensities: tuple[Intensity, ...]
    events: tuple[Float[Array, "piece subject"], ...]
    # To each node from the one before, or from the piece's start.
    moves: Float[Array, "node state state piece subject"]
    # Each node's part in half the mean square of how far a switch is displaced, over its squared weight.
    displacement: Float[Array, "#piece node-1 #subject"]

    def rates(self, u: Effects) -> list[tuple[Float[Array, "state piece node subject"], Array]]:
        """For each event, the hazard accrued at each node and the log hazard there."""
        logs = [jax.vmap(lambda own: own.log_rate(u))(each) for each in self.intensities]
        return [
            (each.exposure * finite_exp(log), log) for each, log in zip(self.intensities, logs, strict=True)
        ]

    def __call__(self, u: Effects) -> Crossed:
        rates = self.rates(u)
        accrued = functools.reduce(jnp.add, (own[:, :, :-1] for own, _ in rates))
        least = jax.lax.stop_gradient(accrued.min(0))
        # Displacing a switch overstates survival, to second order (Laskar and Robutel 2001).
        apart = jnp.clip(accrued[:, None] - accrued, -1e6, 1e6)
        kept = 1 / (1 + (self.displacement * apart**2).sum(3))

        def step(passage: Array, node: tuple[Array, Array]) -> tuple[Array, None]:
            return product(passage * node[0], node[1] * kept), None

        nodes = jnp.moveaxis(jnp.exp(least - accrued), 2, 0), self.moves[1:]
        passages = jax.lax.scan(step, self.moves[0] * kept, nodes)[0]
        ends = (events * log[:, :, -1] for events, (_, log) in zip(self.events, rates, strict=True))
        return Crossed(passages, sum(ends) - least.sum(1))


class Paths(Density):
    first: Float[Array, "state subject"]
    crossing: AtRisk | Crossed
    # Each leaf has the states first.
    measured: tuple[Measured, ...]

    def _seen(self, u: Effects) -> tuple[Array, Float[Array, "state piece subject"]]:
        crossed = self.crossing(u)
        each = (jax.vmap(lambda own: own(u))(stack) for stack in self.measured)
        return crossed.passages, sum(each, crossed.log_ends)

    def log_density(self, u: Effects) -> Float[Array, " subject"]:
        return log_forward(self.first, *self._seen(u))

    def each(self, u: Effects) -> Float[Array, "state piece subject"]:
        """The chance of each state at each piece's end, given all the data: the backward pass."""
        passages, log_seen = self._seen(u)
        return jax.grad(lambda seen: log_forward(self.first, passages, seen).sum())(log_seen)


class SwitchingKernel(JointKernel):
    """Its `parameters` are the whole model's. The markers in `gaussian` are the same in every state."""

    switches: ClassVar[bool] = True
    chain: Chain = eqx.field(kw_only=True)
    # If no hazard reads a random effect, the pieces are crossed once instead of at each of their nodes.
    hazards_read_effects: bool = eqx.field(static=True, kw_only=True)

    def _in_each_state(self, function: Any, parameters: Parameters) -> Any:
        """`function(a state's ordinary parameters, its log hazard ratios)`, with the states first."""
        own, ratios = self.chain.own(parameters.coefficients), self.chain.log_ratios(parameters.coefficients)
        return jax.vmap(lambda one, ratio: function(Parameters(one, parameters.covariance), ratio))(
            own, ratios
        )

    def at_risk(
        self,
        parameters: Parameters,
        rows: Float[Array, "row subject"],
        bounds: Float[Array, "2 piece subject"],
        events: tuple[EventData, ...],
        rule: TimeRule,
    ) -> AtRisk:
        shared = SharedRule.of(rule, self.hazards, events)

        def intensities(own: Parameters, ratios: Float[Array, " event"]) -> tuple[Intensity, ...]:
            found = (h.intensity(own, data, shared) for h, data in zip(self.hazards, events, strict=True))
            return tuple(
                replace(each, linear=replace(each.linear, offset=each.linear.offset + ratios[k]))
                for k, each in enumerate(found)
            )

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
            crossing = Crossed(moves, jnp.zeros(moves.shape[1:]))

        def measured(own: Parameters, _: Array) -> tuple[Measured, ...]:
            each = zip(self.numerical, batch.visits, strict=True)
            return tuple(Measured.of(markers, own.with_unit, data) for markers, data in each)

        paths = Paths(
            self.chain.first(coefficients, rows), crossing, self._in_each_state(measured, parameters)
        )
        steady, factor = Parameters(self.chain.own(coefficients)[0], parameters.covariance), None
        if self.gaussian is not None and batch.gaussian is not None:
            factor = self.gaussian.factor(steady.with_unit, batch.gaussian)
        constant = sum((data.constant for data in batch.visits), jnp.zeros(subjects))
        return Contributions(
            constant, factor, (CoupledTerm(paths),), self.projection(steady, batch.events, subjects)
        )

    def staying(self, parameters: Parameters, batch: Batch, rules: tuple[TimeRule, ...]) -> tuple[Term, ...]:
        """Roughly, the terms of a subject who never leaves one state. Each leaf has the states first."""

        def terms(own: Parameters, ratios: Float[Array, " event"]) -> tuple[Term, ...]:
            each = zip(self.numerical, batch.visits, strict=True)
            found = [markers.term(own.with_unit, data)[0] for markers, data in each]
            for k, hazard in enumerate(self.hazards if self.hazards_read_effects else ()):
                term = hazard.term(own, batch.events[k], rules[0])
                is_linear = isinstance(term, NumericalTerm)
                found.append(replace(term, offset=term.offset + ratios[k]) if is_linear else term)  # type: ignore[attr-defined, call-arg]
            return tuple(found)

        return self._in_each_state(terms, parameters)
