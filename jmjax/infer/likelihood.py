"""A cohort's log-likelihood and gradient on the host, from one compiled function of one batch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int

from jmjax.data.assemble import build_kernel
from jmjax.data.batches import Chunk, make_chunks
from jmjax.data.design import Dataset
from jmjax.data.factored import FACTORED_WIDTH, Factored, has_many_effects
from jmjax.data.layout import Layout
from jmjax.errors import FitError
from jmjax.infer.blocks import BlockDiagonal
from jmjax.infer.closed_form import FEW_PARAMETERS, ClosedForm, has_plain_markers
from jmjax.integrate.accuracy import Accuracy
from jmjax.integrate.marginal import log_marginal
from jmjax.integrate.rules import Nodes, Rule, nodes
from jmjax.kernels.arrays import Array
from jmjax.kernels.baselines import Baseline
from jmjax.kernels.hazards import TimeRule
from jmjax.kernels.joint import Batch, JointKernel, Parameters
from jmjax.runtime import collectives
from jmjax.runtime.calls import Common
from jmjax.runtime.chunks import Gathered, hold
from jmjax.runtime.devices import accelerated, placed, placement
from jmjax.runtime.packing import Packed
from jmjax.runtime.precision import real
from jmjax.runtime.progress import Progress

REMEMBERED = 12
# Up to this many, gradients in the prior means are kept, which spares `random_effects` an evaluation.
FEW_MEANS = 2**16
# With no more subjects, a fit by sampling spends a third of its time compiling.
BRIEF_SUBJECTS = 1000
# Loops over so many effects are too long to gain from those efforts, which take a third of compiling.
BRIEF_EFFECTS = 32
# A subsample pays from this many subjects for each one in it.
LEAST_WEIGHT = 3.5

Model = tuple[JointKernel, tuple[TimeRule, ...]]
Subjects = tuple[Batch, Float[Array, " subject"]]
# A chunk's log-likelihood and gradient; then each lane's share, and its gradient in the prior mean.
Shares = tuple[tuple[Float[Array, ""], Parameters], tuple[Array, ...]]


def nodes_on_device(rule: Rule) -> Common:
    return _nodes_in(rule, real())


@functools.lru_cache(maxsize=16)
def _nodes_in(rule: Rule, precision: object) -> Common:
    return Common(nodes(rule))


@dataclass(frozen=True)
class BatchGradient:
    hold_nodes: bool
    # Whether the compiler's last efforts would take longer than they save.
    brief: bool = False

    def __call__(self, rule: Nodes, parameters: Parameters, model: Model, subjects: Subjects) -> Shares:
        (kernel, time_rules), (batch, sign) = model, subjects

        def each(parameters: Parameters, prior_mean: Array) -> Array:
            shifted = replace(batch, prior_mean=prior_mean)
            return log_marginal(kernel, parameters, shifted, time_rules, rule, hold_nodes=self.hold_nodes)

        values, pull_back = jax.vjp(each, parameters, batch.prior_mean)
        gradient, in_mean = pull_back(sign)
        return ((values * sign).sum(), gradient), (values * sign, in_mean)


def _batch_values(
    rule: Nodes, parameters: Parameters, model: Model, subjects: Subjects
) -> tuple[None, Float[Array, " subject"]]:
    (kernel, time_rules), (batch, sign) = model, subjects
    return None, sign * log_marginal(kernel, parameters, batch, time_rules, rule)


@dataclass(frozen=True)
class _Summed:
    function: Callable[..., Any]

    def __call__(self, *arguments: Any) -> tuple[Any, None]:
        return self.function(*arguments), None


@dataclass(frozen=True)
class Evaluation:
    value: float
    gradient: Float[Array, " free"]
    # In the covariance as the likelihood's `form` gives it.
    covariance_gradient: Float[Array, "b column"]
    # The lanes' part of `Shares`, as far as it was kept. It stays on an accelerator until it is read.
    lanes: Gathered | list[Array]

    @property
    def values(self) -> Float[Array, " lane"]:
        return self.lanes[0]


def net_and_error(changes: Float[Array, " subject"], bias: float = 1.0) -> tuple[float, float]:
    """The sum of changes in log-likelihood, and a bound on its error: subjects' errors may cancel by luck."""
    net, squares = collectives.total((changes.sum(), changes @ changes))
    return float(net), float(max(bias * abs(net), np.sqrt(squares)))


