"""Tsiatis and Davidian's conditional score, which assumes nothing about the random effects' distribution.

A subject's columns come from least squares on their earlier visits, with error covariance `C`. Given
`S = columns + C @ coefficients * event`, the hazard no longer depends on the true trajectory, and is
proportional to `exp(coefficients @ S - coefficients @ C @ coefficients / 2)`.
"""

from __future__ import annotations

import numpy as np
from jaxtyping import Float, Int

from jmjax.comparators.method import Block, Method
from jmjax.comparators.newton import MAX_STEPS, TOLERANCE
from jmjax.comparators.partial import VANISHED, Partial, fit_cox
from jmjax.comparators.risk_sets import RiskSets
from jmjax.comparators.two_stage import running_sums
from jmjax.data.atoms import Atom
from jmjax.data.design import Dataset
from jmjax.data.markers import MarkerVisits, marker_rows
from jmjax.data.risk_rows import RiskRows
from jmjax.infer.estimate import Failure
from jmjax.kernels.arrays import Array
from jmjax.kernels.special import finite_exp
from jmjax.runtime.progress import Progress

# The share of pairs, by the size of their error, that give the starting value.
PRECISE = 0.6

Moves = list[tuple[str, Float[Array, "column pair"]]]
Prepared = tuple[RiskSets, Float[Array, "column+1 pair"], Moves]


class _OwnFits:
    """Each subject's least squares on their visits so far, and the residuals from all of their visits."""

    def __init__(self, marker: MarkerVisits, dataset: Dataset) -> None:
        self.name, size = marker.design.name, len(marker.regression.random)
        self.effects = [(self.name, column.name) for column in marker.design.random]
        self.rows = marker_rows(marker.design.spec, dataset.cohort, dataset.cohort.clock)
        units = np.sqrt((marker.regression.random**2).mean(1))
        both = np.vstack([marker.regression.random / units[:, None], marker.linearised[0]]).T
        so_far = running_sums(both[:, :-1, None] * both[:, None], marker.groups)
        values, vectors = np.linalg.eigh(so_far[..., :size])
        determined = values[:, 0] > 1e-12 * values[:, -1]
        roots = vectors / np.sqrt(np.where(determined[:, None], values, np.inf))[:, None]
        self.coefficients = (roots @ (roots.swapaxes(1, 2) @ so_far[..., size:]))[..., 0] / units
        # Of the coefficients' covariance, for noise of variance 1.
        self.roots, self.determined = roots / units[:, None], np.append(determined, False)
        self.squares = marker.regression.compressed.within[0, 0] ** 2
        self.freedom = marker.groups.count - (
            np.einsum("ees->se", marker.regression.compressed.root) > 0
        ).sum(1)

    def last(self, sets: RiskSets) -> Int[Array, " pair"]:
        return sets.last_before(self.rows.subject, self.rows.time)

    def noise(self, weights: Float[Array, " subject"]) -> tuple[float, Float[Array, " subject"]]:
        """The pooled variance, and each subject's influence on its logarithm."""
        if not weights @ self.freedom:
            raise Failure(f"No subject has more values of {self.name!r} than it has random effects.")
        variance = weights @ self.squares / (weights @ self.freedom)
        return variance, (self.squares / variance - self.freedom) / (weights @ self.freedom)


