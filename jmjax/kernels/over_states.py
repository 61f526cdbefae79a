"""What any sum over latent states' paths has: the markers in each state, and each state's chance."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import equinox as eqx
import jax
from jaxtyping import Float

from jmjax.kernels.arrays import Array
from jmjax.kernels.families import Family
from jmjax.kernels.intensity import Effects
from jmjax.kernels.joint import Batch
from jmjax.kernels.markers import NumericalMarkers, Predictors, VisitData
from jmjax.kernels.nonlinear.trees import Located
from jmjax.kernels.parameters import Parameters
from jmjax.kernels.terms import Density

# The log density of the measurements at each piece's end.
Seen: TypeAlias = Float[Array, "state piece subject"]


class Measured(eqx.Module):
    """One stack of markers in one state."""

    family: Family
    response: Float[Array, "marker piece subject"]
    observed: Float[Array, "marker piece subject"]
    sums: tuple[Predictors, ...]
    located: Located | None

    @classmethod
    def of(cls, markers: NumericalMarkers, coefficients: Array, data: VisitData) -> "Measured":
        ones = 1 + 0 * data.constant
        sums = (own.at(coefficients, rows, ones) for own, rows in zip(markers.sums, data.sums, strict=True))
        return cls(markers.family, data.response, data.observed, (*sums,), markers.located)

    @classmethod
    def each(
        cls, stacks: Sequence[NumericalMarkers], parameters: Parameters, batch: Batch
    ) -> tuple["Measured", ...]:
        return tuple(
            cls.of(own, parameters.with_unit, data) for own, data in zip(stacks, batch.visits, strict=True)
        )

    def __call__(self, u: Effects) -> Float[Array, "piece subject"]:
        sums = [own(u) for own in self.sums]
        predictors = self.located(sums) if self.located else sums
        return (self.observed * self.family.log_kernel(self.response, *predictors)).sum(0)


class Measurements(eqx.Module):
    # Each leaf has the states first.
    stacks: tuple[Measured, ...]
    nothing: Seen

    def __call__(self, u: Effects) -> Seen:
        return sum((jax.vmap(lambda own: own(u))(stack) for stack in self.stacks), self.nothing)


class Now(NamedTuple):
    """How things may stand at the end of the data."""

    # On a hidden path, the leading axes are those of its `Mass`.
    shares: Float[Array, "*mass fate state subject"]
    # As in `Fates`.
    ahead: Float[Array, "fate event subject"]


class OverStates(Density):
    first: Float[Array, "state subject"]
    measured: Measurements

    @abc.abstractmethod
    def given_seen(self, u: Effects, log_seen: Seen) -> Float[Array, " subject"]: ...

    @abc.abstractmethod
    def now(self, u: Effects) -> Now: ...

    def log_density(self, u: Effects) -> Float[Array, " subject"]:
        return self.given_seen(u, self.measured(u))

    def each(self, u: Effects, by_piece: bool = False) -> Now | Float[Array, "state piece subject"]:
        """Or each state's chance at each piece's end, given all the data: the backward pass."""
        if not by_piece:
            return self.now(u)
        return jax.grad(lambda seen: self.given_seen(u, seen).sum())(self.measured(u)).clip(0)
