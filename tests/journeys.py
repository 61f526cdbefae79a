"""Event histories drawn one jump at a time, by inverting cumulative hazards. No jmjax code."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass
class Jump:
    """`baseline` is a cumulative hazard and its inverse. `ratio` reads the counts so far, and the frailty."""

    baseline: tuple[Callable, Callable]
    ratio: Callable = lambda counts, frailty: 1.0
    # When its clock was last at zero, if it is one that is reset.
    since: float | None = None
    move: tuple[str, str] | None = None
    terminal: bool = False


def weibull(shape, intercept):
    scale = np.exp(intercept)
    return (lambda t: scale * t**shape), (lambda h: (h / scale) ** (1 / shape))


def steps(knots, log_hazards):
    times = np.array([0, *knots, 1e3])
    totals = np.append(0, np.cumsum(np.exp(log_hazards) * np.diff(times)))
    return (lambda t: np.interp(t, times, totals)), (lambda h: np.interp(h, totals, times))


def follow(jumps, landmark, horizon, state="event-free", counts=None, frailty=None, size=2**19):
    """The number of each event in `(landmark, horizon]`, and the state at its end."""
    rng, names = np.random.default_rng(0), list(jumps)
    states = list(dict.fromkeys([state, *(s for n, j in jumps.items() for s in j.move or [n] * j.terminal)]))
    frailty = np.zeros(size) if frailty is None else frailty((np.arange(size) + 0.5) / size)
    before = np.array([(counts or {}).get(name, 0) for name in names])[:, None]
    more, state = np.zeros((len(names), size), int), np.zeros(size, int)
    since = np.array([np.full(size, jump.since or 0.0) for jump in jumps.values()])
    who, now = np.arange(size), np.full(size, float(landmark))
    while len(who):
        so_far, waits = dict(zip(names, before + more[:, who], strict=True)), []
        for jump, zero in zip(jumps.values(), since[:, who], strict=True):
            total, inverse = jump.baseline
            needed = rng.exponential(size=len(who)) / jump.ratio(so_far, frailty[who])
            at_risk = state[who] == states.index(jump.move[0]) if jump.move else True
            waits.append(np.where(at_risk, zero + inverse(total(now - zero) + needed), np.inf))
        first, now = np.argmin(waits, 0), np.min(waits, 0)
        going = now <= horizon
        for k, (name, jump) in enumerate(jumps.items()):
            hit = going & (first == k)
            more[k, who[hit]] += 1
            if jump.move or jump.terminal:
                state[who[hit]] = states.index(jump.move[1] if jump.move else name)
            for j, other in enumerate(jumps.values()):
                if other.since is not None and (j == k or (other.move and jump.move)):
                    since[j, who[hit]] = now[hit]
        going &= ~np.array([jump.terminal for jump in jumps.values()])[first]
        who, now = who[going], now[going]
    return dict(zip(names, more, strict=True)), {s: np.mean(state == k) for k, s in enumerate(states)}
