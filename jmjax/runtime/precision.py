"""The precision of arithmetic, scoped to jmjax's own calls so that no global JAX setting changes.

Under `precision="float32"`, a likelihood's arguments are rounded as they are packed, and a function that is
given them is traced without float64. All else stays as it is.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np

from jmjax.errors import ModelError
from jmjax.runtime.devices import placement


def float64() -> AbstractContextManager[Any]:
    """Threads do not inherit this: each worker enters it too."""
    return jax.enable_x64(True)


def real() -> np.dtype[Any]:
    """The type of number that the call under way has asked for."""
    return np.dtype(placement().precision)


def rounded(tree: Any) -> Any:
    """The same arrays, with real numbers in that type."""
    return jax.tree.map(lambda leaf: leaf.astype(real(), copy=False) if leaf.dtype == float else leaf, tree)


@contextlib.contextmanager
def tracing(arguments: Iterable[Any]) -> Iterator[None]:
    """For a function whose arguments have these types."""
    if np.dtype(np.float32) not in arguments:
        with float64():
            yield
        return
    # A GPU would keep 3 digits in a matrix product, and a TPU 2, even where it only picks coefficients.
    with jax.enable_x64(False), jax.default_matmul_precision("highest"):
        yield


def refuse_float32(what: str, why: str) -> None:
    if real() == np.float32:
        raise ModelError(f"{what} does not take precision='float32': {why}. Use precision='float64'.")


def require_float64() -> None:
    if not jax.enable_x64.value:
        raise RuntimeError(
            "A bound model needs float64. Call jax.config.update('jax_enable_x64', True), or use it (and any "
            "jit, grad or vmap around it) inside `with jax.enable_x64(True):`."
        )
