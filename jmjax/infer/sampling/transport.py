"""A change of variables under which the parameters' posterior is close to a standard normal.

Shrunk coefficients and their scales form a funnel in any fixed coordinates. Here the likelihood is taken
as quadratic, which gives the coefficients' mean and spread for any scales, and the sampler moves what is
left. A poor approximation costs time, not accuracy.
"""

from __future__ import annotations

import contextlib

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Float

from jmjax.data.reporting import Standardised
from jmjax.data.stacks import picks
from jmjax.infer.chart import PriorChart
from jmjax.infer.inversion import LARGE, cholesky
from jmjax.infer.priors.coordinates import Coordinates
from jmjax.infer.priors.density import Prior
from jmjax.infer.sampling.anchors import Anchors
from jmjax.infer.search import Search
from jmjax.kernels.arrays import Array

# The least curvature that is believed, where 1 was expected.
LEAST_CURVATURE = 0.02


class Draw(eqx.Module):
    free: Float[Array, " free"]
    values: Float[Array, " reported"]
    # The hyperparameters that a whole block shares.
    shared: Float[Array, " shared"]
    # Of the priors that the user states: a block counts through its shared hyperparameters, if it has any.
    log_prior: Float[Array, ""]

    def pack(self) -> Float[Array, " packed"]:
        """As one array, since each that leaves the device has a cost of its own."""
        return jnp.concatenate([self.free, self.values, self.shared, self.log_prior[None]])

    @classmethod
    def unpack(cls, packed: Float[Array, "*any record"], widths: tuple[int, ...]) -> "Draw":
        free, values, shared, log_prior, _ = np.split(packed, np.cumsum(widths), axis=-1)
        return cls(free, values, shared, log_prior[..., 0])


def _inverse_root(curvature: Float[Array, "free free"]) -> Float[Array, "free free"]:
    if len(curvature) >= LARGE:
        with contextlib.suppress(np.linalg.LinAlgError):
            from scipy.linalg import lapack

            factor = cholesky(curvature + LEAST_CURVATURE * np.eye(len(curvature)))
            return lapack.dtrtri(factor.T, overwrite_c=True)[0]
    values, vectors = np.linalg.eigh(curvature)
    # The symmetric root does not depend on the eigenvectors' signs, which differ between machines.
    return vectors / np.sqrt(np.maximum(abs(values), LEAST_CURVATURE)) @ vectors.T


def _anchors(chart: PriorChart) -> Anchors | None:
    return Anchors.of(chart.layout, chart.pivots) if chart.pivots else None


class Transport(eqx.Module):
    """The sampler's vector is the shrunk rows, the other parameters, then the log hyperparameters."""

    coordinates: Coordinates
    prior: Prior
    # A point is `centre + on_rows @ rows + on_rest @ rest`.
    centre: Float[Array, " free"]
    on_rows: Float[Array, "free row"]
    on_rest: Float[Array, "free rest"]
    # The rows' log-likelihood is about `linear @ rows - rows @ information @ rows / 2`.
    information: Float[Array, "row row"]
    linear: Float[Array, " row"]
    anchors: Anchors | None

    @classmethod
    def blank(cls, chart: PriorChart, size: int) -> "Transport":
        """In the shapes that `at` will give."""
        rows = sum(len(block.root) for block in chart.prior.shrunk)
        shapes = (size,), (size, rows), (size, size - rows), (rows, rows), (rows,)
        centre, on_rows, on_rest, information, linear = map(np.zeros, shapes)
        return cls(
            chart.coordinates, chart.prior, centre, on_rows, on_rest, information, linear, _anchors(chart)
        )

    @classmethod
    def at(cls, search: Search) -> "Transport":
        objective, ascent, chart = search.objective, search.ascent, search.chart
        assert isinstance(chart, PriorChart)
        search.progress.begin("taking the curvature")
        size = len(ascent.x)
        measured = np.nan_to_num(objective.whole_information(ascent.x))
        root = _inverse_root(objective.penalised(measured))
        rows, weights, to_rows = np.zeros(0), np.zeros(0), np.zeros((0, size))
        for penalty in objective.penalties:
            rows, weights = np.append(rows, penalty.rows(ascent.x)), np.append(weights, penalty.precisions)
            to_rows = np.vstack([to_rows, penalty.root @ picks(list(penalty.block), size)])
        turn, triangle = np.linalg.qr((to_rows @ root).T, mode="complete" if len(rows) else "reduced")
        undo = np.linalg.inv(triangle[: len(rows)])
        steps = objective.scale @ (root @ turn if len(rows) else root)
        on_rows, precision = steps[:, : len(rows)] @ undo.T, undo @ undo.T
        values, vectors = np.linalg.eigh(precision - np.diag(weights))
        return cls(
            chart.coordinates,
            chart.prior,
            objective.point(ascent.x) - on_rows @ rows,
            on_rows,
            steps[:, len(rows) :],
            vectors * np.maximum(values, 0) @ vectors.T,
            precision @ rows,
            _anchors(chart),
        )

    @property
    def size(self) -> int:
        counts = (len(b.root) if h.local else 1 for b in self.prior.shrunk for h in b.hyperparameters())
        return len(self.centre) + sum(counts)

    @property
    def widths(self) -> tuple[int, ...]:
        """Of the fields of a draw."""
        reporting = self.prior.reporting
        reported = self.prior.bounds.shape[1] + len(reporting.pairs[0]) + len(reporting.loadings[0])
        return len(self.centre), reported, len(self.prior.shared), 1

    def __call__(self, vector: Float[Array, " size"]) -> tuple[Standardised, Float[Array, ""], Draw]:
        """The parameters, the prior's log density of `vector`, and what is kept of a draw."""
        count, first = len(self.linear), len(self.centre)
        scales, shared, log_density, log_stated = [], [jnp.zeros(0)], jnp.zeros(()), jnp.zeros(())
        for block in self.prior.shrunk:
            values = []
            for hyper in block.hyperparameters():
                logs = (
                    hyper.width * vector[first : (first := first + (len(block.root) if hyper.local else 1))]
                )
                values.append(hyper.typical * jnp.exp(logs))
                log_prior = hyper.distribution().log_prob(values[-1]).sum()
                log_density += log_prior + logs.sum()
                if not hyper.local:
                    shared.append(values[-1])
                    log_stated += log_prior
            scales.append(jnp.broadcast_to(block.scales(*values), len(block.root)))

        point = self.centre + self.on_rest @ vector[count : len(self.centre)]
        if count:
            scale = jnp.concatenate(scales)
            factor = jnp.linalg.cholesky(np.eye(count) + scale * self.information * scale[:, None])
            whitened = solve_triangular(factor, scale * self.linear, lower=True) + vector[:count]
            standard = solve_triangular(factor, whitened, lower=True, trans=1)
            log_density -= standard @ standard / 2 + jnp.log(jnp.diag(factor)).sum()
            point += self.on_rows @ (scale * standard)

        parameters, log_jacobian = self.coordinates.constrain(point)
        log_unshrunk = self.prior.log_unshrunk(parameters)
        for block in self.prior.shrunk:
            if all(hyper.local for hyper in block.hyperparameters()):
                log_stated += block.log_marginal(block.root @ parameters.coefficients)
        shown, log_turn = self.anchors.turn(parameters) if self.anchors else (parameters, 0.0)
        draw = Draw(
            (self.anchors or self.coordinates).free(shown),
            self.prior.reporting.terms(shown),
            jnp.concatenate(shared),
            log_stated + log_unshrunk,
        )
        return parameters, log_density + log_unshrunk + log_jacobian + log_turn, draw
