"""Tsiatis and Davidian's conditional score, which assumes nothing about the random effects' distribution.

A subject's columns come from least squares on their earlier visits, with error covariance `C`. Given
`S = columns + C @ coefficients * event`, the hazard no longer depends on the true trajectory, and is
proportional to `exp(coefficients @ S - coefficients @ C @ coefficients / 2)`.
"""

import numpy as np
from jaxtyping import Float, Int

from jmjax.comparators.method import Block, Method
from jmjax.comparators.newton import MAX_STEPS, TOLERANCE
from jmjax.comparators.partial import Partial
from jmjax.comparators.risk_sets import RiskSets
from jmjax.comparators.two_stage import running_sums
from jmjax.data.design import Dataset
from jmjax.data.events import Atom
from jmjax.data.markers import MarkerVisits, marker_rows
from jmjax.data.risk import RiskRows
from jmjax.infer.estimate import Failure
from jmjax.kernels.arrays import Array
from jmjax.runtime.progress import Progress


class _OwnFits:
    """Each subject's least squares on their visits so far, and the residuals from all of their visits."""

    def __init__(self, marker: MarkerVisits, dataset: Dataset) -> None:
        self.name, size = marker.design.name, len(marker.random)
        self.effects = [(self.name, column.name) for column in marker.design.random]
        self.rows = marker_rows(marker.design.spec, dataset.cohort, dataset.cohort.clock)
        units = np.sqrt((marker.random**2).mean(1))
        both = np.vstack([marker.random / units[:, None], marker.linearised[0]]).T
        so_far = running_sums(both[:, :-1, None] * both[:, None], marker.groups)
        values, vectors = np.linalg.eigh(so_far[..., :size])
        determined = values[:, 0] > 1e-12 * values[:, -1]
        roots = vectors / np.sqrt(np.where(determined[:, None], values, np.inf))[:, None]
        self.coefficients = (roots @ (roots.swapaxes(1, 2) @ so_far[..., size:]))[..., 0] / units
        # Of the coefficients' covariance, for noise of variance 1.
        self.roots, self.determined = roots / units[:, None], np.append(determined, False)
        self.squares = marker.compressed.within[0, 0] ** 2
        self.freedom = marker.groups.count - (np.einsum("ees->se", marker.compressed.root) > 0).sum(1)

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
            if shared := [marker.design.fixed[k].name for k in marker.compressed.varying[:-1]]:
                raise self.refuse(
                    f"it fits each subject's own trajectory, but in {marker.design.name!r} no random effect "
                    f"covers {', '.join(shared)}. Add a random effect for each, or remove them."
                )
        self.fits = [_OwnFits(marker, dataset) for marker in markers]
        self.prepared = [self._prepare(risk) for risk in dataset.events if risk.design.columns]

    def _prepare(self, risk: RiskRows) -> tuple[RiskSets, Array, list[tuple[str, Array]]]:
        """The columns, and for each independent error of variance sigma**2, how it moves them."""
        fits = [f for f in self.fits if any(atom.effect in f.effects for atom in risk.atoms)]
        more = (2 + 2 * sum(len(f.effects) for f in fits)) * len(risk.design.columns)
        sets = RiskSets.of(self.dataset, risk, more)
        for fit in fits:
            sets = sets.among(fit.determined[fit.last(sets)])
        if lost := risk.status.sum() - sets.event.sum():
            self.notes[risk.design.name] = (
                f"Events left out, with too few visits before them for a trajectory: {lost:,}."
            )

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

    def solve(self, weights: Array, errors: str | None) -> list[Block]:
        noises = {fit.name: fit.noise(weights) for fit in self.fits}
        blocks = [
            Block([(name, "sigma")], np.sqrt([variance]), np.array([variance * influence @ influence / 4]))
            for name, (variance, influence) in noises.items()
        ]
        for sets, columns, moves in self.prepared:
            partial = Partial(sets, columns, weights)
            scaled = [noises[name][0] ** 0.5 * partial.scale.T @ move for name, move in moves]
            score = _find_root(partial, scaled, self.progress)
            if errors is None:
                blocks.append(Block(sets.names, partial.scale @ score.x))
                continue
            influence = sets.by_subject(score.centred * (partial.events - score.expected))
            for (name, _), move in zip(moves, scaled, strict=True):
                influence += np.outer(score.in_log_variance(move), noises[name][1])
            variances = ((partial.scale @ np.linalg.solve(score.slope, influence)) ** 2).sum(1)
            blocks.append(
                Block(sets.names, partial.scale @ score.x, variances, {}, sets.spreads(columns[:-1]))
            )
        return blocks


class _Score:
    """The estimating function at `x`. `slope` is minus its derivative, and `spread` about its variance."""

    def __init__(self, partial: Partial, moves: list[Float[Array, "x pair"]], x: Float[Array, " x"]) -> None:
        self.partial, self.x, event = partial, x, partial.sets.event
        shift = sum((move * (x @ move) for move in moves), np.zeros_like(partial.columns))
        self.expected = partial.expect(x @ partial.columns + (event - 0.5) * (x @ shift) + partial.offset)[0]
        self.centred = partial.centre(partial.columns + shift * event, self.expected)
        self.value, self.surprise = self.centred @ partial.events, (partial.events - self.expected)[event]
        weighted = self.centred * self.expected
        self.spread = weighted @ self.centred.T
        self.slope = self.spread - weighted * ~event @ shift.T
        for move in moves:
            self.slope -= move[:, event] * self.surprise @ move[:, event].T

    def in_log_variance(self, move: Float[Array, "x pair"]) -> Float[Array, " x"]:
        event, size = self.partial.sets.event, self.x @ move
        through_weights = self.centred @ (self.expected * (event - 0.5) * size**2)
        return move[:, event] @ (self.surprise * size[event]) - through_weights


@np.errstate(all="ignore")
def _find_root(partial: Partial, moves: list[Array], progress: Progress) -> _Score:
    """The function also fades to zero far out, so short steps lead from the estimate that ignores error."""
    x, _, information = partial.maximise()
    partial.check_finite(information)
    reach, before = max(partial.deaths.sum() ** 0.5 / 5, 1.0), np.zeros(len(x))
    for _ in range(MAX_STEPS):
        progress.update()
        score = _Score(partial, moves, x)
        if not np.isfinite(score.slope).all() or np.linalg.eigvalsh(score.spread)[0] < 1e-9:
            break
        falling = np.linalg.eigvals(score.slope).real.min() > 0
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
