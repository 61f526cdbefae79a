"""Counts, states and population curves beside latent states, against one Markov chain over all of them."""

import numpy as np
import pandas as pd
from fixed import Fixed
from scipy import linalg, special, stats

import jmjax as jm

LEVELS, SIGNS = np.array([0, 1.5]), np.array([-0.5, 0.5])
RATES = {"fall": (-0.7, 1.4), "mend": (-0.5, -1.0), "death": (-1.6, 0.8)}
TRUTH = {
    "y": {"Intercept[state 1]": 0, "Intercept[state 2]": 1.5, "sigma": 0.8},
    "state": {"Intercept[state 1]": 0.5},
    "switching": {"Intercept[1 -> 2]": -0.5, "x[1 -> 2]": 0.7, "Intercept[2 -> 1]": -0.9, "x[2 -> 1]": 0.0},
    **{name: {"Intercept": level, "state[T.2]": ratio} for name, (level, ratio) in RATES.items()},
    "other": {"Intercept": -1.0, "state[T.2]": 1.0},
    "other.cure": {"Intercept": -0.4},
}
STAYS = pd.DataFrame(
    [(1, 0, 1, "ill"), (1, 1, 2, "well"), (1, 2, 4, "ill"), (1, 4, 5, "dead"), (2, 0, 6, "well")],
    columns=["id", "start", "stop", "to"],
).assign(to=lambda rows: rows.to.mask(rows.id == 2, "none"))
SUBJECTS = pd.DataFrame({"id": [1, 2], "x": [0, 1], "end": [5, 6], "other": [0, 1]})
VISITS = pd.DataFrame({"id": [1, 1, 2, 2], "t": [0, 3, 0, 2], "y": [1.0, 0.1, 0.4, 2.0]})
TABLES = {"visits": VISITS, "subjects": SUBJECTS, "tables": {"stays": STAYS}}


def model(cure=False, **death):
    def move(source, target, **options):
        formula = f"Surv(start, stop, to == '{target}') ~ 1"
        return jm.Event(formula, "exponential", table="stays", transition=(source, target), **options)

    events = {"fall": move("well", "ill"), "mend": move("ill", "well"), "death": move("ill", "dead", **death)}
    events |= {"other": jm.Event("Surv(end, other) ~ 1", "exponential", cure="~ 1")} if cure else {}
    return jm.JointModel({"y": jm.Marker("y ~ 1")}, events, time="t", latent_states=2, switching="~ x")


def switching(x):
    up, down = np.exp([-0.5 + 0.7 * x, -0.9])
    return np.array([[-up, up], [down, -down]])


def generator(x, other):
    """Over well and ill in each latent state, then death, then a tally of the falls."""
    fall, mend, death = (np.diag(np.exp(level + ratio * SIGNS)) for level, ratio in RATES.values())
    within = np.block([[switching(x) - fall, fall], [mend, switching(x) - mend - death]])
    within -= other * np.diag(np.tile(np.exp(-1.0 + SIGNS), 2))
    out = np.array([[0, 0, *death.diagonal()], [*fall.diagonal(), 0, 0]]).T
    return np.block([[within, out], [np.zeros((2, 6))]])


def ahead(chances, x, times, other=0):
    """Well, ill, dead and the number of falls."""
    found = np.array([[*chances, 0, 0, 0, 0] @ linalg.expm(generator(x, other) * t) for t in times])
    return np.column_stack([found[:, :2].sum(1), found[:, 2:4].sum(1), found[:, 4:]])


def check_states_and_counts(**options):
    """An exponential baseline is the same on any clock."""
    result, times = Fixed.at(model(**options), TRUTH, *TABLES.values()), [1, 3]
    now = special.softmax([0.5, 0]) * stats.norm.pdf(1.0, LEVELS, 0.8)
    cured = special.expit(-0.4) if "cure" in options else 1
    exact = sum(w * ahead(now / now.sum(), 0, times, other) for w, other in ((cured, 0), (1 - cured, 1)))
    states = result.predict_states(**TABLES, landmark=0, times=times, level=None).query("id == 1")
    found = states.pivot(index="time", columns="state", values="estimate")[["well", "ill", "dead"]]
    np.testing.assert_allclose(found, exact[:, :3], atol=1e-3)
    if not options:
        counts = result.predict_counts(**TABLES, landmark=0, times=times, level=None)
        np.testing.assert_allclose(
            counts.query("id == 1 and event == 'fall'").estimate, exact[:, 3], rtol=3e-3
        )


def test_states_and_counts_follow_the_latent_states():
    check_states_and_counts()
