"""Finding a covariate that is really time in disguise, which carrying forward would turn into steps."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Float, Int

from jmjax.data.cohort import Cohort
from jmjax.data.ragged import Groups
from jmjax.data.tables import Categories, refuse
from jmjax.kernels.arrays import Array


def check_not_time(name: str, cohort: Cohort) -> None:
    values, clock = cohort.by_visit[name], cohort.clock
    if isinstance(values, Categories):
        return
    rows = np.flatnonzero(np.isfinite(values))
    paths = _Paths(values[rows], cohort.time[rows], Groups.of(cohort.subject[rows], len(cohort.ids)))
    if paths.is_a_switch():
        return
    if paths.share_one_slope() or paths.are_parabolas() or paths.follow_one_curve():
        refuse(
            f"visits: {name!r} moves in step with {clock!r}, but is needed between visits,",
            cohort.ids[paths.changes > 0],
            f"Write it with the running time instead: first({name}) + {clock} for an age, I({clock}**2) for "
            f"a square, or {clock}:x for a product. If it does change only at visits, write last({name}).",
            "subject",
        )


@dataclass(frozen=True)
class _Paths:
    """Each subject's values of one covariate, in order of time."""

    x: Float[Array, " row"]
    time: Float[Array, " row"]
    groups: Groups

    @cached_property
    def steps(self) -> Float[Array, " row"]:
        """The change since the subject's previous row."""
        steps = np.diff(self.x, prepend=0)
        steps[self.groups.first[self.groups.count > 0]] = 0
        return steps

    @cached_property
    def changes(self) -> Int[Array, " subject"]:
        return self.groups.sum(self.steps != 0).astype(int)

    def _centred(self, values: Float[Array, " row"]) -> Float[Array, " row"]:
        return values - self.groups.spread(self.groups.sum(values) / np.maximum(self.groups.count, 1))

    def is_a_switch(self) -> bool:
        """Nobody changes twice, and then only by one of two amounts."""
        return self.changes.max() < 2 and len(np.unique(self.steps[self.steps != 0].round(9))) < 3

    def share_one_slope(self) -> bool:
        """Age at the visit, even in whole years. Unlike a noisy measurement, it never turns back."""
        x, time = self._centred(self.x), self._centred(self.time)
        moves = self.steps[self.steps != 0]
        if not time.any() or 0.01 < np.mean(moves > 0) < 0.99:
            return False
        residual = x - time * (time @ x) / (time @ time)
        unexplained = (residual @ residual) / (x @ x)
        first = self.groups.first[self.groups.count > 0]
        strays = np.maximum.reduceat(residual, first) - np.minimum.reduceat(residual, first)
        rounded = self.changes.max() >= 2 and strays.max() < 1.25 * np.abs(moves).min()
        return bool(unexplained < (0.5 if rounded else 0.05))

    def are_parabolas(self) -> bool:
        """A square of age, or a product of time with a covariate."""
        testable = (self.groups.count > 3) & (self.changes > 0)
        x, time = self._centred(self.x), self._centred(self.time)
        _, rest = self.groups.triangulate(np.stack([np.ones_like(time), time, time**2, x]), 3)
        unexplained, variation = self.groups.sum(np.stack([rest[0], x]) ** 2)[:, testable].sum(1)
        return bool(testable.sum() >= 3 and unexplained < 1e-6 * variation)

    def follow_one_curve(self) -> bool:
        """Any rising or falling function of time that is the same for everybody."""
        order = np.argsort(self.time)
        moves, tied = np.diff(self.x[order]), np.diff(self.time[order]) == 0
        return bool(((moves >= 0).all() or (moves <= 0).all()) and not moves[tied].any())
