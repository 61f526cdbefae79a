"""How much data a fit saw."""

import functools
import hashlib
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import UInt64

from jmjax.data.design import Dataset
from jmjax.data.ragged import Groups
from jmjax.data.tables import Categories, Values, is_empty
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
    outcomes: dict[str, int]
    # The same of how the parts pair up within subjects, and of each column as it pairs with them.
    pairing: int
    columns: dict[str, int]

    @classmethod
    def of(cls, dataset: Dataset) -> "Counts":
        cohort, follow_up = dataset.cohort, dataset.follow_up
        late, events = int((follow_up.entry > follow_up.origin).sum()), dataset.design.spec.events
        outcomes = {
            m.design.name: _by_subject(m.groups, _hash(m.design.family.discrete, m.response))
            for m in dataset.markers
        }
        for name, o in follow_up.outcomes.items():
            outcomes[name] = _hash(bool(late) and events[name].terminal, o.start, o.stop, o.status)
        whole = np.sum(list(outcomes.values()), 0)
        visits = Groups.of(cohort.subject, len(cohort.ids))
        columns = {name: _hash(values) for name, values in cohort.by_subject.items()}
        for name in cohort.changing:
            values = cohort.by_visit[name]
            columns[name] = _by_subject(visits, _hash(cohort.time, values) * ~is_empty(values))
        return cls(
            len(cohort.ids),
            late,
            {
                m.design.name: (len(m.response), int(np.count_nonzero(m.groups.count)))
                for m in dataset.markers
            },
            {
                name: (int(o.status.sum()), float((o.stop - o.start).sum()))
                for name, o in follow_up.outcomes.items()
            },
            dict(cohort.dropped),
            {name: _digest(hashed) for name, hashed in outcomes.items()},
            _digest(whole),
            {name: _digest(hashed + whole) for name, hashed in columns.items()},
        )


def _hash(*columns: Values) -> UInt64[Array, " row"]:
    """Of each row. pandas leaves zero as zero, which a sum would not count."""

    def of(values: Values) -> UInt64[Array, " row"]:
        if isinstance(values, Categories):
            return pd.util.hash_array(np.array([*map(str, values.levels), ""], object))[values.codes]
        return pd.util.hash_array(np.atleast_1d(values) + 0.0)

    return functools.reduce(lambda a, b: pd.util.hash_array(~a + b), map(of, columns), np.zeros(1, np.uint64))


def _by_subject(groups: Groups, hashed: UInt64[Array, " row"]) -> UInt64[Array, " subject"]:
    running = np.append(np.uint64(0), hashed.cumsum())
    return pd.util.hash_array(running[groups.first + groups.count] - running[groups.first])


def _digest(hashed: UInt64[Array, " subject"]) -> int:
    """Saved fits hold it, so it is one-way: two plain sums would give away the subject they differ by."""
    total = int(pd.util.hash_array(hashed).sum())
    return int.from_bytes(hashlib.sha256(total.to_bytes(8)).digest()[:8])
