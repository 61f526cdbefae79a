"""Predictions for recurrent events, states, cure and accelerated time, against simulation and quadrature."""

import functools

import numpy as np
import pandas as pd
import pytest
from fixed import Fixed
from scipy import linalg, special, stats

import jmjax as jm
from jmjax.data.design import freeze
from jmjax.data.history import read_history
from jmjax.results.plotting import Plotting

TOLERANCE = 0.002
LESION, DEATH = "Surv(start, stop, lesion) ~ ", "Surv(years, dead) ~ "
RECURRENT = {"table": "rows", "recurrent": True}
MARKER = {"y": jm.Marker("y ~ t + (1 | id)")}
MARKER_TERMS = {"y": {"Intercept": 0.2, "t": 0.3, "sigma": 0.8}}


@functools.cache
def cohort():
    """Any data that let a design be frozen. The parameters are then set by hand."""
    rng, size = np.random.default_rng(0), 40
    years = rng.uniform(2, 5, size)
    subjects = pd.DataFrame({"id": range(size), "years": years, "dead": np.arange(size) % 3 == 0})
    subjects["age"], subjects["sex"] = rng.uniform(1, 3, size), ["f", "m"] * (size // 2)
    subjects["onset"], subjects["sick"] = years * rng.uniform(0.2, 0.9, size), np.arange(size) % 2 == 0
    subjects["lower"] = subjects["onset"].where(subjects["sick"], years) * 0.8
    subjects["upper"] = subjects["onset"].where(subjects["sick"])
    edges = np.sort(np.c_[np.zeros(size), rng.uniform(size=(size, 3)), np.ones(size)]) * years[:, None]
    rows = pd.DataFrame({"id": np.repeat(range(size), 4), "start": edges[:, :-1].ravel()})
    rows["stop"], place = edges[:, 1:].ravel(), np.tile(range(4), size)
    rows["lesion"], rows["fever"] = (place < 3) & (rng.uniform(size=len(rows)) < 0.7), place == 1
    rows["dose"], rows["from"] = rng.uniform(size=len(rows)), np.where(place % 2, "ill", "well")
    rows["to"] = np.where(place % 2, "well", "ill")
    rows.loc[(place == 3) & (rows["id"] % 3 > 0), "to"] = "ill"
    rows.loc[(place == 3) & (rows["id"] % 3 == 0), "to"] = "dead"
    visits = pd.DataFrame({"id": rows["id"], "t": rows["start"], "y": rng.normal(size=len(rows))})
    return visits, subjects, rows


def fixed(events, parameters, markers=None, **options):
    visits, subjects, rows = cohort()
    model = jm.JointModel(markers or {}, events, time="t", **options)
    tables = {"rows": rows} if model.spec.tables else None
    return Fixed.at(model, parameters, visits if markers else None, subjects, tables)


def law(shape, intercept, **terms):
    return {"Intercept": intercept, "shape": shape, **terms}


def levels(*values, stratum=""):
    return {f"log_hazard[{k + 1}]{stratum}": value for k, value in enumerate(values)}


def check(table, expected, **tolerance):
    found = dict(zip(table.iloc[:, 1], table.iloc[:, 4], strict=True))
    assert found == pytest.approx(expected, **tolerance or {"abs": TOLERANCE})


def one(**columns):
    return pd.DataFrame({"id": "A", **columns}, index=range(max(map(np.size, columns.values()))))


def test_first_events_on_every_clock_match_quadrature():
    events = {
        "lesion": jm.Event(
            LESION + "dose + count(lesion) + (1 | id)", "weibull", clock="reset", frailty="gamma", **RECURRENT
        ),
        "death": jm.Event(DEATH + "strata(sex) + I(value(y)**2)", "piecewise", knots=[5], time_offset="age"),
        "onset": jm.Event(
            "Interval(lower, upper) ~ value(y)", "loglogistic", terminal=False, scale="aft", cure="~ ranef(y)"
        ),
    }
    parameters = MARKER_TERMS | {
        "lesion": law(0.6, -0.3, dose=0.5, **{"count(lesion)": 0.1}),
        "death": levels(-9, -9, stratum="[f]") | levels(-2, -1, stratum="[m]") | {"I(value(y) ** 2)": 0.2},
        "onset": law(1.5, 0.4, **{"value(y)": -0.5}),
        "onset.cure": {"Intercept": -0.7, "ranef(y)[Intercept]": 0.6},
        "ranef": {"sd(y:Intercept)": 0.7, "sd(lesion:Intercept)": 0.8},
    }
    result = fixed(events, parameters, MARKER, covariance="blocks")
    rows = one(start=[0, 0.7, 1.1, 2], stop=[0.7, 0.9, 2, 3], lesion=[1, 0, 1, 1], dose=[0.2, 0.9, 0.4, 1])
    rows.loc[3, "start"] = 2.1
    given = {
        "visits": one(t=[0, 1, 2.5], y=[0.9, 0.1, 9]),
        "subjects": one(age=2.4, sex="m", lower=1.5, upper=2.6),
    }
    given |= {"tables": {"rows": rows}, "landmark": 2}

    b, edges = (
        np.linspace(-4, 4, 81)[:, None],
        np.append(np.linspace(0, 2, 501), 2 + 1.5 * np.linspace(0, 1, 1501)[1:] ** 3),
    )
    t, width = (edges[1:] + edges[:-1]) / 2, np.diff(edges)
    value = 0.2 + 0.3 * t + b
    death = np.cumsum(np.exp(np.where(t + 2.4 > 5, -1, -2) + 0.2 * value**2) * width, 1)
    cured = special.expit(-0.7 + 0.6 * b)
    free = cured + (1 - cured) / (1 + np.cumsum(np.exp(-0.4 + 0.5 * value) * width, 1) ** 1.5)
    weights = (
        stats.norm.pdf(b, 0, 0.7) * stats.norm.pdf(0.9, 0.2 + b, 0.8) * stats.norm.pdf(0.1, 0.5 + b, 0.8)
    )
    weights = (weights * np.exp(-death[:, [499]]) * free[:, [499]])[:, 0]
    weights /= weights.sum()
    alive, still_free = np.exp(death[:, [499]] - death[:, 499:]), free[:, 499:] / free[:, [499]]
    # A gamma frailty stays gamma, given two lesions and the time at risk.
    exposure = np.exp(-0.3) * (
        np.exp(0.1) * 0.7**0.6 + np.exp(0.55) * 0.2**0.6 + np.exp(0.3) * (1.3**0.6 - 0.4**0.6)
    )
    no_lesion = (1 + np.exp(-0.3 + 0.2 + 0.2) * (edges[500:] - 2) ** 0.6 / (0.8**-2 + exposure)) ** -(
        0.8**-2 + 2
    )

    def before_death(survival):
        return weights @ (-np.diff(survival) * (alive[:, 1:] + alive[:, :-1]) / 2).sum(1)

    expected = {
        "lesion": before_death(no_lesion),
        "death": weights @ (1 - alive[:, -1]),
        "onset": before_death(still_free),
    }
    check(result.predict_risk(**given, times=3.5, level=None), expected)
    check(
        result.predict_states(**given, times=3.5, level=None),
        {"event-free": 1 - expected["death"], "death": expected["death"]},
    )


def test_a_clock_that_is_reset_in_discrete_time_matches_enumeration():
    periods = {"baseline": "discrete", "knots": [1, 2]}
    events = {
        "lesion": jm.Event(LESION + "t", **periods, clock="reset", **RECURRENT),
        "death": jm.Event(DEATH + "count(lesion)", **periods, link="cloglog"),
    }
    odds, dying = [0.3, -1, -0.5], [-2, -1.5, -1]
    parameters = {
        name: {f"period[{k + 1}]": x for k, x in enumerate(own)} | term
        for name, own, term in (("lesion", odds, {"t": -0.3}), ("death", dying, {"count(lesion)": 0.6}))
    }
    rows = pd.DataFrame(
        {"id": [0, 0, 1, 2], "start": [0, 1, 0, 0], "stop": [1, 3, 3, 2], "lesion": [1, 1, 1, 0]}
    )
    subjects = pd.DataFrame({"id": range(3), "years": [3, 3, 2], "dead": [1, 0, 1]})
    subjects.loc[3] = [3, 1, 1]
    rows.loc[4] = [3, 0, 1, 0]
    result = Fixed.at(jm.JointModel(events=events, time="t"), parameters, None, subjects, {"rows": rows})

    def alive(t, age, count):
        if t == 3:
            return 1
        lesion, later = special.expit(odds[age] - 0.3 * (t + 1)), np.exp(-np.exp(dying[t] + 0.6 * count))
        return later * (lesion * alive(t + 1, 0, count + 1) + (1 - lesion) * alive(t + 1, age + 1, count))

    table = result.predict_states(subjects=one(age=1), landmark=0.5, times=3, level=None)
    check(table, {"event-free": alive(0, 0, 0), "death": 1 - alive(0, 0, 0)}, abs=2e-4)


def reversible(baselines, clock):
    moves = {"fall": ("well", "ill"), "mend": ("ill", "well"), "die": ("ill", "dead")}
    return {
        name: jm.Event(
            f"Surv(start, stop, to == '{move[1]}') ~ 1",
            **baseline,
            table="rows",
            transition=move,
            clock=clock,
        )
        for (name, move), baseline in zip(moves.items(), baselines, strict=True)
    }


class Plotted(Fixed, Plotting):
    pass


def test_a_markov_model_matches_the_matrix_exponential():
    events, rates = reversible([{"baseline": "exponential"}] * 3, "forward"), [2.0, 3.0, 0.4]
    result = fixed(
        events, {name: {"Intercept": np.log(rate)} for name, rate in zip(events, rates, strict=True)}
    )
    rows = pd.DataFrame({"id": [1, 2], "start": 0, "stop": 1, "from": ["well", "ill"], "to": ["well", "ill"]})
    times = [1, 1.1, 2, 5]
    table = result.predict_states(tables={"rows": rows}, times=times, level=None)
    generator = np.array([[-2, 2, 0], [3, -3.4, 0.4], [0, 0, 0]])
    expected = np.stack([linalg.expm(generator * (time - 1))[:2] for time in times], -1)
    assert list(table.columns) == ["id", "state", "landmark", "time", "estimate", "lower", "upper"]
    np.testing.assert_allclose(table["estimate"], expected.ravel(), atol=TOLERANCE / 2)
    stays = (np.eye(2) - linalg.expm(4 * generator[:2, :2])) @ np.linalg.inv(-generator[:2, :2])
    table = result.predict_counts(tables={"rows": rows}, times=5, level=None)
    np.testing.assert_allclose(table["estimate"], (stays * [2, 3]).ravel(), rtol=0.005)
    (axes,) = Plotted(result.design, result.free).plot_states(tables={"rows": rows}, id=2, times=times).axes
    tops = [band.get_paths()[0].vertices for band in axes.collections]
    assert [top[top[:, 0] == 5, 1].max() for top in tops] == pytest.approx(
        expected[1, :, -1].cumsum(), abs=TOLERANCE
    )


def test_states_in_discrete_time_take_turns_within_a_period():
    moves = {"fall": ("onset, sick", "well", "ill"), "die": ("years, dead", "well", "dead")}
    moves["succumb"] = ("years, dead", "ill", "dead")
    events = {
        name: jm.Event(f"Surv({left}) ~ 1", "discrete", knots=[1, 2], transition=move)
        for name, (left, *move) in moves.items()
    }
    odds = {"fall": [0, -0.5, 0], "die": [-1, -2, 0], "succumb": [0, 0.5, 0]}
    result = fixed(
        events, {name: {f"period[{k + 1}]": x for k, x in enumerate(own)} for name, own in odds.items()}
    )
    expected = np.array([1, 0, 0])
    for fall, die, succumb in special.expit(list(odds.values())).T[:2]:
        expected = expected @ [
            [(1 - fall) * (1 - die), fall, (1 - fall) * die],
            [0, 1 - succumb, succumb],
            [0, 0, 1],
        ]
    table = result.predict_states(subjects=one(age=1), times=2, level=None)
    np.testing.assert_allclose(table["estimate"], expected, atol=1e-6)


def illness_death(**last):
    return {
        "fall": jm.Event("Interval(lower, upper) ~ value(y)", "weibull", transition=("well", "ill")),
        "die": jm.Event(DEATH + "1", "exponential", transition=("well", "dead")),
        "succumb": jm.Event(DEATH + "value(y)", "weibull", transition=("ill", "dead"), **last),
    }


def test_the_chance_of_cure_averages_over_an_unseen_onset():
    events = {
        "fall": jm.Event("Interval(lower, upper) ~ 1", "exponential", transition=("well", "ill")),
        "die": jm.Event(DEATH + "1", "exponential", transition=("well", "dead")),
        "succumb": jm.Event(
            DEATH + "1", "exponential", transition=("ill", "dead"), clock="reset", cure="~ 1"
        ),
    }
    rates = {"fall": 0.5, "die": -2, "succumb": 0.4, "succumb.cure": -1}
    result = fixed(events, {name: {"Intercept": value} for name, value in rates.items()})
    onset, cured = 0.1 + 1.8 * (np.arange(2000) + 0.5) / 2000, special.expit(-1)
    density = np.exp(-(np.exp(0.5) + np.exp(-2)) * onset)
    expected = cured / np.average(cured + (1 - cured) * np.exp(-np.exp(0.4) * (2 - onset)), weights=density)
    table = result.predict_cure(subjects=one(lower=0.1, upper=1.9), landmark=2, level=None)
    assert table["estimate"].item() == pytest.approx(expected, abs=1e-3)


def test_whoever_is_not_cured_has_the_event_by_the_last_one_fitted():
    events = {
        "onset": jm.Event("Surv(onset, sick) ~ 1", "piecewise", knots=[1.5], cure="~ 1", terminal=False),
        "death": jm.Event(DEATH + "1", "exponential"),
    }
    result = fixed(
        events, {"onset": levels(-1, -1), "onset.cure": {"Intercept": 0}, "death": {"Intercept": -1}}
    )
    last, rate = cohort()[1].query("sick")["onset"].max(), np.exp(-1)
    susceptible, both = special.expit(-rate), np.exp(-2 * rate * (last - 1))
    table = result.predict_risk(subjects=one(age=1), landmark=[1, last + 0.1], times=6, level=None)
    assert list(table.query("event == 'onset'")["risk"]) == pytest.approx(
        [susceptible * (1 + both) / 2, 0], abs=TOLERANCE
    )


def test_the_chance_of_cure_and_its_interval_match_quadrature():
    events = {"death": jm.Event(DEATH + "1", "exponential", cure="~ ranef(y)")}
    parameters = MARKER_TERMS | {
        "death": {"Intercept": -1},
        "death.cure": {"Intercept": -0.7, "ranef(y)[Intercept]": 1.5},
        "ranef": {"sd(y:Intercept)": 0.7},
    }
    (row,) = fixed(events, parameters, MARKER).predict_cure(one(t=0, y=0.9), landmark=2).itertuples()
    b = np.linspace(-4, 4, 2001)
    cured = special.expit(-0.7 + 1.5 * b)
    alive = cured + (1 - cured) * np.exp(-2 / np.e)
    weights = special.softmax(np.log(alive) - b**2 / 0.98 - (0.7 - b) ** 2 / 1.28)
    assert row.estimate == pytest.approx(weights @ (cured / alive), abs=TOLERANCE)
    below = np.interp([row.lower, row.upper], cured / alive, np.cumsum(weights))
    assert below == pytest.approx([0.025, 0.975], abs=0.005)


def test_nothing_after_the_landmark_is_read():
    events = illness_death(clock="reset") | {
        "lesion": jm.Event(LESION + "dose", "weibull", clock="reset", **RECURRENT)
    }
    visits, subjects, rows = cohort()
    design = freeze(jm.JointModel(MARKER, events, time="t").spec, visits, subjects, {"rows": rows}).design
    early = rows[rows["start"] < 1.9]
    early = early.assign(lesion=early["lesion"] & (early["stop"] <= 1.9), stop=early["stop"].clip(upper=1.9))
    seen = subjects.assign(upper=subjects["upper"].where(subjects["upper"] <= 1.9)).drop(
        columns=["years", "dead"]
    )
    expected = read_history(design, visits[visits["t"] <= 1.9], seen, 1.9, {"rows": early}).past.follow_up
    found = read_history(design, visits, subjects, 1.9, {"rows": rows}).past.follow_up
    for name in events:
        np.testing.assert_equal(vars(found.outcomes[name].spells), vars(expected.outcomes[name].spells))
    assert expected.outcomes["lesion"].spells.status.sum() == early["lesion"].sum()
    assert expected.outcomes["fall"].status.sum() == seen["upper"].count() > 0


class Anything(dict):
    def __missing__(self, key):
        return 1.0 if key == "shape" or key.startswith("sd(") else 0.5


@pytest.mark.parametrize(
    ("events", "call", "message"),
    [
        ({"death": jm.Event(DEATH + "1", "weibull")}, "predict_counts", "can happen twice"),
        ({"lesion": jm.Event(LESION + "1", "weibull", **RECURRENT)}, "predict_states", "no states"),
        (
            {"lesion": jm.Event(LESION + "(1 | id)", "weibull", frailty="positive_stable", **RECURRENT)},
            "predict_counts",
            "positive stable frailty has no mean",
        ),
        (
            {"lesion": jm.Event(LESION + "count(lesion)", "exponential", **RECURRENT)},
            "predict_counts",
            "is infinite",
        ),
    ],
)
def test_what_cannot_be_predicted_is_refused_by_name(events, call, message):
    result = fixed(events, {part: Anything() for part in [*events, "ranef"]})
    with pytest.raises(ValueError, match=message):
        getattr(result, call)(subjects=one(age=1), times=3, level=None)
