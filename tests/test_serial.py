"""Serial processes and residual correlations, against dense normals and brute force."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jmjax as jm
from jmjax.kernels.structured import Correlations
from tests import correlated

KINDS = {"a": "iou", "b": "ar1", "c": None, "d": "brownian", "e": None}
MODEL = jm.JointModel(
    {
        "a": jm.Marker("a ~ t + x + (1 | id)", serial="iou", formulas={"sigma": "~ x"}),
        "b": jm.Marker("b ~ t", serial="ar1"),
        "c": jm.Marker("c ~ 1 + (t | id)"),
        "d": jm.Marker("d ~ t", serial="brownian"),
        "e": jm.Marker("e ~ 1 + (1 | id)"),
    },
    time="t",
    covariance=[["a", "e"]],
    residual_correlation=[["c", "a", "b"]],
)
TRUTH = {
    "a": {"Intercept": 1.0, "t": 0.2, "x": -0.5, "serial_sd": 0.8, "serial_range": 1.2},
    "a.sigma": {"Intercept": -1.0, "x": 0.3},
    "b": {"Intercept": -2.0, "t": 0.1, "sigma": 0.5, "serial_sd": 0.9, "serial_range": 2.0},
    "c": {"Intercept": 0.0, "sigma": 0.7},
    "d": {"Intercept": 3.0, "t": -0.3, "sigma": 0.3, "serial_sd": 0.6},
    "e": {"Intercept": 0.5, "sigma": 0.4},
    "residual": {"cor(a,b)": 0.5, "cor(a,c)": -0.4, "cor(b,c)": 0.2},
    "ranef": {
        "sd(a:Intercept)": 0.7,
        "sd(c:Intercept)": 1.0,
        "sd(c:t)": 0.3,
        "sd(e:Intercept)": 0.8,
        "cor(a:Intercept,e:Intercept)": 0.5,
        "cor(c:Intercept,c:t)": -0.3,
    },
}
KNOTS = [0.0, 1.5, 4.0]
SHARED_TRUTH = {
    "y": {"Intercept": 0.5, "t": 0.1, "sigma": 0.4, "serial_sd": 0.7, "serial_range": 2.0},
    "death": {"Intercept": -2.5, "shape": 1.2, "value(y)": 0.8},
    "ranef": {"sd(y:Intercept)": 0.6},
}


def people(count):
    return pd.DataFrame({"id": np.arange(count), "x": np.random.default_rng(0).normal(size=count)})


def joint(formula="Surv(stop, status) ~ value(y)", **options):
    events = {"death": jm.Event(formula, "weibull")}
    return jm.JointModel({"y": jm.Marker("y ~ t + (1 | id)", **options)}, events, time="t")


def assert_recovered(fit, truth):
    for row in fit.summary().itertuples():
        assert abs(row.estimate - truth[row.part][row.term]) < 3.5 * row.std_error, row


@pytest.fixture(scope="module")
def cohort():
    """With two visits at one time, empty values, and a subject who has none."""
    times = [0, 0.5, 1, 1, 2, 3.5, 4, 6]
    visits, subjects, _ = MODEL.simulate(TRUTH, people(120), visit_times=times, follow_up=7, seed=1)
    empty = np.random.default_rng(1).uniform(size=(len(visits), len(KINDS))) < 0.2
    visits[list(KINDS)] = visits[list(KINDS)].mask(empty)
    visits.loc[visits["id"] == 1, ["a", "c"]] = np.nan
    visits = visits[(visits["id"] != 0) & ((visits["id"] != 2) | (visits["t"] == 2))]
    return visits.drop(columns="x", errors="ignore").merge(subjects[["id", "x"]]), subjects


@pytest.fixture(scope="module")
def fit(cohort, tmp_path_factory):
    path = tmp_path_factory.mktemp("serial") / "fit.jmjax"
    MODEL.fit(*cohort).save(path)
    return jm.load(path)


def test_the_likelihood_is_a_dense_normal(fit, cohort):
    dense = sum(correlated.log_likelihood(KINDS, fit.parameters, own) for _, own in cohort[0].groupby("id"))
    assert fit.log_likelihood == pytest.approx(dense, abs=1e-5)


def test_simulated_errors_are_recovered_and_reported(fit):
    assert_recovered(fit, TRUTH)
    assert "AR(1) errors" in str(fit) and "cor(a,c)" in str(fit)


def test_residuals_and_predictions_condition_on_the_errors(fit, cohort):
    visits, subjects = (table[table["id"].between(1, 5)] for table in cohort)
    table = fit.marker_residuals(visits, subjects)
    for id, own in visits.groupby("id"):
        columns, dense = ["fitted", "standardised"], correlated.residuals(KINDS, fit.parameters, own)
        np.testing.assert_allclose(table[table["id"] == id][columns], dense[columns], atol=1e-5)

    times = [0.7, 2.0, 2.5, 5.0]
    found = fit.predict_markers(visits, subjects, landmark=2, times=times, measurement=True)
    for (id, name), own in found.groupby(["id", "marker"]):
        past = visits[(visits["id"] == id) & (visits["t"] <= 2)]
        mean, true, noise = correlated.predicted(KINDS, fit.parameters, past, name, times)
        np.testing.assert_allclose(own["estimate"], mean, atol=1e-5)
        # The intervals also hold the parameters' uncertainty.
        np.testing.assert_allclose(own["upper"] - own["lower"], 2 * 1.96 * np.sqrt(true + noise), rtol=0.12)


def test_a_process_begins_at_the_origin_of_a_model_with_no_events():
    model = jm.JointModel({"d": jm.Marker("d ~ 1", serial="brownian")}, time="t", origin=60)
    truth = {"d": {"Intercept": 3.0, "sigma": 0.3, "serial_sd": 0.6}}
    visits = model.simulate(truth, people(100), visit_times=[60, 61, 63], seed=1)[0].assign(x=0.0)
    fit = model.fit(visits)
    assert_recovered(fit, truth)
    moved = visits.assign(t=visits["t"] - 60).groupby("id")
    dense = sum(correlated.log_likelihood({"d": "brownian"}, fit.parameters, own) for _, own in moved)
    assert fit.log_likelihood == pytest.approx(dense, abs=1e-3)
    found = fit.predict_markers(visits[visits["id"] == 0], times=[62, 65], level=None)
    mean = correlated.predicted({"d": "brownian"}, fit.parameters, moved.get_group(0), "d", [2, 5])[0]
    np.testing.assert_allclose(found["estimate"], mean, atol=1e-4)
    assert np.isfinite(fit.predict_markers(subjects=people(1), times=62)["upper"]).all()


def test_a_shared_process_is_in_the_hazard():
    model, times = joint(serial="ar1", shared=True, grid=KNOTS), [0, 0.7, 1.5, 2.5, 4]
    visits, subjects, _ = model.simulate(SHARED_TRUTH, people(128), visit_times=times, follow_up=5, seed=2)
    fit = model.fit(visits, subjects)
    assert_recovered(fit, SHARED_TRUTH)
    each = [
        correlated.joint_log_likelihood(
            "ar1", KNOTS, fit.parameters, visits[visits["id"] == s["id"]], s, 2**11
        )
        for s in subjects.assign(x=0.0).to_dict("records")
    ]
    assert fit.log_likelihood == pytest.approx(sum(each), abs=0.02)
    assert "y:serial[3]" in fit.random_effects(visits, subjects)


def test_the_latent_process_of_a_count_is_not_in_the_hazard(tmp_path):
    model = joint(family="poisson", serial="brownian", grid=KNOTS)
    truth = SHARED_TRUTH | {"y": {"Intercept": 0.5, "t": 0.1, "serial_sd": 0.5}}
    times = [0, 0.7, 1.5, 2.5, 4]
    visits, subjects, _ = model.simulate(truth, people(100), visit_times=times, follow_up=5, seed=2)
    model.fit(visits, subjects).save(tmp_path / "fit.jmjax")
    fit = jm.load(tmp_path / "fit.jmjax")
    assert_recovered(fit, truth)
    assert "latent Brownian motion at 3 knots" in str(fit)
    each = [
        correlated.joint_log_likelihood(
            "brownian", KNOTS, fit.parameters, visits[visits["id"] == s["id"]], s, 2**14, shared=False
        )
        for s in subjects.assign(x=0.0).to_dict("records")
    ]
    assert fit.log_likelihood == pytest.approx(sum(each), abs=0.02)


def test_residual_correlations_have_an_lkj_prior():
    matrix, free = Correlations(4), np.array([0.3, -0.8, 0.1, 1.2, -0.4, 0.6])
    np.testing.assert_allclose(matrix.from_reported(matrix.to_reported(free)), free)
    slopes = [matrix.to_reported(free + d) - matrix.to_reported(free - d) for d in 1e-6 * np.eye(6)]
    assert matrix.log_jacobian(free) == pytest.approx(np.linalg.slogdet(np.divide(slopes, 2e-6))[1])
    assert matrix.log_determinant(free) == pytest.approx(np.linalg.slogdet(matrix.matrix(free))[1])
    for drawn in matrix.to_reported(matrix.draw(2.0, 4000, np.random.default_rng(0)).T):
        assert stats.kstest(drawn, stats.beta(3, 3, -1, 2).cdf).pvalue > 0.001


def test_default_priors_follow_the_units(cohort):
    markers = {
        "a": jm.Marker("a ~ t + (1 | id)", serial="iou"),
        "c": jm.Marker("c ~ t + (1 | id)", serial="brownian", shared=True),
    }
    model, (visits, subjects) = jm.JointModel(markers, time="t", residual_correlation=True), cohort
    years, days = (
        model.sample(own, subjects, prior_only=True, draws=500, seed=0).summary().set_index(["part", "term"])
        for own in (visits, visits.assign(t=365 * visits["t"], a=1000 * visits["a"]))
    )
    expected = {
        ("a", "serial_sd"): 1000 / 365**0.5,
        ("a", "serial_range"): 365,
        ("c", "serial_sd"): 365**-0.5,
    }
    for name, ratio in expected.items():
        assert days["upper"][name] / years["upper"][name] == pytest.approx(ratio)
    assert years["std_error"]["residual", "cor(a,c)"] == pytest.approx(0.2**0.5, rel=0.05)


def pair(family="gaussian", **options):
    return jm.JointModel({"a": jm.Marker("a ~ t"), "b": jm.Marker("b ~ t", family)}, time="t", **options)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: joint(serial="ar2"), "ar1"),
        (lambda: joint(shared=True), "needs a process"),
        (lambda: joint(serial="ar1", grid=5), "shared=True"),
        (lambda: joint(serial="ar1", shared=True, grid=1), "from 2 to"),
        (lambda: joint(family="poisson", grid=5), "Add serial="),
        (lambda: joint("Surv(stop, status) ~ slope(y)", serial="brownian", shared=True), "too rough"),
        (lambda: pair(residual_correlation=["a", "b"]), "groups of markers"),
        (lambda: pair("poisson", residual_correlation=True), "from 2 to"),
        (lambda: pair("poisson", residual_correlation=[["a", "b"]]), "is poisson"),
        (lambda: pair(residual_correlation=[["a", "b"], ["b", "a"]]), "twice"),
    ],
)
def test_wrong_models_are_refused(build, cause):
    with pytest.raises(jm.ModelError, match=cause):
        build()


def test_wrong_data_and_parameters_are_refused(cohort):
    visits, subjects = cohort
    with pytest.raises(jm.DataError, match="before its process begins"):
        MODEL.fit(visits.assign(t=visits["t"] - 1), subjects)
    with pytest.raises(jm.DataError, match="never in the same row"):
        MODEL.fit(visits.assign(b=visits["b"].where(visits["a"].isna())), subjects)
    with pytest.raises(jm.ModelError, match="correlated ones"):
        pair(residual_correlation=True).fit(visits, subjects, method="marker_only")
    impossible = TRUTH | {"residual": {"cor(a,b)": 0.9, "cor(a,c)": 0.9, "cor(b,c)": -0.9}}
    with pytest.raises(jm.ModelError, match="positive definite"):
        MODEL.simulate(impossible, people(5), visit_times=[0, 1], follow_up=2)
