"""What has accumulated by the landmark, on which an accelerated or a curable event's hazard depends."""

from dataclasses import dataclass

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jmjax.data.batches import event_data, round_up
from jmjax.data.design import Dataset
from jmjax.data.follow_up import with_happened
from jmjax.data.history import History, moment_after
from jmjax.data.ragged import Groups, pad
from jmjax.data.risk_rows import RiskRows
from jmjax.kernels.arrays import Array
from jmjax.kernels.hazards import EventData, Hazard, TimeRule
from jmjax.kernels.intensity import Intensity
from jmjax.kernels.joint import JointKernel, Parameters
from jmjax.predict.conditional import Alternatives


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


class Starts:
    """How things may stand at each landmark: one way, or one for each alternative for an unseen time."""

    def __init__(self, history: History, kernel: JointKernel, now: Dataset, apart: bool = True) -> None:
        """`now` is the `moment_after` the landmarks. Unless they are told `apart`, one stands for all."""
        past, landmark = history.past, history.landmark
        self.groups, self.now = Groups.of(np.arange(len(landmark)), len(landmark)), now
        if past.unseen and apart:
            self.groups = past.unseen.groups
            owner = self.groups.spread(np.arange(len(landmark)))
            cohort = with_happened(past.design.spec, past.cohort.take(owner), past.unseen.follow_up)
            self.now = moment_after(past.design, cohort, landmark := landmark[owner])
        pairs = zip(self.now.events, kernel.hazards, strict=True)
        self.pasts = [Accumulations(risk, hazard, landmark) for risk, hazard in pairs]
        self.count = round_up(self.groups.count.max())

    def of(self, who: Int[Array, " lane"]) -> Int[Array, "start lane"]:
        return pad(self.groups.first[who], self.groups.count[who], self.count)[0]


def shares_of(
    alternatives: Alternatives, u: Float[Array, "u subject"], starts: int
) -> Float[Array, "start subject"]:
    if starts == 1:
        return jnp.ones((1, u.shape[-1]))
    # Padding comes first, here and among the batch's alternatives.
    return jnp.pad(jax.nn.softmax(alternatives(u), 0), ((starts, 0), (0, 0)))[-starts:]


def accumulated(past: Intensity | None, u: Float[Array, "u subject"]) -> Float[Array, " subject"] | float:
    return 0.0 if past is None else past.accumulated(u)[-1]
