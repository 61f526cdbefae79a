"""Forecasts from a model with latent states: of risks, of markers, and of the states themselves."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jmjax.data.design import with_unseen
from jmjax.data.history import History
from jmjax.data.markers import MarkerDesign
from jmjax.data.rows import Rows
from jmjax.data.spells import Timed
from jmjax.kernels.arrays import Array
from jmjax.kernels.chain import Chain, product, transitions
from jmjax.kernels.fates import Fates
from jmjax.kernels.hazards import EventData, TimeRule
from jmjax.kernels.joint import JointKernel, Parameters
from jmjax.kernels.over_states import Now
from jmjax.kernels.special import at_least
from jmjax.kernels.switching import SwitchingKernel
from jmjax.predict.belief import Belief
from jmjax.predict.conditional import Alternatives, Read
from jmjax.predict.cure import Sources, sources_of_cure
from jmjax.predict.forecast import Forecaster
from jmjax.predict.incidence import Future
from jmjax.predict.markers import MarkerForecaster, Markers
from jmjax.predict.picking import Picked
from jmjax.predict.points import weighted_quantiles
from jmjax.predict.risk import EndingForecaster, RiskForecaster
from jmjax.predict.summaries import Sample, Summary, Values

# Enough that moving each switch to a node changes no risk by 0.001.
TIME_NODES = 8


def membership(history: History) -> Float[Array, "row case"]:
    """Latent states act as the markers do, so they follow the covariates that those are read `through`."""
    design = history.past.design
    return design.membership and design.membership.read(
        history.through or history.past.cohort, design.evaluator
    )


def at_origin(
    kernel: SwitchingKernel, parameters: Parameters, rows: Array, events: tuple[EventData, ...]
) -> Alternatives:
    """The chance of each fate and state. `events` have no time at risk."""
    first, cures = kernel.chain.first(parameters.coefficients, rows), kernel.cures(parameters, events)

    def now(u: Float[Array, "u subject"]) -> Now:
        fates = Fates.of_cures(cures, u, first.shape[-1])
        return Now(jnp.exp(fates.log_weights)[:, None] * first, fates.ahead)

    return now


class _Ahead(eqx.Module):
    future: Future
    rows: Float[Array, "row subject"]

    def reader(self, kernel: JointKernel, parameters: Parameters, chances: Alternatives) -> Read:
        """Each event's cumulative incidence at the end of each piece, as a function of `u`."""
        events, terminal = self.future.events, self.future.terminal
        rule = TimeRule.gauss(TIME_NODES, TIME_NODES)
        at_risk = cast(SwitchingKernel, kernel).at_risk(parameters, self.rows, events[0].bounds, events, rule)
        # An event that is not terminal ends only its own risk.
        ends = 1.0 * (np.eye(len(events), dtype=bool) | terminal)[: 1 if all(terminal) else None]

        def in_turn(values: Float[Array, "node *any piece subject"]) -> Float[Array, "step *any subject"]:
            return jnp.moveaxis(values, -2, 0).reshape(-1, *values.shape[1:-2], values.shape[-1])

        def step(
            alive: Float[Array, "state event subject"], node: tuple[Array, Array]
        ) -> tuple[Array, Array]:
            moves, accrued = node
            alive = product(moves.swapaxes(0, 1)[:, :, None], alive[:, None])[:, 0]
            total = (ends[..., None] * accrued[:, None]).sum(2)
            # A Weibull's first node can carry a correction of either sign.
            total = jnp.where(abs(total) < 1e-12, 1e-12, total)
            return alive * jnp.exp(-total), (-alive * jnp.expm1(-total) * accrued / total).sum(0)

        def incidence(u: Float[Array, "u subject"]) -> Float[Array, "event piece subject"]:
            accrued = jnp.moveaxis(jnp.stack([own for own, _ in at_risk.rates(u)], 1), 3, 0)

            def of_fate(now: Float[Array, "state subject"], counted: Float[Array, "event subject"]) -> Array:
                nodes = in_turn(at_risk.moves), in_turn(accrued) * counted
                return jax.lax.scan(step, jnp.repeat(now[:, None], len(ends), 1), nodes)[1]

            lost = jax.vmap(of_fate)(*chances(u)).sum(0)
            return jnp.cumsum(lost, 0)[TIME_NODES :: TIME_NODES + 1].swapaxes(0, 1)

        return lambda u, _: jax.vmap(incidence)(u)


class SwitchingRisks(RiskForecaster):
    """After the landmark the states go on switching, and the hazards read them."""

    knows_states: ClassVar[bool] = True

    def prepare(self, who: Int[Array, " lane"]) -> tuple[Any, Summary]:
        future, summary = super().prepare(who)
        return _Ahead(future, self._rows[:, who]), summary

    @cached_property
    def _rows(self) -> Float[Array, "row case"]:
        return membership(self.history)


class SwitchingEndings(SwitchingRisks, EndingForecaster):
    pass


class _Cured(eqx.Module):
    sources: Sources = eqx.field(static=True)

    def reader(self, kernel: JointKernel, parameters: Parameters, chances: Alternatives) -> Read:
        def of_one(now: Now, event: int, source: int | None) -> Float[Array, "1 subject"]:
            shares = now.shares if source is None else now.shares[:, source]
            by_fate = shares.reshape(-1, *shares.shape[-3:]).sum((0, 2))
            return (by_fate * (now.ahead[:, event] == 0)).sum(0)[None] / at_least(by_fate.sum(0), 1e-100)

        def read(u: Float[Array, "u subject"], _: Array) -> Float[Array, "event 1 subject"]:
            now = chances(u)
            return jnp.stack([of_one(now, *pair) for pair in self.sources])

        return jax.vmap(read)


