"""Checking the integral over the centres against finer rules, and going on with one if it matters."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from jmjax.infer.centres.quadrature import has_level
from jmjax.infer.refinement import LAST_SHIFT, Difference, Refinement
from jmjax.infer.search import CURVATURE_TOLERANCE, Search


def check_centres(
    search: Search, shift: float, value: float, nearness: float, newton: bool = True
) -> list[Difference]:
    """Nothing, in a model without centres. The arguments are as in `Refinement`."""
    if not search.layout.centre_columns:
        return []
    return [_Ladder(search, shift, value, nearness).check(newton)]


class _Ladder(Refinement):
    def check(self, newton: bool) -> Difference:
        """What an accurate rule changes, with its own errors.

        The search moves to a finer rule if its own is too far off. With `newton`, its own need only give the
        curvature, since the caller ends with one step along that change.
        """
        found, error = self._ladder()
        last, shift = found[-1], self._tolerances.shift
        serves = self._serves(last, found[1]) if newton else self._tolerances.excess(last) <= 1
        if not serves:
            near = (d for d in found[1:] if self._between(d, last).shifts.max() <= shift)
            self._adopt(next(near).accuracy if newton else found[max(len(found) - 2, 1)].accuracy)
        return replace(last, error=error.error, shifts=error.shifts)

    def _ladder(self) -> tuple[list[Difference], Difference]:
        """From the search's own rule up to one that the rule before agrees with, and how well it does."""
        accuracy, effects = self._search.objective.accuracy, len(self._search.layout.centre_columns)
        found = [error := self._compare(accuracy)]
        while len(found) == 1 or self._tolerances.excess(error) > 1:
            if not has_level(level := accuracy.centre_level + len(found), effects):
                raise error.failure(f"the effects of {self._search.layout.spec.centre!r}")
            found.append(self._compare(replace(accuracy, centre_level=level)))
            error = self._between(*found[-2:])
        return found, error

    def _between(self, coarse: Difference, fine: Difference) -> Difference:
        change, gradient = fine.value - coarse.value, fine.gradient - coarse.gradient
        shifts = self._reported.shift(self._search.ascent, gradient)
        return Difference(fine.accuracy, change, gradient, abs(change), shifts)

    def _serves(self, last: Difference, finer: Difference) -> bool:
        """Whether one Newton step will do, and the curvature holds in the centres' standard deviations."""
        if last.shifts.max() > LAST_SHIFT * self._tolerances.shift:
            return False
        search, reported, layout = self._search, self._reported, self._search.layout
        sds = len(layout.coefficients) + np.arange(layout.estimated)[layout.centre_effects]
        if self._tolerances.excess(last) <= 1 or not reported.interior[sds].any():
            return True
        rows = reported.jacobian.rows(sds[reported.interior[sds]].tolist()) @ reported.tangent
        steps = rows @ search.ascent.inverse
        steps /= np.sqrt((steps * rows).sum(1, keepdims=True))
        errors = (
            search.objective.curvature(search.ascent.x, steps, finer.accuracy) - steps @ search.information
        )
        return bool((abs((errors * steps).sum(1)) < CURVATURE_TOLERANCE).all())
