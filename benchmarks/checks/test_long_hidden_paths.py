"""Hidden paths beside other features, against a Markov chain whose states are listed one by one."""

import collections

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import linalg

import jmjax as jm

Place = collections.namedtuple("Place", ["state", "counts"])
MOST = 14


class Chain:
    """`moves` maps each name to its two states, which may be None, and its rate given the counts."""

    def __init__(self, moves, first, counted=(), once=()):
        self.moves, self.counted, self.once, self.time = moves, counted, once, 0
        self.places = [Place(first, (0,) * len(counted))]
        for place in self.places:
            after = (self._after(name, place) for name in moves)
            self.places += {own for own in after if own and own not in self.places}
        self.rates = {name: np.zeros((len(self.places),) * 2) for name in moves}
        for name, (_, _, rate) in moves.items():
            for k, place in enumerate(self.places):
                if after := self._after(name, place):
                    self.rates[name][k, self.places.index(after)] = rate(*place.counts) if callable(rate) else rate
        self.held = np.eye(len(self.places))[0]

    def _after(self, name, place):
        source, target, _ = self.moves[name]
        counts = dict(zip(self.counted, place.counts, strict=True))
        if place.state == "dead" or source not in (None, place.state) or (name in self.once and counts[name]):
            return None
        return Place(target or place.state, tuple(min(n + (k == name), MOST) for k, n in counts.items()))

    def run(self, until, but="", off=""):
        """Those in `but` do not happen, and those that are `off` are not at risk."""
        generator = sum(
            own * (name not in but.split()) - np.diag(own.sum(1))
            for name, own in self.rates.items()
            if name not in off.split()
        )
        self.held, self.time = self.held @ linalg.expm(generator * (until - self.time)), until
        return self

    def only(self, *states, **counts):
        wanted = {self.counted.index(name): n for name, n in counts.items()}
        self.held = self.held * [
            (not states or state in states) and all(own[k] == n for k, n in wanted.items())
            for state, own in self.places
        ]
        return self

    def happen(self, names):
        self.held = self.held @ sum(self.rates[name] for name in names.split())
        return self

    def given(self):
        self.held = self.held / self.held.sum()
        return self

    def log(self):
        return np.log(self.held.sum())


def table(*rows, columns="to"):
    return pd.DataFrame(rows, columns=["id", "start", "stop", *columns.split()])


def event(left, source=None, target=None, terms="1", baseline="exponential", **options):
    left = f"{left}(start, stop, to == {target!r})" if "(" not in left else left
    options = {"table": "rows", **options} if "stop" in left else options
    transition = source and (str(source), str(target))
    return jm.Event(f"{left} ~ {terms}", baseline, transition=transition, **options)


def rates(moves, **more):
    return {
        name: {"Intercept": np.log(rate(0, 0) if callable(rate) else rate), **more.get(name, {})}
        for name, (_, _, rate) in moves.items()
    }


def check(events, truth, expected, rows=None, subjects=None, atol=5e-4, origin=None, **tables):
    tables |= {} if rows is None else {"rows": rows}
    with jax.enable_x64(True):
        bound = jm.JointModel(events=events, origin=origin).bind(None, subjects, tables=tables)
        found = bound.subject_log_likelihood(truth)
    np.testing.assert_allclose(found, [own.log() for own in expected], atol=atol)


RELAPSING = {"up": ("well", "ill", 0.5), "down": ("ill", "well", 0.7)}
DEATHS = {"d0": ("well", "dead", 0.1), "d1": ("ill", "dead", 0.4)}
ALIVE = "well", "ill"


def checked(moves, left="Interval", **options):
    return {name: event(left, a, b, **options) for name, (a, b, _) in moves.items()}


