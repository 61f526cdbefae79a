"""How much data a fit saw."""

from dataclasses import dataclass

import numpy as np

from jmjax.data.design import Dataset


@dataclass(frozen=True)
class Counts:
    subjects: int
    late_entrants: int
    # For each marker, its measurements and the subjects who have any.
    markers: dict[str, tuple[int, int]]
    # For each event, how many happened and the total time at risk.
    events: dict[str, tuple[int, float]]
    dropped: dict[str, int]

    @classmethod
    def of(cls, dataset: Dataset) -> "Counts":
        follow_up = dataset.follow_up
        return cls(
            len(dataset.cohort.ids),
            int((follow_up.entry > follow_up.origin).sum()),
            {
                m.design.name: (len(m.response), int(np.count_nonzero(m.groups.count)))
                for m in dataset.markers
            },
            {
                name: (int(o.status.sum()), float((o.stop - o.start).sum()))
                for name, o in follow_up.outcomes.items()
            },
            dict(dataset.cohort.dropped),
        )
