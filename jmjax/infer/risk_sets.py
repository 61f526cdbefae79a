"""Who is at risk at each jump of a Cox baseline, as running sums whose cost is linear in subjects."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
from jaxtyping import Float, Int

from jmjax.data.assemble import atom_positions
from jmjax.data.atoms import RATE
from jmjax.data.batches import Chunk
from jmjax.data.design import Dataset
from jmjax.data.tables import refuse
from jmjax.errors import ModelError
from jmjax.kernels.arrays import Array, namespace
from jmjax.kernels.baselines import Baseline
from jmjax.kernels.baselines.base import distinct
from jmjax.kernels.baselines.cox import MOMENTS, Jumps, Measured, just_before
from jmjax.kernels.baselines.strata import unstratified, with_each
from jmjax.kernels.hazards import Hazard
from jmjax.kernels.joint import JointKernel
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


class RiskSets:
    """Jumps are in order of stratum and time. A *cell* is one piece of one lane, through all chunks."""

    def __init__(self, dataset: Dataset, index: int, hazard: Hazard, chunks: list[Chunk]) -> None:
        self._risk, self.name = dataset.events[index], dataset.events[index].design.name
        self._shapes = [chunk.batch.events[index].bounds.shape[1:] for chunk in chunks]
        self._firsts = np.cumsum([0, *(p * n for p, n in self._shapes)]).tolist()
        firsts = np.cumsum([0, *(len(chunk.sign) for chunk in chunks)])
        cells = [_cells(hazard, chunk, index, first) for chunk, first in zip(chunks, firsts, strict=False)]
        start, stop, stratum, lane, sign, happened = map(np.concatenate, zip(*cells, strict=True))
        event = np.flatnonzero(happened * sign)

        self._times = distinct(collectives.joined(stop[event]))
        thresholds, width = just_before(self._times), len(self._times) + 1
        first, last = (stratum * width + np.searchsorted(thresholds, t, "right") for t in (start, stop))
        keys, counts = np.unique(collectives.joined(last[event]), return_counts=True)
        self.events, self.lane, self.jump = counts * 1.0, lane[event], np.searchsorted(keys, last[event])
        self._first, self._last = (np.searchsorted(keys, key, "right") for key in (first, last))
        self._stratum, self._time = keys // width, keys % width - 1
        segments = cast(Jumps, hazard.baseline).segments
        self._powers = segments.powers(thresholds[self._time], MOMENTS)

        at_risk = collectives.total(self._covering(sign))
        if (alone := at_risk[self.jump] < 0.5).any():
            subjects = np.concatenate([chunk.subject for chunk in chunks])[self.lane[alone]]
            refuse(
                f"{self.name!r} happens when nobody is yet at risk, where a cox hazard is not finite,",
                dataset.cohort.ids[np.unique(subjects)],
                "Give the event a time just after the start.",
                "subject",
            )
        self.start = np.log(self.events / at_risk)

        strata = 1 if hazard.strata is None else len(hazard.strata)
        frozen: Any = unstratified(self._risk.design.baseline)
        self._frozen = replace(frozen, times=self._times, jumps=np.zeros((strata, len(self._times))))
        blocks = self._frozen.blocks(strata)
        self.block = self._stratum * (blocks[-1] + 1) + blocks[self._time]
        self.block_strata = np.repeat(np.arange(strata), blocks[-1] + 1)
        self._positions = np.array(atom_positions(self._risk, dataset.design.layout), int)
        self._means = self._mean_atoms()

    def _mean_atoms(self) -> Float[Array, " atom"]:
        risk = self._risk
        piece = np.flatnonzero(risk.pieces.event)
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
        return [
            cells[:, a : a + p * n].reshape(-1, p, n)
            for a, (p, n) in zip(self._firsts, self._shapes, strict=False)
        ]

    def expected(self, log_jumps: Float[Array, " jump"], gradients: Sequence[Array]) -> Float[Array, " jump"]:
        """The events expected at each jump, from each chunk's gradient in its moments."""
        rows = np.hstack([g.reshape(-1, p * n) for g, (p, n) in zip(gradients, self._shapes, strict=True)])
        exposures = sum(map(np.multiply, self._powers, map(self._covering, rows)))
        return -np.exp(log_jumps) * collectives.total(exposures)

    def _covering(self, values: Float[Array, " cell"]) -> Float[Array, " jump"]:
        """Summed from the end, where few are at risk, so that their sums keep their digits."""
        values, size = np.where(self._last > self._first, values, 0), len(self.events) + 1
        changes = np.bincount(self._last, values, size) - np.bincount(self._first, values, size)
        return np.cumsum(changes[::-1])[-2::-1]

    def at_events(self, log_jumps: Float[Array, " jump"], lanes: int) -> Float[Array, " lane"]:
        return np.bincount(self.lane, log_jumps[self.jump], lanes)

    def block_shares(self, log_jumps: Float[Array, " jump"]) -> Float[Array, " jump"]:
        return np.exp(log_jumps) / np.bincount(self.block, np.exp(log_jumps))[self.block]

    def baseline(self, log_jumps: Float[Array, " jump"], level: float, errors: Array) -> Baseline:
        jumps = np.zeros(self._frozen.jumps.shape)
        jumps[self._stratum, self._time] = np.exp(log_jumps)
        errors = errors.reshape(len(jumps), -1, errors.shape[1])
        each = replace(self._frozen, jumps=jumps, level=level, errors=errors)
        return with_each(self._risk.design.baseline, each)


def _cells(hazard: Hazard, chunk: Chunk, index: int, first_lane: int) -> list[Array]:
    """Start and stop on the baseline's clock, stratum, lane, sign and event."""
    data = chunk.batch.events[index]
    bounds = (
        data.bounds if hazard.clock is None else np.maximum(data.bounds + hazard.shift(data.multipliers), 0)
    )
    stratum = 0 if hazard.strata is None else np.tensordot(hazard.strata, data.multipliers, 1).argmax(0)
    events = np.pad(data.events, ((bounds.shape[1] - len(data.events), 0), (0, 0)))
    lane = first_lane + np.arange(len(chunk.sign))
    return [values.ravel() for values in np.broadcast_arrays(*bounds, stratum, lane, chunk.sign, events)]
