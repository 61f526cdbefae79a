"""Traced programs, kept beside their machine code so that a later process need not trace them again.

JAX looks up machine code by the program, and tracing that takes several times as long as loading the code.
A program is looked up here by all that went into it: the function, the static parts and shapes of its
arguments, JAX's settings, and what is installed. One that holds a user's own code is always traced.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import pickle
import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax._src.lru_cache import LRUCache
from jax.extend.mlir import ir

from jmjax.runtime.installation import INSTALLED, LIBRARIES

KNOWN_PACKAGES = ("jmjax", *LIBRARIES, "builtins", "copyreg", "functools")
# A study's workers have their own, and they are of no account to a program.
RUNNING_SETTINGS = ("jax_platforms", "jax_cpu_enable_async_dispatch")


class _OfKnownCode(pickle.Pickler):
    """Pickle writes only the name of a class or function, which says what it does only if it is known."""

    def reducer_override(self, value: Any) -> Any:
        module = getattr(value, "__module__", None) or type(value).__module__
        if module.partition(".")[0] not in KNOWN_PACKAGES:
            raise pickle.PicklingError(f"The code of {module} may change.")
        if isinstance(value, jax.tree_util.PyTreeDef):
            # As a tree of its leaves' places, since Equinox's nodes hold a marker that cannot be copied.
            return jax.tree.structure, (value.unflatten(range(value.num_leaves)),)
        return NotImplemented


def _written(value: Any) -> bytes | None:
    pickler = _OfKnownCode(written := io.BytesIO())
    # Or equal values would differ by which of their parts are one object.
    pickler.fast = True
    try:
        pickler.dump(value)
    except (pickle.PicklingError, AttributeError, TypeError, ValueError):
        return None
    return written.getvalue()


def name_of(*inputs: Any) -> str | None:
    """For the program that is traced from these, under JAX's present settings."""
    settings = [each for each in jax.config.values.items() if each[0] not in RUNNING_SETTINGS]
    written = _written((INSTALLED.digest, repr(settings), inputs))
    return f"trace-{hashlib.sha256(written).hexdigest()}" if written else None


def keep(cache: LRUCache, name: str, lowered: Any) -> None:
    """A program that calls out, to LAPACK or to Python, needs what tracing sets up, and is not kept."""
    lowered.compiler_ir().operation.write_bytecode(buffer := io.BytesIO())
    program, (results, structure) = buffer.getvalue(), jax.tree.flatten(lowered.out_info)
    entry = _written((program, structure, [(own.shape, own.dtype) for own in results]))
    if entry and b"custom_call" not in program and INSTALLED.is_loaded():
        # As in JAX, no fault of the cache may end a call.
        with contextlib.suppress(Exception):
            if pickle.loads(entry)[1] == structure:
                cache.put(name, zlib.compress(entry, 1))


def _read(cache: LRUCache, name: str) -> Any:
    """An entry that fails zlib's checksum makes way for a new one."""
    with contextlib.suppress(Exception):
        try:
            return (entry := cache.get(name)) and pickle.loads(zlib.decompress(entry))
        except zlib.error:
            (cache.path / f"{name}-cache").unlink()
    return None


def recall(cache: LRUCache, name: str, lower: Callable[[Callable[..., Any]], Any]) -> Any | None:
    """What `lower` makes of a blank with the same results, with the kept program in its place."""
    if not (entry := _read(cache, name)):
        return None
    program, structure, shapes = entry
    lowered = lower(lambda *_: structure.unflatten([jnp.zeros(*own) for own in shapes]))
    blank = lowered.compiler_ir()
    kept = ir.Module.parse(program, blank.context)
    # Some settings of JAX pass a program's constants as arguments, which the blank lacks.
    if len({str(own.body.operations[0].attributes["function_type"]) for own in (blank, kept)}) > 1:
        return None
    for operation in list(blank.body):
        operation.erase()
    for operation in list(kept.body):
        blank.body.append(operation)
    return lowered
