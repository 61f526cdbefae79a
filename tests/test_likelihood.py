"""The likelihood against brute force."""

import itertools

import cohorts
import jax
import numpy as np
import oracle
import pytest
from cases import BUILDERS, LINE, QUICK, TOLERANCE, case_named
from scipy import stats

import jmjax as jm


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.quick] * (n in QUICK)) for n in BUILDERS]
)
def test_marginal_likelihood_matches_brute_force(name):
    case = case_named(name)
    case.check_marginal(case.parameters())


@pytest.mark.parametrize("name", ["families", "forms", "projected", "changing_covariates"])
def test_joint_density_matches_brute_force(name):
    case = case_named(name)
    parameters = case.parameters()
    prior = stats.multivariate_normal(cov=case.truth.covariance(parameters), seed=0)
    b = prior.rvs(len(case.subjects))
    assert case.bound.effects == case.truth.effects
    in_order = case.subjects.set_index("id").loc[case.bound.ids].reset_index()
    expected = sum(
        subject.log_conditional(own[None])[0] + prior.logpdf(own) - subject.log_reaching_entry(case.nodes)
        for subject, own in zip(case.truth.subjects(parameters, case.visits, in_order), b, strict=True)
    )
    assert float(case.bound.log_joint(parameters, b)) == pytest.approx(expected, abs=TOLERANCE)


@pytest.mark.parametrize("name", ["families", "entry_after_origin"])
@pytest.mark.parametrize("shape", [0.3, 0.7, 1.0, 3.0])
def test_weibull_hazards_that_fall_or_rise(name, shape):
    case = case_named(name)
    case.check_marginal(case.parameters({"death": {"shape": shape, "Intercept": -2.0 - shape / 2}}))


@pytest.mark.parametrize("zeroed", ["(", "(v)"], ids=["all", "one marker's"])
def test_associations_of_exactly_zero(zeroed):
    case = case_named("projected")
    zeros = {term: 0.0 for term in case.bound.initial["death"] if zeroed in term}
    case.check_marginal(case.parameters({"death": zeros}))


@pytest.mark.parametrize("name", ["projected", "families"])
@pytest.mark.parametrize("singular", ["rank one", "one variance of zero", "all variances zero"])
def test_singular_covariance(name, singular):
    case = case_named(name)
    terms = list(case.bound.initial["ranef"])
    changes = {
        "rank one": {term: 1.0 for term in terms if term.startswith("cor(")},
        "one variance of zero": {terms[1]: 0.0},
        "all variances zero": {term: 0.0 for term in terms if term.startswith("sd(")},
    }
    case.check_marginal(case.parameters({"ranef": changes[singular]}))


def pairs_within(*groups):
    return {f"cor({a},{b})" for group in groups for a, b in itertools.combinations(group, 2)}


Y, V, W = ([f"{name}:Intercept", f"{name}:t"] for name in "yvw")


@pytest.mark.parametrize(
    ("options", "bar", "correlations"),
    [
        ({}, "|", pairs_within(Y + V + W)),
        ({}, "||", pairs_within(Y + V)),
        ({"covariance": "blocks"}, "|", pairs_within(Y, V, W)),
        ({"covariance": [["y", "w"]]}, "|", pairs_within(Y + W, V)),
        ({"covariance": "diagonal"}, "|", set()),
        ({"covariance": "factor", "rank": 2}, "|", pairs_within(Y + V + W)),
    ],
    ids=["full", "double bar", "blocks", "groups", "diagonal", "factor"],
)
def test_mixed_model_is_multivariate_normal_under_each_covariance(options, bar, correlations):
    visits, subjects = cohorts.awkward()
    formulas = {"y": "y ~ t + (t | id)", "v": "v ~ t + (t | id)", "w": f"w ~ t + (t {bar} id)"}
    model = jm.JointModel({name: jm.Marker(text) for name, text in formulas.items()}, time="t", **options)
    bound = model.bind(visits, subjects)
    size = len(bound.unconstrain(bound.initial))
    parameters = jax.tree.map(float, bound.constrain(np.random.default_rng(0).standard_normal(size)))
    assert {term for term in parameters["ranef"] if term.startswith("cor(")} == correlations

    covariance = oracle.Model({name: oracle.Marker(name, LINE, LINE) for name in formulas}).covariance(
        parameters
    )
    long = visits.melt(["id", "t"], list(formulas)).dropna()
    beta = [parameters[name][term] for name in formulas for term in LINE]
    expected = dict.fromkeys(bound.ids, 0.0)
    for subject, rows in long.groupby("id"):
        design = np.column_stack(
            [(rows["variable"] == name) * rows["t"] ** k for name in "yvw" for k in (0, 1)]
        )
        noise = np.diag([parameters[name]["sigma"] ** 2 for name in rows["variable"]])
        marginal = stats.multivariate_normal(design @ beta, design @ covariance @ design.T + noise)
        expected[subject] = marginal.logpdf(rows["value"])
    np.testing.assert_allclose(bound.subject_log_likelihood(parameters), list(expected.values()), atol=1e-9)


@pytest.mark.parametrize("shape", [0.4, 1.6])
def test_survival_regression_matches_the_weibull_distribution(shape):
    subjects = cohorts.awkward()[1].query("stop > 0")
    subjects = subjects.assign(entry=subjects["entry"] * (subjects["id"] % 2))
    event = jm.Event("Surv(entry, stop, cause > 0) ~ x + offset(onset / 4)", baseline="weibull")
    bound = jm.JointModel(events={"death": event}).bind(subjects=subjects)
    lifetime = stats.weibull_min(
        shape, scale=np.exp((1.5 - 0.5 * subjects["x"] - subjects["onset"] / 4) / shape)
    )
    at_end = np.where(
        subjects["cause"] > 0, lifetime.logpdf(subjects["stop"]), lifetime.logsf(subjects["stop"])
    )
    found = bound.subject_log_likelihood({"death": {"Intercept": -1.5, "shape": shape, "x": 0.5}})
    np.testing.assert_allclose(found, at_end - lifetime.logsf(subjects["entry"]), rtol=0, atol=1e-6)
