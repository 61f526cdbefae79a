"""The likelihood with Cox baselines profiled out.

At its maximum, each jump is the events at its time over the exposure expected then (Breslow's estimate, given
the data). The kernel's gradient gives those exposures. Secants speed that fixed point up, and correct the
gradient for what is left of it. Differences of that gradient are then the profile information.
"""

from __future__ import annotations

import abc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import jax
import numpy as np
from jaxtyping import Float

from jmjax.data.batches import Chunk
from jmjax.data.design import Dataset
from jmjax.infer.estimate import Failure
from jmjax.infer.likelihood import Evaluation, Likelihood, Model, Shares, Subjects
from jmjax.infer.risk_sets import RiskSets, cox_events, in_alternatives, with_moments, without_jumps
from jmjax.integrate.accuracy import Accuracy
from jmjax.integrate.marginal import log_marginal
from jmjax.integrate.rules import Nodes
from jmjax.kernels.arrays import Array
from jmjax.kernels.baselines import Baseline
from jmjax.kernels.parameters import Parameters
from jmjax.runtime import collectives
from jmjax.runtime.precision import real

# The share of its first error that is left of the jumps while climbing, and in a difference.
LOOSE, IN_DIFFERENCE = 0.15, 2e-3
# In standard errors.
EXACT, PROBE = 1e-8, 1e-5
# In float32, as shares of the jumps.
SINGLE_EXACT, SINGLE_PROBE = 2e-6, 2e-3
MAX_ROUNDS, MAX_SECANTS = 200, 60


@dataclass(frozen=True)
class _WithExposures:
    """As `BatchGradient`, followed by the gradient in the moments of these events' jumps."""

    hold_nodes: bool
    events: tuple[int, ...]

    def __call__(
        self, rule: Nodes, parameters: Parameters, model: Model, subjects: Subjects, jumps: tuple[Array, Any]
    ) -> Shares:
        (kernel, time_rules), (batch, sign), (levels, moments) = model, subjects, jumps

        def each(parameters: Parameters, prior_mean: Array, moments: list[Array]) -> Array:
            shifted, common = in_alternatives(replace(batch, prior_mean=prior_mean), self.events, moments)
            measured = with_moments(kernel, self.events, levels, common)
            return log_marginal(measured, parameters, shifted, time_rules, rule, hold_nodes=self.hold_nodes)

        values, pull_back = jax.vjp(each, parameters, batch.prior_mean, moments)
        gradient, in_mean, in_moments = pull_back(sign)
        return ((values * sign).sum(), gradient), (values * sign, in_mean, *in_moments)


@dataclass(frozen=True)
class _Visit(Evaluation):
    """Log jumps and their steps are times the root of their events, so one unit is about a standard error."""

    lanes: list[Array]
    jumps: Float[Array, " jump"]
    # The step to Breslow's estimate.
    residual: Float[Array, " jump"]

    @property
    def state(self) -> Float[Array, " jump+gradients"]:
        return np.concatenate([self.jumps, self.gradient, self.covariance_gradient.ravel()])


class _Secants:
    """What removing a residual does to a visit's `state`: Breslow's step, with Broyden's corrections."""

    def __init__(self, jumps: int, state: int) -> None:
        self.reads, self.adds = np.zeros((0, jumps)), np.zeros((0, state))

    def __call__(self, residual: Float[Array, " jump"]) -> Float[Array, " state"]:
        change = self.reads @ residual @ self.adds
        change[: len(residual)] += residual
        return change

    def unexplored(self, residual: Float[Array, " jump"]) -> Float[Array, " jump"]:
        return residual - self.reads @ residual @ self.reads

    def learn(self, before: _Visit, after: _Visit, linear: bool = False) -> None:
        """Where all is `linear`, a new secant leaves the earlier ones true."""
        removed = before.residual - after.residual
        read = self.unexplored(removed) if linear else removed
        if (size := np.linalg.norm(read)) > 0:
            add = (after.state - before.state - self(removed)) / size
            self.reads, self.adds = np.vstack([self.reads, read / size]), np.vstack([self.adds, add])


