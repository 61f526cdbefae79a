"""The sampler's density where it takes another route to the same posterior."""

import dataclasses

import jax
import numpy as np
import pandas as pd
import pytest
from process_cases import case_named
from scipy import optimize
from test_sampling import unfitted

import jmjax as jm
from jmjax.data.design import freeze
from jmjax.infer.chart import PriorChart
from jmjax.infer.priors.assign import build_prior
from jmjax.infer.sampling import target as targets
from jmjax.infer.sampling.target import Target
from jmjax.infer.sampling.transport import Transport
from jmjax.infer.start import Start
from jmjax.integrate.rates import Rates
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


@pytest.mark.parametrize(("expected", "events"), [(0.05, 1), (1.0, 0), (20.0, 30)])
def test_a_hazard_far_from_its_frozen_parabola_gets_the_variational_one(expected, events):
    """The log rate is `1.5 + 2 * u`, for a standard normal `u`."""

    def loss(guess):
        mean, variance = guess[0], np.exp(guess[1])
        accrued = expected * np.exp(1.5 + 2 * mean + 2 * variance)
        return accrued - 2 * events * mean + (mean**2 + variance - guess[1]) / 2

    rates = Rates(np.full((1, 1), expected), np.full((1, 1), 1.5), np.full((1, 1, 1), 2.0))
    frozen = np.full((1, 1, 1), 1 + 4 * expected), np.full((1, 1), 2 * (events - 2.5 * expected))
    precision, shift = (each.item() for each in jax.jit(Rates.refit)(rates, *frozen))
    mean, log_variance = optimize.minimize(loss, [-1, -2]).x
    assert shift / precision == pytest.approx(mean, abs=0.05 * np.exp(log_variance / 2))
    assert precision == pytest.approx(np.exp(-log_variance), rel=0.05)


def test_loadings_sampled_about_other_effects_keep_their_prior():
    names = ("a", "b", "c", "d")
    rng = np.random.default_rng(0)
    visits = pd.DataFrame({"id": np.repeat(range(30), 4), "t": np.tile(range(4), 30)})
    visits = visits.assign(**{name: rng.normal(size=len(visits)) for name in names})
    markers = {name: jm.Marker(f"{name} ~ t + (t | id)") for name in names}
    model = jm.JointModel(markers, time="t", covariance="factor", rank=3)
    start = Start.of(freeze(model.spec, visits, None, None))
    layout, prior = start.dataset.design.layout, build_prior(start)
    chart = PriorChart(start, prior, closed=False, pivots=(6, 3, 4, 0, 1, 2, 5, 7))
    transport = dataclasses.replace(Transport.blank(chart, layout.size), on_rest=np.eye(layout.size))

    def gap(transport, vector):
        """From the stated prior, times the Jacobian to the reported terms. It should be constant."""
        point, log_density, draw = transport(vector)
        jacobian = jax.jacfwd(lambda at: transport(at)[2].values[layout.kinds != "cor"])(vector)
        return log_density - draw.log_prior - jax.numpy.linalg.slogdet(jacobian)[1], point.factor, draw.free

    vectors = rng.normal(0, 0.5, (3, layout.size))
    compiled = executable(gap, transport, vectors[0])
    with jax.enable_x64(True):
        found = [jax.device_get(compiled(*jax.tree.leaves(transport), vector)) for vector in vectors]
    assert np.ptp([each[0] for each in found]) < 1e-8
    for _, factor, free in found:
        np.testing.assert_allclose(layout.parameters(free).covariance, factor @ factor.T, atol=1e-12)
