"""The scales of the default priors, read from the data so that no unit matters."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jmjax.infer.scaling import inverse
from jmjax.infer.start import Start
from jmjax.kernels.arrays import Array

# How many of a part's units its predictor may plausibly move, in each independent direction.
WIDTH = 2.5
LKJ_CONCENTRATION = 2.0
# Gamma(shape, rate) for a P-spline's penalty (Lang and Brezger 2004).
SMOOTHING = (1.0, 0.005)
# The same for a ridge's precision and a lasso's rate: heavy tails around 0.1 per standard deviation.
RIDGE = (0.5, 0.005)
LASSO = (1.0, 0.1)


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
        count, parameters = len(layout.coefficients), layout.parameters(start.point)
        products, centre, spreads = np.zeros((count, count)), parameters.coefficients.copy(), np.zeros(count)
        sizes, counts = np.zeros(count + len(layout.effects)), {}
        for marker in dataset.markers:
            name, response = marker.design.name, marker.linearised[0]
            unit, own = marker.design.family.prior_unit(response), layout.coefficients_of(name)
            fixed, gram = own[: len(marker.fixed)], marker.fixed @ marker.fixed.T / len(response)
            products[np.ix_(fixed, fixed)], spreads[fixed] = gram / unit**2, marker.fixed.std(1) / unit
            centre[fixed] = inverse(gram) @ marker.fixed.mean(1) * response.mean()
            sizes[own[len(fixed) :]] = unit
            reach = np.diag(inverse(marker.random @ marker.random.T / len(response)))
            sizes[count + np.array(layout.effects_of(name), int)] = unit * np.sqrt(reach)
            counts[name] = len(marker.groups.count)
        for moments in start.moments:
            name = moments.risk.design.name
            own = layout.coefficients_of(name)
            products[np.ix_(own, own)] = moments.of_columns(moments.over_subjects, layout, parameters)[1:, 1:]
            counts[name] = int(moments.risk.status.sum())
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
