"""What a result knows of the parameters, as the draws that predictions average over."""

from __future__ import annotations

import abc
from dataclasses import dataclass, field, replace
from functools import cached_property

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jmjax.data.design import Design
from jmjax.data.layout import Layout
from jmjax.errors import FitError, ModelError
from jmjax.infer.estimate import Approximation
from jmjax.kernels.arrays import Array
from jmjax.kernels.parameters import Parameters


class Draws(eqx.Module):
    coefficients: Float[Array, "draw coefficient"]
    # Of the random effects' covariance.
    factor: Float[Array, "draw b column"]
    # Only a mixture's components have one.
    mean: Float[Array, "draw b"] | None = None

    @classmethod
    def of(cls, layout: Layout, free: Float[Array, "draw free"]) -> "Draws":
        return cls(free[:, : len(layout.coefficients)], layout.whole_factors(free))

    def covariance(self, factored: bool) -> Float[Array, "b column"]:
        """Of one draw. If `factored`, the loadings beside each effect's own variance."""
        if not factored:
            return self.factor @ self.factor.T
        rank = self.factor.shape[1] - len(self.factor)
        return jnp.column_stack([self.factor[:, :rank], jnp.diagonal(self.factor, rank) ** 2])

    @property
    def parameters(self) -> Parameters:
        """Of one draw."""
        return Parameters(self.coefficients, self.factor @ self.factor.T)

    def __len__(self) -> int:
        return len(self.coefficients)

    def __getitem__(self, chosen: Array) -> "Draws":
        return Draws(
            self.coefficients[chosen], self.factor[chosen], None if self.mean is None else self.mean[chosen]
        )


@dataclass(frozen=True)
class Belief(abc.ABC):
    """The draws are a function of the result and their number, so the same call gives the same numbers."""

    # With a Cox baseline it has more terms than the result's own, so kernels for these draws come from it.
    design: Design
    # False for draws from the prior alone.
    informed: bool = field(default=True, kw_only=True)
    _made: dict[int, Draws] = field(default_factory=dict, kw_only=True)

    @property
    def best(self) -> Draws | None:
        """One draw at which estimates are taken, or None if they are means over the draws."""
        return None

    @property
    def keeps_factors(self) -> bool:
        """Whether `best` and `draws` have any common factors apart from each effect's own variance."""
        return True

    @property
    @abc.abstractmethod
    def centre(self) -> Draws:
        """One draw in the middle of the others."""

    def draws(self, count: int) -> Draws:
        if count not in self._made:
            self._made[count] = self._draw(count)
        return self._made[count]

    def coefficients(self, count: int) -> Float[Array, "draw coefficient"]:
        """Those of `draws`."""
        return self.draws(count).coefficients

    @abc.abstractmethod
    def _draw(self, count: int) -> Draws: ...


@dataclass(frozen=True)
class SwitchingBelief(Belief):
    """Of a model with latent states. Its design is one state's, so only what knows of them gets `whole`."""

    whole: Belief

    @property
    def best(self) -> Draws | None:
        return self.centre

    @property
    def centre(self) -> Draws:
        raise ModelError("This is not available for a model with latent_states=.")

    def _draw(self, count: int) -> Draws:
        return self.centre


@dataclass(frozen=True)
class FirstState(SwitchingBelief):
    """For the terms that all latent states share."""

    def _own(self, draws: Draws) -> Draws:
        mixture = self.whole.design.layout.mixture
        assert mixture is not None
        return Draws(draws.coefficients[:, mixture.coefficients[0]], draws.factor)

    @property
    def best(self) -> Draws | None:
        return None if self.whole.best is None else self.centre

    @property
    def centre(self) -> Draws:
        return self._own(self.whole.centre)

    def _draw(self, count: int) -> Draws:
        return self._own(self.whole.draws(count))


def over_states(belief: Belief) -> Belief:
    return belief.whole if isinstance(belief, SwitchingBelief) else belief


@dataclass(frozen=True)
class NormalBelief(Belief):
    free: Float[Array, " free"]
    approximation: Approximation | None
    _made_free: dict[int, Float[Array, "draw free"]] = field(default_factory=dict, kw_only=True)

    @property
    def best(self) -> Draws:
        return self.centre

    @cached_property
    def centre(self) -> Draws:
        if self.approximation is None:
            return Draws.of(self.design.layout, self.free[None])
        return self._with_factors(self.approximation.mean[None])

    def coefficients(self, count: int) -> Float[Array, "draw coefficient"]:
        """Without the covariances, which for many effects would be most of the work."""
        return self._free(count)[:, : len(self.design.layout.coefficients)]

    def _draw(self, count: int) -> Draws:
        return self._with_factors(self._free(count))

    def _free(self, count: int) -> Float[Array, "draw free"]:
        if count not in self._made_free:
            self._made_free[count] = self._draw_free(count)
        return self._made_free[count]

    def _draw_free(self, count: int) -> Float[Array, "draw free"]:
        """In mirrored pairs, with exactly the estimates' covariance if there are enough of them."""
        normal, layout = self.approximation, self.design.layout
        if normal is None:
            raise FitError("This fit stopped before its standard errors, so it has no intervals: level=None.")
        half = np.random.default_rng(0).standard_normal((count // 2, len(self.free)))
        left, _, right = np.linalg.svd(half, full_matrices=False)
        half = left @ right * max(half.shape) ** 0.5 @ normal.root.T
        steps = np.stack([half, -half], 1).reshape(count, -1)
        free = normal.mean + steps
        for event in layout.events:
            own = layout.baseline_of(event)
            free[:, own] = event.baseline.moved(normal.mean[own], steps[:, own])
        return free

    def _with_factors(self, free: Float[Array, "draw free"]) -> Draws:
        layout, pivots = self.design.layout, self.approximation and self.approximation.pivots
        return Draws.of(replace(layout, pivots=pivots) if pivots else layout, free)


@dataclass(frozen=True)
class SampledBelief(Belief):
    free: Float[Array, "draw free"]

    @cached_property
    def centre(self) -> Draws:
        """The covariance's factor is a root of its mean, since a factor's signs may change between draws."""
        every = Draws.of(self.design.layout, self.free)
        stacked = every.factor.swapaxes(1, 2).reshape(-1, max(every.factor.shape[1], 1))
        root = np.zeros(every.factor.shape[1:])
        if root.size:
            root[:, : len(root)] = np.transpose(np.linalg.qr(stacked, mode="r")) / len(self.free) ** 0.5
        return Draws(every.coefficients.mean(0)[None], root[None])

    def _draw(self, count: int) -> Draws:
        """Evenly spaced, and moved to the mean of all, which takes out most of the error of choosing."""
        chosen = Draws.of(self.design.layout, self.free[np.arange(count) * len(self.free) // count])
        shift = self.free.mean(0)[: chosen.coefficients.shape[1]] - chosen.coefficients.mean(0)
        # A prior's mean may not exist.
        return Draws(chosen.coefficients + shift * self.informed, chosen.factor)
