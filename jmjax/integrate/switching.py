"""Integrating over the random effects of a subject with latent states.

A high level may be a high state or a high random effect, so the integrand can have a mode for each state.
Nodes about any one mode would miss the others. In one dimension, these span the modes that it would have if
the subject never switched, between which the true ones lie. In more, a switch can pass for a slope or a bend,
so the paths are weighed by `integrate.paths`.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jmjax.integrate.mode import expand, find_mode
from jmjax.integrate.paths import over_paths
from jmjax.kernels.arrays import Array, cholesky, diagonal, identity, matmul, transpose
from jmjax.kernels.eigen import eigh
from jmjax.kernels.over_states import Staying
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
    # Or points as far apart as they are.
    modes: Float[Array, "mode u subject"]

    @classmethod
    def of(
        cls,
        staying: Staying,
        mean: Float[Array, "u subject"],
        spread: Float[Array, "u u subject"],
        sampled: bool,
    ) -> "Span":
        """In the standard normal `w`, where `u = mean + spread @ w`. `sampled` points reach less far."""

        def of_state(given: tuple[Term, ...]) -> tuple[Array, Array]:
            terms = tuple(term.substitute(mean, spread) for term in given)
            mode = find_mode(terms)
            return mode, expand(terms, mode)[2]

        # Nodes may be anywhere, and following them would take several times as long to compile.
        staying, mean, spread = jax.lax.stop_gradient((staying, mean, spread))
        if len(mean) == 1:
            modes, curvatures = jax.vmap(of_state)((*staying.markers, *staying.hazards))
            centre, root = modes.mean(0), curvatures.mean(0) ** -0.5
            between, log_volume = modes.var(0) / root[0] ** 2, jnp.log(root[0, 0])
        else:
            _, centre, covariance, curvature = over_paths(staying, mean, spread)
            (factor, whiten), unit = cholesky(curvature), identity(len(mean))
            apart = matmul(transpose(factor), matmul(covariance, factor)) - unit
            axes = eigh(apart + TIE_BREAK * (unit - matmul(whiten, transpose(whiten))))[1][:, ::-1]
            root, between = matmul(transpose(whiten), axes), (axes * matmul(apart, axes)).sum(0).clip(0)
            ends = 2 * root[:, 0] * between[0] ** 0.5
            modes, log_volume = jnp.stack([centre - ends, centre + ends]), jnp.log(diagonal(whiten)).sum(0)
            if sampled:
                # Axes can swap or flip as the parameters move, and sampled points would jump with them.
                root = cholesky(covariance)[0]
                return cls(centre, root, jnp.log(diagonal(root)).sum(0), modes)
        widths = (1 + between) ** 0.5 if sampled else (1 + between / REACH) ** 0.25
        return cls(centre, root * widths, log_volume + jnp.log(widths).sum(0), modes)

    def level(self, terms: tuple[Term, ...], steps: int) -> Float[Array, " subject"]:
        """The log of the integrand's sum over so many steps to each mode: about its height, as a constant."""
        terms, centre, modes = jax.lax.stop_gradient((terms, self.centre, self.modes))
        shares = (np.arange(steps) + 0.5)[:, None, None, None] / steps
        points = (centre + shares * (modes - centre)).reshape(-1, *centre.shape)
        logs = (term.log_density(points) for term in terms)
        return jax.nn.logsumexp(functools.reduce(jnp.add, logs, -(points**2).sum(1) / 2), 0)
