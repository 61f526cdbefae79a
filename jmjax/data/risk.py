"""One event's time at risk, cut into smooth pieces, with every atom's curve and multiplier."""

import functools
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jmjax.data.atoms import CLOCK, CURE, Atom, Factors, Name
from jmjax.data.cohort import Cohort
from jmjax.data.columns import products
from jmjax.data.events import EventDesign, clock_shift, is_rough, time_curve
from jmjax.data.expressions import Evaluator
from jmjax.data.follow_up import FollowUp
from jmjax.data.pieces import Pieces, at_times, change_times, changing_columns, cut, on_own_clock
from jmjax.data.ragged import Groups
from jmjax.data.rows import Rows
from jmjax.data.spells import Steps
from jmjax.data.stepped import PartPeriods, baseline_cuts, in_periods
from jmjax.data.tables import refuse
from jmjax.data.unseen import Cuts
from jmjax.errors import ModelError
from jmjax.kernels import curves
from jmjax.kernels.arrays import Array
from jmjax.kernels.associations import Association

# A carried correction holds `exp(decay * time)`, which must stay finite well past follow-up.
MAX_CARRIED_DECAY = 200.0


@dataclass(frozen=True)
class RiskRows:
    design: EventDesign
    atoms: tuple[Atom, ...]
    curves: tuple[curves.Curve, ...]
    curve_of_atom: Int[Array, " atom"]
    # A column for each piece when the atom's `changes` for any; otherwise one for each subject.
    multipliers: Float[Array, "atom piece_or_subject"]
    changes: Bool[Array, " atom"]
    pieces: Pieces
    groups: Groups
    # How many of a subject's pieces come before their delayed entry.
    before_entry: Int[Array, " subject"]
    # Whether each subject had the event.
    status: Bool[Array, " subject"]
    # The times at which the hazard is not smooth, kept where an unseen time is integrated over.
    cuts: Cuts
    # Where a hazard that accumulates starts again.
    restarts: Bool[Array, " piece"] | None
    # In discrete time, if events are recorded inside the periods.
    part_periods: PartPeriods | None = None

    @property
    def ends_in_event(self) -> Bool[Array, " piece"]:
        """Counting the last piece of a window."""
        return self.pieces.event | (self.pieces.window & self.pieces.is_last)

    @cached_property
    def count(self) -> int:
        return int(self.ends_in_event.sum())

    @property
    def graded(self) -> bool:
        baseline = self.design.baseline
        return baseline.singular or (any(map(is_rough, self.curves)) and not baseline.stepped)

    def common_to(self, copies: Groups) -> Bool[Array, " piece"]:
        """The pieces that a run of subjects have alike. None, unless the likelihood sums over them."""
        pieces = self.pieces
        if self.design.spec.accumulates or pieces.window.any():
            return np.zeros(len(pieces.subject), bool)
        owner = copies.spread(np.arange(len(copies.count)))[pieces.subject]
        keys = np.vstack(
            [
                self.multipliers[self.changes] if self.changes.any() else owner,
                pieces.event,
                pieces.bounds,
                owner,
            ]
        )
        order = np.lexsort(keys)
        kind = np.empty(len(order), int)
        kind[order] = np.append(0, np.diff(keys[:, order]).any(0).cumsum())
        return np.bincount(kind)[kind] == copies.count[owner]

    def only(self, chosen: Bool[Array, " piece"]) -> "RiskRows":
        """A subject with none of them keeps one piece, of no length."""
        pieces, subjects = self.pieces, len(self.status)
        chosen = chosen & (pieces.event | (pieces.bounds[0] < pieces.bounds[1]))
        kept = chosen | (pieces.is_last & (self.groups.sum(chosen) == 0)[pieces.subject])
        early = np.arange(len(kept)) < (self.groups.first + self.before_entry)[pieces.subject]
        bounds = np.where(chosen, pieces.bounds, pieces.bounds[1])
        return replace(
            self,
            multipliers=self.multipliers[:, kept] if self.changes.any() else self.multipliers,
            pieces=replace(pieces, bounds=bounds, event=pieces.event & chosen, window=pieces.window & chosen)[
                kept
            ],
            groups=Groups.of(pieces.subject[kept], subjects),
            before_entry=np.bincount(pieces.subject[early & chosen], minlength=subjects),
            restarts=None if self.restarts is None else self.restarts[kept],
        )

    def mean_square(self, frailty: Name) -> float:
        """Of one of the event's own random columns."""
        k = [atom.effect for atom in self.atoms].index(frailty)
        piece = np.flatnonzero(self.pieces.at_risk)
        values = self.multiplier_columns(piece)[k] * self.curves[self.curve_of_atom[k]](
            self.pieces.bounds[1, piece]
        )
        return float(np.mean(values**2)) or 1.0

    def multiplier_columns(self, piece: Int[Array, "*pieces"]) -> Float[Array, "atom *pieces"]:
        return self.multipliers[:, piece if self.changes.any() else self.pieces.subject[piece]]

    @property
    def final_multipliers(self) -> Float[Array, "atom subject"]:
        return self.multiplier_columns(self.groups.first + self.groups.count - 1)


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
            _check_can_carry(design, atom, changing(atom.read), span)
        if memory:
            weight = curves.apply("*", time_curve(atom.own.times, evaluator), memory.weight)
            of_atom.append(weights.setdefault((atom.own.times, atom.form), weight))
            carried.append(atom)
            stored.append(memory.stored)
    changes = np.array([bool(changing(a.own, a.read)) for a in (*atoms, *carried)], bool)
    distinct = list({id(curve): curve for curve in of_atom}.values())

    for atom in (atom for atom in atoms if atom.slot in (CURE, CLOCK)):
        _check_steady(design.name, atom, changing(atom.own) - cohort.happened.keys())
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
    _check_finite(risk, cohort)
    _check_clock(risk, cohort)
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


