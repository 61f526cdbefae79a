"""The marginal likelihood: Gaussian markers exactly, then a rule around each subject's mode."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jmjax.integrate.mode import expand, find_mode
from jmjax.integrate.node_sum import node_sum
from jmjax.integrate.rules import Nodes
from jmjax.kernels.arrays import Array, cholesky, diagonal, eigh, matmul, transpose
from jmjax.kernels.hazards import TimeRule
from jmjax.kernels.joint import Batch, Contributions, JointKernel, Parameters
from jmjax.kernels.latent import Component, Conditional
from jmjax.kernels.terms import NumericalTerm, RowDensity, Term


class _StandardNormal(RowDensity):
    def __call__(self, predictor: Float[Array, "*node row subject"]) -> Float[Array, "*node row subject"]:
        return -(predictor**2) / 2


def log_marginal(
    kernel: JointKernel,
    parameters: Parameters,
    batch: Batch,
    time_rules: tuple[TimeRule, ...],
    nodes: Nodes,
    *,
    hold_nodes: bool = False,
) -> Float[Array, " subject"]:
    """Each subject's log-likelihood, with the random effects integrated out.

    `hold_nodes` treats the mode and curvature as constants when differentiating. That is cheaper to
    compile and to run, but the gradient is then only as accurate as the rule.
    """
    given = kernel.contributions(parameters, batch, time_rules)
    integrals = [
        component.log_weight + _log_integral(component, given, nodes, hold_nodes)
        for component in kernel.components(parameters, batch)
    ]
    return given.constant + functools.reduce(jnp.logaddexp, integrals)


def in_standard_effects(
    u: Conditional, given: Contributions, ridge: Float[Array, ""] | None = None
) -> tuple[Term, ...]:
    """The terms as functions of `w`, which is standard normal given the Gaussian markers."""
    spread = u.spread(ridge)
    return tuple(term.substitute(u.mean, spread) for term in given.terms)


def _log_integral(component: Component, given: Contributions, nodes: Nodes, hold_nodes: bool) -> Array:
    u = component.covariance.condition(component.mean, given.factor, given.projection)
    if len(u.mean) == 0:
        return u.log_evidence + sum(term.log_density(u.mean) for term in given.terms)

    terms = in_standard_effects(u, given, nodes.ridge)
    held = jax.lax.stop_gradient(terms) if hold_nodes else terms
    mode = find_mode(held)
    peak, _, curvature = expand(held, mode)
    axes = _axes(curvature, nodes)
    if axes is not None:
        curvature = matmul(transpose(axes), matmul(curvature, axes))
    root = transpose(cholesky(curvature)[1])
    log_volume = jnp.log(diagonal(root)).sum(0)
    if axes is not None:
        root = matmul(axes, root)

    # Scaled by the peak, no node's share can overflow.
    peak = jax.lax.stop_gradient(peak)
    prior = NumericalTerm(mode, transpose(root), _StandardNormal())
    centred = (prior, *(term.substitute(mode, root) for term in terms))
    return u.log_evidence + log_volume + peak + jnp.log(node_sum(centred, peak, nodes))


def _axes(curvature: Float[Array, "u u subject"], nodes: Nodes) -> Float[Array, "u u subject"] | None:
    """How each subject's grid is turned. Any turn gives the same integral, so it counts as a constant."""
    if nodes.principal:
        return eigh(jax.lax.stop_gradient(curvature))[1][:, ::-1]
    if nodes.rotations is not None:
        return nodes.rotations[..., np.arange(curvature.shape[-1]) % nodes.rotations.shape[-1]]
    return None
