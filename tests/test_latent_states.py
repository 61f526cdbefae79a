"""Latent states that switch between visits, against the enumeration of their paths."""

import numpy as np
import pandas as pd
import pytest
from fixed import Fixed
from scipy import special, stats
from state_paths import B, Subject

import jmjax as jm
from jmjax.data.design import freeze
from jmjax.infer.likelihood import Likelihood
from jmjax.integrate.accuracy import Accuracy
from jmjax.runtime.progress import Progress
from jmjax.spec.integration import Integration

LEVELS, COUNTS, TRENDS = np.array([[0, 1.5, 3], [0, 0.5, 1.2], [0.1, -0.1, 0]])[..., None]
DEATH, FLARE = np.array([[0, 0.4, 1.5], [0, 1.0, 0.3]])[..., None]
RATES = np.array([[0, 0.4, 0.1], [0.3, 0, 0.5], [0.05, 0.6, 0]])
SLOPES = np.array([[0, 0.5, -0.3], [0.2, 0, 0], [0.7, -0.4, 0]])
SD, SIGMA = 0.9, 0.4


def by_state(term, values):
    return {f"{term}[state {k + 1}]": x for k, x in enumerate(np.ravel(values))}


def by_switch(term, values):
    return {f"{term}[{j + 1} -> {k + 1}]": x for (j, k), x in np.ndenumerate(values) if j != k}


MODEL = jm.JointModel(
    {"y": jm.Marker("y ~ t + (1 | id)"), "n": jm.Marker("n ~ by_state(t)", family="poisson")},
    {
        "death": jm.Event("Surv(start, stop, dead) ~ x + value(y)", baseline="gompertz"),
        "flare": jm.Event("Surv(t0, t1, flare) ~ 1", baseline="exponential", table="flares", recurrent=True),
    },
    time="t",
    latent_states=3,
    membership="~ x",
    switching="~ x",
)
TRUTH = {
    "y": by_state("Intercept", LEVELS) | {"t": 0.2, "sigma": SIGMA},
    "n": by_state("Intercept", COUNTS) | by_state("t", TRENDS),
    "death": {"Intercept": -3, "rate": 0.1, "x": 0.3, "value(y)": 0.3, "state[T.2]": 0.4, "state[T.3]": 1.5},
    "flare": {"Intercept": -0.5, "state[T.2]": 1.0, "state[T.3]": 0.3},
    "state": by_state("Intercept", [0.8, 0.2]) | by_state("x", [-0.6, 0.4]),
    "switching": by_switch("Intercept", np.log(RATES + np.eye(3))) | by_switch("x", SLOPES),
    "ranef": {"sd(y:Intercept)": SD},
}
# The first has a level that any state could explain, and the second enters late. The third has two visits at
# one time and one at its death. The last has none.
SUBJECTS = pd.DataFrame(
    {"id": [1, 2, 3, 4], "x": [0, 1, 1, 0], "start": [0, 1.5, 0, 0], "stop": [4, 4.5, 2.5, 3.0]}
).assign(dead=[0, 1, 1, 0])
VISITS = pd.DataFrame(
    [
        *((1, t, y, n) for t, y, n in [(0, 1.4, 1), (0.7, 1.7, 2), (1.5, 1.9, np.nan), (3, 2, 1)]),
        *((2, t, y, n) for t, y, n in [(1.5, 0.2, 0), (2.4, np.nan, 4), (3.1, 3.9, 3)]),
        *((3, t, y, n) for t, y, n in [(0.4, 3.3, 5), (0.4, 3.0, 2), (2.5, 0.4, 1)]),
    ],
    columns=["id", "t", "y", "n"],
)
FLARES = pd.DataFrame(
    [
        (1, 0, 1.1, 1),
        (1, 1.1, 4, 0),
        (2, 1.5, 4.5, 0),
        (3, 0, 0.4, 1),
        (3, 0.4, 1, 0),
        (3, 2, 2.5, 0),
        (4, 0, 3, 0),
    ],
    columns=["id", "t0", "t1", "flare"],
)
TABLES = {"visits": VISITS, "subjects": SUBJECTS, "tables": {"flares": FLARES}}


def level(t):
    return LEVELS + 0.2 * t + SD * B


def flare(t):
    return np.exp(-0.5 + FLARE - FLARE.mean())


def death_of(x):
    return lambda t: np.exp(-3 + 0.1 * t + 0.3 * x + 0.3 * level(t) + DEATH - DEATH.mean())


def subject(id, observed=True):
    own, visits, flares = (table[table.id == id] for table in (SUBJECTS, VISITS, FLARES))
    x, death = own.x.item(), death_of(own.x.item())
    seen = [(v.t, stats.norm.pdf(v.y, level(v.t), SIGMA)) for v in visits.dropna(subset="y").itertuples()]
    for v in visits.dropna(subset="n").itertuples():
        seen.append((v.t, stats.poisson.pmf(v.n, np.exp(COUNTS + TRENDS * v.t))))
    seen += [(t, flare(t)) for t in flares.t1[flares.flare == 1]] + [
        (t, death(t)) for t in own.stop[own.dead == 1]
    ]
    rows = flares[["t0", "t1"]].to_numpy()
    return Subject(
        special.softmax([0.8 - 0.6 * x, 0.2 + 0.4 * x, 0]),
        RATES * np.exp(SLOPES * x),
        lambda t: death(t) + flare(t) * ((rows[:, 0] < t) & (t < rows[:, 1])).any(),
        seen * observed,
        tuple(rows.ravel()),
    )


@pytest.fixture(scope="module")
def fixed():
    return Fixed.at(MODEL, TRUTH, *TABLES.values())


