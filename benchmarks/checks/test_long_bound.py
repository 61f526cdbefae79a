"""Longer checks on the cases of `tests/test_bound.py`."""

import jax
import numpy as np
import pytest
from test_bound import bound, cohort, float64

__all__ = ["bound", "cohort", "float64"]


def test_jit_vmap_and_grad_through_constrain(bound):
    size, step = len(bound.unconstrain(bound.initial)), 1e-4
    points = 0.3 + np.vstack([np.zeros(size), step * np.eye(size), -step * np.eye(size)])
    function = jax.jit(jax.vmap(jax.value_and_grad(lambda x: bound.log_likelihood(bound.constrain(x)))))
    values, gradients = map(np.asarray, function(points))
    assert values[0] == pytest.approx(float(bound.log_likelihood(bound.constrain(points[0]))), abs=1e-8)
    np.testing.assert_allclose(
        gradients[0], (values[1 : size + 1] - values[size + 1 :]) / (2 * step), atol=1e-5
    )
