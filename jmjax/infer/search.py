"""The search for the optimum under one integration rule: climbing, smoothing and the curvature."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from jaxtyping import Float

from jmjax.data.layout import Layout
from jmjax.infer.blocks import BlockDiagonal
from jmjax.infer.chart import Chart
from jmjax.infer.estimate import Failure, Starts
from jmjax.infer.inversion import LARGE, cholesky
from jmjax.infer.likelihood import Likelihood
from jmjax.infer.objective import Objective
from jmjax.infer.pivoting import better_pivots
from jmjax.infer.quasi_newton import Ascent
from jmjax.infer.rounding import Rounding
from jmjax.infer.scaling import is_wide
from jmjax.infer.smoothing import penalties
from jmjax.infer.start import Start
from jmjax.infer.uncertainty import Reported, invert
from jmjax.integrate.accuracy import Accuracy
from jmjax.kernels.arrays import Array

EM_STEPS = 4
# BFGS does better than an EM step that promises the log-likelihood less than this.
EM_GAIN = 4.0
MAX_STEPS = 500
# Left alone for long, the optimiser finds where a coarse rule overstates the likelihood.
STEPS_BETWEEN_CHECKS = 20
SMOOTHING_ROUNDS = 30
CURVATURE_ROUNDS = 6
# Past this many columns, the whole information in closed form is quicker than their differences.
MOST_DIFFERENCED = 30
# With this many, or with sampling, the search's own idea of the curvature is used first: measuring is slow.
MANY_PENALTIES = 5
FRAILTY_ADVICE = (
    " A frailty that is correlated with a marker's random intercept can also stand in for value() of it: "
    "keep them apart with covariance=."
)
POWER_STEPS = 12
# Half of this is the error that it allows in a standard error.
CURVATURE_TOLERANCE = 0.02
# With sampling, the check seeks out the worst terms along a few random directions, and then tries those.
SAMPLED_CURVATURE_TOLERANCE, PROBES, MOST_SUSPECTS = 0.04, 3, 20
# If the probes put every term within this share of the tolerance, none is a suspect.
CLEARLY_WITHIN = 0.2
# A typical change in the log hazard at the events, since the start, that no real effect gives.
RUNAWAY = 25.0
# Where a subject's points move from one mode to another, a sampled value jumps by up to about this.
MODE_JUMP = 0.1
# Distances from the optimum, in standard errors.
ROUGH, NEAR = 0.1, 1e-3
# From here, one Newton step with the exact curvature ends the search.
LAST_STEP = 5 * NEAR


def _least_known(inverse: Float[Array, "free free"]) -> Float[Array, " free"]:
    """The direction of most variance; in a large model, near enough."""
    if len(inverse) < LARGE:
        return np.linalg.eigh(inverse)[1][:, -1]
    direction = inverse[np.diag(inverse).argmax()]
    for _ in range(POWER_STEPS):
        direction = inverse @ (direction / np.linalg.norm(direction))
    return direction / np.linalg.norm(direction)


class Search:
    def __init__(self, start: Start, likelihood: Likelihood, accuracy: Accuracy, chart: Chart) -> None:
        self.start, self.likelihood, self.progress, self.chart = start, likelihood, likelihood.progress, chart
        # The observed information with no penalty, once it is known at the optimum.
        self.information: Array = None
        # Its inverse, with the penalties.
        self.covariance: Array = None
        # The last information that smoothing kept, and where. Columns that it did not need are NaN.
        self.measured: tuple[Array, Accuracy, Array] | None = None
        self.nearly_smooth = False
        self.starts: Starts | None = None
        self._flat = np.zeros((self.layout.size, 0))
        self._reported: tuple[object, Reported] | None = None
        self.rounding = Rounding.if_any(likelihood)
        # For a checkpoint to replace.
        self.before_step = self.before_curvature = lambda: None
        self.centre_on(self._moment_start() if self._by_moments else start.point, accuracy)

    @property
    def _by_moments(self) -> bool:
        return bool(self.layout.rank) or is_wide(self.layout)

    def _moment_start(self) -> Float[Array, " free"]:
        if pivots := self.start.pivots if self.chart.flat else self.chart.pivots:
            self.likelihood.use(replace(self.layout, pivots=pivots))
        entries = self.layout.entries(self.start.by_moments[0])
        return np.concatenate([self.start.point[: len(self.layout.coefficients)], entries])

    def centre_on(self, free: Float[Array, " free"], accuracy: Accuracy) -> None:
        point, scale, covariance = self.chart.place(self.start, self.layout, free)
        self.place(point, scale, Ascent(np.zeros(len(point)), covariance), accuracy)

    def place(self, centre: Array, scale: BlockDiagonal, ascent: Ascent, accuracy: Accuracy) -> None:
        chart, self.ascent = self.chart, ascent
        self._first_steps = chart.tangent(centre, scale)
        found = penalties(self.start, chart.blocks, centre, scale, weighed=not chart.flat)
        self.objective = Objective(self.likelihood, accuracy, chart, centre, scale, found)
        self.objective.in_float32 = self.rounding.curvature if self.rounding else None

    @property
    def layout(self) -> Layout:
        return self.likelihood.layout

    @property
    def free(self) -> Float[Array, " free"]:
        return self.objective.free(self.ascent.x)

    def reported(self) -> Reported:
        point, scale = self.objective.point(self.ascent.x), self.objective.scale
        layout, free = self.layout, self.free.copy()
        count, on_edge = len(layout.coefficients), self.chart.on_edge(point, scale)
        on_edge = np.append(on_edge[:count], on_edge[count:][~layout.below[layout.mask]])
        held = np.where(on_edge, "at the limit of its prior", "").astype(object)
        for penalty in self.objective.penalties:
            own, location = np.flatnonzero(penalty.zeros), getattr(penalty.source, "location", 0.0)
            held[own], free[own] = "at the peak of its prior" if location else "shrunk to zero", location
        # A chart's own steps vanish where it folds, so they cannot say what is near an edge.
        sizes = (scale if self.chart.flat else self._first_steps).sizes
        # The checks before and after the curvature are often made at one point.
        key = (layout.pivots, list(held), *(array.tobytes() for array in (point, sizes, self._flat)))
        if self._reported is None or self._reported[0] != key:
            tangent = self.chart.tangent(point, scale)
            self._reported = key, Reported.at(layout, free, tangent, sizes, self._flat, held)
        return self._reported[1]

    def run_em(self) -> None:
        if self._by_moments:
            return
        point, accuracy = self.start.point, self.objective.accuracy
        for _ in range(EM_STEPS if self.layout.effects else 0):
            at = self.likelihood.at(point, accuracy)
            try:
                with np.errstate(all="raise", under="ignore"):
                    moved = self.start.em_step(point, at) if np.isfinite(at.gradient).all() else point
            except (np.linalg.LinAlgError, FloatingPointError):
                # A coarse rule can overshoot to a matrix that is no covariance. Keep the last good one.
                break
            if moved is point or 0 <= at.gradient @ (moved - point) < EM_GAIN:
                break
            point = moved
        self.centre_on(point, accuracy)

    def evaluate(self) -> None:
        self.ascent.value, self.ascent.gradient = self.objective(self.ascent.x)
        if not np.isfinite([self.ascent.value, *self.ascent.gradient]).all():
            raise Failure("The likelihood is not finite. Look for extreme values in the markers and offsets.")

    def use(self, accuracy: Accuracy) -> None:
        """Go on from the same point under another rule."""
        self.objective.accuracy = accuracy
        self.evaluate()

    def climb(self, tolerance: float, steps: int = MAX_STEPS) -> None:
        def watched(x: Array) -> tuple[float, Array]:
            self.progress.detail = (
                f"log{'-likelihood' if self.chart.flat else ' posterior'} {self.ascent.value:.2f}"
            )
            self._check_bounded()
            self.before_step()
            return self.objective(x)

        if self.rounding:
            self.rounding.allow_for(self.objective, self.ascent)
        if self.objective.accuracy.rule.sampled:
            self.ascent.value_blur = max(self.ascent.value_blur, MODE_JUMP)
        self.ascent.climb(watched, tolerance, self.reach, steps)

    @property
    def reach(self) -> float:
        """The longest step. A standard error is about 1 / sqrt(subjects) of a parameter's natural range."""
        return 2 * max(self.likelihood.subjects, 25) ** 0.5

    def repivot(self) -> None:
        """Make `F` triangular in another order if a vanishing pivot is bending the surface."""
        pivots = better_pivots(self.layout, self.free, self.start.variances)
        if pivots is None or not self.chart.flat:
            return
        layout, objective, ascent = replace(self.layout, pivots=pivots), self.objective, self.ascent
        point, entries = layout.adopt(self.layout, self.free), slice(len(layout.coefficients), None)
        self.likelihood.use(layout)
        objective.centre = np.concatenate([objective.centre[: entries.start], point[entries]])
        rough, inverse = self.start.rough(layout, point), ascent.inverse.copy()
        kept = objective.scale.blocks[: len(rough.parts)]
        objective.scale = BlockDiagonal([*kept, *rough.scale.blocks[len(kept) :]])
        ascent.x[entries], inverse[entries], inverse[:, entries] = 0, 0, 0
        inverse[entries, entries] = rough.covariance()[entries, entries]
        ascent.inverse = inverse
        # These were in the old coordinates.
        self.information = self.covariance = self.measured = None
        self._flat = self._flat[:, :0]
        self.evaluate()

    def smooth(self, guess: Float[Array, "free free"] | None = None) -> None:
        """Alternate between the coefficients and their penalties, until the penalties settle.

        A `guess` at the information spares measuring it, and leaves a later call little to change.
        """
        objective, ascent = self.objective, self.ascent
        sampled = objective.accuracy.rule.sampled
        slow = len(objective.penalties) >= (1 if sampled else MANY_PENALTIES) and len(ascent.x) < LARGE
        # How little the penalties' logarithms must change, and how near each climb must get.
        roughly = sampled and guess is not None and not self.nearly_smooth
        settled, near = (0.2, ROUGH) if roughly else (0.01, ROUGH / 10)
        if slow and guess is None and not self.nearly_smooth:
            self.smooth(self._guess([]))
            # A penalty that leaves a straight line seldom moves again, so the others settle first.
            bending = [each for each in objective.penalties if each.smoothing < each.infinite]
            if sampled and 0 < 2 * len(bending) <= len(objective.penalties):
                self.smooth(self._guess(sorted({k for each in bending for k in each.block})))
        self.nearly_smooth |= guess is not None
        columns = sorted({k for penalty in objective.penalties for k in penalty.block})
        large, measured, travelled = len(ascent.x) >= LARGE, np.zeros(0), np.inf
        rows = sum(len(penalty.root) for penalty in objective.penalties)
        if large and 0 < rows <= MOST_DIFFERENCED < len(columns):
            measured, travelled = self._sketch(columns), ROUGH
        for count in range(SMOOTHING_ROUNDS if columns else 0):
            # The curvature changes little within a standard error, so it is measured again only to finish.
            if travelled > 1 and (not large or travelled == np.inf):
                measured, travelled = self._measure(columns) if guess is None else guess[:, columns], 0.0
            before = objective.precision(columns)
            # Late steps shrink, in case two choices keep leading to each other.
            change = self._update_penalties(columns, measured[columns], 0.5 ** max(count - 15, 0))
            if large:
                after = objective.precision(columns)
                ascent.stiffen(columns, after - before, measured[columns] + after)
            else:
                information = np.linalg.inv(ascent.inverse)
                information[:, columns] = measured
                information[columns] = information[:, columns].T
                ascent.inverse = invert(objective.penalised(information))[0]
            travelled += ascent.remaining
            self.climb(NEAR if large and change < 0.01 else near)
            if change < settled:
                if travelled < ROUGH:
                    return
                travelled = np.inf

    def _guess(self, measured: list[int]) -> Float[Array, "free free"]:
        """The search's own idea of the information, but for some columns."""
        objective, ascent = self.objective, self.ascent
        guess = np.linalg.inv(ascent.inverse) - objective.precision(list(range(len(ascent.x))))
        if measured:
            guess[:, measured] = objective.information(ascent.x, measured)
            guess[measured] = guess[:, measured].T
        return guess

    def _sketch(self, columns: list[int]) -> Float[Array, "free column"]:
        """The search's own idea of these columns, put right along the few directions that penalties read."""
        objective = self.objective
        covariance, penalty = self.ascent.columns(columns)[:, columns], objective.precision(columns)
        directions = np.zeros((len(roots := objective.roots()), len(self.ascent.x)))
        directions[:, columns] = steps = np.linalg.qr(covariance @ roots[:, columns].T)[0].T
        measured = objective.curvature(self.ascent.x, directions, objective.accuracy)[:, columns]
        total = np.linalg.inv(covariance)
        # A BFGS update, along all the directions at once.
        for sign, changes in ((-1, steps @ total), (1, measured + steps @ penalty)):
            total = total + sign * changes.T @ np.linalg.solve(changes @ steps.T, changes)
        found = np.zeros((len(self.ascent.x), len(columns)))
        found[columns] = total - penalty
        return found

    def _measure(self, columns: list[int]) -> Float[Array, "free column"]:
        """Columns of the information. If they are many it is taken whole, and may serve again at the end."""
        objective, x = self.objective, self.ascent.x
        self.measured = None
        whole = objective.closed_information(x) if len(columns) > MOST_DIFFERENCED else None
        if whole is None and self.nearly_smooth and 2 * len(columns) > len(x):
            whole, self.nearly_smooth = objective.whole_information(x), False
        if whole is None:
            if not objective.accuracy.rule.sampled or self.likelihood.closed_form:
                return objective.information(x, columns)
            whole = np.full((len(x), len(x)), np.nan)
            whole[:, columns] = objective.information(x, columns)
        self.measured = x.copy(), objective.accuracy, whole
        return whole[:, columns]

    def _update_penalties(self, columns: list[int], information: Array, damping: float) -> float:
        """Returns the largest change in a penalty's logarithm."""
        objective, ascent = self.objective, self.ascent
        cost, slope = objective.penalty(ascent.x)
        value, gradient, changes = ascent.value + cost, ascent.gradient + slope, []
        for penalty in objective.penalties:
            others = replace(objective, penalties=[p for p in objective.penalties if p is not penalty])
            own, pull = penalty.block, gradient - others.penalty(ascent.x)[1]
            curvature = information[np.ix_(*[np.searchsorted(columns, own)] * 2)] + others.precision(own)
            changes.append(penalty.update(ascent.x, pull[own], (curvature + curvature.T) / 2, damping))
        cost, slope = objective.penalty(ascent.x)
        ascent.value, ascent.gradient = value - cost, gradient - slope
        return max(changes)

    def _information(self) -> Float[Array, "free free"]:
        """What smoothing measured close by is not measured again."""
        objective, x, measured, self.measured = self.objective, self.ascent.x, self.measured, None
        if not measured or measured[1] != objective.accuracy:
            return objective.whole_information(x)
        moved, known, left = x - measured[0], measured[2], np.isnan(measured[2][0])
        pull = np.linalg.solve(self.ascent.inverse, moved) if left.any() else known @ moved
        if not abs(moved @ pull) < ROUGH**2:
            return objective.whole_information(x)
        if not left.any():
            return known
        whole = known.copy()
        whole[:, left] = objective.information(x, np.flatnonzero(left).tolist())
        whole[np.ix_(left, ~left)] = whole[np.ix_(~left, left)].T
        return (whole + whole.T) / 2

    def take_curvature(self) -> None:
        """Converge, with the observed information taken at the optimum and showing it to be one."""
        objective, ascent = self.objective, self.ascent
        for _ in range(CURVATURE_ROUNDS):
            self.progress.begin("maximising")
            self.climb(NEAR, 2 * STEPS_BETWEEN_CHECKS)
            self.repivot()
            self.climb(NEAR)
            self.before_curvature()
            self.progress.begin("standard errors")
            information = self._information()
            if self.rounding:
                information = self.rounding.mend(objective, ascent.x, information)
            if not np.isfinite(information).all():
                break
            ascent.inverse, self._flat, uphill = invert(objective.penalised(information))
            self._check_determined()
            if uphill is not None:
                # A saddle, as where a variance sits at zero but should not.
                ascent.x = ascent.x + np.copysign(1.0, uphill @ ascent.gradient) * uphill
                self.evaluate()
                continue
            if self.rounding:
                self.rounding.allow_for(objective, ascent)
            exact, distance = ascent.inverse, ascent.remaining
            self.climb(LAST_STEP)
            if distance < 0.02 and ascent.remaining < 0.01:
                self.information, self.covariance, ascent.inverse = information, exact, exact
                return
        raise self.not_converged()

    def curvature_holds(self, accuracy: Accuracy) -> bool:
        """Whether a finer rule agrees with the information, where it is least likely to."""
        inverse = self.ascent.inverse

        def errors(directions: Float[Array, "direction free"]) -> Float[Array, "direction free"]:
            return (
                self.objective.curvature(self.ascent.x, directions, accuracy) - directions @ self.information
            )

        if accuracy.rule.sampled:
            # A few subjects can cause most of the noise. Random directions show which terms it hits.
            random = np.random.default_rng(0).standard_normal((PROBES, len(inverse)))
            reported, probes = self.reported(), random @ cholesky(inverse).T
            hit = np.mean([reported.shift(self.ascent, error) ** 2 for error in errors(probes)], 0) ** 0.5
            # That bounds a variance's error, and is mostly several times as large.
            if hit.max() < CLEARLY_WITHIN * SAMPLED_CURVATURE_TOLERANCE:
                return True
            count = np.clip((hit > 2 * SAMPLED_CURVATURE_TOLERANCE).sum(), PROBES, MOST_SUSPECTS)
            worst = [k for k in np.argsort(-hit)[:count] if reported.interior[k]]
            rows = reported.jacobian.rows(worst) @ reported.tangent
            tolerance = SAMPLED_CURVATURE_TOLERANCE
        else:
            # Between a Dirichlet process's twin components there is less curvature than rounding error.
            judged, rows = np.delete(np.arange(len(inverse)), self.layout.incidental), 0 * inverse[:1]
            rows[0, judged] = _least_known(
                inverse[np.ix_(judged, judged)] if self.layout.incidental else inverse
            )
            rows, tolerance = rows / np.linalg.norm(rows @ inverse), CURVATURE_TOLERANCE
        directions = rows @ inverse
        sizes = (directions * rows).sum(1)
        return bool((abs((errors(directions) * directions).sum(1)) < tolerance * sizes).all())

    def not_converged(self) -> Failure:
        return Failure(
            "The optimiser did not converge. The data may be too few for the model: simplify it.",
            self.reported().shift(self.ascent, np.nan_to_num(self.ascent.gradient)),
        )

    def _check_determined(self) -> None:
        if self._flat.size and (undetermined := self.reported().undetermined).any():
            spec = self.layout.spec
            correlated = spec.covariance == "full" and spec.markers and self.likelihood.kernel.frailties
            raise Failure(
                "The data do not determine some parameters: the likelihood is flat in them, or rises without "
                "end. Look for a category with no events, a covariate that separates the outcomes, or too "
                "few visits for the random effects, and remove or merge those terms."
                + FRAILTY_ADVICE
                * bool(correlated),
                undetermined * 1.0,
            )

    def _check_bounded(self) -> None:
        """Stop a hazard that is running off to infinity, before ever finer rules are spent on it."""
        layout, free = self.layout, self.free
        for moments in (each for each in self.start.moments if each.part in layout.spec.events):
            event, own = moments.risk.design, layout.coefficients_of(moments.part)
            # The step's length is a cheap bound on the change.
            if np.linalg.norm(self.ascent.x[own]) < RUNAWAY * moments.events**0.5:
                continue
            change = (free - self.start.point)[own]
            products = moments.of_columns(moments.at_events, layout, layout.parameters(free))[1:, 1:]
            if event.baseline.has_limit:
                # Its terms may run off while the hazard stays put, so only what they cannot undo counts.
                k = len(event.baseline.terms())
                change[:k] = -np.linalg.lstsq(products[:k, :k], products[:k, k:] @ change[k:])[0]
            if change @ products @ change > RUNAWAY**2:
                spreads, blame = self.start.spreads(layout.parameters(free)), np.zeros(len(layout.names))
                for k in set(own) - set(layout.baseline_of(event)):
                    blame[k] = abs(free[k]) * spreads[layout.names[k]]
                raise Failure(
                    f"The hazard of {event.name!r} grows without bound: its terms can order the event times "
                    "almost perfectly. There are too few events, or a marker is too noisy or varies too "
                    "little between subjects. Remove terms, or simplify the random effects.",
                    blame,
                )