def _check_steady(name: str, atom: Atom, changing: set[str]) -> None:
    argument = "cure=" if atom.slot == CURE else "time_offset="
    for culprit in [*sorted(changing), *(factor.text for factor, _ in atom.own.times)]:
        raise ModelError(
            f"{argument} of {name!r} needs one value a subject, and {culprit!r} changes over time. "
            "Give it the value at the origin."
        )


def _check_clock(risk: RiskRows, cohort: Cohort) -> None:
    if offset := risk.design.spec.time_offset:
        shift = risk.multipliers[[atom.slot for atom in risk.atoms].index(CLOCK)]
        clock = risk.pieces.bounds + (shift if risk.changes.any() else shift[risk.pieces.subject])
        wrong = (clock[0] < 0) | (risk.pieces.event & (clock[1] == 0) & risk.design.baseline.singular)
        if wrong.any():
            refuse(
                f"{cohort.source[offset]}: with {offset!r}, the time of {risk.design.name!r} is not positive",
                cohort.ids[np.unique(risk.pieces.subject[wrong])],
                "time_offset= is the baseline's time at 0, such as the age then.",
                "subject",
            )


def piece_rows(cohort: Cohort, clock: str | None, pieces: Pieces) -> Rows:
    return Rows(cohort, pieces.subject, clock, pieces.bounds[0])


def _carried(pieces: Pieces, level: Float[Array, " piece"], stored: curves.Curve) -> Float[Array, " piece"]:
    """For each piece, minus the sum over the subject's jumps in `level` so far, each times `stored` then."""
    jump = np.diff(level, prepend=0) * (np.diff(pieces.subject, prepend=-1) == 0)
    with np.errstate(all="ignore"):
        terms = np.where(jump != 0, jump * stored(pieces.bounds[0]), 0)
    return -pd.Series(terms).groupby(pieces.subject).cumsum(skipna=False).to_numpy()


def _check_can_carry(design: EventDesign, atom: Atom, columns: set[str], span: float) -> None:
    fast = (getattr(atom.form, "decay", None) or 0) * span > MAX_CARRIED_DECAY
    if atom.form.looks_back or fast:
        limit = f"a decay= above {MAX_CARRIED_DECAY / span:.3g}" if fast else "lag= and window="
        name = min(columns)
        raise ModelError(
            f"In {design.name!r}, an association reads a marker whose formula has "
            f"{name!r}, which changes within subjects, and {limit} cannot follow that. Write first({name}) "
            "in the marker's formula, or use area() or average() with a slower decay= instead."
        )


def _check_finite(risk: RiskRows, cohort: Cohort) -> None:
    (start, end), event = risk.pieces.bounds, risk.pieces.event
    long = end > start
    subject = np.concatenate([risk.pieces.subject[long], risk.pieces.subject[event]])
    times = np.concatenate([(start + (end - start) / 1000)[long], end[event]])
    for index, curve in enumerate(risk.curves):
        with np.errstate(all="ignore"):
            wrong = ~np.isfinite(curve(times))
        if wrong.any():
            atom = risk.atoms[list(risk.curve_of_atom).index(index)]
            term = "a term" if atom.column is None else risk.design.columns[atom.column].name
            refuse(
                f"In {risk.design.name!r}, {term} is not finite at time {times[wrong][0]:g}",
                cohort.ids[np.unique(subject[wrong])],
                "Its functions of time must exist throughout follow-up, as log(t + 1) does.",
                "subject",
            )
