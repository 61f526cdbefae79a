"""A file from which a NUTS run goes on to the same draws."""

import hashlib
import os
import time
import zipfile
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax
import numpy as np

from jmjax.data.design import Dataset
from jmjax.errors import ModelError
from jmjax.infer.sampling.schedule import Run
from jmjax.spec.sampling import Sampling

SECONDS_BETWEEN_SAVES = 2.0
# Writing takes at most about this share of a run's time.
WRITING_SHARE = 0.02


class Checkpoint:
    """With no path, it does nothing. A file that is not this very run's is refused, never overwritten."""

    def __init__(self, path: Any, dataset: Dataset, options: Sampling) -> None:
        self.seed = options.seed
        self._path, self._saved, self._due = None, {}, 0.0
        if path is None:
            return
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise ModelError(f"checkpoint must be a file's path; got {path!r}.")
        self._path, self._identity = Path(path).expanduser().resolve(), _identity(dataset, options)
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            TemporaryDirectory(dir=self._path.parent).cleanup()
        except OSError as error:
            raise ModelError(f"Cannot write the checkpoint {path}: {error.strerror}.") from None
        if self._path.exists():
            self._saved = self._read(self._path)
            if self.seed not in (None, int(self._saved["seed"])):
                raise self._refusal(f"was made with seed={int(self._saved['seed'])}")
            self.seed = int(self._saved["seed"])

    def _refusal(self, reason: str) -> ModelError:
        return ModelError(
            f"{self._path} {reason}. Give another checkpoint=, or remove the file to start again."
        )

    def _read(self, path: Path) -> dict[str, Any]:
        try:
            with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
                if str(archive["jmjax"]) != version("jmjax"):
                    raise self._refusal(f"is a checkpoint of jmjax {archive['jmjax']}")
                if str(archive["identity"]) != self._identity:
                    raise self._refusal(
                        "is a checkpoint of another model, other data, or other draws= or chains="
                    )
                return dict(archive)
        except ModelError:
            raise
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            raise self._refusal("is not a readable checkpoint") from None

    def resume(self, fresh: Run) -> Run:
        if not self._saved:
            return fresh
        leaves, structure = jax.tree.flatten(vars(fresh))
        saved = [self._saved[f"arr_{k}"] for k in range(len(leaves))]
        if self._saved["shape"].tolist() != list(fresh.state.position.shape):
            raise self._refusal("was made on another kind of device")
        return Run(**jax.tree.unflatten(structure, [leaf if leaf.ndim else leaf.item() for leaf in saved]))

    def save_if_due(self, run: Run) -> None:
        if time.monotonic() >= self._due:
            self.save(run)

    def save(self, run: Run) -> None:
        """The old file stays until the new one is whole."""
        if self._path is None:
            return
        began = time.monotonic()
        labels: dict[str, Any] = {"jmjax": version("jmjax"), "identity": self._identity, "seed": self.seed}
        with TemporaryDirectory(prefix=".jmjax-", dir=self._path.parent) as staging:
            staged = Path(staging, "checkpoint")
            # It holds each subject's random effects, so only its owner may read it.
            staged.touch(mode=0o600)
            with staged.open("wb") as file:
                np.savez(file, *jax.tree.leaves(vars(run)), shape=run.state.position.shape, **labels)
                file.flush()
                os.fsync(file.fileno())
            staged.replace(self._path)
        now = time.monotonic()
        self._due = now + max(SECONDS_BETWEEN_SAVES, (now - began) / WRITING_SHARE)


def _identity(dataset: Dataset, options: Sampling) -> str:
    """A digest of the model, the options and the numbers read from the tables."""
    spec = dataset.design.spec
    stated = [
        getattr(c, "distribution", None) for part in (spec.priors or {}).values() for c in part.values()
    ]
    arrays = [np.asarray(leaf) for leaf in jax.tree.leaves(stated)]
    for marker in dataset.markers:
        arrays += [marker.groups.count, marker.response, marker.offset, marker.fixed, marker.random]
    for risk in dataset.events:
        arrays += [risk.pieces.bounds, risk.pieces.at_risk, risk.multipliers, risk.status]
    digest = hashlib.sha256(repr((spec, replace(options, seed=None))).encode())
    for array in arrays:
        # Another machine may round a logarithm's last digit differently.
        digest.update(np.asarray(array, np.float32).tobytes())
    return digest.hexdigest()
