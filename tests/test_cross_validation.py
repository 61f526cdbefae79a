"""Folds, out-of-fold risks and paired differences."""

import accuracy
import cohorts
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import jmjax as jm

WINDOW = {"landmark": 2, "horizon": 4}


def survival(hazard="x", **options):
    return jm.JointModel(events={"death": jm.Event(f"Surv(stop, dead) ~ {hazard}", "weibull")}, **options)


@pytest.fixture(scope="module")
def tables():
    return cohorts.straight_lines(400, 3)


@pytest.fixture(scope="module")
def models():
    return {"marker": jm.JointModel.from_dict(cohorts.straight_line_model()), "plain": survival(time="t")}


@pytest.fixture(scope="module")
def study(models, tables):
    return jm.cross_validate(models, *tables, **WINDOW, folds=3, seed=1)


def test_folds_split_subjects_and_balance_events(study, tables):
    dealt = tables[1].merge(study.folds, validate="one_to_one")
    counts = pd.crosstab(dealt["fold"], dealt["dead"])
    assert counts.index.tolist() == [1, 2, 3] and len(dealt) == 400
    assert (counts.max() - counts.min()).max() <= 1


def test_each_risk_is_from_a_fit_without_its_subject(study, models, tables):
    visits, subjects = tables
    left_out = study.folds.query("fold == 2")["id"]
    fit = models["marker"].fit(*(table[~table["id"].isin(left_out)] for table in tables))
    risks = study.risks().query("fold == 2").pivot(index="id", columns="model", values="risk")
    expected = fit.predict_risk(visits, subjects, landmark=2, times=4, level=None).set_index("id")["risk"]
    np.testing.assert_allclose(risks["marker"], expected[risks.index], atol=1e-5)
    known = (
        subjects.set_index("id").assign(y=visits.query("t <= 2").groupby("id")["y"].last()).query("stop > 2")
    )
    fitted, new = known.drop(risks.index), known.loc[risks.index]
    columns = ([table[["x", "y"]].to_numpy()] for table in (fitted, new))
    cox = accuracy.cox_risks(next(columns), *fitted[["stop", "dead"]].to_numpy().T, [4], next(columns))
    np.testing.assert_allclose(risks["landmark_cox"], cox[0], atol=1e-5)


def test_metrics_are_pooled_and_differences_paired(study, tables):
    risks = study.risks().pivot(index="id", columns="model", values="risk")
    time, cause = tables[1].set_index("id").loc[risks.index, ["stop", "dead"]].to_numpy().T
    summary = study.summary().set_index(["model", "metric"])
    for model in risks:
        expected = accuracy.metrics(time, cause, 2, [4], risks[[model]].to_numpy().T)
        del expected["integrated_brier"]
        assert summary.loc[model, "estimate"][list(expected)].to_dict() == pytest.approx(expected, abs=1e-9)

    def gap(count):
        marker, cox = (
            accuracy.brier(time, cause, count, 4, risks[m].to_numpy()) for m in ("marker", "landmark_cox")
        )
        return marker - cox

    differences = study.differences().set_index(["model", "against", "metric"]).sort_index()
    row, everyone = differences.loc["marker", "landmark_cox", "brier"], np.ones(len(time))
    rng = np.random.default_rng(0)
    resampled = np.std([gap(rng.exponential(size=len(time))) for _ in range(1000)])
    assert row["estimate"] == pytest.approx(gap(everyone))
    assert (row["upper"] - row["lower"]) / 2 == pytest.approx(2 * resampled, rel=0.08)
    assert differences.loc[("marker", "plain", "auc"), "lower"] > 0
    assert set(study.roc()["model"]) == set(study.calibration()["model"]) == set(risks)
    assert "marker - plain" in str(study) and f"{summary.loc[('plain', 'auc'), 'estimate']:.3f}" in str(study)


def test_stacking_minimises_the_brier_score(study, tables):
    risks = study.risks().pivot(index="id", columns="model", values="risk")
    time, cause = tables[1].set_index("id").loc[risks.index, ["stop", "dead"]].to_numpy().T
    weights, case = accuracy.weigh(time, cause, np.ones(len(time)), 4)
    shares = np.linspace(0, 1, 1001)
    losses = (np.c_[shares, 1 - shares] @ risks[["marker", "plain"]].to_numpy().T - case) ** 2 @ weights
    best = shares[losses.argmin()]
    assert study.stacking_weights() == pytest.approx({"marker": best, "plain": 1 - best}, abs=1e-3)


