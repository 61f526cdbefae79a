"""The curvature of a subject's numerical integral, in the few quantities through which parameters reach it.

They are the mean and covariance of `u` given the Gaussian markers, in units of its spread, and each hazard's
*lift*: the weight of each of its curves. Any number of markers act through those alone, so the gradient is
differenced in a few directions, and with no Gaussian marker in it.
"""

from __future__ import annotations

import itertools
from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jmjax.integrate.marginal import log_integral
from jmjax.integrate.rules import Nodes
from jmjax.kernels.arrays import Array, cholesky, identity, matvec
from jmjax.kernels.hazards import TimeRule
from jmjax.kernels.joint import Batch, JointKernel, Parameters
from jmjax.kernels.latent import Conditional

# It keeps the spread of `u` invertible.
RIDGE = 1e-8


class Site(eqx.Module):
    """The log integral's first two derivatives in the mean of `whiten @ u`."""

    whiten: Float[Array, "u u subject"]
    first: Float[Array, "u subject"]
    second: Float[Array, "u u subject"]


class Local(eqx.Module):
    site: Site
    in_lifts: Float[Array, "lift subject"]
    # In the mean, the covariance's upper triangle and the lifts, less what a Gaussian with that site has.
    curvature: Float[Array, "local local subject"]
    # What the differenced coefficients do to the gradients in the first two, and in all coefficients.
    crossed: Float[Array, "direct moment subject"]
    direct: Float[Array, "direct coefficient"]


def count_moments(dimension: int) -> int:
    return dimension * (dimension + 3) // 2


def _triangle(size: int) -> Float[Array, "entry u u"]:
    rows, columns = np.triu_indices(size)
    basis = np.zeros((len(rows), size, size))
    basis[np.arange(len(rows)), rows, columns] = basis[np.arange(len(rows)), columns, rows] = 1
    return basis


def local_curvature(
    model: tuple[JointKernel, tuple[TimeRule, ...]],
    parameters: Parameters,
    subjects: tuple[Batch, Float[Array, " subject"]],
    u: Conditional,
    nodes: Nodes,
    direct: Int[Array, " direct"],
    steps: Float[Array, " local+direct"],
) -> Local:
    """By central differences. Only `direct`, which is a sum, has the lanes' weights in it."""
    (kernel, time_rules), (batch, sign), size = model, subjects, len(u.mean)
    # A hazard's own coordinates are in log hazards, and vanish where a lasso holds its associations at zero.
    least = RIDGE * (np.arange(size) >= len(kernel.selection))[:, None, None]
    covariance = u.covariance + (RIDGE * u.covariance + least) * identity(size)
    spread, whiten = cholesky(covariance, u.resolution) if size else (covariance, covariance)
    basis, moments, count = _triangle(size), count_moments(size), len(steps) - len(direct)
    edges = np.cumsum([moments, *(len(hazard.curves) for hazard in kernel.hazards)])

    def each(local: Float[Array, "local subject"], coefficients: Array) -> Float[Array, " subject"]:
        lifts = (local[a:b] for a, b in itertools.pairwise(edges))
        hazards = tuple(replace(h, lift=lift) for h, lift in zip(kernel.hazards, lifts, strict=True))
        given = replace(kernel, gaussian=None, hazards=hazards).contributions(
            parameters._replace(coefficients=coefficients), batch, time_rules
        )
        terms = tuple(term.substitute(u.mean, spread) for term in given.terms) if size else given.terms
        covariance = identity(size) + jnp.tensordot(basis, local[size:moments], (0, 0))
        standard = Conditional(given.constant, local[:size], covariance, jnp.zeros_like(u.mean))
        # With held nodes the differences are not quite symmetric, and some are taken from one side only.
        # A marker that is far from zero would magnify that.
        return log_integral(standard, terms, nodes, batch.serial, hold_nodes=False)

    def gradients(move: Float[Array, " local+direct"]) -> tuple[Array, Array]:
        coefficients = parameters.coefficients.at[direct].add(move[count:])
        pull_back = jax.vjp(each, move[:count, None] * jnp.ones_like(sign), coefficients)[1]
        in_local, in_coefficients = pull_back(sign)
        return in_local / jnp.where(sign == 0, 1, sign), in_coefficients

    moves = jnp.concatenate([jnp.zeros((1, len(steps))), jnp.diag(steps), -jnp.diag(steps)])
    in_local, in_coefficients = jax.lax.map(gradients, moves)
    by_lane, summed = (
        (found[1 : 1 + len(steps)] - found[1 + len(steps) :])
        / (2 * steps).reshape(-1, *[1] * (found.ndim - 1))
        for found in (in_local, in_coefficients)
    )
    first, halves = in_local[0, :size], basis / basis.sum((1, 2), keepdims=True)
    second = 2 * jnp.tensordot(halves, in_local[0, size:moments], (0, 0)) - first[:, None] * first
    site = Site(whiten, first, second)
    curvature = by_lane[:count].at[:moments, :moments].add(-_of_gaussian(site, basis))
    return Local(site, in_local[0, moments:], curvature, by_lane[count:, :moments], summed[count:])


def _of_gaussian(site: Site, basis: Float[Array, "entry u u"]) -> Float[Array, "moment moment subject"]:
    size, subjects = site.first.shape
    shifts = jnp.concatenate(
        [identity(size) * jnp.ones(subjects), jnp.tensordot(basis, site.first, 1)]
    ).reshape(size + len(basis), size, subjects)
    pulled = jax.vmap(matvec, (None, 0))(site.second, shifts)
    scaled = jnp.tensordot(basis, site.second, 1)
    traces = jnp.einsum("iabs,jbas->ijs", scaled, scaled) / 2
    return jnp.einsum("ias,jas->ijs", shifts, pulled).at[size:, size:].add(traces)
