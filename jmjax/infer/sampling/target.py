"""The density that NUTS moves in: of the transported parameters, and of each subject's `z`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from operator import itemgetter
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jmjax.data.assemble import build_kernel
from jmjax.data.batches import Chunk, make_chunks
from jmjax.data.design import Dataset
from jmjax.data.factored import FACTORED_WIDTH, Factored, factored
from jmjax.data.layout import Layout
from jmjax.infer.centres.standard import NEARLY_KNOWN, StandardCentres
from jmjax.infer.likelihood import suits_factors
from jmjax.infer.sampling import across
from jmjax.infer.sampling.transport import Transport
from jmjax.infer.search import Search
from jmjax.integrate.accuracy import Accuracy
from jmjax.integrate.marginal import log_marginal
from jmjax.integrate.rules import Nodes, nodes
from jmjax.integrate.standard import Frozen, Precision, freeze, log_joint
from jmjax.kernels.arrays import Array
from jmjax.kernels.hazards import TimeRule
from jmjax.kernels.joint import Batch, JointKernel, Parameters
from jmjax.kernels.recurrences import Recurrences
from jmjax.runtime import collectives
from jmjax.runtime.compilation import executable
from jmjax.runtime.devices import placement
from jmjax.runtime.threads import map_on_cores
from jmjax.spec.integration import Integration

# With any centres' effects.
Shared = tuple[Parameters, Precision | None, Float[Array, "centre effect"] | None]
# With this many effects, all of them sampled, their precision saves most of the algebra.
BY_PRECISION = range(5, 41)


class Lanes(eqx.Module):
    """Chunks of one shape, stacked. Lanes of weight zero are padding."""

    batch: Batch
    weight: Float[Array, "chunk lane"]
    frozen: Frozen | None = None
    of_centre: Int[Array, "chunk lane"] | None = None

    @classmethod
    def stacks(
        cls, chunks: list[Chunk], sign: int, devices: int, of_subject: Int[Array, " subject"] | None
    ) -> Iterator["Lanes"]:
        """Of the lanes with this sign, in as many chunks for each device."""
        for batch, who, signs in Chunk.stacks([chunk for chunk in chunks if (chunk.sign == sign).any()]):
            weight = np.pad(signs * (signs == sign), ((0, -len(signs) % devices), (0, 0)))
            if len(weight) > len(signs):
                batch, who = jax.tree.map(itemgetter(np.arange(len(weight)) % len(signs)), (batch, who))
            yield cls(
                batch, weight, of_centre=None if of_subject is None else of_subject[who].astype(np.int32)
            )

    def chunk(self, index: int) -> Batch:
        return jax.tree.map(itemgetter(index), self.batch)


class Target(eqx.Module):
    transport: Transport
    kernel: JointKernel
    time_rules: tuple[TimeRule, ...]
    subjects: tuple[Lanes, ...]
    # Delayed entry divides by integrals, which cannot be sampled. With latent states, all lanes are here.
    divisors: tuple[Lanes, ...]
    rule: Nodes | None
    # Inside `shard_map`, the axis of the devices. The lanes and their `z` are then one device's.
    axis: str | None = eqx.field(static=True, default=None)
    # In a job of several processes, the rank of the one whose lanes these are, and how many there are.
    process: tuple[int, int] | None = eqx.field(static=True, default=None)
    centres: StandardCentres | None = None

    @classmethod
    def of(cls, dataset: Dataset, transport: Transport, accuracy: Accuracy | None = None) -> "Target":
        """With nothing frozen yet, but in its final shapes."""
        devices = len(placement().devices)
        kernel = build_kernel(dataset)
        kernel = replace(kernel, factored=suits_factors(dataset, kernel))
        chunks = make_chunks(dataset, snug=True, widest=FACTORED_WIDTH if kernel.factored else None)
        centres = StandardCentres.blank(dataset, kernel) if dataset.design.spec.centre else None
        integrated, of_subject = (centres.kernel, dataset.centres.of_subject) if centres else (kernel, None)
        accuracy, layout = accuracy or Accuracy.first(integrated, Integration()), dataset.design.layout
        subjects, divisors = (list(Lanes.stacks(chunks, sign, devices, of_subject)) for sign in (1, -1))
        if kernel.switches:
            # Latent states give a subject's effects several modes, between which a chain would seldom pass.
            subjects, divisors = [], subjects + divisors
        stacked = [
            k
            for name, data in zip(layout.spec.events, chunks[0].batch.events, strict=True)
            if isinstance(data, Recurrences)
            for k in layout.coefficients_of(name)
        ]
        followed = np.delete(np.arange(len(layout.coefficients) + 1), stacked)

        whole = dataset.design.whole.layout

        def with_room(lanes: Lanes) -> Lanes:
            parameters = kernel_parameters(kernel, whole, np.zeros(whole.size))
            one = Frozen.blank(kernel, parameters, lanes.chunk(0), accuracy.time_rules(), followed)
            blank = jax.tree.map(lambda leaf: np.zeros((len(lanes.weight), *leaf.shape), leaf.dtype), one)
            blank.followed[:] = followed
            return replace(lanes, frozen=blank)

        subjects = [*map(with_room, subjects)] if integrated.dimension else subjects
        rule = nodes(accuracy.rule) if divisors else None
        process = (collectives.rank(), collectives.processes()) if collectives.is_shared() else None
        return cls(
            transport,
            kernel,
            accuracy.time_rules(),
            (*subjects,),
            (*divisors,),
            rule,
            process=process,
            centres=centres,
        )

    @classmethod
    def at(cls, search: Search) -> "Target":
        target = cls.of(search.start.dataset, Transport.at(search), search.objective.accuracy)
        target = replace(target, centres=target.centres and target.centres.at(search))
        parameters = kernel_parameters(target.kernel, search.layout, search.free)

        def fill(lanes: Lanes, chunk: int) -> None:
            function, *arguments = target.freezing(parameters, lanes, chunk)
            search.progress.update()
            found = executable(function, *arguments)(*jax.tree.leaves(arguments))
            for room, leaf in zip(*map(jax.tree.leaves, (lanes.frozen, found)), strict=True):
                room[chunk] = leaf

        for lanes in (lanes for lanes in target.subjects if lanes.frozen):
            map_on_cores(functools.partial(fill, lanes), range(len(lanes.weight)))
        return target

    def freezing(self, parameters: Parameters, lanes: Lanes, chunk: int) -> tuple[Any, ...]:
        """A function and its arguments."""
        assert lanes.frozen is not None
        followed = lanes.frozen.followed.reshape(-1, lanes.frozen.followed.shape[-1])[0]
        batch = lanes.chunk(chunk)
        if self.centres and lanes.of_centre is not None:
            parameters = self.centres.given(parameters, NEARLY_KNOWN)
            batch = self.centres.placed(batch, self.centres.mode, lanes.of_centre[chunk])
        return freeze, self.kernel, parameters, batch, self.time_rules, followed

    @property
    def dimension(self) -> int:
        """Of each subject's `z`."""
        return 0 if self.centres and not self.centres.kernel.dimension else self.kernel.dimension

    @property
    def head(self) -> int:
        """How much of a position comes before the subjects': the parameters, then the centres' `z`."""
        return self.transport.size + (self.centres.size if self.centres else 0)

    @property
    def widths(self) -> tuple[int, ...]:
        """Of the fields of a draw, and then of the centres' effects."""
        return *self.transport.widths, self.head - self.transport.size

    def record(self, position: Float[Array, " size"]) -> Float[Array, " record"]:
        point, _, draw = self.transport(position[: self.transport.size])
        if self.centres is None:
            return draw.pack()
        return jnp.append(draw.pack(), self.centres(point, position[self.transport.size : self.head])[0])

    @property
    def size(self) -> int:
        return self.head + self.dimension * sum(lanes.weight.size for lanes in self.subjects)

    @property
    def by_precision(self) -> bool:
        """A block's covariance may be singular."""
        selected, effects = self.kernel.selection.shape
        plain = not (self.transport.prior.reporting.blocks or self.kernel.series or self.kernel.mixture)
        plain &= not self.transport.prior.reporting.copies.count
        return plain and not self.centres and selected == effects and effects in BY_PRECISION

    @property
    def part(self) -> tuple[Any, int] | None:
        """Which of the devices or processes has these lanes, and of how many, unless they are all."""
        if self.axis is None:
            return self.process
        return jax.lax.axis_index(self.axis), jax.lax.axis_size(self.axis)

    @property
    def is_first(self) -> Float[Array, ""]:
        """1 on the one device that counts what all have a copy of."""
        return jnp.ones(()) * (self.part is None or self.part[0] == 0)

    def total(self, shares: Any) -> Any:
        """Over the devices. All that NUTS decides on is such a sum, so they stay in step."""
        if self.process:
            return across.total(shares)
        return shares if self.axis is None else jax.lax.psum(shares, self.axis)

    def value_and_gradient(
        self, position: Float[Array, " size"]
    ) -> tuple[Float[Array, ""], Float[Array, " size"]]:
        """Where either overflows, the value is minus infinity, which ends a trajectory as divergent."""

        def prior(vector: Array) -> tuple[Array, Shared]:
            point, log_density, _ = self.transport(vector[: self.transport.size])
            reporting = self.transport.prior.reporting
            if self.kernel.factored:
                return log_density, (factored(point.coefficients, point.factor), None, None)
            parameters = reporting.parameters(point.coefficients, point.factor @ point.factor.T)
            if self.centres:
                effects, more = self.centres(point, vector[self.transport.size :])
                return log_density + more, (self.centres.given(parameters), None, effects)
            precision = Precision.of(self.kernel, parameters.covariance) if self.by_precision else None
            return log_density, (parameters, precision, None)

        first, dimension = self.head, self.dimension
        (value, parameters), pull_back = jax.vjp(prior, position[:first])
        total, in_z = (self.is_first * value, jax.tree.map(jnp.zeros_like, parameters)), []
        for lanes in self.subjects:
            chunks, width = lanes.weight.shape
            z = position[first : (first := first + chunks * dimension * width)].reshape(
                chunks, dimension, width
            )
            total, gradient = _accumulate(self._of_subjects, parameters, total, z, lanes)
            in_z.append(gradient.ravel())
        for lanes in self.divisors:
            total, _ = _accumulate(self._of_divisors, parameters, total, None, lanes)
        (head,), tail = pull_back((self.is_first, total[1])), jnp.concatenate([np.zeros(0), *in_z])
        finite = jnp.isfinite(total[0]) & jnp.isfinite(head).all() & jnp.isfinite(tail).all()
        sums = self.total(jnp.append(head, jnp.where(finite, total[0], -jnp.inf)))
        return sums[-1], jnp.concatenate([sums[:-1], tail])

    def _batch(self, shared: Shared, chunk: Lanes) -> Batch:
        return self.centres.placed(chunk.batch, shared[2], chunk.of_centre) if self.centres else chunk.batch

    def _of_subjects(self, shared: Shared, z: Array, chunk: Lanes) -> Float[Array, ""]:
        densities = log_joint(
            self.kernel, shared[0], self._batch(shared, chunk), self.time_rules, chunk.frozen, z, shared[1]
        )
        # Padding gets a standard normal, which the integrator follows exactly.
        return chunk.weight @ densities - (1 - chunk.weight) @ (z**2).sum(0) / 2

    def _of_divisors(self, shared: Shared, _: None, chunk: Lanes) -> Float[Array, ""]:
        assert self.rule is not None
        # NUTS is exact with any gradient that depends on the position alone, and a full grid's is close.
        kernel = self.centres.kernel if self.centres else self.kernel
        held = kernel.dimension <= 2
        values = log_marginal(
            kernel, shared[0], self._batch(shared, chunk), self.time_rules, self.rule, hold_nodes=held
        )
        return chunk.weight @ values


def kernel_parameters(kernel: JointKernel, layout: Layout, free: Float[Array, " free"]) -> Parameters:
    return (Factored(layout) if kernel.factored else layout).parameters(free)


def _accumulate(
    density: Callable[..., Array], parameters: Shared, total: Any, z: Any, lanes: Lanes
) -> tuple[Any, Any]:
    """Add each chunk's value and gradient as it comes, so that nothing is stored for a reverse pass."""

    def add(total: Any, chunk: tuple[Any, Lanes]) -> tuple[Any, Any]:
        value, (in_parameters, in_z) = jax.value_and_grad(density, (0, 1))(parameters, *chunk)
        return jax.tree.map(jnp.add, total, (value, in_parameters)), in_z

    return jax.lax.scan(add, total, (z, lanes))
