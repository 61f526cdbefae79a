"""Keeping NumPy's linear algebra to one thread, where it is many small calls.

Its threads spin while they wait for each other. When other processes want the cores too, a call that takes
milliseconds alone can take a second.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator

from threadpoolctl import ThreadpoolController

_libraries = functools.cache(ThreadpoolController)
# The limit is the whole process's, so the last thread to leave lifts it.
_lock, _users, _limit = threading.Lock(), 0, contextlib.ExitStack()


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    global _users
    with _lock:
        if not _users:
            _limit.enter_context(_libraries().limit(limits=1, user_api="blas"))
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _limit.close()
