"""Longer checks on the cases of `tests/test_bound.py`."""

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from jax.flatten_util import ravel_pytree
from numpyro.infer import MCMC, NUTS
from scipy import stats
from scipy.special import softmax
from test_bound import bound, cohort, fit, float64

import jmjax as jm

__all__ = ["bound", "cohort", "fit", "float64"]


def test_jit_vmap_and_grad_through_constrain(bound):
    size, step = len(bound.unconstrain(bound.initial)), 1e-4
    points = 0.3 + np.vstack([np.zeros(size), step * np.eye(size), -step * np.eye(size)])
    function = jax.jit(jax.vmap(jax.value_and_grad(lambda x: bound.log_likelihood(bound.constrain(x)))))
    values, gradients = map(np.asarray, function(points))
    assert values[0] == pytest.approx(float(bound.log_likelihood(bound.constrain(points[0]))), abs=1e-8)
    np.testing.assert_allclose(
        gradients[0], (values[1 : size + 1] - values[size + 1 :]) / (2 * step), atol=1e-5
    )


def test_hessian_gives_the_standard_errors_of_the_fit(bound, fit):
    point, rebuild = ravel_pytree(fit.parameters)
    hessian = jax.jit(jax.hessian(lambda x: bound.log_likelihood(rebuild(x))))(point)
    errors = rebuild(np.sqrt(np.diag(np.linalg.inv(-hessian))))
    table = fit.summary()
    np.testing.assert_allclose(
        [errors[r.part][r.term] for r in table.itertuples()], table["std_error"], rtol=0.01
    )


def assert_posterior(draws, grid, weights):
    """With some 1,000 effective draws, these limits are about four Monte Carlo errors."""
    mean, sd = grid @ weights, np.sqrt(np.diag(np.cov(grid, aweights=weights, ddof=0)))
    draws = np.array([draws["Intercept"], draws["x"]])
    np.testing.assert_allclose((draws.mean(1) - mean) / sd, 0, atol=0.12)
    np.testing.assert_allclose(draws.std(1), sd, rtol=0.09)


def test_blackjax_samples_the_posterior(small):
    bound, grid, weights = small
    nuts = blackjax.nuts(bound.log_posterior, 0.4, jnp.ones(2))

    def draw(state, key):
        state = nuts.step(key, state)[0]
        return state, bound.constrain(state.position)["death"]

    keys = jax.random.split(jax.random.key(0), 4000)
    assert_posterior(jax.jit(lambda: jax.lax.scan(draw, nuts.init(jnp.zeros(2)), keys))()[1], grid, weights)


def test_the_likelihood_is_a_factor_in_numpyro(small):
    bound, grid, weights = small

    def model():
        priors = {"Intercept": dist.Normal(-1, 0.5), "x": dist.Uniform(0.3, 1.4)}
        death = {term: numpyro.sample(term, prior) for term, prior in priors.items()}
        numpyro.factor("cohort", bound.log_likelihood({"death": death}))

    mcmc = MCMC(NUTS(model, dense_mass=True), num_warmup=300, num_samples=4000, progress_bar=False)
    mcmc.run(jax.random.key(0))
    assert_posterior(mcmc.get_samples(), grid, weights)


@pytest.fixture(scope="module")
def small(cohort):
    """A bound model of two terms, one with a bounded prior, and its posterior on a grid by SciPy."""
    subjects = cohort[1][:20]
    priors = {"death": {"Intercept": "Normal(-1, 0.5)", "x": "Uniform(0.3, 1.4)"}}
    event = jm.Event("Surv(stop, dead) ~ x", baseline="exponential")
    bound = jm.JointModel(events={"death": event}, priors=priors).bind(
        subjects=subjects, integration={"time_nodes": 1}
    )
    level, effect = grid = np.array(np.meshgrid(np.linspace(-4, 1, 501), np.linspace(0.301, 1.399, 550)))
    log_density = stats.norm(-1, 0.5).logpdf(level)
    for stop, dead, x in subjects[["stop", "dead", "x"]].to_numpy():
        log_density += dead * (level + effect * x) - np.exp(level + effect * x) * stop
    return bound, grid.reshape(2, -1), softmax(log_density.ravel())


def test_optax_finds_the_mode(small):
    bound, grid, weights = small
    optimiser = optax.adam(optax.cosine_decay_schedule(0.3, 500))

    def loss(vector):
        return bound.log_jacobian(vector) - bound.log_posterior(vector)

    def step(_, carry):
        updates, state = optimiser.update(jax.grad(loss)(carry[0]), carry[1])
        return carry[0] + updates, state

    mode = bound.constrain(jax.lax.fori_loop(0, 500, step, (jnp.zeros(2), optimiser.init(jnp.zeros(2))))[0])
    np.testing.assert_allclose(ravel_pytree(mode)[0], grid[:, weights.argmax()], atol=0.01)
