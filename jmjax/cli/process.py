"""The life of the command's process: how it starts quickly, is interrupted and ends."""

from __future__ import annotations

import atexit
import gc
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# New objects before the first search for garbage, about as many as the imports make, and before later ones.
FIRST_SEARCH, LATER_SEARCHES = 1_000_000, 100_000


@contextmanager
def short_lived() -> Iterator[None]:
    """Spare a command the upkeep of what it imports, which would take a quarter of a small fit's time.

    Those objects live to the end. They are never searched for garbage, nor taken apart after a success.
    """
    status: object = None

    def keep_imports(*_: object) -> None:
        gc.freeze()
        gc.set_threshold(LATER_SEARCHES)
        gc.callbacks.remove(keep_imports)

    def leave() -> None:
        if status == 0:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(0)

    gc.set_threshold(FIRST_SEARCH)
    gc.callbacks.append(keep_imports)
    # Registered first, it runs after those of JAX, of a cluster and of a study's workers.
    atexit.register(leave)
    try:
        yield
    except SystemExit as end:
        status = end.code
        raise
    finally:
        gc.freeze()


def exit_on_interrupt() -> None:
    """Make Ctrl-C end the process.

    A KeyboardInterrupt is not enough: JAX's garbage-collection callback swallows it, an extension that is
    being imported turns it into another error, and Python would wait for the worker threads.
    """

    def leave(*_: object) -> None:
        os.write(2, b"\nInterrupted.\n")
        os._exit(128 + signal.SIGINT)

    signal.signal(signal.SIGINT, leave)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Ignore Ctrl-C during a short step that must not stop halfway."""
    previous = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
