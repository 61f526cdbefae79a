"""Compiling once: for each shape in a process, and across processes through JAX's disk cache."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import platformdirs
from jax._src.lru_cache import LRUCache
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import NamedSharding

from jmjax.runtime import traces
from jmjax.runtime.devices import Placement, carried, placement
from jmjax.runtime.fusing import mark_pieces
from jmjax.runtime.precision import float64, tracing
from jmjax.runtime.sharing import shared_by_threads
from jmjax.runtime.threads import cores

CACHE_VARIABLE = "JMJAX_CACHE_DIR"
MAX_CACHE_BYTES = 2**29
# Tuning for many short loops across subjects. XLA retires options from time to time, so one that it
# does not know is dropped.
CPU_OPTIONS: dict[str, Any] = {
    "xla_cpu_prefer_vector_width": 512,
    # Library fusions cost more to call than these sums take, and in JAX 0.10 they miscompile a matrix
    # product with a broadcast operand.
    "xla_cpu_experimental_ynn_fusion_type": "",
    # Sums are staged by hand; and batches, not loops, are what is spread over the cores.
    "xla_disable_hlo_passes": "tree_reduction_rewriter,cpu-parallel-task-assigner",
    # Where there is a choice (JAX 0.10), the older emitters vectorise better and compile faster.
    **({"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}),
}
# For a function whose `brief` is true. It compiles a quarter sooner; short loops may take twice as long.
BRIEF_OPTIONS: dict[str, Any] = {"xla_backend_optimization_level": 2}
# Making and timing variants of each loop and matrix product slows compiling. Its gain is unmeasured.
GPU_OPTIONS: dict[str, Any] = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
OPTIONS = {"cpu": CPU_OPTIONS, "gpu": GPU_OPTIONS}
_lock, _turns = threading.Lock(), dict[Any, Any]()


def executable(function: Callable[..., Any], *arguments: Any) -> Callable[..., Any]:
    """`function` compiled for arguments like these. It takes their leaves, to spare flattening them.

    An argument that is laid out over a mesh must be so in every call.
    """
    leaves, structure = jax.tree.flatten(arguments)
    shapes = tuple((leaf.shape, leaf.dtype, _over_mesh(leaf)) for leaf in leaves)
    with _lock:
        own, compiled = _entry(function, structure, shapes, placement())
    with own:
        return compiled()


def _over_mesh(leaf: Any) -> NamedSharding | None:
    return sharding if isinstance(sharding := getattr(leaf, "sharding", None), NamedSharding) else None


@contextlib.contextmanager
def compiling_ahead(*calls: tuple[Any, ...]) -> Iterator[None]:
    """Meanwhile, spare cores work on these calls of `executable`. One that fails does so again when made."""
    with ThreadPoolExecutor(thread_name_prefix="jmjax") as pool:
        for call in calls if cores() > 1 else ():
            pool.submit(carried(executable), *call)
        yield


def on_device(tree: Any, sharding: NamedSharding | None = None) -> list[Any]:
    """The leaves of arguments that an executable takes again and again."""
    with float64():
        return jax.device_put(jax.tree.leaves(tree), sharding)


@functools.lru_cache(maxsize=64)
def _entry(*key: Any) -> tuple[threading.Lock, Callable[[], Callable[..., Any]]]:
    return threading.Lock(), functools.cache(functools.partial(_compile, *key))


def _compile(
    function: Callable[..., Any], structure: Any, shapes: tuple[Any, ...], where: Placement
) -> Callable[..., Any]:
    def lower(body: Callable[..., Any] = function) -> Any:
        def on_leaves(*leaves: Any) -> Any:
            return body(*structure.unflatten(leaves))

        return jax.jit(on_leaves, keep_unused=not where.accelerated).lower(
            *(jax.ShapeDtypeStruct(s, kind, sharding=at) for s, kind, at in shapes)
        )

    with tracing([kind for _, kind, _ in shapes]), _disk_cache():
        if where.accelerated:
            return _in_turn(_with_options(lower(), where), where.devices[0])
        brief = getattr(function, "brief", False) and not jax.config.values["jax_disable_most_optimizations"]
        lowered = _in_pieces(lower, function, structure, shapes, where.precision)
        try:
            return _with_options(lowered, where, **BRIEF_OPTIONS if brief else {})
        except jax.errors.JaxRuntimeError:
            # Another version of XLA may be unable to put some operation in a piece.
            return _with_options(lower(), where)


def _in_pieces(lower: Callable[..., Any], *inputs: Any) -> Any:
    """The program for a CPU. It is from the cache, if a process has traced it from the same inputs."""
    cache = _trace_cache()
    name = cache and traces.name_of(*inputs)
    if cache and name and (lowered := traces.recall(cache, name, lower)):
        return lowered
    mark_pieces((lowered := lower()).compiler_ir())
    if cache and name:
        traces.keep(cache, name, lowered)
    return lowered


def _trace_cache() -> LRUCache | None:
    """JAX's cache, if it is the one in jmjax's folder."""
    folder = jax.config.values["jax_compilation_cache_dir"]
    return LRUCache(folder, max_size=MAX_CACHE_BYTES) if folder and folder == cache_folder() else None


def _in_turn(compiled: Callable[..., Any], device: Any) -> Callable[..., Any]:
    """Calls from several threads would each take their own memory, and could cross on their way to a sum."""
    turn = _turns.setdefault(device, threading.Lock())

    def call(*leaves: Any) -> Any:
        with turn:
            return compiled(*leaves)

    return call


def _with_options(lowered: Any, where: Placement, **more: Any) -> Callable[..., Any]:
    options = OPTIONS.get(where.devices[0].platform, {}) | more
    while True:
        try:
            return lowered.compile(options)
        except jax.errors.JaxRuntimeError as error:
            retired = [name for name in options if name in str(error)]
            if not retired:
                raise
            del options[retired[0]]


@shared_by_threads
@contextlib.contextmanager
def _disk_cache() -> Iterator[None]:
    """Point JAX's cache at jmjax's folder while anything compiles, unless the user has set up their own.

    It holds programs only: data reach a kernel as arguments.
    """
    settings = _cache_settings()
    before = {name: jax.config.values[name] for name in settings}
    _configure(settings)
    try:
        yield
    finally:
        _configure(before)


def cache_folder() -> str | None:
    folder = os.environ.get(CACHE_VARIABLE, platformdirs.user_cache_dir("jmjax"))
    return folder if folder and _usable(Path(folder)) else None


def _cache_settings() -> dict[str, Any]:
    if jax.config.values["jax_compilation_cache_dir"] or not (folder := cache_folder()):
        return {}
    return {
        "jax_compilation_cache_dir": folder,
        "jax_compilation_cache_max_size": MAX_CACHE_BYTES,
        "jax_persistent_cache_min_compile_time_secs": 0.0,
    }


def _configure(settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    if settings:
        compilation_cache.reset_cache()


def _usable(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder.is_dir() and os.access(folder, os.W_OK)
