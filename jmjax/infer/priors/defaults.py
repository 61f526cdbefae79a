"""The scales of the default priors, read from the data so that no unit matters."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float

from jmjax.infer.inversion import inverse
from jmjax.infer.mixture_start import MixtureStart, is_skewed, over_classes
from jmjax.infer.stand_ins import StandIn, whiten
from jmjax.infer.start import Start
from jmjax.infer.state_start import StateStart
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
# The standard deviation of each latent class's own log odds. Much more would favour empty classes.
CLASS_WIDTH = 1.5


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
    # The mean and standard deviation of the logarithm of each term that is a shape.
    shapes: Float[Array, "2 coefficient"]
    # Subjects for a marker, events for a hazard.
    counts: dict[str, int]

    @classmethod
    def of(cls, start: Start) -> "Scales":
        if isinstance(start, StateStart):
            return cls.of(start.single).mixed(start).switching(start)
        if isinstance(start, MixtureStart):
            return cls.of(start.single).mixed(start)
        layout = start.layout
        count, parameters = len(layout.coefficients), _markers_alone(start)
        products, centre, spreads = np.zeros((count, count)), parameters.coefficients.copy(), np.zeros(count)
        sizes, counts = np.zeros(count + layout.estimated), {}
        shapes = np.array([np.zeros(count), np.ones(count)])
        for each in start.stand_ins:
            name, rows, response = each.predictor.name, each.rows, each.rows.response
            fixed, gram = layout.coefficients_of(name)[: len(rows.fixed)], each.gram / len(response)
            # A trait has no level of its own.
            level = response.mean() * (name not in layout.spec.traits)
            centre[fixed] = inverse(gram) @ rows.fixed.mean(1) * level
            # Without an intercept, the other terms must carry the mean too.
            unit = np.sqrt(each.unit**2 + np.mean((level - centre[fixed] @ rows.fixed) ** 2))
            products[np.ix_(fixed, fixed)], spreads[fixed] = gram / unit**2, rows.fixed.std(1) / unit
            for constant, (role, first) in each.constants.items():
                k = layout.position[name, constant]
                if layout.is_folded[k]:
                    sizes[k] = unit * role.spread
                elif role.is_scale:
                    # Under a link, it may be in the unit of the measurements instead of the predictor's.
                    sizes[k] = unit * np.exp(first) / each.noise**0.5
                centre[k], shapes[:, k] = role.usual, (role.usual, role.spread)
                products[k, k] = (role.link != "log") / role.spread**2
            reach = np.diag(inverse(rows.random @ rows.random.T / len(response)))
            sizes[count + np.array(layout.effects_of(name), int)] = unit * np.sqrt(reach)
            counts[name] = start.subjects
        for moments in start.moments:
            name = moments.part
            own = layout.coefficients_of(name)
            products[np.ix_(own, own)] = moments.of_columns(moments.over_subjects, layout, parameters)[1:, 1:]
            counts[name] = moments.events
            for k in layout.effects_of(name):
                sizes[count + k] = moments.risk.mean_square(layout.effects[k]) ** -0.5
        sizes[count:][layout.centre_effects] = start.centre_sizes
        for event in layout.events:
            products[np.ix_(*[layout.baseline_of(event)] * 2)] += WIDTH**2 * event.baseline.prior_precision()
        for term, spread in start.spreads(parameters).items():
            spreads[layout.position[term]] = spread
        return cls(products, centre, spreads, sizes, shapes, counts)

    def mixed(self, start: MixtureStart) -> "Scales":
        """From the ordinary model's, the same for every order of the classes."""
        layout, mixture, count = start.layout, start.layout.mixture, len(self.centre)
        # The precision of independent standard normals' differences from the last of them.
        between, on_effects = (
            np.eye(mixture.classes - 1) - 1 / mixture.classes,
            np.diag(self.sizes[count:][mixture.shifted] ** -2),
        )
        products = over_classes(
            layout,
            self.products,
            np.full(mixture.classes, 1 / mixture.classes),
            np.kron(between, start.gram) * (WIDTH / CLASS_WIDTH) ** 2,
            np.kron(between, on_effects) * (WIDTH**2 if layout.latent.is_process else 1),
            on_effects if is_skewed(layout) else np.zeros(1),
        )
        columns = np.zeros((5, len(products)))
        own = np.array([self.centre, self.spreads, self.sizes[:count], *self.shapes])
        columns[:, mixture.coefficients] = own[:, None]
        columns[1, mixture.membership] = np.sqrt(np.maximum(np.diag(start.gram) - start.gram[0] ** 2, 0))
        for k in mixture.terms:
            role = layout.constants[layout.names[k]]
            columns[[0, 3, 4], k] = role.usual, role.usual, role.spread
        sizes = np.append(columns[2], np.diag(layout.spread(np.diag(self.sizes[count:]))))
        counts = dict.fromkeys(layout.spec.part_names, start.subjects) | self.counts
        return Scales(products, columns[0], columns[1], sizes, columns[3:], counts)

    def switching(self, start: StateStart) -> "Scales":
        """With the rates at which latent states switch, and their hazard ratios."""
        layout, gram, centre, spreads = (
            start.layout,
            start.rates_gram,
            self.centre.copy(),
            self.spreads.copy(),
        )
        products = start.with_chain(
            self.products, (WIDTH / CLASS_WIDTH) ** 2, dict.fromkeys(layout.ratios, 1.0)
        )
        centre[layout.rates[:, 0]] = start.usual_log_rate
        spreads[layout.rates] = np.sqrt(np.maximum(np.diag(gram) - gram[0] ** 2, 0))
        for own in layout.ratios.values():
            spreads[own] = np.sqrt(products[own, own])
        return replace(self, products=products, centre=centre, spreads=spreads)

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
    layout = start.layout
    parameters = layout.parameters(start.point)
    covariance = parameters.covariance.copy()
    for each in (each for each in start.stand_ins if each.measured and len(each.covariance)):
        own = np.ix_(*[layout.effects_of(each.predictor.name)] * 2)
        covariance[own] = _em_covariance(each, covariance[own])
    return Parameters(parameters.coefficients, covariance)


def _em_covariance(stand_in: StandIn, covariance: Float[Array, "b b"]) -> Float[Array, "b b"]:
    rows, fixed, noise = stand_in.rows, stand_in.coefficients, stand_in.noise
    groups, compressed = rows.groups, rows.compressed
    seen = np.flatnonzero(groups.count)
    # Evenly through the subjects' mean values, which depends on no id, row order or unit.
    chosen = seen[np.argsort(groups.sum(rows.response)[seen] / groups.count[seen])][
        :: -(-len(seen) // EM_SUBJECTS)
    ]
    root = compressed.root.take(chosen, -1)
    residual = np.append(-fixed, 1) @ compressed.between.take(chosen, -1)
    mean = np.zeros(len(covariance))
    for _ in range(EM_STEPS):
        whitened = whiten(root, (residual - mean @ root)[:, None], covariance, noise)
        gain = covariance @ whitened[:, :-1]
        moves = np.einsum("kes,ks->es", gain, whitened[:, -1])
        mean, moves = mean + moves.mean(1), moves - moves.mean(1, keepdims=True)
        covariance = covariance + (moves @ moves.T - (gain @ gain.mT).sum(0)) / len(chosen)
        covariance = (covariance + covariance.T) / 2
    return covariance
