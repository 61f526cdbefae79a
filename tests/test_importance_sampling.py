"""Many non-Gaussian effects. Independent markers' likelihoods factorise, so brute force has one dimension."""

import functools

import cohorts
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from scipy.special import expit

import jmjax as jm
from jmjax.data.batches import make_chunks
from jmjax.data.design import freeze
from jmjax.integrate import directions
from jmjax.integrate.marginal import _StandardNormal
from jmjax.integrate.sobol import Points, sampled_mean
from jmjax.kernels.terms import CoupledTerm, Density, NumericalTerm

SUBJECTS, VISITS = 150, 4
FLAGS = ["flag1", "flag2", "flag3"]


@functools.cache
def visits():
    """Sparse flags, whose posteriors are skewed, and heavy tails, under which some have two modes."""
    rng = np.random.default_rng(0)
    times = cohorts.draw_schedule(rng, SUBJECTS, VISITS, 2)
    levels = rng.standard_normal((4, SUBJECTS, 1)) + 0 * times
    markers = {name: rng.binomial(1, expit(-2 + 2.5 * b)) for name, b in zip(FLAGS, levels, strict=False)}
    markers["y"] = levels[3] + 0.5 * rng.standard_t(3, times.shape)
    return cohorts.tables(times, markers, np.full(SUBJECTS, np.inf), 2.0)[0]


def model():
    markers = {name: jm.Marker(f"{name} ~ 1 + (1 | id)", family="bernoulli") for name in FLAGS}
    markers["y"] = jm.Marker("y ~ 1 + (1 | id)", family="student_t")
    return jm.JointModel(markers, time="t", covariance="diagonal")


@pytest.fixture(scope="module")
def fit():
    return model().fit(visits())


def test_ids_and_row_order_change_nothing(fit):
    shuffled = visits().sample(frac=1, random_state=0).assign(id=lambda rows: (rows["id"] * 7) % 151)
    again = model().fit(shuffled)
    np.testing.assert_allclose(again.summary()["estimate"], fit.summary()["estimate"], rtol=1e-6)


def test_subjects_with_equal_totals_keep_their_points_in_any_row_order():
    spec, rows = jm.JointModel.from_dict(cohorts.sparse_binary_model()).spec, cohorts.sparse_binary(60, 0)
    lanes = []
    for table in (rows, rows[::-1]):
        dataset = freeze(spec, table, None)
        (chunk,) = make_chunks(dataset)
        lanes.append(dict(zip(dataset.cohort.ids[chunk.subject], chunk.batch.serial, strict=True)))
    assert lanes[0] == lanes[1]
    assert len(set(lanes[0].values())) == 60


def test_a_saved_fit_keeps_its_rule(fit, tmp_path):
    fit.save(tmp_path / "fit.jmjax")
    loaded = jm.load(tmp_path / "fit.jmjax")
    np.testing.assert_allclose(
        loaded.random_effects(visits()).select_dtypes(float),
        fit.random_effects().select_dtypes(float),
        atol=1e-9,
    )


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
