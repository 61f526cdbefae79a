"""Predictions of a semi-Markov model, against simulation."""

import journeys
import pytest
from journeys import Jump, steps, weibull
from test_process_predictions import chances, check, fixed, law, levels, one, reversible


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
