"""The checkpoint of a fit: the search's stage and position, and the gradients that it has differenced there.

It holds nothing of any one subject, so it serves any order of rows, devices and number of processes.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from typing import Any

import jax
import numpy as np

from jmjax.data.design import Dataset, with_unseen
from jmjax.data.fingerprints import hash_subjects
from jmjax.infer.position import Position, move_to, position_of
from jmjax.infer.priors.ordered import in_fixed_order
from jmjax.infer.search import Search
from jmjax.integrate.accuracy import Accuracy
from jmjax.kernels.arrays import Array
from jmjax.runtime import collectives
from jmjax.runtime.checkpoint_file import CheckpointFile
from jmjax.runtime.precision import real
from jmjax.spec.integration import Integration


class Stage(IntEnum):
    STARTING, CLIMBING, SMOOTHING, FINISHING = range(4)


class FitCheckpoint:
    """With no path, it only counts the stages."""

    def __init__(self, path: Any, dataset: Dataset, wanted: Integration) -> None:
        self._file, self._saved = None, dict[str, Any]()
        if path is not None:
            what, identity = (
                "another model, other data, another integration= or sample()",
                _identity(dataset, wanted),
            )
            if collectives.rank() == 0:
                self._file = CheckpointFile(path, identity, what)
                self._saved, self._file.saved = self._file.saved, {}
            self._saved = collectives.first(self._saved)
        self.is_kept = path is not None

    def refined(self, dataset: Dataset) -> Dataset:
        """Under the rule over unseen times that the saved search had come to."""
        own, (in_time, in_number) = dataset.fineness, map(int, self._saved.get("unseen", (0, 0)))
        saved = own and type(own)(in_time, in_number)
        return with_unseen(dataset, saved) if own and saved and saved > own else dataset

    def attach(self, search: Search) -> None:
        """The first search goes on from what was saved."""
        saved, self._saved, self._search = self._saved, {}, search
        self.stage = Stage(int(saved.get("stage", Stage.STARTING)))
        # While the curvature is taken and checked, the position at which that began.
        self._held: Position | None = None
        self._gradients = dict(zip(saved.get("keys", ()), saved.get("gradients", ()), strict=True))
        if self.stage > Stage.STARTING:
            move_to(search, saved)
        if self.is_kept:
            search.before_step, search.before_curvature = self._step, self._hold
            search.likelihood.recall = self._recall

    def reach(self, stage: Stage) -> None:
        self.stage = stage
        self._save_if_due()

    def _step(self) -> None:
        if self._held is None:
            self._gradients = {}
            self._save_if_due()

    def _hold(self) -> None:
        if self._held is not None:
            self._gradients = {}
        self._held = position_of(self._search)
        self._save_if_due()

    def _recall(
        self, points: Sequence[Array], accuracy: Accuracy, work: Callable[[Sequence[Array]], Iterator[Array]]
    ) -> list[Array]:
        label = repr((accuracy, self._search.layout.pivots, real())).encode()
        keys = [hashlib.sha256(label + point.tobytes()).hexdigest() for point in points]
        missing = {key: point for key, point in zip(keys, points, strict=True) if key not in self._gradients}
        for key, gradient in zip(missing, work(list(missing.values())), strict=True):
            self._gradients[key] = gradient
            self._save_if_due()
        return [self._gradients[key] for key in keys]

    def _save_if_due(self) -> None:
        if self._file and self._file.is_due:
            self.save()

    def save(self) -> None:
        if not self._file:
            return
        rule = (self._search.start.dataset.fineness or (0, 0))[:2]
        arrays: dict[str, Any] = {"stage": int(self.stage), "unseen": rule}
        arrays |= {"keys": list(self._gradients), "gradients": list(self._gradients.values())}
        self._file.write({**(self._held or position_of(self._search)), **arrays})


def model_digest(dataset: Dataset, options: Any) -> Any:
    """A hash that has taken in the model, with the numbers in its priors, and these options."""
    spec = dataset.design.spec
    digest = hashlib.sha256(repr((spec, options)).encode())
    stated = [
        getattr(c, "distribution", None) for part in (spec.priors or {}).values() for c in part.values()
    ]
    for leaf in jax.tree.leaves(in_fixed_order(stated)):
        digest.update(np.asarray(leaf, np.float32).tobytes())
    return digest


def _identity(dataset: Dataset, wanted: Integration) -> str:
    # The names show the order of categories, which the subjects' hashes do not.
    digest = model_digest(
        dataset, (wanted, dataset.design.whole.layout.coefficients, dataset.design.layout.effects)
    )
    digest.update(collectives.total(hash_subjects(dataset.cohort).sum()).tobytes())
    return digest.hexdigest()
