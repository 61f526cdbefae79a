"""The errors of some Gaussian markers as a state-space model, with one measurement in each row.

The state holds each marker's serial process and, if the markers' noise is correlated, the visit's noise.
So a marker that is empty at a visit is just a row less. It runs under NumPy or JAX, with lanes last.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jmjax.kernels.arrays import Array, HostModule, namespace
from jmjax.kernels.processes import Process, Step
from jmjax.kernels.special import finite_exp, is_single
from jmjax.kernels.structured import Correlations

# Where `sigma` vanishes, the noise keeps this share of what the process adds between visits. A measurement
# with no error at all would leave the gradient to rounding.
LEAST_NOISE = 1e-4


class Timing(NamedTuple):
    # 1 for the row's marker.
    marker: Float[Array, "marker row *lane"]
    # Since the row before, or since the processes began.
    gap: Float[Array, "row *lane"]
    starts_visit: Float[Array, "row *lane"]
    observed: Float[Array, "row *lane"]


class Row(NamedTuple):
    """Or all of them, along a leading axis."""

    step: Step
    # What the measurement reads of the state, and the part of that which is its serial process.
    reading: Float[Array, "state *lane"]
    signal: Float[Array, "state *lane"]
    noise: Float[Array, "*lane"]
    starts_visit: Float[Array, "*lane"]
    observed: Float[Array, "*lane"]


class State(NamedTuple):
    """Given the rows so far. Several columns of values are filtered at once."""

    mean: Float[Array, "state column *lane"]
    covariance: Float[Array, "state state *lane"]


class Innovation(NamedTuple):
    error: Float[Array, "column *lane"]
    variance: Float[Array, "*lane"]
    gain: Float[Array, "state *lane"]


class StateSpace(NamedTuple):
    rows: Row
    first: Float[Array, "state state *lane"]
    # What a new visit adds to the covariance.
    at_visit: Float[Array, "state state *lane"] | None
    # Whether any number of the state carries into another.
    carries: bool

    def start(self, columns: int) -> State:
        lanes = self.rows.noise.shape[1:]
        zeros = namespace(self.rows.noise).zeros
        return State(zeros((len(self.first), columns, *lanes)), self.first + zeros(lanes))

    def advance(self, state: State, row: Row) -> State:
        xp, step, size = namespace(state.mean), row.step, len(state.mean)

        def moved(x: Array) -> Array:
            kept = step.decay[:, None] * x
            return kept + step.carry[:, None] * xp.roll(x, -1, 0) if self.carries else kept

        def band(values: Array, k: int) -> Array:
            return _with_lanes(np.eye(size, k=k), values.ndim - 1) * values[:, None]

        covariance = moved(moved(state.covariance).swapaxes(0, 1)) + band(step.variance, 0)
        if self.carries:
            covariance = covariance + band(step.shared, 1) + band(step.shared, 1).swapaxes(0, 1)
        if self.at_visit is not None:
            covariance = covariance + row.starts_visit * self.at_visit
        return State(moved(state.mean), covariance)

    def retreat(self, x: Float[Array, "state column *lane"], row: Row) -> Array:
        """The transpose of a row's move."""
        kept = row.step.decay[:, None] * x
        return kept + namespace(x).roll(row.step.carry[:, None] * x, 1, 0) if self.carries else kept

    @staticmethod
    def observe(state: State, row: Row, values: Float[Array, "column *lane"]) -> tuple[State, Innovation]:
        """A row that is not observed has an error of 0 with variance 1."""
        cross = (state.covariance * row.reading).sum(1) * row.observed
        variance = (row.reading * cross).sum(0) + row.noise * row.observed + (1 - row.observed)
        error, gain = (values - (row.reading[:, None] * state.mean).sum(0)) * row.observed, cross / variance
        after = State(state.mean + gain[:, None] * error, state.covariance - gain[:, None] * cross)
        return after, Innovation(error, variance, gain)


class Serial(HostModule):
    """The markers that have one kind of process. The matrices pick them, and their coefficients."""

    process: Process
    markers: Float[Array, "own marker"]
    sd: Float[Array, "own coefficient"]
    log_range: Float[Array, "own coefficient"]


class Errors(HostModule):
    serial: tuple[Serial, ...]
    correlations: Float[Array, "pair coefficient"] | None
    usual_gap: Float[Array, " 1"]

    def state_space(
        self,
        coefficients: Float[Array, "coefficient *#lane"],
        timing: Timing,
        sigma: Float[Array, "row *lane"],
    ) -> StateSpace:
        xp, rank = namespace(coefficients, sigma), sigma.ndim - 1
        zero, floor = xp.zeros(sigma.shape), 0.0
        # For each run of the state: the step, the reading and the signal by row, then the first variance.
        runs = [[xp.zeros((0, *sigma.shape))] * 7]
        for each in self.serial:
            sd, log_range = (
                xp.tensordot(picks, coefficients, 1)[:, None] for picks in (each.sd, each.log_range)
            )
            own = xp.tensordot(each.markers, timing.marker, 1) * sd
            covariance = functools.partial(each.process.covariance, self.usual_gap, log_range=log_range)
            floor += LEAST_NOISE * (own**2 * (covariance(self.usual_gap) - covariance(0.0))).sum(0)
            steps, nothing = each.process.step(timing.gap, log_range), xp.zeros(own.shape)
            reads = [own, nothing][: len(steps)]
            fields = [*zip(*steps, strict=True), reads, reads, each.process.first(log_range)]
            runs.append([xp.stack([x + nothing for x in f], 1).reshape(-1, *sigma.shape) for f in fields])
        noise, at_visit = sigma**2, None
        if self.correlations is not None:
            count, nothing = len(timing.marker), xp.zeros((len(timing.marker), *sigma.shape))
            matrix = Correlations(count).matrix(xp.tensordot(self.correlations, coefficients, 1))
            at_visit = xp.pad(matrix, [(sum(len(run[0]) for run in runs), 0)] * 2 + [(0, 0)] * rank)
            kept = 1 - timing.starts_visit + nothing
            runs.append([kept, nothing, nothing, nothing, timing.marker * sigma, nothing, nothing])
            noise = zero
        elif self.serial:
            # It fades where the noise is larger, and leaves a minimum at zero.
            noise = noise + floor * xp.exp(
                -noise / (4 * floor + (1e-6 * noise if is_single(noise) else 1e-100))
            )
        *step, reading, signal, first = (xp.concatenate(f).swapaxes(0, 1) for f in zip(*runs, strict=True))
        rows = Row(Step(*step), reading, signal, noise, timing.starts_visit, timing.observed)
        carries = any(each.process.derivatives for each in self.serial)
        return StateSpace(rows, _with_lanes(np.eye(first.shape[1]), rank) * first[0], at_visit, carries)


def noise_sd(predictor: Float[Array, "row *lane"], folded: Float[Array, "row *lane"]) -> Array:
    """`sigma`, from its logarithm or, where it is `folded`, from itself."""
    return folded * predictor + (1 - folded) * finite_exp((1 - folded) * predictor)


def _with_lanes(matrix: Array, rank: int) -> Array:
    return matrix.reshape(*matrix.shape, *[1] * rank)
