"""Curves averaged over subjects' covariates and over the distribution of the random effects.

Each result has the estimate first, then a draw for each draw of the parameters. All populations use the same
draws, so their differences have intervals too.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float

from jmjax.data.assemble import atom_positions
from jmjax.data.atoms import RATE
from jmjax.data.cohort import Cohort
from jmjax.data.history import moment_after
from jmjax.data.layout import Layout
from jmjax.data.markers import MarkerDesign
from jmjax.data.moments import weigh_atoms
from jmjax.data.risk import RiskRows
from jmjax.data.rows import Rows
from jmjax.kernels.arrays import Array
from jmjax.kernels.joint import JointKernel, Parameters
from jmjax.predict.belief import Belief, Draws
from jmjax.predict.incidence import Future, Grid, build_forecasting_kernel
from jmjax.predict.markers import Trajectory
from jmjax.predict.points import normal_points
from jmjax.runtime.compilation import executable, on_device
from jmjax.runtime.threads import map_on_cores

DRAWS, CHEAP_DRAWS = 512, 4096
# A lane is a subject with so many values of the random effects. Each draw of the parameters has one batch of
# lanes, and the estimate has many.
LANES, POINTS = 256, 4
FEWEST_BATCHES, MOST_BATCHES = 32, 512


@dataclass(frozen=True)
class Curves:
    risk: Float[Array, "1+draw event time"]
    # Had nobody left, and among those still free of terminal events.
    mean: Float[Array, "1+draw marker time"]
    survivors: Float[Array, "1+draw marker time"]


def standardise(
    belief: Belief,
    cohort: Cohort,
    times: Float[Array, " time"],
    markers: Sequence[MarkerDesign] = (),
    through: Cohort | None = None,
    intervals: bool = True,
) -> Curves:
    """`through` is as in `read_risk`."""
    centre = belief.centre
    draws = belief.draws(DRAWS) if intervals or belief.best is None else centre[:0]
    roots = _roots(np.concatenate([centre.factor, draws.factor]))
    centre, draws = replace(centre, factor=roots[:1]), replace(draws, factor=roots[1:])

    def averages(batches: int, draws: Draws) -> Float[Array, "draw quantity time"]:
        return _Lanes(belief, cohort, through or cohort, times, markers, batches).averages(draws)

    batches = np.clip(1 << ((len(cohort.ids) - 1) // LANES).bit_length(), FEWEST_BATCHES, MOST_BATCHES)
    curves = averages(int(batches), centre)
    if len(draws.coefficients):
        # One batch is enough to tell how the parameters move a curve.
        moved = averages(1, draws)
        # Normal draws of a covariance's factor are too large on average, so a fit's go around their median.
        middle = quietly(np.nanmedian, moved) if belief.best else averages(1, centre)
        logged = [False] * len(belief.design.layout.events) + [m.family.link == "log" for m in markers] * 2
        with np.errstate(all="ignore"):
            moved = np.where(
                np.array(logged, bool)[:, None], moved / middle * curves, moved - middle + curves
            )
        curves = np.concatenate([curves if belief.best else quietly(np.nanmean, moved)[None], moved])
    events = len(belief.design.layout.events)
    risk, mean, survivors = np.split(curves, [events, events + len(markers)], 1)
    return Curves(risk.clip(0, 1), mean, survivors)


def quietly(summary: Callable[..., Array], draws: Float[Array, "draw ..."], **options: object) -> Array:
    """A draw under which nobody survives has no mean among survivors, and there may be no other."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return summary(draws, axis=0, **options)


class _Lanes:
    def __init__(
        self,
        belief: Belief,
        cohort: Cohort,
        through: Cohort,
        times: Float[Array, " time"],
        markers: Sequence[MarkerDesign],
        batches: int,
    ) -> None:
        design, count = belief.design, batches * LANES
        spaced = (2 * np.arange(count) + 1) * len(cohort.ids) // (2 * count)
        chosen, subject, repeats = np.unique(spaced, return_inverse=True, return_counts=True)
        cohort, through = cohort.take(chosen), through.take(chosen)
        self.subject = subject.reshape(batches, LANES)
        self.weights = 1 / (repeats[self.subject] * len(chosen) * POINTS)
        size = len(design.layout.effects)
        points = normal_points(count * POINTS, 0, size)[0]
        self.points = points.reshape(batches, LANES, POINTS, size).transpose(0, 2, 3, 1)
        grid = np.broadcast_to(times, (len(chosen), len(times)))
        self.trajectories = [
            Trajectory.at(design, m, Rows.at_times(through, grid), len(times)) for m in markers
        ]
        origin = np.full(len(chosen), design.origin)
        self.start = moment_after(design, cohort, origin, through)
        self.multipliers = [risk.final_multipliers for risk in self.start.events]
        self.kernel = build_forecasting_kernel(self.start)
        self.grid = Grid(self.start, self.kernel, origin, grid) if self.multipliers else None
        self.times = len(times)

    def averages(self, draws: Draws) -> Float[Array, "draw quantity time"]:
        """Each event's risk, each marker's mean, then each marker's mean among survivors."""
        sums = sum(self._sums(batch, draws) for batch in range(len(self.subject)))
        assert not isinstance(sums, int)
        with np.errstate(invalid="ignore"):
            sums[:, -1 - len(self.trajectories) : -1] /= sums[:, -1:]
        return sums[:, :-1]

    def _sums(self, batch: int, draws: Draws) -> Float[Array, "draw quantity time"]:
        """With the share who survive last."""
        who, weights = self.subject[batch], self.weights[batch]
        points, trajectories = np.ascontiguousarray(self.points[batch]), [t[who] for t in self.trajectories]
        if self.grid:
            future, piece = self.grid.future(who, [own[:, who] for own in self.multipliers])
            function = executable(_incidence, draws[0], points, self.kernel, future)
            shared = on_device((self.kernel, future))

        def at_draw(index: int) -> Float[Array, "quantity time"]:
            draw = draws[index]
            b, risk = draw.factor @ points, np.zeros((POINTS, 0, self.times, LANES))
            if self.grid:
                risk = np.asarray(function(draw.coefficients, draw.factor, b, *shared))[:, :, piece[:, 0]]
            terminal = np.array(self.grid.terminal if self.grid else (), bool)
            alive = np.maximum(1 - risk[:, terminal].sum(1), 0) * weights
            means = [t.mean(np.tile(draw.coefficients, (POINTS, 1)), b) for t in trajectories]
            return np.array(
                [
                    *(risk @ weights).sum(0),
                    *(t.population_mean(draw) @ weights * POINTS for t in trajectories),
                    *(np.einsum("tlp,ptl->t", mean, alive) for mean in means),
                    alive.sum((0, 2)),
                ]
            )

        return np.array(map_on_cores(at_draw, range(len(draws.coefficients))))


