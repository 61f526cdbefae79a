"""Cumulative incidence given the random effects, from a landmark on."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jmjax.data.assemble import build_kernel
from jmjax.data.batches import round_up
from jmjax.data.design import Dataset
from jmjax.data.history import REACH
from jmjax.data.ragged import Groups, pad
from jmjax.kernels.arrays import Array
from jmjax.kernels.baselines.cox import Jumps
from jmjax.kernels.baselines.discrete import Periods
from jmjax.kernels.hazards import EventData, Hazard, TimeRule
from jmjax.kernels.joint import JointKernel, Parameters
from jmjax.predict.accumulated import Accumulation, Accumulations, accumulated
from jmjax.predict.conditional import Alternatives, Read

# No piece of the future is longer than the fitted follow-up over this.
PIECES_IN_SPAN = 8
TIME_NODES, GRADED_TIME_NODES = 4, 7
# Room for so many of a case's echoes lets the next patient share what is compiled.
ROOMY_ECHOES = 4
# Where events cannot share nodes that crowd towards a clock's zero, pieces do: at these shares of follow-up.
NEAR_ZERO = 4.0 ** np.arange(-8, -1)


def build_forecasting_kernel(dataset: Dataset) -> JointKernel:
    """The same for any subjects: it holds at all times, and its events share their time nodes."""
    design = dataset.design
    breaks = [time for risk in dataset.events for curve in risk.curves for time in curve.breaks()]
    kernel = build_kernel(dataset, (design.origin, max([design.origin + design.span, *breaks]) + design.span))
    graded = any(hazard.graded for hazard in kernel.hazards)
    return replace(kernel, hazards=tuple(replace(hazard, graded=graded) for hazard in kernel.hazards))


class Future(eqx.Module):
    """Time from the landmark in pieces that all events share. Padding comes last and has no length."""

    events: tuple[EventData, ...]
    pasts: tuple[Accumulation | None, ...]
    rule: TimeRule
    # From a piece's nodes to the cumulative hazard at each of them.
    partial_sums: Float[Array, "node node"]
    terminal: tuple[bool, ...] = eqx.field(static=True)

    def reader(
        self, kernel: JointKernel, parameters: Parameters, alternatives: Alternatives | None = None
    ) -> Read:
        """Each event's cumulative incidence at the end of each piece, as a function of `u`."""
        even = _clocks_differ(kernel)
        each = [
            (
                replace(h, graded=h.graded and not even).intensity(parameters, data, self.rule),
                past.intensity(h, parameters) if past else None,
            )
            for h, data, past in zip(kernel.hazards, self.events, self.pasts, strict=True)
        ]

        def by_node(u: Float[Array, "u subject"]) -> list[Float[Array, "piece node subject"]]:
            return [intensity.by_node(u, accumulated(past, u)) for intensity, past in each]

        def read(u: Float[Array, "draw u subject"], _: Array) -> Float[Array, "draw event piece subject"]:
            accrued = [own[:, :, :-1] for own in jax.vmap(by_node)(u)]
            return jnp.stack([self._incidence(accrued, k) for k in range(len(accrued))], 1)

        return read

    def _incidence(
        self, accrued: list[Float[Array, "draw piece node subject"]], event: int
    ) -> Float[Array, "draw piece subject"]:
        """Each piece's loss of survival is exact, and shared out, so that risks never add up past one."""
        ending = [rows for k, rows in enumerate(accrued) if self.terminal[k] or k == event]
        total = functools.reduce(jnp.add, ending)
        in_piece = total.sum(2)
        if len(ending) == 1:
            return 1 - jnp.exp(-jnp.cumsum(in_piece, 1))
        survival = jnp.exp(-jnp.cumsum(in_piece, 1))
        lost = jnp.concatenate([jnp.ones_like(survival[:, :1]), survival[:, :-1]], 1) - survival
        so_far = (self.partial_sums[:, :, None] * total[:, :, None]).sum(3)
        alive = jnp.exp(so_far.min(2, keepdims=True) - so_far)
        # A Weibull's first node can carry a correction of either sign.
        share = (accrued[event] * alive).sum(2) / jnp.maximum((total * alive).sum(2), 1e-300)
        return jnp.cumsum(jnp.maximum(lost, 0) * jnp.clip(share, 0, 1), 1)


