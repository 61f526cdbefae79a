"""Each subject's time at risk: the left sides of the events, set against one another."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Float, Int

from jmjax.data.between_checks import check_few, place_recurrences
from jmjax.data.checks import check_counts
from jmjax.data.cohort import Cohort
from jmjax.data.expressions import Evaluator
from jmjax.data.found_states import with_fewest_moves
from jmjax.data.prevalent import with_unseen_past
from jmjax.data.records import Records, read_records
from jmjax.data.rows import Rows
from jmjax.data.spells import Spells, Steps
from jmjax.data.states import Fault, trace_states
from jmjax.data.tables import Categories, refuse
from jmjax.data.unseen import Fineness, UnseenRule, place_unseen, unseen_events
from jmjax.errors import DataError
from jmjax.kernels.arrays import Array
from jmjax.runtime import collectives
from jmjax.spec import processes
from jmjax.spec.events import Event
from jmjax.spec.model import ModelSpec
from jmjax.spec.switching import has_states

_ORDER_ADVICE = (
    "Terminal events end all other risk. Correct the data, or give the earlier event terminal=False."
)


@dataclass(frozen=True)
class Outcome:
    """When each subject was first and last at risk, and whether they had the event."""

    start: Float[Array, " subject"]
    stop: Float[Array, " subject"]
    status: Bool[Array, " subject"]
    # Of a transition, or an event with a table.
    rows: Spells | None = None
    # Of an `Interval`: the bounds on the event's time, for which `stop` is then only a stand-in.
    window: Float[Array, "2 subject"] | None = None

    @classmethod
    def of_rows(cls, rows: Spells, entry: Float[Array, " subject"]) -> "Outcome":
        start, stop = rows.extreme(np.minimum, rows.start, entry), rows.extreme(np.maximum, rows.stop, entry)
        return cls(start, stop, np.isfinite(rows.first_event(len(entry))), rows)

    @property
    def spells(self) -> Spells:
        return self.rows or Spells(np.arange(len(self.stop)), self.start, self.stop, self.status)

    @property
    def last(self) -> Float[Array, " subject"]:
        """The latest that the subject may have been at risk."""
        return self.stop if self.window is None else np.maximum(self.stop, self.window[1])

    def take(self, chosen: Int[Array, " chosen"]) -> "Outcome":
        rows = self.rows and self.rows.take(chosen, len(self.stop))
        window = None if self.window is None else self.window[:, chosen]
        return Outcome(self.start[chosen], self.stop[chosen], self.status[chosen], rows, window)


@dataclass(frozen=True)
class FollowUp:
    outcomes: dict[str, Outcome]
    origin: float
    # The earliest start over all events, and the time past which no visit may fall.
    entry: Float[Array, " subject"]
    end: Float[Array, " subject"]
    # Numbered as in the model's states.
    states: Steps | None = None
    # Kept if risks depend on unseen times. The outcomes are then only one way that it may have gone.
    records: Records | None = None
    # As in `Records`.
    found_later: Bool[Array, " subject"] | None = None
    # Whether the ways are summed over by `data.hidden`, and not through alternatives.
    is_hidden: bool = False

    @property
    def prevalent(self) -> Bool[Array, " subject"]:
        return np.zeros(len(self.entry), bool) if self.found_later is None else self.found_later

    @property
    def span(self) -> float:
        """From the origin to the last time at risk, or 1 when there is none."""
        last = max((float(outcome.last.max()) for outcome in self.outcomes.values()), default=self.origin)
        return collectives.greatest(last) - self.origin or 1.0

    def take(self, chosen: Int[Array, " chosen"]) -> "FollowUp":
        outcomes = {name: outcome.take(chosen) for name, outcome in self.outcomes.items()}
        states, records = (
            self.states and self.states.take(chosen, len(self.end)),
            self.records and self.records.take(chosen),
        )
        entry, end, prevalent = self.entry[chosen], self.end[chosen], self.prevalent[chosen]
        return FollowUp(outcomes, self.origin, entry, end, states, records, prevalent, self.is_hidden)


def read_follow_up(spec: ModelSpec, cohort: Cohort, evaluator: Evaluator, origin: float | None) -> FollowUp:
    if not spec.events:
        # Only a serial process or latent states can then begin at the origin.
        begins = has_states(spec.latent) or any(marker.serial for marker in spec.markers.values())
        start = (origin or 0.0) * begins
        return FollowUp({}, start, np.full(len(cohort.ids), start), np.full(len(cohort.ids), np.inf))
    records = read_records(spec, cohort, evaluator)
    if origin is None:
        origin = float(np.nan_to_num(collectives.least(records.entry[~np.isnan(records.entry)]), posinf=0))
    if (early := records.entry < origin).any():
        problem = f"subjects: follow-up starts before the origin, {origin:g},"
        refuse(problem, cohort.ids[early], "Lower origin=.", "subject")
    return follow(spec, records.entering(np.fmax(records.entry, origin)), origin, cohort.ids)


def follow(spec: ModelSpec, records: Records, origin: float, ids: Array) -> FollowUp:
    """Refuses records that contradict one another."""
    for name in processes.timed_between_checks(spec.events):
        own = records.spells[name]
        check_few(spec, name, own.subject, np.nan_to_num(np.asarray(own.found)), ids)
    if processes.takes_hidden_path(spec.events):
        exact = with_fewest_moves(spec, records, ids) if processes.finds_states(spec.events) else records
        return replace(_stand_in(spec, exact, origin, ids), records=records, is_hidden=True)
    found = _stand_in(spec, past := with_unseen_past(spec, records, origin), origin, ids)
    if not (spec.states and collectives.anywhere(with_unseen_way(spec, found).any())):
        return found
    # A hidden path takes in everyone's past, so none may have been given one already.
    found = found if past is records else _stand_in(spec, records, origin, ids)
    return replace(found, records=records, is_hidden=True)


def with_unseen_way(spec: ModelSpec, follow_up: FollowUp) -> Bool[Array, " subject"]:
    """The late entrants whose transitions before their entry are summed over."""
    late = (follow_up.entry > follow_up.origin) & ~follow_up.prevalent & spec.past_matters
    if follow_up.states is None or processes.finds_states(spec.events):
        return late & bool(spec.states)
    return late & (follow_up.states.at(np.arange(len(late)), follow_up.entry) != 0)


def _stand_in(spec: ModelSpec, records: Records, origin: float, ids: Array) -> FollowUp:
    """One way that follow-up may have gone."""
    if not unseen_events(spec):
        follow_up, faults = _settle(spec, records, origin)
        _refuse(faults, ids)
        return replace(follow_up, records=records if processes.integrated_over(spec.events) else None)
    who, _, placed = place_unseen(spec, records, origin, UnseenRule(Fineness(1)))
    follow_up, faults = _settle(spec, placed, origin)
    sound = _sound(faults, len(who))
    hopeless = np.bincount(who, sound)[who] == 0
    _refuse([replace(fault, subjects=who[fault.subjects[hopeless[fault.subjects]]]) for fault in faults], ids)
    follow_up = follow_up.take(np.flatnonzero(sound)[np.diff(who[sound], prepend=-1) != 0])
    outcomes, end = dict(follow_up.outcomes), follow_up.end
    for name in unseen_events(spec):
        own = records.spells[name]
        outcomes[name] = replace(outcomes[name], window=np.stack([np.asarray(own.lower), own.stop]))
        end = np.maximum(end, own.stop) if spec.events[name].terminal else end
    return replace(follow_up, outcomes=outcomes, end=end, records=records)


def alternatives(
    spec: ModelSpec, follow_up: FollowUp, rule: UnseenRule, ids: Array, events: Sequence[str] = ()
) -> tuple[Int[Array, " alternative"], Float[Array, " alternative"], FollowUp]:
    """The ways that follow-up may have gone: whose each is, its log weight, and the follow-up then."""
    assert follow_up.records is not None
    who, log_weights, placed = place_unseen(spec, follow_up.records, follow_up.origin, rule, events)
    if processes.timed_between_checks(spec.events):
        parent, of_times, placed = place_recurrences(spec, placed, rule, who, ids)
        who, log_weights = who[parent], log_weights[parent] + of_times
    each, faults = _settle(spec, placed, follow_up.origin)
    sound = np.flatnonzero(_sound(faults, len(who)))
    return who[sound], log_weights[sound], each.take(sound)


def _sound(faults: list[Fault], subjects: int) -> Bool[Array, " subject"]:
    return np.bincount(np.concatenate([fault.subjects for fault in faults]), minlength=subjects) == 0


def _refuse(faults: list[Fault], ids: Array) -> None:
    for fault in (fault for fault in faults if len(fault.subjects)):
        refuse(f"subjects: {fault.problem}", ids[np.unique(fault.subjects)], fault.advice, "subject")


def _settle(spec: ModelSpec, records: Records, origin: float) -> tuple[FollowUp, list[Fault]]:
    spells, entry, count = dict(records.spells), records.entry, len(records.entry)
    states, faults = trace_states(spec, records) if spec.states else (None, [])
    for name, event in spec.events.items():
        if event.transition and states:
            spells[name] = spells[name].within(states, spec.states.index(event.transition[0]))
    endings = {name: spells[name].first_event(count) for name, event in spec.events.items() if event.terminal}
    ended = np.min([np.full(count, np.inf), *endings.values()], 0)
    several = np.sum([np.zeros(count), *map(np.isfinite, endings.values())], 0) > 1
    names = " and ".join(repr(name) for name, time in endings.items() if np.isfinite(time[several]).any())
    faults.append(Fault(np.flatnonzero(several), f"the terminal events {names} both happen", _ORDER_ADVICE))
    outcomes = {}
    for name, own in spells.items():
        after = own.subject[own.status & (own.stop > ended[own.subject])]
        faults.append(Fault(after, f"{name!r} happens after a terminal event", _ORDER_ADVICE))
        if spec.events[name].has_rows or spec.events[name].transition:
            outcomes[name] = Outcome.of_rows(own.until(ended), entry)
            continue
        stop = np.minimum(own.stop, ended)
        window = None if own.lower is None else np.stack([np.minimum(own.lower, stop), stop])
        stop = stop if window is None else window.mean(0)
        outcomes[name] = Outcome(np.minimum(own.start, ended), stop, own.status, None, window)
    end = np.max([outcomes[name].last for name in endings], 0) if endings else np.full(count, np.inf)
    if states and endings:
        # Someone who stays in a state with no way to a terminal one is still being followed.
        end = np.max([end, *(outcomes[name].last for name, e in spec.events.items() if e.transition)], 0)
    return FollowUp(outcomes, origin, entry, end, states, None, records.prevalent), faults


def at_rest(spec: ModelSpec, follow_up: FollowUp) -> Bool[Array, " subject"]:
    """Who ends in a state that is not terminal, and where nothing can end their follow-up."""
    events = spec.events.values()
    if not follow_up.states or any(event.terminal and not event.transition for event in events):
        return np.zeros(len(follow_up.end), bool)
    others = {e.transition[k] for e in events if e.transition for k in range(1 + e.terminal)}
    resting = [k for k, state in enumerate(spec.states) if state not in others]
    return np.isin(follow_up.states.value[np.isinf(follow_up.states.next_start)], resting)


def stand_in_rows(name: str, events: processes.Events, outcome: Outcome) -> Spells:
    """With times for the events between checks, if those matter and have not been placed."""
    rows = outcome.spells
    return (
        rows.spread() if rows.found is not None and name in processes.timed_between_checks(events) else rows
    )


def with_happened(spec: ModelSpec, cohort: Cohort, follow_up: FollowUp) -> Cohort:
    """The cohort, knowing each event's count so far and when its clock was last reset."""
    happened, counted, origin = {}, processes.counted(spec.events), follow_up.origin
    for name, event in spec.events.items():
        outcome = follow_up.outcomes[name]
        if event.recurrent or name in counted:
            rows = stand_in_rows(name, spec.events, outcome)
            events = rows[rows.status]
            each = np.ones(len(events.stop)) if events.found is None else events.found
            total = np.append(0.0, np.cumsum(each))
            number = total[1:] - total[np.searchsorted(events.subject, events.subject)]
            happened[f"count({name})"] = Steps.of(0 * outcome.start, events.subject, events.stop, number)
        if event.clock == "reset" and event.recurrent:
            happened[f"since({name})"] = Steps.of(outcome.start, events.subject, events.stop, events.stop)
        elif event.clock == "reset":
            assert follow_up.states is not None
            happened[f"since({name})"] = replace(follow_up.states, value=follow_up.states.start.clip(origin))
    return replace(cohort, happened=happened) if happened else cohort


