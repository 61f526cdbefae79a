"""One event's likelihood: the log hazard at each event, less the hazard accrued while at risk.

The log hazard is the baseline plus a sum of *atoms*. An atom is a hazard coefficient, times a
marker's fixed coefficient or random effect (or one), times a multiplier from the data, times a curve.
Any number of markers and association forms is then one small matrix product. Other atoms make up what a
nonlinear term reads, the odds of cure, the shift of the baseline's clock and the stratum.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jmjax.kernels.arrays import Array, repeated
from jmjax.kernels.baselines import KernelBaseline
from jmjax.kernels.baselines.accelerated import Accelerated
from jmjax.kernels.baselines.cox import OnSegments
from jmjax.kernels.baselines.discrete import PeriodDensity, Periods, log_chance
from jmjax.kernels.bends import Bend
from jmjax.kernels.counts import Checks, partial_sums
from jmjax.kernels.curves import Constant, Curve
from jmjax.kernels.frailties import Frailty, Spread
from jmjax.kernels.intensity import Cure, Effects, Intensity, Law, Linear, Reading, Warp
from jmjax.kernels.lifted import FrailtyFactor, LiftedHazard
from jmjax.kernels.nonlinear.hazard import InGroups, suits_groups
from jmjax.kernels.nonlinear.trees import sharpness, with_time_rule
from jmjax.kernels.parameters import Parameters
from jmjax.kernels.sparse import apply
from jmjax.kernels.special import at_least, finite_exp, is_single, slight
from jmjax.kernels.terms import CoupledTerm, Density, NumericalTerm, RowDensity, Term


class EventData(eqx.Module):
    """Time in pieces within which the hazard is smooth and the covariates are constant.

    Padding comes first and has no length, so the last piece always ends where follow-up does.
    `multipliers` has one row for all pieces when no covariate changes.
    """

    bounds: Float[Array, "2 piece subject"]
    multipliers: Float[Array, "atom #piece subject"]
    # At the end of each piece. A single row is the last piece's.
    events: Float[Array, "#piece subject"]
    # Where a hazard accumulates: the pieces known to have been survived, and those where it starts again.
    survived: Float[Array, "piece subject"] | None = None
    restarts: Float[Array, "piece subject"] | None = None
    # The pieces somewhere in which the event happened. They are not among those survived.
    window: Float[Array, "piece subject"] | None = None
    # In discrete time, the share of its period's hazard that each piece stands, if not all of it.
    shares: Float[Array, "piece subject"] | None = None
    checks: Checks | None = None
    # Of a Cox baseline's jumps while it is fitted, where they differ between a subject's alternatives.
    moments: Float[Array, "moment piece subject"] | None = None

    @property
    def events_by_piece(self) -> Float[Array, "piece subject"]:
        return jnp.pad(self.events, ((self.bounds.shape[1] - len(self.events), 0), (0, 0)))


class TimeRule(eqx.Module):
    """Quadrature on [0, 1]. The last node is 1, with no weight: it gives the hazard at a piece's end."""

    nodes: Float[Array, " node"]
    weights: Float[Array, " node"]

    @classmethod
    def gauss(cls, count: int, slots: int) -> "TimeRule":
        """Gauss-Legendre, padded to `slots` nodes so that a coarser rule needs no compilation."""
        nodes, weights = np.polynomial.legendre.leggauss(count)
        padding = (0, slots + 1 - count)
        return cls(np.pad((nodes + 1) / 2, padding, constant_values=1), np.pad(weights / 2, padding))

    def place(
        self, bounds: Float[Array, "2 piece subject"], graded: bool
    ) -> tuple[Float[Array, "piece node subject"], Float[Array, "piece node subject"]]:
        """Times and weights; if `graded`, evenly in the square root of time."""
        start, stop = (jnp.sqrt(bounds) if graded else bounds)[:, :, None]
        at, weights = start + (stop - start) * self.nodes[:, None], (stop - start) * self.weights[:, None]
        if graded:
            at, weights = at**2, 2 * at * weights
        # An event exactly at a knot must not be rounded past it.
        return jnp.where(self.nodes[:, None] == 1, bounds[1, :, None], at), weights


