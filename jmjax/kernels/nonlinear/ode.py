"""A curve that solves an ordinary differential equation, through Diffrax."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jmjax.errors import ModelError
from jmjax.kernels.arrays import Array
from jmjax.kernels.special import is_single

TOLERANCE, MAX_STEPS = 1e-8, 1024
# The value where the solver gives up, as at a distant node. No measurement is near it.
UNSOLVED = 1e30
SINGLE_TOLERANCE, SINGLE_UNSOLVED = 1e-6, 1e12


@dataclass(frozen=True)
class ODE:
    """Once registered, a curve calls it as `name(time, *parameters)`.

    Args:
        vector_field: `(t, state, *parameters)`, giving the state's rate of change.
        initial: `(*parameters)`, giving the state at time 0: a number, a list or an array.
        output: `(state, *parameters)`, giving the curve. By default it is the state's first entry.
        solver: one of Diffrax's with an error estimate. The default is `Tsit5()`.
    """

    vector_field: Callable[..., Any]
    initial: Callable[..., Any]
    _: KW_ONLY
    output: Callable[..., Any] | None = None
    solver: Any = None

    def __post_init__(self) -> None:
        if not all(map(callable, (self.vector_field, self.initial, self.output or callable))):
            raise ModelError(
                "jm.ODE takes functions: vector_field(t, state, *parameters), initial(*parameters)."
            )
        if importlib.util.find_spec("diffrax") is None:
            raise ModelError("jm.ODE needs Diffrax. Install it with pip install 'jmjax[ode]'.")

    def __call__(self, time: Array, *parameters: Array) -> Array:
        # Traced once, however often a kernel calls it.
        return _through_partials(self._solve)(time, *parameters)

    def _solve(self, time: Array, *parameters: Array) -> Array:
        import diffrax

        first = 1.0 * jnp.asarray(self.initial(*parameters))

        def in_shares(share: Array, state: Array, _: None) -> Array:
            """Time runs from 0 to 1, which makes the end an ordinary parameter, and its unit immaterial."""
            return time * jnp.asarray(self.vector_field(share * time, state, *parameters))

        tolerance, unsolved = (
            (SINGLE_TOLERANCE, SINGLE_UNSOLVED) if is_single(time) else (TOLERANCE, UNSOLVED)
        )
        size = jax.lax.stop_gradient(abs(first).max())
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(in_shares),
            self.solver or diffrax.Tsit5(),
            0.0,
            1.0,
            0.1,
            first,
            stepsize_controller=diffrax.PIDController(
                tolerance, 1e-4 * tolerance * jnp.where(size > 0, size, 1)
            ),
            adjoint=diffrax.ForwardMode(),
            max_steps=MAX_STEPS,
            throw=False,
        )
        state = solution.ys[0]
        value = self.output(state, *parameters) if self.output else state.ravel()[0]
        return jnp.where(solution.result == diffrax.RESULTS.successful, value, unsolved)


@functools.lru_cache(maxsize=256)
def _through_partials(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of numbers whose derivatives, of any order and in either mode, are all taken forwards.

    An adaptive solver's loop cannot be reversed, but a sum of partial derivatives times tangents can.
    """
    wrapped = jax.custom_jvp(jax.jit(function))

    @functools.partial(wrapped.defjvp, symbolic_zeros=True)
    def _(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Any, Any]:
        moving = tuple(k for k, change in enumerate(tangents) if not isinstance(change, SymbolicZero))
        value, partials = _with_partials(function, moving)(*primals)
        changes = jnp.stack([tangents[k] for k in moving])
        return value, jax.tree.map(lambda partial: (partial * changes).sum(-1), partials)

    return wrapped


@functools.lru_cache(maxsize=256)
def _with_partials(function: Callable[..., Any], moving: tuple[int, ...]) -> Callable[..., Any]:
    def both(*arguments: Array) -> tuple[Any, Any]:
        def of_moving(values: Array) -> tuple[Any, Any]:
            moved = dict(zip(moving, values, strict=True))
            return (function(*(moved.get(k, held) for k, held in enumerate(arguments))),) * 2

        partials, value = jax.jacfwd(of_moving, has_aux=True)(jnp.stack([arguments[k] for k in moving]))
        return value, jax.tree.map(lambda partial: jnp.where(jnp.isfinite(partial), partial, 0.0), partials)

    return _through_partials(both)
