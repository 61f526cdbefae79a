"""Reading one event's `RiskRows` from a cohort and its follow-up."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from jaxtyping import Bool, Float

from jmjax.data.atoms import CLOCK, CURE, Factors
from jmjax.data.cohort import Cohort
from jmjax.data.columns import products
from jmjax.data.events import EventDesign, clock_shift, own_shift, time_curve
from jmjax.data.expressions import Evaluator
from jmjax.data.follow_up import FollowUp
from jmjax.data.periods import check_room, in_periods
from jmjax.data.pieces import Pieces, at_times, change_times, changing_columns, cut, on_own_clock
from jmjax.data.ragged import Groups
from jmjax.data.recall import Recall
from jmjax.data.risk_checks import check_can_carry, check_clock, check_finite, check_steady
from jmjax.data.risk_rows import RiskRows
from jmjax.data.rows import Rows
from jmjax.data.spells import Steps
from jmjax.data.stepped import baseline_cuts
from jmjax.data.unseen import Cuts
from jmjax.kernels import curves
from jmjax.kernels.arrays import Array
from jmjax.kernels.associations import Association
from jmjax.kernels.baselines.base import TIE
from jmjax.kernels.baselines.cox import Cox
from jmjax.kernels.baselines.strata import unstratified


def read_risk(
    design: EventDesign,
    cohort: Cohort,
    follow_up: FollowUp,
    evaluator: Evaluator,
    clock: str | None,
    span: float,
    through: Cohort | None = None,
    complete: bool = False,
    recounted: Iterable[Cohort] = (),
) -> RiskRows:
    """With `through`, the same subjects with other covariates, the markers' trajectories read those.

    Follow-up is `complete` if no forecast goes on from it. Part of a discrete period can then count, and
    nothing is needed of those who are never at risk. The `recounted` cohorts differ only in their `count()`.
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
    carried, stored, weights = [], [], dict[tuple, curves.Curve]()
    for atom in (atom for atom in design.atoms if changing(atom.read)):
        form = atom.form
        for k, memory in enumerate(form.memories(time_curve(atom.read.times, evaluator), origin, span)):
            check_can_carry(design, atom, changing(atom.read), span)
            weight = curves.delay(memory.weight, form.delays[0], origin)
            weight = curves.apply("*", time_curve(atom.own.times, evaluator), weight)
            # Only at a window's start does a weight depend on the curve that is read.
            key = (atom.own.times, form, k, form.delays[1:] and atom.read.times)
            of_atom.append(weights.setdefault(key, weight))
            carried.append(atom)
            stored.append(memory.stored)
    lagged = [atom for atom in atoms if changing(atom.read) and atom.form.delays[0]]
    changes = np.array([bool(changing(a.own, a.read)) for a in (*atoms, *carried)], bool)
    distinct = list({id(curve): curve for curve in of_atom}.values())

    for atom in (atom for atom in atoms if atom.slot in (CURE, CLOCK)):
        check_steady(design.name, atom, changing(atom.own) - cohort.happened.keys())
    event, since = design.spec, _accelerated_since(design, cohort, evaluator)
    columns, echoes = changing(*(a.own for a in (*atoms, *carried))), []
    columns |= changing(*(a.read for a in (*atoms, *carried) if not a.form.delays[0]))
    if recalled := [*lagged, *carried]:
        history = change_times(changing(*(atom.read for atom in recalled)), cohort, clock)
        recall = Recall(cut(design.name, False, follow_up, history, since), origin)
        delayed = {(d, name) for a in recalled for d in a.form.delays if d for name in changing(a.read)}
        for delay, name in sorted(delayed):
            echoes += recall.echoes(change_times({name}, cohort, clock), delay)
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
    reads_effects = design.bars_entry and (
        design.by_latent or any(atom.effect for atom in (*atoms, *carried))
    )
    opens = _jump_before(design, cohort, follow_up, evaluator)
    cuts = cuts if opens is None else [*cuts, (everyone, opens)]
    # Nor does it cancel for a prevalent entrant, whose rows of each transition already go back to the origin.
    prevalent, moves = follow_up.prevalent, event.transition is not None
    selects = np.where(prevalent, design.bars_entry or moves, reads_effects)
    whole = cut(design.name, selects & ~(prevalent & moves), follow_up, cuts + echoes, since)
    if opens is not None:
        whole = whole.hidden_from(opens)
    kept = whole.at_risk | whole.is_last | event.accumulates
    pieces = whole[kept]
    pieces.bounds[0] = np.where(pieces.at_risk | event.accumulates, pieces.bounds[0], pieces.bounds[1])
    # Where its times are sampled, the alternatives have exact ones, and these rows only stand in for them.
    as_checked = event.is_panel and outcome.spells.found is not None
    if as_checked and event.is_counted and (event.baseline == "discrete" or design.name in event.counts_read):
        pieces = pieces.in_levels()
    rows = piece_rows(cohort, clock, pieces) if changes.any() else Rows.of_subjects(cohort)
    if complete:
        idle = ~(pieces.at_risk | event.accumulates)
        never = np.bincount(pieces.subject, pieces.at_risk) == 0
        rows = replace(rows, idle=idle | never[pieces.subject] if changes.any() else never)
    through = through or cohort
    covariates = [atom.own.covariates for atom in (*atoms, *carried)]
    multipliers = products(covariates, evaluator, rows)
    for level in range(1, 1 + pieces.level.max() * (design.name in event.counts_read)):
        raised = piece_rows(_with_more(cohort, design.name, level), clock, pieces[pieces.level == level])
        multipliers[:, pieces.level == level] = products(covariates, evaluator, raised)
    others = [products(covariates, evaluator, replace(rows, cohort=other)) for other in recounted]

    def multiply(atom: int | list[int], by_marker: Array) -> None:
        for own in (multipliers, *others):
            own[atom] *= by_marker

    present = {k: a.read.covariates for k, a in enumerate(atoms) if a.read.covariates and a not in lagged}
    multiply(list(present), products(present.values(), evaluator, replace(rows, cohort=through)))
    if recalled:
        past = piece_rows(through, clock, recall.history)
        levels = products((atom.read.covariates for atom in recalled), evaluator, past)
        for k, atom in enumerate(atoms):
            if atom in lagged:
                multiply(k, recall.read(levels[lagged.index(atom)], atom.form, pieces))
        for k, (atom, curve) in enumerate(zip(carried, stored, strict=True)):
            multiply(len(atoms) + k, recall.carried(levels[len(lagged) + k], atom.form, curve, pieces))

    groups = Groups.of(pieces.subject, len(everyone))
    early = (pieces.at_risk | event.accumulates) & (pieces.bounds[1] <= follow_up.entry[pieces.subject])
    early &= selects[pieces.subject]
    early &= follow_up.entry[pieces.subject] > origin
    risk = RiskRows(
        design,
        (*atoms, *carried),
        tuple(distinct),
        np.array([list(map(id, distinct)).index(id(curve)) for curve in of_atom], int),
        multipliers,
        changes,
        pieces,
        groups,
        groups.sum(early.astype(float)).astype(int),
        outcome.status,
        lasting + echoes if follow_up.records else [],
        _restarts(design, cohort, pieces),
        echoes,
        prevalent & (moves and event.has_window),
        recounted=tuple(others),
    )
    check_finite(risk, cohort)
    check_clock(risk, cohort)
    if event.baseline == "discrete" and not as_checked:
        return in_periods(risk, follow_up, cohort.ids, complete and not follow_up.records)
    if event.baseline == "discrete" and event.clock != "reset":
        check_room(risk, cohort.ids)
    return risk


