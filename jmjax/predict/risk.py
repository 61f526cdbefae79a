"""Each case's cumulative incidence of each event."""

from __future__ import annotations

from dataclasses import dataclass, field

import jax
import numpy as np
from jaxtyping import Float, Int

from jmjax.data.history import History, moment_after
from jmjax.kernels.arrays import Array, namespace
from jmjax.predict.belief import Belief
from jmjax.predict.forecast import Forecaster
from jmjax.predict.incidence import Future, Grid
from jmjax.predict.summaries import Sample, Summary, Values


class RiskForecaster(Forecaster):
    """Every hazard stays as it would be if nothing happened."""

    def __init__(self, belief: Belief, history: History, times: Float[Array, "case time"]) -> None:
        super().__init__(belief, history)
        now = history.past
        if any(risk.changes.any() or risk.design.spec.accumulates for risk in now.events):
            now = moment_after(now.design, now.cohort, history.landmark, history.through)
        self.grid = Grid(now, self.kernel, history.landmark, times, roomy=self.few)

    def values_per_draw(self) -> int:
        return len(self.grid.risks) * self.grid.pieces

    def prepare(self, who: Int[Array, " lane"]) -> tuple[Future, Summary]:
        future, piece = self.grid.future(who)
        return future, _Risks(1, piece)


class EndingForecaster(RiskForecaster):
    """The chance of no terminal event, and then that of each."""

    def prepare(self, who: Int[Array, " lane"]) -> tuple[Future, Summary]:
        future, piece = self.grid.future(who)
        return future, _Endings(1, piece, future.terminal)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Risks(Values):
    piece: Int[Array, "time lane"]

    def values(self, sample: Sample) -> Float[Array, "event time lane draw"]:
        return super().values(sample)[:, self.piece, np.arange(self.piece.shape[1])]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Endings(_Risks):
    terminal: tuple[bool, ...] = field(metadata={"static": True})

    def values(self, sample: Sample) -> Float[Array, "state time lane draw"]:
        risks = super().values(sample)[np.array(self.terminal)]
        return namespace(risks).concatenate([1 - risks.sum(0, keepdims=True), risks])
