"""Mixtures of models: their weights, means and intervals."""

import cohorts
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.optimize import brentq
from scipy.special import softmax

import jmjax as jm
from jmjax.predict import mixture

pytestmark = pytest.mark.optimised(1)

ASKED = {"landmark": 2, "times": [3, 4]}


def model(marker="y", left=None):
    return jm.JointModel(
        {marker: jm.Marker(f"{left or marker} ~ t + (t | id)")},
        {"death": jm.Event(f"Surv(stop, dead) ~ x + value({marker})", "weibull")},
        time="t",
    )


def survival(hazard, event="death"):
    return jm.JointModel(events={event: jm.Event(f"Surv(stop, dead) ~ {hazard}", "weibull")}, time="t")


@pytest.fixture(scope="module")
def tables():
    """`w` is a noisier `y`, which is not measured after time 2."""
    visits, subjects = cohorts.straight_lines(400, 3)
    noise = np.random.default_rng(0).normal(0, 1, len(visits))
    return visits.assign(w=(visits["y"] + noise).where(visits["t"] < 2)), subjects.assign(
        z=subjects["x"] + noise[:400] / 4
    )


@pytest.fixture(scope="module")
def fits(tables):
    return {name: model(name).fit(*tables) for name in "yw"}


@pytest.fixture(scope="module")
def rivals(tables):
    return {name: survival(name).fit(*tables) for name in "xz"}


@pytest.mark.quick
def test_quantiles_are_the_mixtures():
    wanted = (0.025, 0.975)
    outline = mixture.outline(wanted)
    parts = stats.norm(np.array([[0], [1.5], [9]]), np.array([[1], [0.3], [2]]))
    for weights in ([1, 0, 0], [0.5, 0.5, 0], [0.2, 0.79, 0.01], [0.02, 0.5, 0.48]):
        ours = mixture.quantiles(parts.ppf(outline), np.array([[0, 1, 2]]), np.array([weights]), wanted)[0]
        exact = [brentq(lambda x, p=p, w=weights: w @ parts.cdf(x)[:, 0] - p, -9, 20) for p in wanted]
        np.testing.assert_allclose(ours, exact, atol=0.02)
    counts = stats.poisson(np.array([[2], [11]]))
    exact = np.searchsorted(counts.cdf(np.arange(40)).mean(0), wanted)
    assert (
        mixture.quantiles(counts.ppf(outline), np.array([[0, 1]]), np.full((1, 2), 0.5), wanted)[0].tolist()
        == exact.tolist()
    )


def test_risks_are_weighted_means_with_the_mixtures_interval(fits, tables):
    few = [table[table["id"] < 30] for table in tables]
    mixed = jm.average(fits, weights={"w": 1, "y": 3})
    assert mixed.weights == {"y": 0.75, "w": 0.25} and "0.750" in str(mixed)
    table, (y, w) = (
        mixed.predict_risk(*few, **ASKED),
        (fit.predict_risk(*few, **ASKED) for fit in fits.values()),
    )
    pd.testing.assert_frame_equal(table.iloc[:, :4], y.iloc[:, :4])
    np.testing.assert_allclose(table["risk"], 0.75 * y["risk"] + 0.25 * w["risk"])
    # Pooled, the models' evenly spaced quantiles are a sample from the mixture.
    levels, pooled = (np.arange(40) + 0.5) / 40, []
    for name, copies in (("y", 3), ("w", 1)):
        each = [fits[name].predict_risk(*few, **ASKED, level=level)[["lower", "upper"]] for level in levels]
        pooled += each * copies
    inner = mixed.predict_risk(*few, **ASKED, level=0.8)
    for bound, share in (("lower", 0.1), ("upper", 0.9)):
        np.testing.assert_allclose((np.hstack(pooled) < inner[[bound]].to_numpy()).mean(1), share, atol=0.01)
    assert mixed.predict_risk(*few, **ASKED, level=None)["lower"].isna().all()


def test_one_model_alone_is_itself(fits, tables):
    few = [table[table["id"] < 30].drop(columns="w", errors="ignore") for table in tables]
    for mixed in (jm.average(fits, weights=[1, 0]), jm.average(fits["y"], fits["y"])):
        for call in ("predict_risk", "predict_markers"):
            ours, own = (getattr(result, call)(*few, **ASKED) for result in (mixed, fits["y"]))
            pd.testing.assert_frame_equal(ours, own, atol=1e-9)


def test_markers_on_different_scales_need_transforming_back(fits, tables):
    mixed = jm.average(fits["y"], model(left="I(10 * y)").fit(*tables))
    few = [table[table["id"] < 30] for table in tables]
    with pytest.raises(jm.ModelError, match="different left sides"):
        mixed.predict_markers(*few, **ASKED)
    ours = mixed.predict_markers(*few, **ASKED, back_transform=True)
    np.testing.assert_allclose(
        ours["estimate"], fits["y"].predict_markers(*few, **ASKED)["estimate"], atol=1e-3
    )


def test_weights_by_criteria_and_by_stacking(rivals, tables):
    for criterion in ("aic", "bic"):
        expected = softmax([-getattr(fit, criterion) / 2 for fit in rivals.values()])
        np.testing.assert_allclose(list(jm.average(rivals, weights=criterion).weights.values()), expected)
    study = jm.cross_validate(
        {h: survival(h) for h in ("z", "x", "I(-x)")}, *tables, landmark=2, horizon=4, folds=2
    )
    assert jm.average(rivals, weights=study).weights == pytest.approx(study.stacking_weights("x", "z"))
    with pytest.raises(jm.ModelError, match="cross-validated model 'model 1'"):
        jm.average(*rivals.values(), weights=study)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ("aic", "cannot be compared"),
        ("stacking", "cross_validate"),
        ("equals", "Did you mean 'equal'"),
        ([1], "2 numbers"),
        ([2, -1], "none below 0"),
        ([0, 0], "not all 0"),
        ([1, np.nan], "2 numbers"),
        (None, "2 numbers"),
        ({"y": 1, "v": 1}, "exactly the models"),
    ],
)
def test_wrong_weights(fits, weights, message):
    with pytest.raises(jm.ModelError, match=message):
        jm.average(fits, weights=weights)


def test_wrong_members(rivals, tables):
    for arguments, options, message in (
        ([rivals["x"]], {}, "two or more"),
        ([rivals["x"], survival("x")], {}, "results of fit"),
        ([rivals], {"weight": [1, 1]}, "only option is weights="),
        ([rivals], {"weights": "loo"}, "for posteriors"),
        ([rivals["x"], survival("x", "other").fit(*tables)], {}, "same thing"),
    ):
        with pytest.raises(jm.ModelError, match=message):
            jm.average(*arguments, **options)
