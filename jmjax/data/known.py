"""Each event's record as it stood at a landmark."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from jaxtyping import Float

from jmjax.data.checks import read_checks
from jmjax.data.cohort import Cohort
from jmjax.data.expressions import Evaluator
from jmjax.data.follow_up import FollowUp, follow
from jmjax.data.records import Records, read_records, where_filled
from jmjax.data.spells import Spells
from jmjax.data.tables import refuse
from jmjax.kernels.arrays import Array
from jmjax.spec.events import Event
from jmjax.spec.model import ModelSpec
from jmjax.spec.processes import counted


def read_known(spec: ModelSpec, cohort: Cohort, evaluator: Evaluator, origin: float) -> Records:
    """From tables that may lack any outcome. What they do not show has not happened."""
    listed = read_records(
        spec, cohort, evaluator, [n for n, e in spec.events.items() if e.table in cohort.tables]
    )
    if (early := listed.entry < origin).any():
        problem = f"tables=: rows start before the origin of the fitted clock, {origin:g},"
        refuse(problem, cohort.ids[early], "Put them on that clock.", "subject")
    usual, starts = np.full(len(cohort.ids), origin), {}
    once = {name: event for name, event in spec.events.items() if not event.table}
    for name, event in once.items():
        if event.start or not event.is_interval:
            starts[name] = (
                np.fmax(where_filled(event.start, cohort, evaluator), origin) if event.start else usual
            )
    entry = np.fmin.reduce([listed.entry, *starts.values()])
    entry = np.where(np.isnan(entry), origin, entry)
    spells = dict(listed.spells)
    for name, event in once.items():
        spells[name] = _read_once(event, cohort, evaluator, starts.get(name, entry))
    for name in spec.events.keys() - spells.keys():
        event, none = spec.events[name], Spells(np.zeros(0, int), np.zeros(0), np.zeros(0), np.zeros(0, bool))
        checked = replace(none, found=np.zeros(0))
        spells[name] = read_checks(name, event, checked, cohort.ids) if event.is_interval else none
    return Records({name: spells[name] for name in spec.events}, entry, listed.stated).entering(entry)


def _read_once(event: Event, cohort: Cohort, evaluator: Evaluator, start: Float[Array, " subject"]) -> Spells:
    response, everyone = event.parsed.response, np.arange(len(start))
    first, last = (where_filled(side, cohort, evaluator) for side in response.arguments[-2:])
    if not event.is_interval:
        status = (last == 1) & ~np.isnan(first)
        return Spells(everyone, start, np.where(status, np.maximum(first, start), start), status)
    if (wrong := last < first).any():
        problem = f"subjects: in {response.text}, the interval ends before it starts"
        refuse(problem, cohort.ids[wrong], "Correct the times.", "subject")
    return Spells(everyone, start, np.fmax(last, start), ~np.isnan(last), np.fmax(first, start))


def followed_to(
    spec: ModelSpec, records: Records, landmark: Float[Array, " case"], origin: float, ids: Array
) -> FollowUp:
    """Nothing after the landmark is read, and records that stop short of it go on, with no event."""
    cut = _cut(records, landmark)
    spells = dict(cut.spells)
    for name, event in spec.events.items():
        if not event.has_rows:
            spells[name] = _event_free(spells[name], landmark)
            continue
        if event.is_panel:
            remembers = name in counted(spec.events) or event.cure is not None or event.clock == "reset"
            spells[name] = _checked_by(
                records.spells[name], cut.entry, landmark, remembers and event.recurrent
            )
            continue
        last = cut.entry.copy()
        for own in (
            records.spells[other] for other, e in spec.events.items() if e.table == event.table and e.has_rows
        ):
            begun = own[own.start < landmark[own.subject]]
            np.maximum.at(last, begun.subject, begun.stop)
        own, over = spells[name], np.isfinite(spells[name].first_event(len(last)))
        who = np.flatnonzero((last < landmark) & ~(over & (not event.recurrent) & (not event.transition)))
        spells[name] = own.with_rows(who, last, landmark)
    return replace(follow(spec, replace(cut, spells=spells), origin, ids), end=landmark)


def _cut(records: Records, landmark: Float[Array, " case"]) -> Records:
    """Later rows are left with no length."""
    spells = {}
    for name, own in records.spells.items():
        limit = landmark[own.subject]
        stop, status = np.minimum(own.stop, limit), own.status & (own.stop <= limit)
        spells[name] = replace(own, start=np.minimum(own.start, limit), stop=stop, status=status)
    stated = records.stated[records.stated.start <= landmark[records.stated.subject]]
    return Records(spells, np.minimum(records.entry, landmark), stated)


def _event_free(own: Spells, landmark: Float[Array, " case"]) -> Spells:
    """An `Interval` that was not yet seen had not happened."""
    stop = np.where(own.status, own.stop, landmark)
    return replace(own, stop=stop, lower=None if own.lower is None else np.where(own.status, own.lower, stop))


def _checked_by(
    own: Spells, entry: Float[Array, " case"], landmark: Float[Array, " case"], remembers: bool
) -> Spells:
    """What has happened since the last check is not known. If the hazard `remembers` it, nothing has."""
    own = own[own.stop <= landmark[own.subject]]
    last = own.extreme(np.maximum, own.stop, entry)
    return own.with_rows(np.flatnonzero(last < landmark), last, landmark, 0.0 if remembers else np.nan)