class WithJumps(Likelihood, abc.ABC):
    """The likelihood at given jumps. A subclass finds the best."""

    plain = False
    _warm: Float[Array, " jump"]

    def _lay_out(self, dataset: Dataset, chunks: list[Chunk]) -> None:
        super()._lay_out(dataset, chunks)
        self._events = cox_events(dataset)
        self._sets = [RiskSets(dataset, k, self.kernel.hazards[k], chunks) for k in self._events]
        self.kernel = without_jumps(self.kernel, self._events)
        self._firsts = np.cumsum([0, *(len(own.events) for own in self._sets)])

    @abc.abstractmethod
    def _solve(self, free: Float[Array, " free"], accuracy: Accuracy, share: float) -> Evaluation:
        """From the last jumps, until this share of their error is left."""

    @abc.abstractmethod
    def _forget(self) -> None:
        """Whatever was in terms of the free vector."""

    def use(self, layout: Any) -> None:
        super().use(layout)
        self._forget()

    def follow(self, other: Any) -> None:
        super().follow(other)
        self._warm = other._warm

    def gradients(
        self, points: Sequence[Float[Array, " free"]], accuracy: Accuracy, near: Array = None
    ) -> Float[Array, "point free"]:
        return np.array([self._solve(free, accuracy, 0).gradient for free in points])

    def by_subject_at(
        self, points: Sequence[Array], accuracy: Accuracy
    ) -> Iterator[Float[Array, " subject"]]:
        for free in points:
            yield self.of_subjects(self._solve(free, accuracy, 0).values)

    def _split(self, values: Float[Array, " jump"]) -> list[Float[Array, " own"]]:
        return np.split(values, self._firsts[1:-1])

    def _levels(self, free: Float[Array, " free"]) -> Float[Array, " event"]:
        return np.array([own.level(free[: len(self.layout.coefficients)]) for own in self._sets])

    def _measure(
        self, free: Float[Array, " free"], log_jumps: list[Array], accuracy: Accuracy, keep: int
    ) -> tuple[Evaluation, Float[Array, " jump"], list[Sequence[Array]]]:
        """With the events expected at each jump, and each chunk's gradient in its moments."""
        levels, slots = self._levels(free), [accuracy.time_slots[k] for k in self._events]
        moments = list(map(RiskSets.moments, self._sets, log_jumps, slots))
        (found,) = self.over_chunks(
            _WithExposures(self.hold_nodes, self._events),
            [self.layout.parameters(free)],
            accuracy,
            keep=2 + len(moments),
            beside=[(levels, list(own)) for own in zip(*moments, strict=True)],
        )
        at, lanes, expected = self._gather(free, found), [found[k] for k in range(max(keep, 1))], []
        value, count = at.value, len(self.layout.coefficients)
        in_cells: list[Sequence[Array]] = [found.by_chunk(2 + k) for k in range(len(moments))]
        for own, logs, cells in zip(self._sets, log_jumps, in_cells, strict=True):
            at_events = own.at_events(logs, len(self._sign))
            value, lanes[0] = value + collectives.total(at_events.sum()), lanes[0] + at_events
            expected.append(own.expected(logs, cells))
            at.gradient[:count] += (own.events - expected[-1]).sum() * own.level_gradient(free[:count])
        return replace(at, value=value, lanes=lanes), np.concatenate(expected), in_cells


