"""The hand-written numerical pieces, against NumPy."""

import jax
import numpy as np
import pytest
from scipy import special

from jmjax.kernels import arrays
from jmjax.kernels.eigen import eigh
from jmjax.kernels.special import log_gamma, log_normal_tail, softplus

pytestmark = pytest.mark.quick


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def positive_definite(size, subjects=4):
    roots = np.random.default_rng(size).standard_normal((subjects, size, size))
    return roots @ roots.swapaxes(1, 2) + 0.1 * np.eye(size)


@pytest.mark.parametrize("size", [1, 5, 12, 23, 53])
def test_inverse_and_log_determinant(size):
    matrices = positive_definite(size)
    inverse, log_determinant = jax.jit(arrays.invert)(matrices.T)
    np.testing.assert_allclose(np.asarray(inverse).T, np.linalg.inv(matrices), atol=1e-10)
    np.testing.assert_allclose(log_determinant, np.linalg.slogdet(matrices)[1], atol=1e-10)


def test_cholesky_factor_of_a_singular_matrix_is_finite():
    column = np.array([[1.0], [2.0], [-1.0]])
    factor, inverse = arrays.cholesky((column @ column.T)[..., None], jax.numpy.full((3, 1), 1e-14))
    assert np.isfinite(inverse).all()
    np.testing.assert_allclose(factor[..., 0] @ factor[..., 0].T, column @ column.T, atol=1e-12)


@pytest.mark.parametrize("rows", [3, 13, 40, 384])
def test_staged_sums(rows):
    values = np.random.default_rng(0).standard_normal((2, rows, 5))
    np.testing.assert_allclose(jax.jit(arrays.sum_rows)(values), values.sum(1), atol=1e-12)


def test_softplus_is_exact_to_rounding():
    x = np.concatenate([np.linspace(-40, 40, 801), [-700.0, 700.0, 1e10]])
    np.testing.assert_allclose(jax.jit(softplus)(x), np.logaddexp(0, x), rtol=2e-15)
    assert jax.grad(jax.grad(softplus))(0.0) == 0.25


def test_log_gamma_and_its_derivatives_equal_scipys():
    x = np.logspace(-16, 12, 57)
    slope = jax.grad(log_gamma)
    bend = jax.grad(slope)
    found = jax.jit(jax.vmap(lambda x: (log_gamma(x), slope(x), bend(x), jax.grad(bend)(x))))(x)
    expected = special.gammaln(x), *(special.polygamma(order, x) for order in range(3))
    np.testing.assert_allclose(found, expected, rtol=1e-11, atol=1e-11)


def test_the_normal_tail_keeps_its_digits_on_both_sides():
    z = np.linspace(-30, 60, 181)
    found = jax.jit(jax.vmap(jax.value_and_grad(log_normal_tail)))(z)
    slope = -np.exp(-(z**2 + np.log(2 * np.pi)) / 2 - special.log_ndtr(-z))
    np.testing.assert_allclose(found, (special.log_ndtr(-z), slope), rtol=1e-9)


@pytest.mark.parametrize("size", [1, 2, 5, 8, 9])
def test_eigenvectors_match_lapack_with_ties_zeros_and_either_sign(size):
    random = np.random.default_rng(size)
    square, tall = random.normal(size=(6, size, size)), random.normal(size=(6, size, 1))
    ties = [np.eye(size), np.zeros((size, size)), np.ones((size, size))]
    matrices = np.concatenate([square + square.mT, np.eye(size) + 1e6 * tall @ tall.mT, ties])
    with jax.enable_x64(True):
        found = jax.jit(eigh)(np.moveaxis(matrices, 0, -1))
    values, vectors = (np.moveaxis(each, -1, 0) for each in map(np.asarray, found))
    scale = 1 + abs(matrices).max((1, 2))[:, None]
    np.testing.assert_allclose(values / scale, np.linalg.eigvalsh(matrices) / scale, atol=1e-13)
    np.testing.assert_allclose(vectors.mT @ vectors - np.eye(size), 0, atol=1e-13)
    np.testing.assert_allclose(
        (matrices @ vectors - vectors * values[:, None]) / scale[..., None], 0, atol=1e-13
    )
