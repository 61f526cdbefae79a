"""From a data set to draws, by whichever method was asked for."""

import secrets
from typing import Any

import jax
import numpy as np

from jmjax.errors import ModelError
from jmjax.infer.chart import PriorChart
from jmjax.infer.estimate import Failure
from jmjax.infer.priors.density import Prior
from jmjax.infer.sampling.chains import Chains, out_of_time
from jmjax.infer.sampling.checkpoint import Checkpoint
from jmjax.infer.sampling.diagnostics import Diagnostics
from jmjax.infer.sampling.importance import DEFAULT_DRAWS, sample_by_importance
from jmjax.infer.sampling.mode import find_mode
from jmjax.infer.sampling.prior_draws import draw_prior
from jmjax.infer.sampling.samples import Samples
from jmjax.infer.sampling.target import Target
from jmjax.infer.start import Start
from jmjax.runtime.precision import float64
from jmjax.runtime.progress import OutOfTime, Progress
from jmjax.spec.sampling import Sampling


def sample(start: Start, prior: Prior, options: Sampling, path: Any, progress: Progress) -> Samples:
    """Raises `Failure` if there are no draws at all."""
    dataset = start.dataset
    if path is not None and (options.prior_only or options.method != "nuts"):
        raise ModelError("checkpoint= is for NUTS. The other ways of drawing are quick: remove it.")
    checkpoint = Checkpoint(path, dataset, options)
    seed = checkpoint.seed = secrets.randbelow(2**31) if checkpoint.seed is None else checkpoint.seed
    if options.prior_only:
        shape = (options.chains, options.draws or DEFAULT_DRAWS)
        with float64():
            flat = draw_prior(prior, dataset.design.layout, shape[0] * shape[1], np.random.default_rng(seed))
        draws = jax.tree.map(lambda leaf: leaf.reshape(*shape, *leaf.shape[1:]), flat)
        return Samples("prior", seed, draws, Diagnostics.of(draws.values))
    try:
        chart = PriorChart(start, prior, closed=False)
        search = find_mode(start, chart, progress, marginal=options.method == "laplace")
        if options.method == "laplace":
            return sample_by_importance(search, options.draws, seed)
        return Chains(Target.at(search), options, seed, progress).complete(checkpoint)
    except OutOfTime:
        raise Failure(out_of_time(progress, options.method == "nuts")) from None
