"""How large the centres' effects might be, which gives their start, their steps and their default priors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from jmjax.data.design import Dataset
from jmjax.data.layout import Name
from jmjax.errors import DataError
from jmjax.infer.stand_ins import StandIn
from jmjax.kernels.arrays import Array

# At the start, each standard deviation is this share of its size.
FIRST_SHARE = 0.25


def centre_sizes(dataset: Dataset, stand_ins: Sequence[StandIn]) -> Float[Array, " effect"]:
    """The standard deviations that would move each part's predictor by its unit."""
    layout = dataset.design.layout
    units = {each.predictor.name: each.unit for each in stand_ins}
    names = layout.effects[layout.centre_effects]
    return np.array([units.get(name[0], 1.0) / _mean_square(dataset, name) ** 0.5 for name in names])


def _mean_square(dataset: Dataset, name: Name) -> float:
    for risk in (risk for risk in dataset.events if risk.design.name == name[0]):
        return risk.mean_square(name)
    # A trait's columns are those of the markers that read it.
    values = next(
        values
        for marker in sorted(dataset.markers, key=lambda marker: marker.design.name != name[0])
        for own, columns in zip(marker.design.sums, marker.columns, strict=True)
        for summand, values in zip(own.random, columns.random, strict=True)
        if summand.name == name
    )
    if not values.any():
        raise DataError(f"In {name[0]!r}, the random effect {name[1]} is always zero. Remove it.")
    return float(np.mean(values**2))
