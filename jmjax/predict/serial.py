"""What a subject's residuals say about their errors, by Kalman smoothing."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from jmjax.data.series import Series, gather
from jmjax.data.trajectory import Trajectory
from jmjax.kernels.arrays import Array
from jmjax.kernels.filtering import StateSpace
from jmjax.predict.conditional import BLOCK
from jmjax.predict.summaries import Sample

# Rows x lanes x draws x numbers in the state, held at once.
CELLS_AT_ONCE = 2**21


class Smoothed(NamedTuple):
    # The inverse of the errors' covariance: times the values, and its diagonal.
    solved: Float[Array, "row column *lane"]
    precision: Float[Array, "row *lane"]
    # Of the serial process, given all rows.
    mean: Float[Array, "row column *lane"]
    variance: Float[Array, "row *lane"]


def smooth(space: StateSpace, values: Float[Array, "row column *lane"]) -> Smoothed:
    rows = [jax.tree.map(lambda leaf, k=k: leaf[k], space.rows) for k in range(len(values))]
    state, kept, found = space.start(values.shape[1]), [], []
    for row, own in zip(rows, values, strict=True):
        state = space.advance(state, row)
        prior = (row.signal[:, None] * state.mean).sum(0), (state.covariance * row.signal).sum(1)
        state, innovation = space.observe(state, row, own)
        kept.append((*prior, *innovation))
    # The gradient and curvature of the later rows' log density, in the state.
    pull, curvature = map(np.zeros_like, state)
    for row, (mean, cross, error, variance, gain) in zip(rows[::-1], kept[::-1], strict=True):
        reading, lean = row.reading * row.observed, (curvature * gain).sum(1)
        solved = error / variance - (gain[:, None] * pull).sum(0)
        precision = row.observed / variance + (gain * lean).sum(0)
        pull = pull + reading[:, None] * solved
        curvature = curvature + reading[:, None] * (precision * reading - lean) - lean[:, None] * reading
        left = (cross * (row.signal - (curvature * cross).sum(1))).sum(0)
        found.append((solved, precision, mean + (cross[:, None] * pull).sum(0), np.maximum(left, 0)))
        pull, curvature = (
            space.retreat(pull, row),
            space.retreat(space.retreat(curvature, row).swapaxes(0, 1), row),
        )
    return Smoothed(*(np.array(each[::-1]) for each in zip(*found, strict=True)))


class _Rows:
    """A batch's measurements, in slots."""

    def __init__(self, series: Series, who: Int[Array, " lane"]) -> None:
        self.series, (rows, self.real) = series, series.slots(who)
        self.places, position, first = gather(series.places, rows), gather(series.order, rows), 0
        # For each marker: the slot and lane of each of its measurements, and its own number for it.
        self.of_markers = []
        for k, marker in enumerate(series.markers):
            slot, lane = np.nonzero(self.real & (self.places[0] == k))
            self.of_markers.append((slot, lane, position[slot, lane].astype(int) - first))
            first += len(marker.response)

    def trajectories(self) -> Iterator[Trajectory]:
        for marker, (_, _, row) in zip(self.series.markers, self.of_markers, strict=True):
            yield Trajectory.of_visits(self.series.layout, marker)[row]

    def errors(self, coefficients: Array, b: Float[Array, "draw b lane"]) -> Float[Array, "2 slot lane draw"]:
        """The residuals, and `sigma`."""
        found = np.zeros((2, *self.real.shape, len(b)))
        for trajectory, marker, (slot, lane, row) in zip(
            self.trajectories(), self.series.markers, self.of_markers, strict=True
        ):
            location, log_sigma = trajectory.predictors(coefficients, b[..., lane])
            found[0, slot, lane] = marker.response[row, None] - location[0]
            found[1, slot, lane] = np.exp(log_sigma[0])
        return found


