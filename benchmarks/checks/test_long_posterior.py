"""Longer checks on the cases of `tests/test_posterior.py`."""

import jax
import numpy as np
from blackjax import diagnostics
from test_posterior import flat, nuts, visits

__all__ = ["nuts", "visits"]


def test_diagnostics_are_those_of_blackjax(nuts):
    table, draws = nuts.summary(), flat(nuts).reshape(4, -1, 3)
    with jax.enable_x64():
        # The match with ArviZ is exact; BlackJAX sometimes differs from both in the third digit.
        np.testing.assert_allclose(table["r_hat"], jax.jit(diagnostics.rhat)(draws), atol=1e-3)
        np.testing.assert_allclose(table["ess_bulk"], jax.jit(diagnostics.ess_bulk)(draws), rtol=0.02)
        # BlackJAX counts a tie at the upper quantile on the other side.
        np.testing.assert_allclose(table["ess_tail"], jax.jit(diagnostics.ess_tail)(draws), rtol=0.1)
    assert nuts.problem is None
