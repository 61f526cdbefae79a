"""Each measurement's mean: in the population, given all of its subject's data, and given all but itself.

Given the rest, outcome included, a measurement's error has mean zero however subjects drop out. A Gaussian
measurement is left out in closed form, and another by reweighting the draws or, failing that, drawing again.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from jmjax.data.design import Dataset
from jmjax.data.history import History
from jmjax.data.markers import MarkerVisits
from jmjax.data.series import about_curves
from jmjax.data.trajectory import Trajectory
from jmjax.errors import ModelError
from jmjax.kernels.arrays import Array
from jmjax.kernels.links import LINKS
from jmjax.predict.belief import Belief, Draws
from jmjax.predict.checking import AtCentre, Means, all_but, in_blocks
from jmjax.predict.conditional import ROUND
from jmjax.predict.forecast import Forecaster, Plan
from jmjax.predict.markers import population_mean
from jmjax.predict.mixed import weighed
from jmjax.predict.picking import Picked
from jmjax.predict.serial import given_others, left_out
from jmjax.predict.summaries import Sample, Summary

# Reweighting must keep this share of the effective draws.
LEAST_EFFICIENCY = 0.6
MAX_POINTS = 1024
# Normal scores for the noise of a measurement with limits. An even grid suits the kinks that they make.
SCORES = np.linspace(-4.5, 4.5, 19)
SHARES = np.exp(-(SCORES**2) / 2) / np.exp(-(SCORES**2) / 2).sum()


def has_residuals(dataset: Dataset) -> bool:
    dependent = any(marker.design.process or marker.design.partners for marker in dataset.markers)
    return not (dataset.switches or (dependent and dataset.design.membership))


def measurement_means(
    belief: Belief, dataset: Dataset, count: int | None = None
) -> list[Float[Array, "4 visit"]]:
    """For each marker: the means given nothing, all data and the rest, then the variance given the rest.

    With a `count`, only for so many markers, though still given them all.
    """
    belief, mixed = AtCentre(belief.design, belief), dataset.design.membership is not None
    if not has_residuals(dataset):
        raise ModelError("Markers with correlated errors have residuals only if the effects are one normal.")
    markers = [_Marker(belief, marker, dataset.membership) for marker in dataset.markers[:count]]
    results = {marker.visits.design.name: marker.results for marker in markers}

    def given_all(who: Int[Array, " lane"], sample: Sample) -> None:
        if mixed:
            for marker in markers:
                marker.given_all(who, sample, None)
            return
        moments = first.moments(sample)
        for marker in (marker for marker in markers if not marker.visits.design.is_filtered):
            marker.given_all(who, sample, moments)
        for series in itertools.chain(*dataset.series):
            found = left_out(series, who, belief.centre.coefficients, *moments)
            for visits, (row, values) in zip(series.markers, found, strict=True):
                if visits.design.name in results:
                    results[visits.design.name][1:, row] = values

    first = Effects(belief, History(dataset, dataset.follow_up.end), given_all, count=count)
    first.run((), None)
    _draw_again(belief, dataset, markers)
    return list(results.values())


def _draw_again(belief: Belief, dataset: Dataset, markers: list["_Marker"]) -> None:
    """A case for each measurement that reweighting could not leave out."""
    pending = [np.flatnonzero(np.isnan(marker.results[2])) for marker in markers]
    which, row = np.repeat(np.arange(len(markers)), list(map(len, pending))), np.concatenate(pending)
    everyone = np.arange(len(dataset.cohort.ids))
    who = np.concatenate([m.visits.groups.spread(everyone)[r] for m, r in zip(markers, pending, strict=True)])

    def given_rest(block: Int[Array, " case"], lanes: Int[Array, " lane"], sample: Sample) -> None:
        for k in np.unique(which[block[lanes]]):
            lane = np.flatnonzero(which[block[lanes]] == k)
            own = row[block[lanes[lane]]]
            markers[k].given_rest(own, markers[k].predictors(lane, own, sample), sample.weights[lane])

    for block in in_blocks(dataset, who):
        without = np.where(which[block] == np.arange(len(dataset.markers))[:, None], row[block], -1)
        history = all_but(dataset, who[block], without)
        Effects(belief, history, functools.partial(given_rest, block), count=len(markers)).run((), None)


class _Marker:
    """One marker's results, filled in a batch at a time."""

    def __init__(self, belief: Belief, visits: MarkerVisits, membership: Float[Array, "row subject"]) -> None:
        self.visits, self.family, self.mixed = visits, visits.design.family, membership is not None
        self.coefficients: Array = None if self.mixed else belief.centre.coefficients
        self.trajectory = Trajectory.of_visits(belief.design.layout, visits)
        self.series = about_curves(belief.design.layout, [visits]).get(visits.design.name)
        self.results = np.full((4, len(visits.response)), np.nan)
        rows = visits.groups.spread(membership) if self.mixed else None
        each = weighed(belief.centre, rows)
        self.results[0] = sum(chance[0] * population_mean(self.trajectory, own[0])[0] for own, chance in each)

    def given_all(
        self, who: Int[Array, " lane"], sample: Sample, moments: tuple[Array, Array] | None
    ) -> None:
        lane, row = self.visits.groups.rows_of(who)
        y, trajectory = self.visits.response[row], self.trajectory[row]
        if moments and self.visits.design.is_exact and self.visits.limits is None:
            own, z = (
                trajectory.layout.effects_in(self.visits.design.sum),
                trajectory.loadings(self.coefficients[0])[:, 0],
            )
            (mean, root), (fixed, log_sigma) = (
                (m[:, own] for m in moments),
                trajectory.predictors(self.coefficients, None),
            )
            fitted, noise = fixed.ravel() + (z.T * mean[lane]).sum(1), np.exp(2 * log_sigma.item())
            leverage = np.einsum("er,ref,fr->r", z, (root @ root.swapaxes(1, 2))[lane], z) / noise
            share = np.maximum(1 - leverage, 1e-12)
            self.results[1:, row] = fitted, y - (y - fitted) / share, noise / share
            return
        weights = sample.weights[lane]
        if self.series:
            *predictors, fitted = given_others(self.series, row, lane, self.coefficients, sample.output)
        else:
            fitted = self.moments(row, predictors := self.predictors(lane, row, sample))[0]
        self.results[1, row] = (fitted * weights).sum(1)
        log_density, side = (
            np.asarray(self.family.log_kernel(y[:, None], *predictors)),
            self.visits.side[row, None],
        )
        if side.any():
            log_density = np.where(side, self.family.log_tail(y[:, None], side, *predictors), log_density)
        with np.errstate(divide="ignore"):
            log_rest = np.log(weights) - log_density
        rest = np.exp(log_rest - log_rest.max(1, keepdims=True))
        rest /= rest.sum(1, keepdims=True)
        sound = (weights**2).sum(1) > LEAST_EFFICIENCY * (rest**2).sum(1)
        self.given_rest(row[sound], [each[sound] for each in predictors], rest[sound])

    def predictors(
        self, lane: Int[Array, " row"], row: Int[Array, " row"], sample: Sample
    ) -> list[Float[Array, "row #draw"]]:
        if self.series:
            return list(given_others(self.series, row, lane, self.coefficients, sample.output)[:2])
        coefficients = sample.coefficients if self.mixed else self.coefficients
        found = self.trajectory[row].predictors(coefficients, sample.output[..., lane])
        return [np.broadcast_to(each[0], (len(row), each.shape[-1])) for each in found]

    def moments(self, row: Int[Array, " row"], predictors: list[Array]) -> tuple[Array, Array]:
        """Of what is recorded, which stops at any limits."""
        if self.visits.limits is None or self.visits.design.spec.is_monotone:
            return np.asarray(self.family.mean(*predictors)), np.asarray(self.family.variance(*predictors))
        limits, moments = self.visits.limits[:, row, None], np.zeros((2, 1, 1))
        for score, weight in zip(SCORES, SHARES, strict=True):
            recorded = np.clip(self.family.quantile(LINKS["probit"].inverse(score), *predictors), *limits)
            moments = moments + weight * np.stack([recorded, recorded**2])
        return moments[0], moments[1] - moments[0] ** 2

    def given_rest(
        self, row: Int[Array, " row"], predictors: list[Array], weights: Float[Array, "row draw"]
    ) -> None:
        means, variances = self.moments(row, predictors)
        centre = (means * weights).sum(1)
        squares = variances + (means - centre[:, None]) ** 2
        self.results[2:, row] = centre, (squares * weights).sum(1)


