"""Errors that depend on one another: the noise of markers at one visit, and serial processes."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float

from jmjax.data.cohort import Cohort
from jmjax.data.design import Design
from jmjax.data.markers import MarkerDesign
from jmjax.data.ragged import Groups
from jmjax.kernels.arrays import Array
from jmjax.kernels.processes import RANGE, SD
from jmjax.kernels.structured import Correlations


def correlated_noise(
    design: Design, coefficients: Float[Array, " coefficient"], visits: int, random: np.random.Generator
) -> dict[str, Float[Array, "visit 1"]]:
    """By marker, as probabilities."""
    from scipy.special import ndtr

    noise: dict[str, Array] = {}
    for group, pairs in design.layout.error_pairs.items():
        root = Correlations(len(group)).root(coefficients[pairs])
        noise |= zip(group, ndtr(root @ random.standard_normal((len(group), visits)))[..., None], strict=True)
    return noise


def serial_errors(
    design: Design,
    marker: MarkerDesign,
    cohort: Cohort,
    coefficients: Float[Array, " coefficient"],
    random: np.random.Generator,
) -> Float[Array, " visit"] | float:
    if (process := marker.process) is None:
        return 0.0
    sd, log_range = (coefficients[design.layout.position.get((marker.name, t), 0)] for t in (SD, RANGE))
    groups, first = Groups.of(cohort.subject, len(cohort.ids)), np.sqrt(process.first(log_range))
    time = cohort.time if process.stationary else np.maximum(cohort.time, design.origin)
    values, rows = np.zeros(len(time)), groups.first[groups.count > 0]
    left, before = groups.count[groups.count > 0], np.minimum(time[rows], design.origin)
    state = first[:, None] * random.standard_normal((len(first), len(rows)))
    # Everyone's first visit, then everyone's second.
    while len(rows):
        following, shock, spread = 0.0, 0.0, 1.0
        for k, step in reversed(list(enumerate(process.step(time[rows] - before, log_range)))):
            through = step.shared / np.maximum(spread, 1e-300)
            own = np.sqrt(np.maximum(step.variance - through * step.shared, 0))
            shock, spread = through * shock + own * random.standard_normal(len(rows)), step.variance
            state[k], following = step.decay * state[k] + step.carry * following + shock, state[k].copy()
        values[rows], more = state[0], left > 1
        state, before, rows, left = state[:, more], time[rows][more], rows[more] + 1, left[more] - 1
    return sd * values
