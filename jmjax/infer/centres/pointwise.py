"""Each centre's marginal likelihood at each draw, for criteria that leave out a centre at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from jaxtyping import Float, Int

from jmjax.infer.centres.likelihood import OverCentres
from jmjax.infer.centres.quadrature import Quadrature
from jmjax.infer.sampling.pointwise import Marginal, Pointwise
from jmjax.infer.sampling.transport import Draw
from jmjax.kernels.arrays import Array
from jmjax.kernels.joint import Parameters
from jmjax.runtime.progress import Progress


@dataclass(frozen=True)
class MarginalByCentre(Marginal):
    """Neighbours are not independent, so a region's term is the density of its data given all the others'."""

    # Of the latest points: shares that do add up to the log-likelihood.
    _shares: list[Array] = field(default_factory=list)

    @property
    def units(self) -> tuple[str, Array]:
        dataset = self.start.dataset
        return str(dataset.design.spec.centre), np.array(dataset.centres.labels, object)[self._seen]

    @property
    def _seen(self) -> Int[Array, " centre"]:
        return np.flatnonzero(self.start.dataset.centres.sizes)

    def blocks(self, points: Sequence[Parameters]) -> Iterator[Float[Array, "centre point"]]:
        dataset, accuracy, seen, terms = self.start.dataset, self.accuracy, self._seen, []
        spatial = dataset.design.spec.neighbours is not None
        accuracy = replace(accuracy, centre_level=max(accuracy.centre_level, spatial))
        self._shares.clear()
        with Progress(self.show) as progress:
            progress.begin("integrating over the centres")
            for each in OverCentres(dataset, progress).integrals(points, accuracy):
                self._shares.append(each.values[seen] * len(each.values) / len(seen))
                terms.append(
                    (each.given_others if spatial and isinstance(each, Quadrature) else each.values)[seen]
                )
        yield np.column_stack(terms)

    def shares(self, parameters: Parameters) -> Float[Array, " centre"]:
        next(self.blocks([parameters]))
        return self._shares[0]

    def pointwise(self, draws: Draw, judged: Int[Array, " term"]) -> Pointwise:
        found = super().pointwise(draws, judged)
        return replace(found, by_draw=np.sum(self._shares, 1), mean_share=np.mean(self._shares, 0))
