"""`jmjax doctor`: what this installation will run on, and whether a small fit comes out right there."""

from __future__ import annotations

import os
import platform
import time
from collections import Counter
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

from jmjax.errors import JmjaxError
from jmjax.model import JointModel
from jmjax.runtime.compilation import CACHE_VARIABLE, MAX_CACHE_BYTES, cache_folder, executable
from jmjax.runtime.devices import local_devices, placement, using
from jmjax.runtime.precision import float64
from jmjax.runtime.threads import cores
from jmjax.spec.markers import Marker

LIBRARIES = ("jmjax", "jax", "jaxlib", "numpy", "pandas")
# In standard errors.
TOLERANCE = 0.05


def findings(devices: Any = None) -> Iterator[tuple[str, str]]:
    """Each as soon as it is known, so that what comes before a failure is seen."""
    libraries = ", ".join(f"{name} {version(name)}" for name in LIBRARIES)
    yield "Versions", f"{libraries}, Python {platform.python_version()}"
    yield "System", f"{platform.system()} {platform.machine()}, {cores()} of {os.cpu_count()} cores"
    yield "Compile cache", _cache()
    if not (found := local_devices()):
        raise JmjaxError("JAX cannot start on any device. Check JAX_PLATFORMS and the accelerator's driver.")
    yield "Devices", ", ".join(f"{count} x {kind}" for kind, count in Counter(map(_describe, found)).items())
    if found[0].platform == "cpu" and Path("/proc/driver/nvidia").exists():
        yield "Note", "JAX is not using the NVIDIA driver. Install jmjax[cuda], and check JAX_PLATFORMS."
    with using(devices):
        has_float64 = _has_float64()
    yield "float64", "yes" if has_float64 else "no; use precision='float32'"
    with using(devices, "float64" if has_float64 else "float32"):
        outcome = _self_test()
    yield "Self-test", outcome


def _describe(device: Any) -> str:
    limit = (device.memory_stats() or {}).get("bytes_limit")
    return device.device_kind + (f" ({limit / 2**30:.1f} GiB for JAX)" if limit else "")


def _cache() -> str:
    own = jax.config.values["jax_compilation_cache_dir"]
    if not (folder := own or cache_folder()):
        return f"none, so each process compiles anew. Set {CACHE_VARIABLE} to a folder that can be written."
    size = sum(path.stat().st_size for path in Path(folder).glob("*") if path.is_file()) / 2**20
    return f"{folder}, {size:.0f} MiB" + (", set in JAX" if own else f" of at most {MAX_CACHE_BYTES >> 20}")


def _has_float64() -> bool:
    """Some devices imitate it, with fewer digits or float32's range."""
    x, y = np.array([1.0, 1e300]), np.array([2.0**-52, 1e300])
    try:
        with float64():
            return np.array_equal(executable(jax.numpy.add, x, y)(x, y), x + y)
    except jax.errors.JaxRuntimeError:
        return False


def _self_test(subjects: int = 200, visits: int = 4) -> str:
    """A balanced model of random intercepts has its estimates in closed form."""
    random = np.random.default_rng(0)
    y = random.normal(random.normal(size=(subjects, 1)), 0.5, (subjects, visits))
    within = y.var(1, ddof=1).mean()
    expected = [y.mean(), within**0.5, (y.mean(1).var() - within / visits) ** 0.5]
    id, visit = np.indices(y.shape).reshape(2, -1)
    start, model = time.monotonic(), JointModel({"y": Marker("y ~ 1 + (1 | id)")}, time="visit")
    found = model.fit(pd.DataFrame({"id": id, "visit": visit, "y": y.ravel()}), progress=False).summary()
    gap = (abs(found["estimate"] - expected) / found["std_error"]).max(skipna=False)
    count = len(placement().devices)
    if not gap < TOLERANCE:
        raise JmjaxError(f"The self-test failed: a fit is {gap:.2g} standard errors from its known answer.")
    return f"passed on {count} device{'s' * (count > 1)} in {time.monotonic() - start:.1f} s"
