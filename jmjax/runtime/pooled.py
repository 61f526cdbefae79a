"""Statistics of a column that a job's processes hold between them. With one process, they are NumPy's."""

from __future__ import annotations

from typing import Any

import numpy as np

from jmjax.runtime import collectives

_SIGN = np.uint64(2**63)


def mean(x: Any) -> Any:
    """Along the first axis."""
    total, count = collectives.total((x.sum(0), len(x)))
    return total / count


def std(x: Any, ddof: int = 0) -> float:
    squares, count = collectives.total((((x - mean(x)) ** 2).sum(), len(x)))
    return np.sqrt(squares / (count - ddof))


def extent(x: Any) -> tuple[float, float]:
    return collectives.least(x), collectives.greatest(x)


def distinct(x: Any, most: int | None = None) -> Any:
    """In rising order. Each process gives only its `most` smallest."""
    return np.unique(collectives.joined(np.unique(x)[:most]))


def triangle(rows: Any) -> Any:
    """R of the rows' QR factorisation."""
    own = np.linalg.qr(rows, mode="r")
    return np.linalg.qr(np.vstack(collectives.gather(own)), mode="r") if collectives.is_shared() else own


def quantile(x: Any, levels: Any) -> Any:
    """Exact, in a few short messages however long the column is."""
    if not collectives.is_shared():
        return np.quantile(x, levels)
    last = collectives.total(len(x)) - 1
    places = last * np.asarray(levels, float)
    below = np.floor(places).astype(int)
    pairs = _order_statistics(x, np.append(below, np.minimum(below + 1, last))).reshape(2, -1).T
    return np.array([np.quantile(pair, share) for pair, share in zip(pairs, places - below, strict=True)])


def _order_statistics(x: Any, ranks: Any) -> Any:
    """Found a byte at a time, among whole numbers that sort as the floats do."""
    bits = (np.asarray(x, float) + 0.0).view(np.uint64)
    keys, found = np.sort(np.where(bits >= _SIGN, ~bits, bits | _SIGN)), np.zeros(len(ranks), np.uint64)
    for shift in range(56, -1, -8):
        candidates = found[:, None] + (np.arange(256, dtype=np.uint64) << np.uint64(shift))
        smaller = collectives.total(np.searchsorted(keys, candidates))
        found = candidates[np.arange(len(ranks)), (smaller <= ranks[:, None]).sum(1) - 1]
    return np.where(found >= _SIGN, found ^ _SIGN, ~found).view(float)


def places(keys: Any, first: Any) -> Any:
    """Each column's place among all processes' in `np.lexsort` order, with those flagged `first` ahead."""
    count, main = collectives.processes(), keys[-1]
    sample = np.sort(collectives.joined(np.sort(main)[:: max(len(main) // 256, 1)]))
    owner = np.searchsorted(sample[len(sample) * np.arange(1, count) // count], main)

    def among_all(own: Any) -> Any:
        later = own[-1].astype(int)
        sizes = np.array(collectives.gather(np.bincount(later, minlength=2))).T
        starts = (sizes.cumsum().reshape(2, -1) - sizes)[:, collectives.rank()]
        return np.lexsort(own).argsort() + (starts - [0, sizes[0, collectives.rank()]])[later]

    return collectives.ask_owners(owner, np.vstack([keys, ~first]), among_all)
