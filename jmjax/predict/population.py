"""Curves averaged over subjects' covariates and over the distribution of the random effects.

Each result has the estimate first, then a draw for each draw of the parameters. All populations use the same
draws, so their differences have intervals too.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, cast

import numpy as np
from jaxtyping import Float, Int

from jmjax.data.assemble import build_kernel
from jmjax.data.cohort import Cohort
from jmjax.data.design import Design
from jmjax.data.history import History, moment_after
from jmjax.data.markers import MarkerDesign
from jmjax.data.risk_rows import RiskRows
from jmjax.data.rows import Rows
from jmjax.data.spells import Steps
from jmjax.data.trajectory import Trajectory
from jmjax.data.views import over_clusters
from jmjax.kernels.arrays import Array
from jmjax.kernels.chain import Chain, product, transitions
from jmjax.kernels.hazards import EventData
from jmjax.kernels.joint import JointKernel
from jmjax.kernels.switching import SwitchingKernel
from jmjax.predict.belief import Belief, Draws, over_states
from jmjax.predict.choosing import risk_forecaster
from jmjax.predict.dealing import Variant
from jmjax.predict.markers import population_mean
from jmjax.predict.mixed import Mixed
from jmjax.predict.paths import PathForecaster
from jmjax.predict.points import normal_points, uniform_points
from jmjax.predict.summaries import Sample, Values
from jmjax.predict.switching import at_origin, membership
from jmjax.runtime.compilation import executable, on_device
from jmjax.runtime.threads import map_on_cores
from jmjax.spec.processes import takes_hidden_path
from jmjax.spec.switching import has_states
from jmjax.spec.systems import of_first

DRAWS, CHEAP_DRAWS = 512, 4096
# A lane is a subject with so many values of the random effects. Each draw of the parameters has one batch of
# lanes, and the estimate has many.
LANES, POINTS = 256, 4
# Following states and counts costs more, so its batches are narrower. So many subjects set its steps.
PATH_LANES, SETTLED_ON = 64, 8
FEWEST_BATCHES, MOST_BATCHES = 32, 512

# One normal distribution of the effects with its coefficients, and each lane's chance of it.
Weighed: TypeAlias = tuple[Draws, Float[Array, "*time #lane"]]
# A marker's clusters that may differ in covariates, and their shares in a subject's mean.
Clusters: TypeAlias = list[tuple[Trajectory, Float[Array, " lane"]]]


@dataclass(frozen=True)
class Curves:
    risk: Float[Array, "1+draw event time"]
    # Had nobody left, and among those still free of terminal events.
    mean: Float[Array, "1+draw marker time"]
    survivors: Float[Array, "1+draw marker time"]


@dataclass(frozen=True)
class Lanes:
    """Subjects at the origin, evenly spaced through a cohort, and standard normal points for each."""

    history: History
    subject: Int[Array, "batch lane"]
    weights: Float[Array, "batch lane"]
    points: Float[Array, "batch point b lane"]
    # A further axis of those points, for a mixture.
    uniform: Float[Array, "batch point lane"]

    @classmethod
    def of(cls, design: Design, cohort: Cohort, through: Cohort, batches: int, width: int) -> "Lanes":
        count, size = batches * width, len(design.layout.effects)
        spaced = (2 * np.arange(count) + 1) * len(cohort.ids) // (2 * count)
        chosen, subject, repeats = np.unique(spaced, return_inverse=True, return_counts=True)
        subject, origin = subject.reshape(batches, width), np.full(len(chosen), design.origin)
        axes = size + bool(design.membership)
        points = normal_points(count * POINTS, 0, axes)[0][:, :size].reshape(batches, width, POINTS, size)
        uniform = uniform_points(count * POINTS, axes, False)[:, size:].sum(1).reshape(batches, width, POINTS)
        start = moment_after(design, cohort.take(chosen), origin, through := through.take(chosen))
        first = Steps.of(np.zeros(len(chosen)), *[np.zeros(0, int)] * 3)
        history = History(replace(start, follow_up=replace(start.follow_up, states=first)), origin, through)
        weights = 1 / (repeats[subject] * len(chosen) * POINTS)
        return cls(history, subject, weights, np.ascontiguousarray(points.transpose(0, 2, 3, 1)), uniform.mT)


def over_population(
    belief: Belief,
    cohort: Cohort,
    through: Cohort,
    averages: Callable[[Lanes, Draws], Float[Array, "draw quantity time"]],
    intervals: bool = True,
    logged: Sequence[bool] = (False,),
    width: int = LANES,
) -> Float[Array, "1+draw quantity time"]:
    """Draws move a quantity that is `logged` by a factor."""
    design, belief = belief.design, over_states(belief)
    centre = belief.centre
    draws = belief.draws(DRAWS) if intervals or belief.best is None else centre[:0]
    centre, draws = _with_roots(centre, draws)
    batches = np.clip(1 << ((len(cohort.ids) - 1) // LANES).bit_length(), FEWEST_BATCHES, MOST_BATCHES)
    curves = averages(Lanes.of(design, cohort, through, int(batches) * LANES // width, width), centre)
    if not len(draws):
        return curves
    # One batch is enough to tell how the parameters move a curve.
    few = Lanes.of(design, cohort, through, 1, width)
    moved = averages(few, draws)
    # Normal draws of a covariance's factor are too large on average, so a fit's go around their median.
    middle = quietly(np.nanmedian, moved) if belief.best else averages(few, centre)
    with np.errstate(all="ignore"):
        moved = np.where(np.array(logged, bool)[:, None], moved / middle * curves, moved - middle + curves)
    return np.concatenate([curves if belief.best else quietly(np.nanmean, moved)[None], moved])


def standardise(
    belief: Belief,
    cohort: Cohort,
    times: Float[Array, " time"],
    markers: Sequence[MarkerDesign] = (),
    through: Cohort | None = None,
    intervals: bool = True,
    with_risks: bool = True,
) -> Curves:
    """`through` is as in `read_risk`. Risks are most of the work, and without them everybody survives."""
    spec = belief.design.spec
    names = list(spec.events) if with_risks else []
    events, plain = len(names), all(of_first(spec.events, name).is_plain for name in names)
    logged = [False] * events + [marker.family.link == "log" for marker in markers] * 2

    def averages(lanes: Lanes, draws: Draws) -> Float[Array, "draw quantity time"]:
        kind = _OverStates if lanes.history.past.switches else _Averages
        return kind(belief, lanes, times, markers, names).at(draws)

    width = (
        LANES if plain and not (has_states(spec.latent) and takes_hidden_path(spec.events)) else PATH_LANES
    )
    curves = over_population(belief, cohort, through or cohort, averages, intervals, logged, width)
    risk, mean, survivors = np.split(curves, [events, events + len(markers)], 1)
    return Curves(risk.clip(0, 1), mean, survivors)


def quietly(summary: Callable[..., Array], draws: Float[Array, "draw ..."], **options: object) -> Array:
    """A draw under which nobody survives has no mean among survivors, and there may be no other."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return summary(draws, axis=0, **options)


