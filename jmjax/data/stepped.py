"""Baselines whose cumulative hazard jumps: their form in the kernel, and who is at risk in which period."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Float

from jmjax.data.events import EventDesign, is_rough
from jmjax.data.follow_up import FollowUp
from jmjax.data.pieces import Pieces
from jmjax.data.tables import refuse
from jmjax.kernels.arrays import Array
from jmjax.kernels.baselines import KernelBaseline
from jmjax.kernels.baselines.base import TIE
from jmjax.kernels.baselines.cox import Cox
from jmjax.kernels.baselines.discrete import Discrete, Periods
from jmjax.kernels.baselines.strata import unstratified
from jmjax.kernels.curves import Constant, Curve


def kernel_baseline(design: EventDesign, curves: Sequence[Curve]) -> KernelBaseline:
    """One stratum's, for a hazard with these curves."""
    each = unstratified(design.baseline)
    if isinstance(each, Cox):
        return each.for_kernel(all(isinstance(c, Constant) for c in curves), any(map(is_rough, curves)))
    if isinstance(each, Discrete):
        later = None if design.turns is None else len(design.turns) - 1 - design.turns.index(design.name)
        return Periods(each.origin, each.ends, design.spec.link, later)
    return each


def baseline_cuts(design: EventDesign, curves: Sequence[Curve]) -> list[float]:
    is_cox = isinstance(unstratified(design.baseline), Cox)
    return (kernel_baseline(design, curves) if is_cox else design.baseline).breaks()


@dataclass(frozen=True)
class PartPeriods:
    """Each stay in a period runs on to its end, and stands only its share of the period's hazard."""

    stop: Float[Array, " piece"]
    share: Float[Array, " piece"]


def in_periods(
    design: EventDesign,
    pieces: Pieces,
    shift: Float[Array, " #piece"],
    early: Bool[Array, " piece"],
    follow_up: FollowUp,
    ids: Array,
) -> tuple[Pieces, PartPeriods | None]:
    """Pieces that reach a period's end just if the subject stood the event's chance in that period.

    Events inside a period are counted from those at risk for only part of it, so their time must count too
    (Thompson 1977). `early` pieces come before a delayed entry.
    """
    periods = unstratified(design.baseline)
    assert isinstance(periods, Discrete)
    (start, stop), subject = pieces.bounds, pieces.subject
    slack = (len(design.turns or ()) + 1) * TIE * periods.ends[-1]
    period = np.searchsorted(periods.ends + slack, stop + shift).clip(max=len(periods.ends) - 1)
    end = np.maximum(periods.ends[period] - shift, stop)

    # An event within a period is at its end, so nothing after it in that period counts.
    again = np.zeros(len(stop), bool)
    if len(events := np.flatnonzero(pieces.event)) and design.spec.clock != "reset":
        last = events[(np.searchsorted(events, np.arange(len(stop))) - 1).clip(0)]
        again = (last < np.arange(len(stop))) & (subject[last] == subject) & (stop <= end[last] + slack)
    if (wrong := pieces.event & (again | (start + slack >= end))).any():
        refuse(
            f"{design.name!r} happens twice in one period, or in one that ends before its risk starts,",
            ids[np.unique(subject[wrong])],
            "Use shorter periods, or a baseline in continuous time such as 'piecewise'.",
            "subject",
        )
    inside, forfeited = (pieces.event & (stop + slack < end)).any(), np.zeros(len(stop), bool)
    stop = np.where(pieces.event, end, np.where(again, start, stop))
    for rival in design.rivals:
        assert design.turns is not None
        spells = follow_up.outcomes[rival].spells
        keys = (spells.subject + 1j * spells.stop)[spells.status]
        cut_short = np.isin(subject + 1j * pieces.bounds[1], keys) & ~pieces.event & (start < stop)
        if design.turns.index(rival) < design.turns.index(design.name):
            stop, forfeited = np.where(cut_short, start, stop), forfeited | cut_short
        elif design.spec.knots:
            stop = np.where(cut_short, end, stop)
    pieces = replace(pieces, bounds=np.stack([start, stop]))
    if not inside:
        return pieces, None
    over = start + shift + slack >= periods.ends[-1]
    # A forfeited piece has no length, but belongs to the stay that it cancels.
    empty = (start == stop) & ~forfeited
    keys = np.broadcast_arrays(subject, period, shift, pieces.at_risk, early, over, empty)
    last = np.append(np.diff(np.array(keys, float)).any(0), True)
    stay = np.cumsum(last) - last
    share = np.bincount(stay, stop - start)[stay] / np.diff(periods.ends, prepend=periods.origin)[period]
    return pieces, PartPeriods(np.where(last & (start < stop), end, stop), share.clip(max=1))
