"""Longer checks on the cases of `tests/test_rules.py`."""

import cohorts
import jax
import numpy as np
from test_rules import float64

import jmjax as jm

__all__ = ["float64"]


def test_second_derivatives_agree_in_either_mode():
    bound = jm.JointModel.from_dict(cohorts.sparse_binary_model()).bind(
        cohorts.sparse_binary(40, 0), integration=5
    )
    gradient = jax.grad(lambda vector: bound.log_likelihood(bound.constrain(vector)))
    start = bound.unconstrain(bound.initial)
    np.testing.assert_allclose(jax.jacrev(gradient)(start), jax.jacfwd(gradient)(start), atol=1e-9)
