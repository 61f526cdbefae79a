"""Drawing the effects that a centre's subjects share."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from jmjax.data.centres import Centres
from jmjax.data.cohort import Cohort
from jmjax.data.layout import Layout
from jmjax.kernels.arrays import Array
from jmjax.kernels.parameters import Parameters
from jmjax.simulate.variants import Truth, covariance_root


@dataclass(frozen=True)
class AmongCentres(Truth):
    """Once every centre's effects are drawn, they are the mean of its subjects', and have no variance."""

    means: Float[Array, "b subject"]

    @classmethod
    def drawn(
        cls, layout: Layout, parameters: Parameters, cohort: Cohort, random: np.random.Generator
    ) -> "AmongCentres":
        centres, own, rest = (
            Centres.of(layout.spec, cohort),
            layout.centre_effects,
            parameters.covariance.copy(),
        )
        spatial = [column.spatial for _, column in layout.centre_columns]
        drawn = covariance_root(rest[own, own]) @ random.standard_normal((len(spatial), len(centres.labels)))
        if centres.correlation is not None:
            drawn[spatial] = drawn[spatial] @ covariance_root(centres.correlation).T
        means = np.zeros((len(rest), len(cohort.ids)))
        means[own], rest[own, own] = drawn[:, centres.of_subject], 0
        return cls(parameters._replace(covariance=rest), means)

    def effects(self, who: Int[Array, " lane"], random: np.random.Generator) -> Float[Array, "b lane"]:
        return self.means[:, who] + super().effects(who, random)
