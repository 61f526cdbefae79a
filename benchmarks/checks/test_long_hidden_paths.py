"""Hidden paths beside other features, against a Markov chain whose states are listed, and Monte Carlo."""

import collections
import functools

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import linalg

import jmjax as jm
from tests.fixed import Fixed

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
                    self.rates[name][k, self.places.index(after)] = (
                        rate(*place.counts) if callable(rate) else rate
                    )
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


def check(events, truth, expected, rows=None, subjects=None, atol=5e-4, **tables):
    tables |= {} if rows is None else {"rows": rows}
    with jax.enable_x64(True):
        bound = jm.JointModel(events=events).bind(None, subjects, tables=tables)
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
        *[
            (0, 0, 1, "well", "ill"),
            (0, 1, 3, "ill", "dead"),
            (1, 0, 2, "ill", "well"),
            (1, 2, 3, "well", None),
        ],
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
        Chain(moves, "well")
        .run(1, "fall")
        .only("ill")
        .run(1.5, "fall")
        .happen("fall")
        .run(3, "fall")
        .only("dead"),
        Chain(moves, "well").run(1, "fall").only("ill").run(2, "fall").only("well").happen("fall"),
        Chain(moves, "well").run(2, "fall").only("dead"),
    ]
    check(events, rates(moves), expected, rows, falls=falls)


def test_a_death_between_bounds_reads_the_count_of_a_transition():
    moves = RELAPSING | {"death": (None, "dead", lambda n, *_: 0.1 * (n + 1) ** 0.8)}
    events = checked(RELAPSING) | {"death": event("Interval(lo, hi)", terms="log(count(up) + 1)")}
    rows = table((0, 0, 1, "ill"), (1, 0, 2, "ill"), (1, 2, 3, "well"), (2, 0, 2, "ill"), (3, 0, 1.5, "ill"))
    subjects = pd.DataFrame({"id": range(4), "lo": [1, 3.5, 2.5, 1], "hi": [2, None, 2.5, 2]})
    new = functools.partial(Chain, moves, "well", ["up"])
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
    new = functools.partial(Chain, moves, "well")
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
    new = functools.partial(Chain, moves, "well", ["up", "stroke"], ["stroke"])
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
    new, exact = functools.partial(Chain, moves, 1), "e cut"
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

    def new(state):
        return Chain(STAGES, "well").run(1).only(state).given()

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
        *[
            (2, 0, 1, "well", "censored"),
            (2, 2, 3, "well", "ill"),
            (2, 3, 4, "ill", "dead"),
            (3, 1, 2, "well", "ill"),
        ],
        *[(4, 1, 2, "ill", "censored"), (4, 3, 4, "ill", "well")],
        columns="from to",
    )

    def stay(state, time):
        return Chain(moves, state).run(time, " ".join(moves))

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
    new = functools.partial(Chain, moves, "well", ["up", "fall"])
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
    rows = table(
        (0, 0, 1, "ill"),
        (0, 1, 3, "dead"),
        (1, 0, 2, "dead"),
        (2, 0, 3, "censored"),
        (3, 0, 1, "ill"),
        (3, 1, 2, "censored"),
    )
    flares = table((0, 0, 2, 1), (1, 0, 1, 0), (1, 1, 2, 1), (2, 0, 0.5, None), (2, 0.5, 1, 1), columns="n")
    new, exact = functools.partial(Chain, moves, "well", ["flare"]), "up d0 d1"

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


