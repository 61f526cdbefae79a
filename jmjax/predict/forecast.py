"""Estimates and quantiles for every case, a batch at a time: what risks and trajectories share."""

from __future__ import annotations

import abc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import jax
import numpy as np
from jaxtyping import Float, Int

from jmjax.data.batches import gather_batch, passing_width, round_up, rows_needed, size_classes
from jmjax.data.factored import has_many_effects
from jmjax.data.history import History
from jmjax.infer.likelihood import suits_factors
from jmjax.kernels.arrays import Array
from jmjax.kernels.hazards import TimeRule
from jmjax.kernels.joint import Batch, JointKernel
from jmjax.predict.belief import Belief, Draws, over_states
from jmjax.predict.conditional import BLOCK, Reader, Round, draw_given_history
from jmjax.predict.incidence import build_forecasting_kernel
from jmjax.predict.mixed import Mixed, components
from jmjax.predict.picking import Picked
from jmjax.predict.points import normal_points
from jmjax.predict.summaries import Drawn, Summary
from jmjax.runtime.calls import Common
from jmjax.runtime.compilation import executable, on_device
from jmjax.runtime.progress import Progress
from jmjax.runtime.threads import map_on_devices

DEFAULT_DRAWS = 1024
# By the dimension left for numerical integration, the points that give a risk to about 0.001.
POINTS_AT_ESTIMATE = (BLOCK, 128, 512, 1024, 1024, 4096, 4096, 8192)
# Up to this many cases go in narrow batches with room to spare, so that the next patient needs no compiling.
FEW_CASES, NARROW, ROOMY_VISITS = 32, 8, 32
# Draws x values x cases that one batch may hold.
CELLS_AT_ONCE = 2**23


@dataclass(frozen=True)
class Plan:
    draws: Draws | Mixed
    # For each of a mixture's components, or for the one model: each point's coefficients, and the rounds.
    parts: list[tuple[Array, list[Common]]]

    @property
    def points(self) -> int:
        return sum(len(coefficients) for coefficients, _ in self.parts)


@dataclass(frozen=True)
class Forecast:
    """A part is an event or a marker."""

    estimate: Float[Array, "case part time"]
    quantiles: Float[Array, "case part time probability"]

    @classmethod
    def joined(cls, parts: Sequence["Forecast"], cases: Sequence[Int[Array, " case"]]) -> "Forecast":
        """In the order of the cases."""
        order = np.argsort(np.concatenate(cases))
        return cls(
            np.concatenate([part.estimate for part in parts])[order],
            np.concatenate([part.quantiles for part in parts])[order],
        )


