"""Priors that pull a block of coefficients towards zero: P-splines, ridge, lasso and horseshoe.

Each makes `root @ coefficients` normal given some hyperparameters, so one piece of the sampler serves all.
"""

from __future__ import annotations

import abc
from typing import Any, NamedTuple, NoReturn

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jmjax.errors import ModelError
from jmjax.kernels.arrays import Array, namespace

SLAB_FREEDOM = 4.0


class Hyperparameter(NamedTuple):
    """A positive number, or with `local` one for each row of the block."""

    name: str
    family: str
    arguments: tuple[Any, ...]
    typical: Float[Array, ""]
    local: bool = False
    # About the most that its logarithm can vary.
    width: Float[Array, ""] = 1.0

    def distribution(self) -> Any:
        from numpyro import distributions

        return getattr(distributions, self.family)(*self.arguments, validate_args=False)


class Shrunk(eqx.Module):
    part: str = eqx.field(static=True)
    # The name of the group, or of the P-spline's penalty.
    name: str = eqx.field(static=True)
    root: Float[Array, "row coefficient"]

    @abc.abstractmethod
    def hyperparameters(self) -> list[Hyperparameter]: ...

    @abc.abstractmethod
    def scales(self, *values: Array) -> Float[Array, "#row"]:
        """The standard deviation of each row, given the hyperparameters."""

    @abc.abstractmethod
    def log_marginal(self, rows: Float[Array, " row"]) -> Float[Array, ""]:
        """With the hyperparameters integrated out, up to a constant."""


class _Pooled(Shrunk):
    """The rows share one strength, which is fixed or has a Gamma distribution."""

    fixed: Float[Array, ""] | None
    gamma: Float[Array, " 2"]

    def _strength(self) -> list[Hyperparameter]:
        shape, rate = self.gamma
        width = namespace(shape).maximum(shape, 1) ** -0.5
        return [Hyperparameter(self.name, "Gamma", (shape, rate), shape / rate, width=width)] * (
            self.fixed is None
        )

    def _averaged(self, power: float, cost: Float[Array, ""]) -> Float[Array, ""]:
        """The log of the mean of `strength**power * exp(-strength * cost)`."""
        if self.fixed is not None:
            return -self.fixed * cost
        return -(self.gamma[0] + power) * jnp.log1p(cost / self.gamma[1])


class NormalBlock(_Pooled):
    """The strength is the precision."""

    def hyperparameters(self) -> list[Hyperparameter]:
        return self._strength()

    def scales(self, *values: Array) -> Float[Array, "#row"]:
        return (values[0] if self.fixed is None else self.fixed) ** -0.5

    def log_marginal(self, rows: Float[Array, " row"]) -> Float[Array, ""]:
        return self._averaged(len(rows) / 2, (rows**2).sum() / 2)


class LaplaceBlock(_Pooled):
    """The strength is the rate. Exponential variances make normal rows Laplace (Park and Casella 2008)."""

    # Where its coefficients are pulled to. Only the search for a mode has another value than zero.
    location: float = eqx.field(static=True, default=0.0)

    def hyperparameters(self) -> list[Hyperparameter]:
        return [
            Hyperparameter("variance", "Exponential", (0.5,), np.float64(2), local=True),
            *self._strength(),
        ]

    def scales(self, *values: Array) -> Float[Array, "#row"]:
        return values[0] ** 0.5 / (values[1] if self.fixed is None else self.fixed)

    def log_marginal(self, rows: Float[Array, " row"]) -> Float[Array, ""]:
        return self._averaged(len(rows), abs(rows).sum())


class HorseshoeBlock(Shrunk):
    global_scale: Float[Array, ""]
    slab: Float[Array, ""]

    def hyperparameters(self) -> list[Hyperparameter]:
        half = SLAB_FREEDOM / 2
        return [
            Hyperparameter("scale", "HalfCauchy", (1.0,), np.float64(1), local=True),
            Hyperparameter(self.name, "HalfCauchy", (self.global_scale,), self.global_scale),
            Hyperparameter(
                self.name.replace("scale", "slab precision", 1),
                "Gamma",
                (half, half * self.slab**2),
                self.slab**-2,
            ),
        ]

    def scales(self, *values: Array) -> Float[Array, "#row"]:
        local, shared, slab_precision = values
        return local * shared / namespace(local).sqrt(1 + slab_precision * (local * shared) ** 2)

    def log_marginal(self, rows: Float[Array, " row"]) -> NoReturn:
        raise ModelError(
            f"The horseshoe in {self.part!r} has no finite density at zero, so it has no mode and no "
            "log_prior. Use fit() or sample(), or Ridge or Lasso instead."
        )
