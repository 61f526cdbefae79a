"""What a fit or a posterior says of each centre's effects."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from jaxtyping import Float

from jmjax.data.centres import CentreEffects
from jmjax.data.design import Dataset
from jmjax.infer.centres.likelihood import OverCentres
from jmjax.infer.estimate import Approximation
from jmjax.integrate.accuracy import Accuracy
from jmjax.kernels.arrays import Array

# In standard errors.
STEP = 0.02
# Of a posterior whose effects were integrated out: so many, and two more for each coefficient.
DRAWS = 100


def at_estimate(
    dataset: Dataset, likelihood: OverCentres, normal: Approximation, accuracy: Accuracy
) -> CentreEffects:
    """`accuracy` has the finest rule over the centres."""
    integral, units = likelihood.integral_at(normal.mean, accuracy), likelihood.units
    points = normal.mean + STEP * np.vstack([0 * normal.mean, normal.root.T])
    here, *moved = (mode.reached[1] for mode in likelihood.modes(points, accuracy))
    moves, covariance = (np.array(moved) - here) / STEP, integral.posterior.covariance
    return _regressed(
        dataset,
        normal.mean,
        normal.root.T,
        integral.mean * units,
        moves * units,
        covariance * np.outer(units, units),
    )


def of_draws(
    dataset: Dataset,
    free: Float[Array, "draw free"],
    effects: Float[Array, "draw centre effect"],
    covariance: Float[Array, "centre effect effect"] | float = 0.0,
) -> CentreEffects:
    """`effects` are drawn with the parameters, or are means given them, around which is `covariance`."""
    about, mean, scale = free.mean(0), effects.mean(0), max(len(free) - 1, 1) ** -0.5
    return _regressed(dataset, about, scale * (free - about), mean, scale * (effects - mean), covariance)


def given_draws(
    dataset: Dataset, likelihood: OverCentres, free: Float[Array, "draw free"], accuracy: Accuracy
) -> CentreEffects:
    """From their means and covariances given some of the draws."""
    count, units = min(DRAWS + 2 * len(likelihood.layout.coefficients), len(free)), likelihood.units
    chosen, means, covariance = free[np.arange(count) * len(free) // count], [], np.zeros(())
    accuracy = replace(accuracy, centre_level=max(accuracy.centre_level, 1))
    for integral in likelihood.integrals([*map(likelihood.layout.parameters, chosen)], accuracy):
        means.append(integral.mean * units)
        covariance = covariance + integral.posterior.covariance * np.outer(units, units) / count
    found = of_draws(dataset, chosen, np.array(means), covariance)
    # Moving to the mean of all the draws takes out most of the error of choosing.
    about = free.mean(0)[: len(found.about)]
    return replace(found, mean=found.mean + found.slopes @ (about - found.about), about=about)


def _regressed(
    dataset: Dataset,
    about: Float[Array, " free"],
    steps: Float[Array, "step free"],
    mean: Float[Array, "centre effect"],
    moves: Float[Array, "step centre effect"],
    covariance: Float[Array, "centre effect effect"] | float,
) -> CentreEffects:
    """The steps' cross-products are the parameters' covariance, and `moves` what each does to the effects."""
    terms, centres = tuple(dataset.design.layout.coefficients), dataset.centres
    steps = steps[:, : len(terms)]
    sizes = np.linalg.norm(steps, axis=0) + 1e-300
    slopes = np.tensordot(moves, np.linalg.pinv(steps / sizes, 1e-8), (0, 1)) / sizes
    # What the coefficients do not explain, such as the uncertainty of the variances, stays with each centre.
    explained = np.tensordot(steps, slopes, (1, 2))
    covariance = covariance + np.einsum("dja,djb->jab", moves - explained, moves - explained)
    errors = np.sqrt(np.einsum("jaa->ja", covariance) + (explained**2).sum(0))
    return CentreEffects(
        centres.labels, centres.sizes, mean, errors, terms, about[: len(terms)], slopes, covariance
    )
