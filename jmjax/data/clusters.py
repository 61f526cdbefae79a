"""Each subject's clusters, numbered into *slots* in order of appearance, and their own covariates."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float, Int

from jmjax.data.cleaning import observed
from jmjax.data.cohort import COUNT, SLOT, Cohort, slot_key
from jmjax.data.ragged import Groups
from jmjax.data.tables import Categories, Values, comparable, is_empty, pick, refuse
from jmjax.errors import DataError
from jmjax.kernels.arrays import Array
from jmjax.runtime import collectives
from jmjax.spec.markers import MAX_CLUSTERS, Marker
from jmjax.spec.model import ModelSpec


@dataclass(frozen=True)
class _Clusters:
    """Sorted by subject, then by slot."""

    groups: Groups
    # Each one's first visit, and each visit's cluster or -1.
    first: Int[Array, " cluster"]
    of_visit: Int[Array, " visit"]

    @classmethod
    def of(cls, spec: ModelSpec, cohort: Cohort) -> "_Clusters":
        """Only a measurement shows a cluster: a table that was wide has empty rows for absent ones."""
        labels = _labels(cohort, str(spec.cluster))
        measured = np.any([observed(marker, cohort) for marker in spec.markers.values() if marker.cluster], 0)
        rows = np.flatnonzero(measured & ~is_empty(labels) & ~np.isnan(cohort.time))
        # NumPy orders complex numbers by real part, then imaginary: here by subject, then label.
        keys = cohort.subject[rows] + 1j * comparable(labels)[rows]
        _, first, found = np.unique(keys, return_index=True, return_inverse=True)
        order = np.lexsort((cohort.time[rows[first]], cohort.subject[rows[first]]))
        first, of_visit = rows[first[order]], np.full(len(cohort.time), -1)
        of_visit[rows] = np.argsort(order)[found]
        return cls(Groups.of(cohort.subject[first], len(cohort.ids)), first, of_visit)

    def own(self, values: Values) -> Values:
        """Each cluster's first value that is not empty."""
        rows = np.flatnonzero(~is_empty(values) & (self.of_visit >= 0))[::-1]
        chosen = np.full(len(self.first), -1)
        chosen[self.of_visit[rows]] = rows
        return pick(values, chosen)

    def is_steady(self, values: Values) -> bool:
        filled = ~is_empty(values) & (self.of_visit >= 0)
        return np.array_equal(comparable(values)[filled], comparable(self.own(values))[self.of_visit[filled]])

    def in_slot(self, k: int) -> Int[Array, " subject"]:
        """Each subject's cluster there, or else their first, or else -1."""
        first, count = self.groups.first, self.groups.count
        return np.where(count > 0, first + k * (count > k), -1)


def _labels(cohort: Cohort, name: str) -> Values:
    if name == cohort.clock:
        return cohort.time
    return cohort.by_visit[name] if name in cohort.by_visit else cohort.by_subject[name][cohort.subject]


def cluster_covariates(spec: ModelSpec, cohort: Cohort) -> frozenset[str]:
    """The columns that differ between a subject's clusters, and never change within one."""
    if spec.cluster in (None, spec.time):
        return frozenset()
    clusters, markers = _Clusters.of(spec, cohort), (m for m in spec.markers.values() if m.cluster)
    read = {name for marker in markers for factor in spec.visit_factors(marker) for name in factor.columns()}
    return frozenset(
        name
        for name in sorted(read & cohort.changing - spec.measured)
        if collectives.everywhere(clusters.is_steady(cohort.by_visit[name]))
    )


def with_clusters(spec: ModelSpec, cohort: Cohort, changing: Collection[str] = ()) -> Cohort:
    """With the columns `SLOT` and `COUNT`, and a cluster's covariates by slot. Those `changing` are none."""
    if (name := spec.cluster) is None:
        return cohort
    clusters, nested = _Clusters.of(spec, cohort), cluster_covariates(spec, cohort).difference(changing)
    groups, most = clusters.groups, int(collectives.greatest(np.maximum(clusters.groups.count, 1)))
    slot = np.where(clusters.of_visit < 0, -1.0, clusters.of_visit - groups.first[cohort.subject])
    by_visit = cohort.by_visit | {SLOT: slot, COUNT: _so_far(cohort, clusters)}
    by_subject = {key: values for key, values in cohort.by_subject.items() if key != COUNT}
    if not collectives.anywhere(cohort.changes(by_visit[COUNT]).any()):
        by_subject[COUNT] = np.maximum(groups.count, 1.0)
    own = {column: clusters.own(cohort.by_visit[column]) for column in nested}
    own[name] = clusters.own(_labels(cohort, name))
    for column, values in sorted(own.items()):
        by_subject |= {slot_key(column, k): pick(values, clusters.in_slot(k)) for k in range(most)}
    if name in by_subject and name != spec.time:
        # Even those who have no visits have this one cluster.
        by_subject[slot_key(name, 0)] = by_subject[name]
    return replace(cohort, by_visit=by_visit, by_subject=by_subject, nested=nested)