def test_death_is_found_at_a_check_too():
    moves = RELAPSING | DEATHS
    rows = table(
        *[(0, 0, 1, "well", "ill"), (0, 1, 3, "ill", "dead"), (1, 0, 2, "ill", "well"), (1, 2, 3, "well", None)],
        *[(2, 0, 1, "well", None), (2, 1, 2, "well", "dead"), (3, 1, 2, "ill", "dead")],
        *[(4, 0, 1, "well", "dead"), (4, 1, 2, "dead", "dead")],
        columns="from to",
    )
    expected = [
        Chain(moves, "well").run(1).only("ill").run(3).only("dead"),
        Chain(moves, "ill").run(2).only("well"),
        Chain(moves, "well").run(2).only("dead"),
        Chain(moves, "ill").run(1).only("dead"),
        Chain(moves, "well").run(1).only("dead"),
    ]
    check(checked(moves), rates(moves), expected, rows)


def test_an_exact_event_shows_life_where_death_is_found_at_checks():
    moves = RELAPSING | DEATHS | {"fall": (None, None, 0.6)}
    events = checked(RELAPSING | DEATHS)
    events["fall"] = event("Surv(start, stop, fell)", table="falls", recurrent=True)
    rows = table((0, 0, 1, "ill"), (0, 1, 3, "dead"), (1, 0, 1, "ill"), (1, 1, 2, "well"), (2, 0, 2, "dead"))
    falls = table((0, 0, 1.5, 1), (0, 1.5, 3, 0), (1, 0, 2, 1), (2, 0, 2, 0), columns="fell")
    expected = [
        Chain(moves, "well").run(1, "fall").only("ill").run(1.5, "fall").happen("fall").run(3, "fall").only("dead"),
        Chain(moves, "well").run(1, "fall").only("ill").run(2, "fall").only("well").happen("fall"),
        Chain(moves, "well").run(2, "fall").only("dead"),
    ]
    check(events, rates(moves), expected, rows, falls=falls)


def test_a_death_between_bounds_reads_the_count_of_a_transition():
    moves = RELAPSING | {"death": (None, "dead", lambda n, *_: 0.1 * (n + 1) ** 0.8)}
    events = checked(RELAPSING) | {"death": event("Interval(lo, hi)", terms="log(count(up) + 1)")}
    rows = table((0, 0, 1, "ill"), (1, 0, 2, "ill"), (1, 2, 3, "well"), (2, 0, 2, "ill"), (3, 0, 1.5, "ill"))
    subjects = pd.DataFrame({"id": range(4), "lo": [1, 3.5, 2.5, 1], "hi": [2, None, 2.5, 2]})
    new = lambda: Chain(moves, "well", ["up"])
    expected = [
        new().run(1).only("ill").run(2).only("dead"),
        new().run(2).only("ill").run(3).only("well").run(3.5).only(*ALIVE),
        new().run(2).only("ill").run(2.5).happen("death"),
        new().run(1.5).only("ill").run(2).only("dead"),
    ]
    check(events, rates(moves, death={"log(count(up) + 1)": 0.8}), expected, rows, subjects)


def test_a_death_between_bounds_that_reads_nothing():
    moves = RELAPSING | {"death": (None, "dead", 0.3)}
    events = checked(RELAPSING) | {"death": event("Interval(lo, hi)")}
    rows = table((0, 0, 1, "ill"), (1, 0, 2, "ill"), (1, 2, 3, "well"), (2, 0, 2, "ill"), (3, 0, 1.5, "ill"))
    subjects = pd.DataFrame({"id": range(4), "lo": [1, 3.5, 2.5, 1], "hi": [2, None, 2.5, 2]})
    new = lambda: Chain(moves, "well")
    expected = [
        new().run(1).only("ill").run(2).only("dead"),
        new().run(2).only("ill").run(3).only("well").run(3.5).only(*ALIVE),
        new().run(2).only("ill").run(2.5).happen("death"),
        new().run(1.5).only("ill").run(2).only("dead"),
    ]
    check(events, rates(moves), expected, rows, subjects)


