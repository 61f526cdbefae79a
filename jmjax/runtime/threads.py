"""Spreading calls of a compiled function over the cores. XLA releases the GIL while it runs."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from jmjax.runtime.devices import Placement, carried, placed, placement
from jmjax.runtime.precision import float64

Item = TypeVar("Item")
Result = TypeVar("Result")
MOST_DEVICES = 16
_one_core = False


def keep_to_one_core() -> None:
    """For a worker process, whose siblings have the other cores."""
    global _one_core
    _one_core = True


def cores() -> int:
    if _one_core:
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, because a fork has none of its parent's threads."""
    return ThreadPoolExecutor((os.cpu_count() or 1) + MOST_DEVICES, thread_name_prefix="jmjax")


def map_on_cores(
    function: Callable[[Item], Result], items: Sequence[Item], alone: bool = False
) -> list[Result]:
    """Results in order, so that sums do not depend on the number of cores."""
    return _map(function, items, [placement()] * (1 if alone else cores()))


def map_on_devices(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """As `map_on_cores`, but each item sees one device, and all cores do the host's share of the work."""
    places = placement().each()
    return _map(function, items, places * -(-cores() // len(places)))


def _map(function: Callable[[Item], Result], items: Sequence[Item], places: list[Placement]) -> list[Result]:
    """With a thread for each place, since a loop on a device holds the thread that started it."""
    results: dict[int, Result] = {}
    waiting = list(range(len(items)))
    queue = iter(waiting)

    def work() -> None:
        try:
            with float64():
                while (index := next(queue, None)) is not None:
                    results[index] = function(items[index])
        except BaseException:
            # Stops the other workers too, so that an interrupt is prompt.
            waiting.clear()
            raise

    helpers = [_pool(os.getpid()).submit(carried(work, where)) for where in places[1 : len(items)]]
    with placed(places[0]) if places[0] is not placement() else contextlib.nullcontext():
        work()
    for helper in helpers:
        # One that has not begun has nothing left to do, and may be queued behind this very thread.
        if not helper.cancel():
            helper.result()
    return [results[index] for index in range(len(items))]
