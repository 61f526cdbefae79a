"""The gradient of a bound Cox model, against differences."""

import jax
import numpy as np
from test_cox import subjects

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
