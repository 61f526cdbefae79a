"""Maximum likelihood, or a posterior's mode: climb on a coarse rule, take the curvature, then refine."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from jaxtyping import Float

from jmjax.data.components import learnt_freedom
from jmjax.data.design import Dataset
from jmjax.infer.centres.checking import check_centres
from jmjax.infer.centres.effects import at_estimate
from jmjax.infer.centres.likelihood import OverCentres, marginal_likelihood
from jmjax.infer.chart import Chart, PriorChart
from jmjax.infer.estimate import (
    Approximation,
    Classified,
    Estimate,
    Failure,
    IntegrationReport,
    Smooth,
    keeps_covariance,
    smooth_key,
)
from jmjax.infer.head_start import head_start
from jmjax.infer.inversion import LARGE, cholesky
from jmjax.infer.likelihood import REMEMBERED
from jmjax.infer.many_starts import begin, in_order, order_process
from jmjax.infer.mixture_start import starting
from jmjax.infer.priors.assign import SMOOTHING, build_prior, is_smoothing
from jmjax.infer.refinement import Difference, Refinement
from jmjax.infer.resuming import FitCheckpoint, Stage
from jmjax.infer.scaling import is_wide
from jmjax.infer.search import (
    CURVATURE_ROUNDS,
    LAST_STEP,
    MAX_STEPS,
    NEAR,
    ROUGH,
    STEPS_BETWEEN_CHECKS,
    Search,
)
from jmjax.infer.smoothing import HorseshoePenalty, Penalty
from jmjax.infer.start import Start
from jmjax.infer.unseen import check_unseen, level
from jmjax.integrate.accuracy import Accuracy
from jmjax.kernels.arrays import Array
from jmjax.runtime.compilation import compiling_ahead
from jmjax.runtime.memory import FEWER_SUBJECTS, SLIGHT, require
from jmjax.runtime.precision import real
from jmjax.runtime.progress import OutOfTime, Progress
from jmjax.spec.integration import Integration

# The most that a finer rule may move an estimate, in standard errors.
SHIFT_TOLERANCE = 0.05
# Quadrature error stays while standard errors shrink, but the curvature's relative error does not grow.
# So a rule that would serve this many subjects gives the standard errors for any number.
CURVATURE_SUBJECTS = 1000
# Its error in each subject's log-likelihood must also be below this.
CURVATURE_ERROR = 2e-4
# How many matrices the size of the curvature are held at once.
SQUARE_MATRICES = 7
# What the compiler takes, for a small model and for a large one.
COMPILING_BYTES = (2**28, 2**30)


def maximise(
    dataset: Dataset, wanted: Integration, progress: Progress, checkpoint: FitCheckpoint | None = None
) -> tuple[Estimate, Float[Array, "subject b"] | None]:
    """The estimate, and each subject's random effects unless it failed."""
    checkpoint = checkpoint or FitCheckpoint(None, dataset, wanted)
    dataset = checkpoint.refined(dataset)
    _require_memory(dataset)
    start = starting(dataset)
    likelihood = marginal_likelihood(dataset, progress, exact_gradient=wanted.method is not None)
    # Again, now that the data have taken their share.
    _require_memory(dataset)
    accuracy = Accuracy.first(likelihood.kernel, wanted, likelihood.subjects)
    search = Search(start, likelihood, accuracy, _chart(start))
    checkpoint.attach(search)
    try:
        with compiling_ahead(*likelihood.upcoming(search.free, search.objective.accuracy)):
            differences = _run(search, wanted, checkpoint)
        if (ordered := in_order(search)) is not None:
            # Two classes of nearly one size have changed places on the way.
            search.centre_on(ordered, search.objective.accuracy)
            checkpoint.reach(Stage.CLIMBING)
            differences = _run(search, wanted, checkpoint)
        accuracy = _finest(search, differences)
        unseen, finer = check_unseen(search, SHIFT_TOLERANCE, _value_tolerance(likelihood.subjects))
        if finer:
            return maximise(finer, wanted, progress, checkpoint)
        differences += [level(search, each, 2 * _value_tolerance(likelihood.subjects)) for each in unseen]
        order_process(search)
        estimate, centres = _estimate(search, wanted, differences, None), None
        if isinstance(likelihood, OverCentres) and estimate.approximation:
            centres = at_estimate(dataset, likelihood, estimate.approximation, accuracy.for_subjects())
        effects = likelihood.random_effects([search.free], accuracy.for_subjects())
        baselines = likelihood.baselines(search.free, accuracy.for_subjects())
        classes = dataset.design.spec.classes
        classified = Classified.of(effects[:, -classes:]) if classes > 1 else None
        return replace(estimate, baselines=baselines, classified=classified, centres=centres), effects
    except OutOfTime:
        advice = "Raise max_time=, or simplify the model."
        advice += " With this checkpoint=, the next call goes on from here." * checkpoint.is_kept
        failure = Failure(f"The fit passed its budget of {progress.max_time:g} s. {advice}")
    except Failure as error:
        failure = search.rounding.suspect(error) if search.rounding else error
    finally:
        checkpoint.save()
    return _estimate(search, wanted, [], failure), None


