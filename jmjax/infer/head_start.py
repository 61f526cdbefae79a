"""A large cohort's search first climbs on its pilot, whose subjects are weighted to stand for everyone.

That gives a point, a rule and a curvature to start from. Whatever is reported comes from all the data.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from jmjax.infer.estimate import Failure
from jmjax.infer.many_starts import begin
from jmjax.infer.position import move_to, position_of
from jmjax.infer.search import ROUGH, Search
from jmjax.infer.uncertainty import invert
from jmjax.kernels.arrays import Array

# Its curvature is worth this many passes over all the data, given this many subjects a parameter.
CURVATURE_PASSES, SUBJECTS_A_PARAMETER = 12, 20
# Its optimum misleads if all the data's is this many times as far away as chance would put it.
MISLEADING = 5.0


def head_start(search: Search, approach: Callable[[Search, float], None]) -> bool:
    """Move the search to the pilot's optimum, unless that would not help.

    `approach` climbs, given the size of the pilot's standard errors beside those of all the data.
    """
    start, accuracy = search.start, search.objective.accuracy
    few = start.few_of(search.likelihood, small=False)
    if few is None and (accuracy.rule.sampled or start.dataset.fineness):
        few = start.few_of(search.likelihood, small=True)
    if few is None:
        return False
    search.progress.begin("starting on a subsample")
    likelihood, weight = few
    pilot, before = Search(start, likelihood, accuracy, search.chart), position_of(search)
    try:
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
    except Failure:
        # As when it has too few events in some category. All the data will show whether that is so.
        pass
    move_to(search, before)
    return False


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
