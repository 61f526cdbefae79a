"""NUTS in two real processes on 127.0.0.1."""

import jax
import job
import numpy as np
import pytest
from test_cluster import Pair, small_pilot

__all__ = ["small_pilot"]


def test_nuts_goes_on_from_a_block_that_both_saved_to_the_right_posterior(tmp_path):
    (draws, saved, refusal), (others, *_) = Pair(tmp_path, "nuts")["nuts"]
    np.testing.assert_equal(draws, others)
    assert saved[:5] == [20, 40, 60, 60, 80]
    assert "one process's share" in refusal
    found, expected = (
        np.vstack(jax.tree.leaves(each)) for each in (draws, job.by_importance(lambda table: table))
    )
    # Sixty draws place a mean to about an eighth of a standard deviation.
    np.testing.assert_allclose((found.mean(1) - expected.mean(1)) / expected.std(1), 0, atol=0.5)
    assert np.mean(found.std(1) / expected.std(1)) == pytest.approx(1, abs=0.2)
