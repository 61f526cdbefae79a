"""Where there are several recurrent events, each one's events are kept apart from its time at risk."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from jmjax.data.atoms import CLOCK
from jmjax.data.design import Dataset
from jmjax.data.risk_rows import RiskRows
from jmjax.kernels.hazards import EventData
from jmjax.kernels.joint import Batch
from jmjax.kernels.recurrences import Recurrences

SEVERAL = 3


@dataclass(frozen=True)
class Apart:
    """In `dataset`, the `chosen` events never happen. Further ones, at the end, have their events alone."""

    dataset: Dataset
    chosen: list[int]

    @classmethod
    def of(cls, dataset: Dataset) -> "Apart":
        chosen = [k for k, risk in enumerate(dataset.events) if _is_plain(risk) and not dataset.switches]
        if (
            len(chosen) < SEVERAL
            or dataset.fineness
            or any(r.design.baseline.stepped for r in dataset.events)
        ):
            return cls(dataset, [])
        at_risk = (_uncut(risk) if k in chosen else risk for k, risk in enumerate(dataset.events))
        ended = (risk.only(risk.pieces.event) for risk in (dataset.events[k] for k in chosen))
        return cls(replace(dataset, events=(*at_risk, *ended)), chosen)

    def shared(self, sizes: list[int]) -> list[int]:
        """The same room for each of them, so that they stack."""
        room, count = np.array(sizes), len(self.chosen)
        for parts in (np.array(self.chosen) - len(self.dataset.events), np.arange(-count, 0)):
            room[parts] = room[parts].max()
        return room.tolist()

    def paired(self, batch: Batch) -> Batch:
        events: list[EventData | Recurrences] = list(batch.events)
        for k in reversed(self.chosen):
            events[k] = Recurrences(events[k], events.pop())  # type: ignore[arg-type]
        return replace(batch, events=tuple(events))


def _is_plain(risk: RiskRows) -> bool:
    """Whether its log hazard is linear in the effects, by weights that stay put."""
    design, reads = risk.design, [atom.effect is not None for atom in risk.atoms]
    other = design.spec.accumulates or design.spec.is_interval or design.bends or design.links
    return design.spec.recurrent and not other and not risk.changes[reads].any()


def _uncut(risk: RiskRows) -> RiskRows:
    """Without its events, and with the pieces joined that only they divided."""
    pieces, (start, stop) = risk.pieces, risk.pieces.bounds
    breaks = [*risk.design.baseline.breaks(), *(time for curve in risk.curves for time in curve.breaks())]
    joined = pieces.event & ~pieces.is_last & ~np.isin(stop, breaks)
    joined[:-1] &= (stop[:-1] == start[1:]) & pieces.at_risk[1:]
    if risk.changes.any():
        joined[:-1] &= (np.diff(risk.multipliers[risk.changes]) == 0).all(0)
    if any(atom.slot == CLOCK for atom in risk.atoms):
        joined[:] = False
    starts = np.maximum.accumulate(np.arange(len(start)) * ~np.roll(joined, 1))
    pieces = replace(pieces, bounds=np.stack([start[starts], stop]), event=pieces.event & False)
    return replace(risk, pieces=pieces).of_pieces(np.flatnonzero(~joined))
