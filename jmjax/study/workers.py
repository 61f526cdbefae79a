"""Running one task for many indices, on every core.

A small fit spends much of its time in Python, so threads would queue for the GIL, and JAX cannot be forked.
loky's workers are fresh processes that never import the user's script, so it needs no `__main__` guard.
"""

import gc
import itertools
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax

from jmjax.errors import JmjaxError
from jmjax.runtime import threads
from jmjax.spec.parts import check_whole

Outcome = TypeVar("Outcome")

MAX_WORKERS = 1_024
# About what a worker takes to import and trace. By default each must have more work than this.
START_SECONDS = 4.0
# A first call that takes longer than this is not just compiling.
COMPILE_SECONDS = 30.0
MESSAGE_SECONDS = 0.2
ONE_CORE = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "PJRT_NPROC"), "1")
_task: Any = None


def run_each(
    task: Callable[[int], Outcome], indices: Sequence[int], workers: int | None = None
) -> Iterator[Outcome]:
    """`task(index)` for each index, in order. Only a few results are held at once.

    The task must be picklable, as closures are here. The first call is made in this process, which raises a
    wrong option at once and fills the compile cache. By default, workers start only for enough work on a CPU.
    """
    if workers is not None:
        check_whole("workers", workers, 1, MAX_WORKERS)
    return _run(task, indices, workers)


def _run(task: Callable[[int], Outcome], indices: Sequence[int], workers: int | None) -> Iterator[Outcome]:
    quickest = float("inf")
    for done, index in enumerate(indices, 1):
        start = time.monotonic()
        outcome = task(index)
        quickest = min(quickest, time.monotonic() - start)
        yield outcome
        left = len(indices) - done
        timed = done > 1 or quickest > COMPILE_SECONDS
        count = min(workers or (_worthwhile(left * quickest) if timed else 1), left)
        if count > 1:
            together = max(min(int(MESSAGE_SECONDS / max(quickest, 1e-6)), left // (4 * count)), 1)
            yield from _on_workers(task, indices[done:], count, together)
            return


def _worthwhile(seconds: float) -> int:
    """Each process would claim an accelerator's whole memory."""
    return min(threads.cores(), int(seconds / START_SECONDS)) if jax.default_backend() == "cpu" else 1


def _on_workers(
    task: Callable[[int], Outcome], indices: Sequence[int], count: int, together: int
) -> Iterator[Outcome]:
    from loky import BrokenProcessPool, ProcessPoolExecutor

    pool = ProcessPoolExecutor(count, initializer=_start, initargs=(os.getpid(), task), env=ONE_CORE)
    submitted = (pool.submit(_call, indices[k : k + together]) for k in range(0, len(indices), together))
    try:
        # Enough are under way that one slow call does not leave the other workers idle.
        waiting = deque(itertools.islice(submitted, 16 * count))
        while waiting:
            yield from waiting.popleft().result()
            waiting.extend(itertools.islice(submitted, 1))
    except BrokenProcessPool as error:
        raise JmjaxError("A worker process died, perhaps for lack of memory. Use fewer workers.") from error
    finally:
        pool.shutdown(kill_workers=True)


def _start(parent: int, task: Callable[[int], Any]) -> None:
    global _task
    # Ctrl-C reaches the whole process group, and it is for the parent to answer.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_follow, args=(os.getppid() if os.name == "nt" else parent,), daemon=True).start()
    threads.keep_to_one_core()
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    _task = task
    # The imported modules live to the end, and need not be searched for garbage.
    gc.freeze()


def _follow(parent: int) -> None:
    """A parent that is killed cannot end its workers."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _call(indices: Sequence[int]) -> list[Any]:
    return [_task(index) for index in indices]
