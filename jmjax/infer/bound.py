"""A model on its data, as pure JAX functions for other tools."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jmjax.data.assemble import build_kernel
from jmjax.data.batches import make_chunks
from jmjax.data.design import Dataset
from jmjax.errors import ModelError
from jmjax.infer.bound_jumps import BoundJumps
from jmjax.infer.mixture_start import starting
from jmjax.infer.priors.assign import POSITIVE, build_prior, smoothing_blocks
from jmjax.infer.priors.walls import Walls
from jmjax.infer.unseen import generously
from jmjax.integrate.accuracy import Accuracy
from jmjax.integrate.marginal import log_marginal
from jmjax.integrate.rules import nodes
from jmjax.kernels.arrays import Array
from jmjax.kernels.joint import Batch, JointKernel, Parameters
from jmjax.runtime.precision import require_float64
from jmjax.spec.integration import Integration

Nested = Mapping[str, Mapping[str, Any]]


class BoundModel:
    """Functions of `{part: {term: value}}` that work under `jit`, `grad` and `vmap`, and need float64.

    Subjects are in the order of `ids`, and random effects in that of `effects`. `initial` holds starting
    values. Nodes are adapted again on every call, and gradients are exactly those of the values.
    Parameters outside their range give NaN. A Cox baseline's jumps are profiled out, as in `fit`.
    """

    def __init__(self, dataset: Dataset, wanted: Integration) -> None:
        dataset = generously(dataset)
        self._layout = layout = dataset.design.whole.layout
        kernel = build_kernel(dataset)
        accuracy = Accuracy.generous(kernel, wanted)
        for event in layout.events if wanted.method is None and accuracy.rule.method != "even" else ():
            if event.spec.frailty == "positive_stable":
                raise ModelError(
                    f"The positive stable frailty of {event.name!r} can give a subject's integral two modes, "
                    "so with this model's other effects no one rule suits all parameters. Choose one with "
                    "integration=. fit() and sample() need none."
                )
        self._time_rules, self._nodes = accuracy.time_rules(), nodes(accuracy.rule, padded=False)
        self._jumps = BoundJumps(dataset, kernel, make_chunks(dataset), accuracy.time_slots)
        self._stacks = self._jumps.stacks

        start = starting(dataset)
        self._prior = None if layout.spec.priors is None else build_prior(start)
        self._shrunk = self._prior.shrunk if self._prior else smoothing_blocks(start, {})
        self.ids = dataset.cohort.ids
        self.effects = list(dataset.design.layout.labels)
        point, steps = start.point, start.scale(layout, start.point)
        self._walls = Walls.of(layout, self._prior, point, steps)
        initial = self._walls.start(layout, point)
        self.initial = layout.nest(initial.tolist())
        if len(self._walls.terms):
            point = layout.from_reported(self._walls.unclip(initial))
            steps = start.scale(layout, point)
        # On the log scale, the factor's diagonal makes `constrain` one to one.
        diagonal = ~layout.below[layout.mask]
        self._logged = np.concatenate([layout.is_folded, diagonal])
        stretch = np.where(self._logged, point, 1.0)
        self._centre = np.where(self._logged, np.log(stretch), point)
        self._scale = steps / stretch[:, None]
        self._jitted_marginal, self._jitted_joint = jax.jit(self._marginal), jax.jit(self._joint)
        total = jax.custom_jvp(lambda *given: self._marginal(*given).sum())
        total.defjvp(self._along_profile)
        self._jitted_profile = jax.jit(total)
        self._jitted_prior, self._jitted_jacobian = jax.jit(self._log_prior), jax.jit(self._log_jacobian)
        self._jitted_constrain, self._jitted_unconstrain = (
            jax.jit(self._constrain),
            jax.jit(self._unconstrain),
        )

    def subject_log_likelihood(self, params: Nested) -> Float[Array, " subject"]:
        return self._jitted_marginal(self._flatten(params), self._stacks)

    def log_likelihood(self, params: Nested) -> Float[Array, ""]:
        """With the random effects integrated out, every constant and no penalty."""
        if self._jumps.events:
            return self._jitted_profile(self._flatten(params), self._stacks)
        return self.subject_log_likelihood(params).sum()

    def log_joint(self, params: Nested, b: Float[Array, "subject b"]) -> Float[Array, ""]:
        """The log density of the data and the random effects `b`. Add `log_prior` for a posterior."""
        reported = self._flatten(params)
        if self.effects and self._layout.mixture and self._layout.mixture.distribution.is_discrete:
            raise ModelError("Mass points have no density, so there is no log_joint. Use log_likelihood.")
        if jnp.shape(b) != (len(self.ids), len(self.effects)):
            raise ModelError(f"b must have shape {(len(self.ids), len(self.effects))}; got {jnp.shape(b)}.")
        return self._jitted_joint(reported, jnp.asarray(b, float), self._stacks)

    def log_prior(self, params: Nested) -> Float[Array, ""]:
        """The density of the reported terms, up to a constant, with shrinkage and smoothing averaged over.

        Without `priors=`, it is flat but for each P-spline's roughness.
        """
        return self._jitted_prior(self._flatten(params))

    def log_posterior(self, vector: Float[Array, " free"]) -> Float[Array, ""]:
        """Likelihood, prior and Jacobian at `constrain(vector)`: the density that a sampler needs."""
        params = self.constrain(vector)
        return self.log_likelihood(params) + self.log_prior(params) + self.log_jacobian(vector)

    def log_jacobian(self, vector: Float[Array, " free"]) -> Float[Array, ""]:
        """Of `constrain`, up to a constant. Under `"factor"` it is to the loadings, not the correlations."""
        return self._jitted_jacobian(self._vector(vector))

    def constrain(self, vector: Float[Array, " free"]) -> dict[str, dict[str, Float[Array, ""]]]:
        """Any real vector as parameters that the priors allow.

        Zero gives `initial`, and one unit is about one standard error.
        """
        return self._layout.nest(self._jitted_constrain(self._vector(vector)))

    def unconstrain(self, params: Nested) -> Float[Array, " free"]:
        return self._jitted_unconstrain(self._flatten(params))

    def _vector(self, vector: Any) -> Float[Array, " free"]:
        require_float64()
        vector = jnp.asarray(vector, float)
        if vector.shape != self._centre.shape:
            raise ModelError(f"The vector must have shape {self._centre.shape}; got {vector.shape}.")
        return vector

    def _free(self, vector: Float[Array, " free"]) -> Float[Array, " free"]:
        moved = self._centre + self._scale @ vector
        return jnp.where(self._logged, jnp.exp(jnp.where(self._logged, moved, 0.0)), moved)

    def _constrain(self, vector: Float[Array, " free"]) -> list[Float[Array, ""]]:
        return list(self._walls.clip(self._layout.to_reported(self._free(vector), orient=False))[0])

    def _log_jacobian(self, vector: Float[Array, " free"]) -> Float[Array, ""]:
        layout, free = self._layout, self._free(vector)
        factor, positive = layout.factor(free), np.isin(layout.kinds[: len(layout.coefficients)], POSITIVE)
        logs = jnp.where(self._logged, jnp.log(jnp.where(self._logged, free, 1.0)), free)[: len(positive)]
        log_own, log_sd = jnp.log(jnp.diagonal(factor, layout.rank)), jnp.log((factor**2).sum(1)) / 2
        # In polar form, a row of `F` is a standard deviation and a direction; the directions give the rest.
        powers = 2 + layout.below.sum(0)[layout.rank :]
        in_covariance = powers @ (log_own - log_sd) + (1 - layout.below.sum(1)) @ log_sd
        in_walls = self._walls.clip(layout.to_reported(free, orient=False))[1]
        return logs @ positive + layout.reporting.log_jacobian(free) + in_covariance + in_walls

    def _log_prior(self, reported: Float[Array, " reported"]) -> Float[Array, ""]:
        coefficients = reported[: len(self._layout.coefficients)]
        total = sum((block.log_marginal(block.root @ coefficients) for block in self._shrunk), jnp.zeros(()))
        if self._prior is None:
            return total
        (lower, upper), bounded = self._prior.bounds, reported[: self._prior.bounds.shape[1]]
        total += self._prior.log_unshrunk(self._layout.standardise(reported))
        return jnp.where(((lower <= bounded) & (bounded <= upper)).all(), total, -jnp.inf)

    def _unconstrain(self, reported: Float[Array, " reported"]) -> Float[Array, " free"]:
        free = self._layout.from_reported(self._walls.unclip(reported))
        moved = jnp.where(self._logged, jnp.log(jnp.where(self._logged, free, 1.0)), free)
        return jnp.linalg.solve(self._scale, moved - self._centre)

    def _flatten(self, params: Nested) -> Float[Array, " reported"]:
        require_float64()
        return jnp.array(self._layout.flatten(params, "Start from the bound model's initial."), float)

    def _log_marginal(
        self, kernel: JointKernel, parameters: Parameters, batch: Batch
    ) -> Float[Array, " lane"]:
        return log_marginal(kernel, parameters, batch, self._time_rules, self._nodes)

    def _by_subject(
        self, of_chunk: Callable[..., Array], reported: Array, jumps: Array, stacks: list[Any]
    ) -> Float[Array, " subject"]:
        parameters = self._layout.parameters_from_reported(reported)
        allowed = self._layout.in_range(jax.lax.stop_gradient(reported))
        total = self._jumps.at_events(jumps, jnp.where(allowed, jnp.zeros(len(self.ids)), jnp.nan))

        def on_chunk(chunk: tuple[Any, Array, Array]) -> Array:
            (batch, moments), subject, sign = chunk
            batch = jax.tree.map(lambda data: _unless(~allowed, data), batch)
            return of_chunk(self._jumps.kernel(parameters, moments), parameters, batch, subject, sign)

        for stack in self._jumps.measure(jumps, stacks):
            # Recomputing in the reverse pass keeps memory to one batch's.
            total = total.at[stack[1]].add(jax.lax.map(jax.checkpoint(on_chunk), stack))
        return total

    def _given(self, reported: Array, jumps: Array, stacks: list[Any]) -> Float[Array, " subject"]:
        def of_chunk(
            kernel: JointKernel, parameters: Parameters, batch: Batch, _: Array, sign: Array
        ) -> Array:
            return sign * self._log_marginal(kernel, parameters, batch)

        return self._by_subject(of_chunk, reported, jumps, stacks)

    def _best_jumps(self, reported: Array, stacks: list[Any]) -> Float[Array, " jump"]:
        return self._jumps.solve(lambda jumps: self._given(reported, jumps, stacks).sum())

    def _marginal(self, reported: Array, stacks: list[Any]) -> Float[Array, " subject"]:
        return self._given(reported, self._best_jumps(reported, stacks), stacks)

    def _along_profile(self, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
        """The total is flat in the jumps at their best, so its slope needs none of theirs."""
        jumps, stacks = self._best_jumps(*primals), primals[1]
        return jax.jvp(lambda reported: self._given(reported, jumps, stacks).sum(), primals[:1], tangents[:1])

    def _joint(self, reported: Array, b: Array, stacks: list[Any]) -> Float[Array, ""]:
        has_divisors = any((sign < 0).any() for _, _, sign in self._stacks)

        def of_chunk(
            kernel: JointKernel, parameters: Parameters, batch: Batch, subject: Array, sign: Array
        ) -> Array:
            own = (sign > 0) * kernel.log_joint(parameters, batch, self._time_rules, b[subject].T)
            return own - (sign < 0) * self._log_marginal(kernel, parameters, batch) if has_divisors else own

        return self._by_subject(of_chunk, reported, self._best_jumps(reported, stacks), stacks).sum()


def _unless(unused: Bool[Array, ""], data: Float[Array, "*any subject"]) -> Float[Array, "*any subject"]:
    """The data, in a form that the compiler cannot take for a constant.

    Under the caller's `jit` the data are constants, and a column of ones becomes a broadcast. In JAX 0.10,
    XLA's CPU library fusions read past the end of a matrix product's operand that is broadcast along its
    last axis, and give wrong numbers. `fit` turns those fusions off; the caller's `jit` is out of reach.
    """
    return jnp.where(unused, jnp.arange(data.shape[-1]), data)
