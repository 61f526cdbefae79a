"""Starting a marker that reads a nonlinear one: that curve, roughly, is a covariate."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from jaxtyping import Float

from jmjax.data.markers import MarkerVisits
from jmjax.data.predictors import Columns, Name, Sum
from jmjax.data.regression import Regression
from jmjax.kernels.arrays import Array


def with_followed(
    rows: Regression, marker: MarkerVisits, estimate: Callable[[Name, bool], Array]
) -> Regression:
    """`estimate` gives a coefficient or, if asked for what is random, each subject's effect."""
    design, fixed, everyone = marker.design, rows.fixed.copy(), np.ones(len(marker.groups.count))
    names, data = [column.name for column in design.fixed], iter(marker.columns[-len(design.bent) :])

    def value(own: Sum, columns: Columns) -> Float[Array, " visit"]:
        return columns.offset + sum(
            values
            * marker.groups.spread(estimate(summand.name, random) * everyone)
            * (estimate(summand.loading, False) if summand.loading else 1)
            for random, summands in ((False, own.fixed), (True, own.random))
            for summand, values in zip(summands, columns[random], strict=True)
        )

    for target in design.followed:
        assert target.located
        weights = next(data).fixed
        curve = target.located.curve(tuple(value(own, next(data)) for own in target.bent))
        fixed[[names.index(summand.name[1]) for summand in design.weights[target.name].fixed]] += (
            weights * curve
        )
    return replace(rows, fixed=fixed)