class Histories:
    """Many paths by plain Monte Carlo. `moves` gives two states, a scale, a Weibull shape and a clock.

    A scale may be a function of the counts. A clock is the last `"move"`, the event's `"own"` last, or None.
    """

    def __init__(self, moves, first, until, count=400_000):
        random, names = np.random.default_rng(0), list(moves)
        state, now = np.full(count, first, "U8"), np.zeros(count)
        counts, zeros = collections.defaultdict(lambda: np.zeros(count)), collections.defaultdict(float)
        self.first, self.steps = first, []
        while (now < until).any():
            due = []
            for name, (source, _, scale, shape, clock) in moves.items():
                zero, scale = (
                    zeros[name if clock == "own" else clock],
                    scale(counts) if callable(scale) else scale,
                )
                time = zero + ((now - zero) ** shape + random.exponential(size=count) / scale) ** (1 / shape)
                due.append(np.where((state == source) if source else (state != "dead"), time, np.inf))
            which, time = np.argmin(due, 0), np.min(due, 0)
            which, now = np.where(time < until, which, -1), np.minimum(time, until)
            for k, (name, (_, target, *_)) in enumerate(moves.items()):
                counts[name] += which == k
                for clock in [name, "move"][: 1 + bool(target)]:
                    zeros[clock] = np.where(which == k, now, zeros[clock])
                state = np.where(which == k, target or state, state)
            self.steps.append((np.where(which < 0, np.inf, now), which.astype(np.int8), state))
        self.names = names

    def state(self, time):
        found = self.first
        for at, _, state in self.steps:
            found = np.where(at <= time, state, found)
        return found

    def count(self, name, start, stop):
        return sum(
            (which == self.names.index(name)) & (start < at) & (at <= stop) for at, which, _ in self.steps
        )


def weibulls(moves, **more):
    none = collections.defaultdict(int)
    return {
        name: {
            "Intercept": np.log(scale(none) if callable(scale) else scale),
            "shape": shape,
            **more.get(name, {}),
        }
        for name, (_, _, scale, shape, _) in moves.items()
    }


def weibull_events(moves, left="Interval", **terms):
    return {
        name: event(
            "Surv" if b == "dead" else left,
            a,
            b,
            terms.get(name, "1"),
            "weibull",
            clock="reset" if clock else "forward",
        )
        for name, (a, b, _, _, clock) in moves.items()
        if a
    }


def at_truth(events, truth, entrants=200, **options):
    model = jm.JointModel(events=events, time="t", **options)
    _, subjects, tables = model.simulate(truth, entrants, visit_times=range(4), follow_up=4, seed=0)
    return Fixed.at(model, truth, None, subjects, tables)


def check_predictions(result, paths, cases, landmark, time, methods=("risk", "counts", "states"), **given):
    """`cases` are the paths that agree with each subject's history."""
    given = {"subjects": pd.DataFrame({"id": range(len(cases))}), **given}
    found, alive = [], paths.state(landmark) != "dead"
    for method in methods:
        rows = getattr(result, f"predict_{method}")(**given, landmark=landmark, times=time, level=None)
        for who, name, *_, estimate in rows.iloc[:, :5].itertuples(index=False):
            each = paths.state(time) == name if method == "states" else paths.count(name, landmark, time)
            each = (each > 0 if method == "risk" else each)[cases[who] & alive]
            found.append((method, who, name, estimate, each.mean(), each.std() / len(each) ** 0.5))
    found = pd.DataFrame(found, columns=["method", "id", "name", "estimate", "expected", "error"])
    wrong = found.query("not abs(estimate - expected) < 4 * error + 0.003")
    assert wrong.empty, wrong.to_string()


def rising(name, scale, power):
    return lambda counts: scale * (counts[name] + 1) ** power


STAYS = {
    "up": ("well", "ill", 0.5, 1.6, "move"),
    "down": ("ill", "well", 0.6, 1.4, "move"),
    "d0": ("well", "dead", 0.05, 1.0, None),
    "d1": ("ill", "dead", 0.2, 2.0, "move"),
}
UPS, FLARES = "log(count(up) + 1)", "log(count(flare) + 1)"


