"""`bind()`: the model as pure JAX functions, for other tools."""

import cohorts
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import jmjax as jm

LINES = jm.JointModel.from_dict(cohorts.straight_line_model())


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="module")
def cohort():
    return cohorts.straight_lines(150, 21)


@pytest.fixture(scope="module")
def fit(cohort):
    return LINES.fit(*cohort)


@pytest.fixture(scope="module")
def bound(cohort):
    return LINES.bind(*cohort)


def test_log_likelihood_is_that_of_the_fit(bound, fit, cohort):
    each = bound.subject_log_likelihood(fit.parameters)
    assert list(bound.ids) == list(cohort[1]["id"])
    assert each.shape == (150,)
    assert float(bound.log_likelihood(fit.parameters)) == pytest.approx(np.sum(each))
    assert np.sum(each) == pytest.approx(fit.log_likelihood, abs=0.02)
    assert bound.log_prior(fit.parameters) == 0


def test_log_joint_has_gradients_in_the_parameters_and_the_effects(bound, fit):
    rng, step = np.random.default_rng(0), 1e-6
    point, rebuild = ravel_pytree((fit.parameters, rng.normal(0, 0.2, (150, 2))))
    function = jax.jit(jax.value_and_grad(lambda x: bound.log_joint(*rebuild(x))))
    direction = rng.standard_normal(len(point))
    difference = (function(point + step * direction)[0] - function(point - step * direction)[0]) / (2 * step)
    assert float(function(point)[1] @ direction) == pytest.approx(float(difference), rel=1e-6)


@pytest.mark.parametrize(
    "options",
    [{}, {"covariance": "blocks"}, {"covariance": "factor", "rank": 2}],
    ids=["full", "blocks", "factor"],
)
def test_constrain_and_unconstrain_are_inverses(options):
    bound = jm.JointModel(
        {name: jm.Marker(f"{name} ~ t + (t | id)") for name in "yvw"},
        {"death": jm.Event("Surv(stop, cause > 0) ~ value(y)", baseline="weibull")},
        time="t",
        **options,
    ).bind(*cohorts.awkward())
    start = np.asarray(bound.unconstrain(bound.initial))
    np.testing.assert_allclose(start, 0, atol=1e-8)
    for vector in np.random.default_rng(0).normal(0, 2, (20, len(start))):
        parameters = bound.constrain(vector)
        assert parameters["y"]["sigma"] > 0 and parameters["death"]["shape"] > 0
        np.testing.assert_allclose(bound.unconstrain(parameters), vector, atol=1e-6)


def test_log_prior_penalises_only_the_bends_of_a_pspline(cohort):
    event = jm.Event("Surv(stop, dead) ~ x", knots=[1, 2, 3, 4])
    bound = jm.JointModel(events={"death": event}).bind(subjects=cohort[1])

    def log_prior(log_hazards):
        terms = {f"log_hazard[{k + 1}]": value for k, value in enumerate(log_hazards)}
        return float(bound.log_prior({"death": {"x": 3.0, **terms}}))

    k = np.arange(8.0)
    assert log_prior(0 * k) == pytest.approx(log_prior(0.4 * k - 2))
    assert log_prior(0 * k) > log_prior(0.01 * k**2) > log_prior(0.1 * k**2)


@pytest.mark.quick
def test_refuses_to_run_without_float64(bound):
    calls = [
        lambda: bound.log_likelihood(bound.initial),
        lambda: jax.jit(bound.subject_log_likelihood)(bound.initial),
        lambda: bound.log_joint(bound.initial, np.zeros((150, 2))),
        lambda: bound.log_prior(bound.initial),
        lambda: bound.constrain(np.zeros(10)),
        lambda: bound.unconstrain(bound.initial),
    ]
    for call in calls:
        with jax.enable_x64(False), pytest.raises(RuntimeError, match="float64"):
            call()


def test_wrong_parameters_are_refused_by_name(bound):
    initial = bound.initial
    with pytest.raises(jm.ModelError, match="Did you mean 'death'"):
        bound.log_likelihood(initial | {"deaths": {}})
    with pytest.raises(jm.ModelError, match="Did you mean 'sigma'"):
        bound.log_likelihood(initial | {"y": initial["y"] | {"sigm": 1.0}})
    with pytest.raises(jm.ModelError, match="lack 't'"):
        bound.log_likelihood(initial | {"y": {"Intercept": 0.0, "sigma": 1.0}})
    with pytest.raises(jm.ModelError, match=r"\(150, 2\)"):
        bound.log_joint(initial, jnp.zeros((2, 150)))
    with pytest.raises(jm.ModelError, match=r"\(10,\)"):
        bound.constrain(np.zeros(9))


@pytest.mark.parametrize(
    ("part", "term", "value"),
    [
        ("y", "sigma", -1.0),
        ("death", "shape", -1.0),
        ("ranef", "sd(y:t)", -0.3),
        ("ranef", "cor(y:Intercept,y:t)", 1.2),
    ],
)
def test_parameters_out_of_range_give_no_number(bound, fit, part, term, value):
    """An optimiser working on the reported scale must not be led past the edge."""
    assert not np.isfinite(
        bound.log_likelihood(fit.parameters | {part: fit.parameters[part] | {term: value}})
    )
