"""The markers' mixed model with no events. If all are Gaussian it is in closed form, with no compiling."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import Float

from jmjax.comparators.method import Block
from jmjax.comparators.newton import climb
from jmjax.data.design import Dataset
from jmjax.data.layout import Layout
from jmjax.data.markers import MarkerVisits
from jmjax.infer.blocks import BlockDiagonal
from jmjax.infer.estimate import Failure
from jmjax.infer.maximum_likelihood import maximise
from jmjax.infer.robust import resample, sandwich
from jmjax.infer.start import Start
from jmjax.infer.uncertainty import Reported, invert
from jmjax.kernels.arrays import Array
from jmjax.runtime.progress import Progress
from jmjax.spec.integration import Integration

# The closed form's curvature has (2 * effects)**4 entries, and each subject (2 * effects)**2.
MAX_EFFECTS = 20
MAX_ENTRIES = 20_000_000


class Visits:
    """Gaussian markers' compressed visits side by side, on the coefficients and then the response."""

    def __init__(self, layout: Layout, markers: Sequence[MarkerVisits]) -> None:
        subjects, size, count = len(markers[0].groups.count), len(layout.effects), len(layout.coefficients)
        self.layout, self.sigmas = layout, np.flatnonzero(layout.is_logged)
        # Noise counts as further random effects, which load on one row each.
        self.loading = np.tile(np.eye(size, 2 * size, size), (subjects, 1, 1))
        self.between = np.zeros((subjects, size, count + 1))
        self.owner = np.zeros((len(markers), size))
        self.within: list[tuple[Array, Array]] = []
        for k, marker in enumerate(markers):
            own, compressed = (
                np.array(layout.effects_of(marker.design.name), int),
                marker.regression.compressed,
            )
            columns = np.array([*layout.coefficients_of(marker.design.name)[:-1], count])
            self.loading[:, own[:, None], own] = compressed.root.transpose(2, 0, 1)
            self.between[:, own[:, None], columns] = compressed.between.transpose(2, 0, 1)
            self.owner[k, own] = 1
            self.within.append((columns[compressed.varying], compressed.within.transpose(2, 0, 1).copy()))
        self.spare = np.array([marker.groups.count for marker in markers]).T - self.owner.sum(1)
        self.entries = np.nonzero(layout.mask)


class _Point:
    """The log-likelihood, but for a constant. Its derivatives are in the columns of `scale`."""

    def __init__(self, visits: Visits, weights: Array, free: Array, scale: Array) -> None:
        self.visits, self.weights, self.scale = visits, weights, scale
        count, size = len(visits.layout.coefficients), len(visits.layout.effects)
        self.factor = np.zeros(visits.layout.mask.shape)
        self.factor[visits.entries] = free[count:]
        self.noise, contrast = np.exp(2 * free[visits.sigmas]), np.append(-free[:count], 1)
        loaded = visits.loading[..., :size] @ self.factor
        self.covariance = loaded @ loaded.swapaxes(1, 2) + np.diag(self.noise @ visits.owner)
        self.rest = [rows @ contrast[columns] for columns, rows in visits.within]
        self.squares = np.array([(rest**2).sum(1) for rest in self.rest]).T / self.noise
        try:
            self.precision = np.linalg.inv(self.covariance)
        except np.linalg.LinAlgError:
            self.precision = np.full_like(self.covariance, np.nan)
        residual = visits.between @ contrast
        self.solved = (self.precision @ residual[..., None])[..., 0]
        deviance = np.linalg.slogdet(self.covariance)[1] + (residual * self.solved).sum(1)
        self.value = -weights @ (deviance + self.squares.sum(1) + visits.spare @ np.log(self.noise)) / 2

    def slopes(self) -> tuple[Array, Array]:
        visits, weights, sigmas = self.visits, self.weights, self.visits.sigmas
        (subjects, size), count = self.solved.shape, len(visits.layout.coefficients)
        (rows, columns), wide, fixed = visits.entries, 2 * size, visits.between[..., :-1]
        # How each parameter moves the covariance of the effects and the noise.
        moves = np.zeros((len(self.scale), wide, wide))
        moves[np.arange(count, len(moves)), rows, :size] = self.factor.T[columns]
        moves[sigmas, size:, size:] = (self.noise[:, None] * visits.owner)[..., None] * np.eye(size)
        moves = (moves + moves.swapaxes(1, 2)).reshape(len(moves), wide**2)

        pulled = self.precision @ visits.loading
        self.pull = (self.solved[:, None] @ visits.loading)[:, 0]
        inner = (visits.loading.swapaxes(1, 2) @ pulled).reshape(subjects, wide**2)
        outer = (self.pull[:, :, None] * self.pull[:, None]).reshape(subjects, wide**2)
        scores = (outer - inner) @ moves.T / 2
        in_noise = weights @ scores[:, sigmas]
        scores[:, :count] += (self.solved[:, None] @ fixed)[:, 0]
        scores[:, sigmas] += self.squares - visits.spare

        fourth = (((outer - inner / 2).T * weights) @ inner).reshape((wide,) * 4)
        information = moves @ fourth.swapaxes(1, 2).reshape(wide**2, wide**2) @ moves.T
        in_covariance = (weights @ (outer - inner)).reshape(wide, wide)
        information[count:, count:] -= in_covariance[rows[:, None], rows] * (columns[:, None] == columns)
        information[sigmas, sigmas] += 2 * (weights @ self.squares - in_noise)
        weighted = (fixed * weights[:, None, None]).reshape(subjects * size, count)
        information[:count, :count] += weighted.T @ (self.precision @ fixed).reshape(weighted.shape)
        third = (fixed.swapaxes(1, 2) @ pulled).reshape(subjects, count * wide).T * weights @ self.pull
        cross = third.reshape(count, wide**2) @ moves.T
        for sigma, noise, rest, (own, within) in zip(
            sigmas, self.noise, self.rest, visits.within, strict=True
        ):
            own, within = own[:-1], within[..., :-1]
            if len(own):
                scores[:, own] += (slope := (rest[:, None] @ within)[:, 0] / noise)
                cross[own, sigma] += 2 * weights @ slope
                information[own[:, None], own] += np.einsum("s,sra,srb->ab", weights, within, within) / noise
        information[:count] += cross
        information[:, :count] += cross.T
        self.scores = scores @ self.scale
        return weights @ self.scores, self.scale.T @ information @ self.scale