class _Averages:
    def __init__(
        self,
        belief: Belief,
        lanes: Lanes,
        times: Float[Array, " time"],
        markers: Sequence[MarkerDesign],
        events: Sequence[str],
    ) -> None:
        design, history, self.lanes, self.times = belief.design, lanes.history, lanes, len(times)
        grid = np.broadcast_to(times, (len(history.landmark), len(times)))
        rows = Rows.at_times(history.through or history.past.cohort, grid)
        self.trajectories: list[Clusters] = [
            [
                (Trajectory.at(design.layout, marker, own, design.evaluator, len(times)), share)
                for own, share in over_clusters(marker.spec, rows)
            ]
            for marker in markers
        ]
        # Latent classes act through the markers.
        self.membership, self.centre = membership(history), over_states(belief).centre
        self.terminal = np.array([design.spec.events[name].terminal for name in events], bool)
        self.risks = risk_forecaster(belief, history, grid) if events else None
        if isinstance(self.risks, PathForecaster):
            self.risks.settle_for_all(np.unique(np.linspace(0, len(grid) - 1, SETTLED_ON).astype(int)))

    def at(self, draws: Draws) -> Float[Array, "draw quantity time"]:
        """Each event's risk, each marker's mean, then each marker's mean among survivors."""
        sums = sum(self._sums(batch, draws) for batch in range(len(self.lanes.subject)))
        assert not isinstance(sums, int)
        with np.errstate(invalid="ignore"):
            sums = sums[:, :-1] / sums[:, -1:]
            sums[:, -1 - len(self.trajectories) : -1] /= sums[:, -1:]
        return sums[:, :-1]

    def _sums(self, batch: int, draws: Draws) -> Float[Array, "draw quantity time"]:
        """With the share who survive, and then the share who are in view at all, last."""
        who, points = self.lanes.subject[batch], self.lanes.points[batch]
        trajectories = [[(t[who], share[who]) for t, share in own] for own in self.trajectories]
        rows = None if self.membership is None else self.membership[:, who]
        variants = Variant.each(draws, self.centre, rows, self.lanes.uniform[batch])
        like, of_lanes = replace(variants[0].normals[0][0], mean=None), self.lanes.weights[batch]
        if self.risks:
            (reader, summary), kernel = self.risks.prepare(who), self.risks.kernel
            numbers = np.arange(POINTS * len(who)).reshape(-1, POINTS).T + batch * POINTS * len(who)
            arguments = (numbers, kernel, _at_origin(self.lanes, who), rows, reader)
            function, shared = executable(_incidence, like, points, *arguments), on_device(arguments)

        def at_draw(index: int) -> Float[Array, "quantity time"]:
            return sum(of_one(variant, index) for variant in variants)

        def of_one(variant: Variant, index: int) -> Float[Array, "quantity time"]:
            draw, b = variant.normals[0][index], variant.effects(index, points)
            weights = variant.weights(index, of_lanes)
            risk = np.zeros((POINTS, 0, self.times, len(who)))
            if self.risks and isinstance(summary, Values):
                output = np.asarray(function(draw.coefficients, draw.factor, b, *shared))
                risk = np.moveaxis(summary.values(Sample(draw.coefficients, weights, output)), -1, 0)
            alive = np.maximum(1 - risk[:, self.terminal].sum(1), 0) * weights[:, None]
            each = [
                (own, share * of_lanes * POINTS)
                for own, share in (self._normals(variant, index, rows) if trajectories else ())
            ]
            return np.array(
                [
                    *np.einsum("petl,pl->et", risk, weights),
                    *(
                        sum(
                            (population_mean(t, own) * share) @ part
                            for t, part in clusters
                            for own, share in each
                        )
                        for clusters in trajectories
                    ),
                    *(self._among(alive, clusters, draw, b) for clusters in trajectories),
                    alive.sum((0, 2)),
                    np.full(self.times, weights.sum()),
                ]
            )

        return np.array(map_on_cores(at_draw, range(len(draws))))

    def _normals(self, variant: Variant, index: int, rows: Array) -> Iterable[Weighed]:
        return zip((own[index] for own in variant.normals), variant.chances[:, index], strict=True)

    def _among(
        self, alive: Float[Array, "point time lane"], clusters: Clusters, draw: Draws, b: Array
    ) -> Float[Array, " time"]:
        tiled = np.tile(draw.coefficients, (POINTS, 1))
        return np.einsum("tlp,ptl->t", sum(t.mean(tiled, b) * part[:, None] for t, part in clusters), alive)


