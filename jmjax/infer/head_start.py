"""A large cohort's search first climbs on its pilot, whose subjects are weighted to stand for everyone.

That gives a point, a rule and a curvature to start from. Whatever is reported comes from all the data.
The pilot is always on the host, whose cores would otherwise wait for an accelerator to compile.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from jmjax.data.pilot import PILOT_SUBJECTS, SMALL_PILOT_SUBJECTS
from jmjax.infer.estimate import Failure
from jmjax.infer.many_starts import begin, tries_many
from jmjax.infer.position import move_to, position_of
from jmjax.infer.search import ROUGH, Search
from jmjax.infer.uncertainty import invert
from jmjax.kernels.arrays import Array
from jmjax.runtime import collectives
from jmjax.runtime.devices import placed, placement
from jmjax.runtime.threads import cores

# Its curvature is worth this many passes over all the data, given this many subjects a parameter.
CURVATURE_PASSES, SUBJECTS_A_PARAMETER = 12, 20
# Its optimum misleads if all the data's is this many times as far away as chance would put it.
MISLEADING = 5.0
# On an accelerator, passes with less work than this are all over before a pilot has compiled.
LEAST_DEVICE_WORK = 2e8
# An accelerator does the work of about this many cores, and a pilot's pass should take a quarter as long.
DEVICE_CORES, PASS_SHARE = 90, 0.25


def head_start(search: Search, approach: Callable[[Search, float], None]) -> bool:
    """Move the search to the pilot's optimum, unless that would not help.

    `approach` climbs, given the size of the pilot's standard errors beside those of all the data.
    """
    if (host := placement().host()) is None or not (placement().on_cpu or _spares_accelerators(search)):
        return False
    before = position_of(search)
    # As when it has too few events in some category. All the data will show whether that is so.
    with contextlib.suppress(Failure):
        with placed(host):
            if (found := _pilot_of(search)) is None:
                return False
            pilot, weight = found
            begin(pilot)
            search.starts = pilot.starts
            pilot.evaluate()
            approach(pilot, weight**0.5)
            information = _take_curvature(pilot, weight)
        move_to(search, position_of(pilot))
        search.evaluate()
        if search.ascent.remaining < MISLEADING * (weight * search.layout.size) ** 0.5:
            if information is not None and search.objective.penalties:
                search.climb(ROUGH)
                search.smooth(information)
            return True
    move_to(search, before)
    return False


def _spares_accelerators(search: Search) -> bool:
    subjects, devices = search.start.subjects, len(placement().devices)
    work = subjects * (100 + len(search.layout.effects) ** 2) / (devices * collectives.processes())
    share = PILOT_SUBJECTS / subjects * DEVICE_CORES * devices / cores()
    return collectives.everywhere(work > LEAST_DEVICE_WORK and share < PASS_SHARE)


def _pilot_of(search: Search) -> tuple[Search, float] | None:
    """With how many subjects each of its own stands for."""
    start, accuracy = search.start, search.objective.accuracy
    few = start.few_of(search.likelihood, small=False)
    # A small one ranks close optima badly, and says little about many parameters.
    suits_small = not tries_many(start) and search.layout.size * SUBJECTS_A_PARAMETER <= SMALL_PILOT_SUBJECTS
    if few is None and (suits_small or accuracy.rule.sampled):
        few = start.few_of(search.likelihood, small=True)
    if few is None:
        return None
    search.progress.begin("starting on a subsample")
    return Search(start, few[0], accuracy, search.chart), few[1]


def _take_curvature(pilot: Search, weight: float) -> Float[Array, "free free"] | None:
    """The information, if it is worth taking and shows a peak."""
    objective, size = pilot.objective, pilot.layout.size
    is_quick = pilot.likelihood.closed_form is not None or size < CURVATURE_PASSES * weight
    if not is_quick or size * SUBJECTS_A_PARAMETER > pilot.start.subjects / weight:
        return None
    information = objective.whole_information(pilot.ascent.x)
    if not np.isfinite(information).all():
        return None
    inverse, flat, uphill = invert(objective.penalised(information))
    if flat.size or uphill is not None:
        return None
    pilot.ascent.inverse = inverse
    return information
