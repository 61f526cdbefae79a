"""Where the optimiser starts."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Float, Int

from jmjax.data import pilot as pilots
from jmjax.data.atoms import CURE
from jmjax.data.columns import check_independent
from jmjax.data.design import Dataset
from jmjax.data.layout import Layout, Name
from jmjax.data.moments import HazardMoments, moments_of
from jmjax.data.risk_rows import RiskRows
from jmjax.errors import DataError
from jmjax.infer.centres.start import FIRST_SHARE, centre_sizes
from jmjax.infer.likelihood import Evaluation, Likelihood
from jmjax.infer.moment_start import moment_factor
from jmjax.infer.pivoting import best_pivots
from jmjax.infer.scaling import Rough, event_information, rough_information
from jmjax.infer.stand_ins import StandIn, stand_ins
from jmjax.kernels.arrays import Array
from jmjax.kernels.joint import Parameters
from jmjax.runtime import collectives, pooled
from jmjax.runtime.blas import one_blas_thread

# The variance that a frailty adds to the log hazard.
FIRST_FRAILTY = 0.3
# The most subjects that a pilot brings to each process of a job.
MOST_GATHERED = 2_000_000


@dataclass(frozen=True)
class Start:
    """Of a large cohort, the stand-ins are those of a pilot. What is said of the hazards holds for all."""

    dataset: Dataset
    pilot: Dataset
    stand_ins: tuple[StandIn, ...]
    moments: tuple[HazardMoments, ...]
    point: Float[Array, " free"]
    subjects: int
    # For each marker.
    measurements: tuple[int, ...]
    # The dataset's subjects who are in the pilot, in rising order, and how many each stands for.
    chosen: Int[Array, " chosen"]
    weights: Float[Array, " chosen"]
    # Every subject's, if the pilot was drawn by them.
    lots: Float[Array, " subject"] | None

    @classmethod
    @one_blas_thread()
    def of(cls, dataset: Dataset) -> "Start":
        """Least squares for each marker, constant hazards and no association."""
        own, size = len(dataset.cohort.ids), pilots.PILOT_SUBJECTS
        subjects, shared = collectives.total(own), collectives.is_shared()
        lots = pilots.lots(dataset.cohort) if subjects > size else None
        while lots is not None and size < subjects:
            chosen, weights = pilots.choose(dataset, lots, size)
            pilot = pilots.subsample(dataset, chosen, lots[chosen])
            try:
                with collectives.alone():
                    found = stand_ins(pilot)
            except DataError:
                # Those who tell two columns apart may all have been left out.
                if (size := 8 * size) > MOST_GATHERED and shared:
                    raise
                continue
            return cls._from(dataset, pilot, found, lots, chosen, weights)
        pilot = pilots.subsample(dataset, np.arange(own), np.zeros(own)) if shared else dataset
        with collectives.alone():
            found = stand_ins(pilot)
        return cls._from(dataset, pilot, found, None, np.arange(own), np.ones(own))

    @classmethod
    def _from(
        cls,
        dataset: Dataset,
        pilot: Dataset,
        found: tuple[StandIn, ...],
        lots: Float[Array, " subject"] | None,
        chosen: Int[Array, " chosen"],
        weights: Float[Array, " chosen"],
    ) -> "Start":
        layout = dataset.design.layout
        coefficients, covariance = np.zeros(len(layout.coefficients)), np.zeros((len(layout.effects),) * 2)
        for each in found:
            coefficients[layout.coefficients_of(each.predictor.name)] = each.start
            covariance[np.ix_(*[layout.effects_of(each.predictor.name)] * 2)] = each.covariance
        moments: list[HazardMoments] = []
        for risk, whole in zip(pilot.events, dataset.events, strict=True):
            moments += moments_of(risk, None if lots is None else (whole, lots))
            _start_event(dataset, moments[-1], coefficients, covariance)
        above = layout.centre_effects
        covariance[above, above] = np.diag((FIRST_SHARE * centre_sizes(pilot, found)) ** 2)
        point, subjects = (
            free_vector(layout, coefficients, covariance),
            collectives.total(len(dataset.cohort.ids)),
        )
        measurements = collectives.total(tuple(len(marker.response) for marker in dataset.markers))
        start = cls(dataset, pilot, found, (*moments,), point, subjects, measurements, chosen, weights, lots)
        start._check_hazards()
        return start

    @property
    def layout(self) -> Layout:
        return self.dataset.design.layout

    def few_of(self, whole: Likelihood, small: bool) -> tuple[Likelihood, float] | None:
        """That of the pilot or a `small` one, if it pays, and how many subjects each one stands for."""
        weight = self.subjects / (pilots.SMALL_PILOT_SUBJECTS if small else len(self.pilot.cohort.ids))
        if not whole.gains_from_stand_in(weight):
            return None
        if not small:
            return whole.stand_in(self.chosen, self.weights), weight
        lots = pilots.lots(self.dataset.cohort) if self.lots is None else self.lots
        return whole.stand_in(*pilots.choose(self.dataset, lots, pilots.SMALL_PILOT_SUBJECTS)), weight

    @property
    def is_share(self) -> bool:
        """Whether the dataset is one process's part of the cohort."""
        return len(self.dataset.cohort.ids) < self.subjects

    @property
    def variances(self) -> Float[Array, " b"]:
        """The size that each random effect could have, whatever its unit."""
        return (self.layout.factor(self.point) ** 2).sum(1)

    @cached_property
    def centre_sizes(self) -> Float[Array, " effect"]:
        return centre_sizes(self.pilot, self.stand_ins)

    @cached_property
    def realised(self) -> Float[Array, " b"]:
        """How many times each random effect is drawn: once for each subject, or for each centre."""
        layout = self.layout
        counts = np.full(len(layout.effects), float(self.subjects))
        if layout.centre_columns:
            counts[layout.centre_effects] = np.count_nonzero(self.dataset.centres.sizes)
        return counts

    def em_step(self, point: Float[Array, " free"], at: Evaluation) -> Float[Array, " free"]:
        """One EM update of the variances, which the likelihood's gradient gives in closed form."""
        layout = self.layout
        parameters = layout.parameters(point)
        coefficients, covariance = parameters.coefficients.copy(), parameters.covariance
        for marker, count in zip(self.dataset.markers, self.measurements, strict=True):
            if marker.design.is_exact:
                k = layout.position[marker.design.name, "sigma"]
                coefficients[k] += np.log(max(1 + at.gradient[k] / count, 0.01)) / 2
        change = 2 * covariance @ at.covariance_gradient @ covariance / self.realised
        return free_vector(layout, coefficients, covariance + change)

    @cached_property
    def by_moments(self) -> tuple[Float[Array, "b column"], Float[Array, " b"]]:
        """A better `F`, in any rotation, and the variance with which each effect is seen."""
        layout = self.layout
        factor, owners = layout.factor(self.point), np.array([part for part, _ in layout.effects])
        alone = (owners[:, None] == owners)[: len(factor), : len(factor)]
        return moment_factor(layout, self.stand_ins, factor @ factor.T * alone)

    @property
    def pivots(self) -> tuple[int, ...]:
        """The order in which `by_moments` is best made triangular."""
        factor, seen = self.by_moments
        return best_pivots(factor[:, : self.layout.rank or None] / np.sqrt(seen)[:, None])

    def scale(self, layout: Layout, point: Float[Array, " free"]) -> Float[Array, "free free"]:
        return self.rough(layout, point).scale.dense()

    def rough(self, layout: Layout, point: Float[Array, " free"]) -> Rough:
        return rough_information(
            self.subjects, self.pilot, self.stand_ins, self.moments, layout, point, self.realised
        )

    def spreads(self, parameters: Parameters) -> dict[Name, float]:
        """The standard deviation of each hazard column, over subjects and their time at risk."""
        layout, subjects = self.layout, self.subjects
        spreads: dict[Name, float] = {}
        for moments in self.moments:
            products = moments.of_all(moments.over_subjects, layout, parameters)
            variances = (
                np.maximum(np.diag(products) - products[0] ** 2, 0)[1:] * subjects / max(subjects - 1, 1)
            )
            names = [layout.coefficients[k] for k in layout.coefficients_of(moments.part)]
            spreads |= dict(
                zip(names, np.sqrt(variances[len(variances) - len(names) :]).tolist(), strict=True)
            )
        return spreads

    def _check_hazards(self) -> None:
        layout = self.layout
        for moments in self.moments:
            event = moments.risk.design
            names = ["the baseline"] * len(event.baseline.terms()) + [column.name for column in event.columns]
            if moments.slot == CURE:
                names = [column.name for column in event.cure_columns]
            parameters = layout.parameters(self.point)
            if not event.baseline.terms() and moments.slot != CURE:
                whole = moments.of_all(moments.at_events + moments.over_subjects, layout, parameters)[1:, 1:]
                check_independent(moments.part, ["the baseline"] * (len(whole) - len(names)) + names, whole)
            check_independent(moments.part, names, event_information(moments, layout, parameters))


