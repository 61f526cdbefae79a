"""Each event's predictor, averaged over subjects and random effects. A difference in it is a log ratio."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jmjax.data.assemble import atom_positions
from jmjax.data.atoms import RATE
from jmjax.data.cohort import Cohort
from jmjax.data.history import moment_after
from jmjax.kernels.arrays import Array
from jmjax.kernels.hazards import EventData, TimeRule
from jmjax.kernels.joint import JointKernel
from jmjax.predict.belief import Belief, Draws
from jmjax.predict.incidence import build_forecasting_kernel
from jmjax.predict.population import (
    CHEAP_DRAWS,
    DRAWS,
    Lanes,
    at_origin,
    over_population,
    projected,
    with_estimate,
)
from jmjax.runtime.compilation import executable, on_device
from jmjax.runtime.threads import map_on_cores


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
        with np.errstate(all="ignore"):
            curves = np.reshape([curve(times) for curve in risk.curves], (-1, len(times)))[risk.curve_of_atom]
            found[:, k] = coefficients[:, in_hazard] * coefficients[:, in_marker] * multipliers @ curves
    if belief.best is None:
        found[0] = found[1:].mean(0)
    if bent:
        found += over_population(belief, cohort, through, functools.partial(_mean_bends, times))
    return found


def _mean_bends(times: Float[Array, " time"], lanes: Lanes, draws: Draws) -> Float[Array, "draw event time"]:
    kernel = build_forecasting_kernel(lanes.history.past)

    def sums(batch: int) -> Float[Array, "draw event time"]:
        who, points = lanes.subject[batch], lanes.points[batch]
        # The kernel works out a rate where a piece ends in an event.
        bounds = np.tile(times[:, None], (2, 1, len(who)))
        events = tuple(
            replace(e, bounds=bounds, events=np.ones_like(bounds[0])) for e in at_origin(lanes, who)
        )
        function, shared = executable(_bends, draws[0], points, kernel, events), on_device((kernel, events))

        def at_draw(k: int) -> Float[Array, "event time lane"]:
            return np.asarray(
                function(draws.coefficients[k], draws.factor[k], draws.factor[k] @ points, *shared)
            )

        return np.array(map_on_cores(lambda k: at_draw(k) @ lanes.weights[batch], range(len(draws.factor))))

    return np.sum([sums(batch) for batch in range(len(lanes.subject))], 0)


def _bends(
    draw: Draws, b: Float[Array, "point b lane"], kernel: JointKernel, events: tuple[EventData, ...]
) -> Float[Array, "event time lane"]:
    """The nonlinear terms, summed over the points."""
    (parameters, u), found = projected(draw, b, kernel, events), []
    for hazard, data in zip(kernel.hazards, events, strict=True):
        own = hazard.intensity(parameters, data, TimeRule.gauss(1, 1))
        total = jax.vmap(functools.partial(own.bent, start=jnp.zeros_like(own.times)))(u).sum(0)[:, -1]
        found.append(-total if hazard.accelerated else total)
    return jnp.stack(found)
