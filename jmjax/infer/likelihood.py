"""A cohort's log-likelihood and gradient on the host, from one compiled function of one batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jmjax.data.assemble import build_kernel
from jmjax.data.batches import make_chunks
from jmjax.data.design import Dataset
from jmjax.data.layout import Layout
from jmjax.integrate.accuracy import Accuracy
from jmjax.integrate.marginal import log_marginal
from jmjax.integrate.rules import Nodes, nodes
from jmjax.kernels.arrays import Array
from jmjax.kernels.hazards import TimeRule
from jmjax.kernels.joint import Batch, JointKernel, Parameters
from jmjax.runtime.compilation import executable
from jmjax.runtime.precision import float64
from jmjax.runtime.progress import Progress
from jmjax.runtime.threads import map_on_cores

# How many calls' results are held at once, which bounds memory when differencing a large cohort.
CALLS_AT_ONCE = 2048
REMEMBERED = 12


@dataclass(frozen=True)
class BatchGradient:
    """One flat result, since each array that leaves the device has a cost of its own."""

    hold_nodes: bool

    def __call__(
        self,
        parameters: Parameters,
        kernel: JointKernel,
        time_rules: tuple[TimeRule, ...],
        rule: Nodes,
        batch: Batch,
        sign: Float[Array, " subject"],
    ) -> Float[Array, " result"]:
        def each(parameters: Parameters, prior_mean: Array) -> Array:
            shifted = Batch(batch.gaussian, batch.visits, batch.events, prior_mean)
            return log_marginal(kernel, parameters, shifted, time_rules, rule, hold_nodes=self.hold_nodes)

        values, pull_back = jax.vjp(each, parameters, batch.prior_mean)
        gradient, in_mean = pull_back(sign)
        by_lane = jnp.concatenate([(values * sign)[None], in_mean]).T
        return jnp.concatenate([gradient.coefficients, gradient.covariance.ravel(), by_lane.ravel()])


@dataclass(frozen=True)
class Evaluation:
    gradient: Float[Array, " free"]
    covariance_gradient: Float[Array, "b b"]
    # Each lane's share of the log-likelihood, then its gradient in the prior mean.
    by_lane: Float[Array, "lane 1+b"]

    @property
    def value(self) -> float:
        with np.errstate(all="ignore"):
            return float(self.by_lane[:, 0].sum())


class Likelihood:
    def __init__(self, dataset: Dataset, progress: Progress, *, exact_gradient: bool = False) -> None:
        self.layout = dataset.design.layout
        self.kernel = build_kernel(dataset)
        self.subjects = len(dataset.cohort.ids)
        self.progress = progress
        chunks = make_chunks(dataset)
        self._subject = np.concatenate([chunk.subject for chunk in chunks])
        self._sign = np.concatenate([chunk.sign for chunk in chunks])
        # Gaussian markers and a hazard leave each posterior close to normal, where held nodes lose nothing.
        nearly_normal = self.kernel.dimension <= 2 and not self.kernel.numerical and self._sign.min() >= 0
        self.hold_nodes = nearly_normal and not exact_gradient

        self._examples: dict[Any, tuple[Batch, Array]] = {}
        self._chunks: list[tuple[Any, list[Any]]] = []
        with float64():
            for chunk in chunks:
                leaves = jax.tree.leaves((chunk.batch, chunk.sign))
                self._examples.setdefault(chunk.shape, (chunk.batch, chunk.sign))
                self._chunks.append((chunk.shape, jax.device_put(leaves)))
        self._prepared: dict[Accuracy, tuple[dict[Any, Any], list[Any]]] = {}
        self._recent: dict[tuple[bytes, Accuracy], Evaluation] = {}

    def use(self, layout: Layout) -> None:
        """Read free vectors in this layout from now on."""
        self.layout, self._recent = layout, {}

    def at(self, free: Float[Array, " free"], accuracy: Accuracy) -> Evaluation:
        """Recent results are kept, since refinement comes back to the rules that it has just tried."""
        key = (free.tobytes(), accuracy)
        found = self._recent.pop(key, None) or self._evaluate([free], accuracy)[0]
        self._recent = dict(list(self._recent.items())[-REMEMBERED:]) | {key: found}
        return found

    def gradients(
        self, points: Sequence[Float[Array, " free"]], accuracy: Accuracy
    ) -> Float[Array, "point free"]:
        step, found = max(CALLS_AT_ONCE // len(self._chunks), 1), []
        for first in range(0, len(points), step):
            group = self._evaluate(points[first : first + step], accuracy, first, len(points))
            found += [evaluation.gradient for evaluation in group]
        return np.array(found)

    def random_effects(self, free: Float[Array, " free"], accuracy: Accuracy) -> Float[Array, "subject b"]:
        """Each subject's posterior mean."""
        own = self._sign > 0
        in_mean = self.at(free, accuracy).by_lane[own, 1:][np.argsort(self._subject[own])]
        return in_mean @ self.layout.parameters(free).covariance

    def _prepare(self, accuracy: Accuracy, parameters: Parameters) -> tuple[dict[Any, Any], list[Any]]:
        if accuracy not in self._prepared:
            function = BatchGradient(self.hold_nodes)
            shared = (self.kernel, accuracy.time_rules(), nodes(accuracy.rule))
            compiled = {
                shape: executable(function, parameters, *shared, *example)
                for shape, example in self._examples.items()
            }
            with float64():
                self._prepared[accuracy] = compiled, jax.device_put(jax.tree.leaves(shared))
        return self._prepared[accuracy]

    def _evaluate(
        self, points: Sequence[Array], accuracy: Accuracy, done: int = 0, total: int = 0
    ) -> list[Evaluation]:
        parameters, chunks = [self.layout.parameters(free) for free in points], len(self._chunks)
        compiled, shared = self._prepare(accuracy, parameters[0])

        def call(task: int) -> Array:
            point, (shape, data) = parameters[task // chunks], self._chunks[task % chunks]
            self.progress.update(done + task // chunks, total)
            return np.asarray(compiled[shape](point.coefficients, point.covariance, *shared, *data))

        results = map_on_cores(call, range(len(points) * chunks))
        return [self._gather(free, results[k * chunks : (k + 1) * chunks]) for k, free in enumerate(points)]

    @np.errstate(all="ignore")
    def _gather(self, free: Float[Array, " free"], results: list[Array]) -> Evaluation:
        layout = self.layout
        count, size = len(layout.coefficients), len(layout.effects)
        total = np.sum([result[: count + size**2] for result in results], 0)
        by_lane = np.concatenate([result[count + size**2 :] for result in results]).reshape(-1, 1 + size)
        in_covariance = total[count:].reshape(size, size)
        in_covariance = (in_covariance + in_covariance.T) / 2
        in_factor = 2 * in_covariance @ layout.factor(free)
        return Evaluation(np.concatenate([total[:count], in_factor[layout.mask]]), in_covariance, by_lane)
