"""Where the optimiser starts."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jmjax.data.atoms import CURE
from jmjax.data.columns import check_independent
from jmjax.data.design import Dataset
from jmjax.data.layout import Layout, Name
from jmjax.data.markers import MarkerVisits
from jmjax.data.moments import HazardMoments, moments_of
from jmjax.data.ragged import NEGLIGIBLE
from jmjax.data.risk_rows import RiskRows
from jmjax.errors import DataError
from jmjax.infer.likelihood import Evaluation
from jmjax.infer.scaling import event_information, inverse, step_scale
from jmjax.kernels.arrays import Array
from jmjax.kernels.joint import Parameters

# The variance that a frailty adds to the log hazard.
FIRST_FRAILTY = 0.3


@dataclass(frozen=True)
class Start:
    dataset: Dataset
    moments: tuple[HazardMoments, ...]
    point: Float[Array, " free"]

    @classmethod
    def of(cls, dataset: Dataset) -> "Start":
        """Least squares for each marker, constant hazards and no association."""
        layout = dataset.design.layout
        coefficients, covariance = np.zeros(len(layout.coefficients)), np.zeros((len(layout.effects),) * 2)
        for marker in dataset.markers:
            effects = layout.effects_of(marker.design.name)
            coefficients[layout.coefficients_of(marker.design.name)], covariance[np.ix_(effects, effects)] = (
                _least_squares(marker)
            )
        for risk in dataset.events:
            _start_event(dataset, risk, coefficients, covariance)
        moments = tuple(each for risk in dataset.events for each in moments_of(risk))
        start = cls(dataset, moments, _free(layout, coefficients, covariance))
        start._check_hazards()
        return start

    @property
    def variances(self) -> Float[Array, " b"]:
        """The size that each random effect could have, whatever its unit."""
        return np.diag(self.dataset.design.layout.parameters(self.point).covariance)

    def em_step(self, point: Float[Array, " free"], at: Evaluation) -> Float[Array, " free"]:
        """One EM update of the variances, which the likelihood's gradient gives in closed form."""
        layout = self.dataset.design.layout
        parameters = layout.parameters(point)
        coefficients, covariance = parameters.coefficients.copy(), parameters.covariance
        for marker in self.dataset.markers:
            if marker.linearised[1] is None:
                k = layout.position[marker.design.name, "sigma"]
                coefficients[k] += np.log(max(1 + at.gradient[k] / len(marker.response), 0.01)) / 2
        change = 2 * covariance @ at.covariance_gradient @ covariance / len(self.dataset.cohort.ids)
        return _free(layout, coefficients, covariance + change)

    def scale(self, layout: Layout, point: Float[Array, " free"]) -> Float[Array, "free free"]:
        return step_scale(self.dataset, self.moments, layout, point)

    def spreads(self, parameters: Parameters) -> dict[Name, float]:
        """The standard deviation of each hazard column, over subjects and their time at risk."""
        layout, subjects = self.dataset.design.layout, len(self.dataset.cohort.ids)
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
        layout = self.dataset.design.layout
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
    risk: RiskRows,
    coefficients: Float[Array, " coefficient"],
    covariance: Float[Array, "b b"],
) -> None:
    layout, event = dataset.design.layout, risk.design
    outcome = dataset.follow_up.outcomes[event.name]
    spells, cured = outcome.spells, 0.0
    if event.spec.cure:
        cured = np.clip((1 - outcome.status[outcome.stop > outcome.start].mean()) / 2, 0.05, 0.9)
        odds = (
            -np.log(-np.log(cured)) if event.spec.cure_model == "promotion" else np.log(cured / (1 - cured))
        )
        coefficients[[k for name, k in layout.position.items() if name == (event.cure_part, "Intercept")]] = (
            odds
        )
    rate = risk.count / (spells.stop - spells.start).sum() / (1 - cured)
    offset = _mean_offset(risk) * (-1 if event.spec.scale == "aft" else 1)
    coefficients[layout.baseline_of(event)] = event.baseline.start(np.log(rate) - offset)
    for k in layout.effects_of(event.name):
        covariance[k, k] = FIRST_FRAILTY / risk.mean_square(layout.effects[k])


def _mean_offset(risk: RiskRows) -> float:
    offsets = [k for k, atom in enumerate(risk.atoms) if atom.is_offset and not atom.own.times]
    return float(np.logaddexp.reduce(risk.multipliers[offsets].sum(0)) - np.log(risk.multipliers.shape[1]))


def _least_squares(
    marker: MarkerVisits,
) -> tuple[Float[Array, " coefficient"], Float[Array, "effect effect"]]:
    response, noise = marker.linearised
    fixed = inverse(marker.gram) @ (marker.fixed @ response)
    total = np.mean((response - fixed @ marker.fixed) ** 2)
    compressed, coefficients = marker.compressed, fixed
    if noise is None:
        if total <= 1e-24 * np.mean(response**2):
            raise DataError(
                f"The terms of {marker.design.name!r} determine its response exactly. Remove one."
            )
        within = (np.append(-fixed, 1)[compressed.varying, None] * compressed.within).sum(1)
        freedom = len(response) - np.count_nonzero(np.einsum("ees->es", compressed.root) > 0)
        if freedom > 5 + len(compressed.varying):
            _check_noisy(marker)
        noise = np.clip((within**2).sum() / freedom, 1e-12 * total, total) if freedom > 5 else total / 2
        coefficients = np.append(fixed, np.log(noise) / 2)
    between = max(total - noise, total / 4) / max(len(marker.random), 1)
    return coefficients, between * inverse(marker.random @ marker.random.T / len(response))


def _check_noisy(marker: MarkerVisits) -> None:
    """If all values lie exactly on the trajectories, the likelihood rises without end as sigma falls."""
    rows = np.concatenate(marker.compressed.within.transpose(0, 2, 1))
    columns, response = rows[:, :-1] / np.linalg.norm(rows[:, :-1], axis=0), rows[:, -1]
    residual = response - columns @ np.linalg.lstsq(columns, response)[0]
    if np.linalg.norm(residual) <= NEGLIGIBLE * np.linalg.norm(marker.response):
        raise DataError(
            f"visits: {marker.design.spec.parsed.response.text!r} has no noise within any subject, as when "
            f"one value is copied to each visit, so the marker {marker.design.name!r} cannot be fitted. Keep "
            "only the values that were measured, or use the column as a covariate."
        )


def _free(layout: Layout, coefficients: Array, covariance: Float[Array, "b b"]) -> Float[Array, " free"]:
    """The free vector with about this covariance, in the model's structure and away from its boundary."""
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
