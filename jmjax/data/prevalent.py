"""Late entrants who are found already in a later state. When they got there is an unseen time.

It is integrated over from the origin to their entry: in their likelihood, and in the chance of their being in
that state then, which divides it.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from jmjax.data.records import Records
from jmjax.kernels.baselines import BASELINES
from jmjax.spec import processes
from jmjax.spec.model import ModelSpec


def way_in(spec: ModelSpec) -> str | None:
    """The model's one unseen time, if it is the only way from the first state to one that cannot recur."""
    unseen, events = processes.integrated_over(spec.events), spec.events.values()
    if len(unseen) != 1 or spec.latent or any(BASELINES[event.baseline].stepped for event in events):
        return None
    move = spec.events[unseen[0]].transition
    targets = [event.transition[1] for event in events if event.transition]
    simple = move and move[0] == spec.states[0] and move[0] not in targets and targets.count(move[1]) == 1
    return unseen[0] if simple and not spec.events[unseen[0]].terminal else None


def with_unseen_past(spec: ModelSpec, records: Records, origin: float) -> Records:
    """They are at risk of each transition from the origin, and made that one before their entry."""
    if not (spec.past_matters and (name := way_in(spec))):
        return records
    own, entry = records.spells[name], records.entry
    prevalent = own.status & (own.stop <= entry) & (entry > origin)
    if not prevalent.any():
        return records
    spells = dict(records.spells)
    for other, event in spec.events.items():
        if event.transition and event.has_rows:
            spells[other] = spells[other].with_rows(np.flatnonzero(prevalent), 0 * entry + origin, entry)
        elif event.transition:
            spells[other] = replace(spells[other], start=np.where(prevalent, origin, spells[other].start))
    spells[name] = replace(spells[name], lower=np.where(prevalent, origin, np.asarray(own.lower)))
    return replace(records, spells=spells, prevalent=prevalent)