class ConditionalScore(Method):
    name = "conditional_score"
    title = "Conditional score"
    description = (
        "Tsiatis and Davidian's estimator, from each subject's least squares on their visits before each "
        "event time. It assumes normal noise, and nothing about the random effects."
    )
    caveat = "They allow for the estimated noise, but hold only in large samples."

    def __init__(self, dataset: Dataset, progress: Progress) -> None:
        super().__init__(dataset, progress)
        calls = [call for event in self.layout.events for call in event.spec.associations]
        read = {call.arguments[0].name for call in calls}
        self.require_gaussian(read)
        for call in (call for call in calls if call.name == "ranef"):
            raise self.refuse(f"{call.text} needs the population's mean, which it does not estimate.")
        markers = [marker for marker in dataset.markers if marker.design.name in read]
        for marker in markers:
            if shared := [marker.design.fixed[k].name for k in marker.regression.compressed.varying[:-1]]:
                raise self.refuse(
                    f"it fits each subject's own trajectory, but in {marker.design.name!r} no random effect "
                    f"covers {', '.join(shared)}. Add a random effect for each, or remove them."
                )
        self.fits = [_OwnFits(marker, dataset) for marker in markers]
        self.prepared = [self._prepare(risk) for risk in dataset.events if risk.design.columns]

    def _prepare(self, risk: RiskRows) -> Prepared:
        """The columns, and for each independent error of variance sigma**2, how it moves them."""
        fits = [f for f in self.fits if any(atom.effect in f.effects for atom in risk.atoms)]
        more = (2 + 2 * sum(len(f.effects) for f in fits)) * len(risk.design.columns)
        sets = RiskSets.of(self.dataset, risk, more)
        for fit in fits:
            sets = sets.among(fit.determined[fit.last(sets)])
        self._note_lost(sets)

        def reading(fit: _OwnFits, values: Float[Array, "visit effect"], last: Array) -> Array:
            def weight(atom: Atom) -> Array | None:
                own = atom.effect in fit.effects
                return values[:, fit.effects.index(atom.effect)][last] if own and atom.effect else None

            return sets.columns(weight)

        columns, errors = sets.columns(lambda atom: None if atom.fixed or atom.effect else 1.0), []
        for fit in fits:
            last = fit.last(sets)
            columns += reading(fit, fit.coefficients, last)
            errors += [(fit.name, reading(fit, root, last)[:-1]) for root in fit.roots.transpose(2, 0, 1)]
        return sets, columns, errors

    def _note_lost(self, sets: RiskSets) -> None:
        if lost := sets.risk.status.sum() - sets.event.sum():
            self.notes[sets.risk.design.name] = (
                f"Events left out, with too few visits before them for a trajectory: {lost:,}."
            )

    def solve(self, weights: Array, errors: str | None) -> list[Block]:
        noises = {fit.name: fit.noise(weights) for fit in self.fits}
        blocks = [
            Block([(name, "sigma")], np.sqrt([variance]), np.array([variance * influence @ influence / 4]))
            for name, (variance, influence) in noises.items()
        ]
        for sets, columns, moves in self.prepared:
            moves = [(name, noises[name][0] ** 0.5 * move) for name, move in moves]
            start = _uncorrected(sets, columns, moves, weights)
            sets, columns, moves = self._at_risk(sets, columns, moves, start, report=errors is not None)
            partial = Partial(sets, columns, weights)
            scaled = [partial.scale.T @ move for _, move in moves]
            score = _find_root(partial, scaled, np.linalg.solve(partial.scale, start.values), self.progress)
            _check_root(sets, start, partial.scale @ score.x, score.share)
            if errors is None:
                blocks.append(Block(sets.names, partial.scale @ score.x))
                continue
            influence = score.by_subject()
            for (name, _), move in zip(moves, scaled, strict=True):
                influence += np.outer(score.in_log_variance(move), noises[name][1])
            variances = ((partial.scale @ np.linalg.solve(score.slope, influence)) ** 2).sum(1)
            blocks.append(
                Block(sets.names, partial.scale @ score.x, variances, {}, sets.spreads(columns[:-1]))
            )
        return blocks

    def _at_risk(self, sets: RiskSets, columns: Array, moves: Moves, start: Block, report: bool) -> Prepared:
        return sets, columns, moves


class TrimmedScore(ConditionalScore):
    """Who is left out hangs on visit times alone, and not on the values, so the equations stay unbiased."""

    name = "trimmed_score"
    title = "Trimmed conditional score"
    description = (
        "Tsiatis and Davidian's estimator, with a subject at risk only while their own least squares give "
        "their log hazard to within a standard error of 1."
    )

    def _at_risk(self, sets: RiskSets, columns: Array, moves: Moves, start: Block, report: bool) -> Prepared:
        variance = sum(((start.values @ move) ** 2 for _, move in moves), np.zeros(columns.shape[1]))
        kept = sets.with_events(variance <= 1)
        sets = sets.among(kept)
        if report:
            self._note_lost(sets)
        return sets, columns[:, kept], [(name, move[:, kept]) for name, move in moves]


