"""Work on long arrays in blocks, which stay in cache, leave no large temporaries and share the cores."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
from jaxtyping import Int

from jmjax.kernels.arrays import Array
from jmjax.runtime.threads import map_on_cores

Result = TypeVar("Result")

# Numbers in a block. With fewer, threads would spend their time waiting for the interpreter.
BLOCK = 2**18


def in_blocks(function: Callable[[slice], Result], count: int, size: int = BLOCK) -> list[Result]:
    """Of each run of `size` rows. There is always one."""
    if count <= size:
        return [function(slice(0, count))]
    return map_on_cores(function, [slice(k, min(k + size, count)) for k in range(0, count, size)])


def by_rows(function: Callable[[slice], Array], count: int) -> Array:
    """Its results for all the rows, which run along the last axis."""
    if count <= BLOCK:
        return function(slice(0, count))
    like = function(slice(0, 1))
    whole = np.empty((*like.shape[:-1], count), like.dtype)

    def fill(rows: slice) -> None:
        whole[..., rows] = function(rows)

    in_blocks(fill, count)
    return whole


def take(values: Array, rows: Int[Array, " row"] | None) -> Array:
    """A copy of those rows, or of all."""
    if rows is None:
        return by_rows(lambda part: values[part].copy(), len(values))
    return by_rows(lambda part: values.take(rows[part]), len(rows))


def lexsort(keys: Sequence[Array]) -> Int[Array, " row"]:
    """As NumPy's, but a key is read only for the rows on which the later ones tie."""
    order = np.arange(len(keys[0]))
    if len(order) < 1000:
        return np.lexsort(keys)
    tied, run = order.copy(), np.zeros(len(order), int)
    for key in reversed(keys):
        values = key[order[tied]]
        if not ((values[1:] != values[:-1]) & (run[1:] == run[:-1])).any():
            continue
        within = np.lexsort((values, run))
        order[tied], values = order[tied][within], values[within]
        # NaN sorts last, and ties with itself.
        same = (run[1:] == run[:-1]) & ((values[1:] == values[:-1]) | np.isnan(values[:-1]))
        still = np.append(same, False) | np.append(False, same)
        tied, run = tied[still], np.append(0, np.cumsum(~same))[still]
    return order