class HazardDensity(RowDensity):
    exposure: Float[Array, "row subject"]
    events: Float[Array, "row subject"] | None = None

    def __call__(self, predictor: Float[Array, "*node row subject"]) -> Float[Array, "*node row subject"]:
        accrued = self.exposure * finite_exp(predictor)
        return -accrued if self.events is None else self.events * predictor - accrued


class Observed(Density):
    intensity: Intensity
    events: Float[Array, "piece subject"]
    survived: Float[Array, "piece subject"] | None
    window: Float[Array, "piece subject"] | None

    def log_density(self, u: Float[Array, "u #subject"]) -> Float[Array, " subject"]:
        accrued, log_hazard = self.intensity.by_piece(u)
        if self.intensity.link:
            log_hazard = log_chance(accrued) + accrued
        lost = accrued if self.survived is None else self.survived * accrued
        total = (self.events * log_hazard - lost).sum(0)
        if self.window is None:
            return total
        within = at_least((self.window * accrued).sum(0), 1e-100)
        return total + self.window.max(0) * jnp.log(-jnp.expm1(-within))


class Checked(Density):
    """A recurrent event that is only found at checks."""

    intensity: Intensity
    survived: Float[Array, "piece subject"]
    window: Float[Array, "piece subject"]
    checks: Checks
    partial_sums: Float[Array, "node node"] | None

    def log_density(self, u: Float[Array, "u #subject"]) -> Float[Array, " subject"]:
        warps, cure = self.intensity.warps, self.intensity.cure
        uncured = replace(self.intensity, warps=tuple(warp for warp in warps if warp is not cure))
        accrued = uncured.by_piece(u)[0]
        if self.checks.levels is None:
            total = self.checks.log_poisson(self.window * accrued)
        else:
            by_node = self.window[:, None] * uncured.exposure * finite_exp(uncured.log_rate(u))
            total = self.checks.log_births(by_node, self.partial_sums)
        if cure:
            # From the first window on, they are known not to be cured.
            passed = jnp.cumsum(self.window, 0)
            odds = cure.predictor(u)[:, 0] + jnp.where(passed == 0, accrued, 0.0).sum(0)
            total -= (self.window * (passed == 1) * jnp.logaddexp(odds, 0.0)).sum(0)
            accrued = jnp.where(passed == 0, self.intensity.by_piece(u)[0], accrued)
        return total - (self.survived * accrued).sum(0)


class Reader(eqx.Module):
    """Where the atoms of one reading land. If it is `steady`, it is the same at all times."""

    placement: Float[Array, "1+u curve atom"]
    steady: bool = eqx.field(static=True)
    link: str = eqx.field(static=True, default="identity")
    frailty: Frailty | None = None
    # Picks the frailty's effect.
    effect: Float[Array, " b"] | None = None
    # It reads no effect, which keeps its functions out of the derivatives in `u`; or no coefficient either.
    is_fixed: bool = eqx.field(static=True, default=False)
    is_data: bool = eqx.field(static=True, default=False)
    # No coefficient multiplies an effect in it.
    loads_data: bool = eqx.field(static=True, default=False)


class CureModel(eqx.Module):
    odds: Reader
    promotion: bool = eqx.field(static=True)
    # On the baseline's clock.
    horizon: Float[Array, ""] | None
    # See `Cure`.
    causes: Float[Array, " #subject"] | None = None