def _start_event(
    dataset: Dataset,
    moments: HazardMoments,
    coefficients: Float[Array, " coefficient"],
    covariance: Float[Array, "b b"],
) -> None:
    layout, risk, event = dataset.design.layout, moments.risk, moments.risk.design
    outcome = dataset.follow_up.outcomes[event.name]
    spells, cured = outcome.spells, 0.0
    if event.spec.cure:
        cured = np.clip((1 - pooled.mean(outcome.status[outcome.stop > outcome.start])) / 2, 0.05, 0.9)
        odds = (
            -np.log(-np.log(cured)) if event.spec.cure_model == "promotion" else np.log(cured / (1 - cured))
        )
        coefficients[[k for name, k in layout.position.items() if name == (event.cure_part, "Intercept")]] = (
            odds
        )
    rate = moments.events / collectives.total((spells.stop - spells.start).sum()) / (1 - cured)
    offset = _mean_offset(risk) * (-1 if event.spec.scale == "aft" else 1)
    coefficients[layout.baseline_of(event)] = event.baseline.start(np.log(rate) - offset)
    for k in layout.effects_of(event.name):
        covariance[k, k] = FIRST_FRAILTY / risk.mean_square(layout.effects[k])


def _mean_offset(risk: RiskRows) -> float:
    offsets = [k for k, atom in enumerate(risk.atoms) if atom.is_offset and not atom.own.times]
    return float(np.logaddexp.reduce(risk.multipliers[offsets].sum(0)) - np.log(risk.multipliers.shape[1]))


def free_vector(
    layout: Layout, coefficients: Array, covariance: Float[Array, "b b"]
) -> Float[Array, " free"]:
    """The free vector with about this covariance, in the model's structure and away from its boundary."""
    covariance = covariance[: layout.estimated, : layout.estimated]
    sd = np.sqrt(np.diag(covariance))
    correlation = covariance * layout.correlated / sd / sd[:, None]
    if layout.rank:
        values, vectors = np.linalg.eigh(correlation * np.outer(*[layout.mask[:, 0]] * 2))
        loadings = vectors[:, -layout.rank :] * np.sqrt(0.8 * values[-layout.rank :])
        shared = layout.mask[:, 0]
        loadings[shared] = np.transpose(np.linalg.qr(loadings[shared].T, mode="r"))
        unit = np.hstack([loadings, np.diag(np.sqrt(1 - (loadings**2).sum(1)))])
    else:
        unit = np.linalg.cholesky(correlation + 1e-12 * np.eye(len(sd)))
    return np.concatenate([coefficients, (unit * sd[:, None])[layout.mask]])
