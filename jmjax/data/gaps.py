"""The time that a table's rows leave out, so that a simulated cohort can leave out the like."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jmjax.data.spells import Spells, Steps, Timed
from jmjax.kernels.arrays import Array

# Each subject starts at a different place among the pauses.
STRIDE = 7919


@dataclass(frozen=True)
class Gaps:
    """One that an event opens is a *pause*, and moves with the event. Any other stays where it was."""

    # 1 where each subject is watched, and 0 elsewhere.
    watched: Steps
    # In random order, with a zero for each event that had none.
    pauses: Float[Array, " pause"]

    @classmethod
    def of(cls, rows: Spells, end: Float[Array, " subject"], random: np.random.Generator) -> "Gaps | None":
        """`rows` are flagged where any of the table's events ends them. None if nothing is left out."""
        resumed = np.isfinite(rows.next_start)
        length = np.minimum(rows.next_start, end[rows.subject]) - rows.stop
        pauses = (
            random.permutation(length[rows.status & resumed])
            if (rows.status & resumed).any()
            else np.zeros(1)
        )
        # The end of follow-up may have cut a pause short.
        stays = rows[(length > 0) & (~rows.status | (length > pauses.max()))]
        listed = np.bincount(rows.subject, minlength=len(end)) > 0
        if listed.all() and not len(stays.stop) and not pauses.any():
            return None
        again = np.minimum(rows.next_start, np.finfo(float).max)[rows.latest(stays.subject, stays.start)]
        return cls(_without(listed, stays.subject, stays.stop, again), pauses)

    def left_of(self, rows: Spells, events: Timed) -> Spells:
        """`events` are all of the table's so far, in order."""
        earlier = np.arange(len(events.start)) - np.searchsorted(events.subject, events.subject)
        pause = self.pauses[(events.subject * STRIDE + earlier) % len(self.pauses)]
        everyone = np.ones(self.watched.subject[-1] + 1)
        return rows.within(self.watched, 1).within(
            _without(everyone, events.subject, events.start, events.start + pause), 1
        )


def _without(first: Array, subject: Array, start: Array, stop: Array) -> Steps:
    edges = np.stack([start, stop], 1).ravel()
    return Steps.of(first * 1.0, np.repeat(subject, 2), edges, np.tile([0.0, 1.0], len(start)))
