"""A subsample that stands for a large cohort where fitting starts. It is chosen from the data alone."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jmjax.data.cohort import Cohort
from jmjax.data.design import Dataset, read_stand_in
from jmjax.data.expressions import MAX_LEVELS
from jmjax.data.fingerprints import hash_subjects
from jmjax.data.follow_up import read_follow_up
from jmjax.data.shares import earlier_copies
from jmjax.data.tables import Categories
from jmjax.kernels.arrays import Array
from jmjax.kernels.families.ordinal import Categorical
from jmjax.runtime import collectives

PILOT_SUBJECTS = 20_000
# For a cohort that is too small to gain from that many, and for a mixture's many starts.
SMALL_PILOT_SUBJECTS = 4000
# How many subjects of each rare kind it has, on average. With very many kinds it is the smaller.
FEWEST_OF_A_KIND, ENOUGH_OF_A_KIND = 12, 100


def lots(cohort: Cohort) -> Float[Array, " subject"]:
    """A uniform number for each subject, from their data. Subjects with equal data get different ones."""
    hashed = hash_subjects(cohort)
    copy = earlier_copies(hashed).astype(np.uint64)
    return (pd.util.hash_array(~hashed + copy) >> np.uint64(11)) / 2.0**53


def choose(
    dataset: Dataset, lots: Float[Array, " subject"], size: int
) -> tuple[Int[Array, " chosen"], Float[Array, " chosen"]]:
    """About `size` subjects, in rising order, and how many each stands for."""
    chance = _chances(dataset, size)
    chosen = np.flatnonzero(lots < chance)
    return chosen, 1 / chance[chosen]


def _chances(dataset: Dataset, size: int) -> Float[Array, " subject"]:
    """Of being in a pilot of about `size`: those whose lot is below it are. Rare kinds have more."""
    own = len(dataset.cohort.ids)
    subjects = collectives.total(own)
    chance = np.full(own, size / subjects)
    kinds = [np.packbits(kind) for kind in _kinds(dataset)]
    counts = collectives.total(np.array([np.bitwise_count(kind).sum() for kind in kinds], int))
    enough = max(min(ENOUGH_OF_A_KIND, size / 100), FEWEST_OF_A_KIND)
    rare = np.flatnonzero((counts > 0) & (counts * size < enough * subjects))
    for k in rare:
        wanted = np.clip(size / 4 / len(rare), FEWEST_OF_A_KIND, enough)
        chance = np.maximum(chance, np.unpackbits(kinds[k], count=own) * (wanted / counts[k]))
    return np.minimum(chance, 1)


def subsample(dataset: Dataset, chosen: Int[Array, " chosen"], keys: Float[Array, " chosen"]) -> Dataset:
    """Those of every process, in the order of their keys."""
    design, order = dataset.design, collectives.joined(keys).argsort(kind="stable")
    cohort, shared = dataset.cohort.take(chosen).pooled().take(order), collectives.is_shared()
    with collectives.alone():
        if shared:
            follow_up = read_follow_up(design.spec, cohort, design.evaluator, design.origin)
        else:
            follow_up = dataset.follow_up.take(chosen[order])
        return read_stand_in(design, cohort, follow_up, complete=True)


def _kinds(dataset: Dataset) -> Iterator[Bool[Array, " subject"]]:
    """Groups of subjects without whom some term could not be estimated."""
    cohort, of_columns = dataset.cohort, dict[int, list[Array]]()
    for name, values in sorted((cohort.by_visit | cohort.by_subject).items()):
        if isinstance(values, Categories) and len(values.levels) <= MAX_LEVELS:
            flags = (values.codes == code for code in range(len(values.levels)))
            yield from flags if name in cohort.by_subject else map(cohort.has_any, flags)
    for marker in dataset.markers:
        family = marker.design.family
        special = [
            *(family.scores if isinstance(family, Categorical) else family.masses),
            *[0] * family.discrete,
        ]
        marked = [(marker.response, value) for value in special]
        marked += [(marker.side, 0), (marker.side, 1)] if marker.limits is not None else []
        for values, value in marked:
            yield from (marker.groups.any(values == value), marker.groups.any(values != value))
        yield marker.groups.count > 0
        for own in marker.columns:
            # Markers may share their columns.
            if id(own) not in of_columns:
                columns = (*own.fixed, *own.random)
                of_columns[id(own)] = [marker.groups.any(c != value) for c in columns for value in (0, 1)]
            yield from of_columns[id(own)]
    for risk in dataset.events:
        yield risk.status
        for multiplier in risk.multipliers:
            flags = (multiplier != value for value in (0, 1))
            yield from map(risk.groups.any, flags) if risk.changes.any() else flags
