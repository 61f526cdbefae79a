"""A linear mixed model's rows, and the few for each subject that hold all that they say."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float

from jmjax.data.blocks import BLOCK
from jmjax.data.ragged import NEGLIGIBLE, Groups
from jmjax.kernels.arrays import Array
from jmjax.runtime.memory import FEWER_SUBJECTS, require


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
        return _compress(self, [self.response])[0]


def compress_together(regressions: Iterable[Regression]) -> None:
    """Those that have the very same rows and columns share the work on them."""
    alike: dict[tuple[int, ...], list[Regression]] = {}
    for each in regressions:
        alike.setdefault((id(each.groups), id(each.fixed), id(each.random)), []).append(each)
    for same in (same for same in alike.values() if len(same) > 1):
        for each, found in zip(same, _compress(same[0], [each.response for each in same]), strict=True):
            vars(each)["compressed"] = found


def _compress(shared: Regression, responses: Sequence[Float[Array, " visit"]]) -> list[Compressed]:
    effects, columns, subjects = len(shared.random), len(shared.fixed), len(shared.groups.count)
    need = 8 * subjects * len(responses) * (effects + 1) * (effects + columns + 1)
    require(need, f"Summing up the visits of {subjects:,} subjects", FEWER_SUBJECTS)
    root = np.empty((effects, effects, subjects))
    between = np.empty((len(responses), effects, columns + 1, subjects))

    def rotate(groups: Groups, who: slice, rows: slice) -> tuple[slice, Bool[Array, " column"], Array, Array]:
        fixed = shared.fixed[:, rows]
        stacked = np.vstack([shared.random[:, rows], fixed, *(each[rows] for each in responses)])
        triangle, rest = groups.triangulate(stacked, effects)
        root[..., who], between[:, :, :-1, who], of_responses = np.split(
            triangle, [effects, effects + columns], 1
        )
        between[:, :, -1, who] = of_responses.swapaxes(0, 1)
        left, whole = (np.einsum("cv,cv->c", block, block) for block in (rest[:columns], fixed))
        varies = left > NEGLIGIBLE**2 * whole
        triangle, rest = groups.triangulate(np.vstack([rest[:columns][varies], rest[columns:]]), varies.sum())
        return who, varies, triangle, np.sqrt(groups.sum(rest**2))

    found = shared.groups.in_blocks(rotate, 2 * BLOCK // (effects + columns + len(responses)))
    varies = np.any([own for _, own, *_ in found], 0)
    within = np.zeros((len(responses), varies.sum() + 1, varies.sum() + 1, subjects))
    for who, own, triangle, residual in found:
        place = np.flatnonzero(own[varies])
        within[:, place[:, None], place, who] = triangle[:, : len(place)]
        within[:, place, -1, who] = triangle[:, len(place) :].swapaxes(0, 1)
        within[:, -1, -1, who] = residual
    varying = [*np.flatnonzero(varies).tolist(), columns]
    return [Compressed(root, between[k], within[k], varying) for k in range(len(responses))]