def suits_factors(dataset: Dataset, kernel: JointKernel) -> bool:
    layout = dataset.design.layout
    return (
        bool(layout.rank and not kernel.mixture)
        and has_many_effects(len(layout.effects))
        and has_plain_markers(dataset, kernel)
    )


class Likelihood:
    # Whether it is the plain sum over subjects, with nothing profiled out.
    plain = True

    def __init__(
        self,
        dataset: Dataset,
        progress: Progress,
        *,
        exact_gradient: bool = False,
        among: Int[Array, " subject"] | None = None,
        weights: Float[Array, " subject"] | None = None,
        widest: int | None = None,
    ) -> None:
        """`among` lists some subjects, in rising order, perhaps with `weights`. `widest` is of chunks."""
        self.layout = dataset.design.whole.layout
        # Makes the same likelihood for another device or precision.
        self.anew = functools.partial(
            type(self), dataset, progress, exact_gradient=exact_gradient, among=among, weights=weights
        )
        self.kernel = self._kernel_of(dataset)
        self.progress, self._few = progress, len(dataset.cohort.ids) <= BRIEF_SUBJECTS
        self._factored = self.plain and suits_factors(dataset, self.kernel)
        chunks = make_chunks(dataset, among, widest=widest or (FACTORED_WIDTH if self._factored else None))
        # The narrowest have the longest subjects, which would otherwise keep one core busy after the rest.
        chunks.sort(key=lambda chunk: len(chunk.sign))
        if among is not None and weights is not None:
            chunks = [replace(c, sign=c.sign * weights[np.searchsorted(among, c.subject)]) for c in chunks]
        members, self._subject = np.unique(np.concatenate([c.subject for c in chunks]), return_inverse=True)
        self.subjects = collectives.total(len(members))
        self._sign = np.concatenate([chunk.sign for chunk in chunks])
        self.has_divisors = collectives.anywhere(self._sign.min() < 0)
        # Gaussian markers and a hazard leave each posterior close to normal, where held nodes lose nothing.
        nearly_normal = self.kernel.dimension <= 2 and not self.kernel.numerical and not self.has_divisors
        self.hold_nodes = nearly_normal and not exact_gradient

        self.closed_form = None
        if self.plain and not self.kernel.mixture and self.layout.size > FEW_PARAMETERS:
            found = ClosedForm.of(dataset, replace(self.kernel, factored=self._factored))
            self.closed_form = found if found and found.pays(self.subjects) else None

        self._models: dict[tuple[object, ...], Packed] = {}
        self._recent: dict[tuple[bytes, Accuracy], Evaluation] = {}
        # A checkpoint's, which has some gradients already and is given the rest as they come.
        self.recall: Callable[..., list[Array]] | None = None
        self._lay_out(dataset, chunks)

    def _kernel_of(self, dataset: Dataset) -> JointKernel:
        return build_kernel(dataset)

    def _lay_out(self, dataset: Dataset, chunks: list[Chunk]) -> None:
        self._chunks = hold([(chunk.batch, chunk.sign) for chunk in chunks])
        self._keep = (
            2 if collectives.everywhere(len(self._sign) * len(self.layout.effects) <= FEW_MEANS) else 1
        )

    def use(self, layout: Layout) -> None:
        """Read free vectors in this layout from now on."""
        self.layout, self._recent = layout, {}

    def gains_from_stand_in(self, weight: float) -> bool:
        """A Cox baseline has other jumps in a subsample, and an accelerator would compile for too long."""
        return weight >= LEAST_WEIGHT and self.plain and placement().on_cpu

    def stand_in(self, among: Int[Array, " subject"], weights: Float[Array, " subject"]) -> "Likelihood":
        """Of some subjects, who are weighted to stand for all."""
        if not len(among):
            # A process of a job must still add its share to each sum.
            among, weights = np.zeros(1, int), np.zeros(1)
        few = self.anew(exact_gradient=not self.hold_nodes, among=among, weights=weights)
        few.subjects, few.closed_form = self.subjects, self.closed_form
        few.use(self.layout)
        return few

    def follow(self, other: "Likelihood") -> None:
        """Go on from where the same likelihood has got to in another precision."""
        if self.layout is not other.layout:
            self.use(other.layout)

    def at(self, free: Float[Array, " free"], accuracy: Accuracy) -> Evaluation:
        """Recent results are kept, since refinement comes back to the rules that it has just tried."""
        key = (free.tobytes(), accuracy)
        found = self._recent.pop(key, None) or next(self._evaluate([free], accuracy, self._keep))
        if len(self._recent) > REMEMBERED:
            del self._recent[next(iter(self._recent))]
        self._recent[key] = found
        return found

    def at_many(self, points: Sequence[Float[Array, " free"]], accuracy: Accuracy) -> Iterator[Evaluation]:
        """As one batch, and without the lanes."""
        return self._evaluate(points, accuracy, 0)

    def gradients(
        self, points: Sequence[Float[Array, " free"]], accuracy: Accuracy, near: Array = None
    ) -> Float[Array, "point free"]:
        """`near` is the point whose gradient they will be differenced with."""

        def work(points: Sequence[Array]) -> Iterator[Array]:
            return (evaluation.gradient for evaluation in self.at_many(points, accuracy))

        return np.array(self.recall(points, accuracy, work) if self.recall else list(work(points)))

    @property
    def form(self) -> Layout | Factored:
        """What makes the parameters that gradients are taken in."""
        return Factored(self.layout) if self._factored else self.layout

    def information(
        self, free: Float[Array, " free"], accuracy: Accuracy, steps: BlockDiagonal
    ) -> Float[Array, "free free"]:
        """The observed information, from `closed_form`. The `steps` are of about a standard error."""
        assert self.closed_form is not None
        widest, is_single = self.closed_form.widest(steps), real() == np.float32
        with placed(placement().in_float64()):
            own = self.anew(widest=widest) if widest or is_single else self
            found = own.total(*self._in_closed_form(free, steps), accuracy, factored=self._factored)
        return self.closed_form.information(self.layout, free, found)

    def upcoming(self, free: Float[Array, " free"], accuracy: Accuracy) -> list[tuple[Any, ...]]:
        """What gradients and `information` will compile, unless the rule changes in kind."""
        if not (self.plain and accelerated()):
            return []
        rule, model = nodes_on_device(accuracy.rule), self._model(accuracy, self._factored)
        calls = self._chunks.upcoming(self._gradient(accuracy), rule, self.form.parameters(free), model, True)
        if self.closed_form is None or real() == np.float32:
            return calls
        function, point = self._in_closed_form(free, BlockDiagonal([np.eye(1)] * len(free)))
        return calls + self._chunks.upcoming(_Summed(function), rule, point, model)

    def _in_closed_form(
        self, free: Float[Array, " free"], steps: BlockDiagonal
    ) -> tuple[Callable[..., Any], Any]:
        """What gives a chunk's share of the information, and the point that it takes."""
        assert self.closed_form is not None
        sizes = steps.sizes_given_rest[: len(self.layout.coefficients)] * self.subjects**0.5
        return self.closed_form.function(steps), (self.form.parameters(free), self.closed_form.roles(sizes))

    def of_subjects(self, lanes: Float[Array, " lane"]) -> Float[Array, " subject"]:
        return np.bincount(self._subject, lanes)

    def by_subject(
        self, points: Sequence[Parameters], accuracy: Accuracy
    ) -> Iterator[Float[Array, " subject"]]:
        """At each point, each subject's log-likelihood."""
        for found in self.over_chunks(_batch_values, points, accuracy, keep=1, count=len(points)):
            yield self.of_subjects(found[0])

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
        """Each subject's posterior mean, averaged over the points. A mixture adds its classes' chances."""
        kept = len(points) == 1 and self._keep > 1
        found = [self.at(points[0], accuracy)] if kept else self._evaluate(points, accuracy, 2)
        total: Array = sum(
            at.lanes[1].T if self.kernel.mixture else at.lanes[1].T @ self.layout.parameters(free).covariance
            for free, at in zip(points, found, strict=True)
        )
        own = self._sign > 0
        return total[own][np.argsort(self._subject[own])] / len(points)

    def total(self, function: Callable[..., Any], parameters: Any, accuracy: Accuracy, **options: Any) -> Any:
        """The sum over the chunks of `function(rule, parameters, model, subjects)`, a tree of arrays."""
        own = next(self.over_chunks(_Summed(function), [parameters], accuracy, **options)).total
        return jax.tree.map(self.progress.add_up, own)

    def over_chunks(
        self,
        function: Callable[..., tuple[Any, Any]],
        points: Iterable[Any],
        accuracy: Accuracy,
        count: int = 1,
        factored: bool = False,
        **options: Any,
    ) -> Iterator[Gathered]:
        """`Chunks.run` of `function(rule, point, model, subjects)` at `count` points."""

        def report(done: int) -> None:
            self.progress.update(done, count * (count > 1))

        rule, model = nodes_on_device(accuracy.rule), self._model(accuracy, factored)
        return self._chunks.run(function, rule, points, model, report=report, **options)

    def _model(self, accuracy: Accuracy, factored: bool = False) -> Packed:
        key = accuracy.time_nodes, accuracy.time_slots, factored
        if key not in self._models:
            kernel = replace(self.kernel, factored=True) if factored else self.kernel
            self._models[key] = self._chunks.share((kernel, accuracy.time_rules()))
        return self._models[key]

    def _gradient(self, accuracy: Accuracy) -> BatchGradient:
        brief = len(self.layout.effects) >= BRIEF_EFFECTS or (self._few and accuracy.rule.sampled)
        return BatchGradient(self.hold_nodes, brief)

    def _evaluate(self, points: Sequence[Array], accuracy: Accuracy, keep: int) -> Iterator[Evaluation]:
        function, parameters = self._gradient(accuracy), map(self.form.parameters, points)
        found = self.over_chunks(
            function, parameters, accuracy, len(points), self._factored, keep=keep, often=True
        )
        return map(self._gather, points, found)

    @np.errstate(all="ignore")
    def _gather(self, free: Float[Array, " free"], found: Gathered) -> Evaluation:
        value, (in_coefficients, in_covariance) = found.total
        if found.summed.form.real == np.float32 and found.keep:
            # A line search needs more digits of it than a sum in float32 has.
            value = found[0].sum()
        if collectives.is_shared():
            value, in_coefficients, in_covariance = self._add_up(free, value, in_coefficients, in_covariance)
        if not self._factored:
            in_covariance = (in_covariance + in_covariance.T) / 2
        return Evaluation(
            float(value), self.form.pull(free, in_coefficients, in_covariance), in_covariance, found
        )

    def _add_up(self, free: Float[Array, " free"], *shares: Array) -> list[Array]:
        """Over a job's processes. Each runs a search of its own, so they check that they are at one point."""
        place = np.nan_to_num(np.log1p(abs(free)).sum())
        sums = self.progress.add_up(np.concatenate([*map(np.ravel, shares), [place]], dtype=float))
        if abs(sums[-1] / collectives.processes() - place) > 1e-7 * (1 + place):
            raise FitError("The processes' searches have drifted apart. Run all on one kind of machine.")
        parts = np.split(sums, np.cumsum([*map(np.size, shares)]))
        return [part.reshape(np.shape(share)) for part, share in zip(parts, shares, strict=False)]
