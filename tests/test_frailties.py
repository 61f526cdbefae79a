import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from jmjax.kernels.frailties import FRAILTIES

LAWS = ["gamma", "positive_stable"]
SDS = [0.01, 0.07, 0.3, 0.62, 1.0, 1.9, 3.1, 4.0]


def log_frailty(law, sd, z):
    frailty = FRAILTIES[law]
    return frailty.log(frailty.given(np.float64(sd)), sd * np.asarray(z))


def alpha_of(sd):
    return (1 + 6 * sd**2 / np.pi**2) ** -0.5


@pytest.mark.parametrize("sd", SDS)
def test_gamma_quantiles_are_scipys(sd):
    z = np.linspace(-6, 6, 501)
    law = stats.loggamma(sd**-2, loc=2 * np.log(sd))
    expected = np.where(z < 0, law.ppf(special.ndtr(z)), law.isf(special.ndtr(-z)))
    np.testing.assert_allclose(log_frailty("gamma", sd, z), expected, rtol=0, atol=2e-6)


def test_the_stable_law_of_index_one_half_is_levys():
    z = np.linspace(-6, 6, 501)
    root = np.where(z < 0, special.erfcinv(special.ndtr(z)), special.erfinv(special.ndtr(-z)))
    found = log_frailty("positive_stable", np.pi / np.sqrt(2), z)
    np.testing.assert_allclose(found, -2 * np.log(2 * root), rtol=0, atol=2e-6)


@pytest.mark.parametrize("sd", SDS)
@pytest.mark.parametrize("law", LAWS)
def test_laplace_transforms(law, sd):
    z, s = np.linspace(-12, 12, 4801), np.array([[0.01], [0.3], [1], [5]])
    logged = log_frailty(law, sd, z)
    weights = stats.norm.pdf(z) * (z[1] - z[0])
    expected = (1 + s * sd**2) ** -(sd**-2) if law == "gamma" else np.exp(-(s ** alpha_of(sd)))
    np.testing.assert_allclose(np.exp(-s * np.exp(logged)) @ weights, expected[:, 0], rtol=1e-6)
    if law == "positive_stable":
        assert weights @ (logged - weights @ logged) ** 2 == pytest.approx(sd**2, rel=1e-5)


@pytest.mark.parametrize("law", LAWS)
def test_log_frailties_rise_and_stay_finite(law):
    for sd in [1e-7, 1e-3, *SDS, 7.9, 30]:
        logged = log_frailty(law, sd, np.linspace(-40, 40, 4000))
        assert np.isfinite(logged).all()
        assert (np.diff(logged) >= 0).all()


@pytest.mark.parametrize("law", LAWS)
@jax.enable_x64(True)
def test_derivatives_are_right_and_finite_at_no_variance(law):
    frailty = FRAILTIES[law]

    def at(point):
        return frailty.log(frailty.given(point[0]), point[1:])[0]

    hessian = jax.jit(jax.hessian(at))
    assert np.isfinite(hessian(jnp.zeros(2))).all()
    assert np.isfinite(hessian(jnp.array([0.0, 0.1]))).all()
    assert at(np.zeros(2)) == pytest.approx(0, abs=1e-12)
    point, steps = np.array([0.8, 1.1]), 1e-4 * np.eye(2)
    differences = [
        [at(point + a + b) - at(point + a - b) - at(point - a + b) + at(point - a - b) for a in steps]
        for b in steps
    ]
    np.testing.assert_allclose(hessian(point), np.array(differences) / 4e-8, rtol=1e-4)
