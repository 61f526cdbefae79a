"""Accuracy metrics against their definitions, R's packages and simulated truth."""

import json
from dataclasses import replace

import accuracy
import cohorts
import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest

import jmjax as jm
from jmjax.comparators import cox, landmark
from jmjax.predict import calibration, discrimination, scores
from jmjax.predict.censoring import Window
from jmjax.predict.metric import reach

pytestmark = [pytest.mark.optimised, pytest.mark.filterwarnings("error::RuntimeWarning")]
TIMES = scores.grid(0, 3)
WINDOW = {"landmark": 2, "horizon": 4}


def competing(count, seed, ticks=None):
    """Two constant hazards, with the true risks at `TIMES`. `ticks` in a unit of time make ties."""
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=count), rng.integers(0, 2, count)
    own, total = 0.08 * np.exp(x), 0.08 * np.exp(x) + 0.05 * np.exp(0.5 * z)
    time, cause = rng.exponential(1 / total), np.where(rng.uniform(size=count) < own / total, 1, 2)
    censoring, risks = rng.uniform(0, 8, count), own / total * -np.expm1(-np.outer(TIMES, total))
    if ticks:
        time, censoring = np.ceil(np.array([time, censoring]) * ticks) / ticks
        risks = risks.round(2).clip(0.01)
    return Window(np.minimum(time, censoring), cause * (time <= censoring), 3.0), risks, np.c_[x, z]


def estimates(window, risks):
    return {name: metric.estimate for name, metric in scores.measure(window, TIMES, risks).items()}


def comparator(window, columns):
    everyone = np.ones(len(window), bool)
    return landmark.risks([columns, columns], window.time, window.cause, TIMES, everyone, everyone)


def of(table, model, event="death"):
    return table[(table["model"] == model) & (table["event"] == event)].set_index("metric")


@pytest.fixture(scope="module")
def lines():
    tables = cohorts.straight_lines(400, 3)
    return jm.JointModel.from_dict(cohorts.straight_line_model()).fit(*tables), *tables


@pytest.mark.quick
@pytest.mark.parametrize("ticks", [None, 2])
def test_metrics_and_influences_equal_their_definitions(ticks):
    window, risks, _ = competing(120, 0, ticks)
    ours = scores.measure(window, TIMES, risks)

    def plain(count=None):
        return pd.Series(accuracy.metrics(window.time, window.cause, 0, TIMES, risks, count))

    assert estimates(window, risks) == pytest.approx(plain().to_dict(), abs=1e-10)
    differenced = pd.DataFrame((plain(1 + step) - plain(1 - step)) / 2e-5 for step in np.eye(120)[:30] * 1e-5)
    for name in set(ours) - {"calibration_index"}:
        np.testing.assert_allclose(ours[name].influence[:30], differenced[name], atol=1e-8, err_msg=name)


def test_agrees_with_r():
    """riskRegression 2026.3.11's `Score`, and survival's `survfit` and `concordance(timewt="n/G2")`."""
    window, risks, _ = competing(300, 1)
    ours, seen = scores.measure(window, TIMES, risks), calibration.observed(window)
    alone = discrimination.concordance(replace(window, cause=window.cause % 2), risks[-1])
    for metric, estimate, std_error in (
        (ours["auc"], 0.7751356682, 0.03895098835),
        (ours["brier"], 0.1313013501, 0.01343032098),
        (seen, 0.1956679215, 0.0257345968),
        (alone, 0.76094727862, 0.03487995841),
    ):
        assert metric.estimate == pytest.approx(estimate, abs=1e-9)
        # Score divides by n - 1.
        assert metric.std_error == pytest.approx(std_error, rel=1 / 300)
    assert ours["scaled_brier"].estimate == pytest.approx(0.1657155087, abs=1e-9)