Visitor = Callable[[Int[Array, " lane"], Sample], None]


class Effects(Forecaster):
    """Hands each batch's draws to `visit`, since subjects' results differ in number."""

    picked: Picked

    def __init__(
        self,
        belief: Belief,
        history: History,
        visit: Visitor,
        jointly: bool = False,
        count: int | None = None,
    ) -> None:
        """Unless they are drawn `jointly`, the effects serve the first `count` markers, one at a time."""
        super().__init__(belief, history)
        markers = None if jointly else belief.design.layout.markers[:count]
        self.picked = Picked.of(history.past, markers, self.factored)
        self.visit, self.effects = visit, len(belief.design.layout.effects)

    def _points_at_estimate(self) -> int:
        return min(super()._points_at_estimate(), MAX_POINTS)

    def _plan(self, draws: Draws, count: int) -> Plan:
        plan = super()._plan(draws, count)
        points = plan.parts[0][1][0].tree.points
        points = points.reshape(ROUND, points.shape[-1])[:count]
        self.probes = np.random.default_rng(0).permutation(len(points))[: 3 * (points.shape[1] + 1)]
        self.to_slopes = np.linalg.pinv(np.insert(points[self.probes], 0, 1.0, axis=1))[1:]
        return plan

    def moments(self, sample: Sample) -> tuple[Float[Array, "lane b"], Float[Array, "lane b axis"]]:
        """The mean of the effects, and a root of their covariance from the curvature at the mode.

        A leverage near one would magnify the error of the draws' own covariance. But they are linear in the
        points, and the slopes are that root exactly.
        """
        mean = np.einsum("dbl,ld->lb", sample.output, sample.weights)
        return mean, np.einsum("ad,dbl->lba", self.to_slopes, sample.output[self.probes])

    def values_per_draw(self) -> int:
        return 1 + self.effects + max(int(marker.groups.count.mean()) for marker in self.history.past.markers)

    def prepare(self, who: Int[Array, " lane"]) -> tuple[Picked, Summary]:
        return self.picked, _Visit(self.visit, who)


@dataclass(frozen=True)
class _Visit(Means):
    visit: Visitor
    who: Int[Array, " lane"]

    def mean(self, sample: Sample) -> Float[Array, "lane 0 0"]:
        self.visit(self.who, sample)
        return np.zeros((len(self.who), 0, 0))
