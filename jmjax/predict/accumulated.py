"""What has accumulated by the landmark, on which an accelerated or a curable event's hazard depends."""

from __future__ import annotations

from dataclasses import dataclass, replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jmjax.data.batches import event_data, round_up
from jmjax.data.cohort import Cohort
from jmjax.data.design import Dataset
from jmjax.data.follow_up import with_happened
from jmjax.data.history import History, moment_after
from jmjax.data.ragged import Groups, pad
from jmjax.data.risk_rows import RiskRows
from jmjax.kernels.arrays import Array
from jmjax.kernels.hazards import EventData, Hazard, TimeRule
from jmjax.kernels.intensity import Intensity
from jmjax.kernels.joint import JointKernel, Parameters
from jmjax.kernels.systems import Mass, System, uncounted
from jmjax.predict.conditional import Alternatives
from jmjax.spec.systems import may_be_uncounted


class Accumulation(eqx.Module):
    """Time up to the landmark, at risk or not."""

    data: EventData
    rule: TimeRule

    def intensity(self, hazard: Hazard, parameters: Parameters) -> Intensity:
        return hazard.intensity(parameters, self.data, self.rule)


@dataclass(frozen=True)
class Accumulations:
    """Of every case. `risk` is an event of `moment_after` the landmarks."""

    risk: RiskRows
    hazard: Hazard
    landmark: Float[Array, " case"]

    def of(self, who: Int[Array, " lane"]) -> Accumulation | None:
        if not self.hazard.accumulates:
            return None
        risk, nodes = self.risk, self.hazard.first_time_nodes
        whole = event_data(risk, who, np.ones(len(who), bool), round_up(risk.groups.count.max()))
        bounds, none = np.minimum(whole.bounds, self.landmark[who]), np.zeros((1, len(who)))
        data = EventData(bounds, whole.multipliers, none, restarts=whole.restarts)
        return Accumulation(data, TimeRule.gauss(nodes, nodes))


class Opening(eqx.Module):
    """Where one system's probability lies at the landmark."""

    # As far as it is known.
    state: Float[Array, "state subject"]
    starts: int = eqx.field(static=True)
    levels: tuple[int, ...] = eqx.field(static=True)
    # After a hidden path: whether that gives the state, and which of its counts is each of this system's.
    hidden: tuple[bool, tuple[int | None, ...]] | None = eqx.field(static=True)

    def mass(self, alternatives: Alternatives, u: Float[Array, "u subject"]) -> Mass:
        """Its counts are those beyond the ones in `as_seen`."""
        counts, state = len(self.levels), uncounted(self.state, len(self.levels))
        if self.hidden is None or not (self.starts > 1 or self.hidden[0] or set(self.hidden[1]) - {None}):
            shares = jax.nn.softmax(alternatives(u), 0) if self.starts > 1 else jnp.ones((1, u.shape[-1]))
            return self._of_starts(uncounted(shares[:, None], counts)) * state
        (gives_state, places), mass = self.hidden, alternatives(u)
        sizes = [1 if place is None else mass.shape[2 + place] for place in places]
        mass = mass.sum(tuple(k for k in range(2, mass.ndim - 1) if k - 2 not in places))
        mass = mass.reshape(*mass.shape[:2], *sizes, -1)
        for axis, size in enumerate(self.levels, 2):
            if mass.shape[axis] > size:
                lower, higher = jnp.split(mass, [size - 1], axis)
                mass = jnp.concatenate([lower, higher.sum(axis, keepdims=True)], axis)
        return self._of_starts(mass if gives_state else mass.sum(1, keepdims=True) * state)

    def _of_starts(self, mass: Mass) -> Mass:
        """Padding comes first, here and in a batch."""
        if self.starts == 1:
            return mass.sum(0, keepdims=True)
        return jnp.pad(mass, [(self.starts, 0), *[(0, 0)] * (mass.ndim - 1)])[-self.starts :]


def _uncertain(past: Dataset) -> list[str | None]:
    """Each count on a hidden path, or None for one that is known at a landmark."""
    counted = past.hidden.filter.system.counted if past.hidden else []
    return [move.name if may_be_uncounted(past.design.spec.events[move.name]) else None for move in counted]


def as_seen(past: Dataset) -> Cohort:
    """After a hidden path, uncertain counts are 0 and a clock was last reset when it was seen to be."""
    if not past.hidden:
        return past.cohort
    known = {
        f"count({move.name})"
        for move in past.hidden.filter.system.counted
        if move.name not in _uncertain(past)
    }
    happened = past.hidden.cohort.happened | {
        key: past.cohort.happened[key] for key in known & past.cohort.happened.keys()
    }
    return replace(past.cohort, happened=happened)


class Starts:
    """How things may stand at each landmark: one way, or one for each unseen time that a hazard reads."""

    def __init__(self, history: History, kernel: JointKernel, now: Dataset, apart: bool = True) -> None:
        """`now` is the `moment_after` the landmarks. Unless they are told `apart`, one stands for all."""
        past, landmark, cohort = history.past, history.landmark, None
        self.groups, self.now, self._past = Groups.of(np.arange(len(landmark)), len(landmark)), now, past
        if past.unseen and apart:
            self.groups = past.unseen.groups
            owner = self.groups.spread(np.arange(len(landmark)))
            cohort = with_happened(past.design.spec, past.cohort.take(owner), past.unseen.follow_up)
        elif past.hidden and past.hidden.filter.system.aged and apart:
            self.groups, cohort = past.hidden.by_cohort(now.cohort)
        if cohort:
            self.now = moment_after(past.design, cohort, landmark := self.groups.spread(landmark))
        pairs = zip(self.now.events, kernel.hazards, strict=True)
        self.pasts = [Accumulations(risk, hazard, landmark) for risk, hazard in pairs]
        self.count = round_up(self.groups.count.max())

    def of(self, who: Int[Array, " lane"]) -> Int[Array, "start lane"]:
        return pad(self.groups.first[who], self.groups.count[who], self.count)[0]

    def opening(
        self, system: System, levels: tuple[int, ...], state: Float[Array, "state lane"], apart: bool = True
    ) -> Opening:
        hidden, uncertain = None, _uncertain(self._past)
        if self._past.hidden:
            places = (
                uncertain.index(move.name) if move.name in uncertain else None for move in system.counted
            )
            hidden = bool(system.states and self._past.hidden.filter.system.states), tuple(places)
        return Opening(state, self.count if apart else 1, levels, hidden)


def accumulated(past: Intensity | None, u: Float[Array, "u subject"]) -> Float[Array, " subject"] | float:
    return 0.0 if past is None else past.accumulated(u)[-1]