def test_folds_depend_on_the_seed_and_the_ids_alone(tables):
    def run(subjects, seed=1):
        return jm.cross_validate(survival(), subjects, **WINDOW, folds=3, seed=seed)

    subjects = tables[1]
    expected, mixed = run(subjects), subjects.sample(frac=1, random_state=0)
    assert set(expected.summary()["model"]) == {"joint", "landmark_cox"}
    text = mixed.astype({"id": str})
    for table in (
        mixed.set_index("id"),
        mixed.astype({"id": float}),
        text.astype({"id": "category"}),
        pa.table(text),
    ):
        pd.testing.assert_frame_equal(run(table).summary(), expected.summary(), atol=1e-4)
    assert (run(subjects, 2).folds["fold"] != expected.folds["fold"]).mean() > 0.5


def test_a_single_polars_table(study, models, tables):
    single = pytest.importorskip("polars").from_pandas(
        tables[0].merge(tables[1]).sample(frac=1, random_state=0)
    )
    result = jm.cross_validate(models, single, **WINDOW, folds=3, seed=1)
    pd.testing.assert_frame_equal(result.summary(), study.summary(), atol=1e-4)


def test_a_rare_category_stays_in_every_fit(tables):
    subjects = tables[1]
    dead, alive = (subjects.query(f"dead == {k} and stop > 3")["id"].tolist() for k in (1, 0))
    site = subjects["id"].map(
        {dead[0]: "alone", dead[1]: "one event"} | dict.fromkeys(alive[:9], "one event")
    )
    result = jm.cross_validate(
        survival("site"), subjects.assign(site=site.fillna("usual")), **WINDOW, folds=3
    )
    assert result.folds.query("fold == 0")["id"].tolist() == dead[:2]
    assert set(result.summary()["n_at_risk"]) == {(subjects["stop"] > 2).sum() - 2}
    assert "rare category of site" in str(result)


def test_models_are_scored_on_the_subjects_that_all_keep(tables):
    subjects = tables[1].assign(z=lambda table: table["x"].where(table["id"] >= 50) ** 2)
    result = jm.cross_validate([survival(), survival("z", missing="drop")], subjects, **WINDOW, folds=2)
    assert set(result.summary()["n_at_risk"]) == {len(subjects.query("id >= 50 and stop > 2"))}
    assert "50 of the subjects" in result.notes[0]


def test_a_failed_fold_is_raised_with_the_rest(study, tables):
    subjects = tables[1].merge(study.folds)
    # Without the third fold, z is twice x.
    subjects["z"] = subjects["x"] * np.where(subjects["fold"] == 3, -1, 2)
    with pytest.raises(jm.FitError, match=r"1 of 6 fits failed. 'b' failed in fold 3.*collinear") as caught:
        jm.cross_validate({"a": survival(), "b": survival("x + z")}, subjects, **WINDOW, folds=3, seed=1)
    partial = caught.value.partial
    assert set(partial.risks()["fold"]) == {1, 2} and "failed in fold 3" in str(partial)
    with pytest.raises(jm.FitError, match="2 of 2 fits failed") as caught:
        jm.cross_validate(survival(), subjects, **WINDOW, folds=2, max_time=1e-9)
    assert caught.value.partial.summary()["estimate"].isna().all() and "failed in fold 2" in str(
        caught.value.partial
    )


@pytest.mark.parametrize(
    ("given", "arguments", "message"),
    [
        (survival(), {"folds": 1}, "folds must be"),
        (survival(), {"folds": 401}, "from 2 to 400"),
        (survival(), {"seed": 0.5}, "seed must be"),
        (survival(), {"fold": 3}, "Did you mean 'folds'"),
        (survival(), {"draws": 100}, "'draws'"),
        (survival(), {"method": "nuts"}, "Unknown method"),
        (survival(), {"integration": "best"}, "best"),
        ({}, {}, "takes a JointModel"),
        ({"landmark_cox": survival()}, {}, "comparator's name"),
        (jm.JointModel({"y": jm.Marker("y ~ t")}, time="t"), {}, "no events"),
        (
            [survival(), jm.JointModel(events={"death": jm.Event("Surv(stop, dead == 0) ~ x")})],
            {},
            "same thing",
        ),
    ],
)
def test_refusals(tables, given, arguments, message):
    with pytest.raises(jm.ModelError, match=message):
        jm.cross_validate(given, *tables, **WINDOW, **arguments)
