"""The methods that start from the mixed model: alone, or followed by Cox's model."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float

from jmjax.comparators.method import Block, Method
from jmjax.comparators.mixed import MAX_EFFECTS, MixedModel, Visits
from jmjax.comparators.partial import fit_cox
from jmjax.comparators.risk_sets import RiskSets
from jmjax.data.atoms import Atom
from jmjax.data.design import Dataset
from jmjax.data.markers import marker_rows
from jmjax.data.ragged import Groups
from jmjax.infer.estimate import Failure
from jmjax.kernels.arrays import Array
from jmjax.runtime.progress import Progress

MAX_REFITS = 20
# A refit needs this many subjects who have more values of each marker than it has random effects.
MIN_SUBJECTS = 20


class MarkerOnly(Method):
    name = "marker_only"
    title = "Markers alone"
    description = "The mixed model by maximum likelihood, with no events."
    caveat = "They ignore that dropout may depend on the random effects, which also biases the estimates."

    def __init__(self, dataset: Dataset, progress: Progress) -> None:
        super().__init__(dataset, progress)
        self.mixed = MixedModel(dataset, progress)

    def solve(self, weights: Array, errors: str | None) -> list[Block]:
        return [self.mixed.fit(weights, errors)[0]]


class TwoStage(Method):
    name = "two_stage"
    title = "Two-stage method"
    description = (
        "The mixed model by maximum likelihood, then Cox's model on each subject's trajectory as fitted from "
        "all of their visits."
    )
    caveat = "They ignore that the trajectories are estimates, and that dropout depends on them."

    def __init__(self, dataset: Dataset, progress: Progress) -> None:
        super().__init__(dataset, progress)
        self.sets = [RiskSets.of(dataset, risk) for risk in dataset.events if risk.design.columns]
        self.mixed = MixedModel(dataset, progress)

    def solve(self, weights: Array, errors: str | None) -> list[Block]:
        block, free, effects = self.mixed.fit(weights, errors)
        return [block, *(fit_cox(s, self._columns(s, free, effects), weights, errors) for s in self.sets)]

    def _columns(self, sets: RiskSets, free: Array, effects: Float[Array, "subject b"]) -> Array:
        layout = self.mixed.layout

        def weight(atom: Atom) -> Array:
            if atom.effect:
                return effects[:, layout.effects.index(atom.effect)][sets.subject]
            return free[layout.position[atom.fixed]] if atom.fixed else 1.0

        return sets.columns(weight)


class RegressionCalibration(Method):
    name = "regression_calibration"
    title = "Risk-set regression calibration"
    description = (
        "Cox's model on each trajectory as predicted from the subject's visits before each event time, by a "
        "mixed model refitted to those at risk. The markers' terms below are the whole cohort's."
    )
    caveat = "They ignore that the mixed models are estimates."

    def __init__(self, dataset: Dataset, progress: Progress) -> None:
        super().__init__(dataset, progress)
        self.require_gaussian(set(dataset.design.spec.markers))
        size, cohort = len(self.layout.effects), dataset.cohort
        self.sets = [RiskSets.of(dataset, risk, size) for risk in dataset.events if risk.design.columns]
        self.mixed = MixedModel(dataset, progress)
        if not self.mixed.closed_form:
            raise self.refuse(
                f"{size} random effects in {len(cohort.ids):,} subjects are too many to refit (at most "
                f"{MAX_EFFECTS}, and fewer in a very large cohort). Use 'two_stage'."
            )
        self.rows = [marker_rows(marker.design.spec, cohort, cohort.clock) for marker in dataset.markers]
        self.last = [sets.last_before(cohort.subject, cohort.time) for sets in self.sets]

    def solve(self, weights: Array, errors: str | None) -> list[Block]:
        block, free, _ = self.mixed.fit(weights, errors)
        return [
            block,
            *(self._fit(*own, free, weights, errors) for own in zip(self.sets, self.last, strict=True)),
        ]

    def _fit(self, sets: RiskSets, last: Array, free: Array, weights: Array, errors: str | None) -> Block:
        """A refit serves until the next one that succeeds. Before the first, the whole cohort's fit does."""
        layout, total = self.mixed.layout, len(sets.times)
        starts = np.unique(np.arange(MAX_REFITS) * total // MAX_REFITS)
        edges = np.append(sets.first[starts], len(last))
        frees, effects, refits = np.zeros((total, len(free))), np.zeros((len(layout.effects), len(last))), 0
        for k, first, end in zip(starts, edges, edges[1:], strict=False):
            self.progress.update()
            refitted = self._refit(sets.subject[first : first + sets.count[k]], sets.times[k], weights)
            if refitted is not None:
                free, refits = refitted, refits + 1
            frees[k:], effects[:, first:end] = free, self._effects_so_far(free)[last[first:end]].T
        self.notes.setdefault(
            sets.risk.design.name,
            f"The mixed model was refitted at {refits} of the {len(starts)} event times tried.",
        )

        def weight(atom: Atom) -> Array:
            if atom.effect:
                return effects[layout.effects.index(atom.effect)]
            return sets.spread(frees[:, layout.position[atom.fixed]]) if atom.fixed else 1.0

        return fit_cox(sets, sets.columns(weight), weights, errors)

    def _refit(self, at_risk: Array, time: float, weights: Array) -> Float[Array, " free"] | None:
        markers = []
        for marker, rows in zip(self.dataset.markers, self.rows, strict=True):
            kept = np.isin(rows.subject, at_risk) & (np.asarray(rows.time) < time)
            groups = Groups.of(rows.subject[kept], len(weights))
            if weights @ (groups.count > len(marker.regression.random)) < MIN_SUBJECTS:
                return None
            markers.append(marker.take(np.flatnonzero(kept), groups))
        try:
            return self.mixed.fit(weights, None, Visits(self.mixed.layout, markers))[1]
        except Failure:
            return None

    def _effects_so_far(self, free: Float[Array, " free"]) -> Float[Array, "visit+1 b"]:
        """The effects' mean given each visit and those before it. The last row is for no visits."""
        layout, cohort = self.mixed.layout, self.dataset.cohort
        factor = layout.factor(free)
        size = factor.shape[1]
        products = np.zeros((len(cohort.subject), size, size + 1))
        for marker, rows in zip(self.dataset.markers, self.rows, strict=True):
            *fixed, log_sigma = free[layout.coefficients_of(marker.design.name)]
            loaded = factor[layout.effects_of(marker.design.name)].T @ marker.regression.random
            both = np.vstack([loaded, marker.linearised[0] - fixed @ marker.regression.fixed]).T / np.exp(
                log_sigma
            )
            products[rows.visit] += both[:, :-1, None] * both[:, None]
        so_far = running_sums(products, Groups.of(cohort.subject, len(cohort.ids)))
        means = np.linalg.solve(so_far[..., :-1] + np.eye(size), so_far[..., -1:])[..., 0] @ factor.T
        return np.vstack([means, np.zeros(len(factor))])


def running_sums(values: Float[Array, "row *any"], groups: Groups) -> Float[Array, "row *any"]:
    """Within each group, in place. One sum over all groups would lose the digits of small terms."""
    for k in range(1, groups.count.max()):
        rows = groups.first[groups.count > k] + k
        values[rows] += values[rows - 1]
    return values
