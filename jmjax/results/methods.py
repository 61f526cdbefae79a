"""Fitting by another method, or with other standard errors: what `fit` does beyond its default."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from jmjax.comparators.conditional_score import ConditionalScore, TrimmedScore
from jmjax.comparators.last_value import LastValue
from jmjax.comparators.method import Block, Method
from jmjax.comparators.two_stage import MarkerOnly, RegressionCalibration, TwoStage
from jmjax.data.design import Dataset
from jmjax.errors import FitError, ModelError
from jmjax.infer import robust
from jmjax.infer.estimate import Errors, Estimate, Failure
from jmjax.infer.maximum_likelihood import maximise
from jmjax.kernels.arrays import Array
from jmjax.results.comparator import ComparatorFit
from jmjax.results.counts import Counts
from jmjax.results.fit import Fit
from jmjax.results.replicating import replicate
from jmjax.runtime.devices import placed, placement
from jmjax.runtime.precision import refuse_float32
from jmjax.runtime.progress import OutOfTime, Progress
from jmjax.spec.fitting import Fitting
from jmjax.spec.integration import Integration
from jmjax.spec.readings import read_by

COMPARATORS: dict[str, type[Method]] = {
    kind.name: kind
    for kind in (TwoStage, RegressionCalibration, LastValue, ConditionalScore, TrimmedScore, MarkerOnly)
}
Draw = Callable[[np.random.Generator], Dataset]


def other_errors(
    fit: Fit,
    dataset: Dataset,
    wanted: Integration,
    options: Fitting,
    progress: Progress,
) -> Estimate:
    """A joint fit's estimate, with the sandwich or a bootstrap in place of the curvature."""
    try:
        if options.std_errors == "sandwich":
            # The scores are differences of each subject's log-likelihood, too slight for float32.
            with placed(placement().in_float64()):
                return robust.sandwich(dataset, fit.estimate, progress)
        draw: Draw = (
            _simulator(dataset, fit)
            if options.std_errors == "parametric_bootstrap"
            else lambda random: robust.redrawn(dataset, random)
        )
        quiet = _quiet(progress)

        def refit(random: np.random.Generator) -> Array:
            return _joint(draw(random).near(fit.estimate.free), wanted, quiet).free

        free, errors = robust.bootstrap(refit, options, progress)
        return robust.from_replicates(dataset.design.whole.layout, fit.estimate, free, errors)
    except (Failure, OutOfTime) as failure:
        raise _error(failure, progress, fit) from None


def fit_comparator(
    dataset: Dataset, wanted: Integration, options: Fitting, progress: Progress
) -> ComparatorFit:
    kind, names = COMPARATORS[options.method], dataset.design.layout.names
    _check(dataset, wanted, kind)
    try:
        progress.begin(f"fitting by {kind.name}")
        method = kind(dataset, progress)
        own = (
            "sandwich" if options.std_errors == "sandwich" or issubclass(kind, ConditionalScore) else "model"
        )
        blocks, errors = method.solve(method.everyone, own), Errors(own)
        variances = np.concatenate([np.asarray(block.variances) for block in blocks])
        if options.replicates:
            found, errors = robust.bootstrap(_replicate(method, options), options, progress)
            variances = np.where(np.isnan(variances), np.nan, found.var(0, ddof=1))
    except (Failure, OutOfTime) as failure:
        raise _error(failure, progress) from None
    position = {name: k for k, name in enumerate(names)}
    estimated = [position[name] for block in blocks for name in block.names]
    moments = np.full((2, len(names)), np.nan)
    moments[:, estimated] = _values(blocks), variances
    return ComparatorFit(
        dataset.design,
        Counts.of(dataset),
        errors,
        {name: label for block in blocks for name, label in block.boundary.items()},
        kind,
        np.isin(np.arange(len(names)), estimated),
        moments[0],
        moments[1],
        {name: spread for block in blocks for name, spread in block.spreads.items()},
        method.notes,
    )


