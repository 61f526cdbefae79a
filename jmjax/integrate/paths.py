"""Roughly, the moments of a subject's random effects over all paths of their latent states.

A switching filter keeps one normal for each present state, with the moments of those that lead to it (Kim
1994). Each visit moves them by Laplace's approximation.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Float

from jmjax.integrate.mode import expand, find_mode
from jmjax.kernels.arrays import Array, cholesky, diagonal, identity, matmul, matvec, transpose
from jmjax.kernels.chain import transitions
from jmjax.kernels.over_states import Measurements, Staying
from jmjax.kernels.special import at_least
from jmjax.kernels.terms import CoupledTerm, Term

# An unlikely mode still needs nodes, so normals are merged by their chances to this power.
TEMPERING = 0.7


class Normals(NamedTuple):
    log_weight: Float[Array, "*normal subject"]
    mean: Float[Array, "*normal u subject"]
    covariance: Float[Array, "*normal u u subject"]
    # That of any one path.
    curvature: Float[Array, "*normal u u subject"]

    def merged(self) -> "Normals":
        shares = jax.nn.softmax(TEMPERING * self.log_weight, 0)[:, None]
        apart = self.mean - (mean := (shares * self.mean).sum(0))
        squares = self.covariance + apart[:, None] * apart[:, :, None], self.curvature
        return Normals(
            jax.nn.logsumexp(self.log_weight, 0), mean, *((shares[:, None] * x).sum(0) for x in squares)
        )

    def given(self, terms: tuple[Term, ...]) -> "Normals":
        root, whiten = cholesky(self.covariance)
        terms = tuple(term.substitute(self.mean, root) for term in terms)
        peak, _, curvature = expand(terms, mode := find_mode(terms))
        # A density that curves upwards is taken to say nothing of the spread.
        added = (curvature - identity(len(mode))) * (diagonal(curvature).mean(0) > 1)
        narrowing = cholesky(added + identity(len(mode)))[1]
        after = matmul(narrowing, transpose(root))
        return Normals(
            self.log_weight + peak + jnp.log(diagonal(narrowing)).sum(0),
            self.mean + matvec(root, mode),
            matmul(transpose(after), after),
            self.curvature + matmul(transpose(whiten), matmul(added, whiten)),
        )


def over_paths(
    staying: Staying, mean: Float[Array, "u subject"], spread: Float[Array, "u u subject"]
) -> Normals:
    """Of the standard normal `w`, where `u = mean + spread @ w`."""
    log_moves = jnp.log(at_least(transitions(staying.rates, staying.lengths), 1e-30))

    def standard(terms: tuple[Term, ...]) -> tuple[Term, ...]:
        return tuple(term.substitute(mean, spread) for term in terms)

    def arriving(
        before: Normals, piece: Array, log_moves: Float[Array, "state subject"], measured: Measurements
    ) -> Normals:
        seen = standard((CoupledTerm(measured.at_piece(piece)),))
        moved = before._replace(log_weight=before.log_weight + log_moves)
        return jax.vmap(Normals.given, (0, None))(moved, seen).merged()

    def step(piece: Array, before: Normals) -> Normals:
        return jax.vmap(partial(arriving, before, piece), (1, 0))(log_moves[:, :, piece], staying.measured)

    zeros = jnp.zeros((len(staying.first), *mean.shape), mean.dtype)
    unit = identity(len(mean)) + zeros[:, None]
    first = Normals(jnp.log(at_least(staying.first, 1e-30)), zeros, unit, unit)
    whole = jax.lax.fori_loop(0, len(staying.lengths), step, first).merged()
    if not staying.hazards:
        return whole
    # What any path's hazards say lies between what each state's would.
    each = jax.vmap(lambda terms: whole.given(standard(terms)))(staying.hazards)
    return each._replace(log_weight=0 * staying.first).merged()
