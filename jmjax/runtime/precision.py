"""float64, scoped to jmjax's own calls so that no global JAX setting changes."""

from contextlib import AbstractContextManager
from typing import Any

import jax


def float64() -> AbstractContextManager[Any]:
    """Threads do not inherit this: each worker enters it too."""
    return jax.enable_x64(True)


def require_float64() -> None:
    if not jax.enable_x64.value:
        raise RuntimeError(
            "A bound model needs float64. Call jax.config.update('jax_enable_x64', True), or use it (and any "
            "jit, grad or vmap around it) inside `with jax.enable_x64(True):`."
        )
