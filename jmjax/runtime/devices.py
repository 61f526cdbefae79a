"""Where work runs, and in which precision: a setting that lasts for one call of jmjax's."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh

from jmjax.errors import ModelError, unknown

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

PRECISIONS = ("float64", "float32")
PLATFORMS = ("cpu", "gpu", "tpu")
# For a device that does not say, such as a CPU.
UNSTATED_MEMORY = 2**30
# The share of an accelerator's memory for the batch that it is working on.
WORKING_SHARE = 0.25
# The name of the mesh's one axis.
AXIS = "devices"


@dataclass(frozen=True)
class Placement:
    """Work that is not spread over the devices runs on the first."""

    devices: tuple[Any, ...]
    precision: str = "float64"
    # Treats a lone CPU as an accelerator too.
    wide: bool = False

    @property
    def on_cpu(self) -> bool:
        return self.devices[0].platform == "cpu"

    @property
    def accelerated(self) -> bool:
        """Whether work goes to the devices in a few wide calls, and not to the cores in many narrow ones."""
        return self.wide or len(self.devices) > 1 or not self.on_cpu

    @property
    def memory(self) -> int:
        """The bytes that JAX may use on each device. What is free would vary, and the shapes with it."""
        return min(
            (device.memory_stats() or {}).get("bytes_limit", UNSTATED_MEMORY) for device in self.devices
        )

    def require_room(self, size: int) -> None:
        """For so many bytes of data, dealt to the devices."""
        each, room = size / len(self.devices) / 2**30, (1 - WORKING_SHARE) * self.memory / 2**30
        if each > room and not self.on_cpu:
            raise ModelError(
                f"The subjects' data need {each:,.1f} GiB on each device, which has room for {room:,.1f}. "
                "Use more devices, or devices='cpu'."
            )

    @property
    def mesh(self) -> Mesh:
        return Mesh(np.array(self.devices), (AXIS,))

    def in_float64(self) -> "Placement":
        """A TPU leaves that to the host."""
        if self.precision == "float32" and self.devices[0].platform == "tpu":
            return Placement(_named("cpu"))
        return replace(self, precision="float64")

    def host(self) -> "Placement | None":
        """The cores, unless JAX has been kept from them."""
        found = self.devices if self.on_cpu else local_devices("cpu")
        return Placement((found[0],), self.precision) if found else None

    def each(self) -> list["Placement"]:
        """One for each device, for work that needs no sum across them."""
        return [replace(self, devices=(device,), wide=self.accelerated) for device in self.devices]


_current = ContextVar[Placement | None]("placement", default=None)


def placement() -> Placement:
    """That of the call under way, or else JAX's default device."""
    if current := _current.get():
        return current
    default = jax.default_device.value
    return Placement((default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0],))


def accelerated() -> bool:
    return placement().accelerated


@contextlib.contextmanager
def placed(where: Placement) -> Iterator[None]:
    # JAX keys its traces by this setting, so it is left alone where it is right already.
    moves = where.devices[0] != placement().devices[0]
    token = _current.set(where)
    try:
        with jax.default_device(where.devices[0]) if moves else contextlib.nullcontext():
            yield
    finally:
        _current.reset(token)


def carried(
    function: Callable[Arguments, Result], where: Placement | None = None
) -> Callable[Arguments, Result]:
    """The function in this thread's placement, or in `where`, since other threads inherit none."""
    chosen = where or placement()

    def in_place(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        with placed(chosen):
            return function(*arguments, **options)

    return in_place


def using(devices: Any = None, precision: Any = None) -> AbstractContextManager[None]:
    """The scope of a user's `devices=` and `precision=`. What is left out stays as it is."""
    where = placement()
    if devices is not None:
        where = Placement(_read_devices(devices), where.precision)
    if precision is not None:
        if not (isinstance(precision, str) and precision in PRECISIONS):
            raise ModelError(unknown("precision", precision, PRECISIONS))
        where = replace(where, precision=precision)
    return placed(where)


def on_its_devices(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Gives meaning to a function's keyword `devices`."""

    @functools.wraps(function)
    def in_place(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        with using(options.get("devices")):
            return function(*arguments, **options)

    return in_place


def local_devices(platform: str | None = None) -> list[Any]:
    """This process's, of one kind or of JAX's default kind."""
    try:
        return jax.local_devices(backend=platform)
    except RuntimeError:
        return []


def _read_devices(given: Any) -> tuple[Any, ...]:
    if isinstance(given, str):
        return _named(given)
    if isinstance(given, Integral) and not isinstance(given, bool) and int(given) > 0:
        found = local_devices()
        if int(given) > len(found):
            raise ModelError(
                f"devices={given} asks for more than the {len(found)} that JAX finds ({found[0].platform}). "
                "Use devices='all'. A CPU is one device, and all its cores are used."
            )
        return tuple(found[: int(given)])
    listed = tuple(given) if isinstance(given, list | tuple | np.ndarray) and np.ndim(given) else (given,)
    if not (listed and all(isinstance(device, jax.Device) for device in listed)):
        raise ModelError(
            "devices must be 'all', 'cpu', 'gpu', 'tpu', a count from 1, or a list of JAX devices; "
            f"got {given!r}."
        )
    if len(set(listed)) < len(listed) or not set(listed) <= set(local_devices(listed[0].platform)):
        raise ModelError(
            f"devices must be of one kind, this process's own, and each listed once; got {given!r}. "
            "Choose from jax.local_devices()."
        )
    return listed


def _named(name: str) -> tuple[Any, ...]:
    if name not in ("all", *PLATFORMS):
        raise ModelError(unknown("devices", name, ["all", *PLATFORMS]) + " A count or a list will do too.")
    found = local_devices(None if name == "all" else name)
    if not found:
        extra = {"gpu": "Install jmjax[cuda]", "tpu": "Install jmjax[tpu]"}.get(name, "Unset JAX_PLATFORMS")
        raise ModelError(f"JAX finds no {name.upper()}. {extra}, or leave out devices. See `jmjax doctor`.")
    return tuple(found[:1] if name == "cpu" else found)
