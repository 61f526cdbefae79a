"""The density that NUTS moves in: of the transported parameters, and of each subject's `z`."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jmjax.data.assemble import build_kernel
from jmjax.data.batches import Chunk, make_chunks
from jmjax.data.design import Dataset
from jmjax.infer.sampling.transport import Transport
from jmjax.infer.search import Search
from jmjax.integrate.accuracy import Accuracy
from jmjax.integrate.marginal import log_marginal
from jmjax.integrate.rules import Nodes, nodes
from jmjax.integrate.standard import Frozen, freeze, log_joint
from jmjax.kernels.arrays import Array
from jmjax.kernels.hazards import TimeRule
from jmjax.kernels.joint import Batch, JointKernel, Parameters
from jmjax.runtime.compilation import executable
from jmjax.runtime.threads import map_on_cores
from jmjax.spec.integration import Integration


class Lanes(eqx.Module):
    """Chunks of one shape, stacked. Lanes of weight zero are padding."""

    batch: Batch
    weight: Float[Array, "chunk lane"]
    frozen: Frozen | None = None


class Target(eqx.Module):
    transport: Transport
    kernel: JointKernel
    time_rules: tuple[TimeRule, ...]
    subjects: tuple[Lanes, ...]
    # Delayed entry divides by integrals, which cannot be sampled.
    divisors: tuple[Lanes, ...]
    rule: Nodes | None

    @classmethod
    def of(cls, dataset: Dataset, transport: Transport, accuracy: Accuracy | None = None) -> "Target":
        """With nothing frozen yet, but in its final shapes."""
        kernel, chunks = build_kernel(dataset), make_chunks(dataset, snug=True)
        accuracy, count = (
            accuracy or Accuracy.first(kernel, Integration()),
            len(dataset.design.layout.coefficients),
        )
        subjects = [
            Lanes(
                batch,
                np.maximum(sign, 0),
                Frozen.blank(kernel, count, *sign.shape) if kernel.dimension else None,
            )
            for batch, _, sign in Chunk.stacks([chunk for chunk in chunks if chunk.sign.max() > 0])
        ]
        divisors = [
            Lanes(batch, np.minimum(sign, 0))
            for batch, _, sign in Chunk.stacks([chunk for chunk in chunks if chunk.sign.min() < 0])
        ]
        rule = nodes(accuracy.rule) if divisors else None
        return cls(transport, kernel, accuracy.time_rules(), (*subjects,), (*divisors,), rule)

    @classmethod
    def at(cls, search: Search) -> "Target":
        target = cls.of(search.start.dataset, Transport.at(search), search.objective.accuracy)
        parameters = search.layout.parameters(search.free)

        def frozen(lanes: Lanes, chunk: int) -> Frozen:
            function, *arguments = target.freezing(parameters, lanes, chunk)
            search.progress.update()
            return executable(function, *arguments)(*jax.tree.leaves(arguments))

        def fill(lanes: Lanes) -> Lanes:
            each = map_on_cores(functools.partial(frozen, lanes), range(len(lanes.weight)))
            return replace(lanes, frozen=jax.tree.map(lambda *leaves: np.stack(leaves), *each))

        return replace(target, subjects=(*map(fill, target.subjects),)) if target.kernel.dimension else target

    def freezing(self, parameters: Parameters, lanes: Lanes, chunk: int) -> tuple[Any, ...]:
        """A function and its arguments."""
        batch = jax.tree.map(lambda leaf: leaf[chunk], lanes.batch)
        return freeze, self.kernel, parameters, batch, self.time_rules

    @property
    def size(self) -> int:
        return self.transport.size + self.kernel.dimension * sum(lanes.weight.size for lanes in self.subjects)

    def value_and_gradient(
        self, position: Float[Array, " size"]
    ) -> tuple[Float[Array, ""], Float[Array, " size"]]:
        def prior(vector: Array) -> tuple[Array, Parameters]:
            point, log_density, _ = self.transport(vector)
            reporting = self.transport.prior.reporting
            return log_density, reporting.parameters(point.coefficients, point.factor @ point.factor.T)

        first, dimension = self.transport.size, self.kernel.dimension
        (value, parameters), pull_back = jax.vjp(prior, position[:first])
        total, in_z = (value, jax.tree.map(jnp.zeros_like, parameters)), []
        for lanes in self.subjects:
            chunks, width = lanes.weight.shape
            z = position[first : (first := first + chunks * dimension * width)].reshape(
                chunks, dimension, width
            )
            total, gradient = _accumulate(self._of_subjects, parameters, total, z, lanes)
            in_z.append(gradient.ravel())
        for lanes in self.divisors:
            total, _ = _accumulate(self._of_divisors, parameters, total, None, lanes)
        return total[0], jnp.concatenate([*pull_back((jnp.ones(()), total[1])), *in_z])

    def _of_subjects(self, parameters: Parameters, z: Array, chunk: Lanes) -> Float[Array, ""]:
        densities = log_joint(self.kernel, parameters, chunk.batch, self.time_rules, chunk.frozen, z)
        # Padding gets a standard normal, which the integrator follows exactly.
        return chunk.weight @ densities - (1 - chunk.weight) @ (z**2).sum(0) / 2

    def _of_divisors(self, parameters: Parameters, _: None, chunk: Lanes) -> Float[Array, ""]:
        assert self.rule is not None
        # NUTS is exact with any gradient that depends on the position alone, and a full grid's is close.
        held = self.kernel.dimension <= 2
        values = log_marginal(
            self.kernel, parameters, chunk.batch, self.time_rules, self.rule, hold_nodes=held
        )
        return chunk.weight @ values


def _accumulate(
    density: Callable[..., Array], parameters: Parameters, total: Any, z: Any, lanes: Lanes
) -> tuple[Any, Any]:
    """Add each chunk's value and gradient as it comes, so that nothing is stored for a reverse pass."""

    def add(total: Any, chunk: tuple[Any, Lanes]) -> tuple[Any, Any]:
        value, (in_parameters, in_z) = jax.value_and_grad(density, (0, 1))(parameters, *chunk)
        return jax.tree.map(jnp.add, total, (value, in_parameters)), in_z

    return jax.lax.scan(add, total, (z, lanes))