def _incidence(
    draw: Draws,
    b: Float[Array, "point b lane"],
    kernel: JointKernel,
    future: Future,
) -> Float[Array, "point event piece lane"]:
    parameters = Parameters(draw.coefficients, draw.factor @ draw.factor.T)
    projection = kernel.projection(parameters, future.events, b.shape[-1])
    return future.reader(kernel, parameters)((projection * b[:, None]).sum(2))


def _roots(factor: Float[Array, "draw b column"]) -> Float[Array, "draw b b"]:
    """Roots that move smoothly with the covariance, so that all draws share their error of integration."""
    scale = np.sqrt((factor**2).sum(2).mean(0))[:, None] + 1e-150
    left, singular, _ = np.linalg.svd(factor / scale, full_matrices=False)
    return scale * (left * singular[:, None]) @ left.swapaxes(1, 2)


def with_estimate(belief: Belief) -> Float[Array, "1+draw coefficient"]:
    return np.concatenate([belief.centre.coefficients, belief.draws(CHEAP_DRAWS).coefficients])


def mean_log_hazard(
    belief: Belief, cohort: Cohort, times: Float[Array, " time"], through: Cohort
) -> Float[Array, "1+draw event time"]:
    """Less the baseline. The mean of a term that is linear in the random effects is its value at zero."""
    design = belief.design
    design.spec.require_plain_events("A mean hazard", linear=False)
    bent = any(event.bends for event in design.layout.events)
    centre, draws = belief.centre, belief.draws(DRAWS if bent else CHEAP_DRAWS)
    coefficients = np.vstack([centre.coefficients, draws.coefficients])
    coefficients = np.pad(coefficients, ((0, 0), (0, 1)), constant_values=1)
    found = np.zeros((len(coefficients), len(design.layout.events), len(times)))
    start = moment_after(design, cohort, np.full(len(cohort.ids), design.origin), through)
    for k, risk in enumerate(start.events):
        in_hazard, in_marker = atom_positions(risk, design.layout)
        multipliers = risk.final_multipliers.mean(1) * [a.slot == RATE and not a.effect for a in risk.atoms]
        with np.errstate(all="ignore"):
            curves = np.reshape([curve(times) for curve in risk.curves], (-1, len(times)))[risk.curve_of_atom]
            found[:, k] = coefficients[:, in_hazard] * coefficients[:, in_marker] * multipliers @ curves
            if risk.design.bends:
                found[:, k] += _mean_bends(risk, design.layout, curves, centre, draws)
    if belief.best is None:
        found[0] = found[1:].mean(0)
    return found


def _mean_bends(
    risk: RiskRows, layout: Layout, curves: Float[Array, "atom time"], centre: Draws, draws: Draws
) -> Float[Array, "1+draw time"]:
    """The nonlinear terms, over pairs of a subject and a point. The first batch tells how draws move them."""
    multipliers, count = risk.final_multipliers, MOST_BATCHES * LANES // POINTS
    points = normal_points(count, 0, len(layout.effects))[0].T
    subject = (np.arange(count) * 0.6180339887 % 1 * multipliers.shape[1]).astype(int)
    bent = np.array([atom.slot.kind == "bend" for atom in risk.atoms])
    in_hazard = np.array(atom_positions(risk, layout)[0])[bent]

    def mean(draw: Draws, first: int = 0) -> Float[Array, " time"]:
        lanes = slice(first, first + LANES)
        features = (multipliers[:, None, subject[lanes]] * curves[..., None]).reshape(len(curves), -1)
        parameters = Parameters(draw.coefficients, draw.factor @ draw.factor.T)
        values = weigh_atoms(risk, layout, parameters, features, np.tile(points[:, lanes], curves.shape[1]))
        return (np.append(draw.coefficients, 1.0)[in_hazard] @ values[bent]).reshape(-1, LANES).mean(1)

    batches = np.array([mean(centre[0], first) for first in range(0, count, LANES)])
    moved = [mean(draws[index]) for index in range(len(draws.coefficients))]
    return np.array([batches[0], *moved]) - batches[0] + batches.mean(0)