def _with_more(cohort: Cohort, name: str, more: int) -> Cohort:
    counts = cohort.happened[key := f"count({name})"]
    return replace(cohort, happened=cohort.happened | {key: replace(counts, value=counts.value + more)})


def _jump_before(design: EventDesign, cohort: Cohort, follow_up: FollowUp, evaluator: Evaluator) -> Array:
    """An `Interval` that is placed at a Cox baseline's jump lies in a window that opens at the one before.

    Its jumps are large, so the chance of an event at one is not a density times the jump.
    """
    outcome, cox = follow_up.outcomes[design.name], unstratified(design.baseline)
    if not (
        isinstance(cox, Cox) and design.spec.has_window and outcome.window is None and outcome.status.any()
    ):
        return None
    shift = own_shift(design.name, design.spec, outcome, cohort, evaluator)
    earlier = np.searchsorted(cox.times + TIE * cox.times[-1], outcome.stop + shift)
    opens = np.maximum(np.append(-np.inf, cox.times)[earlier] - shift, outcome.start)
    return np.where(outcome.status, opens, outcome.stop)


def _accelerated_since(design: EventDesign, cohort: Cohort, evaluator: Evaluator) -> Array:
    """When an accelerated clock starts, if not at the origin."""
    if design.spec.scale != "aft" or design.spec.clock == "reset":
        return None
    shift = clock_shift(design.name, design.spec)
    return 0.0 if shift is None else np.minimum(-evaluator.number(shift, Rows.of_subjects(cohort)), 0.0)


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
    return Rows(cohort, pieces.subject, clock, np.maximum(pieces.bounds[0], 0.0))
