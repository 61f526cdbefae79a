"""Independent draws from the prior, each piece from its own sampler."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jmjax.data.layout import Layout
from jmjax.data.reporting import Standardised
from jmjax.errors import ModelError
from jmjax.infer.priors.density import Prior
from jmjax.infer.sampling.transport import Draw
from jmjax.kernels.arrays import Array

MAX_ROUNDS = 1000
BATCH = 4096
HUGE = 1e100


def draw_prior(prior: Prior, layout: Layout, count: int, rng: np.random.Generator) -> Draw:
    def sample(distribution: Any, width: int, rows: int = count) -> Float[Array, "draw width"]:
        # Batches of one size, because each new size of each distribution is compiled.
        calls = -(-rows * width // (BATCH * int(np.prod(distribution.batch_shape))))
        batches = [distribution.sample(jax.random.key(rng.integers(2**63)), (BATCH,)) for _ in range(calls)]
        return np.concatenate(batches).ravel()[: rows * width].reshape(rows, width)

    size = len(layout.coefficients)
    values = np.ones((count, prior.bounds.shape[1]))
    for each in prior.independent:
        part, term = layout.names[each.terms[0]]
        (lower, upper), kept = prior.bounds[:, each.terms], np.zeros(len(each.terms), int)
        if type(each.distribution).__name__ == "ImproperUniform":
            raise ModelError(f"The prior of {term} in {part!r} is flat, so nothing can be drawn from it.")
        for _ in range(MAX_ROUNDS):
            try:
                drawn = sample(each.distribution, len(each.terms), max(count, BATCH))
            except (ImportError, NotImplementedError):
                raise ModelError(
                    f"NumPyro cannot draw from the prior of {term} in {part!r}. On a positive term, give the "
                    "whole distribution, such as StudentT(3): it is cut at zero."
                ) from None
            for j, k in enumerate(each.terms):
                inside = drawn[(lower[j] <= drawn[:, j]) & (drawn[:, j] <= upper[j]), j][: count - kept[j]]
                values[kept[j] : kept[j] + len(inside), k] = inside
                kept[j] += len(inside)
            if kept.min() == count:
                break
        else:
            raise ModelError(
                f"The prior of {term} in {part!r} lies almost wholly below 0, outside the term's range."
            )
    # Vague priors such as Gamma(0.001, 0.001) underflow to 0, which has no logarithm.
    values = np.clip(values, np.where(prior.bounds[0] == 0, 1 / HUGE, -HUGE), HUGE)
    for marker in layout.markers:
        if cuts := [k for k in layout.rising if layout.names[k][0] == marker.name]:
            # One entry holds every default, which is the same for all of a marker's thresholds.
            alike = any(set(cuts) <= set(each.terms.tolist()) for each in prior.independent)
            drawn = values[:, cuts]
            values[:, cuts] = np.sort(drawn) if alike else _in_order(marker.name, drawn, rng)

    # Each piece fixes some combinations of the coefficients, and together they fix all.
    alone = [k for each in prior.independent for k in each.terms if k < size]
    for matrix, own in prior.reporting.error_correlations():
        values[:, own] = matrix.to_reported(matrix.draw(float(prior.error_concentration), count, rng).T).T
        alone += range(own.start, own.stop)
    stated = np.array([prior.reporting.free_coefficients(row[:size]) for row in values])
    combinations = [np.eye(size)[alone], prior.whitening]
    targets = [
        stated[:, alone],
        prior.whitening @ prior.centre + rng.standard_normal((count, len(prior.whitening))),
    ]
    shared = [np.zeros((count, 0))]
    for block in prior.shrunk:
        hypers = block.hyperparameters()
        sampled = [sample(hyper.distribution(), len(block.root) if hyper.local else 1) for hyper in hypers]
        shared += [value for value, hyper in zip(sampled, hypers, strict=True) if not hyper.local]
        combinations.append(block.root)
        targets.append(block.scales(*sampled) * rng.standard_normal((count, len(block.root))))
    coefficients = np.linalg.solve(np.vstack(combinations), np.hstack(targets).T).T

    units = _draw_units(layout, float(prior.concentration), count, rng)
    points = list(map(Standardised, coefficients, values[:, size:], units))
    return Draw(
        np.array([np.concatenate([point.coefficients, point.factor[layout.mask]]) for point in points]),
        np.array([prior.reporting.terms(point) for point in points]),
        np.hstack(shared),
        np.full(count, np.nan),
    )


def _in_order(part: str, drawn: Float[Array, "draw threshold"], rng: np.random.Generator) -> Array:
    """Each row that does not rise is dealt again from the columns."""
    values = drawn.copy()
    for _ in range(MAX_ROUNDS):
        if not (wrong := (np.diff(values) <= 0).any(1)).any():
            return values
        values[wrong] = np.take_along_axis(drawn, rng.integers(len(drawn), size=values[wrong].shape), 0)
    raise ModelError(f"The priors of {part!r} hardly ever put its thresholds in order. Give them all one.")


def _draw_units(layout: Layout, concentration: float, count: int, rng: np.random.Generator) -> Array:
    """Under LKJ the factor's rows are independent directions."""
    below = layout.below
    rows = rng.standard_normal((count, *below.shape)) * below
    own = np.sqrt(rng.chisquare(2 * concentration + below.sum(0)[layout.rank :], (count, len(below))))
    rows += own[..., None] * (layout.mask & ~below)
    return rows / np.linalg.norm(rows, axis=2, keepdims=True)