class MixedModel:
    """Maximum likelihood. Every fit after the first starts from the first one's answer."""

    def __init__(self, dataset: Dataset, progress: Progress) -> None:
        design, self.progress = dataset.design, progress
        self.layout = Layout(replace(design.spec, events={}), design.layout.markers, ())
        self.dataset = replace(dataset, design=replace(design, layout=self.layout), events=())
        size = len(self.layout.effects)
        self.closed_form = (
            all(marker.is_exact and not any(marker.spec.limits) for marker in self.layout.markers)
            and size <= MAX_EFFECTS
            and len(dataset.cohort.ids) * (2 * size) ** 2 <= MAX_ENTRIES
        )
        if self.closed_form:
            start = Start.of(self.dataset)
            self._start, self._scale = start.point, start.scale(self.layout, start.point)
            self._visits, self._first = Visits(self.layout, dataset.markers), True

    def fit(
        self, weights: Float[Array, " subject"], errors: str | None, visits: Visits | None = None
    ) -> tuple[Block, Float[Array, " free"], Float[Array, "subject b"]]:
        """Also the free vector and each subject's mean effects. `visits` replaces the cohort's own."""
        if not self.closed_form:
            return self._integrate(weights, errors)
        layout, start, scale, visits = self.layout, self._start, self._scale, visits or self._visits
        x, point, information = climb(
            lambda x: _Point(visits, weights, start + scale @ x, scale),
            np.zeros(len(start)),
            max(len(weights), 25) ** 0.5,
            "The mixed model",
        )
        free, count = start + scale @ x, len(layout.coefficients)
        if self._first:
            self._start, self._first = free.copy(), False
        if np.linalg.eigvalsh(information[:count, :count])[0] < 1e-6:
            raise Failure("The visits do not determine the mixed model. Remove terms or random effects.")
        sizes = np.linalg.norm(scale, axis=1)
        # What is left of a variance of zero must not pass for a difference between subjects.
        factor = point.factor * (abs(point.factor) > 1e-4 * layout.factor(sizes)).any(1)[:, None]
        effects = point.pull[:, : len(factor)] @ factor @ factor.T
        if errors is None:
            return Block(layout.names, layout.to_reported(free)), free, effects
        inverse, flat, _ = invert(information)
        reported = Reported.at(layout, free, BlockDiagonal([scale]), sizes, flat, np.zeros(0, object))
        if reported.undetermined.any():
            terms = ", ".join(layout.names[k][1] for k in np.flatnonzero(reported.undetermined))
            raise Failure(f"The visits do not determine {terms}. Remove terms or random effects.")
        root = inverse @ point.scores.T if errors == "sandwich" else np.linalg.cholesky(inverse)
        variances = np.where(reported.interior, ((reported.jacobian @ (scale @ root)) ** 2).sum(1), np.nan)
        return Block(layout.names, reported.values, variances, reported.boundary), free, effects

    def _integrate(self, weights: Array, errors: str | None) -> tuple[Block, Array, Array]:
        chosen = np.repeat(np.arange(len(weights)), weights.astype(int))
        dataset = self.dataset if (weights == 1).all() else resample(self.dataset, chosen)
        estimate, found = maximise(dataset, Integration(), self.progress)
        if estimate.problem:
            raise Failure(f"The mixed model failed. {estimate.problem}")
        if errors == "sandwich":
            estimate = sandwich(dataset, estimate, self.progress)
        effects = np.zeros((len(weights), len(self.layout.effects)))
        effects[chosen] = found
        effects[:, [("ranef", f"sd({label})") in estimate.boundary for label in self.layout.labels]] = 0
        block = Block(self.layout.names, estimate.values, estimate.variances, estimate.boundary)
        return block, estimate.free, effects
