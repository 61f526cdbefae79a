"""Drawing from a model with latent states: each subject's path, and then each state's ordinary model."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np
from jaxtyping import Float, Int

from jmjax.data.cohort import Cohort
from jmjax.data.design import Design
from jmjax.data.follow_up import FollowUp
from jmjax.data.planned import Planned
from jmjax.data.ragged import Groups
from jmjax.data.spells import Steps
from jmjax.data.state_layout import StateLayout
from jmjax.errors import ModelError
from jmjax.kernels.arrays import Array
from jmjax.kernels.parameters import Parameters
from jmjax.simulate.events import event_times
from jmjax.simulate.variants import Truth

MOST_SWITCHES = 2_000


def _chosen(weights: Float[Array, "state lane"], random: np.random.Generator) -> Int[Array, " lane"]:
    levels = weights.cumsum(0)
    return (levels < random.uniform(size=levels.shape[1]) * levels[-1]).sum(0)


@dataclass(frozen=True)
class Switches(Truth):
    """Below each lane's `b` come its thresholds of cure, which hold in every state, and its path's number."""

    states: list[Parameters]
    first: Float[Array, "state subject"]
    rates: Float[Array, "state state subject"]
    log_ratios: Float[Array, "state event"]
    # The events with a chance of cure.
    curable: list[int]
    origin: float
    end: Float[Array, " subject"]
    # Each call of `effects` adds some paths.
    _drawn: list[Steps] = field(default_factory=list)

    @classmethod
    def for_plan(cls, design: Design, parameters: Parameters, planned: Planned) -> "Switches":
        layout, cohort, coefficients = cast(StateLayout, design.whole.layout), planned.cohort, parameters[0]
        chain, rows = layout.chain, layout.membership.read(cohort, design.evaluator)
        states = [Parameters(own, parameters.covariance) for own in chain.own(coefficients)]
        return cls(
            states[0],
            states,
            chain.first(coefficients, rows),
            chain.switching(coefficients, rows),
            chain.log_ratios(coefficients),
            [k for k, event in enumerate(design.spec.events.values()) if event.cure],
            design.origin,
            np.where(np.isfinite(planned.end), planned.end, cohort.time.max(initial=design.origin)),
        )

    def effects(self, who: Int[Array, " lane"], random: np.random.Generator) -> Float[Array, "b+more lane"]:
        lanes, now = np.arange(len(who)), np.full(len(who), self.origin)
        state = first = _chosen(self.first[:, who], random)
        switches = [(lanes[:0], now[:0], state[:0])]
        while len(lanes):
            if len(switches) > MOST_SWITCHES:
                raise ModelError(
                    f"Under these parameters, a subject switches state over {MOST_SWITCHES:,} times. Lower "
                    "the intercepts of 'switching', which are log rates."
                )
            rates = self.rates[state, :, who[lanes]].T
            now = now + random.exponential(size=len(lanes)) / (rates.sum(0) + 1e-300)
            going = now < self.end[who[lanes]]
            lanes, now, state = lanes[going], now[going], _chosen(rates[:, going], random)
            switches.append((lanes, now, state))
        paths, before = Steps.of(first, *map(np.concatenate, zip(*switches, strict=True))), self._count
        self._drawn.append(replace(paths, subject=paths.subject + before))
        thresholds = random.logistic(size=(len(self.curable), len(who)))
        return np.vstack([super().effects(who, random), thresholds, before + np.arange(len(who))])

    def _split(self, b: Float[Array, "b+more lane"]) -> list[Float[Array, "row lane"]]:
        """The effects, and the thresholds."""
        return np.split(b[:-1], [len(self.parameters.covariance)])

    @property
    def _count(self) -> int:
        return int(self._drawn[-1].subject[-1]) + 1 if self._drawn else 0

    def _paths(self, b: Float[Array, "b+more lane"]) -> Steps:
        every = Steps(*map(np.concatenate, zip(*(vars(each).values() for each in self._drawn), strict=True)))
        place, rows = Groups.of(every.subject, self._count).rows_of(b[-1].astype(int))
        return replace(every[rows], subject=place)

    def states_at(self, b: Float[Array, "b+more subject"], cohort: Cohort) -> Int[Array, " visit"]:
        return self._paths(b).at(cohort.subject, np.maximum(cohort.time, self.origin)).astype(int)

    def at_visits(
        self, b: Float[Array, "b+more subject"], cohort: Cohort, draw: Callable[[Parameters, Array], Array]
    ) -> Float[Array, " visit"]:
        effects = self._split(b)[0][:, cohort.subject]
        return np.choose(self.states_at(b, cohort), [draw(own, effects) for own in self.states])

    def event_times(
        self,
        design: Design,
        cohort: Cohort,
        follow_up: FollowUp,
        b: Float[Array, "b+more lane"],
        random: np.random.Generator,
        roomy: bool = False,
    ) -> Float[Array, "event lane"]:
        """The first in any state, each at risk only while the subject is in it."""
        paths, origin, found = self._paths(b), np.full(len(cohort.ids), self.origin), []
        outcomes, (effects, thresholds) = dict(follow_up.outcomes), self._split(b)
        cure = dict(zip(self.curable, thresholds, strict=True))
        for event in (event for event in design.layout.events if event.bars_entry):
            own = outcomes[event.name]
            outcomes[event.name] = replace(own, start=np.where(follow_up.entry > origin, origin, own.start))
        for k, (parameters, ratios) in enumerate(zip(self.states, self.log_ratios, strict=True)):
            within = {name: replace(own, rows=own.spells.within(paths, k)) for name, own in outcomes.items()}
            at_risk = replace(follow_up, outcomes=within, entry=origin)
            found.append(
                event_times(design, cohort, at_risk, parameters, effects, random, True, ratios, cure)
            )
        return np.min(found, 0)
