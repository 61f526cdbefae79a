"""Cox baselines profiled out inside JAX, for a bound model.

Breslow's steps, with Anderson's acceleration, find the jumps that maximise the likelihood. Their derivatives
of any order come from the implicit function theorem.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.sparse.linalg import cg
from jaxtyping import Float

from jmjax.data.batches import Chunk
from jmjax.data.design import Dataset
from jmjax.errors import ModelError
from jmjax.infer.risk_sets import RiskSets, cox_events, with_moments, without_jumps
from jmjax.kernels.arrays import Array
from jmjax.kernels.joint import JointKernel, Parameters

# In standard errors: what is aimed for, and what rounding may leave.
TOLERANCE, ACCEPTED = 1e-9, 1e-5
MAX_STEPS, MEMORY = 300, 8

# The log of each jump, times the root of its events.
Jumps = Float[Array, " jump"]


class BoundJumps:
    """A stack's batches come paired with their cells, which `measure` turns into moments."""

    def __init__(self, dataset: Dataset, kernel: JointKernel, chunks: list[Chunk], slots: Any) -> None:
        self.events, self._slots = cox_events(dataset), slots
        if self.events and (
            dataset.unseen or any(dataset.events[k].design.spec.is_interval for k in self.events)
        ):
            raise ModelError(
                "bind() cannot profile a cox baseline out where a time is only known to an Interval(). "
                "Use fit(), or baseline='pspline'."
            )
        self._sets = [RiskSets(dataset, k, kernel.hazards[k], chunks) for k in self.events]
        self._kernel = without_jumps(kernel, self.events)
        paired: list[Any] = [(c.batch, [own.cells_of(k) for own in self._sets]) for k, c in enumerate(chunks)]
        self.stacks = Chunk.stacks([replace(c, batch=pair) for c, pair in zip(chunks, paired, strict=True)])
        self._subject = np.concatenate([chunk.subject for chunk in chunks])
        self._roots = np.sqrt(np.concatenate([[], *(own.events for own in self._sets)]))
        self.start = self._roots * np.concatenate([[], *(own.start for own in self._sets)])

    def _logs(self, jumps: Jumps) -> list[Float[Array, " own"]]:
        return jnp.split(jumps / self._roots, np.cumsum([len(own.events) for own in self._sets]))[:-1]

    def measure(self, jumps: Jumps, stacks: list[Any]) -> list[Any]:
        each = zip(self._sets, self._logs(jumps), self.events, strict=True)
        tables = [own.running_sums(logs, self._slots[k]) for own, logs, k in each]

        def moments(sums: Array, first: Array, last: Array) -> Float[Array, "chunk moment piece lane"]:
            return jnp.moveaxis(jnp.where(last > first, sums[:, last] - sums[:, first], 0.0), 0, 1)

        return [
            ((batch, [moments(sums, *own) for sums, own in zip(tables, cells, strict=True)]), *rest)
            for (batch, cells), *rest in stacks
        ]

    def kernel(self, parameters: Parameters, moments: list[Array]) -> JointKernel:
        levels = [own.level(parameters.coefficients) for own in self._sets]
        return with_moments(self._kernel, self.events, levels, moments)

    def at_events(self, jumps: Jumps, total: Float[Array, " subject"]) -> Float[Array, " subject"]:
        """With each event's own jump, which the kernel leaves out."""
        for own, logs in zip(self._sets, self._logs(jumps), strict=True):
            total = total.at[self._subject[own.lane]].add(logs[own.jump])
        return total

    def solve(self, log_likelihood: Callable[[Jumps], Float[Array, ""]]) -> Jumps:
        """NaN if they do not settle."""
        if not self.events:
            return self.start

        def conjugate(hessian: Callable[[Jumps], Jumps], right: Jumps) -> Jumps:
            return cg(lambda x: -hessian(x), -right, tol=TOLERANCE, maxiter=MAX_STEPS)[0]

        linear_solve = functools.partial(jax.lax.custom_linear_solve, solve=conjugate, symmetric=True)
        return jax.lax.custom_root(jax.grad(log_likelihood), self.start, self._settle, linear_solve)

    def _settle(self, score: Callable[[Jumps], Jumps], start: Jumps) -> Jumps:
        def improve(state: tuple[Array, ...]) -> tuple[Array, ...]:
            jumps, targets, steps, error, count = state
            # Where few have entered, the divisors can take all of the exposure for a while.
            step = -self._roots * jnp.log(jnp.maximum(1 - score(jumps) / self._roots, 1e-3))
            target, size = jumps + step, jnp.linalg.norm(step)
            # Far from the fixed point, or after a setback, the earlier steps would mislead.
            trusted = (count > 0) & (abs(step / self._roots).max() < 0.5) & (size < 2 * error)
            targets, steps = jnp.where(trusted, targets, target), jnp.where(trusted, steps, step)
            mixed = target - jnp.linalg.lstsq((steps - step).T, step, rcond=1e-10)[0] @ (targets - target)
            targets, steps = jnp.vstack([target, targets[:-1]]), jnp.vstack([step, steps[:-1]])
            return mixed, targets, steps, size, count + 1

        none = jnp.zeros((MEMORY, len(start)))
        jumps, _, _, error, _ = jax.lax.while_loop(
            lambda state: (state[3] > TOLERANCE) & (state[4] < MAX_STEPS),
            improve,
            (start, none, none, jnp.inf, 0),
        )
        return jnp.where(error < ACCEPTED, jumps, jnp.nan)
