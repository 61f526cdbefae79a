"""Reading one event's `RiskRows` from a cohort and its follow-up."""

import functools
from dataclasses import replace

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jmjax.data.atoms import CLOCK, CURE, Factors
from jmjax.data.cohort import Cohort
from jmjax.data.columns import products
from jmjax.data.events import EventDesign, clock_shift, time_curve
from jmjax.data.expressions import Evaluator
from jmjax.data.follow_up import FollowUp
from jmjax.data.pieces import Pieces, at_times, change_times, changing_columns, cut, on_own_clock
from jmjax.data.ragged import Groups
from jmjax.data.risk_checks import check_can_carry, check_clock, check_finite, check_steady
from jmjax.data.risk_rows import RiskRows
from jmjax.data.rows import Rows
from jmjax.data.spells import Steps
from jmjax.data.stepped import baseline_cuts, in_periods
from jmjax.data.unseen import Cuts
from jmjax.kernels import curves
from jmjax.kernels.arrays import Array
from jmjax.kernels.associations import Association


def read_risk(
    design: EventDesign,
    cohort: Cohort,
    follow_up: FollowUp,
    evaluator: Evaluator,
    clock: str | None,
    span: float,
    through: Cohort | None = None,
    in_part: bool = False,
) -> RiskRows:
    """With `through`, the same subjects with other covariates, the markers' trajectories read those.

    `in_part` lets part of a discrete period count. A forecast stands the whole of it later, so must not.
    """
    outcome, origin, everyone = follow_up.outcomes[design.name], follow_up.origin, np.arange(len(cohort.ids))

    def changing(*sides: Factors) -> set[str]:
        return {
            name for side in sides for e, _ in side.covariates for name in changing_columns(e, cohort, clock)
        }

    @functools.cache
    def read_curve(form: Association, times: tuple) -> curves.Curve:
        return form.transform(time_curve(times, evaluator), origin, span)

    @functools.cache
    def whole_curve(own: tuple, form: Association, times: tuple) -> curves.Curve:
        return curves.apply("*", time_curve(own, evaluator), read_curve(form, times))

    atoms = [a for a in design.atoms if whole_curve(a.own.times, a.form, a.read.times) is not curves.ZERO]
    of_atom = [whole_curve(a.own.times, a.form, a.read.times) for a in atoms]
    # A form that remembers a covariate that changes reads its current value, plus a carried correction.
    carried, stored, weights = [], [], dict[tuple, curves.Curve]()
    for atom in (atom for atom in design.atoms if changing(atom.read)):
        memory = atom.form.memory(time_curve(atom.read.times, evaluator), origin, span)
        if memory or atom in atoms:
            check_can_carry(design, atom, changing(atom.read), span)
        if memory:
            weight = curves.apply("*", time_curve(atom.own.times, evaluator), memory.weight)
            of_atom.append(weights.setdefault((atom.own.times, atom.form), weight))
            carried.append(atom)
            stored.append(memory.stored)
    changes = np.array([bool(changing(a.own, a.read)) for a in (*atoms, *carried)], bool)
    distinct = list({id(curve): curve for curve in of_atom}.values())

    for atom in (atom for atom in atoms if atom.slot in (CURE, CLOCK)):
        check_steady(design.name, atom, changing(atom.own) - cohort.happened.keys())
    columns = changing(*(side for a in (*atoms, *carried) for side in (a.own, a.read)))
    last = np.max([o.last for o in follow_up.outcomes.values()], 0) if follow_up.records else outcome.last
    rough = _rough_times(design, distinct, cohort, evaluator, last)
    cuts = lasting = rough + change_times(columns, cohort, clock)
    if follow_up.records and design.spec.transition and design.spec.clock == "reset":
        # These knots move with the unseen time.
        lasting = rough[:1] + change_times(columns - {f"since({design.name})"}, cohort, clock)
    elif (
        follow_up.records
        and design.baseline.spline
        and not design.spec.is_interval
        and design.horizon is None
    ):
        # An unseen time meets this spline only in its integral, which is smooth enough at the knots.
        lasting = [at_times(_curve_breaks(distinct), len(everyone)), *change_times(columns, cohort, clock)]
    # With no random effect in the hazard, the time before entry cancels against the divisor.
    selects, event = design.bars_entry and any(atom.effect for atom in (*atoms, *carried)), design.spec
    since = 0.0 if event.scale == "aft" and event.clock == "forward" else origin
    whole = cut(design.name, selects, follow_up, cuts, since)
    kept = whole.at_risk | whole.is_last | event.accumulates
    pieces = whole[kept]
    pieces.bounds[0] = np.where(pieces.at_risk | event.accumulates, pieces.bounds[0], pieces.bounds[1])
    rows = piece_rows(cohort, clock, pieces) if changes.any() else Rows.of_subjects(cohort)
    multipliers = [products((a.own.covariates for a in atoms), evaluator, rows)]
    through = through or cohort
    multipliers[0] *= products((a.read.covariates for a in atoms), evaluator, replace(rows, cohort=through))
    for atom, curve in zip(carried, stored, strict=True):
        level = products([atom.read.covariates], evaluator, piece_rows(through, clock, whole))[0]
        correction = _carried(whole, level, curve)
        multipliers.append(products([atom.own.covariates], evaluator, rows) * correction[kept])

    groups = Groups.of(pieces.subject, len(everyone))
    early = (
        selects & (pieces.at_risk | event.accumulates) & (pieces.bounds[1] <= follow_up.entry[pieces.subject])
    )
    early &= follow_up.entry[pieces.subject] > origin
    risk = RiskRows(
        design,
        (*atoms, *carried),
        tuple(distinct),
        np.array([list(map(id, distinct)).index(id(curve)) for curve in of_atom], int),
        np.vstack(multipliers),
        changes,
        pieces,
        groups,
        groups.sum(early.astype(float)).astype(int),
        outcome.status,
        lasting if follow_up.records else [],
        _restarts(design, cohort, pieces),
    )
    check_finite(risk, cohort)
    check_clock(risk, cohort)
    if design.spec.baseline == "discrete":
        shift = risk.multiplier_columns(np.arange(len(pieces.subject)))[[a.slot == CLOCK for a in risk.atoms]]
        pieces, parts = in_periods(design, pieces, shift.sum(0), early, follow_up, cohort.ids)
        return replace(risk, pieces=pieces, part_periods=parts if in_part else None)
    return risk


