"""JAX functions of NumPy rows. Called as they are, they would compile each step for every new shape."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jmjax.kernels.arrays import Array
from jmjax.runtime.compilation import executable
from jmjax.runtime.devices import Placement, placed, placement
from jmjax.runtime.precision import float64

# The rows in a call: few waste little on padding, and many spare a large cohort the calls.
FEW, MANY = 2**10, 2**16


def on_host(function: Callable[..., Array], first: Any, arrays: Sequence[Array]) -> Float[Array, "*rows"]:
    """`function(first, arrays)` in float64, for one that takes each row by itself."""
    rows = np.broadcast(*arrays)
    size, found = FEW if rows.size < MANY else MANY, np.empty(rows.size)
    columns = [np.broadcast_to(np.asarray(each, float), rows.shape).ravel() for each in arrays]
    first = jax.tree.map(np.asarray, first)
    leaves = jax.tree.leaves(first)
    with placed(Placement(placement().in_float64().devices[:1])), float64():
        compiled = executable(function, first, (np.empty(size),) * len(arrays))
        for start in range(0, rows.size, size):
            block = [each.take(np.arange(start, start + size), mode="clip") for each in columns]
            found[start : start + size] = np.asarray(compiled(*leaves, *block))[: rows.size - start]
    return found.reshape(rows.shape)
