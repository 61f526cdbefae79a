"""Second moments of a hazard's columns over follow-up, which scale the optimiser and the hazard ratios."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jmjax.data.assemble import atom_positions, picks
from jmjax.data.layout import Layout
from jmjax.data.risk import RiskRows
from jmjax.kernels.arrays import Array
from jmjax.kernels.joint import Parameters

POINTS_AT_ONCE = 2**16


@dataclass(frozen=True)
class HazardMoments:
    """Mean products of 1, the baseline's basis and the atoms: over subjects' time at risk, and at events."""

    risk: RiskRows
    over_subjects: Float[Array, "feature feature"]
    at_events: Float[Array, "feature feature"]

    @classmethod
    def of(cls, risk: RiskRows) -> "HazardMoments":
        start, stop = risk.pieces.bounds
        length = stop - start + 1e-300
        share = length / risk.groups.spread(risk.groups.sum(length))
        last = (risk.groups.first + risk.groups.count - 1)[risk.status]
        # Scattered through each piece, so that functions of time differ even if all follow-up is equal.
        order = np.argsort(np.lexsort((*risk.multiplier_columns(np.arange(len(stop))), stop)))
        scatter = 0.02 + 0.96 * (order * 0.6180339887 % 1)
        return cls(
            risk,
            _mean_products(risk, np.arange(len(stop)), start + scatter * (stop - start), share),
            _mean_products(risk, last, stop[last], np.ones(len(last))),
        )

    def of_columns(
        self, products: Array, layout: Layout, parameters: Parameters
    ) -> Float[Array, "term term"]:
        """Mean products of 1 and the event's terms, with the random effects at their prior."""
        atoms, size = self.risk.atoms, len(layout.effects)
        leading = len(products) - len(atoms)
        own = layout.coefficients_of(self.risk.design.name)
        in_hazard, in_marker = atom_positions(self.risk, layout)
        term = [*range(leading), *(1 + own.index(k) if k in own else -1 for k in in_hazard)]
        gather = picks(term, len(own) + 2)[:, :-1]
        gather[leading:] *= np.append(parameters.coefficients, 1.0)[in_marker, None]
        sources = np.pad(parameters.covariance, (0, 1))
        sources[size, size] = 1
        source = [size] * leading + [
            layout.effects.index(atom.effect) if atom.effect else size for atom in atoms
        ]
        return gather.T @ (products * sources[np.ix_(source, source)]) @ gather


def _mean_products(
    risk: RiskRows, piece: Array, time: Array, weight: Array
) -> Float[Array, "feature feature"]:
    total = 0.0
    for first in range(0, len(time), POINTS_AT_ONCE):
        part = slice(first, first + POINTS_AT_ONCE)
        t = time[part]
        with np.errstate(all="ignore"):
            curves = np.array([curve(t) for curve in risk.curves]).reshape(-1, len(t))
        atoms = (
            risk.multiplier_columns(piece[part])
            * np.where(np.isfinite(curves), curves, 0)[risk.curve_of_atom]
        )
        features = np.vstack([np.ones_like(t), risk.design.baseline.sensitivity(t), atoms])
        total += (features * weight[part]) @ features.T
    return total / weight.sum()
