"""Predictions of a semi-Markov model, against simulation."""

import journeys
import pytest
from journeys import Jump, steps, weibull
from test_process_predictions import (
    DEATH,
    LESION,
    RECURRENT,
    chances,
    check,
    fixed,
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
