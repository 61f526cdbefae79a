"""Predictions of event processes, against simulation and quadrature."""

import functools

import journeys
import numpy as np
import pandas as pd
import pytest
from journeys import Jump, steps, weibull
from scipy import special, stats
from test_process_predictions import (
    DEATH,
    LESION,
    MARKER,
    MARKER_TERMS,
    RECURRENT,
    check,
    fixed,
    illness_death,
    law,
    levels,
    one,
    reversible,
)

import jmjax as jm


def test_a_reversible_semi_markov_model_matches_simulation():
    events = reversible(
        [{"baseline": "weibull"}, {"baseline": "piecewise", "knots": [0.5]}, {"baseline": "weibull"}], "reset"
    )
    result = fixed(events, {"fall": law(1.6, -0.5), "mend": levels(-0.5, 0), "die": law(0.6, -1.5)})
    rows = one(
        start=[0, 0.7, 1.5],
        stop=[0.7, 1.5, 2],
        **{"from": ["well", "ill", "well"], "to": ["ill", "well", "well"]},
    )
    given = {"tables": {"rows": rows}, "landmark": 1, "times": 3}
    jumps = {
        "fall": Jump(weibull(1.6, -0.5), since=0.7, move=("well", "ill")),
        "mend": Jump(steps([0.5], [-0.5, 0]), since=0.7, move=("ill", "well")),
        "die": Jump(weibull(0.6, -1.5), since=0.7, move=("ill", "dead"), terminal=True),
    }
    more, states = journeys.follow(jumps, 1, 3, "ill")
    table = result.predict_states(**given, level=None)
    check(table, states)
    assert table["estimate"].sum() == pytest.approx(1, abs=1e-9)
    check(result.predict_risk(**given, level=None), chances(more))


def test_two_clocks_and_accelerated_counts_match_simulation():
    lesions, fevers = "log(count(lesion) + 1)", "log(count(fever) + 1)"
    events = {
        "lesion": jm.Event(LESION + fevers, "weibull", clock="reset", **RECURRENT),
        "fever": jm.Event(
            f"Surv(start, stop, fever) ~ {lesions}", "piecewise", knots=[0.4], clock="reset", **RECURRENT
        ),
        "death": jm.Event(DEATH + lesions, "exponential", scale="aft"),
    }
    parameters = {
        "lesion": law(0.7, 0.2, **{fevers: 0.4}),
        "fever": levels(-1, 0.3) | {lesions: -0.5},
        "death": {"Intercept": 1.5, lesions: -0.8},
    }
    jumps = {
        "lesion": Jump(weibull(0.7, 0.2), lambda n, b: (n["fever"] + 1) ** 0.4, since=0.3),
        "fever": Jump(steps([0.4], [-1, 0.3]), lambda n, b: (n["lesion"] + 1) ** -0.5, since=0.8),
        "death": Jump(weibull(1, -1.5), lambda n, b: (n["lesion"] + 1) ** 0.8, terminal=True),
    }
    more, _ = journeys.follow(jumps, 1, 3, counts={"lesion": 1, "fever": 1})
    rows = one(start=[0, 0.3], stop=[0.3, 0.8], lesion=[1, 0], fever=[0, 1])
    table = fixed(events, parameters).predict_counts(tables={"rows": rows}, landmark=1, times=3, level=None)
    check(table, {name: more[name].mean() for name in ("lesion", "fever")}, rel=0.006)


