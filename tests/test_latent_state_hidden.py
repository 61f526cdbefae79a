"""Latent states beside accelerated time, promotion-time cure and unseen events, against an ODE."""

import numpy as np
import pandas as pd
import pytest
from fixed import Fixed
from scipy import special, stats
from state_systems import CHAIN, SIGNS, Course, found_in

import jmjax as jm
from jmjax.data.design import freeze, with_unseen
from jmjax.data.hidden import PathFineness
from jmjax.infer.likelihood import Likelihood
from jmjax.integrate.accuracy import Accuracy
from jmjax.runtime.progress import Progress
from jmjax.spec.integration import Integration

# Two visits share a time, and the third subject enters late.
VISITS = pd.DataFrame(
    [(1, 0, 0.2), (1, 1.2, 1.9), (1, 1.2, 1.0), (2, 0.5, 1.4), (3, 1.5, 0.1), (3, 2, 1.7), (4, 1, -0.3)],
    columns=["id", "t", "y"],
)
SUBJECTS = pd.DataFrame(
    [
        (1, 0, 3, 1, 1.2, np.nan, 2),
        (2, 0, 2, 1, 0.5, 1.5, 1),
        (3, 1, 2.5, 0, 1.5, 2, 3),
        (4, 0, 2, 0, 1, np.nan, 0.5),
    ],
    columns=["id", "start", "stop", "dead", "lower", "upper", "age"],
)
ASKED = {"landmark": 1.2, "level": None}


def model(formula="y ~ 1", **events):
    return jm.JointModel({"y": jm.Marker(formula)}, events, time="t", latent_states=2)


def in_fine_cells(dataset, free, nodes=41):
    dataset = with_unseen(dataset, PathFineness(8), complete=True) if dataset.hidden else dataset
    likelihood = Likelihood(dataset, Progress(False))
    wanted = Integration.read(nodes if likelihood.kernel.dimension else None)
    return next(likelihood.by_subject_at([free], Accuracy.first(likelihood.kernel, wanted)))


def check_likelihood(joint, truth, expected, tables=None, subjects=SUBJECTS, atol=2e-5):
    fixed = Fixed.at(joint, CHAIN | truth, VISITS, subjects, tables)
    found = in_fine_cells(freeze(joint.spec, VISITS, subjects, tables), fixed.free)
    np.testing.assert_allclose(found, np.log(expected), atol=atol)
    return fixed


def visits_of(id):
    return VISITS[VISITS.id == id]


def of_death(course, s):
    """With one place, and one way out of it."""
    mass = course.until(s.stop, course.measured(visits_of(s.id)))
    return (mass * course.moves(s.stop)[0][2] ** s.dead).sum() / course.until(s.start).sum()


def check_risk(fixed, course):
    now = course.until(1.2, course.measured(visits_of(1)))
    found = fixed.predict_risk(visits_of(1), SUBJECTS[:1], times=[2, 3.5], **ASKED)
    expected = [1 - course.onward(now, 1.2, t).sum() / now.sum() for t in (2, 3.5)]
    np.testing.assert_allclose(found.risk, expected, atol=1.5e-3)
    return now / now.sum()


def test_each_state_has_its_own_accelerated_clock():
    b = np.linspace(-5, 5, 81)

    def course(age):
        law = stats.lognorm(0.7, scale=np.exp(1.5 - SIGNS + 0.3 * b))
        weights = special.softmax(-(b**2) / 2)
        return Course(1, lambda t: [(0, None, law.pdf(t + age) / law.sf(t + age))], weights, 0.6 * b)

    death = jm.Event("Surv(start, stop, dead) ~ ranef(y)", "lognormal", scale="aft", time_offset="age")
    truth = {
        "death": {"Intercept": 1.5, "shape": 1 / 0.7, "state[T.2]": -1, "ranef(y)[Intercept]": 0.5},
        "ranef": {"sd(y:Intercept)": 0.6},
    }
    expected = [of_death(course(s.age), s) for s in SUBJECTS.itertuples()]
    check_risk(check_likelihood(model("y ~ 1 + (1 | id)", death=death), truth, expected), course(2))


