"""A linear mixed model's rows, and the few for each subject that hold all that they say."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Float

from jmjax.data.ragged import NEGLIGIBLE, Groups
from jmjax.kernels.arrays import Array


@dataclass(frozen=True)
class Compressed:
    """One marker's share of `kernels.markers.GaussianData`, with the columns that `within` covers."""

    root: Float[Array, "effect effect subject"]
    between: Float[Array, "effect column subject"]
    within: Float[Array, "varying varying subject"]
    varying: list[int]


@dataclass(frozen=True)
class Regression:
    groups: Groups
    fixed: Float[Array, "column visit"]
    random: Float[Array, "effect visit"]
    response: Float[Array, " visit"]

    @cached_property
    def compressed(self) -> Compressed:
        effects = len(self.random)
        triangle, rest = self.groups.triangulate(np.vstack([self.random, self.fixed, self.response]), effects)
        left, whole = (np.einsum("cv,cv->c", block, block) for block in (rest[:-1], self.fixed))
        varying = [*np.flatnonzero(left > NEGLIGIBLE**2 * whole).tolist(), len(self.fixed)]
        within, _ = self.groups.triangulate(rest[varying], len(varying))
        return Compressed(triangle[:, :effects], triangle[:, effects:], within, varying)
