"""Quick draws: an approximation at the mode, corrected by importance weights on the marginal likelihood."""

from __future__ import annotations

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jmjax.infer.sampling.diagnostics import MIN_ESS, Diagnostics
from jmjax.infer.sampling.metric import Metric, Moments
from jmjax.infer.sampling.proposal import Proposal
from jmjax.infer.sampling.samples import Samples
from jmjax.infer.sampling.smoothed import MAX_PARETO_K, smooth
from jmjax.infer.sampling.transport import Draw, Transport
from jmjax.infer.search import Search
from jmjax.kernels.arrays import Array
from jmjax.runtime.compilation import executable, on_device
from jmjax.runtime.threads import map_on_cores

PILOT_ROUNDS, PILOT_DRAWS = 2, 48
# Pareto k is too noisy on fewer.
FIRST_PROPOSALS = 1000
# Past this, NUTS would have been quicker. Asking for more draws raises it.
MAX_PROPOSALS = 4000
DEFAULT_DRAWS = 1000
# Past this Pareto k, the proposal is fitted again to the weighted draws.
REFIT_K = 0.5


def _pull(vector: Array, gradient: Float[Array, " free"], transport: Transport) -> Float[Array, " result"]:
    def log_density(vector: Array) -> tuple[Array, tuple[Array, Draw]]:
        _, log_prior, draw = transport(vector)
        return log_prior + gradient @ draw.free, (log_prior, draw)

    slope, (log_prior, draw) = jax.grad(log_density, has_aux=True)(vector)
    return jnp.concatenate([draw.pack(), slope, log_prior[None]])


class _Posterior:
    """The marginal posterior of the transport's vector."""

    def __init__(self, search: Search) -> None:
        self._search, self.transport = search, Transport.at(search)
        self._compiled = executable(_pull, np.zeros(self.transport.size), search.free, self.transport)
        self._shared = on_device(self.transport)

    def _pull(self, vectors: Array, gradients: Array | None = None) -> Float[Array, "draw result"]:
        def one(k: int) -> Array:
            gradient = np.zeros(len(self.transport.centre)) if gradients is None else gradients[k]
            return np.asarray(self._compiled(vectors[k], gradient, *self._shared))

        return np.array(map_on_cores(one, range(len(vectors))))

    def gradients(self, vectors: Float[Array, "draw size"]) -> Float[Array, "draw size"]:
        free = Draw.unpack(self._pull(vectors), self.transport.widths).free
        in_free = self._search.likelihood.gradients(free, self._search.objective.accuracy)
        return self._pull(vectors, in_free)[:, -1 - vectors.shape[1] : -1]

    @np.errstate(all="ignore")
    def values(self, vectors: Float[Array, "draw size"]) -> tuple[Float[Array, " draw"], Array]:
        """The log density, and the packed draws."""
        results, search = self._pull(vectors), self._search
        points = [search.layout.parameters(free) for free in Draw.unpack(results, self.transport.widths).free]
        by_subject = search.likelihood.by_subject(points, search.objective.accuracy)
        return results[:, -1] + search.progress.add_up(np.array([own.sum() for own in by_subject])), results


def _first_proposal(posterior: _Posterior, rng: np.random.Generator) -> Proposal:
    """The normal at the mode, moved by a few gradients to allow for skew."""
    size = posterior.transport.size
    metric = Metric.unit(size, size)
    for _ in range(PILOT_ROUNDS):
        x = rng.standard_normal((PILOT_DRAWS // 2, size))
        vectors = metric.centre + metric.times(np.vstack([x, -x]))
        gradients = posterior.gradients(vectors)
        finite = np.isfinite(gradients).all(1)
        if finite.any():
            metric = Moments.of(metric, vectors[finite], gradients[finite]).refit(metric)[0]
    return Proposal(metric.centre, metric.dense @ metric.dense.T, size - len(posterior.transport.centre))


def sample_by_importance(search: Search, draws: int | None, seed: int) -> Samples:
    posterior, rng = _Posterior(search), np.random.default_rng(seed)
    search.progress.begin("fitting the approximation")
    proposal, refitted = _first_proposal(posterior, rng), False

    search.progress.begin("weighing draws")
    wanted, log_ratios, results = MIN_ESS if draws is None else max(draws / 2.5, MIN_ESS), np.zeros(0), []
    while True:
        vectors, log_proposal = proposal.draw(FIRST_PROPOSALS, rng)
        log_density, packed = posterior.values(vectors)
        log_ratios = np.append(
            log_ratios, np.where(np.isfinite(log_density), log_density, -np.inf) - log_proposal
        )
        results.append(packed)
        # Smoothing compiles for each length, so it waits for the draws to double.
        if len(results) & (len(results) - 1):
            continue
        (log_weights,), (shape,) = smooth(log_ratios[None])
        weights = np.exp(log_weights)
        effective = 1 / (weights**2).sum()
        if shape > REFIT_K and len(results) == 1 and not refitted and np.isfinite(effective):
            proposal, refitted = proposal.matching(vectors, weights), True
            log_ratios, results = np.zeros(0), []
            continue
        # Near the limit, k's own noise matters: more draws settle it.
        settled = abs(shape - MAX_PARETO_K) > 4 / len(weights) ** 0.5
        good = shape <= MAX_PARETO_K and effective >= MIN_ESS
        hopeless = not shape <= MAX_PARETO_K or effective * MAX_PROPOSALS < MIN_ESS * len(weights) / 2
        spent = len(weights) >= MAX_PROPOSALS * wanted / MIN_ESS
        if spent or (settled and (hopeless or effective >= wanted)):
            break

    count = draws or DEFAULT_DRAWS
    chosen = np.searchsorted(weights.cumsum() / weights.sum(), (rng.uniform() + np.arange(count)) / count)
    kept = Draw.unpack(np.concatenate(results)[rng.permutation(chosen)][None], posterior.transport.widths)
    sizes = np.full(kept.values.shape[-1], count**2 / (np.bincount(chosen) ** 2).sum())
    diagnostics = Diagnostics(sizes, sizes, sizes * np.nan)
    samples = Samples("laplace", seed, kept, diagnostics, pareto_k=float(shape))
    if good:
        return samples
    problem = (
        f"The posterior is too far from normal for method='laplace': Pareto k is {shape:.2f}, where at most "
        f"{MAX_PARETO_K} is reliable, and {len(weights):,} draws are worth {effective:.0f}. "
        "Use method='nuts'."
    )
    return replace(samples, problem=problem)
