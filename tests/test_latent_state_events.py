"""Latent states beside discrete time, Cox baselines, cure and intervals, against the enumeration of paths."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from fixed import Fixed
from scipy import special, stats
from state_paths import Subject

import jmjax as jm
from jmjax.data.design import apply, freeze
from jmjax.infer.likelihood import Likelihood
from jmjax.integrate.accuracy import Accuracy
from jmjax.predict.completion import Completions
from jmjax.runtime.progress import Progress
from jmjax.spec.integration import Integration

LEVELS, SIGNS = np.array([[0, 1.5], [-0.5, 0.5]])[..., None]
FIRST, RATES = special.softmax([0.5, 0]), np.array([[0, 0.6], [0.4, 0]])
PERIODS, CURED = {1: -1.5, 2: -0.5, 3: 0.2}, special.expit(-0.4)
MODEL = jm.JointModel(
    {"y": jm.Marker("y ~ 1")},
    {
        "ill": jm.Event("Interval(lower, upper) ~ 1", "exponential", terminal=False),
        "death": jm.Event("Surv(start, stop, dead) ~ 1", "discrete", cure="~ 1"),
    },
    time="t",
    latent_states=2,
)
CHAIN = {
    "y": {"Intercept[state 1]": 0, "Intercept[state 2]": 1.5, "sigma": 0.8},
    "state": {"Intercept[state 1]": 0.5},
    "switching": {"Intercept[1 -> 2]": np.log(0.6), "Intercept[2 -> 1]": np.log(0.4)},
}
TRUTH = CHAIN | {
    "ill": {"Intercept": -1, "state[T.2]": 1.2},
    "death": {f"period[{k}]": x for k, x in PERIODS.items()} | {"state[T.2]": 2},
    "death.cure": {"Intercept": -0.4},
}
# The third enters late, the fourth outlasts the last death, and the last leaves inside a period.
SUBJECTS = pd.DataFrame(
    [
        (1, 0, 3, 1, 0.5, 1.7),
        (2, 0, 1, 1, 0.6, 0.6),
        (3, 1, 2, 1, 1.5, np.nan),
        (4, 0, 3.5, 0, 0, 2),
        (5, 0, 1.4, 0, 1.4, np.nan),
    ],
    columns=["id", "start", "stop", "dead", "lower", "upper"],
)
# One visit is a rounding error before a period's end.
VISITS = pd.DataFrame(
    [(1, 0.5, 0.2), (1, 1.7, 1.9), (1, 3 - 1e-15, 1), (2, 0, 1.4), (3, 1.5, 0.1), (4, 2, -0.3), (5, 1, 1.2)],
    columns=["id", "t", "y"],
)
ILL = np.exp(-1 + 1.2 * SIGNS)


def measured(id, until=np.inf):
    own = VISITS[(VISITS.id == id) & (until >= VISITS.t)]
    return [(round(v.t, 9), stats.norm.pdf(v.y, LEVELS, 0.8)) for v in own.itertuples()]


def chance(seen, end, hazard=0 * ILL, watched=(0, 0)):
    return Subject(FIRST, RATES, lambda t: hazard * (watched[0] < t < watched[1]), seen, watched).likelihood(
        end
    )


def over_cure(of, seen, end, dead):
    """`of(what is seen)`, for the uncured and for the cured."""
    periods = [
        (k, special.expit((x + 2 * SIGNS) * (1 if dead and k == end else -1))) for k, x in PERIODS.items()
    ]
    return np.array([(1 - CURED) * (end <= 3) * of(seen + periods), CURED * (not dead) * of(seen)])


def exact(s, end, dead):
    def over_onset(seen):
        if not s.upper > s.lower:
            return chance(seen + [(s.upper, ILL)] * (s.upper == s.lower), end, ILL, (s.start, s.lower))
        nodes, weights = np.polynomial.legendre.leggauss(4)
        edges = np.unique(np.clip([s.lower, s.upper, *(t for t, _ in seen)], s.lower, s.upper))
        halves = np.diff(edges)[:, None] / 2
        times, weights = (edges[:-1, None] + halves * (nodes + 1)).flat, (halves * weights).flat
        return np.dot(weights, [chance([*seen, (t, ILL)], end, ILL, (s.start, t)) for t in times])

    return over_cure(over_onset, measured(s.id, end), end, dead)


@pytest.fixture(scope="module")
def fixed():
    return Fixed.at(MODEL, TRUTH, VISITS, SUBJECTS)


def by_subject(dataset, free):
    likelihood = Likelihood(dataset, Progress(False))
    return next(likelihood.by_subject_at([free], Accuracy.first(likelihood.kernel, Integration.read(None))))


def test_the_likelihood_sums_over_paths_onsets_and_cure(fixed):
    expected = [
        exact(s, s.stop, s.dead).sum()
        / over_cure(lambda seen, s=s: chance(seen, s.start), [], s.start, 0).sum()
        for s in SUBJECTS.itertuples()
    ]
    found = by_subject(freeze(MODEL.spec, VISITS, SUBJECTS), fixed.free)
    np.testing.assert_allclose(found, np.log(expected), atol=1e-5)


def test_risk_and_cure_are_predicted_after_an_onset_in_an_interval(fixed):
    asked, (s,) = {"visits": VISITS[:3], "subjects": SUBJECTS[:1], "landmark": 1.8}, SUBJECTS[:1].itertuples()
    now = exact(s, 1.8, 0)
    risks = fixed.predict_risk(**asked, times=[2.5, 3.5], level=None)
    assert list(risks.event) == ["death"] * 2
    np.testing.assert_allclose(risks.risk, np.array([exact(s, 2, 1)[0], now[0]]) / now.sum(), atol=1e-4)
    np.testing.assert_allclose(
        fixed.predict_cure(**asked, level=None).estimate, now[1] / now.sum(), atol=1e-4
    )


def test_a_cox_baseline_reads_the_state_at_each_jump():
    events = {"death": jm.Event("Surv(start, stop, dead) ~ 1", "cox")}
    model = jm.JointModel({"y": jm.Marker("y ~ 1")}, events, time="t", latent_states=2)
    dataset = freeze(model.spec, VISITS, SUBJECTS)
    times, jumps = np.array([0.3, 0.8, 1, 2, 2.2, 3]), np.array([5, 2, 4, 6, 3, 5]) / 500
    cox = replace(dataset.design.layout.events[0].baseline, times=times, jumps=jumps[None])
    design = dataset.design.with_baselines({"death": cox})
    truth, layout = CHAIN | {"death": {"state[T.2]": 1.5}}, design.whole.layout
    free = layout.from_reported(np.array([truth[part][term] for part, term in layout.names]))
    ratio = np.exp(1.5 * SIGNS)
    survived = [(t, np.exp(-jump * ratio)) for t, jump in zip(times, jumps, strict=True)]
    expected = [
        chance(measured(s.id) + survived + [(s.stop, ratio)] * s.dead, s.stop) / chance(survived, s.start)
        for s in SUBJECTS.itertuples()
    ]
    # Spreading a piece's jumps over its nodes is exact to the first order in their size.
    found = by_subject(apply(design, VISITS, SUBJECTS), free)
    np.testing.assert_allclose(found, np.log(expected), atol=1e-5)


@pytest.mark.parametrize(
    ("event", "message"),
    [
        ({"baseline": "discrete", "knots": [1.5]}, "inside a period"),
        ({"baseline": "weibull", "cure": "~ 1", "terminal": False}, "not watched from the origin"),
    ],
)
def test_data_that_would_need_earlier_states_are_refused(event, message):
    events = {"death": jm.Event("Surv(start, stop, dead) ~ 1", **event)}
    with pytest.raises(jm.DataError, match=message):
        jm.JointModel({"y": jm.Marker("y ~ 1")}, events, time="t", latent_states=2).fit(VISITS, SUBJECTS)


def test_scores_weigh_each_possible_onset_by_its_paths(fixed):
    dataset, (s,) = freeze(MODEL.spec, VISITS, SUBJECTS), SUBJECTS[:1].itertuples()
    ways = Completions.of(dataset, everyone := np.arange(len(SUBJECTS)), np.array([1.0]))
    early = ways.chances(fixed._belief, dataset, everyone) @ (ways.hidden_at(1.0) & (ways.subject == 0))
    assert early == pytest.approx(exact(s._replace(upper=1.0), 3, 1).sum() / exact(s, 3, 1).sum(), abs=1e-4)
