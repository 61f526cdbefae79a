"""Sharing a population's points among a mixture's normals, so that many cost as little as one."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from jmjax.kernels.arrays import Array
from jmjax.predict.belief import Draws
from jmjax.predict.mixed import Mixed, weighed


@dataclass(frozen=True)
class Variant:
    """One class and group. Each point has one of its normals, the same at any draw."""

    normals: list[Draws]
    chances: Float[Array, "normal draw #lane"]
    dealt: Int[Array, "point lane"]
    # The chance that each point had of the normal that it was dealt.
    luck: Float[Array, "point lane"]

    @classmethod
    def each(
        cls, draws: Draws, centre: Draws, rows: Array, uniform: Float[Array, "point lane"]
    ) -> list["Variant"]:
        shares = np.ones(1)
        if isinstance(centre, Mixed):
            shares = np.exp(centre.layout.mixture.log_normals(centre.whole.coefficients[0]))
        dealt, (normals, chances) = (
            np.searchsorted(shares.cumsum()[:-1], uniform),
            zip(*weighed(draws, rows), strict=True),
        )
        parts = (slice(k, k + len(shares)) for k in range(0, len(normals), len(shares)))
        return [cls([*normals[own]], np.array(chances[own]), dealt, shares[dealt]) for own in parts]

    def effects(self, index: int, points: Float[Array, "point b lane"]) -> Float[Array, "point b lane"]:
        if self.normals[0].mean is None:
            return self.normals[0].factor[index] @ points
        factors, means = (
            np.array([getattr(own, name)[index] for own in self.normals]) for name in ("factor", "mean")
        )
        return np.einsum("plab,pbl->pal", factors[self.dealt], points) + means[self.dealt].mT

    def weights(self, index: int, of_lanes: Float[Array, " lane"]) -> Float[Array, "point lane"]:
        """They add up to what they would if every point had every normal."""
        chances = self.chances[:, index] * of_lanes
        found = np.take_along_axis(chances, self.dealt, 0) / self.luck
        return found * (len(found) * chances.sum() / max(found.sum(), 1e-300))
