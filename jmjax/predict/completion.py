"""Follow-up with each interval-censored time filled in, many times over for scoring, or once for a check."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float, Int

from jmjax.data.design import Dataset, read_dataset
from jmjax.data.follow_up import FollowUp, alternatives
from jmjax.data.periods import period_ends
from jmjax.data.pieces import at_times
from jmjax.data.ragged import Groups
from jmjax.data.records import read_records
from jmjax.data.split import luck_of
from jmjax.data.unseen import Fineness, UnseenRule
from jmjax.infer.likelihood import Likelihood
from jmjax.integrate.accuracy import Accuracy
from jmjax.kernels.arrays import Array
from jmjax.predict.belief import Belief, over_states
from jmjax.runtime.progress import Progress
from jmjax.spec.integration import Integration
from jmjax.spec.processes import hides_paths

NODES, STRETCHES_IN_SPAN = 3, 8
# Copies of each subject, and of all together. A large cohort averages well over few.
MOST_COPIES, COPIES_IN_ALL = 32, 200_000
ALTERNATIVES_AT_ONCE = 2**16


@dataclass(frozen=True)
class Completions:
    """Each way that a subject's follow-up may have gone is an *alternative*, as in `data.unseen`."""

    subject: Int[Array, " alternative"]
    log_widths: Float[Array, " alternative"]
    follow_up: FollowUp
    # For each `Interval`: by when it was seen to have happened.
    seen_by: dict[str, Float[Array, " subject"]]

    @classmethod
    def of(
        cls,
        dataset: Dataset,
        rows: Int[Array, " subject"],
        edges: Float[Array, " time"],
        stagger: Array = 0.0,
        whole: bool = False,
    ) -> "Completions":
        """No alternative stands for times on both sides of an edge. `stagger` moves each subject's nodes.

        Events that cannot be scored are filled in for their own sake only if the `whole` is wanted.
        """
        design, follow_up = dataset.design, dataset.follow_up.take(rows)
        names = [name for name, event in design.spec.events.items() if event.has_window]
        if hides_paths(design.spec.events) or not (names or (whole and follow_up.records)):
            return cls(np.arange(len(rows)), np.zeros(len(rows)), follow_up, {})
        cohort = dataset.cohort.take(rows)
        records = read_records(design.spec, cohort, design.evaluator).entering(follow_up.entry)
        in_part = [risk.design.name for risk in dataset.events if risk.part_periods]
        ends = period_ends(design.layout.events, cohort, design.evaluator)
        ends = {name: replace(own, in_part=name in in_part) for name, own in ends.items()}
        subject, step = at_times(np.arange(STRETCHES_IN_SPAN), len(rows))
        shares = (step + np.broadcast_to(stagger, len(rows))[subject]) / STRETCHES_IN_SPAN
        cuts = [at_times(edges, len(rows)), (subject, design.origin + design.span * shares)]
        rule = UnseenRule(Fineness(NODES), cuts=cuts, ends=ends)
        found = alternatives(design.spec, replace(follow_up, records=records), rule, cohort.ids, names)
        seen_by = {name: np.where((own := records.spells[name]).status, own.stop, np.inf) for name in names}
        return cls(*found, seen_by)

    def hidden_at(self, landmark: float) -> Array:
        """The alternatives in which an event had happened by then, and nobody yet knew."""
        hidden = np.zeros(len(self.subject), bool)
        for name, seen_by in self.seen_by.items():
            own = self.follow_up.outcomes[name].spells.first_event(len(hidden))
            hidden |= (own <= landmark) & (seen_by[self.subject] > landmark)
        return hidden

    def chances(
        self, belief: Belief, dataset: Dataset, rows: Int[Array, " subject"]
    ) -> Float[Array, " alternative"]:
        """Given all of a subject's data, which are at `rows` of `dataset`; zero where that is -1."""
        design, parameters = belief.design, over_states(belief).centre[0].parameters
        log_chances = self.log_widths.copy()
        known = rows[self.subject] >= 0
        in_doubt = np.flatnonzero(known & (np.bincount(self.subject)[self.subject] > 1))
        for first in range(0, len(in_doubt), ALTERNATIVES_AT_ONCE):
            block = in_doubt[first : first + ALTERNATIVES_AT_ONCE]
            follow_up = replace(self.follow_up.take(block), origin=design.origin)
            each = read_dataset(design, dataset.cohort.take(rows[self.subject[block]]), follow_up)
            likelihood = Likelihood(each, Progress(False))
            accuracy = Accuracy.first(likelihood.kernel, Integration())
            log_chances[block] += next(likelihood.by_subject([parameters], accuracy))
        groups = Groups.of(self.subject, len(rows))
        chances = np.exp(log_chances - groups.spread(np.maximum.reduceat(log_chances, groups.first)))
        return known * chances / groups.spread(groups.sum(chances))

    def copies(
        self, chances: Float[Array, " alternative"], luck: Float[Array, " subject"], most: int = MOST_COPIES
    ) -> Int[Array, " alternative"]:
        """How often to take each: evenly spaced quantiles, from each subject's `luck`, in (0, 1)."""
        count, groups = (
            np.clip(COPIES_IN_ALL // len(luck), 1, most),
            Groups.of(self.subject, len(luck)),
        )
        # A subject whom no fit could weigh is not scored, but the comparator is fitted to all.
        chances = np.where(groups.spread(groups.sum(chances)) > 0, chances, np.exp(self.log_widths))
        shares = chances / groups.spread(groups.sum(chances))
        return np.diff(np.floor(count * np.cumsum(shares) + groups.spread(luck)), prepend=0).astype(int)


def completed(belief: Belief, dataset: Dataset) -> Dataset:
    """With one draw of each unseen time. Under the model, that is distributed as if it had been seen."""
    everyone, luck = np.arange(len(dataset.cohort.ids)), luck_of(dataset.cohort.ids)
    ways = Completions.of(dataset, everyone, np.zeros(0), stagger=luck * 32 % 1, whole=True)
    chosen = np.flatnonzero(ways.copies(ways.chances(belief, dataset, everyone), luck, most=1))
    return read_dataset(dataset.design, dataset.cohort, ways.follow_up.take(chosen))
