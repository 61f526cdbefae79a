"""Who is at risk at each jump of a Cox baseline, as running sums whose cost is linear in subjects."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jmjax.data.assemble import atom_positions
from jmjax.data.atoms import RATE
from jmjax.data.batches import Chunk
from jmjax.data.design import Dataset
from jmjax.data.places import UNIT
from jmjax.data.tables import refuse
from jmjax.errors import ModelError
from jmjax.kernels.arrays import Array, namespace
from jmjax.kernels.baselines import Baseline
from jmjax.kernels.baselines.base import distinct
from jmjax.kernels.baselines.cox import ALL_BLOCKS, BLOCKS, MOMENTS, Jumps, Measured, in_runs, just_before
from jmjax.kernels.baselines.strata import unstratified, with_each
from jmjax.kernels.hazards import EventData, Hazard
from jmjax.kernels.joint import Batch, JointKernel
from jmjax.runtime import collectives, pooled


def cox_events(dataset: Dataset) -> tuple[int, ...]:
    if not dataset.design.layout.size:
        raise ModelError(
            "A cox baseline has no terms, so this model has nothing to estimate. Add a covariate, or use "
            "baseline='pspline' or 'discrete'."
        )
    return tuple(k for k, risk in enumerate(dataset.events) if risk.design.spec.baseline == "cox")


def without_jumps(kernel: JointKernel, events: Sequence[int]) -> JointKernel:
    """The table of jumps would give each cohort a shape of its own."""
    hazards = list(kernel.hazards)
    for k in events:
        hazards[k] = replace(hazards[k], strata=None, baseline_weights=hazards[k].baseline_weights[:1])
    bare = replace(kernel, hazards=tuple(hazards))
    return with_moments(bare, events, np.zeros(len(events)), np.zeros((len(events), 0)))


def with_moments(kernel: JointKernel, events: Sequence[int], levels: Array, moments: Array) -> JointKernel:
    hazards: list[Any] = list(kernel.hazards)
    for k, level, own in zip(events, levels, moments, strict=True):
        hazards[k] = replace(hazards[k], baseline=Measured(hazards[k].baseline.segments, level, own))
    return replace(kernel, hazards=tuple(hazards))


def in_alternatives(batch: Batch, events: Sequence[int], moments: list[Array]) -> tuple[Batch, list[Array]]:
    """The batch with the moments of its alternatives' pieces, and those of the pieces that are common."""
    if batch.unseen is None:
        return batch, moments
    varying, common = list(batch.unseen.events), []
    for k, own in zip(events, moments, strict=True):
        pieces, shape = batch.events[k].bounds.shape[1], varying[k].bounds[:, 0].shape
        varying[k] = replace(varying[k], moments=own[:, pieces:].reshape(-1, *shape).swapaxes(0, 1))
        common.append(own[:, :pieces])
    return replace(batch, unseen=replace(batch.unseen, events=tuple(varying))), common


