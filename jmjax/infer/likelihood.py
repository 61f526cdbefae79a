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
        return jnp.concatenate(
            [gradient.coefficients, gradient.covariance.ravel(), values * sign, in_mean.ravel()]
        )


@dataclass(frozen=True)
class Evaluation:
    value: float
    gradient: Float[Array, " free"]
    covariance_gradient: Float[Array, "b b"]


class Likelihood:
    def __init__(self, dataset: Dataset, progress: Progress, *, exact_gradient: bool = False) -> None:
        self.layout = dataset.design.layout
        self.kernel = build_kernel(dataset)
        self.subjects = len(dataset.cohort.ids)
        self.progress = progress
        self.evaluations = 0
        # A hazard alone leaves each posterior close to normal, where held nodes lose nothing.
        self.hold_nodes = not (exact_gradient or self.kernel.numerical) and self.kernel.dimension <= 2
        self._function = BatchGradient(self.hold_nodes)
        self._shapes: list[tuple[Batch, Array]] = []
        self._chunks: list[tuple[int, list[Any]]] = []
        self._lanes: list[tuple[Array, Array]] = []
        known: dict[Any, int] = {}
        with float64():
            for chunk in make_chunks(dataset):
                leaves = jax.tree.leaves((chunk.batch, chunk.sign))
                shape = known.setdefault(tuple(leaf.shape for leaf in leaves), len(known))
                if shape == len(self._shapes):
                    self._shapes.append((chunk.batch, chunk.sign))
                self._chunks.append((shape, jax.device_put(leaves)))
                self._lanes.append((chunk.subject, chunk.sign))
        self._recent: dict[tuple[bytes, Accuracy], Evaluation] = {}
        self._prepared: dict[Accuracy, tuple[list[Any], list[Any]]] = {}

    def _prepare(self, accuracy: Accuracy, parameters: Parameters) -> tuple[list[Any], list[Any]]:
        if accuracy not in self._prepared:
            shared = (self.kernel, accuracy.time_rules(), nodes(accuracy.rule))
            compiled = [executable(self._function, parameters, *shared, *shape) for shape in self._shapes]
            with float64():
                self._prepared[accuracy] = compiled, jax.device_put(jax.tree.leaves(shared))
        return self._prepared[accuracy]

    def _run(
        self, points: Sequence[Parameters], accuracy: Accuracy, counted: tuple[int, int]
    ) -> list[list[Array]]:
        compiled, shared = self._prepare(accuracy, points[0])
        self.evaluations += len(points)

        def call(task: int) -> Array:
            point, (shape, data) = points[task // len(self._chunks)], self._chunks[task % len(self._chunks)]
            self.progress.update(counted[0] + task // len(self._chunks), counted[1])
            return np.asarray(compiled[shape](point.coefficients, point.covariance, *shared, *data))

        results = map_on_cores(call, range(len(points) * len(self._chunks)))
        return [results[k : k + len(self._chunks)] for k in range(0, len(results), len(self._chunks))]

    def at_many(self, points: Sequence[Float[Array, " free"]], accuracy: Accuracy) -> list[Evaluation]:
        layout, evaluations = self.layout, []
        count, size = len(layout.coefficients), len(layout.effects)
        step = max(CALLS_AT_ONCE // len(self._chunks), 1)
        for first in range(0, len(points), step):
            group = points[first : first + step]
            counted = (first, len(points) * (len(points) > 1))
            for free, results in zip(
                group, self._run([layout.parameters(x) for x in group], accuracy, counted), strict=True
            ):
                total, value = np.zeros(count + size**2), 0.0
                with np.errstate(all="ignore"):
                    for result, (_, sign) in zip(results, self._lanes, strict=True):
                        total += result[: len(total)]
                        value += result[len(total) : len(total) + len(sign)].sum()
                    in_covariance = total[count:].reshape(size, size)
                    in_covariance = (in_covariance + in_covariance.T) / 2
                    gradient = np.concatenate(
                        [total[:count], (2 * in_covariance @ layout.factor(free))[layout.mask]]
                    )
                evaluations.append(Evaluation(value, gradient, in_covariance))
        return evaluations

    def at(self, free: Float[Array, " free"], accuracy: Accuracy) -> Evaluation:
        # Refinement adopts a rule at the point where it has just tried it.
        key = (free.tobytes(), accuracy)
        if key not in self._recent:
            self._recent = dict(list(self._recent.items())[-2:]) | {key: self.at_many([free], accuracy)[0]}
        return self._recent[key]

    def random_effects(self, free: Float[Array, " free"], accuracy: Accuracy) -> Float[Array, "subject b"]:
        """Each subject's posterior mean."""
        parameters = self.layout.parameters(free)
        size = len(self.layout.effects)
        in_mean = np.zeros((self.subjects, size))
        for result, (subject, sign) in zip(
            self._run([parameters], accuracy, (0, 0))[0], self._lanes, strict=True
        ):
            in_mean[subject[sign > 0]] = (
                result[len(result) - size * len(sign) :].reshape(size, len(sign)).T[sign > 0]
            )
        return in_mean @ parameters.covariance
