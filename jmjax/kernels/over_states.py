"""What any sum over latent states' paths has: the markers in each state, and each state's chance."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Float

from jmjax.kernels.arrays import Array, identity, invert
from jmjax.kernels.families import Family
from jmjax.kernels.intensity import Effects
from jmjax.kernels.joint import Batch
from jmjax.kernels.markers import NumericalMarkers, Predictors, VisitData
from jmjax.kernels.nonlinear.trees import Located
from jmjax.kernels.parameters import Parameters
from jmjax.kernels.structured import Correlations
from jmjax.kernels.terms import Density, Term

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

    @property
    def reads_effects(self) -> bool:
        return any(own.loading is not None for own in self.sums)

    def _predictors(self, u: Effects) -> Sequence[Float[Array, "marker piece subject"]]:
        sums = [own(u) for own in self.sums]
        return self.located(sums) if self.located else sums

    def __call__(self, u: Effects) -> Float[Array, "piece subject"]:
        return (self.observed * self.family.log_kernel(self.response, *self._predictors(u))).sum(0)

    def standardised(self, u: Effects) -> Float[Array, "marker piece subject"]:
        """Of Gaussian markers."""
        mean, sigma = self.family.values(*self._predictors(u))
        return self.observed * (self.response - mean) / sigma


class Partners(eqx.Module):
    """Gaussian markers whose noise is correlated."""

    # Each one's stack, and its place in that.
    members: tuple[tuple[int, int], ...] = eqx.field(static=True)
    correlations: Float[Array, "pair coefficient"]

    def copula(self, parameters: Parameters, visits: tuple[VisitData, ...]) -> "Copula":
        seen = jnp.stack([visits[k].observed[row] for k, row in self.members])
        flat, size = seen.reshape(len(seen), -1), len(seen)
        matrix = Correlations(size).matrix(self.correlations @ parameters.with_unit)[..., None]
        inverse, log_determinant = invert(flat * flat[:, None] * matrix + identity(size) * (1 - flat))
        excess = (inverse - identity(size)).reshape(size, *seen.shape)
        return Copula(self.members, excess, log_determinant.reshape(seen.shape[1:]))


class Copula(eqx.Module):
    """What correlation adds to the log densities of those `Partners` that were measured at each visit."""

    members: tuple[tuple[int, int], ...] = eqx.field(static=True)
    excess: Float[Array, "member member piece subject"]
    log_determinant: Float[Array, "piece subject"]

    def __call__(self, stacks: dict[int, Measured], u: Effects) -> Float[Array, "piece subject"]:
        z = jnp.stack([stacks[k].standardised(u)[row] for k, row in self.members])
        return -((z * z[:, None] * self.excess).sum((0, 1)) + self.log_determinant) / 2


class Measurements(Density):
    """All the markers in one state."""

    # By their place in the model. The others read no effect, and are worked out once.
    stacks: dict[int, Measured]
    others: Float[Array, "piece subject"]
    copulas: tuple[Copula, ...]

    @classmethod
    def of(
        cls,
        markers: Sequence[NumericalMarkers],
        partners: Sequence[Partners],
        parameters: Parameters,
        batch: Batch,
    ) -> "Measurements":
        stacks, others = dict[int, Measured](), jnp.zeros_like(batch.visits[0].observed[0])
        correlated = {k for group in partners for k, _ in group.members}
        for k, (own, data) in enumerate(zip(markers, batch.visits, strict=True)):
            if (stack := Measured.of(own, parameters.with_unit, data)).reads_effects or k in correlated:
                stacks[k] = stack
            else:
                others += stack(None)
        return cls(stacks, others, tuple(group.copula(parameters, batch.visits) for group in partners))

    def by_piece(self, u: Effects) -> Float[Array, "piece subject"]:
        each = [*(own(u) for own in self.stacks.values()), *(own(self.stacks, u) for own in self.copulas)]
        return sum(each, self.others)

    def log_density(self, u: Effects) -> Float[Array, " subject"]:
        return self.by_piece(u).sum(0)

    def at_piece(self, piece: Array) -> "Measurements":
        cut = partial(jax.tree.map, lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, piece, 1, -2))
        stacks = {
            k: replace(own, response=cut(own.response), observed=cut(own.observed), sums=cut(own.sums))
            for k, own in self.stacks.items()
        }
        return Measurements(stacks, cut(self.others), cut(self.copulas))


class Staying(NamedTuple):
    """What places the nodes over a subject's effects: roughly, their terms if they never left one state."""

    # Each leaf has the states first.
    markers: tuple[Term, ...]
    hazards: tuple[Term, ...]
    measured: Measurements
    first: Float[Array, "state subject"]
    rates: Float[Array, "state state subject"]
    lengths: Float[Array, "piece subject"]


class Now(NamedTuple):
    """How things may stand at the end of the data."""

    # On a hidden path, the leading axes are those of its `Mass`.
    shares: Float[Array, "*mass fate state subject"]
    # As in `Fates`.
    ahead: Float[Array, "fate event subject"]


class OverStates(Density):
    first: Float[Array, "state subject"]
    # Each leaf has the states first.
    measured: Measurements

    def seen(self, u: Effects) -> Seen:
        return jax.vmap(lambda own: own.by_piece(u))(self.measured)

    @abc.abstractmethod
    def given_seen(self, u: Effects, log_seen: Seen) -> Float[Array, " subject"]: ...

    @abc.abstractmethod
    def now(self, u: Effects) -> Now: ...

    def log_density(self, u: Effects) -> Float[Array, " subject"]:
        return self.given_seen(u, self.seen(u))

    def each(self, u: Effects, by_piece: bool = False) -> Now | Float[Array, "state piece subject"]:
        """Or each state's chance at each piece's end, given all the data: the backward pass."""
        if not by_piece:
            return self.now(u)
        return jax.grad(lambda seen: self.given_seen(u, seen).sum())(self.seen(u)).clip(0)
