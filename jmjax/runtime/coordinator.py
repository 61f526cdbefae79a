"""The service through which a job's processes talk, as a program: HOST PORT PROCESSES WAIT TIMEOUT.

JAX would run it inside the first process, and aborts any client that loses it. Here it outlives them all.
"""

from __future__ import annotations

import signal
import sys

from jax._src.lib import _jax


def serve(host: str, port: int, processes: int, wait: int, timeout: int) -> None:
    """It joins as one more process, so as to learn when the others have gone."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    service = _jax.get_distributed_runtime_service(
        f"{host}:{port}", processes + 1, heartbeat_timeout=timeout, recoverable=True
    )
    own = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}.get(host, host)
    client = _jax.get_distributed_runtime_client(
        f"{own}:{port}", processes, init_timeout=wait, heartbeat_timeout=timeout
    )
    client.connect()
    # This returns once all who are alive have asked the same, which no other ever does.
    client.get_live_nodes(list(range(processes + 1)))
    client.shutdown()
    service.shutdown()


if __name__ == "__main__":
    serve(sys.argv[1], *map(int, sys.argv[2:]))
