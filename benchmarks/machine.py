"""The hardware and the versions that a run's figures belong to."""

import os
import platform
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.report import ABSENT
from jmjax.runtime.threads import cores


def describe(bench: Bench, peers: Mapping[str, str | None]) -> dict[str, str]:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    libraries = ", ".join(f"{name} {version(name)}" for name in ("jmjax", "jax", "numpy", "pandas"))
    return {
        "Hardware": f"{_processor()}, {cores()} of {os.cpu_count()} cores, {memory:.0f} GiB",
        "System": f"{platform.system()} {platform.machine()}, load {os.getloadavg()[0]:.2f} at the start",
        "Python": f"{platform.python_version()}, {libraries}",
        "Peers": ", ".join(f"{name} {found or ABSENT}" for name, found in peers.items()),
        "Times": f"wall clock; the median of {bench.repeats} unless a section says otherwise",
    }


def _processor() -> str:
    listing = Path("/proc/cpuinfo")
    lines = listing.read_text().splitlines() if listing.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or "unknown processor")