def check_entries(spec: ModelSpec, follow_up: FollowUp, cohort: Cohort) -> None:
    """The chance of a late entrant's state is known if the model's transitions lead there."""
    if follow_up.states is None or not (late := np.flatnonzero(with_unseen_way(spec, follow_up))).size:
        return
    known = [*map(spec.states.index, processes.reached(spec.events))]
    if (wrong := ~np.isin(follow_up.states.at(late, follow_up.entry[late]), known)).any():
        refuse(
            "subjects: follow-up starts after the origin, in a state that no transitions lead to from "
            f"{spec.states[0]!r},",
            cohort.ids[late[wrong]],
            "Add the earlier rows if they were followed then. If not, leave them out, or count time from "
            "each one's entry and give their age in time_offset=.",
            "subject",
        )


def check_happens(name: str, event: Event, outcome: Outcome, cohort: Cohort) -> None:
    response = event.parsed.response
    rows = cohort.of_table(event.table) if event.table else cohort
    table = Rows.of_subjects(rows).where(response.columns())
    state = f" in the state {event.transition[0]!r}" if event.transition else ""
    subjects = collectives.total(len(cohort.ids))
    if not collectives.anywhere((outcome.stop > outcome.start).any()):
        raise DataError(
            f"{table}: in {response.text}, none of the {subjects:,} subjects is ever at risk{state}. "
            "Check the times."
        )
    if collectives.anywhere(outcome.status.any()):
        if event.is_counted:
            check_counts(name, event, outcome.spells)
        return
    if event.finds_state:
        raise DataError(
            f"{table}: no check finds a change that needs {name!r}, so it cannot be estimated. Remove it."
        )
    flag, seen = response.arguments[-1], []
    for column in sorted(flag.columns()):
        values = rows.by_subject[column]
        levels = values.levels if isinstance(values, Categories) else np.unique(values).tolist()
        seen.append(f"{column!r} holds {', '.join(map(repr, levels[:10]))}. ")
    unset = "empty" if event.is_interval and not event.table else "false"
    raise DataError(
        f"{table}: the event {name!r} never happens: {flag.text!r} is "
        f"{unset} for all {subjects:,} subjects{state}. "
        f"{''.join(seen)}Correct the condition, or remove the event."
    )
