"""What the comparators have in common."""

from __future__ import annotations

import abc
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Float

from jmjax.data.design import Dataset
from jmjax.data.layout import Name
from jmjax.errors import ModelError
from jmjax.kernels.arrays import Array
from jmjax.runtime.progress import Progress


@dataclass(frozen=True)
class Block:
    """Terms that are estimated together. `variances` is None unless standard errors were asked for."""

    names: list[Name]
    values: Float[Array, " term"]
    variances: Float[Array, " term"] | None = None
    boundary: dict[Name, str] = field(default_factory=dict)
    # The standard deviation of each hazard column over subjects.
    spreads: dict[Name, float] = field(default_factory=dict)


class Method(abc.ABC):
    """Prepared once for a cohort. A bootstrap replicate then only changes the subjects' weights."""

    name: str
    # For the report: what it is, what it does, and what its own standard errors leave out.
    title: str
    description: str
    caveat: str

    def __init__(self, dataset: Dataset, progress: Progress) -> None:
        self.dataset, self.layout, self.progress = dataset, dataset.design.layout, progress
        self.everyone = np.ones(len(dataset.cohort.ids))
        # For the report, by part.
        self.notes: dict[str, str] = {}

    @abc.abstractmethod
    def solve(self, weights: Float[Array, " subject"], errors: str | None) -> list[Block]:
        """`weights` count each subject's copies. `errors` is `"model"` or `"sandwich"`, for weights of 1."""

    def refuse(self, reason: str) -> ModelError:
        return ModelError(f"method={self.name!r} is not defined for this model: {reason}")

    def require_gaussian(self, names: set[str]) -> None:
        for marker in (marker for marker in self.layout.markers if marker.name in names):
            spec = marker.spec
            if any(spec.limits) or not marker.is_exact:
                kind = f"is {spec.family}" if spec.family != "gaussian" else "has limits or a link"
                raise self.refuse(
                    f"{marker.name!r} {kind}, and it needs plain Gaussian markers. "
                    "Use 'two_stage' or 'joint'."
                )
