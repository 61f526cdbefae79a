"""An integral in slices across its first axis, along which a positive stable frailty can give two modes.

One is broad, where the frailty is ordinary. The other is as narrow as the subject has many events. Nodes that
are even in the inverse sinh of the distance from that one suit both.
"""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Float

from jmjax.integrate.mode import climb, expand
from jmjax.integrate.node_sum import Summand, node_sum
from jmjax.integrate.rules import Slices
from jmjax.kernels.arrays import Array, identity, sweep
from jmjax.kernels.terms import Term

# In the prior's standard deviations: where the search for the upper mode starts, and how far nodes reach.
ABOVE, REACH = 3.5, 6.5
# The frailty's own bend needs nodes as close as a mode of this width does.
WIDEST = 0.7
# Above the mode, they stop within this many of its widths.
WIDTHS = 12.0


class _Slice(Summand):
    terms: tuple[Term, ...]
    slices: Slices
    peak: Float[Array, " subject"]
    centre: Float[Array, " subject"]
    width: Float[Array, " subject"]
    ends: Float[Array, "2 subject"]
    over_rest: Partial

    @property
    def blocks(self) -> Array:
        return self.slices.fixed_count or self.slices.count

    def __call__(self, block: Array) -> Float[Array, " subject"]:
        step, zero = (self.ends[1] - self.ends[0]) / self.blocks, self.terms[0].zero
        even, axes = self.ends[0] + (block + 0.5) * step, identity(len(zero)) + zero
        # `sinh` and `cosh` themselves do not vectorise.
        rising, falling = self.width / 2 * jnp.exp(even), self.width / 2 * jnp.exp(-even)
        first = self.centre + rising - falling
        if len(zero) == 1:
            given = sum(term.log_density(first[None]) for term in self.terms)
        else:
            given = self.over_rest((*(t.substitute(axes[:, 0] * first, axes[:, 1:]) for t in self.terms),))
        weight = (rising + falling) * step / math.sqrt(2 * math.pi)
        return weight * jnp.exp(given - first**2 / 2 - self.peak)


def in_slices(terms: tuple[Term, ...], slices: Slices, over_rest: Partial) -> Float[Array, " subject"]:
    """The log of the terms' mean over a standard normal. `over_rest` gives it in the other dimensions."""
    held = jax.lax.stop_gradient(terms)
    mode = climb(held, held[0].zero.at[0].set(ABOVE))
    peak, _, curvature = expand(held, mode)
    centre, width = mode[0], jnp.minimum(jnp.sqrt(sweep(curvature)[0][0, 0]), WIDEST)
    ends = jnp.stack([-jnp.maximum(centre, 0) - REACH, jnp.minimum(WIDTHS * width, REACH)])
    summand = _Slice(terms, slices, peak, centre, width, jnp.arcsinh(ends / width), over_rest)
    return peak + jnp.log(node_sum(summand, peak))
