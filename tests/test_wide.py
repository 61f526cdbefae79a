"""Many markers: the algebra that large models take, checked on small ones against the dense kind."""

from dataclasses import replace

import numpy as np
import pytest
from cohorts import draw_event_times, draw_schedule, tables
from numpy.testing import assert_allclose

import jmjax as jm
from jmjax.data.design import freeze
from jmjax.infer import jacobian
from jmjax.infer.start import Start

MARKERS = 6
# The first two effects, which anchor the reported loadings, barely differ in what they load on.
LOADINGS = np.column_stack([np.linspace(0.75, 0.2, 12), [0, 0.05, *np.linspace(-0.5, 0.7, 10)]])
CORRELATION = LOADINGS @ LOADINGS.T + np.diag(1 - (LOADINGS**2).sum(1))
SDS = np.tile([1.0, 0.3], MARKERS)
ASSOCIATIONS = np.array([0.6, 0, 0, -0.5, 0, 0])


def cohort(count, seed=0):
    rng = np.random.default_rng(seed)
    effects = SDS[:, None] * np.linalg.cholesky(CORRELATION) @ rng.standard_normal((len(SDS), count))

    def values(t):
        return effects[::2, :, None] + effects[1::2, :, None] * t

    death = draw_event_times(rng, lambda t: -2.3 + np.tensordot(ASSOCIATIONS, values(t), 1), 5, 100)
    times = draw_schedule(rng, count, 6, 5)
    measured = values(times) + rng.normal(0, 0.4, (MARKERS, *times.shape))
    return tables(times, {f"y{k}": y for k, y in enumerate(measured)}, death, rng.uniform(3, 5, count))


def model(baseline="weibull", **arguments):
    markers = {f"y{k}": jm.Marker(f"y{k} ~ t + (t | id)") for k in range(MARKERS)}
    reads = " + ".join(f"value({name})" for name in markers)
    return jm.JointModel(
        markers, {"death": jm.Event(f"Surv(stop, dead) ~ {reads}", baseline)}, time="t", **arguments
    )


FACTOR = {"covariance": "factor", "rank": 2}
GROUPED = {"covariance": [["y0", "y2"], ["y1", "y3", "y4"]]}


@pytest.mark.parametrize("arguments", [{}, GROUPED, FACTOR, FACTOR | {"rank": 4}])
@pytest.mark.parametrize("pivoted", [False, True])
@pytest.mark.parametrize("large", [0, 1000])
def test_the_reported_terms_derivatives_equal_their_differences(arguments, pivoted, large, monkeypatch):
    monkeypatch.setattr(jacobian, "LARGE", large)
    rng, plain = np.random.default_rng(0), freeze(model(**arguments).spec, *cohort(40)).design.layout
    layout = replace(plain, pivots=tuple(rng.permutation(12).tolist()) * pivoted)
    free = rng.normal(0, 0.5, layout.size)
    assert layout.names == plain.names
    assert_allclose(layout.to_reported(free), plain.to_reported(plain.adopt(layout, free)), atol=1e-12)
    steps = 1e-6 * np.eye(layout.size)
    expected = np.array([layout.to_reported(free + d) - layout.to_reported(free - d) for d in steps]).T / 2e-6
    found = jacobian.Jacobian.at(layout, free, np.full(layout.size, 0.1))
    assert_allclose(found.rows(np.arange(len(expected))), expected, atol=1e-6, rtol=1e-6)
    root = rng.standard_normal(steps.shape)
    assert_allclose(found.variances(root @ root.T), ((expected @ root) ** 2).sum(1), rtol=1e-5)


@pytest.mark.parametrize("arguments", [{}, FACTOR])
def test_moments_start_the_covariance_near_the_truth(arguments):
    factor, _ = Start.of(freeze(model(**arguments).spec, *cohort(4000))).by_moments
    assert abs(factor @ factor.T / SDS / SDS[:, None] - CORRELATION).max() < 0.1
