"""Functional principal components of a marker's trajectories, from sparse and irregular measurements.

They are the loadings of a reduced-rank mixed model on natural splines. Unlike
a smoothed covariance, its likelihood allows for dropout that depends on earlier measurements.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jmjax.data.expressions import Evaluator
from jmjax.data.layout import Layout
from jmjax.data.markers import MarkerDesign, check_varies, read_visits
from jmjax.data.ragged import Groups
from jmjax.data.rows import Rows
from jmjax.errors import DataError
from jmjax.kernels.arrays import Array
from jmjax.kernels.bases import orthonormal_splines
from jmjax.kernels.curves import PiecewisePolynomial
from jmjax.runtime import collectives, pooled
from jmjax.spec.expressions import Expression

# Steps at full rank come first. They start the others near the best of their several optima.
FULL_RANK_STEPS, MAX_STEPS = 15, 500
# In the deviance, and in its share for each measurement.
TOLERANCE, TOLERANCE_EACH = 1e-3, 1e-6


@dataclass(frozen=True)
class _Products:
    """Cross-products of the splines, and of the mean's columns followed by the response."""

    splines: Float[Array, "subject spline spline"]
    mixed: Float[Array, "subject spline column"]
    total: Float[Array, "column column"]
    count: int

    @classmethod
    def of(cls, groups: Groups, splines: Array, fixed: Array, response: Array) -> "_Products":
        # With the splines in the mean, no bend that everyone shares can pass for a component.
        columns = np.vstack([fixed, splines])
        columns /= np.sqrt(collectives.total((columns**2).sum(1, keepdims=True))) + 1e-300
        sizes, directions = np.linalg.eigh(collectives.total(columns @ columns.T))
        columns = (directions[:, sizes > 1e-10] / np.sqrt(sizes[sizes > 1e-10])).T @ columns
        residual = response - collectives.total(columns @ response) @ columns
        columns = np.vstack([columns, residual / (pooled.std(residual) or 1)])
        own, mixed = (
            np.stack([groups.sum(row * other).T for row in splines], 1) for other in (splines, columns)
        )
        return cls(own, mixed, *collectives.total((columns @ columns.T, len(response))))

    def step(self, loadings: Float[Array, "spline rank"], noise: float) -> tuple[Array, float, float]:
        """Of EM, with the mean profiled out and the scores' covariance expanded. Also the deviance before."""
        size, rank = loadings.shape
        precision = loadings.T @ self.splines @ loadings / noise + np.eye(rank)
        spread, projected = np.linalg.inv(precision), loadings.T @ self.mixed
        solved = spread @ projected / noise
        sums = np.tensordot(projected, solved, ((0, 1), (0, 1))), np.linalg.slogdet(precision)[1].sum()
        explained, log_determinant = collectives.total(sums)
        left = self.total - explained
        contrast = np.append(-np.linalg.lstsq(left[:-1, :-1], left[:-1, -1])[0], 1)
        deviance = contrast @ left @ contrast / noise + log_determinant
        deviance += self.count * np.log(noise)

        scores = solved @ contrast
        squares = spread + scores[:, :, None] * scores[:, None]
        normal = np.tensordot(self.splines, squares, (0, 0)).swapaxes(1, 2).reshape(size * rank, -1)
        pull = ((self.mixed @ contrast).T @ scores).ravel()
        normal, pull, scatter, subjects = collectives.total((normal, pull, squares.sum(0), len(squares)))
        found = np.linalg.lstsq(normal, pull)[0]
        noise = max((contrast @ self.total @ contrast - found @ pull) / self.count, 1e-8)
        return found.reshape(size, rank) @ np.linalg.cholesky(scatter / subjects), noise, deviance

    def directions(self, rank: int) -> Float[Array, "spline rank"]:
        """Orthonormal, by falling variance."""
        size, last = self.splines.shape[1], np.inf
        loadings, noise = np.eye(size) / np.sqrt(2 * size), 0.5
        for _ in range(FULL_RANK_STEPS):
            loadings, noise, _ = self.step(loadings, noise)
        vectors, sizes, _ = np.linalg.svd(loadings)
        loadings = (vectors * sizes)[:, :rank]
        for _ in range(MAX_STEPS):
            loadings, noise, deviance = self.step(loadings, noise)
            if last - deviance < max(TOLERANCE, TOLERANCE_EACH * self.count):
                break
            last = deviance
        return np.linalg.svd(loadings, full_matrices=False)[0]


def learn_components(
    call: Expression, marker: MarkerDesign, rows: Rows, evaluator: Evaluator
) -> PiecewisePolynomial:
    """Each has mean square 1 between the boundary knots, and a positive mean there."""
    visits, x = read_visits(marker, rows, evaluator), evaluator.number(call.arguments[0], rows)
    check_varies(visits)
    if collectives.everywhere(np.array_equal(x, x[visits.groups.spread(visits.groups.first)])):
        raise DataError(
            f"visits: no subject has {marker.spec.column!r} at two values of {call.arguments[0].text}, so "
            f"{call.text} cannot be learnt. Write (1 | id) instead."
        )
    splines = orthonormal_splines(evaluator.bases[call].edges)
    products = _Products.of(visits.groups, splines(x), visits.columns[0].fixed, visits.linearised[0])
    directions = products.directions(len(marker.by_subject))
    # The first spline is the constant 1.
    directions *= np.where(directions[0] < 0, -1, 1)
    return PiecewisePolynomial(
        splines.edges, splines.anchors, np.tensordot(directions.T, splines.coefficients, 1)
    )


def components_of(layout: Layout) -> dict[str, Expression]:
    """The `fpca()` call of each marker that has one."""
    return {marker.name: call for marker in layout.markers for call in marker.spec.parsed.calls("fpca")}


def learnt_freedom(layout: Layout, evaluator: Evaluator) -> int:
    """How many numbers it took to choose the components' span among the splines."""
    bases = [evaluator.bases[call] for call in components_of(layout).values()]
    return sum(len(basis.coefficients) * (len(basis.edges) - len(basis.coefficients)) for basis in bases)
