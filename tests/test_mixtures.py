"""Latent classes, random effects that are not normal, and a covariance by group, at known parameters."""

import jax
import mixtures
import numpy as np
import pandas as pd
import pytest
from fixed import Fixed

import jmjax as jm
from jmjax.data.design import freeze
from jmjax.infer.likelihood import Likelihood
from jmjax.integrate.accuracy import Accuracy
from jmjax.runtime.progress import Progress
from jmjax.spec.integration import Integration

MARKER, DEATH = (
    {"Intercept": 1.0, "t": 0.2, "sigma": 0.5},
    {"Intercept": -3, "shape": 1.3, "x": 0.3, "value(y)": 0.6},
)


def covariance(first, second, correlation, label=""):
    a, b = (f"{name}{label}" for name in mixtures.EFFECTS)
    return {f"sd({a})": first, f"sd({b})": second, f"cor({a},{b})": correlation}


def by_class(**terms):
    return {f"{term}[class {k + 1}]": x for term, values in terms.items() for k, x in enumerate(values)}


def case(ranef, more=None, **options):
    return options, {"y": MARKER, "death": DEATH, "ranef": ranef, **(more or {})}


SHIFTS = by_class(**{"shift(y:Intercept)": [-1.5, 1.0], "shift(y:t)": [0.2, -0.1]})
ODDS = {"class": by_class(Intercept=[0.8, 0.2])}
CASES = {
    "classes": case(
        covariance(0.6, 0.15, 0.3, "[class 1]") | covariance(1.0, 0.1, -0.4, "[class 2]"),
        {
            "y": by_class(Intercept=[0.5, 2], t=[0.1, 0.3]) | {"sigma": 0.5},
            "death": by_class(Intercept=[-3, -3.5], shape=[1, 1.6], **{"value(y)": [0.2, 0.7]}) | {"x": 0.3},
            "class": by_class(Intercept=[0.6], x=[-0.9]),
        },
        classes=2,
        membership="~ x",
        covariance_by="class",
    ),
    "group": case(
        covariance(0.6, 0.15, 0.3, "[x 0]") | covariance(1.2, 0.1, -0.4, "[x 1]"), covariance_by="x"
    ),
    "student_t": case(covariance(0.7, 0.12, 0.3) | {"df": 4.0}, distribution="student_t"),
    "skew_normal": case(
        covariance(0.5, 0.12, 0.3) | {"skew(y:Intercept)": 1.4, "skew(y:t)": -0.1}, distribution="skew_normal"
    ),
    "mixture": case(covariance(0.5, 0.12, 0.3) | SHIFTS, ODDS, distribution="mixture", classes=3),
    "mass_points": case(SHIFTS, ODDS, distribution="mass_points", classes=3),
}
PREDICTED = ("classes", "student_t", "mixture")


def model_of(name):
    association = "by_class(value(y))" if name == "classes" else "value(y)"
    return jm.JointModel(
        {"y": jm.Marker("y ~ t + (t | id)")},
        {"death": jm.Event(f"Surv(start, stop, dead) ~ x + {association}", baseline="weibull")},
        time="t",
        **CASES[name][0],
    )


@pytest.fixture(scope="module")
def tables():
    """One enters late, one has no visits, and one is far out."""
    subjects = pd.DataFrame(
        {"id": [1, 2, 3, 4, 5], "x": [0, 1, 1, 0, 1], "start": [0, 1.5, 0, 0, 0], "stop": [6, 5, 2.5, 4, 3.0]}
    ).assign(dead=[0, 1, 1, 0, 1])
    values = {1: [0.3, 0.9, 0.2, 1.1], 2: [1.9, 2.8, 2.6], 3: [1.4], 5: [5.2, 5.0, 6.1]}
    rows = [(id, 1.5 * (id == 2) + 0.9 * k, y) for id, own in values.items() for k, y in enumerate(own)]
    return pd.DataFrame(rows, columns=["id", "t", "y"]), subjects


def brute_force(name, tables, landmark=None):
    people = tables[1].to_dict("records")
    return [list(mixtures.points(*CASES[name], person, tables[0], landmark)) for person in people]


@pytest.mark.parametrize("name", CASES)
def test_the_likelihood_and_posterior_means_equal_brute_force(name, tables):
    dataset, expected = freeze(model_of(name).spec, *tables), brute_force(name, tables)
    with jax.enable_x64():
        likelihood = Likelihood(dataset, Progress(False), widest=8)
        layout, accuracy = likelihood.layout, Accuracy.generous(likelihood.kernel, Integration())
        free = layout.from_reported(np.array(layout.flatten(CASES[name][1], ""), float))
        found = likelihood.at(free, accuracy)
        means, step = likelihood.random_effects([free], accuracy), np.cos(np.arange(len(free))) * 1e-5
        change = likelihood.at(free + step, accuracy).value - likelihood.at(free - step, accuracy).value
    by_subject = np.bincount(likelihood._subject, found.values)
    np.testing.assert_allclose(by_subject, [*map(mixtures.log_likelihood, expected)], atol=2e-4)
    assert change / 2 == pytest.approx(found.gradient @ step, rel=1e-4)
    for own, each in zip(means, expected, strict=True):
        weights = mixtures.posterior(each)
        effects = sum(share @ points.b for share, points in zip(weights, each, strict=True))
        np.testing.assert_allclose(own, [*effects, *map(np.sum, weights)], atol=5e-4)


@pytest.mark.parametrize("name", PREDICTED)
def test_predictions_equal_brute_force(name, tables):
    result, expected = Fixed.at(model_of(name), CASES[name][1], *tables), brute_force(name, tables, 2.0)
    risks = result.predict_risk(*tables, landmark=2, times=5, level=None)["risk"]
    markers = result.predict_markers(*tables, landmark=2, times=4, level=None)["estimate"]
    for risk, marker, each in zip(risks, markers, expected, strict=True):
        weights = mixtures.posterior(each)
        assert risk == pytest.approx(mixtures.risk(each, weights, 2, 5), abs=2e-3)
        assert marker == pytest.approx(mixtures.trajectory(each, weights, 4), abs=5e-3)


def test_a_class_has_its_own_curves(tables):
    options, parameters = CASES["classes"]
    result = Fixed.at(model_of("classes"), parameters, *tables)
    each = list(mixtures.points(options, parameters, {"id": 0, "x": 1, "start": 0}, tables[0].iloc[:0], 0.0))
    risks = [mixtures.risk([own], mixtures.posterior([own]), 0, 4) for own in each]
    found = result.mean_risk(at={"x": 1}, by="class", times=4, level=None)
    assert found["class"].tolist() == [1, 2]
    np.testing.assert_allclose(found["estimate"], risks, atol=2e-3)
    hazards = result.baseline_hazard(times=2.0, level=None)
    np.testing.assert_allclose(hazards["estimate"], [np.exp(-3), 1.6 * 2**0.6 * np.exp(-3.5)])


@pytest.mark.parametrize("name", ["classes", "mixture"])
def test_relabelling_leaves_the_model_as_it_was(name, tables):
    result = Fixed.at(model_of(name), CASES[name][1], *tables)
    layout = result.design.layout
    moved = Fixed(result.design, layout.relabelled(result.free, np.roll(np.arange(layout.latent.classes), 1)))
    assert not np.allclose(moved.free, result.free)
    ours, theirs = (
        own.predict_risk(*tables, landmark=2, times=5, level=None)["risk"] for own in (result, moved)
    )
    np.testing.assert_allclose(ours, theirs, rtol=1e-9)