def test_gap_times_counts_and_a_death_that_follows_them_match_simulation():
    term = "log(count(lesion) + 1)"
    events = {
        "lesion": jm.Event(LESION + term + " + (1 | id)", "weibull", clock="reset", **RECURRENT),
        "fever": jm.Event("Surv(start, stop, fever) ~ ranef(lesion)", "weibull", **RECURRENT),
        "death": jm.Event(DEATH + "count(lesion) + ranef(lesion)", "weibull"),
    }
    frail = "ranef(lesion)[Intercept]"
    parameters = {
        "lesion": law(0.7, 0.2, **{term: -0.3}),
        "fever": law(1.3, -0.5, **{frail: -0.5}),
        "death": law(0.8, -2, **{"count(lesion)": 0.3, frail: 0.4}),
        "ranef": {"sd(lesion:Intercept)": 0.6},
    }
    result = fixed(events, parameters)
    # The rows stop short of the landmark.
    given = {
        "tables": {"rows": one(start=[0, 0.8], stop=[0.8, 0.9], lesion=[1, 0], fever=0)},
        "landmark": 1,
        "within": 1,
    }
    b = np.linspace(-4, 4, 4001)
    lost = np.exp(0.2 + b) * (0.8**0.7 + 2**-0.3 * 0.2**0.7) + np.exp(-0.5 - 0.5 * b)
    lost += np.exp(-2 + 0.4 * b) * (0.8**0.8 + np.exp(0.3) * (1 - 0.8**0.8))
    weights = special.softmax(b - lost - b**2 / 0.72)
    jumps = {
        "lesion": Jump(weibull(0.7, 0.2), lambda n, b: (n["lesion"] + 1) ** -0.3 * np.exp(b), since=0.8),
        "fever": Jump(weibull(1.3, -0.5), lambda n, b: np.exp(-0.5 * b)),
        "death": Jump(weibull(0.8, -2), lambda n, b: np.exp(0.3 * n["lesion"] + 0.4 * b), terminal=True),
    }
    frailty = functools.partial(np.interp, xp=np.cumsum(weights) - weights / 2, fp=b)
    more, _ = journeys.follow(jumps, 1, 2, counts={"lesion": 1}, frailty=frailty)
    check(result.predict_risk(**given, level=None), chances(more))
    check(
        result.predict_counts(**given, level=None),
        {name: more[name].mean() for name in ("lesion", "fever")},
        rel=0.01,
    )


def test_an_unseen_onset_is_averaged_over_in_the_history_and_the_future():
    parameters = MARKER_TERMS | {
        "fall": law(1.4, -1.2, **{"value(y)": 0.6}),
        "die": {"Intercept": -2},
        "succumb": law(2, 0.9, **{"value(y)": -0.5}),
        "ranef": {"sd(y:Intercept)": 0.7},
    }
    result = fixed(illness_death(clock="reset", scale="aft"), parameters, MARKER)
    subjects = pd.DataFrame({"id": ["ill", "well"], "lower": [0.4, 1.0], "upper": [1.8, 2.5]})
    visits = pd.DataFrame({"id": ["ill", "well"], "t": 0, "y": 0.5})
    table = result.predict_states(visits, subjects, landmark=2, times=3, level=None)

    b, onset = np.linspace(-4, 4, 81)[:, None], (np.arange(1500) + 0.5) / 500
    hazard = 1.4 * onset**0.4 * np.exp(-1.2 + 0.6 * (0.2 + 0.3 * onset + b)) / 500
    lost = np.cumsum(hazard + np.exp(-2) / 500, 1)
    prior = stats.norm.pdf(b, 0, 0.7) * stats.norm.pdf(0.5, 0.2 + b, 0.8)
    falls = prior * hazard * np.exp(-lost + (hazard + np.exp(-2) / 500) / 2)

    def ill_at(time, first, last):
        clock = np.exp(-0.9 + 0.5 * (0.2 + b)) * (np.exp(0.15 * time) - np.exp(0.15 * onset)) / 0.15
        return (falls * np.exp(-(clock**2)))[:, (onset > first) & (onset < last)].sum()

    ill = ill_at(3, 0.4, 1.8) / ill_at(2, 0.4, 1.8)
    check(table[:3], {"well": 0, "ill": ill, "dead": 1 - ill})
    now, later = (prior * np.exp(-lost))[:, [999, -1]].sum(0)
    ill = ill_at(3, 2, 3) / now
    check(table[3:], {"well": later / now, "ill": ill, "dead": 1 - ill - later / now})


def chances(more):
    return {name: np.mean(counts > 0) for name, counts in more.items()}
