"""What has accumulated by the landmark, on which an accelerated or a curable event's hazard depends."""

from dataclasses import dataclass

import equinox as eqx
import numpy as np
from jaxtyping import Float, Int

from jmjax.data.batches import round_up
from jmjax.data.ragged import pad
from jmjax.data.risk_rows import RiskRows
from jmjax.kernels.arrays import Array
from jmjax.kernels.hazards import EventData, Hazard, TimeRule
from jmjax.kernels.intensity import Intensity
from jmjax.kernels.joint import Parameters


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
        rows, real = pad(risk.groups.first[who], risk.groups.count[who], round_up(risk.groups.count.max()))
        start, stop = np.minimum(risk.pieces.bounds[:, rows], self.landmark[who])
        data = EventData(
            np.stack([np.where(real, start, stop), stop]),
            risk.multiplier_columns(rows if risk.changes.any() else rows[-1:]),
            np.zeros((1, len(who))),
            restarts=None if risk.restarts is None else risk.restarts[rows] * 1.0,
        )
        return Accumulation(data, TimeRule.gauss(nodes, nodes))


def accumulated(past: Intensity | None, u: Float[Array, "u subject"]) -> Float[Array, " subject"] | float:
    return 0.0 if past is None else past.accumulated(u)[-1]