def test_promotion_time_cure_sums_over_the_causes():
    causes = np.arange(80)

    def course(age):
        def hazard(t):
            return [(0, None, causes * 2 * t * np.exp(-2.5 + 1.5 * SIGNS))]

        return Course(1, hazard, stats.poisson.pmf(causes, np.exp(age - 0.8)))

    death = jm.Event("Surv(start, stop, dead) ~ 1", "weibull", cure="~ age", cure_model="promotion")
    truth = {
        "death": {"Intercept": -2.5, "shape": 2, "state[T.2]": 1.5},
        "death.cure": {"Intercept": 0.8, "age": -1},
    }
    expected = [of_death(course(s.age), s) for s in SUBJECTS.itertuples()]
    fixed = check_likelihood(model(death=death), truth, expected, atol=1e-4)
    now = check_risk(fixed, course(2))
    cured = fixed.predict_cure(visits_of(1), SUBJECTS[:1], **ASKED).estimate
    np.testing.assert_allclose(cured, now[..., 0].sum(), atol=2e-4)

    count = 20_000
    planned = pd.DataFrame({"id": range(count), "age": 2.0, "start": 0})
    simulated = model(death=death).simulate(CHAIN | truth, planned, visit_times=[0], follow_up=3, seed=1)[1]
    assert simulated.dead.mean() == pytest.approx(1 - course(2).until(3).sum(), abs=3 * 0.5 / count**0.5)


def test_an_unseen_illness_is_followed_with_the_states():
    rates = {"fall": (-1, 1.2), "death": (-2, 0.5), "ill_death": (-0.7, 1)}
    fall, *deaths = (np.exp(level + ratio * SIGNS) for level, ratio in rates.values())
    course = Course(2, lambda t: [(0, 1, fall), (0, None, deaths[0]), (1, None, deaths[1])])

    def seen(s):
        ill = [(s.upper, found_in(1))] * (s.upper > 0)
        return [*course.measured(visits_of(s.id)), (s.lower, found_in(0)), *ill]

    def exact(s):
        return (course.until(s.stop, seen(s)) * np.array(deaths) ** s.dead).sum() / course.until(s.start)[
            0
        ].sum()

    joint = model(
        fall=jm.Event("Interval(start, lower, upper) ~ 1", "exponential", transition=("well", "ill")),
        death=jm.Event("Surv(start, stop, dead) ~ 1", "exponential", transition=("well", "dead")),
        ill_death=jm.Event("Surv(start, stop, dead) ~ 1", "exponential", transition=("ill", "dead")),
    )
    truth = {name: {"Intercept": level, "state[T.2]": ratio} for name, (level, ratio) in rates.items()}
    fixed = check_likelihood(joint, truth, [*map(exact, SUBJECTS.itertuples())])

    (s,), tables = SUBJECTS[1:2].itertuples(), (visits_of(2), SUBJECTS[1:2])
    now = course.until(1.8, seen(s))
    states = fixed.predict_states(*tables, landmark=1.8, times=3, level=None).set_index("state").estimate
    np.testing.assert_allclose(
        states[["well", "ill"]], course.onward(now, 1.8, 3).sum((1, 2)) / now.sum(), atol=1.5e-3
    )
    high = [
        course.until(1.8, [*seen(s), (t, lambda mass: mass * [[0], [1]])]).sum() / now.sum() for t in (0.5, 1)
    ]
    found = fixed.predict_latent_states(*tables, landmark=1.8, times=[0.5, 1], level=None)
    np.testing.assert_allclose(found.query("state == 2").estimate, high, atol=5e-4)


def test_counts_between_checks_with_cure():
    rate, room = np.exp(-0.3 + 1.4 * SIGNS) * [0, 1], 12
    course = Course(room, lambda t: [(k, k + 1, rate) for k in range(room - 1)], special.expit([-0.4, 0.4]))
    checks = pd.DataFrame(
        [(1, 0, 1, 2), (1, 1, 3, 0), (2, 0, 2, 0), (3, 0, 1.7, 0), (3, 1.7, 2.5, 3), (4, 0, 0.5, 1)],
        columns=["id", "start", "stop", "n"],
    )

    def until(id, end):
        found = [(c.stop, found_in(c.n, then=0)) for c in checks[checks.id == id].itertuples()]
        return course.until(end, course.measured(visits_of(id)) + found)

    flare = jm.Event(
        "Interval(start, stop, n) ~ 1", "exponential", table="checks", recurrent=True, cure="~ 1"
    )
    truth = {"flare": {"Intercept": -0.3, "state[T.2]": 1.4}, "flare.cure": {"Intercept": -0.4}}
    expected = [until(id, 3).sum() for id in SUBJECTS.id]
    fixed = check_likelihood(model(flare=flare), truth, expected, {"checks": checks}, SUBJECTS[["id"]])
    found = fixed.predict_counts(
        VISITS, SUBJECTS[["id"]], tables={"checks": checks}, landmark=2, times=3, level=None
    )
    now = until(2, 2)
    expected = course.onward(now, 2, 3).sum((1, 2)) @ np.arange(room) / now.sum()
    np.testing.assert_allclose(found.query("id == 2").estimate, expected, rtol=6e-3)