def _curve_breaks(used: list[curves.Curve]) -> Float[Array, " break"]:
    return np.unique([time for curve in used for time in curve.breaks()])


def _rough_times(
    design: EventDesign, used: list[curves.Curve], cohort: Cohort, evaluator: Evaluator, last: Array
) -> Cuts:
    own = baseline_cuts(design, used) + ([] if design.horizon is None else [design.horizon])
    shared, count = _curve_breaks(used), len(cohort.ids)
    if (expression := clock_shift(design.name, design.spec)) is None:
        return [at_times(np.union1d(own, shared), count)]
    steps = cohort.happened.get(f"since({design.name})") or Steps.steady(np.zeros(count))
    shift = replace(steps, value=evaluator.number(expression, Rows(cohort, steps.subject, None, steps.start)))
    return [at_times(shared, count), on_own_clock(np.unique([0.0, *own]), shift, last)]


def _restarts(design: EventDesign, cohort: Cohort, pieces: Pieces) -> Bool[Array, " piece"] | None:
    if not (design.spec.accumulates and design.spec.clock == "reset"):
        return None
    return cohort.happened[f"since({design.name})"].at(pieces.subject, pieces.bounds[0]) >= pieces.bounds[0]


def piece_rows(cohort: Cohort, clock: str | None, pieces: Pieces) -> Rows:
    return Rows(cohort, pieces.subject, clock, pieces.bounds[0])


def _carried(pieces: Pieces, level: Float[Array, " piece"], stored: curves.Curve) -> Float[Array, " piece"]:
    """For each piece, minus the sum over the subject's jumps in `level` so far, each times `stored` then."""
    jump = np.diff(level, prepend=0) * (np.diff(pieces.subject, prepend=-1) == 0)
    with np.errstate(all="ignore"):
        terms = np.where(jump != 0, jump * stored(pieces.bounds[0]), 0)
    return -pd.Series(terms).groupby(pieces.subject).cumsum(skipna=False).to_numpy()
