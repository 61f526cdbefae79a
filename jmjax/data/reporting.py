"""From the kernel's parameters to the reported terms. It holds arrays only, so it can be compiled."""

from __future__ import annotations

from typing import NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Bool, Float, Int

from jmjax.kernels.arrays import Array, HostModule, namespace
from jmjax.kernels.baselines import Baseline
from jmjax.kernels.parameters import Parameters
from jmjax.kernels.structured import Copies, Correlations, Structure, block_diagonal


class Standardised(NamedTuple):
    """Parameters with the covariance as standard deviations and a factor of the correlations."""

    coefficients: Float[Array, " coefficient"]
    sd: Float[Array, " b"]
    # Rows of length one. The last `b` columns are triangular.
    unit: Float[Array, "b column"]

    @property
    def factor(self) -> Float[Array, "b column"]:
        return self.unit * self.sd[:, None]


class Reporting(HostModule):
    is_logged: Bool[Array, " coefficient"]
    # If some terms are sums of coefficients: the matrix that adds them up, and its inverse.
    totals: Float[Array, "2 coefficient coefficient"] | None
    baselines: tuple[Baseline, ...]
    # Where each baseline's coefficients start and stop.
    spans: tuple[tuple[int, int], ...] = eqx.field(static=True)
    pairs: tuple[Int[Array, " pair"], Int[Array, " pair"]]
    loadings: tuple[Int[Array, " loading"], ...]
    # Each factor's first effect.
    anchors: Int[Array, " rank"]
    # Standard deviations of either sign. None if there are none.
    is_folded: Bool[Array, " coefficient"] | None
    # Each with the positions of its coefficients.
    blocks: tuple[tuple[Structure, Int[Array, " term"]], ...]
    # Of errors. Their spans follow the baselines'.
    correlations: tuple[Correlations, ...]
    copies: Copies

    def parameters(self, coefficients: Float[Array, " coefficient"], estimated: Array) -> Parameters:
        """`estimated` is the covariance of the effects that are in no block."""
        blocks = (structure.covariance(coefficients[own]) for structure, own in self.blocks)
        return Parameters(coefficients, block_diagonal(estimated, *blocks, *self.copies.of(estimated)))

    def error_correlations(self) -> list[tuple[Correlations, slice]]:
        spans = self.spans[len(self.baselines) :]
        return [(each, slice(*span)) for each, span in zip(self.correlations, spans, strict=True)]

    def log_jacobian(self, free: Float[Array, " coefficient"]) -> Array:
        """Of the errors' correlations."""
        return sum(each.log_jacobian(free[own]) for each, own in self.error_correlations())

    def _map(self, values: Array, direction: str, on_logged: str) -> Array:
        xp = namespace(values)
        values = xp.where(
            self.is_logged, getattr(xp, on_logged)(xp.where(self.is_logged, values, 1.0)), values
        )
        for mixed, (first, last) in zip((*self.baselines, *self.correlations), self.spans, strict=True):
            own = getattr(mixed, direction)(values[first:last])
            values = xp.concatenate([values[:first], own, values[last:]])
        return values

    def coefficients(self, free: Float[Array, " coefficient"]) -> Float[Array, " coefficient"]:
        if self.is_folded is not None:
            free = namespace(free).where(self.is_folded, abs(free), free)
        mapped = self._map(free, "to_reported", "exp")
        return mapped if self.totals is None else self.totals[0] @ mapped

    def free_coefficients(self, reported: Float[Array, " coefficient"]) -> Float[Array, " coefficient"]:
        return self._map(
            reported if self.totals is None else self.totals[1] @ reported, "from_reported", "log"
        )

    def terms(self, point: Standardised, orient: bool = True) -> Float[Array, " reported"]:
        """A factor's sign is arbitrary. `orient` makes its first loading positive, which loses that sign."""
        xp, unit, rank = namespace(point.unit), point.unit, len(self.anchors)
        signs = xp.where(unit[self.anchors, np.arange(rank)] < 0, -1.0, 1.0) if orient else 1.0
        correlations, loadings = (unit @ unit.T)[self.pairs], (unit[:, :rank] * signs)[self.loadings]
        return xp.concatenate([self.coefficients(point.coefficients), point.sd, correlations, loadings])
