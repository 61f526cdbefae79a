"""Spline and polynomial bases as piecewise polynomial tables. Splines are linear past their boundary."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float

from jmjax.kernels.arrays import Array
from jmjax.kernels.curves import PiecewisePolynomial
from jmjax.runtime import pooled


def b_splines(knots: Float[Array, " knot"], degree: int) -> PiecewisePolynomial:
    """Every B-spline on a full knot sequence, whose first and last `degree` knots are outside or repeated.

    This is the Cox-de Boor recurrence, run on each piece's polynomial.
    """
    edges = knots[degree : len(knots) - degree]
    anchors = np.concatenate([edges[:1], edges])
    # The two tails start as copies of the end pieces.
    interval = degree + np.clip(np.arange(-1, len(edges)), 0, len(edges) - 2)
    table = np.zeros((len(knots) - 1, degree + 1, len(anchors)))
    table[interval, 0, np.arange(len(anchors))] = 1
    for order in range(1, degree + 1):
        left, right = knots[:-order, None, None], knots[order:, None, None]
        times_distance = np.roll(table, 1, axis=1)
        rising = ((anchors - left) * table + times_distance) / np.where(right > left, right - left, 1)
        table = rising[:-1] + (table - rising)[1:]
    table[:, 2:, [0, -1]] = 0
    return PiecewisePolynomial(edges, anchors, table)


def hats(knots: Float[Array, " knot"]) -> PiecewisePolynomial:
    """They join values at the knots by straight lines, and hold the first and the last beyond."""
    lines = b_splines(np.pad(knots, 1, mode="edge"), 1)
    lines.coefficients[:, 1, [0, -1]] = 0
    return lines


def clamped_splines(edges: Float[Array, " edge"], degree: int) -> PiecewisePolynomial:
    """R's `bs()`: the first B-spline is left out in favour of the intercept."""
    full = b_splines(np.pad(edges, degree, mode="edge"), degree)
    return PiecewisePolynomial(full.edges, full.anchors, full.coefficients[1:])


def extended_splines(
    edges: Float[Array, " edge"], degree: int
) -> tuple[PiecewisePolynomial, Float[Array, " column"]]:
    """A P-spline's basis, whose outermost spacings repeat past the boundary, and its knot averages."""
    outside = np.arange(1, degree + 1)
    before = edges[0] - outside[::-1] * (edges[1] - edges[0])
    sequence = np.concatenate([before, edges, edges[-1] + outside * (edges[-1] - edges[-2])])
    return b_splines(sequence, degree), np.convolve(sequence[1:-1], np.ones(degree) / degree, "valid")


def second_differences(knot_averages: Float[Array, " column"]) -> Float[Array, "column-2 column"]:
    """Divided by the spacing, so that with any knots they vanish for a straight line."""
    spacing = np.diff(knot_averages)
    return np.diff(np.diff(np.eye(len(knot_averages)), axis=0) * (spacing.mean() / spacing)[:, None], axis=0)


def natural_splines(edges: Float[Array, " edge"]) -> PiecewisePolynomial:
    """R's `ns()`: cubic splines with no curvature at the boundary."""
    cubic = clamped_splines(edges, 3)
    table = cubic.coefficients
    at_upper = table[:, 2, -2] + 3 * table[:, 3, -2] * (edges[-1] - edges[-2])
    rotation, _ = np.linalg.qr(np.stack([table[:, 2, 1], at_upper], 1), mode="complete")
    return PiecewisePolynomial(cubic.edges, cubic.anchors, np.tensordot(rotation[:, 2:].T, table, 1))


def orthonormal_splines(edges: Float[Array, " edge"]) -> PiecewisePolynomial:
    """The constant 1 and the natural splines, made orthonormal in the mean between the boundary knots."""
    natural = natural_splines(edges)
    table = np.pad(natural.coefficients, ((1, 0), (0, 0), (0, 0)))
    table[0, 0] = 1
    nodes, weights = np.polynomial.legendre.leggauss(4)
    halves = np.diff(edges)[:, None] / 2
    values = PiecewisePolynomial(edges, natural.anchors, table)(
        (edges[:-1, None] + halves * (1 + nodes)).ravel()
    )
    root = np.linalg.cholesky(values * (halves * weights).ravel() @ values.T / np.ptp(edges))
    return PiecewisePolynomial(edges, natural.anchors, np.tensordot(np.linalg.inv(root), table, 1))


def natural_slopes(edges: Float[Array, " edge"]) -> PiecewisePolynomial:
    """A basis for the slopes of natural cubic splines. It is positive and sums to one."""
    quadratic = b_splines(np.pad(edges, 2, mode="edge"), 2)
    # Equal weights on the two outermost leave no curvature at the boundary.
    group = np.clip(np.arange(len(edges) + 1) - 1, 0, len(edges) - 2)
    table = np.tensordot(np.arange(len(edges) - 1)[:, None] == group, quadratic.coefficients, 1)
    table[:, 1:, [0, -1]] = 0
    return PiecewisePolynomial(edges, quadratic.anchors, table)


def integrals(basis: PiecewisePolynomial) -> PiecewisePolynomial:
    """Each column's integral from 0, where every piece but the first is anchored at its left edge."""
    powers = np.arange(1, basis.coefficients.shape[1] + 1)[:, None]
    rising = basis.coefficients / powers
    gains = (rising[..., :-1] * np.diff(basis.anchors) ** powers).sum(1, keepdims=True)
    table = np.concatenate([np.pad(np.cumsum(gains, 2), ((0, 0), (0, 0), (1, 0))), rising], 1)
    table[:, 0] -= PiecewisePolynomial(basis.edges, basis.anchors, table)(np.zeros(1))
    return PiecewisePolynomial(basis.edges, basis.anchors, table)


def polynomials(x: Float[Array, " row"], degree: int, raw: bool) -> PiecewisePolynomial:
    """R's `poly()`: powers of `x`, or combinations of them that are orthonormal over `x`."""
    centre, table = 0.0, np.eye(degree + 1)
    if not raw:
        centre, scale = pooled.mean(x), pooled.std(x)
        triangle = pooled.triangle(np.vander((x - centre) / scale, degree + 1, increasing=True))
        table = (np.linalg.inv(triangle) * np.sign(np.diag(triangle))).T / scale ** np.arange(degree + 1)
    return PiecewisePolynomial(np.zeros(0), np.array([centre]), table[1:, :, None])


def standardised(centre: float, scale: float) -> PiecewisePolynomial:
    return PiecewisePolynomial(np.zeros(0), np.array([centre]), np.array([[[0.0], [1 / scale]]]))


def steps(edges: Float[Array, " edge"]) -> PiecewisePolynomial:
    """An indicator for each interval that the edges cut the line into."""
    return PiecewisePolynomial(edges, np.zeros(len(edges) + 1), np.eye(len(edges) + 1)[:, None, :])
