"""Latent states on a hidden path: against their own timeline where both serve, and else against an ODE."""

import numpy as np
import pandas as pd
import pytest
from fixed import Fixed
from state_systems import SIGNS, Course, found_in
from test_latent_state_hidden import SUBJECTS, check_likelihood, in_fine_cells, model, visits_of

import jmjax as jm
from benchmarks.combinations import Combination, truth
from jmjax.data.design import freeze
from jmjax.spec import processes

RATES = {"fall": (-1, 1.2), "mend": (-0.5, -1), "death": (-0.7, 1)}
FALL, MEND, DEATH = (np.exp(level + ratio * SIGNS) for level, ratio in RATES.values())
TRUTH = {name: {"Intercept": level, "state[T.2]": ratio} for name, (level, ratio) in RATES.items()}


@pytest.mark.parametrize(
    ("baseline", "event"),
    [
        ("weibull", "late entry"),
        ("discrete", "competing"),
        ("piecewise", "cure"),
        ("lognormal", "interval"),
        ("gompertz", "gap time"),
        ("pspline", "multistate"),
    ],
)
def test_both_routes_agree(baseline, event, monkeypatch):
    own = Combination("gaussian", baseline, "value", event, "latent states")
    tables, found = own.simulate(60, seed=1), []
    for _ in range(2):
        dataset = freeze(own.model().spec, *tables.values())
        fixed = Fixed.at(own.model(), truth(dataset.design.whole.layout), *tables.values())
        assert bool(dataset.hidden) == bool(found)
        risks = (
            fixed.predict_risk(**tables, landmark=1.5, times=3.5, level=None).risk if event == "cure" else 0
        )
        found.append((in_fine_cells(dataset, fixed.free, 17), risks))
        monkeypatch.setattr(processes, "_leaves_timeline", lambda _: True)
    np.testing.assert_allclose(found[1][0], found[0][0], atol=3e-4)
    np.testing.assert_allclose(found[1][1], found[0][1], atol=2e-3)


def test_both_routes_fit_a_cox_baseline_alike(monkeypatch):
    events = {"death": jm.Event("Surv(years, dead) ~ 1", "cox")}
    tables = Combination(structure="latent states").simulate(200, seed=1)
    fits = []
    for _ in range(2):
        fits.append(
            jm.JointModel({"y": jm.Marker("y ~ 1")}, events, time="year", latent_states=2).fit(**tables)
        )
        monkeypatch.setattr(processes, "_leaves_timeline", lambda _: True)
    one, other = (fit.summary() for fit in fits)
    assert (abs(one.estimate - other.estimate) / one.std_error).max() < 0.05
    np.testing.assert_allclose(other.std_error, one.std_error, rtol=0.02)


def test_states_at_checks_with_late_entry_when_ill():
    rows = [
        (1, 0, 1.2, "well", "ill"),
        (1, 1.2, 2, None, "well"),
        (1, 2, 3, None, "dead"),
        (2, 0, 2, "well", "well"),
    ]
    rows += [
        (3, 1, 2, "ill", "ill"),
        (3, 2, 2.5, None, "well"),
        (4, 0, 1, "well", "ill"),
        (4, 1, 2, None, "unknown"),
    ]
    checks = pd.DataFrame(rows, columns=["id", "start", "stop", "from", "state"])
    course, places = Course(2, lambda t: [(0, 1, FALL), (1, 0, MEND), (1, None, DEATH)]), ["well", "ill"]

    def exact(id, own):
        entry = [(own.start.min(), found_in(places.index(own["from"].iloc[0])))]
        found = [(c.stop, found_in(places.index(c.state))) for c in own.itertuples() if c.state in places]
        mass = course.until(own.stop.max(), course.measured(visits_of(id)) + entry + found)
        return (mass[1] * DEATH if "dead" in {*own.state} else mass).sum() / course.until(
            own.start.min(), entry
        ).sum()

    def move(kind, source, target):
        formula = f"{kind}(start, stop, state == '{target}') ~ 1"
        return jm.Event(formula, "exponential", table="checks", transition=(source, target))

    joint = model(
        fall=move("Interval", "well", "ill"),
        mend=move("Interval", "ill", "well"),
        death=move("Surv", "ill", "dead"),
    )
    expected = [exact(*each) for each in checks.groupby("id")]
    check_likelihood(joint, TRUTH, expected, {"checks": checks}, SUBJECTS[["id"]])