class _OverStates(_Averages):
    """Latent states switch from the origin on, as if no event ended them."""

    def __init__(
        self,
        belief: Belief,
        lanes: Lanes,
        times: Float[Array, " time"],
        markers: Sequence[MarkerDesign],
        events: Sequence[str],
    ) -> None:
        super().__init__(belief, lanes, times, markers, events)
        self.chain = cast(SwitchingKernel, build_kernel(lanes.history.past)).chain
        self.elapsed = np.maximum(times - belief.design.origin, 0.0)[:, None]

    def _normals(self, variant: Variant, index: int, rows: Array) -> Iterable[Weighed]:
        draw = variant.normals[0][index]
        given = (self.chain, draw.coefficients, rows, self.elapsed)
        chances = np.asarray(executable(_occupied, *given)(*on_device(given)))
        states = (replace(draw, coefficients=own) for own in self.chain.own(draw.coefficients))
        return zip(states, chances, strict=True)

    def _among(
        self, alive: Float[Array, "point time lane"], clusters: Clusters, draw: Draws, b: Array
    ) -> Float[Array, " time"]:
        """The forecasts of risk do not say what state the survivors are in."""
        return np.full(self.times, np.nan)


def _occupied(
    chain: Chain, coefficients: Array, rows: Float[Array, "row lane"], elapsed: Float[Array, "time 1"]
) -> Float[Array, "state time lane"]:
    moves = transitions(chain.switching(coefficients, rows), elapsed)
    return product(chain.first(coefficients, rows)[None, :, None], moves)[0]


def _at_origin(lanes: Lanes, who: Int[Array, " lane"]) -> tuple[EventData, ...]:
    """Each event's covariates, with no time at risk."""
    none = np.zeros((1, len(who)))

    def of(risk: RiskRows) -> EventData:
        last = risk.multiplier_columns(risk.groups.first[who] + risk.groups.count[who] - 1)
        return EventData(np.stack([none, none]), last[:, None], none)

    return tuple(map(of, lanes.history.past.events))


def _incidence(
    draw: Draws,
    b: Float[Array, "point b lane"],
    numbers: Int[Array, "point lane"],
    kernel: JointKernel,
    events: tuple[EventData, ...],
    rows: Float[Array, "row lane"] | None,
    reader: Any,
) -> Float[Array, "point event piece lane"]:
    parameters = own = draw.parameters
    chances = None
    if isinstance(kernel, SwitchingKernel):
        own, chances = kernel.in_state(parameters, 0)[0], at_origin(kernel, parameters, rows, events)
    u = (kernel.projection(own, events, b.shape[-1]) * b[:, None]).sum(2)
    return reader.reader(kernel, parameters, chances)(u, numbers)


def _with_roots(centre: Any, draws: Any) -> tuple[Any, Any]:
    if isinstance(centre, Mixed):
        first, rest = _with_roots(centre.whole, draws.whole)
        return replace(centre, whole=first), replace(draws, whole=rest)
    roots = _roots(np.concatenate([centre.factor, draws.factor]))
    return replace(centre, factor=roots[:1]), replace(draws, factor=roots[1:])


def _roots(factor: Float[Array, "draw b column"]) -> Float[Array, "draw b b"]:
    """Roots that move smoothly with the covariance, so that all draws share their error of integration."""
    scale = np.sqrt((factor**2).sum(2).mean(0))[:, None] + 1e-150
    left, singular, _ = np.linalg.svd(factor / scale, full_matrices=False)
    return scale * (left * singular[:, None]) @ left.swapaxes(1, 2)


def with_estimate(belief: Belief, count: int = CHEAP_DRAWS) -> Float[Array, "1+draw coefficient"]:
    return np.concatenate([belief.centre.coefficients, belief.coefficients(count)])
