"""The file of a checkpoint: private, always whole, and never put in the place of anything else."""

from __future__ import annotations

import os
import time
import warnings
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from jmjax.errors import ModelError
from jmjax.runtime.files import remove_staged, replacing

SECONDS_BETWEEN_SAVES = 2.0
# Writing takes at most about this share of a run's time.
WRITING_SHARE = 0.02


def check_path(path: Any) -> None:
    if path is not None and not (isinstance(path, str | os.PathLike) and os.fspath(path)):
        raise ModelError(f"checkpoint must be a file's path; got {path!r}.")


class CheckpointFile:
    """A file that is there already must have this `identity`, which stands for `what`."""

    def __init__(self, path: Any, identity: str, what: str) -> None:
        check_path(path)
        self._path, self._identity, self._due = Path(path).expanduser().resolve(), identity, 0.0
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            TemporaryDirectory(dir=self._path.parent).cleanup()
        except OSError as error:
            raise ModelError(f"Cannot write the checkpoint {path}: {error.strerror}.") from None
        self.saved = self._read(what) if self._path.exists() else {}
        remove_staged(self._path)

    def refusal(self, reason: str) -> ModelError:
        return ModelError(
            f"{self._path} {reason}. Give another checkpoint=, or remove the file to start again."
        )

    def _read(self, what: str) -> dict[str, Any]:
        if not self._path.is_file():
            raise ModelError(
                f"{self._path} is not a file. Give checkpoint= a file's path, as in 'run.checkpoint'."
            )
        try:
            with self._path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
                if str(archive["jmjax"]) != version("jmjax"):
                    raise self.refusal(f"is a checkpoint of jmjax {archive['jmjax']}")
                if str(archive["identity"]) != self._identity:
                    raise self.refusal(f"is a checkpoint of {what}")
                return dict(archive)
        except ModelError:
            raise
        # A damaged archive raises whatever the damaged byte leads to.
        except Exception:
            raise self.refusal("is not a readable checkpoint") from None

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def write(self, arrays: Mapping[str, Any]) -> None:
        """A failure is a warning: the run in memory is worth more than its copy."""
        began, labels = time.monotonic(), {"jmjax": version("jmjax"), "identity": self._identity}
        try:
            with replacing(self._path, private=True) as staged, staged.open("wb") as file:
                np.savez(file, **{**arrays, **labels})
        except OSError as error:
            message = f"Cannot update the checkpoint {self._path}: {error.strerror}. The run goes on."
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        now = time.monotonic()
        self._due = now + max(SECONDS_BETWEEN_SAVES, (now - began) / WRITING_SHARE)