class Hazard(eqx.Module):
    baseline: KernelBaseline
    curves: tuple[Curve, ...]
    graded: bool = eqx.field(static=True)
    baseline_weights: Float[Array, "stratum free coefficient"]
    # An atom's weight is the product of these two picks from the coefficients.
    atom_weights: Float[Array, "2 atom coefficient"]
    # Where each atom lands: on the offset (row 0) or on a coordinate of `u`, and on which curve.
    placement: Float[Array, "1+u curve atom"]
    # Atoms that act through this event's own coordinates of `u = projection @ b` instead.
    projected: Float[Array, "own b atom"]
    own_loading: Float[Array, "1+u curve"]
    readers: tuple[Reader, ...] = ()
    # Each nonlinear term, after where the atoms that weigh its columns land.
    bends: tuple[tuple[Reader, Bend], ...] = ()
    cure: CureModel | None = None
    # These take from the multipliers what is added to the baseline's time, and each stratum's indicator.
    clock: Float[Array, " atom"] | None = None
    strata: Float[Array, "stratum atom"] | None = None
    # Added to each curve's weight, so that a likelihood can be differentiated in those.
    lift: Float[Array, "curve subject"] | None = None
    # What a latent state adds to the predictor.
    log_ratio: Float[Array, ""] | None = None
    # Whether the effects act on the rate alike at all times, as a frailty or a random intercept does.
    steady: bool = eqx.field(static=True, default=False)
    # Whether some bend is not a frailty's own factor. It may then cancel with the linear part, past the cap.
    coupled: bool = eqx.field(static=True, default=False)
    # Whether the effects act only through its bends.
    only_bent: bool = eqx.field(static=True, default=False)
    # Whether refinement starts from a smaller rule in time.
    few_nodes: bool = eqx.field(static=True, default=False)

    @property
    def first_time_nodes(self) -> int:
        """Nodes in each piece before refinement. Knots make the pieces short."""
        if own := self.baseline.first_time_nodes:
            return own
        if len(self.baseline.breaks()) >= 4:
            return (5 if self.graded else 4) * self.sharpness
        return (7 if self.few_nodes else 11) * self.sharpness

    @property
    def sharpness(self) -> int:
        return sharpness(self.bends) if self.bends else 1

    @property
    def accelerated(self) -> bool:
        """Whether the terms slow a clock, instead of raising the hazard."""
        return isinstance(self.baseline, Accelerated)

    @property
    def accumulates(self) -> bool:
        return self.accelerated or self.cure is not None

    def with_causes(self, causes: Float[Array, " #subject"]) -> "Hazard":
        """With any cure settled. See `Cure`."""
        return replace(self, cure=self.cure and replace(self.cure, causes=causes))

    def breaks(self) -> set[float]:
        """Those of the baseline move with `shift`."""
        return {*self.baseline_breaks(), *(time for curve in self.curves for time in curve.breaks())}

    def baseline_breaks(self) -> list[float]:
        horizon = None if self.cure is None else self.cure.horizon
        return self.baseline.breaks() + ([] if horizon is None else [float(horizon)])

    def shift(self, multipliers: Float[Array, "atom *any"]) -> Float[Array, "*any"]:
        assert self.clock is not None
        return (self.clock.reshape(-1, *[1] * (multipliers.ndim - 1)) * multipliers).sum(0)

    def _weights(self, parameters: Parameters) -> Float[Array, " atom"]:
        picks = self.atom_weights @ parameters.with_unit
        return picks[0] * picks[1] * (-1 if self.accelerated else 1)

    def projection(self, parameters: Parameters, data: EventData) -> Float[Array, "own b subject"]:
        return apply(self.projected * self._weights(parameters), data.multipliers[:, -1])

    def levels(self, parameters: Parameters, data: EventData) -> Float[Array, "curve subject"]:
        """Each curve's weight in the last piece, where the effects are zero."""
        return (self.placement[0] * self._weights(parameters)) @ data.multipliers[:, -1]

    def on_curves(self, parameters: Parameters, data: EventData) -> Float[Array, "u curve subject"]:
        """Each curve's weight on `u` in the last piece."""
        placed = jnp.tensordot(self.placement[1:] * self._weights(parameters), data.multipliers[:, -1], 1)
        return placed + self.own_loading[1:, :, None]

    def term(self, parameters: Parameters, data: EventData, rule: TimeRule) -> Term:
        intensity, events = self.intensity(parameters, data, rule), data.events_by_piece
        if self.only_bent and self.coupled:
            intensity = replace(
                intensity, linear=Linear(intensity.linear.offset, intensity.linear.loading[:0])
            )
        if self.bends and data.survived is None and data.window is None and suits_groups(intensity):
            return CoupledTerm(InGroups.of(intensity, _at_ends(events, intensity.exposure.shape[1])))
        is_sum = not self.accumulates and data.window is None
        if self.steady and len(rule.nodes) > 2 and not intensity.link and data.checks is None:
            intensity = intensity.merged(self.on_curves(parameters, data).sum(1)[:, None, None])
            if is_sum:
                intensity, events = intensity.joined(events), events.sum(0, keepdims=True)
        if not is_sum or (self.bends and (self.coupled or intensity.link)):
            return CoupledTerm(_observed(intensity, data, rule))
        return _over_rows(intensity, events)

    def log_density(
        self, parameters: Parameters, data: EventData, rule: TimeRule, u: Float[Array, "u subject"]
    ) -> Float[Array, " subject"]:
        """That of `term`, but quicker for a single `u`, which need not reach each node by itself."""
        return _observed(self.intensity(parameters, data, rule, u), data, rule).log_density(u)

    def intensity(
        self, parameters: Parameters, data: EventData, rule: TimeRule, u: Effects | None = None
    ) -> Intensity:
        """The rate at a piece's end is worked out only where `data` has an event. It may be for one `u`."""
        shift = None if self.clock is None else self.shift(data.multipliers)
        bounds = data.bounds if shift is None else jnp.maximum(data.bounds + shift, 0.0)
        clock, weights = rule.place(bounds, self.graded)
        baseline, clock = self.baseline, self.baseline.read_at(bounds, clock)
        if data.moments is not None:
            baseline = replace(baseline, moments=data.moments)  # type: ignore[call-arg]
        if self.strata is not None and baseline.stepped:
            numbered = np.arange(len(self.strata)) @ self.strata
            baseline = baseline.of_stratum(jnp.tensordot(numbered, data.multipliers, 1).astype(int))
        t = clock if shift is None else clock - shift[:, None]
        if self.accelerated and shift is not None:
            # An offset clock has run before time 0, at the speed that it has then.
            t = jnp.maximum(t, 0.0)
        # Unused nodes may sit where a curve is not finite, such as log(0).
        used = (weights > 0) | (_at_ends(data.events_by_piece, len(rule.nodes)) > 0)
        curves = jnp.where(used, jnp.stack([curve(t) for curve in self.curves]), 0.0)
        atom_weights = self._weights(parameters)

        def path(placement: Array, steady: bool = False, own: Array = None, shapes: Array = curves) -> Array:
            on_curves = jnp.tensordot(
                placement * atom_weights, data.multipliers[:, -1:] if steady else data.multipliers, 1
            )
            if own is not None:
                on_curves += own[..., None, None]
            if own is not None and u is not None:
                on_curves = on_curves[:1] + (on_curves[1:] * u[:, None, None]).sum(0)
                on_curves = repeated(on_curves, -2, shapes.shape[1])
            return (on_curves[:, :, :, None] * (1.0 if steady else shapes)).sum(1)

        # A bend may divide by a covariate, so that keeps its value at unused nodes.
        kept = jnp.where(
            used, curves, np.array([isinstance(c, Constant) for c in self.curves])[:, None, None, None]
        )

        def read(reader: Reader, shapes: Array = kept) -> Linear:
            # Apart, or their gradients' sum over the nodes would not vectorise.
            (offset,), loading = (
                path(rows, reader.steady, shapes=shapes) * (-1 if self.accelerated else 1)
                for rows in (reader.placement[:1], reader.placement[1:])
            )
            offset = jax.lax.stop_gradient(offset) if reader.is_data else offset
            loading = jax.lax.stop_gradient(loading) if reader.loads_data else loading
            return Linear(offset, loading[:0] if reader.is_fixed else loading)

        free, by_stratum = self.baseline_weights @ parameters.with_unit, self._by_stratum(data)
        main = path(self.placement, own=self.own_loading)
        log_hazard = baseline.log_hazard if u is None else baseline.staged_log_hazard
        offset = main[0] + by_stratum(lambda own: log_hazard(own, clock), free)
        if self.lift is not None:
            offset += (self.lift[:, None, None] * curves).sum(0)
        if self.log_ratio is not None:
            offset += self.log_ratio * (-1 if self.accelerated else 1)
        subjects, warps = jnp.ones(t.shape[-1]), list[Warp]()
        if isinstance(law := self.baseline, Accelerated):
            warps.append(
                Law(law, by_stratum(lambda own: law.table(own)[:, None, None, None] * subjects, free))
            )
        if self.cure is not None:
            # Times a shift are rounded, and a piece may end at the horizon itself.
            margin = 1e-6 if is_single(clock) else 1e-12
            horizon = None if self.cure.horizon is None else self.cure.horizon * (1 + margin) * subjects
            # The odds may change from piece to piece, but never within one.
            odds = read(self.cure.odds, shapes=1.0)
            warps.append(Cure(odds, self.cure.promotion, horizon, self.cure.causes))
        exposure = by_stratum(lambda own: baseline.weights(own, bounds, clock, weights), free)
        return Intensity(
            clock,
            bounds[0, :, None],
            exposure if data.shares is None else exposure * data.shares[:, None],
            Linear(jnp.where(used, offset, 0.0), main[1:]),
            tuple(Reading(read(r), r.link, _frailty(r, parameters, subjects)) for r in self.readers),
            tuple(
                with_time_rule(bend, rule.weights).weighed(path(weights.placement, weights.steady))
                for weights, bend in self.bends
            ),
            tuple(warps),
            data.restarts,
            baseline.link if isinstance(baseline, Periods) else None,
            self.coupled and isinstance(baseline, OnSegments),
        )

    def _by_stratum(self, data: EventData) -> Callable[[Callable[[Array], Array], Array], Array]:
        """Evaluates a function of one stratum's parameters, whose result ends in piece, node and subject."""

        def evaluate(function: Callable[[Array], Array], free: Float[Array, "stratum free"]) -> Array:
            if self.strata is None:
                return function(free[0])
            each: Any = jnp.moveaxis(jax.vmap(function)(free), 0, -4)
            return (each * jnp.tensordot(self.strata, data.multipliers, 1)[:, :, None]).sum(-4)

        return evaluate


