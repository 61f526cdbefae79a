"""A file from which a NUTS run goes on to the same draws."""

import hashlib
import os
import time
import warnings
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
from jmjax.runtime.files import remove_staged, replacing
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
        remove_staged(self._path)

    def _refusal(self, reason: str) -> ModelError:
        return ModelError(
            f"{self._path} {reason}. Give another checkpoint=, or remove the file to start again."
        )

    def _read(self, path: Path) -> dict[str, Any]:
        if not path.is_file():
            raise ModelError(f"{path} is not a file. Give checkpoint= a file's path, as in 'run.checkpoint'.")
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
        # A damaged archive raises whatever the damaged byte leads to.
        except Exception:
            raise self._refusal("is not a readable checkpoint") from None

    def resume(self, fresh: Run, axes: np.ndarray) -> Run:
        """The saved positions mean the same only if the sampler's `axes` came out the same again."""
        self._axes = axes.sum(1), np.linalg.norm(axes, axis=1)
        if not self._saved:
            return fresh
        leaves, structure = jax.tree.flatten(vars(fresh))
        if str(self._saved.get("fields")) != _fields(fresh):
            raise self._refusal("was made by another version of the sampler")
        saved = [self._saved[f"arr_{k}"] for k in range(len(leaves))]
        moved = (abs(self._saved["axes"] - self._axes[0]) > 1e-3 * self._axes[1]).any()
        if moved or self._saved["shape"].tolist() != list(fresh.state.position.shape):
            raise self._refusal("was made on another kind of device")
        return Run(**jax.tree.unflatten(structure, [leaf if leaf.ndim else leaf.item() for leaf in saved]))

    def save_if_due(self, run: Run) -> None:
        if time.monotonic() >= self._due:
            self.save(run)

    def save(self, run: Run) -> None:
        """A failure is a warning: the run in memory is worth more than its copy."""
        if self._path is None:
            return
        began = time.monotonic()
        try:
            self._write(self._path, run)
        except OSError as error:
            message = f"Cannot update the checkpoint {self._path}: {error.strerror}. Sampling goes on."
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        now = time.monotonic()
        self._due = now + max(SECONDS_BETWEEN_SAVES, (now - began) / WRITING_SHARE)

    def _write(self, path: Path, run: Run) -> None:
        """The old file stays until the new one is whole."""
        labels: dict[str, Any] = {"jmjax": version("jmjax"), "identity": self._identity, "seed": self.seed}
        labels |= {"fields": _fields(run), "shape": run.state.position.shape, "axes": self._axes[0]}
        # It holds each subject's random effects.
        with replacing(path, private=True) as staged, staged.open("wb") as file:
            np.savez(file, *jax.tree.leaves(vars(run)), **labels)


def _fields(run: Run) -> str:
    return " ".join(jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(vars(run)))


def _identity(dataset: Dataset, options: Sampling) -> str:
    """A digest of the model, the options and the numbers read from the tables."""
    spec = dataset.design.spec
    stated = [
        getattr(c, "distribution", None) for part in (spec.priors or {}).values() for c in part.values()
    ]
    arrays = [np.asarray(leaf) for leaf in jax.tree.leaves(stated)]
    for marker in dataset.markers:
        arrays += [marker.groups.count, marker.response, *(part for own in marker.columns for part in own)]
    for risk in dataset.events:
        arrays += [risk.pieces.bounds, risk.pieces.at_risk, risk.multipliers, risk.pieces.event]
        arrays += [risk.pieces.window, risk.pieces.found] * risk.design.spec.is_interval
    if dataset.unseen:
        arrays.append(dataset.unseen.log_weights)
    digest = hashlib.sha256(repr((spec, replace(options, seed=None))).encode())
    for array in arrays:
        # Another machine may round a logarithm's last digit differently.
        digest.update(np.asarray(array, np.float32).tobytes())
    return digest.hexdigest()
