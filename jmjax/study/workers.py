"""Running one task for many indices, on every core or in batches on an accelerator.

A small fit spends much of its time in Python, so threads would queue for the GIL, and JAX cannot be forked.
loky's workers are fresh processes that never import the user's script, so it needs no `__main__` guard.
"""

from __future__ import annotations

import functools
import gc
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import jax

from jmjax.errors import JmjaxError, ModelError
from jmjax.runtime import threads
from jmjax.runtime.devices import accelerated, local_devices, using
from jmjax.runtime.lockstep import in_lockstep
from jmjax.spec.parts import check_whole
from jmjax.spec.registry import REGISTERED

Outcome = TypeVar("Outcome")

MAX_WORKERS = 1_024
# About what a worker takes to import and trace. By default each must have more work than this.
START_SECONDS = 4.0
# A first call that takes longer than this is not just compiling.
COMPILE_SECONDS = 30.0
# With this many calls for each core, even the quickest fits are worth a worker.
PLENTY = 200
MESSAGE_SECONDS = 0.2
ONE_CORE = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "PJRT_NPROC"), "1")
_task: Any = None


def check_workers(workers: Any, devices: Any = None) -> None:
    several = workers is not None and check_whole("workers", workers, 1, MAX_WORKERS) > 1
    if several and devices is not None and accelerated():
        raise ModelError("Worker processes run on the CPU. Leave out workers, or devices.")


def for_replicates(devices: Any, batched: bool | None = None) -> AbstractContextManager[None]:
    """Unless asked otherwise they use the cores, since a small fit would leave a GPU waiting for Python."""
    return using("cpu" if devices is None and batched is None and local_devices("cpu") else None)


def run_each(
    task: Callable[[int], Outcome],
    indices: Sequence[int],
    workers: int | None = None,
    batched: bool | None = None,
) -> Iterator[Outcome]:
    """`task(index)` for each index, in order. Only a few results are held at once.

    The task must be picklable, as closures are here. By default, workers start only for enough work on a CPU.
    On an accelerator, of which each process would claim the whole memory, the calls are batched instead.
    Workers that are asked for there keep to the CPU.
    """
    check_workers(workers)
    if not isinstance(batched, bool | None):
        raise ModelError(f"batched must be true or false; got {batched!r}.")
    alone, on_cpu = workers in (None, 1), not accelerated()
    if batched and not alone:
        raise ModelError("Batched replicates run in one process. Leave out workers, or batched.")
    if batched or (batched is None and alone and not on_cpu):
        return in_lockstep(task, indices)
    if not (alone or on_cpu):
        task = functools.partial(_on_cpu, task)
    most = workers or (threads.cores() if on_cpu else 1)
    if most > 1 and len(indices) >= PLENTY * most:
        return _on_workers(task, indices[1:], most, meanwhile=indices[:1])
    return _here_first(task, indices, most, chosen=workers is not None)


def _on_cpu(task: Callable[[int], Outcome], index: int) -> Outcome:
    with using("cpu"):
        return task(index)


def _here_first(
    task: Callable[[int], Outcome], indices: Sequence[int], most: int, chosen: bool
) -> Iterator[Outcome]:
    """Time the first calls in this process, which also fills the compile cache."""
    quickest = float("inf")
    for done, index in enumerate(indices, 1):
        start = time.monotonic()
        outcome = task(index)
        quickest = min(quickest, time.monotonic() - start)
        yield outcome
        left = len(indices) - done
        timed = done > 1 or quickest > COMPILE_SECONDS
        count = min(most, left, most if chosen else int(timed * left * quickest / START_SECONDS))
        if count > 1:
            yield from _on_workers(task, indices[done:], count)
            return


def _on_workers(
    task: Callable[[int], Outcome], indices: Sequence[int], count: int, meanwhile: Sequence[int] = ()
) -> Iterator[Outcome]:
    """`meanwhile` comes first, and is done here while the workers start, which fills the compile cache."""
    from loky import BrokenProcessPool, ProcessPoolExecutor

    pool = ProcessPoolExecutor(
        count,
        initializer=_start,
        initargs=(os.getpid(), task, REGISTERED),
        env=ONE_CORE | {"JAX_PLATFORMS": "cpu"},
    )
    waiting, sent, together = deque[Any](), 0, 1
    try:
        # The first message starts the workers.
        pool.submit(_call, ())
        yield from map(task, meanwhile)
        while waiting or sent < len(indices):
            # Enough are under way that one slow call does not leave the other workers idle.
            while len(waiting) < 16 * count and sent < len(indices):
                waiting.append(pool.submit(_call, indices[sent : sent + together]))
                sent += together
            outcomes, seconds = waiting.popleft().result()
            yield from outcomes
            wanted = int(MESSAGE_SECONDS * len(outcomes) / max(seconds, 1e-6))
            together = max(min(wanted, 2 * len(outcomes), (len(indices) - sent) // (4 * count)), 1)
    except BrokenProcessPool as error:
        raise JmjaxError("A worker process died, perhaps for lack of memory. Use fewer workers.") from error
    finally:
        pool.shutdown(kill_workers=True)


def _start(parent: int, task: Callable[[int], Any], registered: dict[str, Any]) -> None:
    global _task
    # Ctrl-C reaches the whole process group, and it is for the parent to answer.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_follow, args=(os.getppid() if os.name == "nt" else parent,), daemon=True).start()
    threads.keep_to_one_core()
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    _task = task
    REGISTERED.update(registered)
    # The imported modules live to the end, and need not be searched for garbage. Nor need a trace, so often.
    gc.freeze()
    gc.set_threshold(20_000)


def _follow(parent: int) -> None:
    """A parent that is killed cannot end its workers."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _call(indices: Sequence[int]) -> tuple[list[Any], float]:
    start = time.monotonic()
    return [_task(index) for index in indices], time.monotonic() - start
