"""Draws in the layout that ArviZ reads."""

from __future__ import annotations

import numpy as np
import pandas as pd
import xarray
from jaxtyping import Float

from jmjax.data.design import Design
from jmjax.infer.sampling.samples import Samples
from jmjax.kernels.arrays import Array
from jmjax.results.tables import display_order

AXES = ("chain", "draw")


def build(
    design: Design, samples: Samples, ids: pd.Index, log_likelihood: Float[Array, "subject draw"] | None
) -> xarray.DataTree:
    names, values = design.layout.names, samples.draws.values
    shape = values.shape[:2]
    axes = dict(zip(AXES, map(np.arange, shape), strict=True))
    variables, taken = {}, {*AXES, ".", ".."}
    for part in dict.fromkeys(part for part, _ in names):
        own = [k for k in display_order(design) if names[k][0] == part]
        # A tree reads a slash or dots as a path, and a variable cannot share a name with an axis.
        label = part.replace("/", "_")
        while {label, f"{label}_term"} & taken:
            label += "_"
        taken |= {label, f"{label}_term"}
        terms = {f"{label}_term": [names[k][1] for k in own]}
        variables[label] = xarray.DataArray(values[..., own], axes | terms, (*AXES, *terms))
    groups = {"prior" if samples.method == "prior" else "posterior": xarray.Dataset(variables)}
    if samples.statistics:
        statistics = {name: (AXES, array.copy()) for name, array in samples.statistics.items()}
        groups["sample_stats"] = xarray.Dataset(statistics, axes)
    if samples.method != "prior":
        groups["log_prior"] = xarray.Dataset({"prior": (AXES, samples.draws.log_prior.copy())}, axes)
    if log_likelihood is not None:
        pointwise = (*AXES, design.spec.unit), log_likelihood.T.reshape(*shape, -1)
        # netCDF holds numbers or text, but not both in one array.
        subjects = ids.astype(str) if ids.inferred_type in ("mixed", "mixed-integer") else ids
        groups["log_likelihood"] = xarray.Dataset(
            {"joint": pointwise}, axes | {design.spec.unit: subjects.to_numpy()}
        )
    return xarray.DataTree.from_dict(groups)
