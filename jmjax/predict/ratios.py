"""Each event's predictor, averaged over subjects and random effects. A difference in it is a log ratio."""

from __future__ import annotations

import functools

import numpy as np
from jaxtyping import Float

from jmjax.data.assemble import atom_positions
from jmjax.data.atoms import RATE
from jmjax.data.cohort import Cohort
from jmjax.data.history import moment_after
from jmjax.data.moments import weigh_atoms
from jmjax.data.risk_rows import RiskRows
from jmjax.kernels.arrays import Array
from jmjax.kernels.joint import Parameters
from jmjax.predict.belief import Belief, Draws
from jmjax.predict.population import (
    CHEAP_DRAWS,
    DRAWS,
    POINTS,
    Lanes,
    over_population,
    with_estimate,
)


@np.errstate(all="ignore")
def mean_predictor(
    belief: Belief, cohort: Cohort, times: Float[Array, " time"], through: Cohort
) -> Float[Array, "1+draw event time"]:
    """Less the baseline, before any event. Its linear terms have their mean where the effects are zero."""
    design = belief.design
    bent = any(event.bends for event in design.layout.events)
    coefficients = with_estimate(belief, DRAWS if bent else CHEAP_DRAWS)
    coefficients = np.pad(coefficients, ((0, 0), (0, 1)), constant_values=1)
    found = np.zeros((len(coefficients), len(design.layout.events), len(times)))
    start = moment_after(design, cohort, np.full(len(cohort.ids), design.origin), through)
    for k, risk in enumerate(start.events):
        in_hazard, in_marker = atom_positions(risk, design.layout)
        multipliers = risk.final_multipliers.mean(1) * [a.slot == RATE and not a.effect for a in risk.atoms]
        found[:, k] = (
            coefficients[:, in_hazard] * coefficients[:, in_marker] * multipliers @ _curves(risk, times)
        )
    if belief.best is None:
        found[0] = found[1:].mean(0)
    if bent:
        found += over_population(belief, cohort, through, functools.partial(_mean_bends, times))
    return found


def _mean_bends(times: Float[Array, " time"], lanes: Lanes, draws: Draws) -> Float[Array, "draw event time"]:
    """The nonlinear terms."""
    start, layout = lanes.history.past, lanes.history.past.design.layout
    found = np.zeros((len(draws.coefficients), len(start.events), len(times)))
    for k, risk in ((k, risk) for k, risk in enumerate(start.events) if risk.design.bends):
        bent = np.array([atom.slot.kind == "bend" for atom in risk.atoms])
        in_hazard, curves = np.array(atom_positions(risk, layout)[0])[bent], _curves(risk, times)
        multipliers = risk.final_multipliers
        for who, weights, points in zip(lanes.subject, lanes.weights, lanes.points, strict=True):
            features = (curves[..., None] * np.tile(multipliers[:, None, who], POINTS)).reshape(len(bent), -1)
            normal = np.tile(np.hstack(points), len(times))
            for row, coefficients, factor in zip(found, draws.coefficients, draws.factor, strict=True):
                values = weigh_atoms(
                    risk, layout, Parameters(coefficients, factor @ factor.T), features, normal
                )
                terms = np.append(coefficients, 1.0)[in_hazard] @ values[bent]
                row[k] += terms.reshape(len(times), -1) @ np.tile(weights, POINTS)
    return found


def _curves(risk: RiskRows, times: Float[Array, " time"]) -> Float[Array, "atom time"]:
    return np.reshape([curve(times) for curve in risk.curves], (-1, len(times)))[risk.curve_of_atom]
