"""Standard errors that do not rest on the curvature alone: the sandwich, and the bootstrap."""

from __future__ import annotations

import secrets
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from jaxtyping import Float, Int

from jmjax.data.centres import draw_centres
from jmjax.data.design import Dataset, read_dataset
from jmjax.data.follow_up import check_happens
from jmjax.data.layout import Layout
from jmjax.data.markers import check_varies
from jmjax.errors import DataError
from jmjax.infer.centres.likelihood import marginal_likelihood
from jmjax.infer.estimate import Approximation, Errors, Estimate, Failure, keeps_covariance
from jmjax.infer.jacobian import Jacobian
from jmjax.kernels.arrays import Array
from jmjax.runtime import collectives, pooled
from jmjax.runtime.progress import Progress
from jmjax.spec.fitting import Fitting

# For differences, in standard errors.
STEP = 1e-3


def sandwich(dataset: Dataset, estimate: Estimate, progress: Progress) -> Estimate:
    """The subjects' scores around the observed information. A penalty or prior keeps its own share."""
    progress.begin("taking the subjects' scores")
    normal, layout = _normal(dataset.design.whole.layout, estimate)
    likelihood = marginal_likelihood(dataset, progress, exact_gradient=estimate.integration.exact_gradient)
    likelihood.use(layout)
    accuracy = estimate.integration.accuracy.for_subjects()
    # Along the columns of the root, the information with its penalty is the identity.
    points = [normal.mean + sign * STEP * column for column in normal.root.T for sign in (1, -1)]
    values = likelihood.by_subject_at(points, accuracy)
    scores = np.array([up - down for up, down in zip(values, values, strict=True)]).T / (2 * STEP)
    if layout.centre_columns:
        # One subject of each centre has its score. Centres can be few, hence the usual correction.
        count = len(dataset.centres.labels)
        scores = np.column_stack([np.bincount(dataset.centres.of_subject, own) for own in scores.T])
        scores *= np.sqrt(count / (count - 1))
    rows = [pooled.triangle(scores - pooled.mean(scores))]
    if estimate.smooths or layout.spec.priors is not None:
        gradients = likelihood.gradients(points, accuracy) @ normal.root
        information = (gradients[1::2] - gradients[::2]) / (2 * STEP)
        shares, vectors = np.linalg.eigh((information + information.T) / 2)
        rows.append((vectors * np.sqrt(np.clip(1 - shares, 0, 1))).T)
    root = normal.root @ _root(np.vstack(rows))
    jacobian = Jacobian.at(layout, normal.mean, np.linalg.norm(normal.root, axis=1))
    spread = (jacobian @ root).T if keeps_covariance(layout) else jacobian.variances(root @ root.T)
    return _with_errors(layout, estimate, spread, root, Errors("sandwich"))


def bootstrap(
    replicate: Callable[[np.random.Generator], Float[Array, " value"]], options: Fitting, progress: Progress
) -> tuple[Float[Array, "replicate value"], Errors]:
    """The replicates that could be fitted. Each depends only on the seed and its index."""
    seed = options.seed or (collectives.first(secrets.randbits(32)),)
    found, reasons = [], Counter[str]()
    for index in range(options.replicates):
        progress.stage = "bootstrapping"
        progress.update(index, options.replicates)
        progress.check_together()
        try:
            found.append(replicate(np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(index,)))))
        except (Failure, DataError) as error:
            reasons[str(error)] += 1
        if 2 * reasons.total() >= options.replicates:
            raise Failure(
                f"{reasons.total():,} of the first {index + 1:,} bootstrap fits failed, so the rest would "
                f"mislead. Most often: {reasons.most_common(1)[0][0]}"
            )
    reason = reasons.most_common(1)[0][0] if reasons else None
    return np.array(found), Errors(options.std_errors, options.replicates, reasons.total(), reason, seed)


