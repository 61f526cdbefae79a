"""Integrating over the random effects of a subject with latent states.

A high level may be a high state or a high random effect, so the integrand can have a mode for each state.
Nodes about any one mode would miss the others. These span the modes that it would have if the subject never
switched, between which the true ones lie.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jmjax.integrate.mode import expand, find_mode
from jmjax.kernels.arrays import Array, cholesky, diagonal, identity, matmul, transpose
from jmjax.kernels.eigen import eigh
from jmjax.kernels.terms import Term

# Among axes along which the modes agree, the most informed come first.
TIE_BREAK = 0.01
# Gauss-Hermite nodes reach far by themselves, so their variance grows only as the modes' distance does.
REACH = 5.0


class Span(NamedTuple):
    centre: Float[Array, "u subject"]
    # Its first column is the axis along which the modes differ most.
    root: Float[Array, "u u subject"]
    log_volume: Float[Array, " subject"]
    modes: Float[Array, "state u subject"]

    @classmethod
    def of(
        cls,
        staying: tuple[Term, ...],
        mean: Float[Array, "u subject"],
        spread: Float[Array, "u u subject"],
        sampled: bool,
    ) -> "Span":
        """In the standard normal `w`, where `u = mean + spread @ w`. `sampled` points reach less far."""

        def of_state(given: tuple[Term, ...]) -> tuple[Array, Array]:
            terms = tuple(term.substitute(mean, spread) for term in given)
            mode = find_mode(terms)
            return mode, expand(terms, mode)[2]

        modes, curvatures = jax.vmap(of_state)(staying)
        centre, (factor, whiten) = modes.mean(0), cholesky(curvatures.mean(0))
        apart, root = matmul(modes - centre, factor), transpose(whiten)
        if len(centre) > 1:
            order = matmul(transpose(apart), apart) + TIE_BREAK * (
                identity(len(centre)) - matmul(whiten, root)
            )
            # Any turn gives the same integral, so it counts as a constant.
            axes = eigh(jax.lax.stop_gradient(order))[1][:, ::-1]
            apart, root = matmul(apart, axes), matmul(root, axes)
        between = (apart**2).mean(0)
        widths = (1 + between) ** 0.5 if sampled else (1 + between / REACH) ** 0.25
        return cls(centre, root * widths, jnp.log(diagonal(whiten) * widths).sum(0), modes)

    def level(self, terms: tuple[Term, ...], steps: int) -> Float[Array, " subject"]:
        """The log of the integrand's sum over so many steps to each mode: about its height, as a constant."""
        terms, centre, modes = jax.lax.stop_gradient((terms, self.centre, self.modes))
        shares = (np.arange(steps) + 0.5)[:, None, None, None] / steps
        points = (centre + shares * (modes - centre)).reshape(-1, *centre.shape)
        logs = (term.log_density(points) for term in terms)
        return jax.nn.logsumexp(functools.reduce(jnp.add, logs, -(points**2).sum(1) / 2), 0)
