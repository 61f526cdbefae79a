"""From a data set to draws, by whichever method was asked for."""

from __future__ import annotations

import secrets
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jmjax.errors import ModelError
from jmjax.infer.centres.effects import given_draws, of_draws
from jmjax.infer.centres.likelihood import OverCentres
from jmjax.infer.chart import PriorChart
from jmjax.infer.estimate import Failure
from jmjax.infer.priors.density import Prior
from jmjax.infer.sampling.chains import Chains, is_large, out_of_time, stepping
from jmjax.infer.sampling.checkpoint import Checkpoint
from jmjax.infer.sampling.diagnostics import Diagnostics
from jmjax.infer.sampling.importance import DEFAULT_DRAWS, sample_by_importance
from jmjax.infer.sampling.labels import Labels
from jmjax.infer.sampling.mode import find_mode
from jmjax.infer.sampling.prior_draws import draw_prior
from jmjax.infer.sampling.samples import Samples
from jmjax.infer.sampling.target import Target, kernel_parameters
from jmjax.infer.sampling.transport import Transport
from jmjax.infer.start import Start
from jmjax.infer.unseen import finer_for
from jmjax.runtime import collectives
from jmjax.runtime.compilation import compiling_ahead
from jmjax.runtime.devices import placement
from jmjax.runtime.memory import require
from jmjax.runtime.precision import float64
from jmjax.runtime.progress import OutOfTime, Progress
from jmjax.spec.sampling import Sampling

# While they are gathered and diagnosed.
DRAW_COPIES = 3


def sample(start: Start, prior: Prior, options: Sampling, path: Any, progress: Progress) -> Samples:
    """Raises `Failure` if there are no draws at all."""
    dataset = start.dataset
    if path is not None and (options.prior_only or options.method != "nuts"):
        raise ModelError("checkpoint= is for NUTS. The other ways of drawing are quick: remove it.")
    if collectives.is_shared() and options.method == "nuts" and len(placement().devices) > 1:
        raise ModelError("Across processes, NUTS takes one device in each. Start a process for each device.")
    layout, count = start.layout, options.chains * (options.draws or DEFAULT_DRAWS)
    need = 8 * DRAW_COPIES * count * (len(layout.names) + layout.size)
    require(need, f"Keeping {count:,} draws of {len(layout.names):,} terms", "Use fewer draws= or chains=.")
    checkpoint = Checkpoint(path, dataset, options)
    seed = checkpoint.seed = (
        collectives.first(secrets.randbelow(2**31)) if checkpoint.seed is None else checkpoint.seed
    )
    if options.prior_only:
        shape = (options.chains, options.draws or DEFAULT_DRAWS)
        with float64():
            flat = draw_prior(prior, layout, shape[0] * shape[1], np.random.default_rng(seed))
        draws = jax.tree.map(lambda leaf: leaf.reshape(*shape, *leaf.shape[1:]), flat)
        return Samples("prior", seed, draws, Diagnostics.of(draws.values))
    try:
        turns = options.method == "nuts" and layout.rank > 1
        chart = PriorChart(start, prior, closed=False, pivots=start.pivots if turns else ())
        if options.method == "laplace":
            search = find_mode(start, chart, progress, marginal=True)
            samples = sample_by_importance(search, options.draws, seed)
        else:
            with compiling_ahead(*_likely_calls(start, chart, options.chains)):
                search = find_mode(start, chart, progress, marginal=False)
                target = Target.at(search)
                chains = Chains(target, options, seed, progress, Labels.of(search, target.transport))
                samples = chains.complete(checkpoint)
        if not samples.problem and (finer := finer_for(search, np.concatenate(samples.draws.free))):
            return sample(replace(start, dataset=finer), prior, replace(options, seed=seed), None, progress)
        if options.method == "laplace":
            if samples.problem or not isinstance(search.likelihood, OverCentres):
                return samples
            centres = given_draws(
                dataset, search.likelihood, samples.draws.free[0], search.objective.accuracy
            )
            return replace(samples, centres=centres)
        if not (layout.centre_columns and samples.draws.log_prior.size):
            return samples
        effects = chains.centre_effects.reshape(-1, len(dataset.centres.labels), len(layout.centre_columns))
        return replace(samples, centres=of_draws(dataset, np.concatenate(samples.draws.free), effects))
    except OutOfTime:
        raise Failure(out_of_time(progress, options.method == "nuts")) from None


def _likely_calls(start: Start, chart: PriorChart, chains: int) -> list[tuple[Any, ...]]:
    """Their shapes hold unless the search for the mode refines a rule."""
    layout = start.layout
    target = Target.of(start.dataset, Transport.blank(chart, layout.size))
    parameters = kernel_parameters(target.kernel, layout, np.zeros(layout.size))
    freezing = [target.freezing(parameters, lanes, 0) for lanes in target.subjects if lanes.frozen]
    return [stepping(target, chains, is_large(target)), *freezing]
