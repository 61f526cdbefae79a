"""Laplace's approximation to the integral over the centres' effects, and its exact gradient.

A subject reads only their own centre's effects, so one *pass* over the data moves every centre at once, and
the number of passes does not grow with the centres. Effects are in units of about their prior spread.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jmjax.infer.centres.gaussian import Effects, Matrices, Posterior, Prior, symmetric, times
from jmjax.kernels.arrays import Array

MAX_STEPS, MAX_FAILURES = 60, 4
# Distances from the mode, in posterior standard deviations. Differences of gradients need the first.
TIGHT, LOOSE = 1e-8, 2e-3
# The curvature is measured again when a step leaves more than this share of the distance.
SLOW = 0.2
# The subjects' own rules make a value this much less exact than its gradient.
SLACK = 0.1
# For the curvature; for its derivatives, in posterior standard deviations; and as a share of a shift.
STEP, WIDE_STEP, SHARE = 1e-4, 0.2, 0.01


class Pass(NamedTuple):
    """Each centre's log-likelihood given its effects, and its gradient in them."""

    values: Float[Array, " centre"]
    gradient: Effects
    # Gradients in anything else, which only the caller can read.
    rest: Any


Run = Callable[[Effects], Pass]


class Unsettled(Exception):
    """The parameters are too far out for the centres' effects to have a mode."""


class Sites(NamedTuple):
    """A quadratic for each centre's log-likelihood, from which the next search starts."""

    slope: Effects
    curvature: Matrices


@dataclass(frozen=True)
class Mode:
    posterior: Posterior
    pull: Effects
    at: Pass

    @classmethod
    def find(cls, prior: Prior, run: Run, sites: Sites, tolerance: float) -> "Mode":
        """Newton's steps, on the curvature of the sites for as long as that serves."""
        posterior = prior.given(sites.curvature)
        pull, kept = posterior.pull(sites.slope), np.zeros_like(sites.slope)
        best, before, failures = -np.inf, np.inf if sites.curvature.any() else 0.0, 0
        for _ in range(MAX_STEPS):
            mode = cls(posterior, pull, run(effects := prior.effects(pull)))
            height = mode.at.values - (pull * effects).sum(1) / 2
            height = prior.shared(height + 0 * mode.at.gradient.sum(1)) * prior.members
            if (worse := ~(height >= best - SLACK)).any():
                failures += not np.isfinite(height).all()
                if failures > MAX_FAILURES:
                    break
                pull = np.where(worse[:, None], kept + (pull - kept) / 4, pull)
                continue
            if (distance := mode.distance) < tolerance or before / 2 < distance < 100 * TIGHT:
                return mode
            if distance > SLOW * before:
                mode = mode.measured(run)
            posterior, kept, best, before, pull = mode.posterior, pull, height, distance, pull + mode.step
        raise Unsettled

    @property
    def effects(self) -> Effects:
        return self.posterior.prior.effects(self.pull)

    @property
    def step(self) -> Effects:
        """What is left of the way, in the pull."""
        return self.posterior.pull(self.at.gradient - self.pull)

    @property
    def gains(self) -> Float[Array, " centre"]:
        return ((self.at.gradient - self.pull) * self.posterior.prior.effects(self.step)).sum(1) / 2

    @property
    def reached(self) -> tuple[Effects, Effects]:
        """The pull and the effects at the end of that step."""
        pull = self.pull + self.step
        return pull, self.posterior.prior.effects(pull)

    @property
    def distance(self) -> float:
        return float(abs(2 * self.gains).max() ** 0.5)

    @property
    def sites(self) -> Sites:
        curvature = self.posterior.curvature
        return Sites(self.at.gradient + times(curvature, self.effects), curvature)

    def measured(self, run: Run) -> "Mode":
        """With the curvature here."""
        effects = self.effects
        changes = [
            self.at.gradient - run(effects + STEP * axis).gradient for axis in np.eye(effects.shape[1])
        ]
        if not np.isfinite(curvature := symmetric(np.stack(changes, 1) / STEP)).all():
            raise Unsettled
        return Mode(self.posterior.prior.given(curvature), self.pull, self.at)


@dataclass(frozen=True)
class Integral:
    # Each centre's own logarithm, or equal shares if they are neighbours.
    values: Float[Array, " centre"]
    in_covariance: Float[Array, "effect effect"]
    # The effects' distribution given the data, as a normal.
    posterior: Posterior
    pull: Effects

    @property
    def mean(self) -> Effects:
        return self.posterior.prior.effects(self.pull)


@dataclass(frozen=True)
class Laplace(Integral):
    mode: Mode
    # A root of each covariance, whose first columns are the directions that are furthest from normal.
    root: Matrices
    # With these weights, the passes add up to the gradient in anything else.
    passes: list[tuple[float, Pass]]

    @classmethod
    def at(cls, mode: Mode, run: Run) -> "Laplace":
        """The determinant's gradient is a second difference along each axis, and a shift of the mode."""
        mode = mode.measured(run)
        posterior, prior, effects, at = mode.posterior, mode.posterior.prior, mode.effects, mode.at
        root = np.linalg.cholesky(posterior.covariance)
        sides = [
            [run(effects + way * WIDE_STEP * axis) for way in (1, -1)] for axis in np.moveaxis(root, 2, 0)
        ]
        bends = np.stack([up.gradient + down.gradient - 2 * at.gradient for up, down in sides], 1)
        if not np.isfinite(bends := bends / WIDE_STEP**2).all():
            raise Unsettled
        slope, step = bends.sum(1) / 2, mode.step
        shift = posterior.pull(slope)
        passes = [(WIDE_STEP**-2 / 2, side) for pair in sides for side in pair]
        passes.append((1 / SHARE, run(effects + SHARE * prior.effects(step + shift))))
        passes.append((1 - sum(weight for weight, _ in passes), at))

        values = mode.gains + (slope * prior.effects(step) - mode.pull * effects / 2).sum(1)
        values = prior.shared(at.values + values) - posterior.log_determinant / 2
        skews = bends @ root
        root = root @ np.linalg.eigh(skews.mT @ skews)[1][..., ::-1]
        pull = mode.pull + step
        return cls(values, posterior.gradient(pull, shift), posterior, pull + shift, mode, root, passes)
