"""The likelihood given each subject's standardised effects `z`, which a sampler moves.

The numerical terms are frozen as a Gaussian factor on `u`, at the posterior's mode. At any parameters that
gives a mean and a spread for `u` in closed form, and `z` is what is left. Only the change of variables
is approximate: the density is exact.
"""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Float

from jmjax.integrate.marginal import in_standard_effects
from jmjax.integrate.mode import find_mode
from jmjax.kernels.arrays import Array, cholesky, diagonal, eigh, identity, matmul, matvec, transpose
from jmjax.kernels.hazards import TimeRule
from jmjax.kernels.joint import Batch, JointKernel, Parameters


class Frozen(eqx.Module):
    """The terms are about `(shift + coefficients @ drift) @ u - u @ precision @ u / 2`."""

    precision: Float[Array, "u u subject"]
    shift: Float[Array, "u subject"]
    drift: Float[Array, "coefficient u subject"]


def freeze(
    kernel: JointKernel, parameters: Parameters, batch: Batch, time_rules: tuple[TimeRule, ...]
) -> Frozen:
    given = kernel.contributions(parameters, batch, time_rules)
    component = kernel.components(parameters, batch)[0]
    u = component.covariance.condition(component.mean, given.factor, given.projection)
    mode = u.mean + matvec(u.spread(), find_mode(in_standard_effects(u, given)))

    def expand(coefficients: Array) -> tuple[Array, Array]:
        moved = kernel.contributions(Parameters(coefficients, parameters.covariance), batch, time_rules)
        _, gradients, hessians = zip(*(term.expand(mode) for term in moved.terms), strict=True)
        return sum(gradients), -sum(hessians)

    coefficients = parameters.coefficients
    gradient, changed, precision = jax.linearize(expand, coefficients, has_aux=True)
    if not all(term.concave for term in given.terms):
        precision = _concave_part(precision, u.spread())
    drift = jax.lax.map(changed, jnp.eye(len(coefficients)))
    return Frozen(
        precision, gradient + matvec(precision, mode) - jnp.tensordot(coefficients, drift, 1), drift
    )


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
            spread, shift = u.spread(), frozen.shift + jnp.tensordot(parameters.coefficients, frozen.drift, 1)
            curvature = identity(len(z)) + matmul(transpose(spread), matmul(frozen.precision, spread))
            whiten = cholesky(curvature)[1]
            pull = matvec(transpose(spread), shift - matvec(frozen.precision, u.mean))
            w = matvec(transpose(whiten), matvec(whiten, pull) + z)
            effects += matvec(spread, w)
            density += jnp.log(diagonal(whiten)).sum(0) - (w**2).sum(0) / 2
        density += sum(term.log_density(effects) for term in given.terms)
        for hazard, data, rule in zip(kernel.hazards, batch.events, time_rules, strict=True):
            density += hazard.log_density(parameters, data, rule, effects)
        densities.append(density)
    return given.constant + functools.reduce(jnp.logaddexp, densities)
