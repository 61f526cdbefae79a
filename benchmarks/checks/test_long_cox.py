"""Bound Cox models, against R and differences."""

import jax
import numpy as np
import pytest
from test_cox import cox, subjects

import jmjax as jm
from jmjax.runtime.precision import float64

__all__ = ["subjects"]


def test_a_bound_model_with_random_effects_has_the_gradient_of_its_values(pbc, subjects):
    visits, subjects = pbc[0].query("id <= 40"), subjects.query("id <= 40")
    subjects = subjects.assign(start=subjects["start"].clip(upper=1))
    event = jm.Event("Surv(start, stop, dead) ~ age + value(bili)", "cox")
    model = jm.JointModel({"bili": jm.Marker("log(bili) ~ year + (1 | id)")}, {"death": event}, time="year")
    with float64():
        bound = model.bind(visits, subjects)
        size = len(bound.unconstrain(bound.initial))
        point, steps = np.random.default_rng(0).normal(size=size), 1e-3 * np.eye(size)
        total = jax.value_and_grad(lambda vector: bound.log_likelihood(bound.constrain(vector)))
        values, gradients = map(np.array, jax.vmap(total)(np.vstack([point, point + steps, point - steps])))
    up, down = values[1:].reshape(2, -1)
    assert abs(gradients[0]).min() > 0.01
    np.testing.assert_allclose(gradients[0], (up - down) / 2e-3, rtol=0, atol=1e-5)


def test_a_bound_model_is_the_profile_likelihood(subjects):
    """With no random effects, that is coxph's partial likelihood and a constant."""
    bound = cox("Surv(start, stop, dead) ~ age + drug + strata(sex)").bind(subjects)
    ties, best = subjects.query("dead").groupby(["sex", "stop"]).size(), np.array([0.04106463, 0.13377456])

    def at(function):
        return lambda x: function({"death": dict(zip(bound.initial["death"], x, strict=True))})

    with float64():
        total, each = at(bound.log_likelihood), at(bound.subject_log_likelihood)
        assert each(best).sum() == pytest.approx(-619.552419 + (ties * np.log(ties) - ties).sum(), abs=1e-5)
        errors = np.sqrt(np.diag(np.linalg.inv(-jax.hessian(total)(best))))
        np.testing.assert_allclose(errors, [0.00869592, 0.17238213], rtol=1e-5)
        differences = [(each(best + step) - each(best - step))[0] / 2e-5 for step in 1e-5 * np.eye(2)]
        np.testing.assert_allclose(jax.grad(lambda x: each(x)[0])(best), differences, rtol=1e-4)
