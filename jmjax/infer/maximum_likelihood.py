"""Maximum likelihood with no tuning: climb on a coarse rule, take the curvature, then refine."""

import numpy as np
from jaxtyping import Float

from jmjax.data.design import Dataset
from jmjax.data.layout import Name
from jmjax.infer.estimate import Estimate, IntegrationReport, Smooth
from jmjax.infer.likelihood import Likelihood
from jmjax.infer.objective import Objective
from jmjax.infer.quasi_newton import Ascent
from jmjax.infer.smoothing import penalties
from jmjax.infer.start import Start
from jmjax.infer.uncertainty import Reported, invert
from jmjax.integrate.accuracy import Accuracy
from jmjax.kernels.arrays import Array
from jmjax.runtime.progress import OutOfTime, Progress
from jmjax.spec.integration import Integration

EM_STEPS = 4
MAX_ROUNDS = 30
# In standard errors: the most that a finer rule may move an estimate, and how near a climb must get.
SHIFT_TOLERANCE = 0.05
ROUGH, NEAR, CONVERGED = 0.1, 1e-3, 1e-4
# A rule that serves this many subjects gives the curvature for any number, whose relative error is the same.
CURVATURE_SUBJECTS = 1000


class _Failure(Exception):
    def __init__(self, message: str, scores: Float[Array, " reported"] | None = None) -> None:
        """`scores` ranks the reported terms by their share of the blame."""
        super().__init__(message)
        self.scores = scores


def maximise(
    dataset: Dataset, wanted: Integration, progress: Progress
) -> tuple[Estimate, Float[Array, "subject b"] | None]:
    """The estimate, and each subject's random effects unless it failed."""
    search = _Search(dataset, wanted, progress)
    try:
        search.run()
        effects = search.likelihood.random_effects(search.free, search.objective.accuracy)
        return search.estimate(), effects
    except OutOfTime:
        message = (
            f"The fit passed its budget of {progress.max_time:g} s. Raise max_time=, or simplify the model."
        )
        return search.estimate(_Failure(message)), None
    except _Failure as failure:
        return search.estimate(failure), None


