"""The hazard that each subject accrued, as it looked at each moment from what had been seen by then.

Averaging a hazard over the random effects given only the past gives the event's compensator. The event's
indicator less that is a martingale, and at the event it is a unit exponential. Neither holds for a hazard
at effects that were estimated from the outcome too.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jmjax.data.batches import round_up
from jmjax.data.design import Dataset, read_risks
from jmjax.data.follow_up import Outcome
from jmjax.data.history import moment_after
from jmjax.data.periods import earlier_rivals, period_slack
from jmjax.data.pieces import at_times
from jmjax.data.ragged import Groups
from jmjax.data.risk_rows import RiskRows
from jmjax.data.spells import Spells
from jmjax.kernels.arrays import Array
from jmjax.kernels.hazards import EventData, TimeRule
from jmjax.kernels.joint import JointKernel, Parameters
from jmjax.predict.accumulated import Accumulation, Accumulations, accumulated
from jmjax.predict.belief import Belief
from jmjax.predict.censoring import CENSORED
from jmjax.predict.checking import AtCentre, Means, as_known, in_blocks, measured_at
from jmjax.predict.conditional import Alternatives, Read
from jmjax.predict.forecast import Forecaster
from jmjax.predict.incidence import GRADED_TIME_NODES, PIECES_IN_SPAN, TIME_NODES
from jmjax.predict.summaries import Sample, Summary
from jmjax.predict.watch import cause_at_end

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


def compensator(belief: Belief, dataset: Dataset, interval: str | None = None) -> Compensator:
    """What `Interval` events show is ignored, since it is not learned when they happen.

    The one named in `interval` is taken not to have happened, up to the last time that it may have.
    """
    everyone, outcomes, cuts = np.arange(len(dataset.cohort.ids)), dict(dataset.follow_up.outcomes), []
    for name, own in outcomes.items():
        if own.window is not None:
            outcomes[name] = Outcome(own.start, own.last if name == interval else own.start, everyone < 0)
            cuts.append(everyone + 1j * own.window[0])
        elif own.spells.found is not None:
            outcomes[name] = Outcome(own.start, own.start, everyone < 0)
            cuts.append(everyone + 1j * own.start)
    if cuts:
        follow_up = replace(dataset.follow_up, outcomes=outcomes)
        events = read_risks(dataset.design, dataset.cohort, follow_up)
        dataset = replace(dataset, follow_up=follow_up, events=events)
    stretches, at_risk = _stretches(dataset, cuts)
    parts = [(everyone[:0], np.zeros((2, 0)), np.zeros((len(dataset.events), 0)))]
    for block in in_blocks(dataset, stretches.subject):
        bounds, accrued = _FirstEvent(belief, dataset, stretches[block], at_risk[:, block]).hazards()
        case, piece = np.nonzero(bounds[1] > bounds[0])
        parts.append((stretches.subject[block][case], bounds[:, case, piece], accrued[:, case, piece]))
    subject, bounds, accrued = (np.concatenate(column, -1) for column in zip(*parts, strict=True))
    for risk in _discrete(dataset):
        # A rival whose turn came first left this event no chance.
        ended = cause_at_end(
            dataset.follow_up, earlier_rivals(risk.design), Spells(subject, bounds[0], bounds[1], subject < 0)
        )
        accrued[list(outcomes).index(risk.design.name), ended != CENSORED] = 0
    return Compensator(subject, bounds, accrued)


def _stretches(dataset: Dataset, cuts: list[Array]) -> tuple[Spells, Bool[Array, "event case"]]:
    """Time at risk, cut wherever something is learned: at visits, changes of covariates, and other events."""
    cohort, each = dataset.cohort, [outcome.spells for outcome in dataset.follow_up.outcomes.values()]
    # Complex numbers sort by subject, then time.
    keys = cuts + [spells.subject + 1j * time for spells in each for time in (spells.start, spells.stop)]
    keys += [
        risk.pieces.subject + 1j * risk.pieces.bounds[0] for risk in dataset.events if risk.changes.any()
    ]
    if dataset.markers and any(atom.effect for risk in dataset.events for atom in risk.atoms):
        seen = np.flatnonzero(np.any([measured_at(dataset, marker) for marker in dataset.markers], 0))
        step = np.ceil(cohort.time[seen] * UPDATES_IN_SPAN / dataset.design.span)
        seen = seen[np.diff(cohort.subject[seen] + 1j * step, prepend=-1) != 0]
        keys.append(cohort.subject[seen] + 1j * cohort.time[seen])
    edges = np.unique(np.concatenate(keys))
    subject, start, stop = edges.real[:-1].astype(int), edges.imag[:-1], edges.imag[1:]
    at_risk = np.array([spells.covers(subject, start) for spells in each])
    kept = at_risk.any(0)
    return Spells(subject, start, stop, ~kept)[kept], at_risk[:, kept]


class _Stretch(eqx.Module):
    """Pieces that all events share. An event whose hazard accumulates has its past too."""

    events: tuple[EventData, ...]
    pasts: tuple[Accumulation | None, ...]
    rule: TimeRule
    # Each event in discrete time, and the rivals whose turn comes first.
    turns: tuple[tuple[int, tuple[int, ...]], ...] = eqx.field(static=True)

    def reader(self, kernel: JointKernel, parameters: Parameters, alternatives: Alternatives) -> Read:
        """The chance that each event is the next to happen, terminal or not, and does so in each piece.

        Then for each in discrete time, the chance of reaching its turn, and of getting past it.
        """
        each = [
            (
                hazard.intensity(parameters, data, self.rule),
                past.intensity(hazard, parameters) if past else None,
            )
            for hazard, data, past in zip(kernel.hazards, self.events, self.pasts, strict=True)
        ]

        def read(u: Float[Array, "u subject"], _: Array) -> Float[Array, "event piece subject"]:
            accrued = jnp.stack([now.by_piece(u, accumulated(past, u))[0] for now, past in each])
            total = accrued.sum(0)
            before = jnp.pad(jnp.cumsum(total, 0)[:-1], ((1, 0), (0, 0)))
            found = [-jnp.exp(-before) * jnp.expm1(-total) * (accrued / jnp.maximum(total, 1e-300))]
            for k, earlier in self.turns:
                lost = sum((accrued[rival] for rival in earlier), before)
                found.append(jnp.exp(-jnp.stack([lost, lost + accrued[k]])))
            return jnp.concatenate(found)

        return jax.vmap(read)


class _FirstEvent(Forecaster):
    def __init__(
        self, belief: Belief, dataset: Dataset, stretches: Spells, at_risk: Bool[Array, "event case"]
    ) -> None:
        history = as_known(dataset, stretches.subject, stretches.start)
        super().__init__(AtCentre(belief.design, belief), history)
        now, self.at_risk = history.past, at_risk
        if any(risk.changes.any() or risk.design.spec.accumulates for risk in now.events):
            now = moment_after(now.design, now.cohort, stretches.start)
        self.risks = now.events
        pairs = zip(now.events, self.kernel.hazards, strict=True)
        self.pasts = [Accumulations(risk, hazard, stretches.start) for risk, hazard in pairs]
        graded = any(risk.graded or risk.design.spec.scale == "aft" for risk in dataset.events)
        self.rule = TimeRule.gauss(*[GRADED_TIME_NODES if graded else TIME_NODES] * 2)
        place = list(dataset.design.spec.events).index
        self.turns = tuple(
            (place(risk.design.name), tuple(map(place, earlier_rivals(risk.design))))
            for risk in _discrete(dataset)
        )
        self.bounds = _pieces(dataset, stretches, GRADED if graded else EVEN)

    def _points_at_estimate(self) -> int:
        return min(super()._points_at_estimate(), 256)

    def values_per_draw(self) -> int:
        return (len(self.pasts) + 2 * len(self.turns)) * self.bounds.shape[1]

    def prepare(self, who: Int[Array, " lane"]) -> tuple[_Stretch, Summary]:
        bounds, none = self.bounds[:, :, who], np.zeros((1, len(who)))
        events = tuple(
            EventData(np.where(at_risk[who], bounds, bounds[1]), risk.multipliers_ahead(who, bounds), none)
            for risk, at_risk in zip(self.risks, self.at_risk, strict=True)
        )
        return _Stretch(
            events, tuple(past.of(who) for past in self.pasts), self.rule, self.turns
        ), _EveryPiece()

    def hazards(self) -> tuple[Float[Array, "2 case piece"], Float[Array, "event case piece"]]:
        gained, in_turn = np.split(self.run((), None).estimate.swapaxes(0, 1).clip(0), [len(self.pasts)])
        total = np.diff(-np.log(np.maximum(1 - gained.sum(0).cumsum(1), 1e-15)), prepend=0)
        accrued, logs = total * gained / np.maximum(gained.sum(0), 1e-300), np.log(in_turn + 1e-300)
        accrued[[k for k, _ in self.turns]] = logs[::2] - logs[1::2]
        return self.bounds.swapaxes(1, 2), accrued


def _discrete(dataset: Dataset) -> list[RiskRows]:
    return [risk for risk in dataset.events if risk.design.spec.baseline == "discrete"]


def _pieces(dataset: Dataset, stretches: Spells, shares: Array) -> Float[Array, "2 piece case"]:
    """Each stretch, cut at these shares of it, where any hazard is not smooth, and to keep pieces short."""
    design, start, stop = dataset.design, stretches.start, stretches.stop
    even = design.origin + design.span * np.arange(1, PIECES_IN_SPAN + 1) / PIECES_IN_SPAN
    cuts = [at_times(even, len(dataset.cohort.ids))]
    cuts += [(risk.pieces.subject, risk.pieces.bounds[0]) for risk in dataset.events]
    cuts += [(r.pieces.subject, r.pieces.bounds[1] - period_slack(r.design)) for r in _discrete(dataset)]
    subject, time = map(np.concatenate, zip(*cuts, strict=True))
    case = stretches.latest(subject, time)
    inside = (case >= 0) & (stretches.subject[case] == subject) & (time > start[case]) & (time < stop[case])
    within = np.arange(len(start)) + 1j * (stop - np.outer(1 - shares, stop - start))
    keys = np.unique(np.append(within, (case + 1j * time)[inside]))
    groups = Groups.of(keys.real.astype(int), len(start))
    ends = keys.imag[
        groups.first + np.minimum.outer(np.arange(round_up(groups.count.max())), groups.count - 1)
    ]
    return np.stack([np.vstack([start, ends[:-1]]), ends])


class _EveryPiece(Means):
    def mean(self, sample: Sample) -> Float[Array, "lane event piece"]:
        return np.einsum("depl,ld->lep", sample.output, sample.weights)