class Forecaster(abc.ABC):
    # The random effects that are drawn, if they are wanted themselves.
    picked: Picked | None = None
    knows_states: ClassVar[bool] = False

    def __init__(self, belief: Belief, history: History) -> None:
        self.belief, self.history = belief, history
        self.few = len(history.landmark) <= FEW_CASES
        kernel = build_forecasting_kernel(history.past)
        self.factored = belief.keeps_factors and suits_factors(history.past, kernel)
        self.kernel: JointKernel = replace(kernel, mixture=None)
        # What the random effects cannot explain says nothing about them, and its shape depends on the data.
        # It does tell latent classes apart.
        self._drops_within = kernel.mixture is None
        if (gaussian := kernel.gaussian) and self._drops_within:
            without = jax.tree.map(lambda leaf: leaf[:, :, :0], gaussian.within_weights)
            self.kernel = replace(kernel, gaussian=replace(gaussian, within_weights=without))

    @property
    def axes(self) -> int:
        """Those of each point that the effects take, beyond the ones for `u`."""
        return self.picked.axes if self.picked else 0

    @abc.abstractmethod
    def values_per_draw(self) -> int: ...

    @abc.abstractmethod
    def prepare(self, who: Int[Array, " lane"]) -> tuple[Reader, Summary]: ...

    def run(self, probabilities: Sequence[float], count: int | None) -> Forecast:
        everyone = np.arange(len(self.history.landmark))
        return self._forecast(self._plans(probabilities, count), probabilities, everyone)

    @property
    def _drawn_from(self) -> Belief:
        return over_states(self.belief) if self.knows_states else self.belief

    def _plans(self, probabilities: Sequence[float], count: int | None) -> list[Plan]:
        """The first gives the estimate, and the last the quantiles."""
        belief = self._drawn_from
        count, best = count or DEFAULT_DRAWS * self._spare, belief.best
        plans = [] if best is None else [self._plan(best, self._points_at_estimate())]
        if len(probabilities) or best is None:
            plans.append(self._plan(belief.draws(count // BLOCK), count))
        return plans

    def _forecast(
        self, plans: list[Plan], probabilities: Sequence[float], cases: Int[Array, " case"]
    ) -> Forecast:
        """Of these cases, in rising order."""
        rules = tuple(TimeRule.gauss(h.first_time_nodes, h.first_time_nodes) for h in self.kernel.hazards)
        kernel = replace(self.kernel, factored=self.factored and not has_many_effects(self.axes))
        shared = Common((kernel, rules))
        tasks = list(self._tasks(cases, max(plan.points for plan in plans)))

        def forecast(numbered: tuple[int, tuple[Array, int, list[int]]]) -> Forecast:
            index, (who, real, sizes) = numbered
            progress.update(index, len(tasks))
            (reader, summary), batch = self.prepare(who), self._batch(who, sizes)
            data = on_device((batch, reader))

            def of_part(coefficients: Array, rounds: list[Common]) -> Drawn:
                function = executable(draw_given_history, rounds[0].tree, kernel, rules, batch, reader)
                return coefficients, [function(*each.leaves(), *shared.leaves(), *data) for each in rounds]

            def draw(plan: Plan) -> Drawn:
                each = [of_part(*part) for part in plan.parts]
                return plan.draws.joined(each, batch.membership) if isinstance(plan.draws, Mixed) else each[0]

            estimate, quantiles = summary.of([draw(plan) for plan in plans], probabilities)
            return Forecast(estimate[:real], quantiles[:real])

        with Progress(None) as progress:
            progress.begin("predicting")
            parts = map_on_devices(forecast, list(enumerate(tasks)))
        return Forecast.joined(parts, [who[:real] for who, real, _ in tasks])

    def _points_at_estimate(self) -> int:
        count = POINTS_AT_ESTIMATE[min(self.kernel.dimension, len(POINTS_AT_ESTIMATE) - 1)]
        return max(count * self._spare, 512 * bool(self.picked))

    @property
    def _spare(self) -> int:
        """Points that span the modes of latent states mostly fall between them."""
        return 4 if self.kernel.switches and self.kernel.dimension else 1

    def _plan(self, draws: Draws, count: int) -> Plan:
        points = normal_points(count, self.kernel.dimension, self.axes, len(draws) == 1)
        parts = [
            (np.repeat(own.coefficients, count // len(own), 0), [*map(Common, Round.split(own, *points))])
            for own in components(draws)
        ]
        return Plan(draws, parts)

    def _widths(self, draws: int) -> tuple[int, int]:
        """The most lanes in a batch, and the fewest."""
        effects, cases = len(self.belief.design.layout.effects), len(self.history.landmark)
        widest = NARROW if self.few else passing_width(effects, cases, BLOCK)
        while widest > NARROW and widest * draws * self.values_per_draw() > CELLS_AT_ONCE:
            widest //= 4
        return max(widest, NARROW), NARROW

    def _tasks(
        self, cases: Int[Array, " case"], draws: int
    ) -> Iterator[tuple[Int[Array, " lane"], int, list[int]]]:
        """Each batch's cases, how many of them are not padding, and its room for rows."""
        past, count = self.history.past, len(self.history.landmark)
        # Room is made for everyone, so that any of them share the compiled shapes.
        rows = rows_needed(past, np.arange(count), np.ones(count, bool))
        least = np.zeros(len(rows), int)
        # Room to spare would be multiplied by the ways that unseen events may have gone.
        if self.few and not past.fineness:
            least[:] = ROOMY_VISITS
            for k, (risk, hazard) in enumerate(zip(past.events, self.kernel.hazards, strict=True)):
                rows_vary = risk.changes.any() or risk.design.spec.recurrent
                least[k - len(past.events)] = len(hazard.breaks()) + 3 + ROOMY_VISITS * rows_vary
        if self.few and past.switches:
            least[:] = least.max() + ROOMY_VISITS // 2 * bool(past.events)
        widest, narrowest = self._widths(draws)
        size_class = np.zeros(count, int) if self.few else size_classes(rows, past)
        for level in np.unique(size_class[cases]):
            members, width = cases[size_class[cases] == level], max(widest >> 2 * level, narrowest)
            sizes = [round_up(most) for most in np.maximum(rows[:, size_class == level].max(1), least)]
            for first in range(0, len(members), width):
                real = members[first : first + width]
                yield np.pad(real, (0, width - len(real)), mode="edge"), len(real), sizes

    def _batch(self, who: Int[Array, " lane"], sizes: list[int]) -> Batch:
        batch = gather_batch(self.history.past, who, np.ones(len(who), bool), sizes)
        if not ((gaussian := batch.gaussian) and self._drops_within):
            return batch
        return replace(batch, gaussian=replace(gaussian, within=gaussian.within[:, :0, :0]))
