"""A model on its data, as pure JAX functions for other tools."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jmjax.data.assemble import build_kernel
from jmjax.data.batches import make_chunks
from jmjax.data.design import Dataset
from jmjax.errors import ModelError, unknown
from jmjax.infer.start import Start
from jmjax.integrate.accuracy import Accuracy
from jmjax.integrate.marginal import log_marginal
from jmjax.integrate.rules import nodes
from jmjax.kernels.arrays import Array
from jmjax.kernels.joint import Batch, Parameters
from jmjax.runtime.precision import require_float64
from jmjax.spec.integration import Integration

Nested = Mapping[str, Mapping[str, Any]]

# The Gamma(shape, rate) distribution that a P-spline's penalty is averaged over (Lang and Brezger 2004).
SMOOTHING_SHAPE, SMOOTHING_RATE = 1.0, 0.005


class BoundModel:
    """Functions of `{part: {term: value}}` that work under `jit`, `grad` and `vmap`, and need float64.

    Subjects are in the order of `ids`, and random effects in that of `effects`. `initial` holds starting
    values. Nodes are adapted again on every call, and gradients are exactly those of the values.
    Parameters outside their range give NaN.
    """

    def __init__(self, dataset: Dataset, wanted: Integration) -> None:
        self._layout = layout = dataset.design.layout
        self._kernel = build_kernel(dataset)
        accuracy = Accuracy.generous(self._kernel, wanted)
        self._time_rules, self._nodes = accuracy.time_rules(), nodes(accuracy.rule, padded=False)
        by_shape: dict[Any, list[Any]] = {}
        for chunk in make_chunks(dataset):
            by_shape.setdefault(chunk.shape, []).append((chunk.batch, chunk.subject, chunk.sign))
        self._stacks = [
            jax.tree.map(lambda *leaves: np.stack(leaves), *chunks) for chunks in by_shape.values()
        ]

        start = Start.of(dataset)
        self.ids = dataset.cohort.ids
        self.effects = list(layout.labels)
        self.initial = layout.nest(layout.to_reported(start.point, orient=False).tolist())
        # On the log scale, the factor's diagonal makes `constrain` one to one.
        diagonal = np.eye(len(layout.mask), layout.mask.shape[1], layout.rank, bool)[layout.mask]
        self._logged = np.concatenate([np.zeros(len(layout.coefficients), bool), diagonal])
        stretch = np.where(self._logged, start.point, 1.0)
        self._centre = np.where(self._logged, np.log(stretch), start.point)
        self._scale = start.scale(layout, start.point) / stretch[:, None]
        self._jitted_marginal, self._jitted_joint = jax.jit(self._marginal), jax.jit(self._joint)
        self._jitted_constrain, self._jitted_unconstrain = (
            jax.jit(self._constrain),
            jax.jit(self._unconstrain),
        )

    def subject_log_likelihood(self, params: Nested) -> Float[Array, " subject"]:
        return self._jitted_marginal(self._flatten(params), self._stacks)

    def log_likelihood(self, params: Nested) -> Float[Array, ""]:
        """With the random effects integrated out, every constant and no penalty."""
        return self.subject_log_likelihood(params).sum()

    def log_joint(self, params: Nested, b: Float[Array, "subject b"]) -> Float[Array, ""]:
        """The log density of the data and the random effects `b`. Add `log_prior` for a posterior."""
        reported = self._flatten(params)
        if jnp.shape(b) != (len(self.ids), len(self.effects)):
            raise ModelError(f"b must have shape {(len(self.ids), len(self.effects))}; got {jnp.shape(b)}.")
        return self._jitted_joint(reported, jnp.asarray(b, float), self._stacks)

    def log_prior(self, params: Nested) -> Float[Array, ""]:
        """Flat, but for each P-spline's roughness, with its penalty integrated out. Up to a constant."""
        reported, total = self._flatten(params), jnp.zeros(())
        for event in self._layout.events:
            if (root := event.baseline.penalty_root()) is not None:
                roughness = ((root @ reported[np.array(self._layout.baseline_of(event))]) ** 2).sum()
                total -= (SMOOTHING_SHAPE + len(root) / 2) * jnp.log1p(roughness / (2 * SMOOTHING_RATE))
        return total

    def constrain(self, vector: Float[Array, " free"]) -> dict[str, dict[str, Float[Array, ""]]]:
        """Any real vector as parameters. Zero gives `initial`, and one unit is about one standard error."""
        require_float64()
        vector = jnp.asarray(vector, float)
        if vector.shape != self._centre.shape:
            raise ModelError(f"The vector must have shape {self._centre.shape}; got {vector.shape}.")
        return self._layout.nest(self._jitted_constrain(vector))

    def unconstrain(self, params: Nested) -> Float[Array, " free"]:
        return self._jitted_unconstrain(self._flatten(params))

    def _constrain(self, vector: Float[Array, " free"]) -> list[Float[Array, ""]]:
        moved = self._centre + self._scale @ vector
        free = jnp.where(self._logged, jnp.exp(jnp.where(self._logged, moved, 0.0)), moved)
        return list(self._layout.to_reported(free, orient=False))

    def _unconstrain(self, reported: Float[Array, " reported"]) -> Float[Array, " free"]:
        free = self._layout.from_reported(reported)
        moved = jnp.where(self._logged, jnp.log(jnp.where(self._logged, free, 1.0)), free)
        return jnp.linalg.solve(self._scale, moved - self._centre)

    def _flatten(self, params: Nested) -> Float[Array, " reported"]:
        require_float64()
        for part, terms in params.items():
            if part not in self.initial:
                raise ModelError(unknown("part", part, self.initial))
            for term in terms.keys() - self.initial[part].keys():
                raise ModelError(unknown(f"term of {part!r}:", term, self.initial[part]))
        for part, term in self._layout.names:
            if term not in params.get(part, {}):
                raise ModelError(
                    f"The parameters lack {term!r} of {part!r}. Start from the bound model's initial."
                )
        return jnp.array([params[part][term] for part, term in self._layout.names], float)

    def _log_marginal(self, parameters: Parameters, batch: Batch) -> Float[Array, " lane"]:
        return log_marginal(self._kernel, parameters, batch, self._time_rules, self._nodes)

    def _by_subject(
        self, of_chunk: Callable[[Batch, Array, Array], Array], reported: Array, stacks: list[Any]
    ) -> Array:
        allowed = self._layout.in_range(jax.lax.stop_gradient(reported))
        total = jnp.where(allowed, jnp.zeros(len(self.ids)), jnp.nan)

        def on_chunk(chunk: tuple[Batch, Array, Array]) -> Array:
            batch, subject, sign = chunk
            return of_chunk(jax.tree.map(lambda data: _unless(~allowed, data), batch), subject, sign)

        for stack in stacks:
            # Recomputing in the reverse pass keeps memory to one batch's.
            total = total.at[stack[1]].add(jax.lax.map(jax.checkpoint(on_chunk), stack))
        return total

    def _marginal(self, reported: Array, stacks: list[Any]) -> Float[Array, " subject"]:
        parameters = self._layout.parameters_from_reported(reported)
        return self._by_subject(
            lambda batch, _, sign: sign * self._log_marginal(parameters, batch), reported, stacks
        )

    def _joint(self, reported: Array, b: Array, stacks: list[Any]) -> Float[Array, ""]:
        parameters = self._layout.parameters_from_reported(reported)
        has_divisors = any((sign < 0).any() for _, _, sign in self._stacks)

        def of_chunk(batch: Batch, subject: Array, sign: Array) -> Array:
            own = (sign > 0) * self._kernel.log_joint(parameters, batch, self._time_rules, b[subject].T)
            return own - (sign < 0) * self._log_marginal(parameters, batch) if has_divisors else own

        return self._by_subject(of_chunk, reported, stacks).sum()


def _unless(unused: Bool[Array, ""], data: Float[Array, "*any subject"]) -> Float[Array, "*any subject"]:
    """The data, in a form that the compiler cannot take for a constant.

    Under the caller's `jit` the data are constants, and a column of ones becomes a broadcast. In JAX 0.10,
    XLA's CPU library fusions read past the end of a matrix product's operand that is broadcast along its
    last axis, and give wrong numbers. `fit` turns those fusions off; the caller's `jit` is out of reach.
    """
    return jnp.where(unused, jnp.arange(data.shape[-1]), data)
