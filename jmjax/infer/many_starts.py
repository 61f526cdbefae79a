"""Finding a mixture's best optimum: many searches in step, from points scattered about the pooled fit."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
from jaxtyping import Float

from jmjax.data.curved import smooth_terms
from jmjax.data.mixture_layout import MixtureLayout
from jmjax.infer.blocks import BlockDiagonal
from jmjax.infer.estimate import Failure, Starts
from jmjax.infer.inversion import inverse
from jmjax.infer.mixture_start import MixtureStart, is_skewed
from jmjax.infer.objective import Objective
from jmjax.infer.priors.assign import chosen_priors
from jmjax.infer.quasi_newton import Ascent, climb_together
from jmjax.infer.search import ROUGH, Search
from jmjax.infer.start import Start, free_vector
from jmjax.kernels.arrays import Array
from jmjax.spec.latent import CLASS_PART

# A skew has few optima, and a Dirichlet process many that differ little. Both get the fewest starts.
MOST_STARTS, FEWEST_STARTS = 50, 8
# By default, so many more rounds are tried while only one start has found the best optimum.
MORE_ROUNDS = 2
POOLED_STEPS, FIRST_STEPS, LAST_STEPS = 40, 25, 200
# The share of the starts that is taken to the end, and the fewest.
KEPT, LEAST_KEPT = 1 / 3, 3
# How far apart classes start, beside how far apart subjects are. A hazard's terms are given less.
WIDTHS, IN_HAZARD = (0.5, 0.2, 0.8, 1.1), 0.3
# In the log-likelihood: optima this close are one, and a start that is this far ahead need not have ended.
SAME, UNFINISHED = 0.1, 10.0


def tries_many(start: Start) -> bool:
    if not isinstance(start, MixtureStart):
        return False
    return start.layout.membership.near is None and start.layout.latent.has_optima


def begin(search: Search) -> None:
    """Move a new search to where it should climb from."""
    search.run_em()
    if not tries_many(search.start):
        return
    start = cast(MixtureStart, search.start)
    layout = start.layout
    search.progress.begin("trying many starts")
    search.evaluate()
    if layout.estimated == layout.single.estimated * len(layout.mixture.effects):
        # Equal classes stay equal, so this fits the ordinary model with no kernel of its own.
        search.climb(5 * ROUGH, POOLED_STEPS)
        search.centre_on(search.free, search.objective.accuracy)
    latent = layout.latent
    usual = min(start.starts_a_class * latent.classes, MOST_STARTS)
    count = latent.starts or (FEWEST_STARTS if latent.is_process or is_skewed(layout) else usual)
    scatter, heats = _Scatter(start, search), None if latent.starts else _for_heats(search)
    ends: list[tuple[float, Array]] = []
    for done in range(1 + MORE_ROUNDS * (latent.starts is None and not latent.is_process)):
        points = [scatter.point(done * count + k) for k in range(count)]
        ends += (heats and _race(search, points, *heats)) or _race(search, points, search.objective, 1.0)
        best, x = max(ends, key=lambda end: end[0], default=(-np.inf, None))
        if (reached := sum(bool(value > best - SAME) for value, _ in ends)) > 1:
            break
    if x is None:
        raise Failure("No start gave a finite likelihood. Look for extreme values, or fit fewer classes.")
    search.starts, search.ascent.x = Starts((done + 1) * count, len(ends), reached), x
    search.centre_on(search.free if (found := in_order(search)) is None else found, search.objective.accuracy)


def _for_heats(search: Search) -> tuple[Objective, float] | None:
    """A subsample for the starts to climb on first, and how many subjects each of its own stands for."""
    few = search.start.few_of(search.likelihood, small=True)
    return few and (replace(search.objective, likelihood=few[0]), few[1])


def _evaluated(ascents: list[Ascent], objective: Objective) -> list[Ascent]:
    for ascent, found in zip(ascents, objective.at_many([a.x for a in ascents]), strict=True):
        ascent.value, ascent.gradient = found
    return [a for a in ascents if np.isfinite([a.value, *a.gradient]).all()]


def _race(
    search: Search, points: list[Array], heats: Objective, weight: float
) -> list[tuple[float, Float[Array, " free"]]]:
    """The value and place of each start that was taken to the end."""
    objective, undo = search.objective, search.objective.scale.map(np.linalg.inv)
    moves = (search.chart.point(search.layout, free) - objective.centre for free in points)
    ascents = _evaluated([Ascent(undo @ move, search.ascent.inverse) for move in moves], heats)
    climb_together(ascents, heats.at_many, ROUGH * weight**0.5, search.reach, FIRST_STEPS)
    ascents = sorted(ascents, key=lambda a: -a.value)[: max(round(KEPT * len(points)), LEAST_KEPT)]
    climb_together(ascents, heats.at_many, ROUGH / 2 * weight**0.5, search.reach, LAST_STEPS)
    copies = Counter(ascents)
    if heats is not objective:
        # A subsample finds the optima, but ranks close ones badly.
        copies = Counter(next(a for a in ascents if abs(a.value - b.value) < SAME * weight) for b in ascents)
        ascents = _evaluated(list(copies), objective)
        climb_together(ascents, objective.at_many, ROUGH / 2, search.reach, LAST_STEPS)
    # A class of a few subjects can run off to a spike, or to where the rule in time overstates it.
    coarse = objective.at_many([a.x for a in ascents], objective.accuracy.coarser_time())
    return [
        (a.value - np.nan_to_num(abs(a.value - value), nan=np.inf) - UNFINISHED * (a.remaining > ROUGH), a.x)
        for a, (value, _) in zip(ascents, coarse, strict=True)
        for _ in range(copies[a])
    ]


def in_order(search: Search) -> Float[Array, " free"] | None:
    """The same point with its classes in order, unless it is so already or the labels are not free."""
    start, layout = search.start, cast(MixtureLayout, search.layout)
    if not isinstance(start, MixtureStart) or layout.membership.near is not None:
        return None
    order = start.order(search.free[: len(layout.coefficients)])
    if (order == np.arange(len(order))).all() or not is_exchangeable(layout):
        return None
    return layout.relabelled(search.free, order)


def order_process(search: Search) -> None:
    """Relabel a Dirichlet process where the search has ended, since any further climb reorders its twins.

    That is linear in the coordinates, so the steps move with it and the curvature in them stays.
    """
    start, layout, objective = search.start, cast(MixtureLayout, search.layout), search.objective
    if layout.incidental and layout.latent.covariance_by != CLASS_PART and in_order(search) is not None:
        order = cast(MixtureStart, start).order(search.free[: len(layout.coefficients)])
        objective.centre, objective.correction = layout.relabelled(objective.centre, order), None
        objective.scale = objective.scale.through(lambda step: layout.relabelled(step, order))


def is_exchangeable(layout: MixtureLayout) -> bool:
    """Whether the prior is the same for every order of the classes."""
    mixture, stated = layout.mixture, {name: repr(own) for name, (_, own) in chosen_priors(layout).items()}
    deviations = (
        len(layout.coefficients) + mixture.effects.T if layout.latent.covariance_by == CLASS_PART else ()
    )
    alike = all(
        len({stated.get(layout.names[k]) for k in own}) == 1 for own in (*mixture.coefficients.T, *deviations)
    )
    return alike and not any(layout.names[k] in stated for k in layout.contrasts)


@dataclass
class _Scatter:
    """Starts whose classes differ about as subjects do. Each depends on its number and the pooled fit."""

    start: MixtureStart
    search: Search

    def __post_init__(self) -> None:
        layout, single = self.start.layout, self.start.layout.single
        self.centre = self.search.layout.parameters(self.search.free)
        rough = self.start.single.rough(single, self.start.pooled(self.centre))
        held = [k for event in single.events for k in single.baseline_of(event)]
        held += [k for term in smooth_terms(single) for k in term.penalised]
        self.moved = np.setdiff1d(np.flatnonzero(layout.differs), held)
        information = BlockDiagonal(rough.parts).dense()[np.ix_(self.moved, self.moved)] / self.start.subjects
        sizes = [1.0 if single.names[k][0] in single.spec.predictors else IN_HAZARD for k in self.moved]
        self.root = np.array(sizes)[:, None] * np.linalg.cholesky(inverse(information))
        self.effects = rough.factor[layout.mixture.shifted]

    def point(self, number: int) -> Float[Array, " free"]:
        layout = cast(MixtureLayout, self.search.layout)
        mixture, single, width = layout.mixture, layout.single, WIDTHS[number % len(WIDTHS)]
        random, coefficients = np.random.default_rng(number), self.centre.coefficients.copy()

        def normal(root: Float[Array, "row column"], count: int) -> Float[Array, "count row"]:
            return width * random.standard_normal((count, root.shape[1])) @ root.T

        steps = normal(self.root, mixture.classes)
        coefficients[mixture.coefficients[:, self.moved]] += steps - steps.mean(0)
        for event in (event for event in single.events if layout.differs[single.baseline_of(event)].any()):
            for own in mixture.coefficients[:, single.baseline_of(event)]:
                coefficients[own] += event.baseline.start(random.normal(0, width)) - event.baseline.start(0.0)
        coefficients[mixture.membership[:, :1]] += normal(np.eye(1), mixture.classes - 1)
        if mixture.shifts.size:
            coefficients[mixture.shifts] = 2**0.5 * normal(self.effects, mixture.classes - 1)
        sizes = np.exp(normal(np.eye(1), len(mixture.effects)) * (layout.latent.covariance_by == CLASS_PART))
        covariance = self.centre.covariance[: layout.estimated, : layout.estimated]
        covariance = covariance + 1e-4 * np.diag(self.start.variances)
        for own, size in zip(mixture.effects if layout.estimated else (), sizes, strict=False):
            covariance[np.ix_(own, own)] *= size
        if is_skewed(layout):
            # In mirrored pairs, with about the same spread.
            axis = np.random.default_rng(number // 2).standard_normal(self.effects.shape[1])
            skew = coefficients[mixture.terms] = (-1) ** number * self.effects @ axis / np.linalg.norm(axis)
            covariance *= 1 - (1 - 2 / np.pi) / len(skew)
        return layout.adopt(self.start.layout, free_vector(self.start.layout, coefficients, covariance))
