"""Recurrent events that are only found at checks, when a hazard depends on just when they happened.

The likelihood is then an integral over all their times, and over their number after the last check. That
has too many dimensions for quadrature, so each alternative of `data.unseen` is one of Sobol's points.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int, UInt64

from jmjax.data.fingerprints import hash_rows
from jmjax.data.ragged import Groups
from jmjax.data.records import Records
from jmjax.data.spells import Spells
from jmjax.data.tables import refuse
from jmjax.data.unseen import Fineness, PeriodEnds, UnseenRule
from jmjax.kernels.arrays import Array
from jmjax.runtime import collectives
from jmjax.runtime.memory import require
from jmjax.spec.events import Event
from jmjax.spec.model import ModelSpec
from jmjax.spec.processes import timed_between_checks

# Later axes repeat these, with shifts of their own.
AXES, BITS = 128, 30
# Within about this share of a wait, points crowd towards a pole of the hazard.
CROWDING = 0.3
# In a subject's rough rate, the cohort's counts as this many events of their own.
COHORT_WEIGHT = 2
MAX_EVENTS = 200
# What one event or row of one alternative takes, by the time that it is a piece of each hazard.
ROW_BYTES = 1000


class _Points:
    """One for each alternative. A subject's digital shift owes nothing to ids or to anyone else."""

    def __init__(self, fineness: Fineness, point: Int[Array, " way"], luck: UInt64[Array, " way"]) -> None:
        from scipy.stats import qmc

        sequence, count, block = qmc.Sobol(AXES, bits=BITS, seed=0), fineness.points, fineness.block
        sequence = sequence.fast_forward(block * count) if block else sequence
        self._digits = (sequence.random(count) * 2**BITS).astype(np.uint64)
        self._point, self._luck, self._used = point, luck, np.zeros(len(point), int)

    def take(self, way: Int[Array, " draw"]) -> Float[Array, " draw"]:
        """Along the next axis of each of these."""
        axis = self._used[way]
        self._used[way] += 1
        shift = hash_rows(self._luck[way] >> np.uint64(12), axis) >> np.uint64(64 - BITS)
        return ((self._digits[self._point[way], axis % AXES] ^ shift) + 0.5) / 2**BITS


def check_few(
    spec: ModelSpec, name: str, record: Int[Array, " row"], events: Float[Array, " row"], ids: Array
) -> None:
    if (many := np.bincount(record, events, len(ids)) > MAX_EVENTS).any():
        refuse(
            f"{spec.events[name].table}: over {MAX_EVENTS} times of {name!r} would be integrated over",
            pd.unique(ids[many]),
            "Leave out clock='reset' and count(), or make the counts a Poisson marker.",
            "subject",
        )


def place_recurrences(
    spec: ModelSpec, records: Records, rule: UnseenRule, subject: Int[Array, " record"], ids: Array
) -> tuple[Int[Array, " way"], Float[Array, " way"], Records]:
    """Which record each way comes from, its log weight, and its records. A `subject` may have several."""
    count, points = len(subject), rule.fineness.points
    watched = _watched(spec, records)
    expected = {name: _expected(rows) for name, rows in watched.items()}
    in_doubt, luck = np.zeros(count, bool), np.zeros(count, np.uint64)
    for name, rows in watched.items():
        check_few(spec, name, rows.subject, expected[name], ids[subject])
        if rule.unread is not None:
            found = np.where(rule.unread[subject[rows.subject]], 0, np.asarray(rows.found))
            watched[name] = rows = replace(rows, found=found)
        in_doubt[rows.subject[rows.found != 0]] = True
        # Of all their follow-up, or everyone with one check would share a shift, and so an error.
        last = records.last[rows.subject]
        np.add.at(
            luck, rows.subject, hash_rows((rows.stop / last).round(5), np.fmax(np.asarray(rows.found), -1))
        )
    copies = np.where(in_doubt, points, 1)
    size = sum(copies[rows.subject] @ (1 + expected[name]) for name, rows in watched.items())
    require(
        int(ROW_BYTES * size), f"Placing the events between checks {points:,} times", "Fit fewer subjects."
    )
    parent, point = Groups(0 * copies, copies).rows_of(np.arange(count))
    draws, records = _Points(rule.fineness, point, luck[parent]), records.take(parent)
    log_weights = -np.log(copies[parent])
    for name, own in watched.items():
        event, ends = spec.events[name], rule.ends.get(name)
        way, row = Groups.of(own.subject, count).rows_of(parent)
        rows, of_numbers = _with_numbers(replace(own[row], subject=way), expected[name][row], draws)
        if ends and ends.shift is not None:
            ends = replace(ends, shift=ends.shift[subject[parent]])
        exact, of_times = _with_times(rows, event, draws, ends)
        log_weights += np.bincount(rows.subject, of_numbers + of_times, len(parent))
        records = replace(records, spells=records.spells | {name: exact})
    possible = np.flatnonzero(np.isfinite(log_weights))
    return parent[possible], log_weights[possible], records.take(possible)


