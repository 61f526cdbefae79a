"""Each case's cumulative incidence of each event."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from jmjax.data.history import History, moment_after
from jmjax.kernels.arrays import Array
from jmjax.predict.belief import Belief
from jmjax.predict.forecast import Forecaster, Sample, Summary
from jmjax.predict.incidence import Future, Grid


class RiskForecaster(Forecaster):
    reads_effects = False

    def __init__(self, belief: Belief, history: History, times: Float[Array, "case time"]) -> None:
        super().__init__(belief, history)
        past = history.past
        self.grid = Grid(past, self.kernel, history.landmark, times, roomy=self.few)
        if any(risk.changes.any() for risk in past.events):
            past = moment_after(past.design, past.cohort, history.landmark)
        self.multipliers = [risk.final_multipliers for risk in past.events]

    def values_per_draw(self) -> int:
        return len(self.multipliers) * self.grid.pieces

    def prepare(self, who: Int[Array, " lane"]) -> tuple[Future, Summary]:
        future, piece = self.grid.future(who, [own[:, who] for own in self.multipliers])
        return future, _Risks(piece)


@dataclass(frozen=True)
class _Risks(Summary):
    piece: Int[Array, "time lane"]

    def _values(self, sample: Sample) -> Float[Array, "event time lane draw"]:
        return np.moveaxis(sample.output, 0, -1)[:, self.piece, np.arange(self.piece.shape[1])]

    def mean(self, sample: Sample) -> Float[Array, "lane event time"]:
        return np.stack([sample.mean(values) for values in self._values(sample)], 1).clip(0, 1)

    def quantiles(
        self, sample: Sample, probabilities: Sequence[float]
    ) -> Float[Array, "lane event time probability"]:
        return np.stack([sample.quantiles(v, probabilities) for v in self._values(sample)], 1).clip(0, 1)