@pytest.mark.parametrize("reads", [False, True])
def test_predictions_after_checks_of_states_with_reset_clocks(reads):
    moves = STAYS | ({"d0": ("well", "dead", rising("up", 0.05, 2), 1.0, None)} if reads else {})
    result = at_truth(
        weibull_events(moves, d0=UPS if reads else "1"), weibulls(moves, d0={UPS: 2} if reads else {})
    )
    rows = table((0, 0, 1, "ill"), (0, 1, 3, "well"), (1, 0, 1, "ill"), (1, 1, 2, "well"), (2, 1, 2, "ill"))
    rows["from"] = ["well"] * 4 + ["ill"]
    paths = Histories(moves, "well", 3.5)
    ill, later = paths.state(1) == "ill", paths.state(2)
    cases = [ill, ill & (later == "well"), ill & (later == "ill"), later != "dead"]
    check_predictions(result, paths, cases, 2, 3.5, tables={"rows": rows})


def test_predictions_for_late_entrants_with_exact_transitions():
    entrants = pd.DataFrame({"start": [0, 1.0] * 100, "from": ["well", "ill"] * 100})
    result = at_truth(weibull_events(STAYS, "Surv"), weibulls(STAYS), entrants)
    rows = table(
        (0, 1.5, 2, "ill", "censored"),
        (1, 0, 2, "well", "censored"),
        (2, 2, 2, "ill", "censored"),
        (3, 1, 1.5, "ill", "well"),
        (3, 1.5, 3, "well", "ill"),
        columns="from to",
    )
    paths = Histories(STAYS, "well", 3.5)

    def moved(start):
        return paths.count("up", start, 2) + paths.count("down", start, 2)

    ill = paths.state(2) == "ill"
    cases = [
        ill & (moved(1.5) == 0),
        moved(0) == 0,
        ill,
        (paths.count("down", 1.47, 1.53) == 1) & (moved(1.47) == 1),
    ]
    check_predictions(result, paths, cases, 2, 3.5, tables={"rows": rows})


@pytest.mark.parametrize("found", ["n > 0", "n"])
@pytest.mark.parametrize("reads", [False, True])
def test_predictions_after_checks_for_events_with_gap_times(found, reads):
    moves = {
        "flare": (None, None, 0.7, 1.7, "own"),
        "death": (None, "dead", rising("flare", 0.05, reads), 1.0, None),
    }
    events = {
        "flare": event(f"Interval(start, stop, {found})", baseline="weibull", recurrent=True, clock="reset"),
        "death": event("Surv(years, dead)", terms=FLARES if reads else "1", baseline="weibull"),
    }
    result = at_truth(events, weibulls(moves, death={FLARES: 1} if reads else {}))
    rows = table((0, 0, 1, 1), (0, 1, 2, 0), (1, 0, 2, 2), (2, 0, 1.5, 1), (2, 1.5, 3, 2), columns="n")
    paths = Histories(moves, "well", 3.5)

    def had(n, *times):
        count = paths.count("flare", *times)
        return count == n if found == "n" or not n else count > 0

    cases = [had(1, 0, 1) & had(0, 1, 2), had(2, 0, 2), had(1, 0, 1.5) & had(0, 1.5, 2), had(0, 0, 2)]
    check_predictions(result, paths, cases, 2, 3.5, ("risk", "counts"), tables={"rows": rows})


def test_walks_start_from_hidden_states_clocks_and_counts():
    moves = STAYS | {"flare": (None, None, rising("up", 0.3, 1), 1.5, "own")}
    events = weibull_events(moves)
    events["flare"] = event(
        "Surv(start, stop, n)", None, None, UPS, "weibull", table="flares", recurrent=True, clock="reset"
    )
    result = at_truth(events, weibulls(moves, flare={UPS: 1}))
    tables = {
        "rows": table((0, 0, 1, "ill"), (1, 0, 2, "well")),
        "flares": table((0, 0, 2, 0), (1, 0, 2, 0), columns="n"),
    }
    paths = Histories(moves, "well", 3)
    none = paths.count("flare", 0, 2) == 0
    cases = [none & (paths.state(1) == "ill"), none & (paths.state(2) == "well")]
    check_predictions(result, paths, cases, 2, 3, ("counts",), tables=tables)
