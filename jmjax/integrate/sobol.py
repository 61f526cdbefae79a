"""Importance sampling at Sobol points, for more dimensions than a grid can cover, or on a lattice.

Each axis has its own distribution: nearly logistic, so that its tails cover a sparse marker's posterior, and
as wide and as skewed as the subject's integrand is along it. Each subject has its own random shift of the
points. So no subject's integral is biased, and their errors are independent.
"""

from __future__ import annotations

import functools
import math
from typing import TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, UInt32

from jmjax.integrate.directions import directions, lattice_directions
from jmjax.integrate.node_sum import Summand, node_sum
from jmjax.kernels.arrays import Array, cholesky, identity
from jmjax.kernels.special import is_single
from jmjax.kernels.terms import Term
from jmjax.runtime.fusing import in_one_piece

BITS = 18
# Half of Sobol's points in a block mirror the others. A lattice does better with twice as many of its own.
BLOCK = 8
# Tukey's lambda is 2**-ROOTS. At 0 it is the logistic, but square roots are far quicker than logarithms.
ROOTS = 5
# The integrand is probed this many standard deviations to either side of the mode.
PROBE = 2.0
MOST_SKEW = 0.75
# For a curve's posterior, which can have a cliff beside its mode and a long tail on the other side.
PILOT_ROUNDS, PILOT_BLOCKS, PILOT_WIDTH, TEMPERING, STRETCH = 3, 12, 0.85, 0.7, 0.04
# A lattice's points cover this many times the volume that Sobol's do.
LATTICE_VOLUME = 4.0
# But none counts that is this many of the prior's standard deviations further out than their centre is.
REACH = 8.0

Weighted: TypeAlias = tuple[Float[Array, "node u subject"], Float[Array, "node subject"]]