def _so_far(cohort: Cohort, clusters: _Clusters) -> Float[Array, " visit"]:
    """How many clusters have been seen. Those that were seen first were there all along."""
    groups, times = clusters.groups, cohort.time[clusters.first]
    earliest = np.append(times, 0.0)[clusters.in_slot(0)][cohort.subject]
    keys, now = cohort.subject[clusters.first] + 1j * times, np.fmax(cohort.time, earliest)
    seen = np.searchsorted(keys, cohort.subject + 1j * now, "right") - groups.first[cohort.subject]
    return np.maximum(seen, 1.0)


def cluster_counts(cohort: Cohort) -> Int[Array, " subject"]:
    counts = np.ones(len(cohort.ids))
    np.maximum.at(counts, cohort.subject, np.asarray(cohort.by_visit[COUNT]))
    return counts.astype(int)


def cluster_labels(cohort: Cohort, name: str) -> tuple[Array, Array]:
    """By subject and slot: each cluster's label, and whether there is one."""
    counts = cluster_counts(cohort)
    slots = [cohort.by_subject[slot_key(name, k)] for k in range(counts.max())]
    labels, filled = np.stack([*map(comparable, slots)], 1), ~np.stack([*map(is_empty, slots)], 1)
    if isinstance(slots[0], Categories):
        labels = np.array([*slots[0].levels, None], object)[labels]
    elif not (labels[filled] % 1).any():
        labels = np.nan_to_num(labels).astype(int)
    return labels, filled & (np.arange(len(slots)) < counts[:, None])


def with_room(spec: ModelSpec, cohort: Cohort) -> ModelSpec:
    """The model, with `max_clusters=` from these subjects unless it is given."""
    if spec.cluster is None:
        return spec
    if not spec.max_clusters:
        # A forecast of a measurement is of one more visit.
        most = int(collectives.greatest(cluster_counts(cohort))) + (spec.cluster == spec.time)
        if most > MAX_CLUSTERS:
            raise DataError(
                f"visits: a subject needs room for {most:,} clusters by {spec.cluster!r}, and the limit is "
                f"{MAX_CLUSTERS}. Check that the column names a cluster, and not a row."
            )
        own = {n: Marker(**m.arguments, max_clusters=most) for n, m in spec.markers.items() if m.cluster}
        spec = replace(spec, markers={**spec.markers, **own})
    check_room(spec, cohort)
    return spec


def check_room(spec: ModelSpec, cohort: Cohort, spare: int = 0) -> None:
    if spec.cluster and ((counts := cluster_counts(cohort) + spare) > spec.max_clusters).any():
        refuse(
            f"visits: {spec.cluster!r} has more clusters than the model's max_clusters={spec.max_clusters}",
            cohort.ids[counts > spec.max_clusters],
            f"Fit it with max_clusters={counts.max()} in its Marker, which changes no estimate.",
            "subject",
        )


def check_not_copied(spec: ModelSpec, cohort: Cohort) -> None:
    """A subject's own measurement, repeated on each cluster's row, would count as several."""
    for name, marker in spec.markers.items() if spec.cluster else ():
        rows = np.flatnonzero(~is_empty(cohort.by_visit[marker.column]))
        tied = np.diff(cohort.subject[rows] + 1j * cohort.time[rows]) == 0
        differ = np.diff(comparable(cohort.by_visit[marker.column])[rows]) != 0
        if not marker.cluster and not collectives.anywhere((tied & differ).any()) and tied.any():
            refuse(
                f"visits: {marker.column!r} repeats another row's value at the same time",
                cohort.ids_at(rows[1:][tied]),
                f"{name!r} has no clusters, so keep its value on one row of each visit and empty the others.",
            )
