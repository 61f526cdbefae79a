"""Hazards that cannot be evaluated over these subjects' time at risk."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from jaxtyping import Int

from jmjax.data.atoms import CLOCK, CURE, Atom
from jmjax.data.cohort import Cohort
from jmjax.data.events import EventDesign
from jmjax.data.risk_rows import RiskRows
from jmjax.data.tables import refuse
from jmjax.errors import ModelError
from jmjax.kernels.arrays import Array

# A carried correction holds `exp(decay * time)`, which must stay finite well past follow-up.
MAX_CARRIED_DECAY = 200.0


def check_steady(name: str, atom: Atom, changing: set[str]) -> None:
    argument = "cure=" if atom.slot == CURE else "time_offset="
    for culprit in [*sorted(changing), *(factor.text for factor, _ in atom.own.times)]:
        raise ModelError(
            f"{argument} of {name!r} needs one value a subject, and {culprit!r} changes over time. "
            "Give it the value at the origin."
        )


def check_clock(risk: RiskRows, cohort: Cohort) -> None:
    if offset := risk.design.spec.time_offset:
        shift = risk.multipliers[[atom.slot for atom in risk.atoms].index(CLOCK)]
        clock = risk.pieces.bounds + (shift if risk.changes.any() else shift[risk.pieces.subject])
        wrong = (clock[0] < 0) | (risk.pieces.event & (clock[1] == 0) & risk.design.spec.is_singular)
        if wrong.any():
            refuse(
                f"{cohort.source[offset]}: with {offset!r}, the time of {risk.design.name!r} is not positive",
                cohort.ids[np.unique(risk.pieces.subject[wrong])],
                "time_offset= is the baseline's time at 0, such as the age then.",
                "subject",
            )


def check_timed(risks: Iterable[RiskRows], owner: Int[Array, " alternative"], ids: Array) -> None:
    """An event that might be this one or another would go wholly to whichever jump suits it best."""
    for risk in (r for r in risks if r.design.spec.baseline == "cox" and not r.design.spec.is_interval):
        marks = [atom.slot.kind == "stratum" for atom in risk.atoms]
        strata = risk.multiplier_columns(np.arange(len(risk.pieces.event)))[marks]
        counts = risk.groups.sum(np.vstack([np.ones(strata.shape[1]), strata]) * risk.pieces.event)
        if (differs := np.diff(counts).any(0) & (np.diff(owner) == 0)).any():
            refuse(
                f"subjects: whether the event was {risk.design.name!r} depends on one that is unseen",
                ids[np.unique(owner[1:][differs])],
                "A cox baseline cannot be estimated without knowing which events are its own. Give it "
                "baseline='pspline', or write one event that reads count() of the unseen one.",
                "subject",
            )


def check_can_carry(design: EventDesign, atom: Atom, columns: set[str], span: float) -> None:
    if (getattr(atom.form, "decay", None) or 0) * span > MAX_CARRIED_DECAY:
        name = min(columns)
        raise ModelError(
            f"In {design.name!r}, an association reads a marker whose formula has {name!r}, which changes "
            f"within subjects, and a decay= above {MAX_CARRIED_DECAY / span:.3g} cannot follow that. Write "
            f"first({name}) in the marker's formula, or use a slower decay= or a window= instead."
        )


def check_finite(risk: RiskRows, cohort: Cohort) -> None:
    (start, end), event = risk.pieces.bounds, risk.pieces.event
    long = end > start
    subject = np.concatenate([risk.pieces.subject[long], risk.pieces.subject[event]])
    times = np.concatenate([(start + (end - start) / 1000)[long], end[event]]).clip(0)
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