def test_a_transition_reads_its_own_count_and_an_event_between_bounds():
    moves = {
        "up": ("well", "ill", lambda n, s: 0.5 * (n + 1) ** 0.5 * np.exp(0.7 * s)),
        "down": RELAPSING["down"],
        "stroke": (None, None, lambda n, s: 0.2 * (n + 1) ** 0.4),
    }
    count = "log(count(up) + 1)"
    events = checked(RELAPSING) | {
        "up": event("Interval", "well", "ill", f"{count} + count(stroke)"),
        "stroke": event("Interval(lo, hi)", terms=count, terminal=False),
    }
    rows = table(*[(k, a, b, s) for k in range(4) for a, b, s in [(0, 1, "ill"), (1, 3, "well")]])
    subjects = pd.DataFrame({"id": range(4), "lo": [0.5, 1.5, 2, 0], "hi": [2, None, 2, 3]})
    new = lambda: Chain(moves, "well", ["up", "stroke"], ["stroke"])
    expected = [
        new().run(0.5, "stroke").run(1).only("ill").run(2).only(stroke=1),
        new().run(1, "stroke").only("ill").run(1.5, "stroke"),
        new().run(1, "stroke").only("ill").run(2, "stroke").happen("stroke"),
        new().run(1).only("ill").run(3).only(stroke=1),
    ]
    truth = rates(moves, up={count: 0.5, "count(stroke)": 0.7}, stroke={count: 0.4})
    check(events, truth, [own.run(3).only("well") for own in expected], rows, subjects, atol=2e-3)


def test_numbered_states_with_an_exact_transition_among_those_checked():
    moves = {"a": (1, 2, 0.5), "b": (2, 1, 0.3), "c": (2, 3, 0.6), "d": (3, 2, 0.4), "e": (3, 4, 0.2)}
    events = checked(moves) | {"e": event("Surv", 3, 4), "cut": event("Surv(start, stop, cut)", 3, 1)}
    moves["cut"] = (3, 1, 0.35)
    rows = table(
        *[(0, 0, 1, 3, 0), (0, 1, 2, 1, 0), (0, 2, 3, 4, 0), (1, 0, 1, None, 1), (1, 1, 2, 2, 0)],
        *[(2, 0, 2, 1, 1), (2, 2, 3, 99, 0), (3, 0, 2, 3, 0)],
        columns="to cut",
    )
    new, exact = lambda: Chain(moves, 1), "e cut"
    expected = [
        new().run(1, exact).only(3).run(2, exact).only(1).run(3, exact).happen("e"),
        new().run(1, exact).happen("cut").run(2, exact).only(2),
        new().run(2, exact).happen("cut").run(3, exact),
        new().run(2, exact).only(3),
    ]
    check(events, rates(moves), expected, rows, atol=3e-3)


STAGES = {"a": ("well", "mild", 0.5), "b": ("mild", "ill", 0.7), "c": ("ill", "dead", 0.4)}


def test_late_entry_two_interval_transitions_deep():
    events = {
        "a": event("Interval(entry, lo1, hi1)", "well", "mild"),
        "b": event("Interval(entry, lo2, hi2)", "mild", "ill"),
        "c": event("Surv(entry, years, dead)", "ill", "dead", baseline="weibull", clock="reset"),
    }
    subjects = pd.DataFrame(
        [
            (0, 1, 0, 1, 0, 1, 3, 1),
            (1, 1, 0, 1, 1.5, 2, 3, 0),
            (2, 1, 1.5, 2.5, 1.5, 2.5, 3, 1),
            (3, 0, 1, None, 1, None, 2, 1),
            (4, 1, 2, None, 2, None, 3, 0),
        ],
        columns=["id", "entry", "lo1", "hi1", "lo2", "hi2", "years", "dead"],
    )
    new = lambda state: Chain(STAGES, "well").run(1).only(state).given()
    expected = [
        new("ill").run(3, "c").happen("c"),
        new("mild").run(1.5, "b").run(2, "c").only("ill").run(3, "c"),
        new("well").run(1.5, "a").run(2.5, "c").only("ill").run(3, "c").happen("c"),
        Chain(STAGES, "well").run(1, "a").run(2, "c").happen("c"),
        new("well").run(2, "a").run(3, "c"),
    ]
    check(events, rates(STAGES, c={"shape": 1}), expected, None, subjects, atol=2e-3)