def _require_memory(dataset: Dataset) -> None:
    layout, subjects = dataset.design.whole.layout, len(dataset.cohort.ids)
    numbers = SQUARE_MATRICES * layout.size**2 + subjects * (REMEMBERED + 4 * len(layout.effects))
    remedy = FEWER_SUBJECTS + " covariance='factor' has far fewer parameters." * (
        is_wide(layout) and not layout.rank
    )
    compiling = COMPILING_BYTES[layout.size >= LARGE] if 8 * numbers > SLIGHT else 0
    require(8 * numbers + compiling, f"Fitting {layout.size:,} parameters to {subjects:,} subjects", remedy)


def _finest(search: Search, differences: list[Difference]) -> Accuracy:
    """The rule to report. With sampling, the search's own has only a few of the points."""
    sampled = (each.accuracy for each in differences if each.accuracy.rule.sampled)
    finest = max([search.objective.accuracy, *sampled], key=lambda accuracy: accuracy.rule.count)
    return replace(
        finest, centre_level=max([finest.centre_level, *(d.accuracy.centre_level for d in differences)])
    )


def _chart(start: Start) -> Chart:
    layout = start.layout
    if layout.spec.priors is None:
        return Chart(start)
    prior = build_prior(start, for_mode=True)
    prior.check_has_mode()
    return PriorChart(start, prior, closed=True)


def _value_tolerance(subjects: int) -> float:
    """Half of what is promised, since a step to the next rule only estimates the error."""
    return max(0.02, subjects / 100_000) / 2


def _run(search: Search, wanted: Integration, checkpoint: FitCheckpoint) -> list[Difference]:
    """Leaves the search at the optimum, and returns what neighbouring rules change there."""
    progress, subjects = search.progress, search.likelihood.subjects
    progress.begin("compiling and starting")
    if checkpoint.stage == Stage.STARTING:
        if not head_start(search, lambda pilot, spread: _approach(pilot, wanted, spread)):
            begin(search)
        checkpoint.reach(Stage.CLIMBING)
    progress.begin("maximising")
    search.evaluate()
    if checkpoint.stage == Stage.CLIMBING:
        _approach(search, wanted)
        checkpoint.reach(Stage.SMOOTHING)
    if checkpoint.stage == Stage.SMOOTHING:
        progress.begin("estimating smoothness" if search.objective.penalties else "maximising")
        search.smooth()
        checkpoint.reach(Stage.FINISHING)
    for _ in range(CURVATURE_ROUNDS):
        search.take_curvature()
        taken_on, correction = search.objective.accuracy, search.objective.correction
        progress.begin("checking the integration")
        refinement = Refinement(search, SHIFT_TOLERANCE, _value_tolerance(subjects), LAST_STEP)
        coarser, finer = refinement.run(wanted)
        above = check_centres(search, SHIFT_TOLERANCE, _value_tolerance(subjects), LAST_STEP)
        if search.objective.accuracy.centre_level != taken_on.centre_level:
            continue
        if not finer:
            if search.objective.accuracy == taken_on:
                break
            continue
        if search.objective.correction is not correction:
            # The optimum has moved from where the curvature was taken.
            continue
        stricter = max(finer, key=lambda difference: difference.shifts.max()).accuracy
        if stricter.rule.sampled:
            stricter = stricter.with_points(4 * search.objective.accuracy.rule.count)
        else:
            # Other axes may have been refined since that one was tried.
            sizes = map(max, stricter.rule.sizes, search.objective.accuracy.rule.sizes)
            stricter = stricter.with_rule(replace(stricter.rule, sizes=tuple(sizes)))
        if search.curvature_holds(stricter):
            break
        if search.objective.accuracy == taken_on:
            search.use(stricter)
    else:
        raise search.not_converged()
    ascent, finer = search.ascent, refinement.finish(finer) + above
    if ascent.remaining > SHIFT_TOLERANCE:
        raise search.not_converged()
    if search.rounding:
        search.rounding.settle(search.objective, ascent, search.reported())
    # The finer rules are already paid for, and their optimum is one short Newton step away.
    gradient = ascent.gradient + sum(difference.gradient for difference in finer)
    step = ascent.newton(gradient)
    ascent.x = ascent.x + step
    ascent.value += sum(difference.value for difference in finer) + gradient @ step / 2
    return coarser + finer


