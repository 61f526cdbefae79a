"""A cohort's log-likelihood and gradient on the host, from one compiled function of one batch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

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
from jmjax.runtime.compilation import executable, on_device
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


def _batch_values(
    parameters: Parameters,
    kernel: JointKernel,
    time_rules: tuple[TimeRule, ...],
    rule: Nodes,
    batch: Batch,
    sign: Float[Array, " subject"],
) -> Float[Array, " subject"]:
    return sign * log_marginal(kernel, parameters, batch, time_rules, rule)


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
    def __init__(
        self,
        dataset: Dataset,
        progress: Progress,
        *,
        exact_gradient: bool = False,
        among: Int[Array, " subject"] | None = None,
    ) -> None:
        """`among` lists some subjects, in rising order, to take instead of all."""
        self.layout = dataset.design.layout
        self.kernel = build_kernel(dataset)
        self.progress = progress
        chunks = make_chunks(dataset, among)
        members, self._subject = np.unique(np.concatenate([c.subject for c in chunks]), return_inverse=True)
        self.subjects = len(members)
        self._sign = np.concatenate([chunk.sign for chunk in chunks])
        self.has_divisors = bool(self._sign.min() < 0)
        # Gaussian markers and a hazard leave each posterior close to normal, where held nodes lose nothing.
        nearly_normal = self.kernel.dimension <= 2 and not self.kernel.numerical and not self.has_divisors
        self.hold_nodes = nearly_normal and not exact_gradient

        self._examples: dict[Any, tuple[Batch, Array]] = {}
        self._chunks: list[tuple[Any, list[Any]]] = []
        for chunk in chunks:
            self._examples.setdefault(chunk.shape, (chunk.batch, chunk.sign))
            self._chunks.append((chunk.shape, on_device((chunk.batch, chunk.sign))))
        self._kernel_leaves = on_device(self.kernel)
        self._prepared: dict[tuple[Any, Accuracy], tuple[dict[Any, Any], list[Any]]] = {}
        self._recent: dict[tuple[bytes, Accuracy], Evaluation] = {}

    def use(self, layout: Layout) -> None:
        """Read free vectors in this layout from now on."""
        self.layout, self._recent = layout, {}

    def at(self, free: Float[Array, " free"], accuracy: Accuracy) -> Evaluation:
        """Recent results are kept, since refinement comes back to the rules that it has just tried."""
        key = (free.tobytes(), accuracy)
        found = self._recent.pop(key, None) or next(self._evaluate([free], accuracy))
        self._recent = dict(list(self._recent.items())[-REMEMBERED:]) | {key: found}
        return found

    def gradients(
        self, points: Sequence[Float[Array, " free"]], accuracy: Accuracy
    ) -> Float[Array, "point free"]:
        return np.array([evaluation.gradient for evaluation in self._evaluate(points, accuracy)])

    def by_subject(
        self, points: Sequence[Parameters], accuracy: Accuracy
    ) -> Iterator[Float[Array, " subject"]]:
        """At each point, each subject's log-likelihood."""
        for results in self._call(_batch_values, points, accuracy):
            yield np.bincount(self._subject, np.concatenate(results))

    def random_effects(
        self, points: Sequence[Float[Array, " free"]], accuracy: Accuracy
    ) -> Float[Array, "subject b"]:
        """Each subject's posterior mean, averaged over the points."""
        found = [self.at(points[0], accuracy)] if len(points) == 1 else self._evaluate(points, accuracy)
        total: Array = sum(
            at.by_lane[:, 1:] @ self.layout.parameters(free).covariance
            for free, at in zip(points, found, strict=True)
        )
        own = self._sign > 0
        return total[own][np.argsort(self._subject[own])] / len(points)

    def _prepare(
        self, function: Callable[..., Array], accuracy: Accuracy, parameters: Parameters
    ) -> tuple[dict[Any, Any], list[Any]]:
        if (function, accuracy) not in self._prepared:
            shared = (self.kernel, accuracy.time_rules(), nodes(accuracy.rule))
            compiled = {
                shape: executable(function, parameters, *shared, *example)
                for shape, example in self._examples.items()
            }
            self._prepared[function, accuracy] = compiled, self._kernel_leaves + on_device(shared[1:])
        return self._prepared[function, accuracy]

    def _call(
        self, function: Callable[..., Array], points: Sequence[Parameters], accuracy: Accuracy
    ) -> Iterator[list[Array]]:
        """At each point, every chunk's result."""
        chunks = len(self._chunks)
        compiled, shared = self._prepare(function, accuracy, points[0])

        def call(task: tuple[int, Parameters, Any, list[Any]]) -> Array:
            done, point, shape, data = task
            self.progress.update(done, len(points) * (len(points) > 1))
            return np.asarray(compiled[shape](point.coefficients, point.covariance, *shared, *data))

        step = max(CALLS_AT_ONCE // chunks, 1)
        for first in range(0, len(points), step):
            group = enumerate(points[first : first + step], first)
            results = map_on_cores(call, [(*point, *chunk) for point in group for chunk in self._chunks])
            yield from (results[k : k + chunks] for k in range(0, len(results), chunks))

    def _evaluate(self, points: Sequence[Array], accuracy: Accuracy) -> Iterator[Evaluation]:
        parameters = [self.layout.parameters(free) for free in points]
        return map(self._gather, points, self._call(BatchGradient(self.hold_nodes), parameters, accuracy))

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