def _over_rows(intensity: Intensity, events: Float[Array, "piece subject"]) -> Term:
    """Where the likelihood is a sum over the nodes, and any bends are of frailties."""
    exposure, linear = intensity.exposure, intensity.linear
    if intensity.link:
        # A period's nodes are all at its end, so one stands for them.
        periods = PeriodDensity(exposure.sum(1), events, intensity.link)
        return NumericalTerm(linear.offset[:, 0], linear.loading[:, :, 0], periods)
    pieces, nodes, subjects = exposure.shape

    def in_rows(values: Array) -> Array:
        leading = values.shape[:-3]
        return jnp.broadcast_to(values, (*leading, *exposure.shape)).reshape(
            *leading, pieces * nodes, subjects
        )

    offset, loading, weights, counts = map(
        in_rows, (linear.offset, linear.loading, exposure, _at_ends(events, nodes))
    )
    if intensity.bends:
        surviving = NumericalTerm(offset, loading, HazardDensity(weights))
        return LiftedHazard.of(surviving, counts, FrailtyFactor(intensity.readings, intensity.bends))
    return NumericalTerm(offset, loading, HazardDensity(weights, counts))


def _observed(intensity: Intensity, data: EventData, rule: TimeRule) -> Density:
    if data.checks is None:
        return Observed(intensity, data.events_by_piece, data.survived, data.window)
    in_time = data.checks.levels is not None and not intensity.link
    sums = partial_sums(rule.nodes, rule.weights) if in_time else None
    return Checked(intensity, data.survived, data.window, data.checks, sums)


def _at_ends(events: Float[Array, "piece subject"], nodes: int) -> Float[Array, "piece node subject"]:
    return events[:, None] * (np.arange(nodes) == nodes - 1)[:, None]


def _frailty(reader: Reader, parameters: Parameters, subjects: Array) -> tuple[Frailty, Spread] | None:
    if reader.frailty is None:
        return None
    variance = reader.effect @ parameters.covariance @ reader.effect
    spread = reader.frailty.given(jnp.sqrt(variance + slight(1e-100, variance)))
    return reader.frailty, replace(spread, numbers=spread.numbers * subjects)