def _approach(search: Search, wanted: Integration, spread: float = 1.0) -> None:
    """Get near the optimum, on the coarsest rule that will give its curvature.

    A pilot's estimates have `spread` times the standard errors of all the data's.
    """
    subjects, rough = search.likelihood.subjects, ROUGH * spread
    shift = SHIFT_TOLERANCE * max(subjects / CURVATURE_SUBJECTS, 1) ** 0.5
    value = CURVATURE_ERROR * max(subjects, 250)
    for _ in range(MAX_STEPS // STEPS_BETWEEN_CHECKS):
        search.repivot()
        search.climb(rough, STEPS_BETWEEN_CHECKS)
        if search.ascent.remaining < rough and spread == 1 and not search.objective.penalties:
            # If the rule will do, this is where the curvature is taken, and the final check reuses this one.
            search.climb(NEAR, STEPS_BETWEEN_CHECKS // 4)
        # Far from the optimum, a rule need only be good enough to point the way.
        distance = search.ascent.remaining
        if search.objective.accuracy.rule.sampled:
            # Sampling error is noise. It moves the optimum as far in any cohort, but hardly the curvature.
            shift = SHIFT_TOLERANCE * spread
        Refinement(search, max(shift, distance / 4), value + distance**2 / 4, rough).run(wanted)
        if max(distance, search.ascent.remaining) < 2 * rough:
            return


def _log_evidence(search: Search, inverse: Float[Array, "free free"]) -> float:
    """The objective with the penalised rows integrated out, by Laplace's approximation."""
    penalties = search.objective.penalties
    if any(isinstance(penalty, HorseshoePenalty) for penalty in penalties):
        return np.nan
    precisions = np.concatenate([np.zeros(0), *(penalty.precisions for penalty in penalties)])
    root = np.sqrt(precisions)[:, None] * search.objective.roots()
    return search.ascent.value + np.linalg.slogdet(root @ inverse @ root.T)[1] / 2


def _lost_freedom(penalty: Penalty, inverse: Float[Array, "free free"] | None) -> float:
    return (
        0.0 if inverse is None else (inverse[np.ix_(penalty.block, penalty.block)] * penalty.precision).sum()
    )


def _smooth(penalty: Penalty, inverse: Float[Array, "free free"] | None) -> Smooth:
    """Its straight line counts in full: a baseline's two terms, or a `ps()` term's one."""
    columns = len(penalty.root) + 1 + (penalty.source.name == SMOOTHING)
    smoothing = np.inf if penalty.smoothing > penalty.infinite / 2 else float(penalty.smoothing)
    return Smooth(smoothing, float(columns - _lost_freedom(penalty, inverse)))


def _estimate(
    search: Search, wanted: Integration, differences: list[Difference], failure: Failure | None
) -> Estimate:
    layout, objective, reported = search.layout, search.objective, search.reported()
    inverse, variances = search.covariance, np.full(len(layout.names), np.nan)
    covariance = np.full((len(variances),) * 2, np.nan) if keeps_covariance(layout) else None
    freedom, log_evidence, approximation = float(layout.size), np.nan, None
    if inverse is not None:
        root = reported.tangent @ cholesky(inverse)
        if covariance is None:
            variances = reported.variances(inverse)
        else:
            changes = np.where(reported.interior[:, None], reported.jacobian @ root, np.nan)
            covariance = changes @ changes.T
            variances = np.diag(covariance)
        approximation = Approximation(layout.pivots, search.free, root)
        freedom -= search.chart.shrinking(objective.point(search.ascent.x), objective.scale, inverse)
        freedom -= sum(_lost_freedom(penalty, inverse) for penalty in objective.penalties)
        log_evidence = _log_evidence(search, inverse)
    smooths = {
        smooth_key(penalty.source.part, penalty.source.name): _smooth(penalty, inverse)
        for penalty in objective.penalties
        if is_smoothing(penalty.source.name)
    }
    integration = IntegrationReport(
        _finest(search, differences),
        exact_gradient=not search.likelihood.hold_nodes,
        refined=wanted == Integration(),
        fixed_rule=wanted.method is not None,
        estimate_error=float(np.sum([d.shifts for d in differences], 0).max()) if differences else None,
        log_likelihood_error=sum(d.error for d in differences) if differences else None,
    )
    return Estimate(
        free=search.start.layout.adopt(layout, search.free),
        approximation=approximation,
        covariance_rank=reported.covariance_rank,
        values=reported.values,
        variances=variances,
        covariance=covariance,
        boundary=reported.boundary,
        log_likelihood=float(objective.log_likelihood(search.ascent.x, search.ascent.value)),
        log_evidence=float(log_evidence),
        degrees_of_freedom=float(freedom) + learnt_freedom(layout, search.start.dataset.design.evaluator),
        smooths=smooths,
        spreads=search.start.spreads(layout.parameters(search.free)),
        integration=integration,
        problem=str(failure) if failure else None,
        at_fault=failure.at_fault(layout.names) if failure else [],
        precision=real().name,
        rounding_error=search.rounding.error if search.rounding else None,
        starts=search.starts,
    )
