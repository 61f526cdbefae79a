"""The profile likelihood when a Cox baseline's events lie in intervals, so that most of its jumps are zero.

Breslow's steps would take thousands of rounds. These are Newton's, bounded at zero, among the jumps that are
positive and the most promising one between each two. The curvature starts as the subjects' squared scores,
and secants correct it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Float, Int

from jmjax.data.batches import Chunk
from jmjax.data.design import Dataset
from jmjax.infer.likelihood import Evaluation, Likelihood
from jmjax.infer.profile import Profile, WithJumps, covariance_root, unsettled
from jmjax.infer.risk_sets import cox_events
from jmjax.integrate.accuracy import Accuracy
from jmjax.kernels.arrays import Array
from jmjax.kernels.baselines import Baseline
from jmjax.runtime import collectives
from jmjax.runtime.blas import one_blas_thread
from jmjax.runtime.precision import real
from jmjax.runtime.progress import Progress

# Jumps are relative to a typical hazard ratio. These stand for 0, where there is still a slope, and infinity.
LEAST, MOST = 1e-9, 1e3
# A large jump that accounts for fewer events than this is on its way to infinity.
SATURATED = 1e-2
RIDGE = 1e-6
# The share of its first error that is left of the jumps while climbing, and in a difference.
LOOSE, IN_DIFFERENCE = 1e-2, 2e-4
# A longer difference needs fewer digits of the jumps.
MAGNIFIED = 100
# In standard errors. Past `FAR`, what was learnt of the curvature no longer holds.
EXACT, STALLED, SETTLED, FAR, TILT = 1e-9, 1e-7, 1e-5, 1.0, 1e-2
MAX_ROUNDS, MAX_BACKTRACKS, MEMORY = 300, 20, 40
# The log of a run of jumps is near enough to normal while its standard error is below this.
MOST_ERROR = 0.35

Sizes = Float[Array, " jump"]


@dataclass(frozen=True)
class _Visit(Evaluation):
    lanes: list[Array]
    jumps: Sizes
    slope: Sizes
    # The events in windows that each jump accounts for.
    claimed: Sizes
    # For each event and chunk, the gradient in its cells' moments.
    in_cells: list[Sequence[Array]]


class Turnbull(WithJumps):
    """A jump is *certain* if an event happened exactly at it. There may be any number of those."""

    def _lay_out(self, dataset: Dataset, chunks: list[Chunk]) -> None:
        super()._lay_out(dataset, chunks)
        self._counts = np.concatenate([own.events for own in self._sets])
        counted = [dataset.events[k].design.spec.is_counted for k in self._events]
        self._unbounded = (self._counts == 0) & ~np.repeat(counted, np.diff(self._firsts))
        self._warm = np.exp(np.concatenate([own.start for own in self._sets])).clip(LEAST, MOST)
        self._secants: list[tuple[Sizes, Sizes]] = []
        # The uncertain jumps that were last free to move, and their covariance by the scores.
        self._scored: tuple[Array, Array] = np.zeros(0, int), np.zeros((0, 0))
        self._exact, self._magnified, self._tilt = EXACT, MAGNIFIED, TILT
        if real() == np.float32:
            self._exact, self._magnified, self._tilt = 1e-5 * self.subjects**0.5, 1, 30 * TILT
        # From the last information: steps in the free vector, and what they do to the jumps.
        self._slopes: tuple[Array, Array, Array] | None = None

    def _forget(self) -> None:
        self._slopes = None

    def _evaluate(self, points: Sequence[Array], accuracy: Accuracy, keep: int) -> Iterator[Evaluation]:
        return (self._solve(free, accuracy, LOOSE, keep, max(SETTLED, self._exact)) for free in points)

    def gradients(
        self, points: Sequence[Float[Array, " free"]], accuracy: Accuracy, near: Array = None
    ) -> Float[Array, "point free"]:
        if near is None:
            return super().gradients(points, accuracy)
        centre, base = self.at(near, accuracy), self._solve(near, accuracy, 0)
        moved = near + self._magnified * (np.array(points) - near)
        found = [self._solve_from(base, free, accuracy) for free in moved]
        if len(points) == len(near):
            self._slopes = near, moved, np.array([each.jumps - base.jumps for each in found])
        return centre.gradient + np.array([each.gradient - base.gradient for each in found]) / self._magnified

    def _solve_from(self, base: _Visit, free: Array, accuracy: Accuracy, tilt: Array = 0.0) -> _Visit:
        found = self._solve(free, accuracy, IN_DIFFERENCE, tilt=tilt)
        if np.isnan(found.value):
            raise unsettled()
        self._warm = base.jumps
        return found

    @np.errstate(all="ignore")
    def _solve(
        self,
        free: Float[Array, " free"],
        accuracy: Accuracy,
        share: float,
        keep: int = 1,
        enough: float = 0.0,
        tilt: Array = 0.0,
    ) -> _Visit:
        """From the last jumps, until this share of their error is left. `tilt` is added to their slope."""
        now, tolerance, error = self._visit(free, self._warm, accuracy, keep, tilt), None, np.inf
        for _ in range(MAX_ROUNDS):
            if not (np.isfinite(now.value) and np.isfinite(now.slope).all()):
                break
            step = self._step(now)
            before, error = error, float(np.sqrt(abs(now.slope @ step)))
            tolerance = tolerance or max(share * min(error, FAR), enough, self._exact)
            # Rounding may leave more than is asked for.
            done = error <= tolerance or 0.9 * before < error < STALLED
            after = now if done else self._advance(free, now, step, accuracy, keep, tilt)
            if after is now and error <= max(tolerance, 100 * SETTLED):
                self._warm = now.jumps
                return now
            if after is now and not self._secants:
                break
            if after is now:
                # Secants of tiny steps are mostly rounding, and can point downhill.
                self._secants, error = [], np.inf
                continue
            change = after.jumps - now.jumps, now.slope - after.slope
            self._secants = [*self._secants[-MEMORY:], change] if error > 30 * self._exact else self._secants
            if error > FAR:
                self._secants, self._scored = self._secants[-1:], (np.zeros(0, int), np.zeros((0, 0)))
            now = after
        return replace(now, value=np.nan, lanes=[own * np.nan for own in now.lanes])

    def _advance(
        self, free: Array, now: _Visit, step: Sizes, accuracy: Accuracy, keep: int, tilt: Array
    ) -> _Visit:
        """`now` itself if no part of the step is uphill."""
        for _ in range(MAX_BACKTRACKS):
            shrunk = now.jumps * np.exp(np.minimum(step / now.jumps, 0))
            jumps = np.where((self._counts > 0) & (step < 0), shrunk, now.jumps + step)
            after = self._visit(
                free, np.where(jumps < 2 * LEAST, LEAST, jumps.clip(max=MOST)), accuracy, keep, tilt
            )
            promised, gained = now.slope @ step, after.value - now.value
            # Near the optimum, slopes judge a step better than values do.
            if promised > 1e-2 and gained > 1e-4 * promised:
                return after
            if promised < 1 and gained > -1e-2 and after.slope @ step > -0.9 * promised:
                return after
            step = step / 2.5
        return now

    def _visit(self, free: Array, jumps: Sizes, accuracy: Accuracy, keep: int, tilt: Array) -> _Visit:
        logs = self._split(np.log(jumps))
        at, expected, in_cells = self._measure(free, logs, accuracy, keep)
        claimed = np.concatenate([*map(lambda own, *given: own.claimed(*given), self._sets, logs, in_cells)])
        return _Visit(
            at.value + (tilt * jumps).sum(),
            at.gradient,
            at.covariance_gradient,
            list(at.lanes),  # type: ignore[arg-type]
            jumps,
            (self._counts - expected) / jumps + tilt,
            claimed,
            in_cells,
        )

    @one_blas_thread()
    def _step(self, now: _Visit) -> Sizes:
        """The bounded Newton step, through the multipliers of the jumps that it takes to zero."""
        from scipy import linalg, optimize

        jumps, uncertain, endless = now.jumps, self._counts == 0, self._endless(now)
        chosen = np.flatnonzero(uncertain & ~endless & ((jumps > LEAST) | _peaks(now.slope, jumps > LEAST)))
        given = np.vstack([now.slope, chosen[:, None] == np.arange(len(jumps))])
        solved = self._inverse_times(now, chosen, given)
        step, columns = solved[0], solved[1:]
        if ((room := jumps[chosen] + step[chosen] - LEAST) < 0).any():
            scale = np.sqrt(np.diag(covariance := columns[:, chosen]))
            root = covariance_root((covariance + covariance.T) / 2 / scale / scale[:, None])
            pushes = optimize.nnls(root.T, -linalg.lstsq(root, room / scale)[0], maxiter=100 * len(room))[0]
            step = step + pushes / scale @ columns
            step[chosen] = np.where(pushes > 0, LEAST - jumps[chosen], step[chosen])
        # What a jump gains on its way to infinity is next to nothing, and must not count as a promise.
        now.slope[endless] = np.where(jumps < MOST, now.slope * jumps / MOST, 0)[endless]
        return np.where(endless, MOST - jumps, step)

    def _endless(self, now: _Visit) -> Bool[Array, " jump"]:
        """The jumps that nobody is seen to outlast."""
        rising = now.slope * now.jumps > -SATURATED * np.where(now.jumps < MOST, 1e-3, 1)
        return rising & (
            (now.jumps >= MOST) | (self._unbounded & (now.jumps > 1) & (now.claimed < SATURATED))
        )

    def _inverse_times(
        self, now: _Visit, chosen: Int[Array, " chosen"], rows: Float[Array, "row jump"]
    ) -> Float[Array, "row jump"]:
        """By limited-memory BFGS, among the certain jumps and the `chosen`."""
        moving = np.append(chosen, certain := np.flatnonzero(self._counts))
        pairs = [
            (s[moving], y[moving]) for s, y in self._secants if not np.delete(s, moving).any() and s @ y > 0
        ]
        found, shares = rows[:, moving], []
        for step, change in reversed(pairs):
            shares.append(found @ step / (step @ change))
            found -= shares[-1][:, None] * change
        found[:, : len(chosen)] = found[:, : len(chosen)] @ self._by_scores(now, chosen)
        found[:, len(chosen) :] *= now.jumps[certain] ** 2 / (self._counts + now.claimed.clip(0))[certain]
        for (step, change), share in zip(pairs, reversed(shares), strict=True):
            found += (share - found @ change / (step @ change))[:, None] * step
        whole = np.zeros(rows.shape)
        whole[:, moving] = found
        return whole

    def _by_scores(self, now: _Visit, chosen: Int[Array, " chosen"]) -> Float[Array, "chosen chosen"]:
        if not np.array_equal(chosen, self._scored[0]):
            marked = self._split(np.isin(np.arange(len(now.jumps)), chosen))
            each = zip(self._sets, now.in_cells, marked, strict=True)
            scores = np.hstack(
                [own.scores(cells, np.flatnonzero(on), self._subject) for own, cells, on in each]
            )
            products = collectives.total(scores.T @ scores)
            typical = now.jumps[chosen] + np.median(now.jumps[now.jumps > LEAST])
            products += RIDGE * np.diag(np.diag(products) + typical**-2)
            self._scored = chosen, np.linalg.inv(products)
        return self._scored[1]

    def baselines(self, free: Float[Array, " free"], accuracy: Accuracy) -> dict[str, Baseline]:
        """Their errors take the jumps that are zero as known to be so."""
        base = self._solve(free, accuracy, 0)
        jumps = np.where(self._endless(base), MOST, base.jumps * (base.jumps > LEAST))
        finite = np.flatnonzero((self._counts == 0) & (jumps > 0) & ~self._endless(base))
        runs = [self._runs(base, k, finite) for k in range(len(self._sets))]
        shares, errors = np.vstack(runs), np.zeros((sum(map(len, runs)), 1))
        if self._slopes is not None:
            centre, points, changes = self._slopes
            moves = np.repeat(
                [self._levels(point) - self._levels(centre) for point in points], [*map(len, runs)], 1
            )
            slopes = np.linalg.solve(points - centre, changes @ shares.T + moves) if len(centre) else moves
            covariance = np.zeros((len(shares),) * 2)
            rough = (self._inverse_times(base, finite, shares) * shares).sum(1)
            for k in np.flatnonzero(rough > 0):
                size = self._tilt / rough[k] ** 0.5
                tilted = self._solve_from(base, free, accuracy, size * shares[k])
                covariance[k] = shares @ (tilted.jumps - base.jumps) / size
            errors = np.hstack([slopes.T, covariance_root((covariance + covariance.T) / 2)])
        each = zip(self._sets, self._split(jumps), self._levels(free), strict=True)
        ends = itertools.pairwise(np.cumsum([0, *map(len, runs)]))
        return {
            own.name: own.baseline(sizes, level, errors[first:last])
            for (own, sizes, level), (first, last) in zip(each, ends, strict=True)
        }

    def _runs(self, base: _Visit, event: int, finite: Int[Array, " chosen"]) -> Float[Array, "block jump"]:
        """The slope of each block's log in the jumps, for as many blocks as are known well enough."""
        own, span = self._sets[event], slice(*self._firsts[event : event + 2])
        positive = base.jumps[span] > LEAST
        sizes = base.jumps[span] * (positive & ~self._endless(base)[span])
        for count in range(own.most_blocks(positive), 0, -1):
            member = (own.blocks(positive, count) == np.arange(own.strata * count)[:, None]) & (sizes > 0)
            shares = np.zeros((len(member), len(base.jumps)))
            shares[:, span] = member / (member @ sizes + LEAST)[:, None]
            variances = (self._inverse_times(base, finite, shares) * shares).sum(1)
            if own.is_timed or variances.max() < MOST_ERROR**2:
                break
        return shares


def likelihood_to_maximise(dataset: Dataset, progress: Progress, exact_gradient: bool) -> Likelihood:
    untimed = [dataset.events[k].design.spec.is_interval for k in cox_events(dataset)]
    kind = Turnbull if any(untimed) else Profile if untimed else Likelihood
    return kind(dataset, progress, exact_gradient=exact_gradient)


def _peaks(slope: Sizes, positive: Bool[Array, " jump"]) -> Bool[Array, " jump"]:
    """In each run of zeros, the one that would gain the most, if it would gain."""
    run, gain = np.cumsum(positive), np.where(positive, 0, slope)
    order = np.lexsort((gain, run))
    best = order[np.diff(run[order], append=-1) != 0]
    return np.isin(np.arange(len(slope)), best[gain[best] > 0])
