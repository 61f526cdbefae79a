"""Each subject's marginal likelihood at each draw, a block of subjects at a time, and its summaries."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Float, Int

from jmjax.data.design import Dataset
from jmjax.errors import FitError
from jmjax.infer.centres.likelihood import marginal_likelihood
from jmjax.infer.chart import PriorChart
from jmjax.infer.estimate import Failure
from jmjax.infer.likelihood import Likelihood
from jmjax.infer.priors.density import Prior
from jmjax.infer.sampling.mode import find_mode
from jmjax.infer.sampling.smoothed import smooth
from jmjax.infer.sampling.transport import Draw
from jmjax.infer.start import Start
from jmjax.integrate.accuracy import Accuracy
from jmjax.kernels.arrays import Array
from jmjax.kernels.joint import Parameters
from jmjax.runtime.progress import Progress
from jmjax.spec.integration import Integration

# Subjects x draws held at once.
CELLS_AT_ONCE = 2**22
DRAWS_FOR_EFFECTS = 200


@dataclass(frozen=True)
class Pointwise:
    mean: Float[Array, " subject"]
    variance: Float[Array, " subject"]
    # The log of the mean likelihood, and the same under the posterior without the subject.
    log_predictive: Float[Array, " subject"]
    left_out: Float[Array, " subject"]
    pareto_k: Float[Array, " subject"]
    # The term whose mean moves most without the subject, and by how many standard deviations.
    moved: Int[Array, " subject"]
    shift: Float[Array, " subject"]
    by_draw: Float[Array, " draw"]
    # The same as `mean`, unless the likelihood is not the product of its terms.
    mean_share: Float[Array, " subject"]


@dataclass(frozen=True)
class Marginal:
    """The fitted data, kept so that nothing here is computed unless it is asked for."""

    start: Start
    prior: Prior
    # As the `progress=` of sampling.
    show: bool | None

    @cached_property
    def accuracy(self) -> Accuracy:
        with Progress(self.show) as progress:
            try:
                chart = PriorChart(self.start, self.prior, closed=False)
                return find_mode(self.start, chart, progress, marginal=True, level=True).objective.accuracy
            except Failure as failure:
                raise FitError(f"The marginal likelihood cannot be integrated. {failure}") from None

    @property
    def units(self) -> tuple[str, Array]:
        """What has a term each: their column, and their values in it."""
        return self.start.dataset.design.spec.id, self.start.dataset.cohort.ids

    def shares(self, parameters: Parameters) -> Float[Array, " subject"]:
        """They add up to the log-likelihood."""
        return np.concatenate(list(self.blocks([parameters])))[:, 0]

    def at_draws(self, free: Float[Array, "draw free"]) -> Iterator[Float[Array, "subject draw"]]:
        return self.blocks([*map(self.start.layout.parameters, free)])

    def blocks(self, points: Sequence[Parameters]) -> Iterator[Float[Array, "subject point"]]:
        dataset, accuracy, began = self.start.dataset, self.accuracy, time.monotonic()
        everyone, size = np.arange(len(dataset.cohort.ids)), max(CELLS_AT_ONCE // len(points) // 128, 1) * 128
        with Progress(self.show) as progress:
            for first in range(0, len(everyone), size):
                progress.expect((time.monotonic() - began) * (len(everyone) / first - 1) if first else None)
                progress.begin(f"integrating, from subject {first + 1:,} of {len(everyone):,}")
                likelihood = Likelihood(dataset, progress, among=everyone[first : first + size])
                yield np.column_stack(list(likelihood.by_subject(points, accuracy)))

    def pointwise(self, draws: Draw, judged: Int[Array, " term"]) -> Pointwise:
        """`draws` are flat. `judged` lists the terms in which influence is measured."""
        from scipy.special import logsumexp

        values = draws.values[:, judged]
        standard = (values - values.mean(0)) / values.std(0)
        columns, by_draw = [], np.zeros(len(values))
        for block in self.at_draws(draws.free):
            log_weights, shapes = smooth(-block)
            shifts = np.exp(log_weights) @ standard
            most = abs(shifts).argmax(1)
            columns.append(
                [
                    block.mean(1),
                    block.var(1, ddof=1),
                    logsumexp(block, 1) - np.log(block.shape[1]),
                    logsumexp(block + log_weights, 1),
                    shapes,
                    judged[most],
                    shifts[np.arange(len(most)), most],
                ]
            )
            by_draw += block.sum(0)
        joined = [*map(np.concatenate, zip(*columns, strict=True))]
        return Pointwise(*joined, by_draw=by_draw, mean_share=joined[0])  # type: ignore[misc]


def mean_effects(
    dataset: Dataset, free: Float[Array, "draw free"], accuracy: Accuracy | None, show: bool | None
) -> Float[Array, "subject b"]:
    """The mean, over evenly spaced draws, of each subject's exact mean given that draw."""
    chosen = free[:: max(len(free) // DRAWS_FOR_EFFECTS, 1)]
    with Progress(show) as progress:
        progress.begin("averaging the random effects")
        # Other tables' subjects are taken one by one, given what is known of their centres.
        likelihood = (Likelihood if dataset.design.centres else marginal_likelihood)(dataset, progress)
        accuracy = accuracy or Accuracy.generous(likelihood.kernel, Integration())
        return likelihood.random_effects(chosen, accuracy.for_kernel(likelihood.kernel))