def test_agrees_with_jmbayes2_on_its_risks(shared, pbc):
    """Its figures come from other draws of the risks, and its AUC from 101 thresholds."""
    case = json.loads((shared / "reference" / "pbc_spline_value.json").read_text())["predictions"]["accuracy"]
    subjects = pbc[1].set_index("id").loc[case["risks"]["id"]]
    window = Window(subjects["years"].to_numpy(), (subjects["status"] == "dead").to_numpy(int), 5.0)
    risk = np.array(case["risks"]["risk"])
    theirs = {row["metric"]: row["estimate"] for row in case["metrics"] if row["weights"] == "IPCW"}
    assert discrimination.auc(window, risk).estimate == pytest.approx(theirs["auc"], abs=0.002)
    assert scores.brier(window, risk).estimate == pytest.approx(theirs["brier"], abs=2e-4)


@pytest.mark.quick
def test_weights_by_hand():
    """At time 2 the event comes first, so one of four is censored. Whoever ends at the horizon is known."""
    window = Window(np.array([1, 2, 2, 2.5, 3, 3]), np.array([2, 1, 0, 2, 0, 1]), 3.0)
    np.testing.assert_allclose(window.weights, [1, 1, 0, 4 / 3, 4 / 3, 4 / 3])
    assert window.case.tolist() == [False, True, False, False, False, True]


def test_what_the_data_cannot_tell_is_empty():
    window, risks, _ = competing(200, 2)

    def empty(window, risks):
        return {name for name, value in estimates(window, risks).items() if np.isnan(value)}

    eventless = replace(window, cause=window.cause * (window.cause > 1))
    assert set(scores.METRICS) - empty(eventless, risks) == {"brier", "integrated_brier", "observed_expected"}
    assert empty(replace(window, time=window.time / 10), risks) == set(scores.METRICS)
    # Rounding must not rank subjects.
    constant = 0.2 + 1e-16 * window.case * np.ones_like(risks)
    assert empty(window, constant) == {"calibration_slope"}
    flat = estimates(window, constant)
    assert (flat["auc"], flat["concordance"]) == pytest.approx((0.5, 0.5))
    assert flat["calibration_index"] == pytest.approx(abs(calibration.observed(window).estimate - 0.2))
    perfect = (risks + window.case) / 2
    assert empty(window, perfect) == {"calibration_slope", "calibration_index"}
    area = discrimination.auc(window, perfect[-1])
    assert area.estimate == pytest.approx(1) and np.isnan(area.interval(2)).all()
    assert np.isnan(reach(0.95, 1))