class _Score:
    """The estimating function at `x`. `slope` is minus its derivative, and `spread` about its variance.

    Each event is set against its risk set as if it were the only one then. Shifting tied events together
    would let the one with the largest error outweigh the others.
    """

    def __init__(self, partial: Partial, moves: list[Float[Array, "x pair"]], x: Float[Array, " x"]) -> None:
        sets, columns = partial.sets, partial.columns
        self.sets, self.columns, self.x, self.own = sets, columns, x, np.flatnonzero(partial.events)
        own, self.copies = self.own, partial.events[self.own]
        self.time = np.searchsorted(sets.first, own, "right") - 1
        shift = sum((move * (x @ move) for move in moves), np.zeros_like(columns))
        linear = x @ (columns - shift / 2) + partial.offset
        linear -= sets.spread(np.maximum.reduceat(np.where(partial.weights > 0, linear, -1e300), sets.first))
        self.hazard = partial.weights * np.exp(np.minimum(linear, 0))
        self.unshifted, shifted = np.exp(linear[own]), finite_exp(linear[own] + x @ shift[:, own])
        self.total = sets.sum(self.hazard)[self.time] - self.unshifted + shifted
        self.share, self.statistic = shifted / self.total, columns[:, own] + shift[:, own]
        self.expected = self._charge(np.ones((1, len(own))))[0]
        self.mean = self._average(columns, self.statistic)
        self.value = (self.statistic - self.mean) @ self.copies
        self.surprise = self.copies * (1 - self.share)
        self.spread = self._covariance(columns, self.statistic)
        self.slope = self._covariance(columns - shift, self.statistic)
        for move in moves:
            self.slope -= move[:, own] * self.surprise @ move[:, own].T

    def _average(self, others: Float[Array, "k pair"], own: Float[Array, "k event"]) -> Array:
        """Over each event's risk set, of what is `own` for the event itself."""
        rest = self.sets.sum(others * self.hazard)[:, self.time] - others[:, self.own] * self.unshifted
        return rest / self.total + own * self.share

    def _charge(self, values: Float[Array, "k event"]) -> Float[Array, "k pair"]:
        """For each pair, the sum of the other events' values, each times its chance of being that event."""
        values = values * self.copies / self.total
        by_time = np.array([np.bincount(self.time, row, len(self.sets.times)) for row in values])
        charged = self.sets.spread(by_time) * self.hazard
        charged[:, self.own] -= values * self.unshifted
        return charged

    def _covariance(self, others: Float[Array, "k pair"], own: Float[Array, "k event"]) -> Array:
        """With the statistic, within each event's risk set, summed over the events."""
        products = (
            self.columns * self.expected @ others.T + self.statistic * (self.copies * self.share) @ own.T
        )
        return products - self.mean * self.copies @ self._average(others, own).T

    def by_subject(self) -> Float[Array, "x subject"]:
        residuals = self._charge(self.mean) - self.columns * self.expected
        residuals[:, self.own] += (self.statistic - self.mean) * self.surprise
        return self.sets.by_subject(residuals)

    def in_log_variance(self, move: Float[Array, "x pair"]) -> Float[Array, " x"]:
        own, size = self.own, self.x @ move
        through_weights = self._covariance(-(size[None] ** 2) / 2, size[None, own] ** 2 / 2)[:, 0]
        return move[:, own] @ (self.surprise * size[own]) - through_weights


def _uncorrected(sets: RiskSets, columns: Array, moves: Moves, weights: Array) -> Block:
    """Cox's estimate where errors are smaller: a few wild extrapolations would hold it at zero."""
    variances = sum((move**2 for _, move in moves), np.zeros_like(columns[:-1]))
    kept = sets.with_events((variances <= np.quantile(variances, PRECISE, axis=1, keepdims=True)).all(0))
    try:
        return fit_cox(sets.among(kept), columns[:, kept], weights, "model")
    except Failure:
        return fit_cox(sets, columns, weights, "model")


def _check_root(
    sets: RiskSets, start: Block, root: Float[Array, " column"], share: Float[Array, " event"]
) -> None:
    """Correcting for error strengthens associations, so a root that clearly weakens them is a false one.

    So is one where most events outweigh their whole risk set: there the score only fades away.
    """
    read = sorted({atom.column for atom in sets.risk.atoms if atom.effect and atom.column is not None})
    before, after = (np.array([start.values, root]) / np.sqrt(np.asarray(start.variances)))[:, read]
    size = np.linalg.norm(before)
    if before @ (before - after) > size * max(3, size / 4) or np.median(share) > 0.5:
        raise Failure(
            f"The conditional score of {sets.risk.design.name!r} has only a false root, because some "
            "subjects' own trajectories extrapolate wildly. Use fewer random effects, or another method."
        )


@np.errstate(all="ignore")
def _find_root(partial: Partial, moves: list[Array], x: Array, progress: Progress) -> _Score:
    """The function also fades to zero far out, so short steps lead from the estimate that ignores error."""
    at_first = _Score(partial, moves, x).spread
    reach, before = max(partial.deaths.sum() ** 0.5 / 5, 1.0), np.zeros(len(x))
    for _ in range(MAX_STEPS):
        progress.update()
        score = _Score(partial, moves, x)
        if not np.isfinite(score.slope).all() or _least(score.spread, at_first) < VANISHED:
            break
        falling = _least(score.slope, score.spread) > 0
        step = np.linalg.solve(score.slope if falling else score.spread, score.value)
        length = np.sqrt(step @ score.spread @ step)
        if falling and length < TOLERANCE:
            return score
        # Turning back means that the root was passed.
        if step @ score.spread @ before < 0:
            reach *= 0.7
        before = step * min(1.0, reach / length)
        x = x + before
    raise Failure(
        f"The conditional score of {partial.sets.risk.design.name!r} has no root near the uncorrected "
        "estimate, as happens with few events or very noisy trajectories. Use another method."
    )


def _least(matrix: Float[Array, "x x"], against: Float[Array, "x x"]) -> float:
    return np.linalg.eigvals(np.linalg.pinv(against, 1e-300) @ matrix).real.min()
