"""What a forecast of markers is of: each marker, for each of its clusters and at each stated position."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jmjax.data.clusters import check_room, cluster_counts, cluster_labels
from jmjax.data.cohort import SLOT
from jmjax.data.design import Design
from jmjax.data.history import History
from jmjax.data.markers import MarkerDesign
from jmjax.data.population import read_at
from jmjax.data.rows import Rows
from jmjax.data.tables import Categories, Values
from jmjax.kernels.arrays import Array
from jmjax.spec.markers import Marker


class View(NamedTuple):
    marker: MarkerDesign
    rows: Rows
    # Columns for the table: each has one value, or one for each case.
    labels: Mapping[str, Any]
    kept: Bool[Array, " case"]


def marker_views(
    design: Design,
    history: History,
    times: Float[Array, "case time"],
    markers: Sequence[MarkerDesign],
    at: Any,
    measurement: bool,
) -> list[View]:
    rows, choices = Rows.at_times(history.past.cohort, times), {} if at is None else read_at(design, at)
    views = []
    for marker in markers:
        read = {name for factor in design.spec.visit_factors(marker.spec) for name in factor.columns()}
        own = {name: values for name, values in choices.items() if name in read}
        for cluster in _clusters(design, marker, rows, measurement):
            for values in itertools.product(*own.values()):
                setting = dict(zip(own, values, strict=True))
                given = {name: _repeated(value, times.size) for name, value in setting.items()}
                there = replace(cluster.rows, given={**cluster.rows.given, **given})
                views.append(cluster._replace(rows=there, labels={**cluster.labels, **setting}))
    return views


def _clusters(design: Design, marker: MarkerDesign, rows: Rows, measurement: bool) -> Iterator[View]:
    cohort, name = rows.cohort, marker.spec.cluster
    everyone = np.ones(len(cohort.ids), bool)
    if name is None:
        yield View(marker, rows, {}, everyone)
    elif name == design.spec.time:
        # A visit's own effects are no part of the trajectory. A new measurement has those of an empty slot.
        check_room(design.spec, cohort, spare=measurement)
        slots = np.where(measurement, cluster_counts(cohort)[rows.subject], -1.0)
        yield View(marker, replace(rows, given={SLOT: slots}), {}, everyone)
    else:
        labels, exists = cluster_labels(cohort, name)
        for slot in range(labels.shape[1]):
            # Somebody with no cluster yet has a row for one that has no name.
            named = np.where(exists[:, slot], labels[:, slot].astype(object), None)
            yield View(marker, rows.in_slot(slot), {name: named}, exists[:, slot] | (slot == 0))


def over_clusters(marker: Marker, rows: Rows) -> list[tuple[Rows, Float[Array, " subject"]]]:
    """For a mean over each subject's clusters, of whom each has one visit. Only covariates set them apart."""
    cohort = rows.cohort
    if not (marker.cluster and cohort.nested):
        return [(rows, np.ones(len(cohort.ids)))]
    counts = cluster_counts(cohort)
    return [(rows.in_slot(slot), (slot < counts) / counts) for slot in range(counts.max())]


def _repeated(value: Any, count: int) -> Values:
    return (
        Categories(np.zeros(count, int), (value,)) if isinstance(value, str) else np.full(count, float(value))
    )
