"""The likelihood given each subject's standardised effects `w`, which a sampler moves."""

import functools

import jax.numpy as jnp
from jaxtyping import Float

from jmjax.integrate.marginal import in_standard_effects
from jmjax.integrate.mode import expand, find_mode
from jmjax.kernels.arrays import Array, cholesky, matvec, transpose
from jmjax.kernels.hazards import TimeRule
from jmjax.kernels.joint import Batch, JointKernel, Parameters


def log_joint(
    kernel: JointKernel,
    parameters: Parameters,
    batch: Batch,
    time_rules: tuple[TimeRule, ...],
    w: Float[Array, "u subject"],
) -> Float[Array, " subject"]:
    """The log density of the data and `w`, up to a constant, with all other effects integrated out."""
    given, densities = kernel.contributions(parameters, batch, time_rules), []
    for component in kernel.components(parameters, batch):
        u = component.covariance.condition(component.mean, given.factor, given.projection)
        effects = u.mean + matvec(u.spread(), w) if len(w) else u.mean
        densities.append(
            component.log_weight + u.log_evidence + sum(t.log_density(effects) for t in given.terms)
        )
    return given.constant + functools.reduce(jnp.logaddexp, densities) - (w**2).sum(0) / 2


def mode_and_root(
    kernel: JointKernel, parameters: Parameters, batch: Batch, time_rules: tuple[TimeRule, ...]
) -> tuple[Float[Array, "u subject"], Float[Array, "u u subject"]]:
    """`w` is about `mode + root @ z`, for a standard normal `z`."""
    given, component = (
        kernel.contributions(parameters, batch, time_rules),
        kernel.components(parameters, batch)[0],
    )
    u = component.covariance.condition(component.mean, given.factor, given.projection)
    terms = in_standard_effects(u, given)
    mode = find_mode(terms)
    return mode, transpose(cholesky(expand(terms, mode)[2])[1])
