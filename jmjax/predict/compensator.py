"""The hazard that each subject accrued, as it looked at each moment from what had been seen by then.

Averaging a hazard over the random effects given only the past gives the event's compensator. The event's
indicator less that is a martingale, and at the event it is a unit exponential. Neither holds for a hazard
at effects that were estimated from the outcome too.
"""

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Float, Int

from jmjax.data.design import Dataset
from jmjax.data.history import History
from jmjax.kernels.arrays import Array
from jmjax.predict.belief import Belief
from jmjax.predict.checking import AtCentre, Means, as_known, in_blocks, measured_at
from jmjax.predict.forecast import Sample, Summary
from jmjax.predict.incidence import Future
from jmjax.predict.risk import RiskForecaster

# Of visits closer than the fitted follow-up over this, only the first prompts an update.
UPDATES_IN_SPAN = 64
# Where each stretch between updates is cut: evenly, or for a hazard that is steep at time 0.
EVEN, GRADED = np.arange(1, 5) / 4, 2.0 ** np.arange(-7, 1)


@dataclass(frozen=True)
class Compensator:
    """Follow-up in short pieces. An event accrues nothing where the subject is not at risk of it."""

    subject: Int[Array, " piece"]
    bounds: Float[Array, "2 piece"]
    accrued: Float[Array, "event piece"]


def compensator(belief: Belief, dataset: Dataset) -> Compensator:
    subject, start, stop = _stretches(dataset)
    parts = [(subject[:0], np.zeros((2, 0)), np.zeros((len(dataset.events), 0)))]
    for block in in_blocks(dataset, subject):
        who, landmark = subject[block], start[block]
        at_risk = [
            (o.start[who] <= landmark) & (landmark < o.stop[who]) for o in dataset.follow_up.outcomes.values()
        ]
        history = as_known(dataset, who, landmark)
        bounds, accrued = _FirstEvent(belief, history, stop[block], np.array(at_risk)).hazards()
        case, piece = np.nonzero(bounds[1] > bounds[0])
        parts.append((who[case], bounds[:, case, piece], accrued[:, case, piece]))
    return Compensator(*(np.concatenate(column, -1) for column in zip(*parts, strict=True)))


def _stretches(dataset: Dataset) -> tuple[Int[Array, " case"], Float[Array, " case"], Float[Array, " case"]]:
    """Time at risk, cut wherever something is learned: at visits, changes of covariates, and other events."""
    cohort, outcomes = dataset.cohort, dataset.follow_up.outcomes.values()
    everyone = np.arange(len(cohort.ids))
    # Complex numbers sort by subject, then time.
    keys = [everyone + 1j * time for outcome in outcomes for time in (outcome.start, outcome.stop)]
    keys += [
        risk.pieces.subject + 1j * risk.pieces.bounds[0] for risk in dataset.events if risk.changes.any()
    ]
    if any(atom.effect for risk in dataset.events for atom in risk.atoms):
        seen = np.flatnonzero(np.any([measured_at(dataset, marker) for marker in dataset.markers], 0))
        step = np.ceil(cohort.time[seen] * UPDATES_IN_SPAN / dataset.design.span)
        seen = seen[np.diff(cohort.subject[seen] + 1j * step, prepend=-1) != 0]
        keys.append(cohort.subject[seen] + 1j * cohort.time[seen])
    cuts = np.unique(np.concatenate(keys))
    subject, start, stop = cuts.real[:-1].astype(int), cuts.imag[:-1], cuts.imag[1:]
    kept = np.any([(o.start[subject] <= start) & (start < o.stop[subject]) for o in outcomes], 0)
    return subject[kept], start[kept], stop[kept]


class _FirstEvent(RiskForecaster):
    """The chance that each event is the next to happen, terminal or not, by the end of each piece."""

    def __init__(
        self,
        belief: Belief,
        history: History,
        stop: Float[Array, " case"],
        at_risk: Bool[Array, "event case"],
    ) -> None:
        shares = GRADED if any(risk.graded for risk in history.past.events) else EVEN
        times = stop[:, None] - np.outer(stop - history.landmark, 1 - shares)
        super().__init__(AtCentre(belief.design, belief), history, times)
        self.at_risk = at_risk

    def _points_at_estimate(self) -> int:
        return min(super()._points_at_estimate(), 256)

    def prepare(self, who: Int[Array, " lane"]) -> tuple[Future, Summary]:
        future, _ = super().prepare(who)
        events = tuple(
            replace(data, bounds=np.where(at_risk[who], data.bounds, data.bounds[1]))
            for data, at_risk in zip(future.events, self.at_risk, strict=True)
        )
        return replace(future, events=events, terminal=(True,) * len(events)), _EveryPiece()

    def hazards(self) -> tuple[Float[Array, "2 case piece"], Float[Array, "event case piece"]]:
        risks = self.run((), None).estimate.swapaxes(0, 1)
        total = np.diff(-np.log(np.maximum(1 - risks.sum(0), 1e-15)), prepend=0).clip(0)
        gained = np.diff(risks, prepend=0).clip(0)
        whole, _ = self.grid.future(np.arange(len(total)), self.multipliers)
        return whole.events[0].bounds.swapaxes(1, 2), total * gained / np.maximum(gained.sum(0), 1e-300)


class _EveryPiece(Means):
    def mean(self, sample: Sample) -> Float[Array, "lane event piece"]:
        return np.einsum("depl,ld->lep", sample.output, sample.weights)