def test_late_entrants_with_gaps_and_unnamed_states():
    moves = RELAPSING | DEATHS
    rows = table(
        *[(0, 1, 2, "ill", "well"), (0, 2, 2.5, "well", "censored"), (0, 3, 4, "well", "dead")],
        *[(1, 1, 2, "ill", "abroad"), (1, 2, 3, "abroad", "well"), (1, 3, 4, "well", "ill")],
        *[(2, 0, 1, "well", "censored"), (2, 2, 3, "well", "ill"), (2, 3, 4, "ill", "dead"), (3, 1, 2, "well", "ill")],
        *[(4, 1, 2, "ill", "censored"), (4, 3, 4, "ill", "well")],
        columns="from to",
    )
    stay = lambda state, time: Chain(moves, state).run(time, " ".join(moves))
    paths = [
        [stay("ill", 1).happen("down"), stay("well", 1.5).happen("d0")],
        [stay("ill", 1), stay("well", 1).happen("up")],
        [stay("well", 2).happen("up"), stay("ill", 1).happen("d1")],
        [stay("well", 1).happen("up")],
        [stay("ill", 2).happen("down")],
    ]
    for own in paths:
        own[0].held *= np.prod([other.held.sum() for other in own[1:]])
    events = checked(moves, "Surv", baseline="weibull", clock="reset")
    check(events, rates(moves, **{name: {"shape": 1} for name in moves}), [own[0] for own in paths], rows)


def test_a_counted_panel_reads_a_hidden_count():
    count = "log(count(up) + 1)"
    moves = RELAPSING | {"fall": (None, None, lambda n, _: 0.6 * (n + 1) ** 0.7)}
    events = checked(RELAPSING)
    events["fall"] = event("Interval(start, stop, n)", terms=count, table="falls", recurrent=True)
    rows = table((0, 0, 1, "ill"), (0, 1, 3, "well"), (1, 0, 2, "ill"), (2, 0, 2, "ill"))
    falls = table(
        *[(0, 0, 1.5, 2), (0, 1.5, 3, 3), (1, 0, 0.5, 0), (1, 1, 2, 2), (2, 0, 0.5, None), (2, 0.5, 1, 2)],
        columns="n",
    )
    new = lambda: Chain(moves, "well", ["up", "fall"])
    expected = [
        new().run(1).only("ill").run(1.5).only(fall=2).run(3).only("well", fall=5),
        new().run(0.5, "fall").run(1, off="fall").run(2).only("ill", fall=2),
        new().run(1).only(fall=2).run(2).only("ill"),
    ]
    check(events, rates(moves, fall={count: 0.7}), expected, rows, atol=3e-3, falls=falls)


def test_exact_transitions_read_a_count_that_checks_leave_open():
    count = "log(count(flare) + 1)"
    moves = {
        "up": ("well", "ill", lambda n, *_: 0.3 * (n + 1) ** 0.6),
        "d0": DEATHS["d0"],
        "d1": ("ill", "dead", lambda n, *_: 0.2 * (n + 1)),
        "flare": (None, None, 0.8),
    }
    events = {n: event("Surv", a, b, count if callable(r) else "1") for n, (a, b, r) in moves.items() if a}
    events["flare"] = event("Interval(start, stop, n > 0)", table="flares", recurrent=True)
    rows = table((0, 0, 1, "ill"), (0, 1, 3, "dead"), (1, 0, 2, "dead"), (2, 0, 3, "censored"), (3, 0, 1, "ill"), (3, 1, 2, "censored"))
    flares = table((0, 0, 2, 1), (1, 0, 1, 0), (1, 1, 2, 1), (2, 0, 0.5, None), (2, 0.5, 1, 1), columns="n")
    new, exact = lambda: Chain(moves, "well", ["flare"]), "up d0 d1"

    def some(chain):
        chain.held *= [place.counts[0] > 0 for place in chain.places]
        return chain

    expected = [
        some(new().run(1, exact).happen("up").run(2, exact)).run(3, exact).happen("d1"),
        some(new().run(1, exact).only(flare=0).run(2, exact)).happen("d0"),
        some(new().run(1, exact)).run(3, exact),
        new().run(1, exact).happen("up").run(2, exact),
    ]
    check(events, rates(moves, up={count: 0.6}, d1={count: 1}), expected, rows, flares=flares)
