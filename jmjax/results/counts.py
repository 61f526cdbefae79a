"""How much data a fit saw."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from jmjax.data.design import Dataset
from jmjax.kernels.arrays import Array


@dataclass(frozen=True)
class Counts:
    subjects: int
    late_entrants: int
    # For each marker, its measurements and the subjects who have any.
    markers: dict[str, tuple[int, int]]
    # For each event, how many happened and the total time at risk.
    events: dict[str, tuple[int, float]]
    dropped: dict[str, int]
    # For each part, a digest of what its likelihood is a density of. Row order and ids do not change it.
    outcomes: dict[str, str]

    @classmethod
    def of(cls, dataset: Dataset) -> "Counts":
        follow_up = dataset.follow_up
        late, events = int((follow_up.entry > follow_up.origin).sum()), dataset.design.spec.events
        outcomes = {m.design.name: _digest(m.design.family.discrete, m.response) for m in dataset.markers}
        for name, o in follow_up.outcomes.items():
            outcomes[name] = _digest(bool(late) and events[name].terminal, o.start, o.stop, o.status)
        return cls(
            len(dataset.cohort.ids),
            late,
            {
                m.design.name: (len(m.response), int(np.count_nonzero(m.groups.count)))
                for m in dataset.markers
            },
            {
                name: (int(o.status.sum()), float((o.stop - o.start).sum()))
                for name, o in follow_up.outcomes.items()
            },
            dict(dataset.cohort.dropped),
            outcomes,
        )


def _digest(kind: bool, *columns: Array) -> str:
    hashed = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        hashed = pd.util.hash_array(hashed + pd.util.hash_array(np.asarray(column, float) + 0.0))
    return f"{kind:d}{len(columns)}{hashed.sum():016x}"
