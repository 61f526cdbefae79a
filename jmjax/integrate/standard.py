"""The likelihood given each subject's standardised effects `z`, which a sampler moves.

The numerical terms are frozen as a Gaussian factor on `u`, at the posterior's mode. At any parameters that
gives a mean and a spread for `u` in closed form, and `z` is what is left. Only the change of variables
is approximate: the density is exact.
"""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jmjax.integrate.marginal import in_standard_effects
from jmjax.integrate.mode import find_mode
from jmjax.integrate.rates import Rates
from jmjax.kernels.arrays import (
    Array,
    cholesky,
    diagonal,
    identity,
    inverse_products,
    matmul,
    matmul_apart,
    matvec,
    sum_rows,
    transpose,
)
from jmjax.kernels.eigen import eigh
from jmjax.kernels.hazards import TimeRule
from jmjax.kernels.joint import Batch, JointKernel, Parameters
from jmjax.kernels.recurrences import RecurrentTerm, Regression
from jmjax.kernels.terms import GaussianFactor, NumericalTerm, Term
from jmjax.runtime.precision import float64


class Frozen(eqx.Module):
    """The terms are about `shift @ u - u @ precision @ u / 2`, less `(row @ [u, 1])**2 / 2` for each row.

    A row is a hazard's mean predictor, so that the effects narrow as its associations grow. Stacks of
    recurrent events have a regression each instead, which takes far less room than their coefficients would.
    """

    precision: Float[Array, "u u subject"]
    # Both are linear in the `followed` coefficients, the last of which is 1.
    shift: Float[Array, "followed u subject"]
    rows: Float[Array, "followed event u+1 subject"]
    followed: Int[Array, " followed"]
    regressions: tuple[Regression, ...]
    # The hazard that each row has accrued, if rows are to be fitted again as `Rates`.
    expected: Float[Array, "event subject"] | None

    @classmethod
    def blank(
        cls,
        kernel: JointKernel,
        parameters: Parameters,
        batch: Batch,
        time_rules: tuple[TimeRule, ...],
        followed: Int[Array, " followed"],
    ) -> "Frozen":
        """The shapes of what `freeze` gives."""
        if mixture := kernel.mixture:
            own = jax.tree.map(lambda leaf: leaf[0], mixture.each(parameters)[0])
            one, count = (
                cls.blank(replace(kernel, mixture=None), own, batch, time_rules, followed),
                mixture.count,
            )
            return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((count, *leaf.shape), leaf.dtype), one)
        size, count, lone = kernel.dimension, len(followed), len(kernel.lone(batch.events, time_rules))
        shapes = (size, size), (count, size), (count, lone, size + 1), (lone,)
        precision, shift, rows, expected = (
            jax.ShapeDtypeStruct((*shape, batch.prior_mean.shape[-1]), np.float64) for shape in shapes
        )

        def regressions(kernel: JointKernel, *arguments: Any) -> tuple[Regression, ...]:
            return tuple(term.regression(term.zero) for term in kernel.recurrent(*arguments))

        with float64():
            stacked = jax.eval_shape(regressions, kernel, parameters, batch, time_rules)
        return cls(precision, shift, rows, followed, stacked, expected if _refits(kernel, lone) else None)

    def at(
        self, parameters: Parameters, recurrent: tuple[RecurrentTerm, ...]
    ) -> tuple[Float[Array, "u subject"], Float[Array, "u u subject"], Rates | None]:
        """The whole shift and precision."""
        coefficients = parameters.with_unit[self.followed] if recurrent else parameters.with_unit
        shift, rows = (jnp.tensordot(coefficients, each, 1) for each in (self.shift, self.rows))
        squares = matmul(transpose(rows[:, :-1]), rows)
        shift, precision = shift - squares[:, -1], self.precision + squares[:, :-1]
        for term, regression in zip(recurrent, self.regressions, strict=True):
            more = term.factor(regression)
            shift, precision = shift + more[0], precision + more[1]
        return shift, precision, None if self.expected is None else Rates.of(self.expected, rows)


def _refits(kernel: JointKernel, lone: int) -> bool:
    """Whether there is an event with no frailty of its own, which might read another's."""
    return 0 < kernel.frailties < lone