class Points(eqx.Module):
    """The start of a sequence, which the kernel generates as it goes."""

    directions: UInt32[Array, "bit u"]
    # How many blocks are in use, as data. Or else `fixed_blocks`: a loop that JAX can reverse twice.
    blocks: Int[Array, ""] | None
    fixed_blocks: int | None = eqx.field(static=True)
    # Whether each axis is fitted to the subject. That counts as a constant, so the gradient is then an
    # estimate of the integral's, instead of the derivative of the rule's own value.
    skewed: bool = eqx.field(static=True)
    # Spread so widely that their weights vanish at the edges of the unit cube, points meet a smooth and
    # periodic integrand. In a few dimensions, a lattice's error then falls much faster than Sobol's.
    lattice: bool = eqx.field(static=True)
    # Sampling error puts a kink where a covariance turns singular. This share of each variance, added,
    # rounds it off; it shrinks with the number of points, so refinement sees its effect too.
    ridge: Float[Array, ""]

    @classmethod
    def of(cls, method: str, dimension: int, count: int, padded: bool) -> "Points":
        lattice = method == "lattice"
        numbers = lattice_directions(dimension, BITS + 1) if lattice else directions(dimension, BITS)
        blocks, fixed = (np.array(count // BLOCK, np.int32), None) if padded else (None, count // BLOCK)
        ridge = np.array(0.1 / (count**2 if lattice else count))
        return cls(numbers, blocks, fixed, method != "sobol", lattice, ridge)

    def draw(
        self, block: Array, shifts: UInt32[Array, "u subject"], skew: Float[Array, "u subject"] | float = 0.0
    ) -> Weighted:
        size = BLOCK if self.lattice else BLOCK // 2
        index = jnp.asarray(block, np.uint32) * size + np.arange(size, dtype=np.uint32)
        bits = index[:, None] >> np.arange(len(self.directions), dtype=np.uint32) & 1
        add = jnp.add if self.lattice else jnp.bitwise_xor
        points = add(
            add.reduce(bits[..., None] * self.directions, axis=1, dtype=np.uint32)[..., None], shifts
        )
        # Only signed integers convert quickly.
        # In float32, more bits would round some points to 1.
        kept = 23 if is_single(self.ridge) else 31
        uniform = ((points >> 32 - kept).astype(np.int32).astype(float) + 0.5) / 2.0**kept
        # A piece of its own, or XLA would work it out again for each row that reads it.
        return in_one_piece(functools.partial(_draw, self.lattice))(uniform, skew)

    def widened(self, x: Float[Array, "node u subject"], weights: Float[Array, "node subject"]) -> Weighted:
        if not self.lattice:
            return x, weights
        return x * LATTICE_VOLUME ** (1 / x.shape[1]), weights * LATTICE_VOLUME


def _shifts(serial: Float[Array, " subject"], dimension: int) -> UInt32[Array, "u subject"]:
    """A hash of each subject and axis, by MurmurHash3's finaliser. `jax.random` is slow to compile."""
    state = serial.astype(np.uint32) * dimension + np.arange(1, dimension + 1, dtype=np.uint32)[:, None]
    for multiplier in (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35):
        state *= np.uint32(multiplier)
        state ^= state >> 15
    return state


def _draw(
    lattice: bool, uniform: Float[Array, "drawn u subject"], skew: Float[Array, "u subject"] | float
) -> Weighted:
    """Points of a generalised lambda distribution, and the inverse of its density at them."""
    power, dimension = 0.5**ROOTS, uniform.shape[1]
    # A skewed posterior is wider than its axes show. But widening costs more with each further dimension.
    width = (1 + 0.55 / max(dimension, 4) ** 0.5) * math.sqrt(2 * math.pi) / 4 / 0.5**power
    below = jnp.stack([uniform, 1 - uniform])
    root = functools.reduce(lambda x, _: jnp.sqrt(x), range(ROOTS), below)
    tail, slope = (root - 0.5**power) * (width / power), root / below * (width / math.sqrt(2 * math.pi))
    sides = slice(1 if lattice else 2)
    x = ((1 - skew) * tail - (1 + skew) * tail[::-1])[sides].reshape(-1, *uniform.shape[1:])
    slopes = ((1 - skew) * slope + (1 + skew) * slope[::-1])[sides].reshape(x.shape)
    return x, math.prod(slopes[:, k] for k in range(dimension))


@in_one_piece
def _stretched(
    x: Float[Array, "node u subject"], weights: Float[Array, "node subject"], stretch: Array
) -> Weighted:
    """Heavier tails in every direction."""
    gain = stretch * (x**2).sum(1)
    return x * (1 + gain[:, None]), weights * (1 + gain) ** (x.shape[1] - 1) * (1 + 3 * gain)


@in_one_piece
def _within_reach(
    x: Float[Array, "node u subject"], weights: Float[Array, "node subject"], prior: Term
) -> Weighted:
    """Further out a curve may overflow, and even at a point with no weight that makes the gradient NaN."""
    distance, of_centre = (jnp.sqrt(-2 * prior.log_density(at)) for at in (x, prior.zero))
    near = distance < of_centre + REACH
    return x * near[:, None], weights * near


# A loop that had the power in it would not vectorise.
_tempered = in_one_piece(lambda weights: weights**TEMPERING)


class _AtPoints(Summand):
    points: Points
    shifts: UInt32[Array, "u subject"]

    @property
    def blocks(self) -> Array:
        return self.points.fixed_blocks or self.points.blocks


class _Weights(_AtPoints):
    peak: Float[Array, " subject"]
    skew: Float[Array, "u subject"] | float
    terms: tuple[Term, ...]
    stretch: Float[Array, " subject"] | None

    def __call__(self, block: Array) -> Float[Array, " subject"]:
        x, weights = self.points.draw(block, self.shifts, self.skew)
        if self.stretch is not None:
            x, weights = _stretched(x, weights, self.stretch)
        x, weights = self.points.widened(x, weights)
        if self.points.lattice:
            x, weights = _within_reach(x, weights, jax.lax.stop_gradient(self.terms[0]))
        return (weights * jnp.exp(sum((term.log_density(x) for term in self.terms), -self.peak))).sum(0)


class _NormalWeights(_AtPoints):
    def __call__(self, block: Array) -> Float[Array, " subject"]:
        x, weights = self.points.widened(*self.points.draw(block, self.shifts))
        return (weights * jnp.exp(-(x**2).sum(1) / 2)).sum(0)


def probe(
    terms: tuple[Term, ...], peak: Float[Array, " subject"]
) -> tuple[Float[Array, "u subject"], Float[Array, "u subject"]]:
    """Each axis's width and skew, from how far the integrand falls to either side of its peak at zero."""
    axes = PROBE * identity(len(terms[0].zero))
    falls = peak - sum(term.log_density(np.concatenate([axes, -axes])) for term in terms)
    above, below = jnp.split(jnp.clip(2 * falls / PROBE**2, 1 / 16, 16) ** -0.5, 2)
    return (above + below) / 2, MOST_SKEW * jnp.tanh(1.8 * (above - below) / (above + below))


def pilot(
    terms: tuple[Term, ...],
    peak: Float[Array, " subject"],
    points: Points,
    serial: Float[Array, " subject"],
) -> tuple[Float[Array, "u subject"], Float[Array, "u u subject"]]:
    """Roughly, the integrand's mean and a lower root of its covariance, from a few rounds of sampling."""
    zero = terms[0].zero
    shifts, unit = _shifts(serial.astype(np.uint32) + 2**26, len(zero)), identity(len(zero)) + 0 * zero

    def improve(count: Array, before: tuple[Array, Array]) -> tuple[Array, Array]:
        def add(block: Array, sums: Array) -> Array:
            x, weights = _stretched(*points.draw(count * PILOT_BLOCKS + block, shifts), 3 * STRETCH)
            x = before[0] + (before[1] * x[:, None]).sum(2)
            # Tempered, so that no one point decides.
            share = jnp.exp(TEMPERING * sum((term.log_density(x) for term in terms), -peak))
            weights = _tempered(weights) * share
            x = jnp.concatenate([x, jnp.ones_like(x[:, :1])], 1)
            return sums + (weights[:, None, None] * x[:, None] * x[:, :, None]).sum(0)

        sums = jax.lax.fori_loop(
            0, PILOT_BLOCKS, add, jnp.zeros((len(zero) + 1,) * 2 + peak.shape, peak.dtype)
        )
        moments = sums / (sums[-1, -1] + jnp.finfo(peak.dtype).tiny)
        mean = moments[-1, :-1]
        return mean, cholesky(moments[:-1, :-1] - mean * mean[:, None] + unit / 5)[0]

    mean, root = in_one_piece(lambda: jax.lax.fori_loop(0, PILOT_ROUNDS, improve, (zero, unit)))()
    return mean, PILOT_WIDTH * root


def sampled_mean(
    terms: tuple[Term, ...],
    peak: Float[Array, " subject"],
    skew: Float[Array, "u subject"] | float,
    points: Points,
    serial: Float[Array, " subject"],
    stretch: Float[Array, " subject"] | None = None,
) -> Float[Array, " subject"]:
    """The integral of `exp(terms - peak)` over that of a normal by the same points, so errors cancel.

    The first of the terms is the prior.
    """
    shifts = _shifts(serial, len(terms[0].zero))
    total = node_sum(_Weights(points, shifts, peak, skew, terms, stretch), peak)
    return total / node_sum(_NormalWeights(points, shifts), peak)
