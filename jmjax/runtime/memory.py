"""How much more memory this process may take, and refusing work that needs more than that."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from jmjax.errors import JmjaxError, ModelError

GIB = 2**30
# Less than this is not worth asking the system about.
SLIGHT = 2**26
VARIABLE = "JMJAX_MEMORY_GIB"
FEWER_SUBJECTS = "Use fewer subjects or terms, or share the subjects among several machines."
SYSTEM = Path("/")
# For each version of control groups: its folder, its files for the limit and the use, and its file cache.
_GROUPS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", "file"),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache"),
}


def require(size: float, work: str, remedy: str, error: type[JmjaxError] = ModelError) -> None:
    """`size` is in bytes, beyond what the process holds already."""
    if size < SLIGHT:
        return
    left, limit = available()
    if size > left:
        raise error(
            f"{work} needs about {_written(size)} more memory, and {limit} leaves {_written(left)}. {remedy}"
        )


def _written(size: float) -> str:
    return f"{max(size, 0) / GIB:,.{1 if size >= 10 * GIB else 2}f} GiB"


def available() -> tuple[float, str]:
    """In bytes, with what sets that limit."""
    own = _numbers(SYSTEM / "proc/self/status")
    if stated := os.environ.get(VARIABLE):
        with contextlib.suppress(ValueError):
            if float(stated) > 0:
                return float(stated) * GIB - 1024 * own.get("VmRSS", 0), f"{VARIABLE}={stated}"
        raise ModelError(f"{VARIABLE} must be a number above 0; got {stated!r}.")
    limits = [
        (_on_machine(), "this machine"),
        *((left, "the job's or container's limit") for left in _in_groups()),
    ]
    if sys.platform == "linux":
        import resource

        for kind, used, name in (
            (resource.RLIMIT_AS, "VmSize", "-v"),
            (resource.RLIMIT_DATA, "VmData", "-d"),
        ):
            if (most := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                limits.append((most - 1024 * own.get(used, 0), f"ulimit {name}"))
    return min(limits)


def _on_machine() -> float:
    found = _numbers(SYSTEM / "proc/meminfo")
    if "MemAvailable" in found:
        return 1024 * (found["MemAvailable"] + found.get("SwapFree", 0))
    with contextlib.suppress(AttributeError, OSError, ValueError):
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return float("inf")


def _in_groups() -> Iterator[int]:
    """What the process's control group leaves, and each one above it."""
    for line in _lines(SYSTEM / "proc/self/cgroup"):
        _, controllers, place = line.split(":", 2)
        for root, limit, use, cache in (_GROUPS[name] for name in controllers.split(",") if name in _GROUPS):
            own = Path(place.lstrip("/"))
            for folder in (SYSTEM / root / each for each in (own, *own.parents)):
                most, used = ("".join(_lines(folder / name)) for name in (limit, use))
                if most.isdecimal() and used.isdecimal():
                    held = _numbers(folder / "memory.stat")
                    yield int(most) - int(used) + held.get(cache, 0) - held.get("shmem", 0)


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text(errors="replace").splitlines()
    except OSError:
        return []


def _numbers(path: Path) -> dict[str, int]:
    rows = (line.replace(":", " ").split() for line in _lines(path))
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}
