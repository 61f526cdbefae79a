"""Many calls of one compiled function: spread over the cores, or in batches with other replicates."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jmjax.runtime.compilation import executable, on_device
from jmjax.runtime.devices import Placement, placed, placement
from jmjax.runtime.packing import Form, Packed, over_rows
from jmjax.runtime.precision import float64, rounded
from jmjax.runtime.threads import map_on_cores, map_on_devices

BATCH = 32
# A batch is narrower if its arguments would hold more numbers than this.
BATCH_NUMBERS = 2**22
# A replicate in lockstep sets `ask`, which takes its calls and returns their results.
this_thread = threading.local()

# The forms of what is summed and of what is kept for each row, then all their numbers. One flat array, since
# each that leaves the device has a cost of its own.
Returned = tuple[Form, Form, Any]


def is_in_lockstep() -> bool:
    return hasattr(this_thread, "ask")


class Common:
    """An argument that is large, and the same for many cohorts. A batch has one copy."""

    def __init__(self, tree: Any) -> None:
        self.tree, self._copies = rounded(tree), dict[Any, list[Any]]()

    def leaves(self, sharding: Any = None) -> list[Any]:
        if (key := sharding or placement().devices[0]) not in self._copies:
            self._copies[key] = on_device(self.tree, sharding)
        return self._copies[key]


class Call(NamedTuple):
    """Of `over_rows`, for some rows of its stacks."""

    function: Callable[..., Any]
    common: Common
    own: tuple[Packed, ...]
    stacks: tuple[Packed, ...]
    rows: range
    where: Placement

    @property
    def kind(self) -> tuple[Any, ...]:
        own, stacks = (tuple(packed.form for packed in each) for each in (self.own, self.stacks))
        return self.function, self.common, own, stacks, len(self.stacks[0].numbers), self.where

    @property
    def arguments(self) -> list[Any]:
        limits = _limits(self.rows, self.where.devices[0])
        return [limits, *(packed.numbers for packed in (*self.own, *self.stacks))]


@functools.cache
def _limits(rows: range, device: Any) -> Any:
    return on_device(np.array([rows.start, rows.stop], np.int32))[0]


def make_calls(
    calls: Sequence[Call], before: Callable[[int], None], after: Callable[[int, Returned], None], alone: bool
) -> float:
    """The seconds that they took in all, on all cores or this one `alone`.

    `before` is told how many have been started. `after` is handed the results in order, as they come.
    """
    if is_in_lockstep():
        before(0)
        for index, result in enumerate(this_thread.ask(calls)):
            after(index, result)
        return np.inf
    early, turn, handed = dict[int, Returned](), threading.Lock(), 0

    def make(index: int) -> float:
        nonlocal handed
        before(index)
        call, start = calls[index], time.perf_counter()
        summed, kept, numbers = _compiled(*call.kind, 0)(*call.common.leaves(), *call.arguments)
        early[index] = summed, kept, np.asarray(numbers, float)
        seconds = time.perf_counter() - start
        with turn:
            while handed in early:
                after(handed, early.pop(handed))
                handed += 1
        return seconds

    return sum(map_on_cores(make, range(len(calls)), alone))


def make_in_batches(calls: Sequence[Call]) -> list[Returned]:
    """A batch's width follows from the shapes alone, so no result depends on which calls go beside it."""
    by_place: dict[Placement, dict[Any, list[int]]] = {}
    for index, call in enumerate(calls):
        by_place.setdefault(call.where, {}).setdefault(call.kind, []).append(index)
    results: dict[int, Returned] = {}

    def make(where: Placement) -> None:
        with placed(where), float64():
            for indices in by_place[where].values():
                results.update(zip(indices, _in_batches([calls[k] for k in indices]), strict=True))

    map_on_devices(make, list(by_place))
    return [results[index] for index in range(len(calls))]


def _in_batches(calls: list[Call]) -> list[Returned]:
    first, results = calls[0], []
    width = min(max(BATCH_NUMBERS // sum(array.size for array in first.arguments), 1), BATCH)
    for chosen in (calls[k : k + width] for k in range(0, len(calls), width)):
        padded = chosen + chosen[-1:] * (width - len(chosen))
        arguments = [array for call in padded for array in call.arguments]
        summed, kept, numbers = _compiled(*first.kind, width)(*first.common.leaves(), *arguments)
        results += [(summed, kept, own) for own in np.asarray(numbers, float)[: len(chosen)]]
    return results


@dataclass(frozen=True)
class _OnPacked:
    function: Callable[..., Any]
    batched: bool

    @property
    def brief(self) -> bool:
        return getattr(self.function, "brief", False)

    def __call__(self, common: Any, calls: list[Any]) -> Returned:
        def one(limits: Any, own: list[Packed], stacks: list[Packed]) -> Returned:
            total, rows = over_rows(self.function, common, own, stacks, limits)
            return total.form, rows.form, jnp.concatenate([total.numbers, rows.numbers], axis=None)

        if self.batched:
            return jax.vmap(one)(*jax.tree.map(lambda *leaves: jnp.stack(leaves), *calls))
        return one(*calls[0])


@functools.lru_cache(maxsize=64)
def _compiled(
    function: Callable[..., Any],
    common: Common,
    own: tuple[Form, ...],
    stacks: tuple[Form, ...],
    height: int,
    where: Placement,
    width: int,
) -> Any:
    """For a batch of `width` calls, or with 0 for a lone one."""

    def like(forms: tuple[Form, ...], *rows: int) -> list[Packed]:
        return [Packed(form, jax.ShapeDtypeStruct((*rows, form.ends[-1]), form.real)) for form in forms]

    arguments = np.zeros(2, np.int32), like(own), like(stacks, height)
    return executable(_OnPacked(function, width > 0), common.tree, [arguments] * max(width, 1))
