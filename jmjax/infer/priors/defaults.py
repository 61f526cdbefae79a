"""The scales of the default priors, read from the data so that no unit matters."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jmjax.data.markers import MarkerVisits
from jmjax.infer.scaling import inverse
from jmjax.infer.start import Start
from jmjax.kernels.arrays import Array
from jmjax.kernels.joint import Parameters

# How many of a part's units its predictor may plausibly move, in each independent direction.
WIDTH = 2.5
LKJ_CONCENTRATION = 2.0
# Gamma(shape, rate) for a P-spline's penalty (Lang and Brezger 2004).
SMOOTHING = (1.0, 0.005)
# The same for a ridge's precision and a lasso's rate: heavy tails around 0.1 per standard deviation.
RIDGE = (0.5, 0.005)
LASSO = (1.0, 0.1)
# EM stops short of a variance of zero, which would leave an association with no scale at all.
EM_STEPS = 30
EM_SUBJECTS = 5000


@dataclass(frozen=True)
class Scales:
    """A marker's unit is its family's; a hazard's is 1 on the log scale."""

    # Mean products of each part's columns, in that part's unit.
    products: Float[Array, "coefficient coefficient"]
    # A constant predictor at the part's mean.
    centre: Float[Array, " coefficient"]
    # Each column's standard deviation, in that part's unit.
    spreads: Float[Array, " coefficient"]
    # A large value for each `sigma` and each random effect's standard deviation.
    sizes: Float[Array, " coefficient+b"]
    # Subjects for a marker, events for a hazard.
    counts: dict[str, int]

    @classmethod
    def of(cls, start: Start) -> "Scales":
        dataset, layout = start.dataset, start.dataset.design.layout
        count, parameters = len(layout.coefficients), _markers_alone(start)
        products, centre, spreads = np.zeros((count, count)), parameters.coefficients.copy(), np.zeros(count)
        sizes, counts = np.zeros(count + len(layout.effects)), {}
        for marker in dataset.markers:
            name, response = marker.design.name, marker.linearised[0]
            own, gram = layout.coefficients_of(name), marker.gram / len(response)
            fixed = own[: len(marker.fixed)]
            centre[fixed] = inverse(gram) @ marker.fixed.mean(1) * response.mean()
            # Without an intercept, the other terms must carry the mean too.
            missed = np.mean((response.mean() - centre[fixed] @ marker.fixed) ** 2)
            unit = np.sqrt(marker.design.family.prior_unit(response) ** 2 + missed)
            products[np.ix_(fixed, fixed)], spreads[fixed] = gram / unit**2, marker.fixed.std(1) / unit
            sizes[own[len(fixed) :]] = unit
            reach = np.diag(inverse(marker.random @ marker.random.T / len(response)))
            sizes[count + np.array(layout.effects_of(name), int)] = unit * np.sqrt(reach)
            counts[name] = len(marker.groups.count)
        for moments in start.moments:
            name = moments.part
            own = layout.coefficients_of(name)
            products[np.ix_(own, own)] = moments.of_columns(moments.over_subjects, layout, parameters)[1:, 1:]
            counts[name] = moments.risk.count
            for k in layout.effects_of(name):
                sizes[count + k] = moments.risk.mean_square(layout.effects[k]) ** -0.5
        for event in layout.events:
            products[np.ix_(*[layout.baseline_of(event)] * 2)] += WIDTH**2 * event.baseline.prior_precision()
        for term, spread in start.spreads(parameters).items():
            spreads[layout.position[term]] = spread
        return cls(products, centre, spreads, sizes, counts)

    def whitening(self, taken: Float[Array, "taken coefficient"]) -> Float[Array, "default coefficient"]:
        """Zellner's prior on the predictors, given the combinations that have priors of their own."""
        from scipy.linalg import null_space

        norms = np.sqrt(np.diag(self.products))
        norms[norms == 0] = 1
        taken = taken / norms
        left = (
            null_space(taken / np.linalg.norm(taken, axis=1, keepdims=True))
            if len(taken)
            else np.eye(len(norms))
        )
        projected = left.T @ (self.products / norms / norms[:, None])
        return np.linalg.solve(np.linalg.cholesky(projected @ left), projected) * norms / WIDTH


def _markers_alone(start: Start) -> Parameters:
    """The start, with each marker's own estimate of its covariance.

    The start shares the variance equally among the effects. That can overstate a slope's tenfold, which
    would make the prior of its association as many times too tight.
    """
    layout = start.dataset.design.layout
    parameters = layout.parameters(start.point)
    covariance = parameters.covariance.copy()
    for marker in (marker for marker in start.dataset.markers if len(marker.random)):
        own = np.ix_(*[layout.effects_of(marker.design.name)] * 2)
        coefficients = parameters.coefficients[layout.coefficients_of(marker.design.name)]
        noise = marker.linearised[1] or np.exp(2 * coefficients[-1])
        covariance[own] = _em_covariance(marker, coefficients[: len(marker.fixed)], noise, covariance[own])
    return Parameters(parameters.coefficients, covariance)


def _em_covariance(
    marker: MarkerVisits, fixed: Float[Array, " column"], noise: float, covariance: Float[Array, "b b"]
) -> Float[Array, "b b"]:
    groups, compressed = marker.groups, marker.compressed
    seen = np.flatnonzero(groups.count)
    # Evenly through the subjects' mean values, which depends on no id, row order or unit.
    chosen = seen[np.argsort(groups.sum(marker.response)[seen] / groups.count[seen])][
        :: -(-len(seen) // EM_SUBJECTS)
    ]
    root = np.moveaxis(compressed.root[..., chosen], -1, 0)
    residual = np.einsum("ecs,c->se", compressed.between[..., chosen], np.append(-fixed, 1))
    mean = np.zeros(len(covariance))
    for _ in range(EM_STEPS):
        cross = root @ covariance
        gain = np.linalg.solve(cross @ root.mT + noise * np.eye(len(mean)), cross).mT
        moves = (gain @ (residual - root @ mean)[..., None])[..., 0]
        mean, moves = mean + moves.mean(0), moves - moves.mean(0)
        covariance = covariance - (gain @ cross).mean(0) + moves.T @ moves / len(moves)
        covariance = (covariance + covariance.T) / 2
    return covariance
