"""What a saved result has learnt of each centre."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from jmjax.data.centres import CentreEffects
from jmjax.data.design import Design
from jmjax.kernels.arrays import Array
from jmjax.results.storage.archive import Arrays
from jmjax.results.storage.forms import require

FORM = {"centres?": {str: int}}
ARRAYS = ("mean", "std_errors", "about", "slopes", "covariance")


def describe(design: Design) -> tuple[dict[str, Any], dict[str, Array]]:
    if (found := design.centres) is None:
        return {}, {}
    subjects = dict(zip(found.labels, found.subjects.tolist(), strict=True))
    return {"centres": subjects}, {f"centre_{name}": getattr(found, name) for name in ARRAYS}


def rebuild(saved: dict[str, Any], arrays: Arrays, design: Design) -> Design:
    if "centres" not in saved:
        return design
    subjects, terms = saved["centres"], tuple(design.layout.coefficients)
    shape = len(subjects), len(design.layout.centre_columns)
    require(all(shape), "its centres are not its model's")
    shapes = shape, shape, (len(terms),), (*shape, len(terms)), (*shape, shape[1])
    found = {name: arrays.read(f"centre_{name}", *own) for name, own in zip(ARRAYS, shapes, strict=True)}
    return replace(
        design, centres=CentreEffects((*subjects,), np.array([*subjects.values()]), terms=terms, **found)
    )