class RiskSets:
    """Jumps are in order of stratum and time. A *cell* is one piece of one lane, through all chunks."""

    def __init__(self, dataset: Dataset, index: int, hazard: Hazard, chunks: list[Chunk]) -> None:
        self._risk, self.name = dataset.events[index], dataset.events[index].design.name
        self.is_timed = not self._risk.design.spec.is_interval
        self.strata = 1 if hazard.strata is None else len(hazard.strata)
        firsts = np.cumsum([0, *(len(chunk.sign) for chunk in chunks)])
        cells = [_cells(hazard, chunk, index, first) for chunk, first in zip(chunks, firsts, strict=False)]
        self._shapes = [own[0].shape for own in cells]
        self._firsts = np.cumsum([0, *(p * n for p, n in self._shapes)]).tolist()
        start, stop, stratum, lane, sign, happened, window, once = (
            np.concatenate([own.ravel() for own in each]) for each in zip(*cells, strict=True)
        )
        event = np.flatnonzero(happened * sign * once)

        self._frozen = cast(Any, unstratified(self._risk.design.baseline))
        self._times = distinct(collectives.joined(stop[event])) if self.is_timed else self._frozen.times
        thresholds, width = just_before(self._times), len(self._times) + 1
        first, last = (stratum * width + np.searchsorted(thresholds, t, "right") for t in (start, stop))
        keys = np.unique(collectives.joined(last[event]))
        if not self.is_timed:
            self._lane, self._window = lane, (window * sign > 0) & (last > first)
            ends = [
                np.bincount(key[self._window] + 1, minlength=self.strata * width + 1) for key in (first, last)
            ]
            keys = np.union1d(keys, np.flatnonzero(collectives.total(np.cumsum(ends[0] - ends[1]))))
        self.lane, self.jump = lane[event], np.searchsorted(keys, last[event])
        self.events = collectives.total(np.bincount(self.jump, minlength=len(keys))) * 1.0
        self._first, self._last = (np.searchsorted(keys, key, "right") for key in (first, last))
        self._stratum, self._time = keys // width, keys % width - 1
        segments = cast(Jumps, hazard.baseline).segments
        self._powers = segments.powers(thresholds[self._time], MOMENTS)

        at_risk = collectives.total(self._covering(sign * once))
        if (alone := at_risk[self.jump] < 0.5).any():
            subjects = np.concatenate([chunk.subject for chunk in chunks])[self.lane[alone]]
            refuse(
                f"{self.name!r} happens when nobody is yet at risk, where a cox hazard is not finite,",
                dataset.cohort.ids[np.unique(subjects)],
                "Give the event a time just after the start.",
                "subject",
            )
        sizes = self.events / np.maximum(at_risk, 0.5)
        if not self.is_timed:
            rate = collectives.total(self._risk.count) / collectives.total((stop - start) @ (sign * once))
            sizes = np.where(self.events > 0, sizes, rate * self._first_widths())
        self.start = np.log(sizes + 1e-300)
        self._positions = np.array(atom_positions(self._risk, dataset.design.layout), int)
        if mixture := dataset.design.whole.layout.mixture:
            # Any level will do, so it is the first class's.
            self._positions = np.append(mixture.coefficients[0], UNIT)[self._positions]
        self._means = self._mean_atoms()

    def _first_widths(self) -> Float[Array, " jump"]:
        """The time that each stands for, of the fewest jumps that leave no window without one."""
        opened = np.full(len(self.events) + 1, -1)
        np.maximum.at(opened, self._last[self._window], self._first[self._window])
        chosen = [-1]
        for jump, first in enumerate(np.max(collectives.gather(opened), 0)[1:].tolist()):
            if first > chosen[-1] or self.events[jump]:
                chosen.append(jump)
        times, widths = self._times[self._time[chosen[1:]]], np.zeros(len(self.events))
        gaps = np.diff(times, prepend=np.inf)
        widths[chosen[1:]] = np.where(gaps > 0, gaps, times - self._frozen.origin)
        return widths

    def _mean_atoms(self) -> Float[Array, " atom"]:
        risk = self._risk
        piece = np.flatnonzero(risk.ends_in_event)
        curves = np.reshape(
            [curve(risk.pieces.bounds[1, piece]) for curve in risk.curves], (len(risk.curves), len(piece))
        )
        fixed = [atom.slot == RATE and not atom.effect for atom in risk.atoms]
        return pooled.mean((risk.multiplier_columns(piece) * curves[risk.curve_of_atom]).T) * fixed

    def level(self, coefficients: Float[Array, " coefficient"]) -> float:
        """Less the mean predictor at the events. Jumps are relative to it, and so move little."""
        return -namespace(coefficients).append(coefficients, 1.0)[self._positions].prod(0) @ self._means

    def level_gradient(self, coefficients: Float[Array, " coefficient"]) -> Float[Array, " coefficient"]:
        slopes = np.append(coefficients, 1.0)[self._positions[::-1]] * self._means
        size = len(coefficients) + 1
        return -np.bincount(self._positions.ravel() % size, slopes.ravel(), size)[:-1]

    def running_sums(self, log_jumps: Float[Array, " jump"], count: int) -> Float[Array, "moment 1+jump"]:
        xp, powers = namespace(log_jumps), self._powers[:count]
        return xp.hstack([np.zeros((len(powers), 1)), xp.cumsum(xp.exp(log_jumps) * powers, 1)])

    def cells_of(self, chunk: int) -> list[Int[Array, "piece lane"]]:
        """How many jumps come before each cell's start, and before its end."""
        own = slice(*self._firsts[chunk : chunk + 2])
        return [passed[own].reshape(self._shapes[chunk]) for passed in (self._first, self._last)]

    def moments(
        self, log_jumps: Float[Array, " jump"], count: int
    ) -> list[Float[Array, "moment piece lane"]]:
        """For each chunk."""
        sums = self.running_sums(log_jumps, count)
        cells = sums.take(self._last, 1) - sums.take(self._first, 1)
        if not self.is_timed:
            # A window may hold one jump of next to nothing, which a difference would lose.
            alone = np.flatnonzero(self._window & (self._last - self._first == 1))
            cells[:, alone] = (np.exp(log_jumps) * self._powers[:count])[:, self._first[alone]]
        return [
            cells[:, a : a + p * n].reshape(-1, p, n)
            for a, (p, n) in zip(self._firsts, self._shapes, strict=False)
        ]

    def expected(self, log_jumps: Float[Array, " jump"], gradients: Sequence[Array]) -> Float[Array, " jump"]:
        """The events expected at each jump, from each chunk's gradient in its moments."""
        return -self._slope(log_jumps, self._in_cells(gradients))

    def claimed(self, log_jumps: Float[Array, " jump"], gradients: Sequence[Array]) -> Float[Array, " jump"]:
        """What the windows add to the slope in each jump's log."""
        if self.is_timed:
            return 0 * log_jumps
        return self._slope(log_jumps, self._in_cells(gradients) * self._window)

    def _in_cells(self, gradients: Sequence[Array]) -> Float[Array, "moment cell"]:
        return np.hstack([g.reshape(-1, p * n) for g, (p, n) in zip(gradients, self._shapes, strict=True)])

    def _slope(self, log_jumps: Float[Array, " jump"], rows: Float[Array, "moment cell"]) -> Array:
        return np.exp(log_jumps) * collectives.total(
            sum(map(np.multiply, self._powers, map(self._covering, rows)))
        )

    def scores(
        self, gradients: Sequence[Array], chosen: Int[Array, " chosen"], owner: Int[Array, " lane"]
    ) -> Float[Array, "subject chosen"]:
        """Each subject's slope in these jumps, at which no event is timed."""
        found = np.zeros((owner.max() + 1, len(chosen) + 1))
        if not len(chosen):
            return found[:, 1:]
        first, last = (np.searchsorted(chosen, passed) for passed in (self._first, self._last))
        row = owner[self._lane] * found.shape[1]
        for powers, values in zip(
            self._powers[:, chosen], self._in_cells(gradients) * (last > first), strict=False
        ):
            changes = np.bincount(row + first, values, found.size) - np.bincount(
                row + last, values, found.size
            )
            found += changes.reshape(found.shape).cumsum(1) * np.append(powers, 0)
        return found[:, :-1]

    def _covering(self, values: Float[Array, " cell"]) -> Float[Array, " jump"]:
        """Summed from the end, where few are at risk, so that their sums keep their digits."""
        values, size = np.where(self._last > self._first, values, 0), len(self.events) + 1
        changes = np.bincount(self._last, values, size) - np.bincount(self._first, values, size)
        return np.cumsum(changes[::-1])[-2::-1]

    def at_events(self, log_jumps: Float[Array, " jump"], lanes: int) -> Float[Array, " lane"]:
        return np.bincount(self.lane, log_jumps[self.jump], lanes)

    def most_blocks(self, kept: Bool[Array, " jump"]) -> int:
        """Runs of jumps in each stratum, which share an error in predictions."""
        return min(max(ALL_BLOCKS // self.strata, 1), BLOCKS, len(np.unique(self._time[kept])))

    def blocks(self, kept: Bool[Array, " jump"], count: int) -> Int[Array, " jump"]:
        times = np.unique(self._time[kept])
        place = np.searchsorted(times, self._time).clip(max=len(times) - 1)
        return self._stratum * count + in_runs(len(times), count)[place]

    def baseline(self, sizes: Float[Array, " jump"], level: float, errors: Array) -> Baseline:
        """With only the times at which it does jump."""
        jumps = np.zeros((self.strata, len(self._times)))
        jumps[self._stratum, self._time] = sizes
        errors, kept = errors.reshape(len(jumps), -1, errors.shape[1]), jumps.any(0)
        each = replace(
            self._frozen, times=self._times[kept], jumps=jumps[:, kept], level=level, errors=errors
        )
        return with_each(self._risk.design.baseline, each)


def _cells(hazard: Hazard, chunk: Chunk, index: int, first_lane: int) -> list[Float[Array, "piece lane"]]:
    """Start and stop on the baseline's clock, stratum, lane, sign, event and window.

    Each alternative's pieces follow the common ones. Last comes 1 for those of one whole history.
    """
    lane = first_lane + np.arange(len(chunk.sign))

    def of(data: EventData, once: bool) -> list[Array]:
        shift = None if hazard.clock is None else hazard.shift(data.multipliers)
        bounds = data.bounds if shift is None else np.maximum(data.bounds + shift, 0)
        stratum = 0 if hazard.strata is None else np.tensordot(hazard.strata, data.multipliers, 1).argmax(0)
        events = np.pad(data.events, ((bounds.shape[1] - len(data.events), 0), (0, 0)))
        window = False if data.window is None else data.window > 0
        return list(np.broadcast_arrays(*bounds, stratum, lane, chunk.sign, events, window, once))

    parts = [of(chunk.batch.events[index], True)]
    if (unseen := chunk.batch.unseen) is None:
        return parts[0]
    for k in range(count := len(unseen.log_weights)):
        parts.append(of(jax.tree.map(operator.itemgetter(k), unseen.events[index]), k == count - 1))
    return [np.concatenate(each) for each in zip(*parts, strict=True)]
