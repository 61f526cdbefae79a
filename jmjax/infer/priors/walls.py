"""Keeping a bound model's terms inside the range of their priors."""

from __future__ import annotations

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jmjax.data.layout import Layout
from jmjax.infer.priors.assign import POSITIVE
from jmjax.infer.priors.density import Prior
from jmjax.kernels.arrays import Array, namespace


@dataclass(frozen=True)
class Walls:
    """A smooth clip of the terms with bounded priors. It is one to one, and moves little that is inside."""

    terms: Int[Array, " term"]
    # Positive terms are clipped on the log scale, which `limits` and `softness` are then on.
    logged: Bool[Array, " term"]
    limits: Float[Array, "2 term"]
    softness: Float[Array, " term"]

    @classmethod
    def of(
        cls, layout: Layout, prior: Prior | None, free: Array, steps: Float[Array, "free free"]
    ) -> "Walls":
        """Each wall is about one step thick."""
        bounds = prior.bounds if prior else np.zeros((2, 0))
        logged = np.isin(layout.kinds[: bounds.shape[1]], POSITIVE)
        with np.errstate(all="ignore"):
            limits = np.where(logged, np.log(bounds), bounds)
        terms = np.flatnonzero(np.isfinite(limits).any(0))
        here = layout.to_reported(free)[terms]
        changes = [layout.to_reported(free + d)[terms] - here for d in 1e-4 * steps.T]
        sizes = np.linalg.norm(changes, axis=0) / 1e-4 / np.where(logged[terms], here, 1.0)
        lower, upper = limits[:, terms]
        return cls(terms, logged[terms], limits[:, terms], np.minimum(sizes, (upper - lower) / 4))

    def _read(self, reported: Array) -> Float[Array, " term"]:
        xp, values = namespace(reported), reported[self.terms]
        return xp.where(self.logged, xp.log(xp.where(self.logged, values, 1.0)), values)

    def _write(self, reported: Array, values: Float[Array, " term"]) -> Float[Array, " reported"]:
        xp, index = namespace(values), np.arange(len(reported))
        index[self.terms] = len(reported) + np.arange(len(self.terms))
        values = xp.where(self.logged, xp.exp(xp.where(self.logged, values, 0.0)), values)
        return xp.concatenate([reported, values])[index]

    def start(self, layout: Layout, free: Float[Array, " free"]) -> Float[Array, " reported"]:
        """The nearest terms that are clear of the walls."""
        lower, upper = self.limits + [[1], [-1]] * self.softness
        # A shape moves first, so that the intercept follows it and the hazard keeps its level.
        free, shapes = free.copy(), layout.kinds[self.terms] == "shape"
        free[self.terms[shapes]] = np.clip(free[self.terms[shapes]], lower[shapes], upper[shapes])
        reported = layout.to_reported(free, orient=False)
        return self._write(reported, np.clip(self._read(reported), lower, upper))

    def clip(self, reported: Float[Array, " reported"]) -> tuple[Float[Array, " reported"], Float[Array, ""]]:
        """The terms inside the walls, and the log Jacobian up to a constant."""
        values, (lower, upper) = self._read(reported), self.limits
        below, above = (jnp.logaddexp(0, gap / self.softness) for gap in (lower - values, values - upper))
        shift = self.softness * (below - above)
        return self._write(reported, values + shift), (self.logged * shift - below - above).sum()

    def unclip(self, reported: Float[Array, " reported"]) -> Float[Array, " reported"]:
        xp, values, (lower, upper) = namespace(reported), self._read(reported), self.limits
        below, above = (xp.log(-xp.expm1(gap / self.softness)) for gap in (lower - values, values - upper))
        return self._write(reported, values + self.softness * (below - above))
