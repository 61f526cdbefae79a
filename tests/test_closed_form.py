"""Many markers: their kernels against those of small models, and their information against differences."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from test_wide import cohort

import jmjax as jm
from jmjax.data import factored
from jmjax.data.design import freeze
from jmjax.infer import closed_form, likelihood
from jmjax.infer.chart import Chart
from jmjax.infer.search import Search
from jmjax.infer.start import Start
from jmjax.infer.turnbull import likelihood_to_maximise
from jmjax.integrate.accuracy import Accuracy
from jmjax.kernels import sparse
from jmjax.runtime.progress import Progress
from jmjax.spec.integration import Integration

MARKERS = {
    "y0": jm.Marker("y0 ~ t + born + (t | id)"),
    "y1": jm.Marker("y1 ~ t + (1 | id)"),
    "y2": jm.Marker("y2 ~ t * sex + (t | id)"),
    "y3": jm.Marker("y3 ~ t + (t | id)"),
}
READS = "value(y0) * sex + slope(y0) + value(y1) + value(y2) + value(y3)"
DEATH = f"Surv(entry, stop, cause == 1) ~ born + {READS}"
MODELS = {
    "full": jm.JointModel(
        MARKERS | {"flag": jm.Marker("flag ~ t + (1 | id)", "bernoulli")},
        {"death": jm.Event(f"{DEATH} + value(flag) + dose", "weibull")},
        time="t",
    ),
    "factor": jm.JointModel(
        MARKERS,
        {
            "death": jm.Event(f"{DEATH} + (1 | id)", "exponential"),
            "exit": jm.Event(
                "Surv(entry, stop, cause == 2) ~ ranef(death) + ranef(y1)", "weibull", scale="aft"
            ),
        },
        time="t",
        covariance="factor",
        rank=2,
    ),
    "no events": jm.JointModel(MARKERS, time="t", covariance=[["y0", "y1", "y2"]]),
    "censored": jm.JointModel(
        MARKERS | {"y1": jm.Marker("y1 ~ t + (1 | id)", lower_limit=-0.5)},
        {"death": jm.Event("Surv(stop, dead) ~ value(y0) + value(y2)", "exponential")},
        time="t",
    ),
}


def tables():
    """With gaps in a marker, late entry, a covariate far from zero and one that changes."""
    rng, (visits, subjects) = np.random.default_rng(1), cohort(90)
    visits["y2"] = visits["y2"].where(rng.random(len(visits)) < 0.5)
    visits = visits.assign(flag=1 * (visits["y4"] > 0), dose=rng.normal(size=len(visits)))
    return visits, subjects.assign(
        born=rng.normal(1960, 5, 90),
        sex=rng.choice(["f", "m"], 90),
        cause=subjects["dead"] * rng.choice([1, 1, 2], 90),
        entry=subjects["stop"] * (rng.random(90) < 0.2) / 2,
    )


@pytest.fixture
def as_wide(monkeypatch):
    """Calling it sends a small model the way of one with many markers."""

    def switch():
        monkeypatch.setattr(likelihood, "FEW_PARAMETERS", 0)
        monkeypatch.setattr(factored, "MANY_EFFECTS", 0)
        monkeypatch.setattr(closed_form.ClosedForm, "pays", lambda *_: True)
        monkeypatch.setattr(closed_form, "CACHED", 0)
        monkeypatch.setattr(sparse, "LARGE", 0)

    return switch


def objective_of(model):
    dataset = freeze(model.spec, *tables())
    among, weights = np.arange(5, 90), np.linspace(0.5, 2, 85)
    found = likelihood.Likelihood(dataset, Progress(False), among=among, weights=weights)
    start = Start.of(dataset)
    # The gradient of a fixed rule is exact, so its differences are a Hessian too.
    accuracy = Accuracy.first(found.kernel, Integration("gauss_hermite", 2))
    return Search(start, found, accuracy, Chart(start)).objective


@pytest.mark.parametrize("name", ["full", "factor"])
def test_the_closed_form_equals_differences_of_the_plain_gradient(name, as_wide):
    plain = objective_of(MODELS[name])
    x = np.random.default_rng(0).normal(0, 0.7, plain.likelihood.layout.size)
    if name == "censored":
        # The associations are zero, as where a lasso holds them.
        x[plain.likelihood.layout.coefficients_of("death")] = 0
    value, gradient = plain(x)
    expected = plain.information(x, range(len(x)))
    as_wide()
    wide = objective_of(MODELS[name])
    found = wide.closed_information(x)
    assert_allclose((found + found.T) / 2, (expected + expected.T) / 2, atol=1e-4)
    if name == "factor":
        assert wide.likelihood.form is not wide.likelihood.layout
        assert wide(x)[0] == pytest.approx(value, abs=1e-8)
        assert_allclose(wide(x)[1], gradient, atol=1e-8)


@pytest.mark.parametrize(
    "change",
    [
        {"markers": MARKERS | {"y1": jm.Marker("y1 ~ t + (1 | id)", serial="ar1")}},
        {"markers": MARKERS | {"y1": jm.Marker("y1 ~ value(y0) + (1 | id)")}},
        {"events": {"death": jm.Event(DEATH, "cox")}},
    ],
)
def test_models_that_it_does_not_cover_are_differenced(change, as_wide):
    as_wide()
    dataset = freeze(replace(MODELS["no events"].spec, covariance="full", **change), *tables())
    assert likelihood_to_maximise(dataset, Progress(False), False).closed_form is None