@pytest.mark.parametrize("seed", range(40))
def test_tiny_cohorts_stay_in_range(seed):
    window, _, columns = competing(2 + seed // 2, seed, ticks=1)
    risks = comparator(window, columns)
    assert ((risks >= 0) & (risks <= 1)).all() and (np.diff(risks, axis=0) >= 0).all()
    for metric in scores.measure(window, TIMES, risks).values():
        lower, upper = metric.interval(reach(0.95, window.rarer_outcome))
        assert np.isnan(lower) or metric.least <= lower <= metric.estimate + 1e-12 <= upper + 2e-12
        assert not upper > metric.most


def test_groups_show_aalen_johansen_and_keep_ties_together():
    window, risks, _ = competing(600, 3)
    predicted, seen, _, _, sizes = calibration.by_group(window, risks[-1], 0.95, 3)
    for k, own in enumerate(np.argsort(risks[-1]).reshape(3, -1)):
        expected = accuracy.aalen_johansen(window.time[own], window.cause[own], np.ones(200), 3)
        assert (predicted[k], seen[k], sizes[k]) == pytest.approx((risks[-1, own].mean(), expected, 200))
    uncensored, low = replace(window, cause=window.cause.clip(1)), np.arange(600) < 40
    _, _, lower, upper, sizes = calibration.by_group(uncensored, np.where(low, 0.1, 0.3), 0.9, 10)
    assert sizes.tolist() == [40, 560]
    wilson = binomtest(int(uncensored.case[low].sum()), 40).proportion_ci(0.9, "wilson")
    assert (lower[0], upper[0]) == pytest.approx(wilson)


@pytest.mark.parametrize("ticks", [None, 2])
def test_the_comparator_is_cause_specific_cox(ticks):
    window, _, columns = competing(300, 4, ticks)
    expected = accuracy.cox_risks([columns, columns], window.time, window.cause, TIMES)
    np.testing.assert_allclose(comparator(window, columns), expected, atol=1e-5)
    redundant = np.c_[columns * [1e6, 1e-6], columns.sum(1), np.full(300, 0.1), np.full(300, np.nan)]
    np.testing.assert_allclose(comparator(window, redundant), expected, atol=1e-5)
    separating = comparator(window, np.c_[columns, window.case, -window.time])[-1]
    assert separating[window.case].min() > separating[~window.case & ~window.lost].max()


def test_pooling_event_times_changes_little(monkeypatch):
    window, _, columns = competing(3000, 5)
    pooled = comparator(window, columns)
    monkeypatch.setattr(cox, "MAX_JUMPS", 3000)
    assert 0 < np.abs(pooled - comparator(window, columns)).max() < 2e-3


def test_score_is_the_metrics_of_predict_risk_and_of_the_last_value(lines):
    fit, visits, subjects = lines
    # Some have no value by the landmark, and one has two at the same time.
    visits = visits[(visits["id"] % 7 > 0) | (visits["t"] > 2)]
    visits = pd.concat([visits, pd.DataFrame({"id": 1, "t": 2.0, "y": [1.0, 4.0]})])
    table, times = fit.score(visits, subjects, **WINDOW), scores.grid(2, 4)
    assert " ".join(table) == "model event landmark horizon metric estimate lower upper n_at_risk n_events"
    at_risk = subjects[subjects["stop"] > 2].set_index("id")
    time, cause = at_risk["stop"].to_numpy(), at_risk["dead"].to_numpy()
    joint = fit.predict_risk(visits, subjects, landmark=2, times=times, level=None)
    last = (
        visits[visits["t"] <= 2].groupby(["id", "t"])["y"].mean().groupby("id").last().reindex(at_risk.index)
    )
    columns = np.c_[at_risk["x"], last.fillna(0), last.isna()]
    for model, risks, tolerance in (
        ("joint", joint.pivot(index="time", columns="id", values="risk")[at_risk.index].to_numpy(), 1e-9),
        ("landmark_cox", accuracy.cox_risks([columns], time, cause, times), 1e-5),
    ):
        expected = accuracy.metrics(time, cause, 2, times, risks)
        assert of(table, model)["estimate"].to_dict() == pytest.approx(expected, abs=tolerance)
    assert set(table["n_at_risk"]) == {len(time)} and set(table["n_events"]) == {cause[time <= 4].sum()}
    assert (table["lower"] < table["estimate"]).all() and (table["estimate"] < table["upper"]).all()


def test_only_the_window_and_those_at_risk_matter(lines):
    fit, visits, subjects = lines
    expected = fit.score(visits, subjects, **WINDOW)
    kept = subjects[subjects["stop"] > 2]
    kept = kept.assign(dead=kept["dead"] * (kept["stop"] <= 4), stop=kept["stop"].clip(upper=4))
    early = visits[visits["id"].isin(kept["id"]) & (visits["t"] <= 2)]
    pd.testing.assert_frame_equal(fit.score(early, kept, landmark=2, within=2), expected, rtol=1e-8)


def test_row_order_ids_and_kind_of_table_do_not_matter(lines):
    polars = pytest.importorskip("polars")
    fit, visits, subjects = lines
    mixed = [
        t.sample(frac=1, random_state=0).assign(id=lambda t: "p" + t["id"].astype(str)) for t in lines[1:]
    ]
    for call in (fit.score, fit.roc, fit.calibration):
        expected = call(visits, subjects, **WINDOW)
        for tables in (mixed, map(polars.from_pandas, mixed), [visits.merge(subjects)]):
            pd.testing.assert_frame_equal(call(*tables, **WINDOW), expected, rtol=1e-7)


def test_curves_agree_with_the_scores(lines):
    fit, *tables = lines
    table, roc = fit.score(*tables, **WINDOW), fit.roc(*tables, **WINDOW)
    groups, smooth = (
        fit.calibration(*tables, **WINDOW, groups=4),
        fit.calibration(*tables, **WINDOW, smooth=True),
    )
    assert list(roc)[4:] == ["threshold", "sensitivity", "specificity"]
    assert list(groups)[4:] == list(smooth)[4:] == ["predicted", "observed", "lower", "upper", "n"]
    for model in ("joint", "landmark_cox"):
        curve, line, own = roc[roc["model"] == model], smooth[smooth["model"] == model], of(table, model)
        area = np.trapezoid(curve["sensitivity"], 1 - curve["specificity"])
        assert area == pytest.approx(own.loc["auc", "estimate"], abs=1e-9)
        distance = (line["observed"] - line["predicted"]).abs().mean()
        assert distance == pytest.approx(own.loc["calibration_index", "estimate"], rel=0.05)
        assert groups.loc[groups["model"] == model, "n"].sum() == own.loc["auc", "n_at_risk"]


def test_several_windows_are_scored_as_each_alone(lines):
    fit, *tables = lines
    table = fit.score(*tables, landmark=[2, 4.5, 6], horizon=[4, 7])
    windows = table.groupby(["landmark", "horizon"])["estimate"].count()
    assert windows.to_dict() == {(2, 4): 16, (2, 7): 0, (4.5, 7): 0, (6, 7): 0}
    pd.testing.assert_frame_equal(table[:16], fit.score(*tables, **WINDOW), atol=1e-5)


@pytest.mark.parametrize(
    ("call", "arguments", "error", "message"),
    [
        ("score", {"horizon": 4}, jm.ModelError, "landmark= must be a number"),
        ("score", {"landmark": "stop", "horizon": 4}, jm.ModelError, "landmark= must be a number"),
        ("score", {"landmark": 2}, jm.ModelError, "either horizon="),
        ("score", {"landmark": 2, "horizon": 2}, jm.ModelError, "not after the landmark"),
        ("score", {"landmark": [1, 5], "horizon": 4}, jm.ModelError, "4 is not after the landmark 5"),
        ("score", {"landmark": 2, "horizon": np.nan}, jm.ModelError, "horizon= must be"),
        ("score", {"landmark": range(20), "within": range(1, 20)}, jm.ModelError, "over 100"),
        ("score", {"landmark": 2, "horizon": 9}, jm.DataError, "follow-up ends at 5"),
        ("score", {"landmark": 8, "horizon": 9}, jm.DataError, "Nobody is at risk"),
        ("score", WINDOW | {"level": 95}, jm.ModelError, "level"),
        ("roc", {"landmark": 2, "horizons": 4}, jm.ModelError, "Did you mean 'horizon'"),
        ("calibration", WINDOW | {"groups": 2.5}, jm.ModelError, "groups"),
        ("calibration", WINDOW | {"smooth": "yes"}, jm.ModelError, "smooth"),
    ],
)
def test_refusals(lines, call, arguments, error, message):
    fit, *tables = lines
    with pytest.raises(error, match=message):
        getattr(fit, call)(*tables, **arguments)


def test_scoring_needs_outcomes(lines):
    fit, visits, subjects = lines
    with pytest.raises(jm.DataError, match="'dead'"):
        fit.score(visits, subjects.drop(columns="dead"), **WINDOW)
    mixed = jm.JointModel({"y": jm.Marker("y ~ t + (t | id)")}, time="t").fit(visits)
    with pytest.raises(jm.ModelError, match="no events"):
        mixed.score(visits, **WINDOW)
