"""Where a Cox baseline may jump, when its events are only known to lie in intervals.

Moving a jump later raises the likelihood as it passes a lower bound or an exit, and lowers it as it passes an
upper bound. So it belongs between one of the first kind and the next of the second: in one of Turnbull's
innermost intervals. The data do not say where in that, so it goes near the middle.

Entries do not close an interval. A jump just before one would mostly be infinite, at the first entrant.
"""

from __future__ import annotations

import numpy as np
from jaxtyping import Float

from jmjax.data.follow_up import FollowUp
from jmjax.kernels.arrays import Array
from jmjax.kernels.baselines.base import TIE, distinct
from jmjax.runtime import collectives
from jmjax.spec import processes

# Just off the middle, where a time that was recorded in round numbers might tie with it.
NUDGE = 1 - 1e-5 * 2**0.5


def jump_times(
    name: str, events: processes.Events, follow_up: FollowUp, shift: Float[Array, " subject"]
) -> Float[Array, " time"]:
    """On the baseline's clock, which `shift` leads to."""
    event, outcome = events[name], follow_up.outcomes[name]
    rows, is_unseen = outcome.spells, processes.has_unseen_time(name, events)
    if event.is_panel:
        bounds = np.stack([rows.start, rows.stop]) + shift[rows.subject]
        windows, opens, closes = bounds[:, rows.status], bounds.ravel(), bounds.ravel()
    else:
        windows = _windows(name, events, follow_up, shift)
        opens, closes = np.append(windows[0], (outcome.stop + shift)[~outcome.status]), windows[1]
    unseen = [other for other in events if processes.has_unseen_time(other, events)]
    if is_unseen and len(unseen) > 1:
        # Their order matters too, so each may jump between any two bounds.
        every = [_windows(other, events, follow_up, shift).ravel() for other in unseen]
        opens = closes = np.concatenate(every)
    windows, opens, closes = map(collectives.joined, (windows, opens, closes))
    exact = windows[0, windows[0] == windows[1]]
    edges = distinct(np.append(opens, closes))

    def at_edges(times: Array) -> Array:
        return np.bincount(np.searchsorted(edges, times, "right") - 1, minlength=len(edges))

    covered = np.cumsum(at_edges(windows[0]) - at_edges(windows[1])) > 0
    # An exact time closes the interval before it with a jump of its own.
    kept = (covered & (at_edges(opens) > 0))[:-1] & ((at_edges(closes) > 0) & (at_edges(exact) == 0))[1:]
    inside = edges[:-1] + np.diff(edges) * _share(name, events)
    times = distinct(np.append(inside[kept & (np.diff(edges) > 100 * TIE * edges[-1])], exact))
    # Jumps past the last that some event needs could stand in for cure.
    return times[: np.searchsorted(times, windows[0].max()) + 1] if event.has_zero_tail else times


def _windows(
    name: str, events: processes.Events, follow_up: FollowUp, shift: Float[Array, " subject"]
) -> Float[Array, "2 event"]:
    """Of those who had it. A later event may show that, where no check did."""
    outcome = follow_up.outcomes[name]
    if follow_up.records is None or outcome.window is None:
        return (np.asarray(outcome.window) + shift)[:, outcome.status]
    seen, (lower, upper) = follow_up.records.spells[name].status, outcome.window
    last = np.max([own.stop for own in follow_up.outcomes.values()], 0)
    return (np.stack([lower, np.where(seen, upper, last)]) + shift).clip(0)[:, outcome.status]


def _share(name: str, events: processes.Events) -> float:
    """How far into an interval it jumps. Events that bear on one another take turns, in order of state."""
    unseen = [event for other, event in events.items() if processes.has_unseen_time(other, events)]
    if events[name] not in unseen:
        return NUDGE / 2
    unseen.sort(key=lambda event: processes.depth(event, events))
    sides = list(dict.fromkeys(event.parsed.response for event in unseen))
    return NUDGE * (1 + sides.index(events[name].parsed.response)) / (1 + len(sides))