def test_a_clock_that_starts_at_an_unseen_illness():
    subjects = SUBJECTS.assign(start=0.0, upper=[2.5, 1.5, 2, np.nan])
    nodes, weights = np.polynomial.legendre.leggauss(5)

    def exact(s, end, dead):
        seen, healthy = Course(1, None).measured(visits_of(s.id)), Course(1, lambda t: [(0, None, FALL)])
        edges = np.unique(np.clip([s.lower, *visits_of(s.id).t, end], s.lower, np.fmin(s.upper, end)))
        total, halves = healthy.until(end, seen).sum() * np.isnan(s.upper), np.diff(edges)[:, None] / 2
        for onset, weight in zip(
            (edges[:-1, None] + halves * (nodes + 1)).flat, (halves * weights).flat, strict=True
        ):
            course = Course(1, lambda t, at=onset: [(0, None, FALL if t < at else DEATH * 2 * (t - at))])
            mass = course.until(end, [*seen, (onset, lambda mass: mass * FALL)])
            total += weight * (mass * (DEATH * 2 * (end - onset)) ** dead).sum()
        return total

    joint = model(
        fall=jm.Event("Interval(lower, upper) ~ 1", "exponential", transition=("well", "ill")),
        death=jm.Event("Surv(stop, dead) ~ 1", "weibull", transition=("ill", "dead"), clock="reset"),
    )
    given = {"fall": TRUTH["fall"], "death": TRUTH["death"] | {"shape": 2}}
    expected = [exact(s, s.stop, s.dead) for s in subjects.itertuples()]
    fixed, (s,) = check_likelihood(joint, given, expected, None, subjects, 2e-4), subjects[1:2].itertuples()
    found = fixed.predict_risk(visits_of(2), subjects[1:2], landmark=1.8, times=2.5, level=None)
    np.testing.assert_allclose(
        found.query("event == 'death'").risk, 1 - exact(s, 2.5, 0) / exact(s, 1.8, 0), atol=3e-3
    )


def test_a_death_that_reads_an_unseen_count():
    room, rows = (
        14,
        [(1, 0, 1, 2), (1, 1, 2.5, 0), (2, 0, 2, 1), (3, 0, 1.7, 0), (3, 1.7, 2.5, 3), (4, 0, 0.5, 1)],
    )
    checks, subjects = (
        pd.DataFrame(rows, columns=["id", "start", "stop", "n"]),
        SUBJECTS[["id", "stop", "dead"]],
    )
    deaths = DEATH * np.exp(0.3 * np.arange(room))[:, None, None]
    course = Course(
        room,
        lambda t: [
            *((k, k + 1, FALL) for k in range(room - 1)),
            *zip(range(room), [None] * room, deaths, strict=True),
        ],
    )

    def exact(s):
        own = checks[checks.id == s.id]
        found = [(time, found_in(total)) for time, total in zip(own.stop, own.n.cumsum(), strict=True)]
        return (course.until(s.stop, course.measured(visits_of(s.id)) + found) * deaths**s.dead).sum()

    joint = model(
        fall=jm.Event("Interval(start, stop, n) ~ 1", "exponential", table="checks", recurrent=True),
        death=jm.Event("Surv(years, dead) ~ count(fall)", "exponential"),
    )
    given = {"fall": TRUTH["fall"], "death": TRUTH["death"] | {"count(fall)": 0.3}}
    expected = [*map(exact, subjects.itertuples())]
    check_likelihood(
        joint, given, expected, {"checks": checks}, subjects.rename(columns={"stop": "years"}), 1e-4
    )
