"""The likelihood given each subject's standardised effects `z`, which a sampler moves.

The numerical terms are frozen as a Gaussian factor on `u`, at the posterior's mode. At any parameters that
gives a mean and a spread for `u` in closed form, and `z` is what is left. Only the change of variables
is approximate: the density is exact.
"""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jmjax.integrate.marginal import in_standard_effects
from jmjax.integrate.mode import find_mode
from jmjax.kernels.arrays import (
    Array,
    cholesky,
    diagonal,
    eigh,
    identity,
    matmul,
    matvec,
    sum_rows,
    transpose,
)
from jmjax.kernels.hazards import TimeRule
from jmjax.kernels.joint import Batch, JointKernel, Parameters
from jmjax.kernels.terms import NumericalTerm, Term


class Frozen(eqx.Module):
    """The terms are about `shift @ u - u @ precision @ u / 2`, less `(row @ [u, 1])**2 / 2` for each row.

    A row is a hazard's mean predictor, so that the effects narrow as its associations grow.
    """

    precision: Float[Array, "u u subject"]
    # Both are linear in the coefficients and a 1.
    shift: Float[Array, "coefficient+1 u subject"]
    rows: Float[Array, "coefficient+1 event u+1 subject"]

    @classmethod
    def blank(cls, kernel: JointKernel, coefficients: int, chunks: int, width: int) -> "Frozen":
        size, count = kernel.dimension, coefficients + 1
        shapes = (size, size), (count, size), (count, len(kernel.hazards), size + 1)
        return cls(*(np.zeros((chunks, *shape, width)) for shape in shapes))

    def at(self, parameters: Parameters) -> tuple[Float[Array, "u subject"], Float[Array, "u u subject"]]:
        """The whole shift and precision."""
        shift, rows = (jnp.tensordot(parameters.with_unit, each, 1) for each in (self.shift, self.rows))
        squares = matmul(transpose(rows[:, :-1]), rows)
        return shift - squares[:, -1], self.precision + squares[:, :-1]


def freeze(
    kernel: JointKernel, parameters: Parameters, batch: Batch, time_rules: tuple[TimeRule, ...]
) -> Frozen:
    given = kernel.contributions(parameters, batch, time_rules)
    component = kernel.components(parameters, batch)[0]
    u = component.covariance.condition(component.mean, given.factor, given.projection)
    mode = u.mean + matvec(u.spread(), find_mode(in_standard_effects(u, given)))

    last = len(given.terms) - (batch.unseen is not None)
    events = slice(last - len(kernel.hazards), last)

    def expand(coefficients: Array) -> tuple[tuple[Array, Array], Array]:
        moved = kernel.contributions(Parameters(coefficients, parameters.covariance), batch, time_rules)
        _, gradients, hessians = zip(*(term.expand(mode) for term in moved.terms), strict=True)
        rows = jnp.array([_mean_row(term, mode) for term in moved.terms[events]])
        return (sum(gradients), rows.reshape(-1, len(mode) + 1, mode.shape[1])), -sum(hessians)

    coefficients = parameters.coefficients
    (gradient, rows), changed, precision = jax.linearize(expand, coefficients, has_aux=True)
    precision -= matmul(transpose(loadings := rows[:, :-1]), loadings)
    if not all(term.concave for term in given.terms):
        precision = _concave_part(precision, u.spread())

    def along(step: Array) -> tuple[Array, Array]:
        drift, moves = changed(step)
        return drift + matvec(transpose(loadings), matvec(moves[:, :-1], mode) + moves[:, -1]), moves

    def linear(value: Array, slopes: Array) -> Array:
        return jnp.concatenate([slopes, (value - jnp.tensordot(coefficients, slopes, 1))[None]])

    slopes = jax.lax.map(along, jnp.eye(len(coefficients)))
    return Frozen(precision, *map(linear, (gradient + matvec(precision, mode), rows), slopes))


def _mean_row(term: Term, mode: Float[Array, "u subject"]) -> Float[Array, "u+1 subject"]:
    """The predictor's departure from that at the mode, in standard errors. Its weights are held fixed."""
    if not isinstance(term, NumericalTerm):
        return jnp.zeros((len(mode) + 1, mode.shape[1]))
    predictor = jax.lax.stop_gradient(term.predictor(mode))
    weights = jnp.maximum(-jax.lax.stop_gradient(term.derivatives(predictor)[2]), 0)
    sums = sum_rows(weights * jnp.concatenate([term.loading, (term.offset - predictor)[None]]))
    return sums / jnp.sqrt(sum_rows(weights) + 1e-100)


def _concave_part(
    precision: Float[Array, "u u subject"], spread: Float[Array, "u u subject"]
) -> Float[Array, "u u subject"]:
    """Upward curvature could outweigh the prior's at other parameters, so it is left out."""
    sd = jnp.sqrt((spread**2).sum(1))
    values, vectors = eigh(precision * sd * sd[:, None])
    return matmul(vectors * jnp.maximum(values, 0), transpose(vectors)) / sd / sd[:, None]


def log_joint(
    kernel: JointKernel,
    parameters: Parameters,
    batch: Batch,
    time_rules: tuple[TimeRule, ...],
    frozen: Frozen | None,
    z: Float[Array, "u subject"],
) -> Float[Array, " subject"]:
    """The log density of the data and `z`, up to a constant, with all other effects integrated out."""
    given, densities = kernel.contributions(parameters, batch, time_rules, with_events=False), []
    for component in kernel.components(parameters, batch):
        u = component.covariance.condition(component.mean, given.factor, given.projection)
        effects, density = u.mean, component.log_weight + u.log_evidence
        if frozen is not None:
            spread, (shift, precision) = u.spread(), frozen.at(parameters)
            curvature = identity(len(z)) + matmul(transpose(spread), matmul(precision, spread))
            whiten = cholesky(curvature)[1]
            pull = matvec(transpose(spread), shift - matvec(precision, u.mean))
            w = matvec(transpose(whiten), matvec(whiten, pull) + z)
            effects += matvec(spread, w)
            density += jnp.log(diagonal(whiten)).sum(0) - (w**2).sum(0) / 2
        density += sum(term.log_density(effects) for term in given.terms)
        for hazard, data, rule in zip(kernel.hazards, batch.events, time_rules, strict=True):
            density += hazard.log_density(parameters, data, rule, effects)
        densities.append(density)
    return given.constant + functools.reduce(jnp.logaddexp, densities)
