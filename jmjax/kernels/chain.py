"""A Markov chain of latent states in continuous time, and the forward algorithm over it."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jmjax.kernels.arrays import Array, HostModule, namespace
from jmjax.kernels.mixture import Mixture
from jmjax.kernels.special import finite_exp, slight

# A matrix exponential is so many terms of its series, squared so many times.
SERIES, SQUARINGS = 6, 5


class Chain(HostModule):
    """Its integers are positions among the whole model's coefficients. One past the last stands for zero.

    `rows` hold each subject's columns of `membership=`, then those of `switching=`.
    """

    # Each state's own coefficients, and its odds at the origin.
    mixture: Mixture
    rates: Int[Array, "state state column"]
    # Each state's log hazard ratio against the first.
    ratios: Int[Array, "state event"]

    @property
    def states(self) -> int:
        return len(self.rates)

    def own(self, coefficients: Float[Array, "*draw coefficient"]) -> Float[Array, "*draw state own"]:
        """The ordinary model's coefficients in each state."""
        return coefficients[..., self.mixture.coefficients]

    def first(
        self, coefficients: Float[Array, " coefficient"], rows: Float[Array, "row subject"]
    ) -> Float[Array, "state subject"]:
        return namespace(coefficients).exp(self.mixture.log_shares(coefficients, rows))

    def switching(
        self, coefficients: Float[Array, " coefficient"], rows: Float[Array, "row subject"]
    ) -> Float[Array, "state state subject"]:
        """The rate from each state to each other."""
        slopes = namespace(coefficients).append(coefficients, 0.0)[self.rates]
        logs = (slopes[..., None] * rows[-slopes.shape[-1] :]).sum(2)
        return finite_exp(logs) * (1 - np.eye(self.states))[..., None]

    def log_ratios(self, coefficients: Float[Array, " coefficient"]) -> Float[Array, "state event"]:
        """They average to zero, so that a baseline does not depend on the order of the states."""
        ratios = namespace(coefficients).append(coefficients, 0.0)[self.ratios]
        return ratios - ratios.mean(0)


def product(left: Float[Array, "i k *any"], right: Float[Array, "k j *any"]) -> Float[Array, "i j *any"]:
    return sum(left[:, k, None] * right[k] for k in range(len(right)))


def in_lanes(
    by_state: Float[Array, "state *any subject"], by_fate: Float[Array, "fate #subject"]
) -> Float[Array, "*any fate*state*subject"]:
    """Their products, with each fate and state of a subject taken for another subject."""
    values = jnp.moveaxis(by_state, 0, -2)[..., None, :, :] * by_fate[:, None]
    return values.reshape(*values.shape[:-3], -1)


def switched(
    mass: Float[Array, "*any fate*state*subject"], moves: Float[Array, "state state subject"]
) -> Float[Array, "*any fate*state*subject"]:
    apart = mass.reshape(*mass.shape[:-1], -1, len(moves), 1, moves.shape[-1])
    return (apart * moves).sum(-3).reshape(mass.shape)


def transitions(
    rates: Float[Array, "state state subject"], gaps: Float[Array, "*gap subject"]
) -> Float[Array, "state state *gap subject"]:
    """The chance of each state after each gap, by uniformisation: at any rates, its rows are chances."""
    count, spare = len(rates), (1,) * (gaps.ndim - 1)
    rates, unit = rates.reshape(count, count, *spare, -1), np.eye(count).reshape(count, count, *spare, 1)
    total = rates.sum((0, 1)) + slight(1e-100, rates)
    step = rates / total + unit * (1 - rates.sum(1, keepdims=True) / total)
    if count == 2:
        # Both rows of a step are then the stationary distribution.
        return unit - jnp.expm1(-total * gaps) * (step - unit)
    steps = jnp.minimum(total * gaps / 2**SQUARINGS, 1e4)
    power, weight, found = unit, jnp.ones(()), unit
    for k in range(1, SERIES + 1):
        power, weight = product(power, step), weight * steps / k
        found = found + weight * power
    found = found / found.sum(1, keepdims=True)
    return jax.lax.scan(lambda matrix, _: (product(matrix, matrix), None), found, length=SQUARINGS)[0]


def log_forward(
    first: Float[Array, "state subject"],
    passages: Float[Array, "state state piece subject"],
    log_seen: Float[Array, "state piece subject"],
) -> Float[Array, " subject"]:
    """The log of the sum over all paths. `log_seen` is of what is observed at each piece's end."""
    most = jax.lax.stop_gradient(log_seen.max(0))
    weighted = passages * jnp.exp(log_seen - most) + slight(1e-150, log_seen)

    def step(chances: Array, passage: Array) -> tuple[Array, Array]:
        after = product(chances[None], passage)[0]
        # Any scale gives the same sum, so it counts as a constant.
        scale = jax.lax.stop_gradient(after.sum(0))
        return after / scale, scale

    last, scales = jax.lax.scan(step, first, jnp.moveaxis(weighted, 2, 0))
    return jnp.log(last.sum(0)) + (most + jnp.log(scales)).sum(0)