def _watched(spec: ModelSpec, records: Records) -> dict[str, Spells]:
    """Each one's rows, and one with no check for as long as some hazard goes on reading its count."""
    names, entry, events = timed_between_checks(spec.events), records.entry, spec.events
    last = {name: own.extreme(np.maximum, own.stop, entry) for name, own in records.spells.items()}
    ended, needed = records.ended(spec), dict(last)
    # A reader may itself be followed further for another.
    for name in names * len(names):
        read = np.max([entry, *(needed[other] for other in events if name in events[other].counts_read)], 0)
        needed[name] = np.maximum(last[name], np.minimum(read, ended))
    return {
        name: records.spells[name].with_rows(
            np.flatnonzero(last[name] < needed[name]), last[name], needed[name]
        )
        for name in names
    }


def _expected(rows: Spells) -> Float[Array, " row"]:
    """How many events each row holds. With no check, at a rate between the subject's own and the cohort's."""
    assert rows.found is not None
    length, checked = rows.stop - rows.start, ~np.isnan(rows.found)
    events, time = (np.bincount(rows.subject, own * checked) for own in (np.nan_to_num(rows.found), length))
    found, exposure, whole = collectives.total((events.sum(), time.sum(), length.sum()))
    wait = (exposure or whole) / (1 + found)
    rate = (events + COHORT_WEIGHT) / (time + COHORT_WEIGHT * wait)
    return np.where(checked, rows.found, length * rate[rows.subject])


def _with_numbers(
    rows: Spells, expected: Float[Array, " row"], draws: _Points
) -> tuple[Spells, Float[Array, " row"]]:
    """With a number in every row, and its log weight.

    A number that no check gives is drawn in runs, each half as likely as the last. Sobol's points hold
    exactly their share of such chances.
    """
    assert rows.found is not None
    numbers, unknown = np.nan_to_num(rows.found), np.isnan(rows.found)
    run, log_weights = 2 ** np.log2(expected[unknown].clip(1)).round(), np.zeros(len(numbers))
    share, power = np.frexp(draws.take(rows.subject[unknown]))
    numbers[unknown] = np.floor(run * (2 * share - 1 - power))
    log_weights[unknown] = np.log(run) + (1 - power) * np.log(2)
    return replace(rows, found=numbers), log_weights


def _with_times(
    rows: Spells, event: Event, draws: _Points, ends: PeriodEnds | None
) -> tuple[Spells, Float[Array, " row"]]:
    """Rows that end only at events and gaps, and each checked row's log weight. Events are drawn in order."""
    reset, numbers = event.clock == "reset", np.asarray(rows.found, int)
    row, before = Groups(0 * numbers, numbers).rows_of(np.arange(len(numbers)))
    way = rows.subject[row]
    order = np.arange(len(way)) - np.searchsorted(way, way)
    # What is left of each row, and when each way's clock was last reset.
    start, zero = rows.start.copy(), rows.start[np.searchsorted(rows.subject, way)]
    log_weights, times = np.zeros(len(numbers)), np.zeros(len(row))
    for k in range(order.max(initial=-1) + 1):
        now = np.flatnonzero(order == k)
        own, draw = row[now], draws.take(way[now])
        bounds, left = np.stack([start[own], rows.stop[own]]), numbers[own] - before[now]
        since = times[now - 1] if k and reset else zero[now]
        if ends:
            shift = -since if ends.shift is None else ends.shift[way[now]]
            time, log_weight = _at_period_end(ends, shift, bounds, left, draw)
        else:
            time, log_weight = _first_of(bounds, left, draw, (bounds[0] == since) & event.is_singular)
        times[now] = start[own] = time
        log_weights[own] += log_weight
    return rows.ending_at(row, times).joined(), log_weights


def _first_of(
    bounds: Float[Array, "2 draw"], left: Int[Array, " draw"], draw: Array, at_pole: Bool[Array, " draw"]
) -> tuple[Float[Array, " draw"], Float[Array, " draw"]]:
    """The earliest of so many uniform times, and the log of one over its density."""
    scale = np.where(at_pole, CROWDING, 0.0)
    crowded = (1 + scale) * draw**2 / (draw + scale)
    log_slope = np.log((1 + scale) * draw * (draw + 2 * scale) / (draw + scale) ** 2)
    log_rest, length = np.log1p(-crowded) / left, bounds[1] - bounds[0]
    return bounds[0] - length * np.expm1(log_rest), log_slope + np.log(length / left) - (left - 1) * log_rest


def _at_period_end(
    ends: PeriodEnds, shift: Array, bounds: Float[Array, "2 draw"], left: Int[Array, " draw"], draw: Array
) -> tuple[Float[Array, " draw"], Float[Array, " draw"]]:
    """The same in discrete time. With no period left for it, the weight is zero."""
    # Each later event needs a period: the next, or the first again if the clock is reset.
    reset = ends.shift is None
    last = bounds[1] - reset * (left - 1) * (ends.edges[1] - ends.edges[0])
    row, times, _ = ends.between(shift, bounds[0], last, np.zeros(len(draw), bool))
    places = Groups.of(row, len(draw))
    room = (places.count - (left - 1) * (not reset)).clip(1)
    place = np.floor(room * -np.expm1(np.log1p(-draw) / left)).astype(int)
    chance = (1 - place / room) ** left - (1 - (place + 1) / room) ** left
    time = np.where(places.count > 0, np.append(times, 0)[places.first + place], bounds[1])
    return time, np.where(places.count > 0, -np.log(chance), -np.inf)