def test_the_likelihood_is_the_sum_over_all_paths(fixed):
    likelihood = Likelihood(freeze(MODEL.spec, *TABLES.values()), Progress(False))
    accuracy = Accuracy.first(likelihood.kernel, Integration.read({"nodes": 45, "time_nodes": 8}))
    (found,) = likelihood.by_subject_at([fixed.free], accuracy)
    exact = [
        np.log(subject(s.id).likelihood(s.stop) / subject(s.id, False).likelihood(s.start))
        for s in SUBJECTS.itertuples()
    ]
    np.testing.assert_allclose(found, exact, atol=1e-4)


def test_the_order_of_the_states_changes_nothing(fixed):
    layout, order, rows = fixed.design.layout, np.array([2, 0, 1]), np.array([[1.0], [0.7], [1.0], [0.7]])
    chain, count = layout.chain, len(layout.coefficients)
    before, after = fixed.free[:count], layout.relabelled(fixed.free, order)[:count]
    for read in (chain.own, chain.log_ratios, lambda own: chain.first(own, rows)):
        np.testing.assert_allclose(read(after), read(before)[order])
    np.testing.assert_allclose(
        chain.switching(after, rows), chain.switching(before, rows)[np.ix_(order, order)]
    )
    np.testing.assert_array_equal(order[layout.order(after)], [0, 1, 2])


def test_risks_read_the_states_that_follow_the_landmark(fixed):
    found = fixed.predict_risk(**TABLES, landmark=2, times=4, level=None).set_index(["id", "event"]).risk
    for id, x in ((1, 0), (2, 1)):
        death = death_of(x)
        exact = [
            subject(id).risk(death, death, 2, 4),
            subject(id).risk(flare, lambda t, death=death: death(t) + flare(t), 2, 4),
        ]
        np.testing.assert_allclose(found[id][["death", "flare"]], exact, atol=1e-3)


def test_a_simulated_cohort_is_recovered_scored_and_saved(tmp_path):
    model = jm.JointModel.from_dict(
        {
            "markers": {"y": {"formula": "y ~ 1"}},
            "events": {"death": {"formula": "Surv(start, stop, dead) ~ 1", "baseline": "exponential"}},
            "time": "t",
            "latent_states": 2,
        }
    )
    truth = {
        "y": by_state("Intercept", [0, 2]) | {"sigma": 0.5},
        "death": {"Intercept": -1.8, "state[T.2]": 1.5},
        "state": {"Intercept[state 1]": 0.5},
        "switching": {"Intercept[1 -> 2]": -1.2, "Intercept[2 -> 1]": -1.8},
    }
    entries = pd.DataFrame({"start": np.arange(500) % 2 * 2.0})
    visits, subjects, _ = model.simulate(truth, entries, visit_times=range(5), follow_up=5, seed=1)
    fit = model.fit(visits, subjects, starts=2)
    table = fit.summary()
    errors = (
        table.estimate - [truth[p][t] for p, t in zip(table.part, table.term, strict=True)]
    ) / table.std_error
    assert abs(errors).max() < 3

    fit.save(tmp_path / "fit.jmjax")
    loaded = jm.load(tmp_path / "fit.jmjax")
    assert str(loaded) == str(fit) and "Switching between latent states" in str(fit)
    assert (loaded.latent_state_probabilities(visits, subjects).state == visits.true_state).mean() > 0.97
    # Nearly sure of state 1 at first, and then a third of the way to the other.
    sure = pd.DataFrame({"id": 1, "t": 0.0, "y": [0.0] * 4})
    bounds = loaded.predict_markers(sure, entries[:1].assign(id=1), times=[0, 1.5])[["lower", "upper"]]
    np.testing.assert_allclose(bounds, [[0, 0], [0, 2]], atol=0.15)
    scores = loaded.score(visits, subjects, landmark=2, horizon=3).set_index(["model", "metric"]).estimate
    assert scores["joint", "auc"] > 0.6
    with pytest.raises(jm.ModelError, match=r"residuals\(\) is not available .* latent_states="):
        fit.marker_residuals(visits, subjects)
    assert fit.plot_diagnostics(visits, subjects).axes


@pytest.mark.parametrize(
    ("marker", "event", "options", "message"),
    [
        ({}, {}, {"classes": 2}, "classes= cannot be combined"),
        ({}, {}, {"distribution": "student_t"}, "distribution= cannot be combined"),
        ({}, {}, {"switching": "~ t"}, "known at the start"),
        ({}, {}, {"latent_states": None, "switching": "~ x"}, "switching= needs latent_states="),
        ({"formula": "y ~ by_state(t)"}, {}, {"latent_states": None}, r"by_state\(\) needs latent states"),
        ({"formula": "y ~ by_class(t)"}, {}, {}, r"Write by_state\(\)"),
        ({"formula": "y ~ t + by_state(0)"}, {}, {}, "No marker differs"),
        ({}, {"formula": "Interval(start, stop) ~ 1", "baseline": "cox"}, {}, "when it jumps"),
        ({}, {"cure": "~ by_state(1)"}, {}, "odds would change with time"),
        ({}, {"formula": "Surv(stop, dead) ~ area(y)"}, {}, "would read earlier states"),
        ({}, {"formula": "Surv(stop, dead) ~ value(y, lag=1)"}, {}, "would read earlier states"),
    ],
)
def test_what_cannot_be_combined_is_refused(marker, event, options, message):
    markers = {"y": {"formula": "y ~ t"} | marker}
    events = {"death": {"formula": "Surv(stop, dead) ~ 1", "baseline": "weibull"} | event}
    arguments = {"markers": markers, "events": events, "time": "t", "latent_states": 2} | options
    with pytest.raises(jm.ModelError, match=message):
        freeze(jm.JointModel.from_dict(arguments).spec, VISITS, SUBJECTS)