def process_at(
    series: Series, marker: int, who: Int[Array, " lane"], times: Float[Array, "time lane"], sample: Sample
) -> Float[Array, "2 time lane draw"]:
    """The mean and variance of one marker's process, given each draw and the measurements."""
    rows, unseen = _Rows(series, who), np.zeros(times.shape)
    places = np.concatenate([rows.places, [unseen + marker, times, unseen - 1]], 1)
    order = places[1].argsort(0, stable=True)
    real = np.take_along_axis(np.concatenate([rows.real, unseen > 0]), order, 0)
    timing = series.timing(np.take_along_axis(places, order[None], 1)[..., None], real[..., None])
    lanes, wanted = np.arange(len(who)), order.argsort(0)[len(rows.real) :]
    step = BLOCK * max(CELLS_AT_ONCE // (BLOCK * order.size * len(series.markers) ** 2), 1)
    found = []
    for first in range(0, len(sample.coefficients), step):
        coefficients = sample.coefficients[first : first + step]
        errors = rows.errors(coefficients, sample.output[first : first + step])
        # Draws that share their parameters are columns of one filter.
        columns = len(coefficients) if (coefficients == coefficients[0]).all() else BLOCK
        errors = np.pad(errors, [(0, 0), (0, len(times)), (0, 0), (0, 0)])[:, order, lanes]
        values, sigma = errors.reshape(2, *order.shape, -1, columns)
        shared = np.pad(coefficients[::columns], [(0, 0), (0, 1)]).T[:, None]
        smoothed = smooth(
            series.errors.state_space(shared, timing, sigma[..., 0]), np.moveaxis(values, -1, 1)
        )
        mean = np.moveaxis(smoothed.mean, 1, -1)[wanted, lanes].reshape(*times.shape, -1)
        found.append([mean, smoothed.variance[wanted, lanes].repeat(columns, -1)])
    return np.concatenate(found, -1)


def given_others(
    series: Series,
    row: Int[Array, " row"],
    lane: Int[Array, " row"],
    coefficients: Float[Array, "1 coefficient"],
    b: Float[Array, "draw b lane"],
) -> Float[Array, "3 row draw"]:
    """For rows of one marker, given each draw: the mean and log standard deviation given the subject's other
    rows, and the mean given all."""
    (marker,), (lanes, first, place) = series.markers, np.unique(lane, True, True)
    who = np.searchsorted(marker.groups.first + marker.groups.count, row[first], "right")
    rows = _Rows(series, who)
    residuals, sigma = rows.errors(coefficients, b[..., lanes])
    space = series.errors.state_space(
        np.append(coefficients, 1)[:, None], series.timing(rows.places, rows.real), sigma[..., 0]
    )
    smoothed = smooth(space, residuals.swapaxes(1, 2))
    # Padding comes first.
    slot, y = row - (marker.groups.first + marker.groups.count)[who][place], marker.response[row, None]
    precision, noise = (
        smoothed.precision[slot, place, None],
        residuals[slot, place] - smoothed.mean[slot, :, place],
    )
    found = y - smoothed.solved[slot, :, place] / precision, -np.log(precision) / 2, y - noise
    return np.array(np.broadcast_arrays(*found))


def left_out(
    series: Series,
    who: Int[Array, " lane"],
    coefficients: Float[Array, "1 coefficient"],
    mean: Float[Array, "lane b"],
    root: Float[Array, "lane b axis"],
) -> Iterator[tuple[Int[Array, " chosen"], Float[Array, "3 chosen"]]]:
    """For each marker's rows: the mean given all data, and the mean and variance given all but that row.

    `mean` and `root` describe the random effects given all data.
    """
    rows = _Rows(series, who)
    residuals, sigma = rows.errors(coefficients, mean.T[None])[..., 0]
    values = np.zeros((len(sigma), 1 + root.shape[2], len(who)))
    values[:, 0] = residuals
    for trajectory, (slot, lane, _) in zip(rows.trajectories(), rows.of_markers, strict=True):
        own = root[:, series.layout.effects_in(trajectory.marker.sum)][lane]
        values[slot, 1:, lane] = np.einsum("er,rea->ra", trajectory.loadings(coefficients[0])[:, 0], own)
    timing = series.timing(rows.places, rows.real)
    smoothed = smooth(series.errors.state_space(np.append(coefficients, 1)[:, None], timing, sigma), values)
    left = smoothed.precision - (smoothed.solved[:, 1:] ** 2).sum(1)
    left = np.maximum(left, 1e-12 * smoothed.precision)
    noise = residuals - smoothed.mean[:, 0]
    for marker, (slot, lane, row) in zip(series.markers, rows.of_markers, strict=True):
        y, precision = marker.response[row], left[slot, lane]
        yield (
            row,
            np.array([y - noise[slot, lane], y - smoothed.solved[slot, 0, lane] / precision, 1 / precision]),
        )