class Profile(WithJumps):
    def _lay_out(self, dataset: Dataset, chunks: list[Chunk]) -> None:
        super()._lay_out(dataset, chunks)
        self._roots = np.sqrt(np.concatenate([own.events for own in self._sets]))
        self._warm = self._roots * np.concatenate([own.start for own in self._sets])
        self._secants = self._no_secants()
        self._exact, self._probe = EXACT, PROBE
        if real() == np.float32:
            self._exact, self._probe = np.linalg.norm(self._roots) * np.array([SINGLE_EXACT, SINGLE_PROBE])
        # From the last information: steps in the free vector, what they do to the jumps, and its secants.
        self._slopes: tuple[Array, Array, Array, _Secants] | None = None

    def _no_secants(self) -> _Secants:
        size = len(self._roots)
        return _Secants(size, size + self.layout.size + len(self.layout.effects) ** 2)

    def _forget(self) -> None:
        self._secants, self._slopes = self._no_secants(), None

    def _evaluate(self, points: Sequence[Array], accuracy: Accuracy, keep: int) -> Iterator[Evaluation]:
        return (self._solve(free, accuracy, LOOSE, keep) for free in points)

    def gradients(
        self, points: Sequence[Float[Array, " free"]], accuracy: Accuracy, near: Array = None
    ) -> Float[Array, "point free"]:
        if near is None:
            return super().gradients(points, accuracy)
        centre = self.at(near, accuracy)
        assert isinstance(centre, _Visit)
        base, secants, changes = self._visit(near, centre.jumps, accuracy), self._no_secants(), []
        for free in points:
            moved = self._visit(free, base.jumps, accuracy)
            residual = moved.residual - base.residual
            while np.linalg.norm(left := secants.unexplored(residual)) > IN_DIFFERENCE * self._probe:
                if len(secants.reads) > MAX_ROUNDS + 2 * len(points):
                    raise unsettled()
                probe = base.jumps + self._probe * left / np.linalg.norm(left)
                secants.learn(base, self._visit(near, probe, accuracy), linear=True)
            changes.append((moved.state - base.state, residual))
        found = np.array([change + secants(residual) for change, residual in changes])
        size = len(self._roots)
        if len(points) == len(near):
            self._slopes, self._secants = (
                (near, np.array(points), found[:, :size], secants),
                self._no_secants(),
            )
            self._secants.reads, self._secants.adds = secants.reads, secants.adds
        return centre.gradient + found[:, size : size + len(near)]

    @np.errstate(all="ignore")
    def _solve(self, free: Float[Array, " free"], accuracy: Accuracy, share: float, keep: int = 1) -> _Visit:
        size, now = len(self._roots), self._visit(free, self._warm, accuracy, keep)
        error = float(np.linalg.norm(now.residual))
        tolerance = max(share * min(error, 10), self._exact)
        for _ in range(MAX_ROUNDS):
            if not error > tolerance:
                break
            if len(self._secants.reads) > MAX_SECANTS + self.layout.size:
                self._secants = self._no_secants()
            step = self._secants(now.residual)[:size]
            after = self._visit(free, now.jumps + step, accuracy, keep)
            if len(self._secants.reads) and not np.linalg.norm(after.residual) < 2 * error:
                self._secants = self._no_secants()
                continue
            # Far from the fixed point, a secant would mislead more than it tells.
            if abs(step / self._roots).max() < 1:
                self._secants.learn(now, after)
            now, error = after, float(np.linalg.norm(after.residual))
        if not error <= max(tolerance, 1e-4):
            return replace(now, value=np.nan, lanes=[own * np.nan for own in now.lanes])
        step, gradient, in_covariance = np.split(self._secants(now.residual), [size, size + len(free)])
        rise = now.residual @ step / 2
        now.values[0] += rise * (collectives.rank() == 0)
        self._warm = now.jumps + step
        in_covariance = now.covariance_gradient + in_covariance.reshape(now.covariance_gradient.shape)
        return _Visit(
            now.value + rise, now.gradient + gradient, in_covariance, now.lanes, self._warm, 0 * step
        )

    @np.errstate(all="ignore")
    def _visit(
        self, free: Float[Array, " free"], jumps: Float[Array, " jump"], accuracy: Accuracy, keep: int = 1
    ) -> _Visit:
        at, expected, _ = self._measure(free, self._split(jumps / self._roots), accuracy, keep)
        # Where few have entered, the divisors can take all of the exposure for a while.
        residual = -self._roots * np.log(np.maximum(expected / self._roots**2, 1e-3))
        return _Visit(at.value, at.gradient, at.covariance_gradient, cast(list, at.lanes), jumps, residual)

    def baselines(self, free: Float[Array, " free"], accuracy: Accuracy) -> dict[str, Baseline]:
        """With the jumps at these parameters, and their errors if the information has been taken."""
        jumps = self._split(np.exp(self._solve(free, accuracy, 1e-2).jumps / self._roots))
        counts = [own.most_blocks(sizes > 0) for own, sizes in zip(self._sets, jumps, strict=True)]
        firsts = np.cumsum([0, *(own.strata * n for own, n in zip(self._sets, counts, strict=True))])
        errors = np.zeros((firsts[-1], 1))
        if self._slopes is not None:
            each = zip(self._sets, jumps, counts, firsts, strict=False)
            block = np.concatenate(
                [own.blocks(sizes > 0, count) + first for own, sizes, count, first in each]
            )
            shares = np.concatenate(jumps) / np.bincount(block, np.concatenate(jumps))[block]
            errors = self._errors(block, shares / self._roots, np.diff(firsts))
        fitted = map(RiskSets.baseline, self._sets, jumps, self._levels(free), np.split(errors, firsts[1:-1]))
        return {own.name: baseline for own, baseline in zip(self._sets, fitted, strict=True)}

    def _errors(self, block: Array, weights: Float[Array, " jump"], counts: Array) -> Array:
        """The slopes of each block's log in the free vector, beside a root of their covariance given it."""
        assert self._slopes is not None
        centre, points, changes, secants = self._slopes

        def by_block(rows: Float[Array, "row jump"]) -> Float[Array, "row block"]:
            return np.array([np.bincount(block, weights * row, counts.sum()) for row in rows]).reshape(
                -1, counts.sum()
            )

        in_level = np.repeat([self._levels(point) - self._levels(centre) for point in points], counts, 1)
        slopes = np.linalg.solve(points - centre, by_block(changes) + in_level) if len(centre) else in_level
        covariance = by_block(secants.adds[:, : len(block)]).T @ by_block(secants.reads)
        covariance = (covariance + covariance.T) / 2 + np.diag(by_block(weights[None])[0])
        return np.hstack([slopes.T, covariance_root(covariance)])


def covariance_root(covariance: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """Secants give the covariance only nearly, so a direction may fall below zero."""
    try:
        return np.linalg.cholesky(covariance + 1e-16 * np.eye(len(covariance)))
    except np.linalg.LinAlgError:
        values, vectors = np.linalg.eigh(covariance)
        return vectors * np.sqrt(values.clip(0))


def unsettled() -> Failure:
    return Failure("The jumps of a Cox baseline did not settle. Use baseline='pspline'.")
