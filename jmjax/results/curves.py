"""Curves with their draws, as one tidy table."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from jmjax.kernels.arrays import Array
from jmjax.predict.population import quietly
from jmjax.results.predicting import with_interval

# A curve's labels, and its estimate followed by its draws.
Curve = tuple[dict[str, Any], Float[Array, "1+draw time"]]


def curve_table(
    curves: Iterable[Curve], times: Float[Array, " time"], probabilities: Sequence[float]
) -> pd.DataFrame:
    tables = []
    for labels, values in curves:
        bounds = np.zeros((len(times), 0))
        if probabilities:
            bounds = quietly(np.nanquantile, values[1:], q=probabilities).T
        table = pd.DataFrame({**labels, "time": times, "estimate": values[0]})
        tables.append(with_interval(table, bounds, "estimate"))
    return pd.concat(tables, ignore_index=True)