class SwitchingCure(Forecaster):
    knows_states: ClassVar[bool] = True

    def values_per_draw(self) -> int:
        return len(self.kernel.hazards)

    def prepare(self, who: Int[Array, " lane"]) -> tuple[_Cured, Summary]:
        return _Cured(sources_of_cure(self.history.past)), Values(1)


class _AtTimes(eqx.Module):
    # The piece of the past that ends at each time or at the landmark, and how much later the time is.
    piece: Int[Array, "time subject"]
    later: Float[Array, "time subject"]
    rows: Float[Array, "row subject"]

    @classmethod
    def of(cls, history: History, times: Float[Array, "case time"], who: Int[Array, " lane"]) -> "_AtTimes":
        past, asked = history.past, times[who].T
        later = np.maximum(asked - np.maximum(history.landmark[who], past.design.origin), 0.0)
        return cls(past.timeline.from_end(who, asked).astype(np.int32), later, past.membership[:, who])

    def reader(self, kernel: JointKernel, parameters: Parameters, chances: Alternatives) -> Read:
        """The chance of each state at each time, as a function of `u`."""
        rates = cast(SwitchingKernel, kernel).chain.switching(parameters.coefficients, self.rows)
        moves = transitions(rates, self.later)

        def at_times(u: Float[Array, "u subject"]) -> Float[Array, "state time subject"]:
            return product(jnp.take_along_axis(chances(u, by_piece=True), self.piece[None], 1)[None], moves)[
                0
            ]

        return lambda u, _: jax.vmap(at_times)(u[:, : kernel.dimension])


def _with_marks(history: History, times: Float[Array, "case time"]) -> History:
    """Its pieces end at those of the times that are past, and at the landmark."""
    ends = np.minimum(np.column_stack([times, history.landmark]), history.landmark[:, None])
    marks = Timed(np.repeat(np.arange(len(ends)), ends.shape[1]), ends.ravel())
    past = replace(history.past, marks=marks)
    return replace(history, past=with_unseen(past, past.fineness) if past.hidden else past)


class StateForecaster(Forecaster):
    knows_states: ClassVar[bool] = True

    def __init__(self, belief: Belief, history: History, times: Float[Array, "case time"]) -> None:
        super().__init__(belief, _with_marks(history, times))
        self.times = times

    def values_per_draw(self) -> int:
        return self.times.shape[1] * cast(SwitchingKernel, self.kernel).chain.states

    def prepare(self, who: Int[Array, " lane"]) -> tuple[_AtTimes, Summary]:
        return _AtTimes.of(self.history, self.times, who), Values(1)


class _PickedWithStates(Picked):
    times: _AtTimes

    def reader(self, kernel: JointKernel, *given: Any) -> Read:
        """The effects, and then each state's chance at each time."""
        effects, chances = super().reader(kernel), self.times.reader(kernel, *given)

        def read(drawn: Array, numbers: Array) -> Array:
            flat = chances(drawn, numbers).reshape(len(drawn), -1, drawn.shape[-1])
            return jnp.concatenate([effects(drawn, numbers), flat], 1)

        return read


class SwitchingMarkers(MarkerForecaster):
    knows_states: ClassVar[bool] = True

    def __init__(
        self,
        belief: Belief,
        history: History,
        times: Float[Array, "case time"],
        markers: Sequence[MarkerDesign],
        measurement: bool,
        rows: Sequence[Rows] | None = None,
    ) -> None:
        super().__init__(belief, _with_marks(history, times), times, markers, measurement, rows)
        self.chain = cast(SwitchingKernel, self.kernel).chain

    def values_per_draw(self) -> int:
        return super().values_per_draw() + 2 * self.count * self.chain.states

    def prepare(self, who: Int[Array, " lane"]) -> tuple[Picked, Summary]:
        reader = _PickedWithStates(**vars(self.picked), times=_AtTimes.of(self.history, self.times, who))
        return reader, _OverStates(self.summary(who), self.chain, self.count)


@dataclass(frozen=True)
class _OverStates(Summary):
    """Each draw counts once for each state, by its chance at that time."""

    markers: Markers
    chain: Chain
    times: int

    def _weighed(
        self, sample: Sample, read: Callable[[Sample], Iterable[Array]]
    ) -> Iterator[tuple[Array, Array]]:
        """Each marker's values and their weights, by time and lane, state after state."""
        draws, rows, lanes = sample.output.shape
        b, chances = np.split(sample.output, [rows - self.chain.states * self.times], 1)
        weights = chances.reshape(draws, -1, self.times, lanes).transpose(1, 2, 3, 0) * sample.weights
        states = (
            Sample(own, sample.weights, b) for own in self.chain.own(sample.coefficients).swapaxes(0, 1)
        )
        for values in zip(*map(read, states), strict=True):
            yield np.concatenate(values, -1), np.concatenate(weights, -1)

    def mean(self, sample: Sample) -> Float[Array, "lane marker time"]:
        each = self._weighed(sample, self.markers.means)
        return np.stack([(values * weights).sum(-1).T for values, weights in each], 1)

    def quantiles(
        self, sample: Sample, probabilities: Sequence[float]
    ) -> Float[Array, "lane marker time probability"]:
        each = zip(self._weighed(sample, self.markers.values), self.markers.are_whole, strict=True)
        found = [weighted_quantiles(*weighed, probabilities, whole) for weighed, whole in each]
        return np.stack(found).transpose(2, 0, 1, 3)
