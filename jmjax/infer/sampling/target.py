"""The density that NUTS moves in: of the transported parameters, and of each subject's `z`."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jmjax.data.batches import Chunk, make_chunks
from jmjax.infer.sampling.transport import Transport
from jmjax.infer.search import Search
from jmjax.integrate.marginal import log_marginal
from jmjax.integrate.rules import Nodes, nodes
from jmjax.integrate.standard import log_joint, mode_and_root
from jmjax.kernels.arrays import Array, matvec
from jmjax.kernels.hazards import TimeRule
from jmjax.kernels.joint import Batch, JointKernel, Parameters

DRIFT_STEP = 1e-3
# Past this many numbers, the modes are not made to follow the parameters. That slows mixing only.
MAX_DRIFT_SIZE = 2**28


class Subjects(eqx.Module):
    """Chunks of one shape, stacked. A subject's `w` is `mode + drift @ (free - centre) + root @ z`."""

    batch: Batch
    own: Float[Array, "chunk lane"]
    mode: Float[Array, "chunk u lane"]
    root: Float[Array, "chunk u u lane"]
    drift: Float[Array, "chunk #free u lane"]


class Divisors(eqx.Module):
    """Delayed entry's divisors are integrals, which cannot be sampled."""

    batch: Batch
    sign: Float[Array, "chunk lane"]
    rule: Nodes


class Target(eqx.Module):
    transport: Transport
    kernel: JointKernel
    time_rules: tuple[TimeRule, ...]
    centre: Float[Array, " free"]
    subjects: tuple[Subjects, ...]
    divisors: tuple[Divisors, ...]

    @classmethod
    def at(cls, search: Search) -> "Target":
        transport, accuracy = Transport.at(search), search.objective.accuracy
        chunks = make_chunks(search.start.dataset, snug=True)
        mode, root, drift = _approximate_effects(search)
        subjects = [
            Subjects(batch, 1.0 * (sign > 0), *(_by_lane(a, subject) for a in (mode, root, drift)))
            for batch, subject, sign in Chunk.stacks([chunk for chunk in chunks if chunk.sign.max() > 0])
        ]
        divisors = [
            Divisors(batch, np.minimum(sign, 0), nodes(accuracy.rule))
            for batch, _, sign in Chunk.stacks([chunk for chunk in chunks if chunk.sign.min() < 0])
        ]
        kernel = search.likelihood.kernel
        return cls(transport, kernel, accuracy.time_rules(), search.free, (*subjects,), (*divisors,))

    @property
    def size(self) -> int:
        return self.transport.size + sum(stack.mode.size for stack in self.subjects)

    def value_and_gradient(
        self, position: Float[Array, " size"]
    ) -> tuple[Float[Array, ""], Float[Array, " size"]]:
        def prior(vector: Array) -> tuple[Array, tuple[Parameters, Array]]:
            point, log_density, draw = self.transport(vector)
            parameters = Parameters(point.coefficients, point.factor @ point.factor.T)
            return log_density, (parameters, draw.free - self.centre)

        first = self.transport.size
        (value, shared), pull_back = jax.vjp(prior, position[:first])
        total, in_z = (value, jax.tree.map(jnp.zeros_like, shared)), []
        for stack in self.subjects:
            z = position[first : (first := first + stack.mode.size)].reshape(stack.mode.shape)
            total, gradient = _accumulate(self._of_subjects, shared, total, z, stack)
            in_z.append(gradient.ravel())
        for late in self.divisors:

            def of_divisors(
                shared: Any, _: None, chunk: tuple[Batch, Array], rule: Nodes = late.rule
            ) -> Array:
                return chunk[1] @ log_marginal(self.kernel, shared[0], chunk[0], self.time_rules, rule)

            total, _ = _accumulate(of_divisors, shared, total, None, (late.batch, late.sign))
        return total[0], jnp.concatenate([*pull_back((jnp.ones(()), total[1])), *in_z])

    def _of_subjects(self, shared: tuple[Parameters, Array], z: Array, chunk: Subjects) -> Float[Array, ""]:
        parameters, moved = shared
        w = chunk.mode + matvec(chunk.root, z) + jnp.tensordot(moved[: len(chunk.drift)], chunk.drift, 1)
        densities = log_joint(self.kernel, parameters, chunk.batch, self.time_rules, w)
        # Padding gets a standard normal, which the integrator follows exactly.
        return chunk.own @ densities - (1 - chunk.own) @ (z**2).sum(0) / 2


def _accumulate(
    density: Callable[..., Array], shared: Any, total: Any, z: Any, stack: Any
) -> tuple[Any, Any]:
    """Add each chunk's value and gradient as it comes, so that nothing is stored for a reverse pass."""

    def add(total: Any, chunk: tuple[Any, Any]) -> tuple[Any, Any]:
        value, (in_shared, in_z) = jax.value_and_grad(density, (0, 1))(shared, *chunk)
        return jax.tree.map(jnp.add, total, (value, in_shared)), in_z

    return jax.lax.scan(add, total, (z, stack))


def _batch_modes(
    parameters: Parameters,
    kernel: JointKernel,
    time_rules: tuple[TimeRule, ...],
    rule: Nodes,
    batch: Batch,
    sign: Float[Array, " subject"],
) -> Float[Array, "subject 1+u u"]:
    mode, root = mode_and_root(kernel, parameters, batch, time_rules)
    return jnp.moveaxis(jnp.concatenate([mode[None], root]) * (sign > 0), -1, 0)


def _approximate_effects(
    search: Search,
) -> tuple[Float[Array, "subject u"], Float[Array, "subject u u"], Float[Array, "subject #free u"]]:
    """Each subject's mode, root, and the mode's derivative, which frees `z` from the parameters."""
    likelihood, free = search.likelihood, search.free
    count, dimension = likelihood.subjects, likelihood.kernel.dimension
    if not dimension:
        return np.zeros((count, 0)), np.zeros((count, 0, 0)), np.zeros((count, 0, 0))
    steps = DRIFT_STEP * search.start.scale(search.layout, free)
    if count * dimension * len(free) > MAX_DRIFT_SIZE:
        steps = steps[:0, :0]
    points = [search.layout.parameters(point) for point in (free, *(free + d for d in steps.T))]
    results = likelihood.by_subject(_batch_modes, points, search.objective.accuracy)
    here = next(results)
    changes = np.array([there[:, 0] - here[:, 0] for there in results]).reshape(len(steps), count, dimension)
    return here[:, 0], here[:, 1:], np.tensordot(np.linalg.inv(steps).T, changes, 1).swapaxes(0, 1)


def _by_lane(values: Float[Array, "subject *rest"], subject: Array) -> Float[Array, "chunk *rest lane"]:
    return np.ascontiguousarray(np.moveaxis(values[subject], 1, -1))
