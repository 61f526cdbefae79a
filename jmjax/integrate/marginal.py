"""The marginal likelihood: Gaussian markers exactly, then a rule around each subject's mode."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Float

from jmjax.integrate.mode import expand, find_mode
from jmjax.integrate.node_sum import Summand, node_sum
from jmjax.integrate.rules import Grid, Nodes, Slices
from jmjax.integrate.slices import in_slices
from jmjax.integrate.sobol import STRETCH, pilot, probe, sampled_mean
from jmjax.integrate.switching import Span
from jmjax.kernels.arrays import Array, cholesky, diagonal, identity, matmul, matvec, transpose
from jmjax.kernels.eigen import eigh
from jmjax.kernels.extremes import has_extremes
from jmjax.kernels.hazards import TimeRule
from jmjax.kernels.joint import Batch, Contributions, JointKernel, Parameters
from jmjax.kernels.latent import Conditional
from jmjax.kernels.nonlinear.visits import CurveTerm
from jmjax.kernels.over_states import Staying
from jmjax.kernels.terms import NumericalTerm, RowDensity, Term

# Nodes follow half of the mode's motion along an axis whose log width, or skew, is this large.
NORMAL_ENOUGH = 0.15
# A curve's points go half way to its moments when the sum of those squares is this large.
FAR_FROM_NORMAL = 0.05


class _StandardNormal(RowDensity):
    def __call__(self, predictor: Float[Array, "*node row subject"]) -> Float[Array, "*node row subject"]:
        return -(predictor**2) / 2


class _OnGrid(Summand):
    terms: tuple[Term, ...]
    peak: Float[Array, " subject"]
    grid: Grid

    @property
    def blocks(self) -> Array:
        return len(self.grid.points) if self.grid.blocks is None else self.grid.blocks

    def __call__(self, block: Array) -> Float[Array, " subject"]:
        x = jnp.asarray(self.grid.points)[block]
        log_share = jnp.asarray(self.grid.log_weights)[block][:, None] - self.peak
        for term in self.terms:
            log_share += term.log_density(x[..., None])
        return jnp.exp(log_share).sum(0)


def log_marginal(
    kernel: JointKernel,
    parameters: Parameters,
    batch: Batch,
    time_rules: tuple[TimeRule, ...],
    nodes: Nodes | None,
    *,
    hold_nodes: bool = False,
    given: Contributions | None = None,
) -> Float[Array, " subject"]:
    """Each subject's log-likelihood, with the random effects integrated out.

    `hold_nodes` treats the mode and curvature as constants when differentiating. That is cheaper to
    compile and to run, but the gradient is then only as accurate as the rule. Effects that have no
    variance need no `nodes`. `given` spares working out the kernel's contributions again.
    """
    if kernel.mixture:
        nodes = None if kernel.mixture.distribution.is_discrete and not kernel.mixture.blocks else nodes
        of_one = functools.partial(log_marginal, time_rules=time_rules, nodes=nodes, hold_nodes=hold_nodes)
        common = kernel.common(parameters, batch, time_rules)
        at_once = common is not None and common.is_slight
        return kernel.mixed(functools.partial(of_one, given=common), parameters, batch, at_once=at_once)
    given = given or kernel.contributions(parameters, batch, time_rules)
    integrals = []
    for component in kernel.components(parameters, batch):
        u = component.covariance.condition(component.mean, given.factor, given.projection)
        staying = kernel.staying(parameters, batch, time_rules)
        integral = log_integral(u, given.terms, nodes, batch.serial, hold_nodes, staying)
        integrals.append(component.log_weight + integral)
    return given.constant + functools.reduce(jnp.logaddexp, integrals)


def in_standard_effects(
    u: Conditional, terms: tuple[Term, ...], ridge: Float[Array, ""] | None = None
) -> tuple[Term, ...]:
    """The terms as functions of `w`, which is standard normal given the Gaussian markers."""
    spread = u.spread(ridge)
    return tuple(term.substitute(u.mean, spread) for term in terms)


def log_integral(
    u: Conditional,
    given: tuple[Term, ...],
    nodes: Nodes | None,
    serial: Array,
    hold_nodes: bool,
    staying: Staying | None = None,
) -> Float[Array, " subject"]:
    if nodes is None or len(u.mean) == 0:
        return u.log_evidence + sum(term.log_density(u.mean) for term in given)

    if isinstance(nodes, Slices):
        over_rest = Partial(functools.partial(_standard_integral, hold_nodes), nodes.rest)
        return u.log_evidence + in_slices(in_standard_effects(u, given), nodes, over_rest)

    ridge = None if isinstance(nodes, Grid) else nodes.ridge
    terms = in_standard_effects(u, given, ridge)
    if staying:
        span = Span.of(staying, u.mean, u.spread(ridge), ridge is not None)
        mode, root, log_volume, peak = span.centre, span.root, span.log_volume, span.level(terms, 2)
    else:
        held = jax.lax.stop_gradient(terms) if hold_nodes else terms
        mode = find_mode(held)
        peak, _, curvature = expand(held, mode)
        if has_extremes(terms):
            # The mode and curvature are a smooth stand-in's, whose level differs.
            peak = sum(term.log_density(mode) for term in terms) - (mode**2).sum(0) / 2
        root, log_volume = _root(curvature, nodes)

    def centred(mode: Array, root: Array) -> tuple[Term, ...]:
        prior = NumericalTerm(mode, transpose(root), _StandardNormal())
        return (prior, *(term.substitute(mode, root) for term in terms))

    # Scaled by the peak, no node's share can overflow.
    peak = jax.lax.stop_gradient(peak)
    if isinstance(nodes, Grid):
        total = node_sum(_OnGrid(centred(mode, root), peak, nodes), peak)
    else:
        skew, stretch = 0.0, None
        if nodes.skewed and not staying:
            widths, skew = probe(jax.lax.stop_gradient(centred(mode, root)), peak)
            if not all(term.concave for term in terms):
                mode, root = _steadied(mode, root, curvature, jnp.log(widths) ** 2 + skew**2)
            root = root * widths
            if any(isinstance(term, CurveTerm) for term in terms):
                # The further from a normal, the more its moments say that its mode and axes do not.
                mean, spread = pilot(jax.lax.stop_gradient(centred(mode, root)), peak, nodes, serial)
                departure = (jnp.log(widths) ** 2 + skew**2 + mean**4).sum(0)
                share = departure**2 / (departure**2 + FAR_FROM_NORMAL**2)
                mode = mode + matvec(root, share * mean)
                root = (1 - share) * root + share * matmul(root, spread)
                skew, stretch = (1 - share) * skew, share * STRETCH
            log_volume = jnp.log(diagonal(root)).sum(0)
        total = sampled_mean(centred(mode, root), peak, skew, nodes, serial, stretch)
    return u.log_evidence + log_volume + peak + jnp.log(total)


def _standard_integral(hold_nodes: bool, grid: Grid, terms: tuple[Term, ...]) -> Float[Array, " subject"]:
    zero = terms[0].zero
    standard = Conditional(zero[0], zero, identity(len(zero)) + zero, zero)
    return log_integral(standard, terms, grid, None, hold_nodes)


def _steadied(
    mode: Float[Array, "u subject"],
    root: Float[Array, "u u subject"],
    curvature: Float[Array, "u u subject"],
    departure: Float[Array, "u subject"],
) -> tuple[Float[Array, "u subject"], Float[Array, "u u subject"]]:
    """The same mode and root, which in derivatives stay put along the axes that depart far from a normal.

    Nodes may move in any way without bias. Following the mode takes the noise out of a normal's gradient,
    but a mode that is about to split moves wildly.
    """
    held_mode, held_root, curvature = jax.lax.stop_gradient((mode, root, curvature))
    share = 1 / (1 + departure / NORMAL_ENOUGH**2)
    damped = matmul(held_root * share, matmul(transpose(held_root), curvature))
    return held_mode + matvec(damped, mode - held_mode), held_root + matmul(damped, root - held_root) * share


def _root(
    curvature: Float[Array, "u u subject"], nodes: Nodes
) -> tuple[Float[Array, "u u subject"], Float[Array, " subject"]]:
    """A root of the inverse curvature, whose columns are the rule's axes, and its log determinant."""
    if not isinstance(nodes, Grid):
        # Lower triangular, so that the first marker depends on the first axes alone, and so on.
        root = transpose(cholesky(curvature[::-1, ::-1])[1])[::-1, ::-1]
        return root, jnp.log(diagonal(root)).sum(0)
    if nodes.principal:
        # Any turn gives the same integral, so it counts as a constant.
        axes = eigh(jax.lax.stop_gradient(curvature))[1][:, ::-1]
        curvature = matmul(transpose(axes), matmul(curvature, axes))
    root = transpose(cholesky(curvature)[1])
    return matmul(axes, root) if nodes.principal else root, jnp.log(diagonal(root)).sum(0)
