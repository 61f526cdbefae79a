"""A baseline with its own parameters in each stratum. Knots, and a P-spline's smoothing, are shared."""

from __future__ import annotations

from collections.abc import Sequence

import equinox as eqx
import numpy as np
from jaxtyping import Float

from jmjax.kernels.arrays import Array, namespace
from jmjax.kernels.baselines.base import Baseline


class Stratified(Baseline):
    """The layout's view. The kernel evaluates `each` at every stratum's parameters."""

    each: Baseline
    levels: tuple[str, ...] = eqx.field(static=True)

    singular = property(lambda self: self.each.singular)  # type: ignore[assignment]
    flexible = property(lambda self: self.each.flexible)  # type: ignore[assignment]
    spline = property(lambda self: self.each.spline)  # type: ignore[assignment]
    stepped = property(lambda self: self.each.stepped)  # type: ignore[assignment]
    has_limit = property(lambda self: self.each.has_limit)  # type: ignore[assignment]
    takes_knots = property(lambda self: self.each.takes_knots)  # type: ignore[assignment]

    @classmethod
    def freeze(
        cls, event_times: Float[Array, " event"], origin: float, end: float, knots: Sequence[float] | None
    ) -> Baseline:
        raise TypeError("Strata wrap a baseline that is already frozen.")

    def log_hazard(
        self, free: Float[Array, " free"], t: Float[Array, "*times"]
    ) -> Float[Array, "stratum *times"]:
        parts = enumerate(self._split(free))
        return namespace(free).stack([self.each.of_stratum(k).log_hazard(own, t) for k, own in parts])

    def _split(self, free: Float[Array, "*draw free"]) -> list[Float[Array, "*draw own"]]:
        return namespace(free).split(free, len(self.levels), axis=-1)

    def _named(self, terms: Sequence[str]) -> tuple[str, ...]:
        return tuple(f"{term}[{level}]" for level in self.levels for term in terms)

    def terms(self) -> list[str]:
        return list(self._named(self.each.terms()))

    @property
    def positive_terms(self) -> tuple[str, ...]:
        return self._named(self.each.positive_terms)

    @property
    def mixed_terms(self) -> tuple[str, ...]:
        return self._named(self.each.mixed_terms)

    @property
    def derived_terms(self) -> tuple[str, ...]:
        return self._named(self.each.derived_terms)

    def start(self, log_rate: float) -> Float[Array, " free"]:
        return np.tile(self.each.start(log_rate), len(self.levels))

    def sensitivity(self, t: Float[Array, " time"]) -> Float[Array, "own time"]:
        """In any one stratum."""
        return self.each.sensitivity(t)

    def breaks(self) -> list[float]:
        return self.each.breaks()

    def penalty_root(self) -> Float[Array, "rank free"] | None:
        root = self.each.penalty_root()
        return None if root is None else np.kron(np.eye(len(self.levels)), root)

    def prior_precision(self) -> Float[Array, "free free"]:
        return np.kron(np.eye(len(self.levels)), self.each.prior_precision())

    def to_reported(self, free: Float[Array, " free"]) -> Float[Array, " free"]:
        return namespace(free).concatenate([self.each.to_reported(own) for own in self._split(free)])

    def from_reported(self, reported: Float[Array, " free"]) -> Float[Array, " free"]:
        return namespace(reported).concatenate(
            [self.each.from_reported(own) for own in self._split(reported)]
        )

    def moved(
        self, free: Float[Array, " free"], steps: Float[Array, "draw free"]
    ) -> Float[Array, "draw free"]:
        return np.hstack(list(map(self.each.moved, self._split(free), self._split(steps))))


def unstratified(baseline: Baseline) -> Baseline:
    return unstratified(baseline.each) if isinstance(baseline, Stratified) else baseline


def with_each(baseline: Baseline, each: Baseline) -> Baseline:
    return Stratified(each, baseline.levels) if isinstance(baseline, Stratified) else each
