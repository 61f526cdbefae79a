"""Each integration rule: its gradient is that of its own value, and its value is what its name says."""

import functools

import cohorts
import jax
import numpy as np
import oracle
import pytest
from jax.flatten_util import ravel_pytree

import jmjax as jm

RULES = {"laplace": "laplace", "gauss_hermite": 3, "sobol": {"method": "sobol", "nodes": 256}}
PARAMETERS = {
    "y": {"Intercept": 0.2, "sigma": 0.6},
    "flag": {"Intercept": -0.5, "t": 0.3},
    "death": {"Intercept": -1.5, "shape": 0.8, "value(flag)": 0.4, "average(y)": 0.7},
    "ranef": {"sd(y:Intercept)": 0.7, "sd(flag:Intercept)": 1.5, "cor(y:Intercept,flag:Intercept)": 0.4},
}


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def cohort():
    """With padding, empty intervals and `average()` at time 0, where a masked NaN would spoil a gradient."""
    visits, subjects = cohorts.awkward(20)
    return visits, subjects.assign(entry=subjects["entry"] * (subjects["id"] % 2))


def bind(rule):
    return jm.JointModel(
        {"y": jm.Marker("y ~ 1 + (1 | id)"), "flag": jm.Marker("flag ~ t + (1 | id)", family="bernoulli")},
        {"death": jm.Event("Surv(entry, stop, cause > 0) ~ value(flag) + average(y)", baseline="weibull")},
        time="t",
    ).bind(*cohort(), integration=RULES[rule])


@functools.cache
def value_and_gradient(rule):
    bound, rebuild = bind(rule), ravel_pytree(PARAMETERS)[1]
    return jax.jit(jax.value_and_grad(lambda x: bound.log_likelihood(rebuild(x))))


@pytest.mark.parametrize("rule", [pytest.param("laplace", marks=pytest.mark.quick), "gauss_hermite", "sobol"])
@pytest.mark.parametrize("changes", [{}, {"value(flag)": 0.0, "average(y)": 0.0}, {"shape": 1.3}], ids=str)
def test_gradient_matches_differences_of_the_value(rule, changes):
    function = value_and_gradient(rule)
    point = np.asarray(ravel_pytree(PARAMETERS | {"death": PARAMETERS["death"] | changes})[0])
    differences = [
        (function(point + d)[0] - function(point - d)[0]) / 2e-5 for d in 1e-5 * np.eye(len(point))
    ]
    np.testing.assert_allclose(function(point)[1], differences, rtol=1e-6, atol=1e-5)


@pytest.mark.parametrize(("rule", "nodes", "tolerance"), [("laplace", 1, 1e-3), ("sobol", 31, 0.02)])
def test_value_matches_brute_force(rule, nodes, tolerance):
    """One adaptive node is Laplace's approximation, errors and all. Sobol points aim at the integral."""
    intercept = {"Intercept": lambda at: 1.0}
    terms = {
        "value(flag)": lambda at, read: read.value("flag", at),
        "average(y)": lambda at, read: read.average("y", at),
    }
    truth = oracle.Model(
        {
            "y": oracle.Marker("y", intercept, intercept),
            "flag": oracle.Marker("flag", {**intercept, "t": lambda at: at.t}, intercept, "bernoulli"),
        },
        {"death": oracle.Event("stop", lambda person: person["cause"] > 0, oracle.weibull, terms, "entry")},
    )
    expected = sum(subject.log_likelihood(nodes) for subject in truth.subjects(PARAMETERS, *cohort()))
    found = value_and_gradient(rule)(np.asarray(ravel_pytree(PARAMETERS)[0]))[0]
    assert float(found) == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("integration", ["laplace", 3, {"method": "sobol", "nodes": 16}], ids=str)
def test_a_fit_with_a_fixed_rule_is_at_the_peak_of_that_rule(integration):
    """A coarse rule's peak is not the true one, and only a gradient through the mode finds it."""
    visits = cohorts.sparse_binary(300, seed=0)
    model = jm.JointModel.from_dict(cohorts.sparse_binary_model())
    fit, bound = model.fit(visits, integration=integration), model.bind(visits, integration=integration)
    assert float(bound.log_likelihood(fit.parameters)) == pytest.approx(fit.log_likelihood, abs=1e-6)
    for row in fit.summary().itertuples():
        for moved in row.estimate + np.array([-0.01, 0.01]) * row.std_error:
            nearby = fit.parameters | {row.part: fit.parameters[row.part] | {row.term: moved}}
            assert bound.log_likelihood(nearby) < fit.log_likelihood


@pytest.mark.parametrize(
    "integration",
    [
        "laplas",
        0,
        2.5,
        {"node": 5},
        {"method": "laplace", "nodes": 5},
        {"method": "sobol", "nodes": 100},
        10**6,
    ],
    ids=str,
)
def test_impossible_rules_are_refused(integration):
    with pytest.raises(jm.ModelError, match="integration"):
        jm.JointModel.from_dict(cohorts.sparse_binary_model()).fit(
            cohorts.sparse_binary(30, seed=0), integration=integration
        )


def test_the_callers_jit_changes_no_number():
    """It makes the data constants, and constant columns have been miscompiled."""
    bound = bind("laplace")
    np.testing.assert_allclose(
        jax.jit(bound.subject_log_likelihood)(PARAMETERS),
        bound.subject_log_likelihood(PARAMETERS),
        atol=1e-10,
    )
