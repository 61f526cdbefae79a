"""The sampler's density of standardised effects, by its two routes."""

import dataclasses

import jax
import numpy as np
import pytest
from process_cases import case_named
from test_sampling import unfitted

from jmjax.infer.sampling import target as targets
from jmjax.infer.sampling.target import Target
from jmjax.runtime.compilation import executable


def both_ways(target, position):
    with_precision = target.value_and_gradient(position)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(targets, "BY_PRECISION", ())
        return with_precision, target.value_and_gradient(position)


def test_one_factorisation_gives_the_density_that_three_do(monkeypatch):
    monkeypatch.setattr(targets, "BY_PRECISION", (3,))
    case, rng = case_named("recurrent_types"), np.random.default_rng(0)
    start, transport = unfitted(case.model, case.visits, case.subjects, case.truth.tables)
    target = dataclasses.replace(Target.of(start.dataset, transport), divisors=(), rule=None)
    assert target.by_precision
    for lanes in target.subjects:
        for fitted in lanes.frozen.regressions:
            fitted.weights[:], fitted.shift[:] = rng.random(fitted.weights.shape) / 9, 0.3
            fitted.precision[:] = np.eye(fitted.precision.shape[1])[..., None, None]
    position, step = rng.normal(0, 0.3, (2, target.size))
    compiled = executable(both_ways, target, position)

    def at(position):
        with jax.enable_x64(True):
            return jax.device_get(compiled(*jax.tree.leaves(target), position))

    for (_, gradient), (above, _), (below, _) in zip(
        *(at(position + k * 1e-5 * step) for k in (0, 1, -1)), strict=True
    ):
        np.testing.assert_allclose(
            (float(above) - float(below)) / 2e-5, np.asarray(gradient) @ step, rtol=1e-6
        )
    # Their axes differ by a rotation, so they agree at the centre.
    position[transport.size :] = 0
    (value, gradient), (expected, slopes) = at(position)
    np.testing.assert_allclose(value, expected, rtol=1e-10)
    np.testing.assert_allclose(gradient[: transport.size], slopes[: transport.size], rtol=1e-8, atol=1e-8)