def freeze(
    kernel: JointKernel,
    parameters: Parameters,
    batch: Batch,
    time_rules: tuple[TimeRule, ...],
    followed: Int[Array, " followed"],
) -> Frozen:
    """A mixture's components have one each, stacked."""
    if kernel.mixture:

        def of_one(each: tuple[Parameters, Float[Array, " b"]]) -> Frozen:
            moved = replace(batch, prior_mean=each[1][:, None] + batch.prior_mean[: len(each[1])])
            return freeze(replace(kernel, mixture=None), each[0], moved, time_rules, followed)

        return jax.lax.map(of_one, kernel.mixture.each(parameters))
    given = kernel.contributions(parameters, batch, time_rules)
    component = kernel.components(parameters, batch)[0]
    u = component.covariance.condition(component.mean, given.factor, given.projection)
    mode = u.mean + matvec(u.spread(), find_mode(in_standard_effects(u, given.terms)))

    last = len(given.terms) - (batch.unseen is not None or batch.hidden is not None)
    events = slice(last - len(kernel.lone(batch.events, time_rules)), last)

    def expand(coefficients: Array) -> tuple[tuple[Array, Array], Array]:
        moved = kernel.contributions(Parameters(coefficients, parameters.covariance), batch, time_rules)
        expansions = [term.expand(mode) for term in moved.terms if not isinstance(term, RecurrentTerm)]
        gradient = sum((each[1] for each in expansions), jnp.zeros_like(mode))
        hessian = sum((each[2] for each in expansions), jnp.zeros_like(u.covariance))
        rows = jnp.array([_mean_row(term, mode) for term in moved.terms[events]])
        return (gradient, rows.reshape(-1, len(mode) + 1, mode.shape[1])), -hessian

    (gradient, rows), changed, precision = jax.linearize(expand, parameters.coefficients, has_aux=True)
    precision -= matmul(transpose(loadings := rows[:, :-1]), loadings)
    if not all(term.concave for term in given.terms):
        precision = _concave_part(precision, u.spread())

    def along(step: Array) -> tuple[Array, Array]:
        drift, moves = changed(step)
        return drift + matvec(transpose(loadings), matvec(moves[:, :-1], mode) + moves[:, -1]), moves

    def linear(value: Array, slopes: Array) -> Array:
        return jnp.concatenate(
            [slopes, (value - jnp.tensordot(parameters.coefficients[followed[:-1]], slopes, 1))[None]]
        )

    slopes = jax.lax.map(along, jnp.eye(len(parameters.coefficients))[followed[:-1]])
    shift, rows = map(linear, (gradient + matvec(precision, mode), rows), slopes)
    regressions = tuple(term.regression(mode) for term in given.terms if isinstance(term, RecurrentTerm))
    weights = [sum_rows(_weights(term, mode)) for term in given.terms[events]]
    expected = jnp.array(weights) if _refits(kernel, len(weights)) else None
    return Frozen(precision, shift, rows, followed, regressions, expected)


def _weights(term: Term, mode: Float[Array, "u subject"]) -> Float[Array, "#row subject"]:
    if not isinstance(term, NumericalTerm):
        return jnp.zeros_like(mode[:1])
    return jax.lax.stop_gradient(jnp.maximum(-term.derivatives(term.predictor(mode))[2], 0))


