"""Joining the processes of one job, with `jax.distributed`."""

from __future__ import annotations

import atexit
import os
import socket
import subprocess
import sys
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from threading import Thread
from typing import Any

import jax
from jax._src import distributed, xla_bridge

from jmjax.errors import FitError, ModelError
from jmjax.runtime import collectives
from jmjax.runtime.channel import Channel

LOOPBACK = ("127.0.0.1", "localhost", "[::1]")
DEFAULT_PORT = 29714
_VARIABLES = {
    "coordinator": ("JMJAX_COORDINATOR",),
    "listen": ("JMJAX_LISTEN",),
    "processes": ("JMJAX_PROCESSES", "SLURM_STEP_NUM_TASKS"),
    "rank": ("JMJAX_RANK", "SLURM_PROCID"),
}


@dataclass(frozen=True)
class Cluster:
    """This process's place in a job. Ranks count from 0."""

    rank: int
    processes: int

    def alone(self) -> AbstractContextManager[None]:
        """Inside, this process works by itself, and takes the tables that it is given for the whole."""
        return collectives.alone()


def connect(
    coordinator: str | None = None,
    processes: int | None = None,
    rank: int | None = None,
    *,
    listen: str | None = None,
    timeout: int = 60,
    wait: int = 300,
) -> Cluster:
    """Join the other processes of a job. From then on, `fit` and `sample` take each one's own subjects.

    Call it before anything else that uses JAX. What is left out is read from `JMJAX_COORDINATOR`,
    `JMJAX_PROCESSES`, `JMJAX_RANK` and `JMJAX_LISTEN`, or from the variables that Slurm's `srun` sets.

    Args:
        coordinator: `"host:port"` on the first process's machine, by default `"127.0.0.1:29714"`.
        processes, rank: how many there are, and which this is, from 0.
        listen: the address on which the coordinator listens, by default loopback. It has no password.
        timeout: the seconds of silence after which a process counts as lost.
        wait: the seconds that all may take to arrive.
    """
    count, own = (
        _whole("processes", _given("processes", processes), 1),
        _whole("rank", _given("rank", rank), 0),
    )
    timeout, wait = _whole("timeout", timeout, 1), _whole("wait", wait, 1)
    if own >= count:
        raise ModelError(f"rank must be from 0 to {count - 1} with {count} processes; got {own}.")
    host, port, listen = _addresses(_given("coordinator", coordinator), _given("listen", listen))
    if count == 1:
        return Cluster(0, 1)
    if jax.distributed.is_initialized() or xla_bridge.backends_are_initialized():
        raise ModelError("connect() must be called once, before anything else that uses JAX.")
    service = None if own else _start_coordinator(listen, port, count, wait, timeout)
    try:
        _join(f"{host}:{port}", count, own, timeout).result(wait)
    except TimeoutError:
        # JAX would otherwise wait at exit for a connection that was never made.
        distributed.global_state.client = None
        if service:
            service.kill()
        raise FitError(
            f"Not all {count} processes reached the coordinator at {host}:{port} in {wait} s. Check that "
            "each started, with its own rank, and that listen= is an address that they can reach."
        ) from None
    atexit.register(_leave, service)
    # The processes exchange their devices' names now, while all are known to be alive.
    jax.local_devices()
    collectives.state.channel = Channel(distributed.global_state.client, own, count)
    return Cluster(own, count)


def _given(name: str, value: Any) -> Any:
    return next(filter(None, map(os.environ.get, _VARIABLES[name])), None) if value is None else value


def _whole(name: str, value: Any, least: int) -> int:
    if value is None and name in _VARIABLES:
        raise ModelError(
            f"connect() needs {name}=, or {_VARIABLES[name][0]}, unless srun starts the processes."
        )
    if not (str(value).isdecimal() and int(value) >= least):
        raise ModelError(f"{name} must be a whole number from {least}; got {value!r}.")
    return int(value)


def _addresses(coordinator: Any, listen: Any) -> tuple[str, int, str]:
    host, _, port = str(coordinator or f"{LOOPBACK[0]}:{DEFAULT_PORT}").rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise ModelError(
            f"coordinator must be 'host:port', such as 'node1:{DEFAULT_PORT}'; got {coordinator!r}."
        )
    if host in LOOPBACK and os.environ.get("SLURM_STEP_NUM_NODES", "1") != "1" and coordinator is None:
        raise ModelError("On several machines, give coordinator= and listen=, or their JMJAX_ variables.")
    if listen is None and host not in LOOPBACK:
        raise ModelError(
            f"The coordinator listens on loopback, where {host} does not lead. Give listen={host!r}, or set "
            "JMJAX_LISTEN, if all who can reach that address may see the data."
        )
    return host, int(port), str(listen or host)


def _start_coordinator(listen: str, port: int, *numbers: int) -> subprocess.Popen[bytes]:
    try:
        # gRPC would share a port with another job's coordinator, and say nothing.
        family = socket.AF_INET6 if listen.startswith("[") else socket.AF_INET
        socket.create_server((listen.strip("[]"), port), family=family).close()
    except OSError as error:
        raise ModelError(
            f"The coordinator cannot listen on {listen}, port {port}: {error.strerror}. Choose another port, "
            "and for listen= an address of the first process's machine, without a port."
        ) from None
    program = [sys.executable, "-P", str(Path(__file__).with_name("coordinator.py"))]
    return subprocess.Popen(
        [*program, listen, *map(str, (port, *numbers))],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )


def _join(coordinator: str, processes: int, rank: int, timeout: int) -> Future[None]:
    """On a thread, since JAX aborts the process when its own patience ends."""
    # That service would keep SIGTERM from ending the process.
    jax.config.update("jax_enable_preemption_service", False)
    # Sums go through the coordinator. Gloo would listen on the machine's own address, whatever it is told.
    jax.config.update("jax_cpu_collectives_implementation", None)
    # gRPC would send even a connection to loopback to a proxy.
    os.environ.update(no_grpc_proxy=coordinator.rpartition(":")[0].strip("[]"))
    jax.config.update("jax_check_proxy_envs", False)
    done = Future[None]()

    def run() -> None:
        try:
            jax.distributed.initialize(
                coordinator,
                processes,
                rank,
                cluster_detection_method="deactivate",
                initialization_timeout=10**6,
                heartbeat_timeout_seconds=timeout,
                # The first process always starts a service of its own, which is left idle.
                coordinator_bind_address=f"{LOOPBACK[0]}:0",
            )
            done.set_result(None)
        except Exception as error:
            done.set_exception(error)

    Thread(target=run, daemon=True).start()
    return done


def _leave(service: subprocess.Popen[bytes] | None) -> None:
    """A scheduler ends the coordinator with the first process, which therefore waits for the others."""
    jax.distributed.shutdown()
    if service:
        service.wait()
