"""A file from which a NUTS run goes on to the same draws."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jmjax.data.design import Dataset
from jmjax.infer.resuming import model_digest
from jmjax.infer.sampling.schedule import Run
from jmjax.runtime import collectives
from jmjax.runtime.checkpoint_file import CheckpointFile, check_path
from jmjax.spec.sampling import Sampling


class Checkpoint:
    """With no path, it does nothing.

    Each process of a job writes two files in turn, so that one iteration is in all, whenever any was lost.
    """

    def __init__(self, path: Any, dataset: Dataset, options: Sampling) -> None:
        self.seed = options.seed
        self._files, self._saved = list[CheckpointFile](), dict[str, Any]()
        if path is None:
            return
        what, identity = "another model, other data, or other draws= or chains=", _identity(dataset, options)
        self._files = [CheckpointFile(each, identity, what) for each in _own_paths(path)]
        marks = [
            (int(f.saved.get("iteration", 0)), int(f.saved["seed"])) if f.saved else None for f in self._files
        ]
        if common := set.intersection(*collectives.gather({mark for mark in marks if mark})):
            self._files.append(self._files.pop(marks.index(max(common))))
            saved = self._file.saved
            if self.seed not in (None, int(saved["seed"])):
                raise self._file.refusal(f"was made with seed={int(saved['seed'])}")
            self.seed, self._saved = int(saved["seed"]), saved

    @property
    def _file(self) -> CheckpointFile:
        """The one that was last read or written."""
        return self._files[-1]

    def resume(self, fresh: Run, axes: np.ndarray) -> Run:
        """The saved positions mean the same only if the sampler's `axes` came out the same again."""
        self._axes = axes.sum(1), np.linalg.norm(axes, axis=1)
        if not self._saved:
            return fresh
        leaves, structure = jax.tree.flatten(vars(fresh))
        if str(self._saved.get("fields")) != _fields(fresh):
            raise self._file.refusal("was made by another version of the sampler")
        saved = [self._saved[f"arr_{k}"] for k in range(len(leaves))]
        moved = (abs(self._saved["axes"] - self._axes[0]) > 1e-3 * self._axes[1]).any()
        if moved or self._saved["shape"].tolist() != list(fresh.state.position.shape):
            raise self._file.refusal("was made on another kind of device")
        return Run(**jax.tree.unflatten(structure, [leaf if leaf.ndim else leaf.item() for leaf in saved]))

    def save_if_due(self, run: Run) -> None:
        if collectives.first(bool(self._files) and self._file.is_due):
            self.save(run)

    def save(self, run: Run) -> None:
        if self._files:
            self._files.reverse()
            arrays = {f"arr_{k}": leaf for k, leaf in enumerate(jax.tree.leaves(vars(run)))}
            labels = {"fields": _fields(run), "shape": run.state.position.shape, "axes": self._axes[0]}
            self._file.write(arrays | labels | {"seed": self.seed, "iteration": run.iteration})


def _own_paths(path: Any) -> list[Any]:
    check_path(path)
    if not collectives.is_shared():
        return [path]
    return [f"{Path(path)}-{collectives.rank()}-of-{collectives.processes()}{turn}" for turn in "ab"]


def _fields(run: Run) -> str:
    return " ".join(jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(vars(run)))


def _identity(dataset: Dataset, options: Sampling) -> str:
    """A digest of the model, the options and the numbers read from the tables."""
    digest, arrays = model_digest(dataset, replace(options, seed=None)), []
    for marker in dataset.markers:
        arrays += [marker.groups.count, marker.response, *(part for own in marker.columns for part in own)]
    for risk in dataset.laid_out:
        arrays += [risk.pieces.bounds, risk.pieces.at_risk, risk.multipliers, risk.pieces.event]
        arrays += [risk.pieces.window, risk.pieces.found] * risk.design.spec.is_interval
    if dataset.design.spec.centre:
        arrays.append(dataset.centres.of_subject)
    if dataset.unseen:
        arrays.append(dataset.unseen.log_weights)
    if dataset.hidden:
        arrays += jax.tree.leaves(dataset.hidden.sightings)
    for array in arrays:
        # Another machine may round a logarithm's last digit differently.
        digest.update(np.asarray(array, np.float32).tobytes())
    return digest.hexdigest()
