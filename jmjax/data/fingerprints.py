"""Hashes of data that owe nothing to ids or to the order of rows."""

import functools

import numpy as np
import pandas as pd
from jaxtyping import UInt64

from jmjax.data.cohort import Cohort
from jmjax.data.ragged import Groups
from jmjax.data.tables import Categories, Values
from jmjax.kernels.arrays import Array


def hash_rows(*columns: Values) -> UInt64[Array, " row"]:
    """pandas leaves zero as zero, which a sum would not count."""

    def of(values: Values) -> UInt64[Array, " row"]:
        if isinstance(values, Categories):
            return pd.util.hash_array(np.array([*map(str, values.levels), ""], object), categorize=False)[
                values.codes
            ]
        return pd.util.hash_array(np.atleast_1d(values) + 0.0)

    return functools.reduce(lambda a, b: pd.util.hash_array(~a + b), map(of, columns), np.zeros(1, np.uint64))


def hash_groups(groups: Groups, hashed: UInt64[Array, " row"]) -> UInt64[Array, " subject"]:
    running = np.append(np.uint64(0), hashed.cumsum())
    return pd.util.hash_array(running[groups.first + groups.count] - running[groups.first])


def hash_subjects(cohort: Cohort) -> UInt64[Array, " subject"]:
    """Of all that the cohort holds of each."""

    def in_order(columns: dict[str, Values]) -> list[Values]:
        # Not every NaN has the same bits.
        own = (columns[name] for name in sorted(columns))
        return [v if isinstance(v, Categories) else np.where(np.isnan(v), np.inf, v) for v in own]

    count = len(cohort.ids)
    hashed = hash_rows(np.zeros(count), *in_order(cohort.by_subject))
    tables = [(table.subject, table.columns) for _, table in sorted(cohort.tables.items())]
    for subject, columns in [(cohort.subject, cohort.by_visit | {"": cohort.time}), *tables]:
        own = hash_groups(Groups.of(subject, count), hash_rows(*in_order(columns)))
        hashed = pd.util.hash_array(~hashed + own)
    return hashed
