"""A cohort's log-likelihood and gradient on the host, from one compiled function of one batch."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jmjax.data.assemble import build_kernel
from jmjax.data.batches import Chunk, make_chunks
from jmjax.data.design import Dataset
from jmjax.data.layout import Layout
from jmjax.integrate.accuracy import Accuracy
from jmjax.integrate.marginal import log_marginal
from jmjax.integrate.rules import Nodes, Rule, nodes
from jmjax.kernels.arrays import Array
from jmjax.kernels.baselines import Baseline
from jmjax.kernels.hazards import TimeRule
from jmjax.kernels.joint import Batch, JointKernel, Parameters
from jmjax.runtime.calls import STACKED, Call, Common, Packed, make_calls, stacks
from jmjax.runtime.precision import real
from jmjax.runtime.progress import Progress
from jmjax.runtime.threads import cores

# How many chunks' results are held at once, which bounds memory when differencing a large cohort.
CHUNKS_AT_ONCE = 2048
REMEMBERED = 12

Model = tuple[JointKernel, tuple[TimeRule, ...]]
Subjects = tuple[Batch, Float[Array, " subject"]]


def nodes_on_device(rule: Rule) -> Common:
    return _nodes_in(rule, real())


@functools.lru_cache(maxsize=16)
def _nodes_in(rule: Rule, precision: object) -> Common:
    return Common(nodes(rule))


@dataclass(frozen=True)
class BatchGradient:
    """One flat result, since each array that leaves the device has a cost of its own."""

    hold_nodes: bool

    def __call__(
        self, rule: Nodes, parameters: Parameters, model: Model, subjects: Subjects
    ) -> Float[Array, " result"]:
        (kernel, time_rules), (batch, sign) = model, subjects

        def each(parameters: Parameters, prior_mean: Array) -> Array:
            shifted = replace(batch, prior_mean=prior_mean)
            return log_marginal(kernel, parameters, shifted, time_rules, rule, hold_nodes=self.hold_nodes)

        values, pull_back = jax.vjp(each, parameters, batch.prior_mean)
        gradient, in_mean = pull_back(sign)
        return flat_result(gradient, values * sign, in_mean)


def flat_result(
    gradient: Parameters, values: Float[Array, " subject"], in_mean: Float[Array, "b subject"]
) -> Float[Array, " result"]:
    by_lane = jnp.concatenate([values[None], in_mean]).T
    return jnp.concatenate([gradient.coefficients, gradient.covariance.ravel(), by_lane.ravel()])


def _batch_values(
    rule: Nodes, parameters: Parameters, model: Model, subjects: Subjects
) -> Float[Array, " subject"]:
    (kernel, time_rules), (batch, sign) = model, subjects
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
        # Makes the same likelihood for another device or precision.
        self.anew = functools.partial(
            type(self), dataset, progress, exact_gradient=exact_gradient, among=among
        )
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

        self._models: dict[tuple[tuple[int, ...], ...], Packed] = {}
        self._recent: dict[tuple[bytes, Accuracy], Evaluation] = {}
        self._lay_out(dataset, chunks)

    def _lay_out(self, dataset: Dataset, chunks: list[Chunk]) -> None:
        self._stacks = list(stacks((chunk.batch, chunk.sign) for chunk in chunks))

    def use(self, layout: Layout) -> None:
        """Read free vectors in this layout from now on."""
        self.layout, self._recent = layout, {}

    def follow(self, other: "Likelihood") -> None:
        """Go on from where the same likelihood has got to in another precision."""
        if self.layout is not other.layout:
            self.use(other.layout)

    def at(self, free: Float[Array, " free"], accuracy: Accuracy) -> Evaluation:
        """Recent results are kept, since refinement comes back to the rules that it has just tried."""
        key = (free.tobytes(), accuracy)
        found = self._recent.pop(key, None) or next(self._evaluate([free], accuracy))
        self._recent = dict(list(self._recent.items())[-REMEMBERED:]) | {key: found}
        return found

    def gradients(
        self, points: Sequence[Float[Array, " free"]], accuracy: Accuracy, near: Array = None
    ) -> Float[Array, "point free"]:
        """`near` is the point whose gradient they will be differenced with."""
        return np.array([evaluation.gradient for evaluation in self._evaluate(points, accuracy)])

    def information(
        self, free: Float[Array, " free"], accuracy: Accuracy
    ) -> Float[Array, "free free"] | None:
        """The observed information in closed form, or None where the gradient is to be differenced."""
        return None

    def by_subject(
        self, points: Sequence[Parameters], accuracy: Accuracy
    ) -> Iterator[Float[Array, " subject"]]:
        """At each point, each subject's log-likelihood."""
        for results in self._call(_batch_values, points, accuracy):
            yield np.bincount(self._subject, np.concatenate(results, axis=None))

    def by_subject_at(
        self, points: Sequence[Float[Array, " free"]], accuracy: Accuracy
    ) -> Iterator[Float[Array, " subject"]]:
        return self.by_subject([self.layout.parameters(free) for free in points], accuracy)

    def baselines(self, free: Float[Array, " free"], accuracy: Accuracy) -> dict[str, Baseline]:
        """Those that it has profiled out."""
        return {}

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

    def _model(self, accuracy: Accuracy) -> Packed:
        key = accuracy.time_nodes, accuracy.time_slots
        if key not in self._models:
            self._models[key] = Packed.of((self.kernel, accuracy.time_rules())).held()
        return self._models[key]

    def _call(
        self, function: Callable[..., Array], points: Sequence[Parameters], accuracy: Accuracy
    ) -> Iterator[list[Array]]:
        """At each point, arrays with a row for each chunk."""
        rule, model = nodes_on_device(accuracy.rule), self._model(accuracy)
        # Several chunks in a call spare its overhead, if that leaves enough calls to share out evenly.
        most = STACKED if cores() == 1 else max(len(points) * len(self._stacks) // (2 * cores()), 1)
        parts = [
            (stack, range(count)[k : k + most])
            for stack, count in self._stacks
            for k in range(0, count, most)
        ]

        def report(started: int) -> None:
            self.progress.update(first + started // len(parts), len(points) * (len(points) > 1))

        step = max(CHUNKS_AT_ONCE // (STACKED * len(parts)), 1)
        for first in range(0, len(points), step):
            group = map(Packed.of, points[first : first + step])
            results = make_calls(
                [Call(function, rule, (at, model), *part) for at in group for part in parts], report
            )
            yield from (results[k : k + len(parts)] for k in range(0, len(results), len(parts)))

    def _evaluate(self, points: Sequence[Array], accuracy: Accuracy) -> Iterator[Evaluation]:
        parameters = [self.layout.parameters(free) for free in points]
        return map(self._gather, points, self._call(BatchGradient(self.hold_nodes), parameters, accuracy))

    @np.errstate(all="ignore")
    def _gather(self, free: Float[Array, " free"], results: list[Array]) -> Evaluation:
        layout = self.layout
        count, size = len(layout.coefficients), len(layout.effects)
        total = np.concatenate([rows[:, : count + size**2] for rows in results]).sum(0)
        by_lane = np.concatenate([rows[:, count + size**2 :].reshape(-1, 1 + size) for rows in results])
        in_covariance = total[count:].reshape(size, size)
        in_covariance = (in_covariance + in_covariance.T) / 2
        return Evaluation(layout.pull(free, total[:count], in_covariance), in_covariance, by_lane)
