"""A setting of the whole process, held for as long as any thread needs it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any


def shared_by_threads(setting: Callable[[], AbstractContextManager[Any]]) -> Callable[[], Any]:
    """The first user to come enters `setting`, and the last to go leaves it."""
    lock, users, held = threading.Lock(), 0, contextlib.ExitStack()

    @contextlib.contextmanager
    def use() -> Iterator[None]:
        nonlocal users
        with lock:
            if not users:
                held.enter_context(setting())
            users += 1
        try:
            yield
        finally:
            with lock:
                users -= 1
                if not users:
                    held.close()

    return use