def draw_subjects(random: np.random.Generator, subjects: int) -> Int[Array, " subject"]:
    """Of this process's `subjects`, those who come up in a draw from all the processes', in rank order."""
    ends = np.cumsum([0, *collectives.gather(subjects)])
    chosen = random.integers(ends[-1], size=ends[-1]) - ends[collectives.rank()]
    return np.sort(chosen[(chosen >= 0) & (chosen < subjects)])


def resample(dataset: Dataset, chosen: Int[Array, " subject"]) -> Dataset:
    """Those subjects, under the same knots, levels and origin."""
    follow_up = dataset.follow_up.take(chosen)
    return estimable(read_dataset(dataset.design, dataset.cohort.take(chosen), follow_up, complete=True))


def redrawn(dataset: Dataset, random: np.random.Generator) -> Dataset:
    """A bootstrap's draw of the subjects, or of whole centres if the model has any."""
    if not dataset.design.spec.centre:
        return resample(dataset, draw_subjects(random, len(dataset.cohort.ids)))
    chosen, cohort = draw_centres(dataset.centres, dataset.cohort, random)
    return estimable(read_dataset(dataset.design, cohort, dataset.follow_up.take(chosen), complete=True))


def estimable(dataset: Dataset) -> Dataset:
    """The checks that freezing a design makes, for other data under it."""
    for name, event in dataset.design.spec.events.items():
        check_happens(name, event, dataset.follow_up.outcomes[name], dataset.cohort)
    for marker in dataset.markers:
        if not collectives.anywhere(len(marker.response)):
            raise DataError(f"The marker {marker.design.name!r} has no values.")
        check_varies(marker)
    return dataset


def from_replicates(
    layout: Layout, estimate: Estimate, free: Float[Array, "replicate free"], errors: Errors
) -> Estimate:
    """The estimate with the replicates' covariance, for its summary and for predictions' intervals."""
    normal, pivoted = _normal(layout, estimate)
    reported = np.array([layout.to_reported(point) for point in free])
    aligned = np.array([pivoted.adopt(layout, point) for point in free])
    for point in aligned:
        # The sign of each column of the factor is arbitrary.
        factor = pivoted.factor(point)
        signs = np.where((factor * pivoted.factor(normal.mean)).sum(0) < 0, -1, 1)
        folded = np.flatnonzero(layout.is_folded)
        point[folded] = np.copysign(point[folded], normal.mean[folded])
        point[len(layout.coefficients) :] = (factor * signs)[pivoted.mask]
    root = _root((aligned - aligned.mean(0)) / np.sqrt(len(free) - 1))
    spread = (reported - reported.mean(0)) / np.sqrt(len(free) - 1)
    return _with_errors(
        layout, estimate, spread if keeps_covariance(layout) else (spread**2).sum(0), root, errors
    )


def _normal(layout: Layout, estimate: Estimate) -> tuple[Approximation, Layout]:
    assert estimate.approximation is not None, "Only a converged fit gets other standard errors."
    return estimate.approximation, replace(layout, pivots=estimate.approximation.pivots)


def _root(rows: Float[Array, "row free"]) -> Float[Array, "free free"]:
    """A square root of `rows.T @ rows`."""
    return np.transpose(np.linalg.qr(np.vstack([rows, np.zeros((rows.shape[1],) * 2)]), mode="r"))


def _with_errors(layout: Layout, estimate: Estimate, spread: Array, root: Array, errors: Errors) -> Estimate:
    """`spread` is rows whose cross-products are the covariance, or the variances if that is not kept."""
    spread = np.where([name in estimate.boundary for name in layout.names], np.nan, spread)
    covariance = spread.T @ spread if keeps_covariance(layout) else None
    return replace(
        estimate,
        variances=spread if covariance is None else np.diag(covariance),
        covariance=covariance,
        approximation=replace(_normal(layout, estimate)[0], root=root),
        errors=errors,
    )
