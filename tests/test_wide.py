"""Many markers: the algebra that large models take, checked on small ones against the dense kind."""

from dataclasses import replace

import numpy as np
import pytest
from cohorts import draw_event_times, draw_schedule, tables
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import jmjax as jm
from jmjax.data import factored
from jmjax.data.design import freeze
from jmjax.infer import (
    blocks,
    estimate,
    inversion,
    jacobian,
    quasi_newton,
    scaling,
    search,
    uncertainty,
)
from jmjax.infer.closed_form import ClosedForm
from jmjax.infer.likelihood import Likelihood
from jmjax.infer.start import Start
from jmjax.predict.belief import SampledBelief
from jmjax.results import base, diagnostic_plots, report
from jmjax.results.forecasts import Request, risk_table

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


@pytest.fixture
def as_large(monkeypatch):
    """Calling it sends a small model the way of one with thousands of parameters."""

    def switch():
        for module in (inversion, jacobian, quasi_newton, scaling, search, uncertainty):
            monkeypatch.setattr(module, "LARGE", 20)
        monkeypatch.setattr(blocks, "PANEL", 8)
        monkeypatch.setattr(inversion, "SLAB", 16)
        monkeypatch.setattr(estimate, "MOST_KEPT_TERMS", 0)
        monkeypatch.setattr(search, "MOST_DIFFERENCED", 12)
        # In place of the closed form, which has tests of its own and takes longer to compile.
        monkeypatch.setattr(ClosedForm, "pays", lambda *_: True)
        monkeypatch.setattr(Likelihood, "information", differenced)

    return switch


def differenced(self, free, accuracy, sizes):
    steps = 1e-6 * np.eye(len(free))
    found = (self.at(free, accuracy).gradient - self.gradients(free + steps, accuracy)) / 1e-6
    return (found + found.T) / 2


def test_the_algebra_of_large_models_gives_the_same_fit(as_large, tmp_path):
    check_same_fit(FACTOR | {"priors": {"death": {"value(*)": jm.Lasso()}}}, as_large, tmp_path)


def check_same_fit(arguments, as_large, tmp_path):
    wanted, data = model("pspline", **arguments), cohort(200)
    dense = wanted.fit(*data)
    as_large()
    wanted.fit(*data).save(tmp_path / "fit.jmjax")
    large = jm.load(tmp_path / "fit.jmjax")
    assert large.estimate.covariance is None and large.boundary == dense.boundary
    ours, theirs = large.summary(), dense.summary()
    assert (abs(ours["estimate"] - theirs["estimate"]) / theirs["std_error"]).max() < 0.03
    assert_allclose(ours["std_error"], theirs["std_error"], rtol=0.02)
    scales = np.outer(theirs["std_error"], theirs["std_error"])
    assert_allclose(large.covariance() / scales, dense.covariance() / scales, atol=0.03)
    assert large.degrees_of_freedom == pytest.approx(dense.degrees_of_freedom, abs=0.05)
    assert large.estimate.log_evidence == pytest.approx(dense.estimate.log_evidence, abs=0.02)
    assert_frame_equal(large.covariance("death"), large.covariance().loc[["death"], ["death"]])


@pytest.fixture(scope="module")
def fit():
    return model("pspline", **FACTOR).fit(*cohort(200))


def test_risks_from_common_factors_equal_those_from_the_whole_covariance(fit, monkeypatch):
    """From the estimates, and from draws such as a posterior has."""
    free = fit.estimate.free * np.random.default_rng(0).normal(1, 0.02, (256, len(fit.estimate.free)))
    request = Request(*cohort(6, seed=1), 1, 4, None, (0.1, 0.9), None, None)
    beliefs = fit._belief, SampledBelief(fit.design, free)
    wholes = [risk_table(belief, request) for belief in beliefs]
    monkeypatch.setattr(factored, "MANY_EFFECTS", 0)
    for belief, (table, bounds) in zip(beliefs, wholes, strict=True):
        found = risk_table(belief, request)
        assert_frame_equal(found[0], table, rtol=1e-9)
        assert_allclose(found[1], bounds, rtol=1e-9)


def test_a_factor_model_anchors_its_loadings_well_and_reports_briefly(fit, monkeypatch):
    assert set(fit.estimate.approximation.pivots[:2]) != {0, 1}
    # Drawn with the first two effects as anchors, the covariance would be far too large.
    factors = fit._belief.draws(256).factor
    assert_allclose((factors**2).sum(2).mean(0), np.diag(fit.random_effects_covariance()), rtol=0.08)
    assert_allclose(fit._belief.coefficients(256), fit._belief.draws(256).coefficients)
    monkeypatch.setattr(diagnostic_plots, "PAGE_MARKERS", 3)
    page = fit.plot_diagnostics(*cohort(6, seed=1)).subfigs[-1]
    assert page.get_suptitle() == "The first 3 of 6 markers" and len(page.axes) == 3
    pair = [("y0", "sigma"), ("ranef", "sd(y1:t)")]
    assert fit.covariance(pair).index.tolist() == pair
    with pytest.raises(jm.ModelError, match="Did you mean 'death'"):
        fit.covariance("deaths")
    monkeypatch.setattr(base, "MOST_COVARIANCE_TERMS", 50)
    with pytest.raises(jm.ModelError, match="limit is 50 terms"):
        fit.covariance()
    monkeypatch.setattr(report, "MAX_MARKER_TABLES", 5)
    lines = str(fit).splitlines()
    assert len(lines) < 45 and "  summary() lists the 66 correlations and 23 loadings on 2 factors." in lines
    (row,) = (line.split() for line in lines if line.startswith("  y3 "))
    assert float(row[4]) == pytest.approx(fit.parameters["y3"]["sigma"], abs=1e-4)
