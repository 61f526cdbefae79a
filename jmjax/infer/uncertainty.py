"""From the observed information to the reported terms' covariance, boundaries and identifiability."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Bool, Float

from jmjax.data.layout import Layout, Name
from jmjax.data.state_layout import StateLayout
from jmjax.infer.blocks import BlockDiagonal
from jmjax.infer.inversion import LARGE, invert_in_place
from jmjax.infer.jacobian import Jacobian
from jmjax.infer.quasi_newton import Ascent
from jmjax.kernels.arrays import Array
from jmjax.kernels.processes import RANGE, SD

# Curvature below this, where 1 was expected, means that the data say nothing in that direction.
FLAT = 3e-5


def invert(
    information: Float[Array, "free free"],
) -> tuple[Float[Array, "free free"], Float[Array, "free flat"], Float[Array, " free"] | None]:
    """A positive definite inverse, the flat directions (where it is 1), and one that curves upwards."""
    if len(information) >= LARGE:
        found = invert_in_place(information.copy())
        # Its norm bounds its largest eigenvalue.
        if found is not None and np.linalg.norm(found) < 1 / FLAT:
            return found, np.zeros((len(found), 0)), None
    values, vectors = np.linalg.eigh(information)
    flat = abs(values) < FLAT
    inverse = (vectors / np.where(flat, 1.0, abs(values))) @ vectors.T
    return inverse, vectors[:, flat], vectors[:, 0] if values[0] < -1e-3 else None


def _label_errors(layout: Layout, labels: Array, values: Array, sizes: Array, loose: Array) -> None:
    """The limits of serial processes, blocks of effects and residual correlations."""
    for k, (part, term) in enumerate(layout.coefficients):
        marker = layout.spec.markers.get(part)
        if layout.is_folded[k] and values[k] < 0.01 * sizes[k]:
            labels[k] = "variance of zero"
        elif (
            marker
            and marker.serial
            and term in (SD, RANGE, "sigma")
            and loose[k - (term == RANGE) : k + 1].any()
        ):
            # A range follows its standard deviation, and may run off with it.
            labels[k] = "at or near a limit of the serial process"
        elif loose[k] and layout.kinds[k] == "error_cor":
            labels[k] = "perfect correlation" if abs(values[k]) > 0.999 else "not determined by the data"


@dataclass(frozen=True)
class Reported:
    """The reported terms at one point, linearised in the optimiser's coordinates."""

    values: Float[Array, " reported"]
    jacobian: Jacobian
    # What each of the optimiser's steps does to the free vector.
    tangent: BlockDiagonal
    # Terms at the edge of their range, with a label: they have no standard error.
    boundary: dict[Name, str]
    interior: Bool[Array, " reported"]
    # Other terms that move along a flat direction. Rotations of a singular factor move none.
    undetermined: Bool[Array, " reported"]
    covariance_rank: int
    # The last inverse information that `variances` was given, and its answer.
    _known: list[Array] = field(default_factory=lambda: [None, None])

    @classmethod
    def at(
        cls,
        layout: Layout,
        free: Float[Array, " free"],
        tangent: BlockDiagonal,
        sizes: Float[Array, " free"],
        flat: Float[Array, "free flat"],
        held: Array,
    ) -> "Reported":
        """`sizes` are rough standard errors. `held` labels the terms that a prior holds on an edge."""
        values, kinds = layout.to_reported(free), layout.kinds
        jacobian, loose = Jacobian.at(layout, free, sizes), np.zeros(len(values), bool)
        if flat.size:
            lengths = jacobian.variances(tangent.around(np.eye(len(free))))
            loose = ((jacobian @ (tangent @ flat)) ** 2).sum(1) > 0.05**2 * lengths
        # A term is on its boundary when it is within a hundredth of a standard error of it.
        margins = 0.01 * layout.factor(sizes)
        vanished = values[kinds == "sd"] < np.linalg.norm(margins, axis=1)
        perfect = (1 - abs(values) < 1e-6) & ((kinds == "cor") | (kinds == "loading"))
        for k in np.flatnonzero(perfect).tolist():
            perfect[k] = 1 - abs(values[k]) < max(0.01 * np.linalg.norm(jacobian.rows([k]) @ tangent), 1e-14)
        labels = np.full(len(values), "", object)
        labels[: len(held)] = held
        labels[loose & np.isin(kinds, ["cor", "loading"])] = "not determined by the data"
        for event in (event for event in layout.events if event.baseline.has_limit):
            own = np.array(layout.baseline_of(event))
            labels[own[loose[own]]] = "at or near a limit of the baseline's family"
        for name, role in layout.constants.items():
            # As when `df` is infinite, or a link is flat in one stretch.
            k, is_shape = (
                layout.position[name],
                role.link == "log" and not (role.is_scale or role.adds_to_last),
            )
            if is_shape and (loose[k] or values[k] > role.limit / 3):
                labels[k] = "at or near a limit of the family"
        if layout.incidental:
            # Only a Dirichlet process's prior tells near components from a wide one. Many subjects drown it.
            of_components = np.isin(np.arange(len(values)), layout.incidental) | (kinds == "sd")
            labels[loose & of_components] = "not determined by the data"
        if isinstance(layout, StateLayout):
            labels[[k for k in layout.chances if loose[k]]] = "at or near a limit of a chance or a rate"
        labels[perfect & (kinds == "loading")] = "no variance of its own"
        labels[kinds == "sd"] = np.where(vanished, "variance of zero", labels[kinds == "sd"])
        labels[kinds == "cor"] = np.select(
            [vanished[layout.pairs[0]] | vanished[layout.pairs[1]], perfect[kinds == "cor"]],
            ["undefined, because a variance is zero", "perfect correlation"],
            labels[kinds == "cor"],
        )
        _label_errors(layout, labels, values, sizes, loose)
        interior = labels == ""
        boundary = {layout.names[k]: labels[k] for k in np.flatnonzero(~interior)}
        rank = min(int((abs(layout.factor(free)) > margins).any(0).sum()), len(vanished))
        return cls(values, jacobian, tangent, boundary, interior, loose & interior, rank)

    def variances(self, inverse: Float[Array, "free free"]) -> Float[Array, " reported"]:
        """NaN for terms on a boundary."""
        if self._known[0] is not inverse:
            found = self.jacobian.variances(self.tangent.around(inverse))
            self._known[:] = inverse, np.where(self.interior, found, np.nan)
        return self._known[1]

    def shift(self, ascent: Ascent, gradient: Float[Array, " free"], negligible: float = 0.0) -> Array:
        """How far a Newton step along this gradient would move each term, in its standard errors.

        None moves further than the step's own length. If that is `negligible`, a large model says no more.
        """
        step = ascent.newton(gradient)
        if len(step) >= LARGE and (length := abs(step @ gradient) ** 0.5) < negligible:
            return length * self.interior
        variances, moves = self.variances(ascent.settled), abs(self.jacobian @ (self.tangent @ step))
        return np.divide(moves, np.sqrt(abs(variances)), out=np.zeros(len(moves)), where=variances > 0)
