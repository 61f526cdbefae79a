"""The points with which many non-Gaussian effects are integrated."""

import cohorts
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jmjax as jm
from jmjax.data.batches import make_chunks
from jmjax.data.design import freeze
from jmjax.integrate import directions
from jmjax.integrate.marginal import _StandardNormal
from jmjax.integrate.sobol import Points, sampled_mean
from jmjax.kernels.terms import CoupledTerm, Density, NumericalTerm


def test_subjects_with_equal_totals_keep_their_points_in_any_row_order():
    spec, rows = jm.JointModel.from_dict(cohorts.sparse_binary_model()).spec, cohorts.sparse_binary(60, 0)
    lanes = []
    for table in (rows, rows[::-1]):
        dataset = freeze(spec, table, None)
        (chunk,) = make_chunks(dataset)
        lanes.append(dict(zip(dataset.cohort.ids[chunk.subject], chunk.batch.serial, strict=True)))
    assert lanes[0] == lanes[1]
    assert len(set(lanes[0].values())) == 60


@pytest.mark.parametrize("dimension", [1, 2, 300])
def test_sobols_directions_are_scipys_with_or_without_its_table(dimension, monkeypatch, tmp_path):
    read = directions.directions.__wrapped__(dimension, 14)
    monkeypatch.setattr(directions, "TABLE", tmp_path / "absent.npz")
    np.testing.assert_array_equal(read, directions.directions.__wrapped__(dimension, 14), strict=True)
    assert (read[1] / 2**32 == stats.qmc.Sobol(dimension, scramble=False).random(4)[2]).all()


class Bent(Density):
    """With a standard normal, it integrates to 1. Like a curve that overflows, it is NaN far out."""

    def log_density(self, u):
        return (u[1] ** 2 - (u[1] - 0.2 * u[0] ** 2) ** 2) / 2 + jnp.where((u**2).sum(0) < 150, 0, np.nan)


@pytest.mark.parametrize("dimension", directions.LATTICE_STEPS)
def test_a_lattice_integrates_a_bent_density_far_better_than_sobols_points(dimension):
    serial, unit = np.arange(50.0), np.eye(dimension)[..., None] + np.zeros(50)
    zero = 0 * unit[0]
    terms = NumericalTerm(zero, unit, _StandardNormal()), CoupledTerm(Bent(), zero, unit)

    def error(method):
        points = Points.of(method, dimension, 16 * 4**dimension, True)
        with jax.enable_x64(True):
            return np.std(np.array(jax.jit(sampled_mean)(terms, zero[0], 0.0, points, serial)), mean=1.0)

    assert error("lattice") < min(error("skewed") / 4, 1e-3)