class _Search:
    def __init__(self, dataset: Dataset, wanted: Integration, progress: Progress) -> None:
        self.dataset, self.wanted, self.progress = dataset, wanted, progress
        self.layout, self.subjects = dataset.design.layout, len(dataset.cohort.ids)
        self.start = Start.of(dataset)
        self.likelihood = Likelihood(dataset, progress, exact_gradient=wanted.method is not None)
        self.information: Array = None
        self.errors: dict[str, tuple[float, float]] = {}
        self._centre_on(self.start.point, Accuracy.first(self.likelihood.kernel, wanted))

    def _centre_on(self, point: Array, accuracy: Accuracy) -> None:
        scale = self.start.scale(point)
        self.objective = Objective(self.likelihood, accuracy, point, scale, penalties(self.dataset, scale))
        self.ascent = Ascent(np.zeros(len(point)), np.eye(len(point)))

    @property
    def free(self) -> Float[Array, " free"]:
        return self.objective.free(self.ascent.x)

    def reported(self) -> Reported:
        return Reported.at(self.layout, self.free, self.objective.scale)

    def run(self) -> None:
        self.progress.begin("compiling and starting")
        self._run_em()
        self.progress.begin("maximising")
        self._evaluate()
        self._climb(ROUGH)
        lenient = SHIFT_TOLERANCE * max(self.subjects / CURVATURE_SUBJECTS, 1) ** 0.5
        self._refine(lenient, np.inf, ROUGH)
        self._smooth()
        self._take_curvature()
        self.progress.begin("checking the integration")
        self._refine(SHIFT_TOLERANCE, max(0.02, self.subjects / 100_000) / 2, CONVERGED)

    def _run_em(self) -> None:
        point, accuracy = self.start.point, self.objective.accuracy
        for _ in range(EM_STEPS if self.layout.effects else 0):
            at = self.likelihood.at(point, accuracy)
            try:
                with np.errstate(all="raise", under="ignore"):
                    point = self.start.em_step(point, at) if np.isfinite(at.gradient).all() else point
            except (np.linalg.LinAlgError, FloatingPointError):
                # A coarse rule can overshoot to a matrix that is no covariance. Keep the last good one.
                break
        self._centre_on(point, accuracy)

    def _evaluate(self) -> None:
        self.ascent.value, self.ascent.gradient = self.objective(self.ascent.x)
        if not np.isfinite([self.ascent.value, *self.ascent.gradient]).all():
            raise _Failure(
                "The likelihood is not finite. Look for extreme values in the markers and offsets."
            )

    def _climb(self, tolerance: float) -> bool:
        def watched(x: Array) -> tuple[float, Array]:
            self.progress.detail = f"log-likelihood {self.ascent.value:.2f}"
            return self.objective(x)

        # A standard error is about 1 / sqrt(subjects) of a parameter's natural range.
        return self.ascent.climb(watched, tolerance, reach=2 * max(self.subjects, 25) ** 0.5)

    def _refine(self, shift_tolerance: float, value_tolerance: float, climb_tolerance: float) -> None:
        """Move to finer rules until their neighbours agree with them."""
        objective, ascent = self.objective, self.ascent
        reported = self.reported()

        def compare(value: float, gradient: Array) -> tuple[Array, float]:
            shifts = np.nan_to_num(reported.shift(ascent.inverse, gradient - ascent.gradient), nan=np.inf)
            return shifts, float(np.nan_to_num(abs(value - ascent.value), nan=np.inf))

        def give_up(over: str, shifts: Array, change: float) -> _Failure:
            return _Failure(
                f"The finest rule over {over} still moves an estimate by {shifts.max():.2g} standard errors and "
                f"the log-likelihood by {change:.2g}. Simplify the model, or fix a rule with integration=.",
                shifts,
            )

        while self.wanted.time_nodes is None and self.layout.events:
            shifts, change = compare(*objective(ascent.x, objective.accuracy.coarser_time()))
            self.errors["time"] = shifts.max(), change
            if shifts.max() < shift_tolerance and change < value_tolerance:
                break
            if (finer := objective.accuracy.finer_time()) is None:
                raise give_up("time", shifts, change)
            objective.accuracy = finer
            self._evaluate()
            self._climb(climb_tolerance)

        while self.wanted.method is None and (finer := objective.accuracy.finer_rule()):
            at_finer = objective(ascent.x, finer)
            shifts, change = compare(*at_finer)
            self.errors["effects"] = shifts.max(), change
            agreed = shifts.max() < shift_tolerance and change < value_tolerance
            if agreed and self.information is None:
                return
            objective.accuracy, (ascent.value, ascent.gradient) = finer, at_finer
            # With the curvature known, the finer rule's optimum is a step or two away.
            self._climb(max(climb_tolerance, SHIFT_TOLERANCE / 25))
            if agreed:
                return
            if finer.finer_rule() is None:
                raise give_up("the random effects", shifts, change)

    def _smooth(self) -> None:
        """Alternate between the coefficients and their penalties, until the penalties stop mattering."""
        objective, ascent = self.objective, self.ascent
        columns = [k for penalty in objective.penalties for k in penalty.block]
        for count in range(MAX_ROUNDS if columns else 0):
            self.progress.begin("estimating smoothness")
            slope, precision = objective.penalty(ascent.x)[1], objective.precision()
            information = np.linalg.inv(ascent.inverse) - precision
            information[:, columns] = objective.information(ascent.x, ascent.gradient, columns)
            information[columns] = information[:, columns].T
            value, gradient, moved = (
                ascent.value + objective.penalty(ascent.x)[0],
                ascent.gradient + slope,
                0.0,
            )
            for penalty in objective.penalties:
                block = penalty.block
                best = penalty.best_smoothing(
                    ascent.x[block], gradient[block], information[np.ix_(block, block)]
                )
                # Late steps shrink, in case two choices keep leading to each other.
                change = np.log(best / penalty.smoothing) / 2 ** max(count - 8, 0)
                penalty.smoothing, moved = (
                    min(penalty.smoothing * np.exp(change), best if count <= 8 else np.inf),
                    max(moved, abs(change)),
                )
            cost, slope = objective.penalty(ascent.x)
            ascent.value, ascent.gradient = value - cost, gradient - slope
            ascent.inverse = invert(information + objective.precision())[0]
            self._climb(ROUGH / 10)
            if moved < 0.01:
                return

    def _take_curvature(self) -> None:
        """Converge, with the observed information taken at the optimum and showing it to be one."""
        objective, ascent = self.objective, self.ascent
        for _ in range(6):
            self.progress.begin("maximising")
            self._climb(NEAR)
            self.progress.begin("standard errors")
            columns = objective.information(ascent.x, ascent.gradient, range(self.layout.size))
            if not np.isfinite(columns).all():
                break
            information = (columns + columns.T) / 2
            values, vectors = np.linalg.eigh(information + objective.precision())
            ascent.inverse, flat = invert(information + objective.precision())
            self._check_determined(flat)
            distance = ascent.remaining
            if values[0] < -1e-3:
                # A saddle, as where a variance sits at zero but should not.
                ascent.x = ascent.x + vectors[:, 0] * np.copysign(1.0, vectors[:, 0] @ ascent.gradient)
                self._evaluate()
                continue
            exact = ascent.inverse
            self._climb(CONVERGED)
            if distance < 0.02 and ascent.remaining < 0.01:
                self.information, ascent.inverse = information, exact
                return
        raise _Failure(
            "The optimiser did not converge. The data may be too few for the model: simplify it.",
            self.reported().shift(ascent.inverse, np.nan_to_num(ascent.gradient)),
        )

    def _check_determined(self, flat: Float[Array, "free flat"]) -> None:
        undetermined = (
            self.reported().undetermined(flat) & (self.layout.kinds != "loading") if flat.size else flat
        )
        if undetermined.any():
            raise _Failure(
                "The data do not determine some parameters: the likelihood is flat in them, or rises without end. "
                "Look for a category with no events, a covariate that separates the outcomes, or too few visits "
                "for the random effects, and remove or merge those terms.",
                undetermined * 1.0,
            )

    def estimate(self, failure: _Failure | None = None) -> Estimate:
        layout, objective, reported = self.layout, self.objective, self.reported()
        covariance = np.full((len(layout.names),) * 2, np.nan)
        freedom = np.ones(layout.size)
        if self.information is not None:
            inverse = invert(self.information + objective.precision())[0]
            jacobian = np.where(reported.interior[:, None], reported.jacobian, np.nan)
            covariance = jacobian @ inverse @ jacobian.T
            freedom -= (inverse * objective.precision()).sum(1)
        smooths = {}
        for penalty in objective.penalties:
            lost = len(penalty.block) - freedom[penalty.block].sum()
            smoothing = np.inf if penalty.smoothing > penalty.infinite / 2 else penalty.smoothing
            terms = next(event.baseline.terms() for event in layout.events if event.name == penalty.part)
            smooths[penalty.part] = Smooth(smoothing, len(terms) - lost)
        at_fault: list[Name] = []
        if failure is not None and failure.scores is not None and failure.scores.max() > 0:
            worst = np.argsort(-failure.scores, kind="stable")
            at_fault = [layout.names[k] for k in worst if failure.scores[k] >= failure.scores.max() / 2]
        errors = np.sum(list(self.errors.values()), 0).tolist() if self.errors else (None, None)
        return Estimate(
            self.free,
            reported.values,
            covariance,
            reported.boundary,
            float(self.ascent.value + objective.penalty(self.ascent.x)[0]),
            float(freedom.sum()),
            smooths,
            self.start.spreads(self.free),
            IntegrationReport(
                objective.accuracy, not self.likelihood.hold_nodes, self.wanted == Integration(), *errors
            ),
            self.likelihood.evaluations,
            failure and str(failure),
            at_fault,
        )
