"""Keeping NumPy's linear algebra to one thread, where it is many small calls.

Its threads spin while they wait for each other. When other processes want the cores too, a call that takes
milliseconds alone can take a second.
"""

from __future__ import annotations

import functools
from contextlib import AbstractContextManager

from threadpoolctl import ThreadpoolController

from jmjax.runtime.sharing import shared_by_threads

_libraries = functools.cache(ThreadpoolController)


@shared_by_threads
def one_blas_thread() -> AbstractContextManager[object]:
    return _libraries().limit(limits=1, user_api="blas")