def _check(dataset: Dataset, wanted: Integration, kind: type[Method]) -> None:
    spec, asked = dataset.design.spec, f"method={kind.name!r}"
    refuse_float32(asked, "it works on the host, where nothing would be gained")
    if spec.latent:
        raise ModelError(
            f"{asked} takes one normal for the random effects. Remove {next(iter(spec.latent.arguments))}=."
        )
    if spec.cluster:
        raise ModelError(f"{asked} takes no clusters by {spec.cluster!r}. Use method='joint'.")
    if kind is not MarkerOnly:
        spec.require_plain_events(asked)
        for name in (name for name, event in spec.events.items() if event.baseline == "discrete"):
            raise ModelError(
                f"{asked} fits Cox's model, and {name!r} is in discrete time. Use method='joint'."
            )
    for marker in (m for m in dataset.design.layout.markers if m.parts or read_by(m.spec)):
        has = read_by(marker.spec)[0].text if read_by(marker.spec) else f"the part {marker.parts[0].name!r}"
        raise ModelError(f"{asked} takes markers of one formula, and {marker.name!r} has {has}.")
    for marker in (m for m in dataset.design.layout.markers if m.spec.serial or m.partners):
        raise ModelError(f"{asked} takes independent errors, and {marker.name!r} has correlated ones.")
    if not spec.markers:
        raise ModelError(f"{asked} needs a marker, and this model has none.")
    if kind is not MarkerOnly and not any(event.associations for event in spec.events.values()):
        raise ModelError(f"{asked} needs an event with an association, such as value(marker).")
    if spec.priors is not None:
        raise ModelError(f"{asked} takes no priors. Remove priors=, or use method='joint'.")
    for call in spec.calls("ps"):
        raise ModelError(
            f"{asked} has no penalty for {call.text}. Write ns() instead, or use method='joint'."
        )
    if wanted != Integration():
        raise ModelError(f"{asked} takes no integration=. Remove it, or use method='joint'.")


def _replicate(method: Method, options: Fitting) -> Callable[[Any], Array]:
    dataset, subjects, progress = method.dataset, len(method.everyone), method.progress

    def reweighted(random: np.random.Generator) -> Array:
        copies = np.bincount(robust.draw_subjects(random, subjects), minlength=subjects)
        return _values(method.solve(copies.astype(float), None))

    if options.std_errors == "bootstrap":
        return reweighted
    # A comparator leaves out the baseline or the markers' distribution, so it cannot generate data itself.
    try:
        joint = _joint(dataset, Integration(), progress)
    except Failure as failure:
        raise Failure(f"The parametric bootstrap draws from the joint fit, which failed. {failure}") from None
    draw = _simulator(dataset, Fit(dataset.design.with_baselines(joint.baselines), Counts.of(dataset), joint))

    def simulated(random: np.random.Generator) -> Array:
        fresh = type(method)(draw(random), progress)
        return _values(fresh.solve(fresh.everyone, None))

    return simulated


def _simulator(dataset: Dataset, fit: Fit) -> Draw:
    """Cohorts from the fit, with these subjects' covariates, visit times and censoring."""
    return lambda random: robust.estimable(replicate(fit, dataset, int(random.integers(2**63))))


def _joint(dataset: Dataset, wanted: Integration, progress: Progress) -> Estimate:
    estimate, _ = maximise(dataset, wanted, progress)
    if estimate.problem:
        progress.update()
        progress.check_together()
        raise Failure(estimate.problem)
    return estimate


def _quiet(progress: Progress) -> Progress:
    """For the replicates, whose stages would bury the count of them."""
    return Progress(False, progress.max_time)


def _values(blocks: list[Block]) -> Array:
    return np.concatenate([block.values for block in blocks])


def _error(failure: Exception, progress: Progress, partial: Fit | None = None) -> FitError:
    late = f"The fit passed its budget of {progress.max_time:g} s. Raise max_time=, or lower bootstrap=."
    return FitError(late if isinstance(failure, OutOfTime) else str(failure), (), partial)
