"""Draws on several devices, under shrinkage and by Laplace's method, against exact posteriors."""

import functools
import os
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import oracle
import posteriors
import pytest
from scipy import interpolate, special, stats
from test_sampling import (
    KNOTS,
    SHRUNK,
    check_transition_lowers,
    late_entry_case,
    named,
    shrinkage_case,
    unfitted,
)

from jmjax.infer.sampling.nuts import State
from jmjax.infer.sampling.spread import Spread
from jmjax.infer.sampling.target import Target
from jmjax.runtime.compilation import executable
from jmjax.runtime.devices import using


def density_by_subject(start, transport, devices):
    """The sampler's density and its gradients, at effects that depend on the subject alone."""
    with using(devices):
        target = Target.of(start.dataset, transport)
        spread, (lanes,) = Spread.of(target), target.subjects
        serial, real = lanes.batch.serial.ravel(), lanes.weight.ravel() > 0
        position = np.append(np.cos(np.arange(transport.size)), np.sin(serial) * real)
        state = State(position, np.zeros(()), position)
        function = executable(spread.mapped(with_density), *spread.shapes(state, target))
        found = spread.receive(function(*spread.send(state), *spread.send(target)))
    head, tail = np.split(found.gradient, [transport.size])
    return np.concatenate([[found.log_density], head, tail[real][serial[real].argsort()]])


def with_density(state, target):
    return State(state.position, *target.value_and_gradient(state.position))


def on_three_devices(path):
    jax.config.update("jax_num_cpu_devices", 3)
    model, *tables = late_entry_case(2.0)
    start, transport = unfitted(model, *tables, None)
    densities = [density_by_subject(start, transport, devices) for devices in (1, 3)]
    path.write_bytes(pickle.dumps((densities, sample_late_entry(2.0, draws=700, seed=4, devices=3))))


def test_several_devices_give_the_same_density_and_posterior(tmp_path):
    """Their chains run side by side, as on one accelerator."""
    path = tmp_path / "found"
    code = f"import pathlib, test_long_sampling as own; own.on_three_devices(pathlib.Path({str(path)!r}))"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parent, env=environment, check=True)
    (alone, spread), draws = pickle.loads(path.read_bytes())
    assert np.isfinite(alone).all() and (alone != 0).all()
    np.testing.assert_allclose(spread, alone, rtol=1e-10, atol=1e-10)
    posteriors.check(draws, *late_entry_posterior(2.0))
    assert len(np.unique(draws["flag", "t"][:, -1])) == 4


@pytest.mark.parametrize("part", SHRUNK)
def test_shrinkage_matches_draws_from_the_prior_weighted_by_the_likelihood(shrunk, part):
    _, visits, subjects = shrinkage_case()
    rng, count = np.random.default_rng(0), 1_000_000
    if part == "ridge":
        precision = rng.gamma(0.5, 1 / 0.005, count)
        shared, effects = {"precision": precision}, rng.normal(0, precision**-0.5, (2, count))
    elif part == "lasso":
        rate = rng.gamma(1, 1 / 0.1, count)
        shared, effects = {"rate": rate}, rng.laplace(0, 1 / rate, (2, count))
    else:
        scale = abs(rng.standard_cauchy(count)) / np.sqrt(len(subjects))
        slab = rng.chisquare(4, count) / (4 * 0.5**2)
        spread = ((scale * rng.standard_cauchy((2, count))) ** -2 + slab) ** -0.5
        shared, effects = {"scale": scale, "slab precision": slab}, rng.normal(0, spread)
    x, y, sigma = subjects[["a", "b"]].to_numpy(), visits[part].to_numpy(), rng.lognormal(0, 0.1, count)
    squares = y @ y - 2 * y @ x @ effects + (effects * (x.T @ x @ effects)).sum(0)
    # The columns are centred, so the flat intercept integrates to a factor of sigma.
    log_weights = -squares / (2 * sigma**2) - (len(y) - 1) * np.log(sigma)
    exact = {"a": effects[0], "b": effects[1], "sigma": sigma}
    exact |= {f"{name} of a + b": np.log(values) for name, values in shared.items()}
    posteriors.check(shrunk, {(part, term): values for term, values in exact.items()}, log_weights)


