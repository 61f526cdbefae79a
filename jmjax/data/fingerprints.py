"""Hashes of data that owe nothing to ids or to the order of rows."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
import pandas as pd
from jaxtyping import UInt64

from jmjax.data.blocks import BLOCK, by_rows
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


def hash_groups(
    groups: Groups, of_rows: Callable[[slice], UInt64[Array, " row"]]
) -> UInt64[Array, " subject"]:
    def of_block(groups: Groups, who: slice, rows: slice) -> UInt64[Array, " subject"]:
        running = np.append(np.uint64(0), of_rows(rows).cumsum())
        return pd.util.hash_array(running[groups.first + groups.count] - running[groups.first])

    return np.concatenate(groups.in_blocks(of_block, BLOCK // 4))


def hash_subjects(cohort: Cohort) -> UInt64[Array, " subject"]:
    """Of all that the cohort holds of each."""

    def of_rows(columns: dict[str, Values], rows: slice) -> UInt64[Array, " row"]:
        # Not every NaN has the same bits.
        own = (columns[name][rows] for name in sorted(columns))
        return hash_rows(*(v if isinstance(v, Categories) else np.where(np.isnan(v), np.inf, v) for v in own))

    count = len(cohort.ids)
    hashed = by_rows(functools.partial(of_rows, {"": np.zeros(count)} | cohort.by_subject), count)
    tables = [(Groups.of(table.subject, count), table.columns) for _, table in sorted(cohort.tables.items())]
    for groups, columns in [(cohort.groups, cohort.by_visit | {"": cohort.time}), *tables]:
        own = hash_groups(groups, functools.partial(of_rows, columns))
        hashed = pd.util.hash_array(~hashed + own)
    return hashed
