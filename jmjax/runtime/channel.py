"""Rounds of messages between a job's processes, through the store of `jax.distributed`'s coordinator."""

from __future__ import annotations

import dataclasses
import io
import pickle
from collections.abc import Sequence
from typing import Any

from jmjax.errors import FitError

# Beside jmjax's own dataclasses, all that a message may hold: arrays, and the types of ids and categories.
_PLAIN = {
    "builtins": {"complex"},
    "collections": {"Counter"},
    "datetime": {"date", "datetime", "timedelta"},
    "decimal": {"Decimal"},
    "numpy": {"dtype", "ndarray", "_reconstruct", "_frombuffer", "scalar"},
    "pandas": {"Interval"},
    "uuid": {"UUID"},
}


class _Reader(pickle.Unpickler):
    """Whoever can reach the coordinator can write to it, so a message must not be able to run code."""

    def find_class(self, module: str, name: str) -> Any:
        if name in _PLAIN.get(module.partition(".")[0], ()) and "__main__" not in module:
            return super().find_class(module, name)
        if module.startswith("jmjax.data.") and name.isidentifier():
            found = super().find_class(module, name)
            if isinstance(found, type) and dataclasses.is_dataclass(found):
                return found
        raise FitError(f"Another process sent a {module}.{name}. Give ids and categories as numbers or text.")


def decode(message: bytes) -> Any:
    return _Reader(io.BytesIO(message)).load()


class Channel:
    def __init__(self, client: Any, rank: int, processes: int) -> None:
        self._client, self.rank, self.processes = client, rank, processes
        self.rounds = 0
        self.lost: list[int] = []

    def exchange(self, message: Any, to_each: Sequence[Any] = ()) -> tuple[list[Any], list[Any]]:
        """In rank order, what every process sent to all, and what each sent to this one alone."""
        everyone = range(self.processes)
        if not self.lost:
            # Encoding may fail, and must then leave the round untouched.
            parts = [(box, pickle.dumps(each)) for box, each in [("all", message), *enumerate(to_each)]]
            self.rounds += 1
            for box, part in parts:
                self._client.key_value_set_bytes(f"jmjax/{self.rounds}/{box}/{self.rank}", part)
            # A barrier that does not wait for the dead.
            alive = self._client.get_live_nodes(list(everyone))
            found = self._read("all")
            self.lost = [rank for rank in everyone if rank not in found]
        if self.lost:
            raise FitError(
                f"Process {', '.join(map(str, self.lost))} of {self.processes} has ended or stopped "
                "answering, so the job cannot go on. Its own log says why. Start the job again: with "
                "checkpoint=, it goes on from where it was."
            )
        if self.rank == min(alive):
            self._client.key_value_delete(f"jmjax/{self.rounds - 1}")
        own = self._read(self.rank) if to_each else {}
        return [decode(found[rank]) for rank in everyone], [decode(own[rank]) for rank in sorted(own)]

    def _read(self, box: str | int) -> dict[int, bytes]:
        entries = self._client.key_value_dir_get_bytes(f"jmjax/{self.rounds}/{box}")
        return {int(key.rpartition("/")[2]): value for key, value in entries}