def test_laplace_draws_are_close_to_the_exact_posterior():
    model, *tables = late_entry_case(2.0)
    posterior = model.sample(*tables, method="laplace", draws=2000, seed=5)
    assert posterior.samples.pareto_k <= 0.7
    draws, (exact, log_weights) = named(posterior), late_entry_posterior(2.0)
    assert {values.shape for values in draws.values()} == {(1, 2000)}
    # Few proposals reach the far tails, so most runs are a little narrow: more than batch errors allow.
    weights = special.softmax(log_weights)
    for name, values in exact.items():
        mean, sd = weights @ values, np.cov(values, aweights=weights) ** 0.5
        assert draws[name].mean() == pytest.approx(mean, abs=0.2 * sd), name
        assert draws[name].std() == pytest.approx(sd, rel=0.2), name


@pytest.fixture(scope="module")
def shrunk():
    model, *tables = shrinkage_case()
    posterior = model.sample(*tables, draws=1500, seed=6)
    return named(posterior) | {name: np.log(values) for name, values in posterior.hyperparameters.items()}


def test_a_p_spline_and_its_penalty_match_brute_force(shrunk):
    subjects, size = shrinkage_case()[2], len(KNOTS) + 2
    stop, basis = subjects["stop"].to_numpy(), interpolate.BSpline(np.arange(-3.0, 8), np.eye(size), 3)
    times, weights = oracle.gauss_legendre(np.union1d(KNOTS, stop), 3)
    exposure, at_deaths = weights * (times[:, None] < stop).sum(1), basis(stop[subjects["dead"] == 1]).sum(0)
    columns = basis(times)

    def coefficients(log_penalty, level, slope, *standard):
        bends = np.pad(standard * np.exp(-log_penalty / 2), ((2, 0), (0, 0))).cumsum(0).cumsum(0)
        bends -= bends[2] + (bends[3] - bends[2]) * (np.arange(size)[:, None] - 2)
        return level + slope * (np.arange(size)[:, None] - 2) + bends

    def log_density(log_penalty, level, slope, *standard):
        spline = coefficients(log_penalty, level, slope, *standard)
        # The default prior on the straight line is over 15 times as wide as its posterior, so flat will do.
        prior = log_penalty - 0.05 * np.exp(log_penalty) - np.square(standard).sum(0) / 2
        return prior + at_deaths @ spline - exposure @ np.exp(columns @ spline)

    draws, log_weights = posteriors.by_importance(log_density, [2, -0.5, *[0] * 6], [1] * 8, 200_000)
    exact = {f"log_hazard[{k + 1}]": row for k, row in enumerate(coefficients(*draws))}
    exact["smoothing"] = draws[0]
    posteriors.check(shrunk, {("death", term): values for term, values in exact.items()}, log_weights)


@functools.cache
def late_entry_posterior(sd, divide=True):
    _, visits, subjects = late_entry_case(sd)
    wide = visits.pivot(index="id", columns="t", values="flag").reindex(subjects["id"])
    ones, zeros, times = (wide == 1).to_numpy(float), (wide == 0).to_numpy(float), wide.columns.to_numpy()
    entry, stop, dead = (subjects[[column]].to_numpy() for column in ("entry", "stop", "dead"))
    nodes = np.linspace(-4.5, 4.5, 25)
    weights = special.softmax(-(nodes**2) / 2)

    def log_density(*terms):
        # Axes are draws, subjects or visits, and nodes.
        level, slope, rate, association, spread = (term[:, None, None] for term in terms)
        own, trend = level + spread * nodes, association * slope
        logits, log_rate = own + slope * times[:, None], rate + association * own
        at_stop, at_entry = (np.exp(log_rate) * (np.expm1(trend * t) / trend) for t in (stop, entry))
        total = ones @ special.log_expit(logits) + zeros @ special.log_expit(-logits)
        total += dead * (log_rate + trend * stop) - at_stop
        total = np.log(np.exp(total) @ weights) - divide * np.log(np.exp(-at_entry) @ weights)
        prior = stats.norm.logpdf(np.transpose(terms), [0, 0, -1, 0.3, 0], [1.5, 0.5, 1, 0.4, 1.5])
        return np.where(terms[-1] > 0, total.sum(1) + prior.sum(1), -np.inf)

    draws, log_weights = posteriors.by_importance(log_density, [0, 0, -1.5, 0.3, 1], [0.4, 0.2, 0.3, 0.3, 1])
    names = [("flag", "Intercept"), ("flag", "t"), ("death", "Intercept"), ("death", "value(flag)")]
    return dict(zip([*names, ("ranef", "sd(flag:Intercept)")], draws, strict=True)), log_weights


def sample_late_entry(sd, **options):
    model, *tables = late_entry_case(sd)
    return named(model.sample(*tables, **options))


def test_the_transition_under_shrinkage_lowers_for_cuda_and_tpu(monkeypatch):
    check_transition_lowers(monkeypatch, *shrinkage_case())