def _mean_row(term: Term, mode: Float[Array, "u subject"]) -> Float[Array, "u+1 subject"]:
    """The predictor's departure from that at the mode, in standard errors. Its weights are held fixed."""
    if not isinstance(term, NumericalTerm):
        return jnp.zeros((len(mode) + 1, mode.shape[1]))
    predictor, weights = jax.lax.stop_gradient(term.predictor(mode)), _weights(term, mode)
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
    prior: "Precision | None" = None,
) -> Float[Array, " subject"]:
    """The log density of the data and `z`, up to a constant, with all other effects integrated out.

    `prior` is a quicker way to the same posterior, where no effect is left to integrate out. In a mixture,
    one `z` stands for other effects in each component.
    """
    if kernel.mixture:

        def of_one(one: JointKernel, own: Parameters, moved: Batch, held: Frozen | None) -> Array:
            return log_joint(one, own, moved, time_rules, held, z)

        return kernel.mixed(of_one, parameters, batch, frozen)
    given = kernel.contributions(parameters, batch, time_rules, with_events=False)
    recurrent = kernel.recurrent(parameters, batch, time_rules)
    approximation = frozen and frozen.at(parameters, recurrent)

    def with_terms(effects: Float[Array, "u subject"], density: Array) -> Float[Array, " subject"]:
        density += sum(term.log_density(effects) for term in (*given.terms, *recurrent))
        for hazard, data, rule in kernel.lone(batch.events, time_rules):
            density += hazard.log_density(parameters, data, rule, effects)
        return density

    if prior and approximation:
        return given.constant + with_terms(*prior.place(kernel.selection, given.factor, *approximation, z))
    densities = []
    for component in kernel.components(parameters, batch):
        u = component.covariance.condition(component.mean, given.factor, given.projection)
        effects, density = u.mean, component.log_weight + u.log_evidence
        if approximation:
            spread, (shift, precision, rates) = u.spread(), approximation
            curvature = identity(len(z)) + matmul(transpose(spread), matmul(precision, spread))
            pull = matvec(transpose(spread), shift - matvec(precision, u.mean))
            if rates:
                curvature, pull = rates.substitute(u.mean, spread).refit(curvature, pull)
            w, log_volume = _placed(curvature, pull, z)
            effects, density = effects + matvec(spread, w), density + log_volume - (w**2).sum(0) / 2
        densities.append(with_terms(effects, density))
    return given.constant + functools.reduce(jnp.logaddexp, densities)


class Precision(eqx.Module):
    """Of `u`, where that is all of `b` in some order. A subject then needs only one factorisation."""

    matrix: Float[Array, "u u"]
    log_determinant: Float[Array, ""]

    @classmethod
    def of(cls, kernel: JointKernel, covariance: Float[Array, "b b"]) -> "Precision":
        ordered = kernel.selection @ covariance @ kernel.selection.T
        matrix, log_determinant = inverse_products(ordered[..., None], identity(len(ordered)))
        return cls(matrix[..., 0], -log_determinant[0])

    def place(
        self,
        selection: Float[Array, "u b"],
        factor: GaussianFactor | None,
        shift: Float[Array, "u subject"],
        precision: Float[Array, "u u subject"],
        rates: Rates | None,
        z: Float[Array, "u subject"],
    ) -> tuple[Float[Array, "u subject"], Float[Array, " subject"]]:
        """The effects, and the log density of `z` under their prior and the Gaussian markers."""
        precision += self.matrix[..., None]
        if factor is not None:
            factor = replace(factor, selection=factor.selection @ selection.T)
            rows = jnp.einsum("meu,mfes->umfs", factor.selection, factor.root)
            scaled = (rows / factor.noise[:, None, None]).reshape(len(z), -1, z.shape[-1])
            shift += matvec(scaled, factor.residual.reshape(scaled.shape[1:]))
            precision += matmul_apart(scaled, transpose(rows.reshape(scaled.shape)))
        if rates:
            precision, shift = rates.refit(precision, shift)
        u, density = _placed(precision, shift, z)
        density += (self.log_determinant - (u * (self.matrix @ u)).sum(0)) / 2
        return u, density if factor is None else density + factor.log_density(u)


def _place(precision: Array, shift: Array, z: Array) -> tuple[Array, Array, tuple[Array, Array]]:
    whiten = cholesky(precision)[1]
    centre = matvec(whiten, shift)
    return whiten, centre, (matvec(transpose(whiten), centre + z), jnp.log(diagonal(whiten)).sum(0))


@jax.custom_jvp
def _placed(
    precision: Float[Array, "u u subject"], shift: Float[Array, "u subject"], z: Float[Array, "u subject"]
) -> tuple[Float[Array, "u subject"], Float[Array, " subject"]]:
    """The point of that normal which `z` stands for, and the log Jacobian."""
    return _place(precision, shift, z)[2]


@_placed.defjvp
def _placed_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Any, Any]:
    (whiten, centre, result), z = _place(*primals), primals[2]
    d_precision, d_shift, d_z = tangents
    relative = matmul_apart(matmul_apart(whiten, d_precision), transpose(whiten))
    half_upper = np.tri(len(z)).T[..., None] - identity(len(z)) / 2
    moved = matvec(whiten, d_shift) + d_z - (relative * (centre + half_upper * z)).sum(1)
    return result, (matvec(transpose(whiten), moved), -diagonal(relative).sum(0) / 2)
