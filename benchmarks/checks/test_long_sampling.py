"""Draws on several devices, and under shrinkage, against weighted draws from the prior."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import posteriors
import pytest
from test_sampling import (
    SHRUNK,
    late_entry_case,
    late_entry_posterior,
    sample_late_entry,
    shrinkage_case,
    shrunk,
    unfitted,
)

from jmjax.infer.sampling.nuts import State
from jmjax.infer.sampling.spread import Spread
from jmjax.infer.sampling.target import Target
from jmjax.runtime.compilation import executable
from jmjax.runtime.devices import using

__all__ = ["shrunk"]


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