class Grid:
    """Where each case's future is cut: at the times asked for, at every knot, and to keep pieces short."""

    def __init__(
        self,
        dataset: Dataset,
        kernel: JointKernel,
        landmark: Float[Array, " case"],
        times: Float[Array, "case time"],
        roomy: bool = False,
        shares: Float[Array, " share"] | None = None,
    ) -> None:
        """`dataset` is the `moment_after` the landmarks. `roomy` pads so that the next needs no compiling.

        With `shares`, the way to the last time is cut at those too, and not near the clocks' zeros.
        """
        design, hazards, self.risks = dataset.design, kernel.hazards, dataset.events
        self.landmark, self.times = landmark, np.maximum(times, landmark[:, None])
        self.terminal = tuple(event.terminal for event in design.spec.events.values())
        self.pasts = [
            Accumulations(risk, h, landmark) for risk, h in zip(dataset.events, hazards, strict=True)
        ]
        knots = [time for hazard in hazards for curve in hazard.curves for time in curve.breaks()]
        last, own = self.times.max(1), [_echoes(dataset, landmark)]
        steep = shares is None and _clocks_differ(kernel)
        for risk, hazard in zip(dataset.events, hazards, strict=True):
            on_clock = _baseline_cuts(hazard, design.span * NEAR_ZERO if steep else ())
            if shares is not None and isinstance(hazard.baseline, Periods):
                # The forward equations need all of a period's turns in one piece.
                on_clock = [*hazard.baseline.ends, *on_clock[len(hazard.baseline.breaks()) :]]
            if hazard.clock is None:
                knots += on_clock
            else:
                own.append(np.array(on_clock) - hazard.shift(risk.final_multipliers)[:, None])
        own += [] if shares is None else [landmark[:, None] + np.outer(last - landmark, shares)]
        self.own_breaks, self.breaks = np.hstack(own), _subdivide(knots, design.origin, design.span)
        inside = np.searchsorted(self.breaks, last) - np.searchsorted(self.breaks, landmark, "right")
        inside += ((self.own_breaks > landmark[:, None]) & (self.own_breaks < last[:, None])).sum(1)
        least = np.searchsorted(self.breaks, design.origin + design.span) + self.own_breaks.shape[1]
        self.pieces = round_up(max(inside.max(), least * roomy) + times.shape[1])
        count = GRADED_TIME_NODES if hazards[0].graded else TIME_NODES
        self.rule, self.partial_sums = _time_rule(count * min(max(h.sharpness for h in hazards), 2))

    def pieces_of(
        self, who: Int[Array, " lane"]
    ) -> tuple[Float[Array, "2 piece lane"], Int[Array, "time lane"]]:
        """With the piece that ends at each time."""
        landmark, times = self.landmark[who], self.times[who].T
        last = times.max(0)
        breaks = [np.where(b > landmark, b, last) for b in (self.breaks[:, None], self.own_breaks[who].T)]
        ends = np.minimum(np.sort(np.concatenate([times, *breaks]), 0), last)
        ends = np.pad(ends, ((0, self.pieces), (0, 0)), mode="edge")[: self.pieces]
        return np.stack([np.concatenate([landmark[None], ends[:-1]]), ends]), (ends < times[:, None]).sum(1)

    def future(self, who: Int[Array, " lane"]) -> tuple[Future, Int[Array, "time lane"]]:
        (bounds, piece), none = self.pieces_of(who), np.zeros((1, len(who)))
        events = tuple(EventData(bounds, risk.multipliers_ahead(who, bounds), none) for risk in self.risks)
        pasts = tuple(past.of(who) for past in self.pasts)
        return Future(events, pasts, self.rule, self.partial_sums, self.terminal), piece


def _echoes(dataset: Dataset, landmark: Float[Array, " case"]) -> Float[Array, "case echo"]:
    """When a covariate's changes before the landmark will reach a hazard. Padding is at time 0."""
    # Complex numbers sort by subject, then time.
    keys = [case + 1j * time for risk in dataset.events for case, time in risk.echoes]
    if not keys:
        return np.zeros((len(landmark), 0))
    every = np.unique(np.concatenate(keys))
    every = every[every.imag > landmark[every.real.astype(int)]]
    groups = Groups.of(every.real.astype(int), len(landmark))
    rows, real = pad(groups.first, groups.count, round_up(max(groups.count.max(), ROOMY_ECHOES)))
    return (np.append(every.imag, 0.0)[rows] * real).T


def _clocks_differ(kernel: JointKernel) -> bool:
    return any(hazard.clock is not None or hazard.accelerated for hazard in kernel.hazards)


def _baseline_cuts(hazard: Hazard, near_zero: Iterable[float]) -> list[float]:
    """On its own clock. Whoever is not cured by the horizon has the event in one short piece."""
    horizon = None if hazard.cure is None else hazard.cure.horizon
    cuts = hazard.baseline_breaks() + ([] if horizon is None else [float(horizon) * (1 + 1e-9)])
    cuts += hazard.baseline.large_jumps() if isinstance(hazard.baseline, Jumps) else []
    return [*cuts, *near_zero] if hazard.graded or hazard.accelerated else cuts


def _subdivide(knots: list[float], origin: float, span: float) -> Float[Array, " break"]:
    edges = np.unique(np.clip([origin, origin + REACH * span, *knots], origin, origin + REACH * span))
    counts = np.ceil(np.diff(edges) * PIECES_IN_SPAN / span - 1e-6).clip(1).astype(int)
    parts = (np.linspace(a, b, n, endpoint=False) for a, b, n in zip(edges, edges[1:], counts, strict=False))
    return np.concatenate(list(parts))


@functools.cache
def _time_rule(count: int) -> tuple[TimeRule, Float[Array, "node node"]]:
    rule = TimeRule.gauss(count, count)
    nodes, powers = rule.nodes[:-1, None], np.arange(1, count + 1)
    return rule, (nodes**powers / powers) @ np.linalg.inv(nodes ** (powers - 1)) / rule.weights[:-1]
