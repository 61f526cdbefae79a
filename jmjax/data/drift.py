"""Finding a covariate that is really time in disguise, which carrying forward would turn into steps."""

import numpy as np

from jmjax.data.cohort import Cohort
from jmjax.data.ragged import Groups
from jmjax.data.tables import Categories, refuse


def check_not_time(name: str, cohort: Cohort, clock: str | None) -> None:
    values = cohort.by_visit[name]
    if isinstance(values, Categories):
        return
    rows = np.flatnonzero(np.isfinite(values))
    x, time, subject = values[rows], cohort.time[rows], cohort.subject[rows]
    groups = Groups.of(subject, len(cohort.ids))
    steps = (np.diff(x, prepend=x[0]) != 0) & (np.diff(subject, prepend=-1) == 0)
    changes = groups.sum(steps.astype(float))
    if changes.max() < 2 and len(np.unique(np.round(np.diff(x, prepend=x[0])[steps], 9))) < 3:
        return

    triangle, rest = groups.triangulate(np.stack([np.ones_like(time), time, time**2, x]), 3)
    along, unexplained = triangle[1:, 3], groups.sum(rest[0] ** 2)
    variation = (along**2).sum(0) + unexplained
    # Age at the visit, even in whole years: one slope for everybody.
    one_slope = (triangle[1, 1] @ along[0]) ** 2 > 0.95 * (triangle[1, 1] ** 2).sum() * variation.sum()
    # Its square, or a product with a covariate: a parabola for each subject.
    testable = (groups.count > 3) & (changes > 0)
    parabolas = testable.sum() >= 3 and unexplained[testable].sum() < 1e-6 * variation[testable].sum()
    # Any rising or falling function of time that is the same for everybody.
    order = np.lexsort((x, time))
    moves = np.diff(x[order])
    monotone = ((moves >= 0).all() or (moves <= 0).all()) and not moves[np.diff(time[order]) == 0].any()
    if one_slope or parabolas or monotone:
        refuse(
            f"visits: {name!r} moves in step with {clock!r}, but is needed between visits,",
            cohort.ids[changes > 0],
            f"Write it with the running time instead: first({name}) + {clock} for an age, "
            f"I({clock}**2) for a square, or {clock}:x for a product.",
            "subject",
        )
