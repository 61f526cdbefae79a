"""Events set against their compensators: residuals, and observed beside expected curves."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jmjax.data.design import Dataset
from jmjax.data.events import clock_shift
from jmjax.data.periods import period_slack
from jmjax.data.unseen import unseen_events
from jmjax.errors import ModelError
from jmjax.kernels.arrays import Array
from jmjax.kernels.baselines.cox import Cox, just_before
from jmjax.kernels.baselines.discrete import Discrete
from jmjax.kernels.baselines.strata import unstratified
from jmjax.predict.belief import Belief
from jmjax.predict.censoring import EVENT
from jmjax.predict.compensator import Compensator, compensator
from jmjax.predict.completion import completed
from jmjax.predict.product_limit import Accrued, AtRisk
from jmjax.predict.watch import cause_at_end, causes, on_own_clock
from jmjax.spec.events import Event
from jmjax.spec.model import ModelSpec
from jmjax.spec.processes import hides_paths, integrated_over


def counts_hazard(event: Event) -> bool:
    """Whether its curves are cumulative hazards, since it has no one cumulative incidence."""
    return bool(event.recurrent or event.transition)


def timed_events(dataset: Dataset, required: bool = False) -> list[str]:
    """Those that can be checked against time: an `Interval` only where its time is filled in."""
    spec, filled = dataset.design.spec, integrated_over(dataset.design.spec.events)
    if required:
        _check_periods(dataset)
    # A Cox baseline puts those at a few large jumps, where a residual is not a unit exponential.
    names = [
        name
        for name, event in spec.events.items()
        if not event.is_interval or (filled and event.has_window and event.baseline != "cox")
    ]
    if required and spec.events and not names:
        raise ModelError(
            f"This check needs exact times at risk, and {next(iter(spec.events))!r} is an Interval(). Use "
            "calibration() instead."
        )
    unplaced = (
        dataset.hidden
        or dataset.follow_up.prevalent.any()
        or any(risk.part_periods for risk in dataset.events)
    )
    return [] if unplaced else names


def _check_periods(dataset: Dataset) -> None:
    for risk in (risk for risk in dataset.events if risk.part_periods):
        raise ModelError(
            f"This check needs exact times at risk, and {risk.design.name!r} is recorded inside its discrete "
            "periods. Use calibration() instead, or baseline='piecewise'."
        )


def _mean_within(hazard: Float[Array, " subject"]) -> Float[Array, " subject"]:
    """Of a unit exponential that is known to be below this."""
    return 1 - np.divide(hazard, np.expm1(hazard), out=np.ones(len(hazard)), where=hazard > 0)


@dataclass
class EventChecks:
    belief: Belief
    dataset: Dataset

    def __post_init__(self) -> None:
        if hides_paths(self._spec.events):
            raise ModelError(
                "This check needs to know when each event happened, and the checks do not even say how many "
                "did. Use predictive_check() or calibration()."
            )
        if self.dataset.hidden or self.dataset.follow_up.prevalent.any():
            raise ModelError(
                "This check needs to know when each subject came to their state, and some entered late in a "
                "later one. Leave those out of the tables that it is given, or use calibration()."
            )
        if self.dataset.unseen:
            self.dataset = completed(self.belief, self.dataset)

    @cached_property
    def _hazards(self) -> Compensator:
        return compensator(self.belief, self.dataset)

    @property
    def _spec(self) -> ModelSpec:
        return self.dataset.design.spec

    def residuals(self, names: Sequence[str] = ()) -> pd.DataFrame:
        """Of these events, or of all."""
        _check_periods(self.dataset)
        tables = []
        events = self._spec.events
        untimed = [name for name in unseen_events(self._spec) if events[name].baseline == "cox"]
        untimed += [name for name in events if events[name].is_panel]
        for name in names or [name for name in events if name not in untimed] or events:
            if name in untimed:
                raise ModelError(f"{name!r} is only found at checks, so use predictive_check().")
            exact = self.dataset.follow_up.outcomes[name].window is None
            find = self._by_wait if exact else self._over_interval
            subject, time, status, total = find(name)
            columns = {"time": time, "status": status * 1, "martingale": status - total, "cox_snell": total}
            tables.append(pd.DataFrame({"id": self.dataset.cohort.ids[subject], "event": name, **columns}))
        return pd.concat(tables, ignore_index=True)

    def _by_wait(self, name: str) -> tuple[Array, ...]:
        """A wait ends with the event, or with the subject's last time at risk."""
        spells, hazards = self.dataset.follow_up.outcomes[name].spells, self._hazards
        last = spells[spells.status | np.isinf(spells.next_start)]
        own = spells.covers(hazards.subject, hazards.bounds[0])
        wait = np.searchsorted(last.subject + 1j * last.stop, (hazards.subject + 1j * hazards.bounds[1])[own])
        accrued = hazards.accrued[list(self._spec.events).index(name), own]
        total = np.bincount(wait, accrued, len(last.stop)) * 1.0
        if self._spec.events[name].baseline == "discrete":
            # An event uses up only part of its period's hazard.
            within = np.bincount(wait, accrued * (hazards.bounds[1, own] == last.stop[wait]), len(total))
            total -= last.status * (within - _mean_within(within))
        return last.subject, last.stop, last.status, total

    def _over_interval(self, name: str) -> tuple[Array, ...]:
        """The mean of a unit exponential between the hazards accrued by its two ends (Farrington 2000)."""
        outcome, hazards = self.dataset.follow_up.outcomes[name], compensator(self.belief, self.dataset, name)
        assert outcome.window is not None
        accrued, count = hazards.accrued[list(self._spec.events).index(name)], len(outcome.stop)
        inside = hazards.bounds[0] >= outcome.window[0, hazards.subject]
        before, within = (np.bincount(hazards.subject, accrued * part, count) for part in (~inside, inside))
        return np.arange(count), outcome.last, outcome.status, before + _mean_within(within)

    def curves(
        self,
        level: float,
        times: Float[Array, " time"] | None = None,
        groups: pd.Categorical | None = None,
        landmark: float | None = None,
    ) -> pd.DataFrame:
        first, tables = -np.inf if landmark is None else landmark, []
        for name in timed_events(self.dataset, required=True):
            for group in [None] if groups is None else groups.categories:
                chosen = np.ones(len(self.dataset.cohort.ids), bool) if groups is None else groups == group
                if curves := self._curves(name, chosen, first, times, level):
                    tables.append(pd.DataFrame({"event": name, "group": group, **curves}))
        if not tables:
            since = "in these tables" if landmark is None else f"after the landmark, {landmark:g}"
            raise ModelError(f"Nobody is at risk {since}. Check its unit.")
        return pd.concat(tables, ignore_index=True).drop(columns=["group"] * (groups is None))

    def _curves(
        self,
        name: str,
        chosen: Bool[Array, " subject"],
        first: float,
        times: Float[Array, " time"] | None,
        level: float,
    ) -> dict[str, Array]:
        dataset, rivals, hazards = self.dataset, causes(self._spec, name), self._hazards
        spells = dataset.follow_up.outcomes[name].spells
        start, stop = on_own_clock(dataset, name, spells.subject, np.stack([spells.start, spells.stop]))
        kept = chosen[spells.subject] & (stop > first)
        if not kept.any():
            return {}
        cause = cause_at_end(dataset.follow_up, rivals, spells[kept])
        at_risk = AtRisk(np.maximum(start, first)[kept], stop[kept], cause == EVENT, cause > EVENT)

        own = np.flatnonzero(chosen[hazards.subject] & spells.covers(hazards.subject, hazards.bounds[0]))
        whole = on_own_clock(dataset, name, hazards.subject[own], hazards.bounds[:, own])
        bounds = whole.clip(first)
        long = bounds[1] > bounds[0]
        whole, bounds = whole[:, long], bounds[:, long]
        accrued = hazards.accrued[[*map(list(self._spec.events).index, rivals)]][:, own[long]]
        accrued *= np.diff(bounds, axis=0) / np.diff(whole, axis=0)
        each = [self._accrued(own, rival, name) for rival, own in zip(rivals, accrued, strict=True)]

        times = np.unique(np.append(at_risk.start.min(), at_risk.stop)) if times is None else times
        if counts_hazard(self._spec.events[name]):
            expected = at_risk.expected_hazard(bounds, each[0], times)
            observed = at_risk.observed_hazard(spells.subject[kept], times, level)
        else:
            expected = at_risk.expected(bounds, each, times)
            observed = at_risk.observed(times, level)
        curves = np.where(times > at_risk.stop.max(), np.nan, np.vstack([expected, observed]))
        columns = dict(zip(["expected", "observed", "lower", "upper"], curves, strict=True))
        return {"time": times, "n_at_risk": at_risk.count(times), **columns}

    def _accrued(self, amounts: Float[Array, " piece"], name: str, on_clock_of: str) -> Accrued:
        """In steps, for a Cox baseline or in discrete time."""
        design = next(event for event in self.dataset.design.layout.events if event.name == name)
        baseline = unstratified(design.baseline)
        own, other = (clock_shift(each, self._spec.events[each]) for each in (name, on_clock_of))
        if isinstance(baseline, Cox) and own == other:
            return Accrued(
                amounts, (just_before(baseline.times), baseline.jumps.sum(0) / baseline.jumps.sum())
            )
        if isinstance(baseline, Discrete) and own == other:
            moments = baseline.ends - period_slack(design) / 2
            return Accrued(-np.expm1(-amounts), (moments, np.ones(len(moments))))
        return Accrued(amounts)
