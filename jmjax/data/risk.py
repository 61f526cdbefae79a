"""One event's time at risk, cut into smooth pieces, with every atom's curve and multiplier."""

import functools
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jmjax.data.cohort import Cohort
from jmjax.data.columns import products
from jmjax.data.events import Atom, EventDesign, Factors, is_rough, time_curve
from jmjax.data.expressions import Evaluator
from jmjax.data.follow_up import FollowUp
from jmjax.data.ragged import Groups
from jmjax.data.rows import Rows
from jmjax.data.tables import comparable, is_empty, refuse
from jmjax.errors import ModelError
from jmjax.kernels import curves
from jmjax.kernels.arrays import Array
from jmjax.kernels.associations import Association
from jmjax.spec.expressions import Expression

# A carried correction holds `exp(decay * time)`, which must stay finite well past follow-up.
MAX_CARRIED_DECAY = 200.0


@dataclass(frozen=True)
class Pieces:
    """Intervals `(start, stop]`, sorted by subject and time. Every subject has one, if only of no length."""

    subject: Int[Array, " piece"]
    bounds: Float[Array, "2 piece"]
    at_risk: Bool[Array, " piece"]

    def __getitem__(self, kept: Array) -> "Pieces":
        return Pieces(self.subject[kept], self.bounds[:, kept], self.at_risk[kept])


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
    status: Bool[Array, " subject"]

    @property
    def graded(self) -> bool:
        return self.design.baseline.singular or any(map(is_rough, self.curves))

    def multiplier_columns(self, piece: Int[Array, "*pieces"]) -> Float[Array, "atom *pieces"]:
        return self.multipliers[:, piece if self.changes.any() else self.pieces.subject[piece]]

    @property
    def final_multipliers(self) -> Float[Array, "atom subject"]:
        return self.multiplier_columns(self.groups.first + self.groups.count - 1)


def changing_columns(expression: Expression, cohort: Cohort, clock: str | None) -> set[str]:
    """The columns through which an expression can change between visits."""
    carried = {
        name for node in expression.walk(("first",)) if node.is_call("last") for name in node.columns()
    }
    plain = expression.columns(stop_at=("first", "last")) - cohort.by_subject.keys() - {clock}
    return plain | (carried & {*cohort.by_visit, clock})


def cut(name: str, from_origin: bool, follow_up: FollowUp, cuts: list[tuple[Array, Array]]) -> Pieces:
    """Follow-up from the origin, cut at entry and at the given `(subject, time)` pairs."""
    outcome, everyone = follow_up.outcomes[name], np.arange(len(follow_up.entry))
    cuts = [(everyone, follow_up.entry), (everyone, outcome.start), *cuts]
    subject, time = (np.concatenate(column) for column in zip(*cuts, strict=True))
    inside = (time > follow_up.origin) & (time < outcome.stop[subject])
    # Complex numbers sort by subject, then time.
    keys = np.concatenate([everyone + 1j * follow_up.origin, subject[inside] + 1j * time[inside]])
    keys.sort(kind="stable")
    keys = keys[np.diff(keys, prepend=-1) != 0]
    subject, start = keys.real.astype(int), keys.imag
    last = np.diff(subject, append=-1) != 0
    stop = np.where(last, outcome.stop[subject], np.roll(start, -1))
    # Given the random effects, a late entrant is known to have survived from the origin.
    at_risk = (start >= outcome.start[subject]) | (from_origin & (stop <= follow_up.entry[subject]))
    return Pieces(subject, np.stack([start, stop]), at_risk)


def change_times(columns: set[str], cohort: Cohort, clock: str | None) -> list[tuple[Array, Array]]:
    cuts = []
    for name in sorted(columns):
        values = cohort.time if name == clock else cohort.by_visit[name]
        rows = np.flatnonzero(~is_empty(values))
        rows = rows[np.diff(comparable(values)[rows], prepend=np.nan) != 0]
        cuts.append((cohort.subject[rows], cohort.time[rows]))
    return cuts


def read_risk(
    design: EventDesign,
    cohort: Cohort,
    follow_up: FollowUp,
    evaluator: Evaluator,
    clock: str | None,
    span: float,
    through: Cohort | None = None,
) -> RiskRows:
    """With `through`, the same subjects with other covariates, the markers' trajectories read those."""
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

    breaks = np.unique(design.baseline.breaks() + [time for curve in distinct for time in curve.breaks()])
    cuts = [(np.repeat(everyone, len(breaks)), np.tile(breaks, len(everyone)))]
    cuts += change_times(
        changing(*(side for a in (*atoms, *carried) for side in (a.own, a.read))), cohort, clock
    )
    # With no random effect in the hazard, the time before entry cancels against the divisor.
    selects = design.spec.terminal and any(atom.effect for atom in (*atoms, *carried))
    whole = cut(design.name, selects, follow_up, cuts)
    final = np.diff(whole.subject, append=-1) != 0
    kept = whole.at_risk | final
    pieces = whole[kept]
    pieces.bounds[0] = np.where(pieces.at_risk, pieces.bounds[0], pieces.bounds[1])

    rows = piece_rows(cohort, clock, pieces) if changes.any() else Rows.of_subjects(cohort)
    multipliers = [products((a.own.covariates for a in atoms), evaluator, rows)]
    through = through or cohort
    multipliers[0] *= products((a.read.covariates for a in atoms), evaluator, replace(rows, cohort=through))
    for atom, curve in zip(carried, stored, strict=True):
        level = products([atom.read.covariates], evaluator, piece_rows(through, clock, whole))[0]
        correction = _carried(whole, level, curve)
        multipliers.append(products([atom.own.covariates], evaluator, rows) * correction[kept])

    groups = Groups.of(pieces.subject, len(everyone))
    early = selects & pieces.at_risk & (pieces.bounds[1] <= follow_up.entry[pieces.subject])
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
    )
    _check_finite(risk, cohort, outcome.stop)
    return risk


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
            f"In {design.name!r}, {design.columns[atom.column or 0].name} reads a marker whose formula has "
            f"{name!r}, which changes within subjects, and {limit} cannot follow that. Write first({name}) "
            "in the marker's formula, or use area() or average() with a slower decay= instead."
        )


def _check_finite(risk: RiskRows, cohort: Cohort, stop: Float[Array, " subject"]) -> None:
    start, end = risk.pieces.bounds
    long = end > start
    subject = np.concatenate([risk.pieces.subject[long], np.flatnonzero(risk.status)])
    times = np.concatenate([(start + (end - start) / 1000)[long], stop[risk.status]])
    for index, curve in enumerate(risk.curves):
        with np.errstate(all="ignore"):
            wrong = ~np.isfinite(curve(times))
        if wrong.any():
            atom = risk.atoms[list(risk.curve_of_atom).index(index)]
            term = "an offset" if atom.column is None else risk.design.columns[atom.column].name
            refuse(
                f"In {risk.design.name!r}, {term} is not finite at time {times[wrong][0]:g}",
                cohort.ids[np.unique(subject[wrong])],
                "Its functions of time must exist throughout follow-up, as log(t + 1) does.",
                "subject",
            )
