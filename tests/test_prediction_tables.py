"""What a prediction reads from the tables, and what it must not."""

import functools

import cohorts
import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from cases import case_named
from fixed import Fixed

import jmjax as jm
from jmjax.runtime import compilation

pytestmark = pytest.mark.optimised(1)

BOUNDS = ["lower", "upper"]


@functools.cache
def fit():
    model = jm.JointModel(
        {"bili": jm.Marker("log(bili) ~ ns(year, 2) + sex + (year | id)")},
        {"death": jm.Event("Surv(years, status == 'dead') ~ scale(age) + drug + value(bili)")},
        time="year",
    )
    return model.fit(*jm.datasets.pbc())


@functools.cache
def awkward(name):
    case = case_named(name)
    with jax.enable_x64(True):
        return Fixed.at(case.model, case.parameters(), case.visits, case.subjects), case.visits, case.subjects


def only(tables, *ids):
    return [table[table["id"].isin(ids)] for table in tables]


def assert_same(found, expected):
    keys = list(found.columns[:4])
    tables = (table.sort_values(keys, ignore_index=True) for table in (found, expected))
    pd.testing.assert_frame_equal(*tables, rtol=0, atol=1e-8)


def test_the_table_has_a_row_for_each_subject_at_risk_and_each_time(pbc):
    visits, subjects = pbc
    table = fit().predict_risk(visits, subjects, landmark=3, times=[3, 5, 8])
    assert list(table) == ["id", "event", "landmark", "time", "risk", "lower", "upper"]
    dead = (subjects["status"] == "dead") & (subjects["years"] <= 3)
    assert table["id"].tolist() == subjects.loc[~dead, "id"].repeat(3).tolist()
    risks = table["risk"].to_numpy().reshape(-1, 3)
    assert (risks[:, 0] == 0).all() and (np.diff(risks) > 0).all() and (risks <= 1).all()
    assert (table["lower"] <= table["risk"]).all() and (table["risk"] <= table["upper"]).all()
    quick = fit().predict_risk(visits, subjects, landmark=3, times=[3, 5, 8], level=None)
    assert quick["risk"].equals(table["risk"]) and quick[BOUNDS].isna().all(axis=None)


@pytest.mark.parametrize("call", ["predict_risk", "predict_markers"])
def test_numbers_do_not_depend_on_company_or_order(pbc, call):
    """Alone, a subject could not give the knots, the centre of age or both sexes."""
    predict = functools.partial(getattr(fit(), call), within=[1, 4])
    everyone = predict(*pbc)
    for id in (2, 10, 32):
        assert_same(predict(*only(pbc, id)), everyone[everyone["id"] == id])
    assert_same(predict(*(table.sample(frac=1, random_state=0) for table in pbc)), everyone)
    assert_same(predict(pbc[0].merge(pbc[1])), everyone)
    assert_same(predict(*map(pl.from_pandas, pbc)), everyone)


def test_nor_do_they_in_richer_models():
    check_company("changing_covariates")


def check_company(name):
    result, *tables = awkward(name)
    everyone = result.predict_risk(*tables, landmark=1.9, times=3)
    for id in (1, 4, 5):
        assert_same(
            result.predict_risk(*only(tables, id), landmark=1.9, times=3), everyone[everyone["id"] == id]
        )


def test_other_times_barely_move_a_risk(pbc):
    alone = fit().predict_risk(*only(pbc, 2), landmark=3, times=8)
    among = fit().predict_risk(*only(pbc, 2), landmark=3, times=[9, 8, 3.3])
    np.testing.assert_allclose(among.iloc[1, 4:].astype(float), alone.iloc[0, 4:].astype(float), atol=1e-6)


def test_nothing_after_the_landmark_is_read():
    result, visits, subjects = awkward("changing_covariates")
    visits, subjects = only([visits, subjects], *subjects.query("entry < 1.5 < stop")["id"])
    later = visits["t"] > 1.5
    spoilt = visits.assign(**{name: visits[name].mask(later, 99.0) for name in ("y", "dose", "score")})
    for predict in (result.predict_risk, result.predict_markers):
        expected = predict(visits[~later], subjects[["id", "x"]], landmark=1.5, times=3)
        assert_same(predict(spoilt, subjects, landmark=1.5, times=3), expected)


def test_a_changing_covariate_is_not_borrowed_from_a_later_visit():
    result, _, subjects = awkward("changing_covariates")
    late = pd.DataFrame({"id": 5, "t": [2.0], "y": 0.0, "dose": 1.0, "score": 0.3})
    with pytest.raises(jm.DataError, match="'dose' is empty"):
        result.predict_risk(late, *only([subjects[["id", "x"]]], 5), landmark=1, times=3)


def test_each_form_of_landmark(pbc):
    visits, subjects = only(pbc, 2, 7, 21)
    predict = functools.partial(fit().predict_risk, visits, within=2)
    apart = pd.concat([predict(subjects, landmark=time) for time in (1, 4)])
    assert_same(predict(subjects, landmark=np.array([1, 4])), apart)
    chosen = predict(subjects.assign(today=[1, 4, 1]), landmark="today")
    assert_same(chosen, apart.merge(pd.DataFrame({"id": [2, 7, 21], "landmark": [1.0, 4.0, 1.0]})))
    every = predict(subjects, landmark="year")
    assert every["landmark"].tolist() == visits["year"].tolist()
    assert_same(predict(subjects), every.groupby("id").tail(1))
    assert (every["time"] == every["landmark"] + 2).all()
    passed = fit().predict_risk(visits, subjects, landmark=[1, 4], times=[2, 6])
    assert passed.query("id == 2")[["landmark", "time"]].to_numpy().tolist() == [[1, 2], [1, 6], [4, 6]]


def test_a_new_patient_needs_no_outcome_and_no_visit(pbc):
    patient = pd.DataFrame({"id": ["007"], "age": [50.0], "sex": ["f"], "drug": ["placebo"]})
    expected = fit().predict_risk(subjects=patient, times=5)
    assert expected[["id", "landmark"]].to_numpy().tolist() == [["007", 0.0]]
    unmeasured = pd.DataFrame({"id": ["007"], "year": [0.0], "bili": [np.nan]})
    unknown = patient.assign(years=np.nan, status=None)
    for visits in (pd.DataFrame(), pbc[0][:0], unmeasured):
        assert_same(fit().predict_risk(visits, unknown, times=5), expected)


def test_an_event_that_ends_nothing_is_history_once_it_has_happened():
    result, visits, subjects = awkward("entry_after_origin")
    tables = only([visits, subjects], 5)
    onset = tables[1]["onset"].item()
    table = result.predict_risk(*tables, landmark=[onset - 1e-9, onset], within=1).set_index("event")
    assert table.loc["illness", "landmark"] < onset
    before, after = table.loc["death", "risk"]
    assert abs(after - before) > 1e-4


def test_a_late_entrant_is_predicted_from_entry_on():
    result, visits, subjects = awkward("changing_covariates")
    table = result.predict_risk(visits, subjects, landmark=0.8, times=3, level=None)
    assert subjects["entry"].max() > 0.8
    assert (
        table["id"].tolist()
        == subjects.query("entry <= 0.8 and not (stop <= 0.8 and cause > 0)")["id"].tolist()
    )
    first = result.predict_risk(visits[visits["t"] == 0], subjects, within=1, level=None)
    assert first["landmark"].tolist() == subjects["entry"].tolist()


def test_the_next_patient_needs_no_compiling():
    check_next_patient("changing_covariates")


def check_next_patient(name):
    result, visits, subjects = awkward(name)

    def predict(count):
        rows = visits[visits["id"] == 5].ffill().bfill().sample(count, replace=True, random_state=0)
        rows = rows.assign(t=np.arange(count) * 0.15)
        for call in (result.predict_risk, result.predict_markers):
            call(rows, subjects[subjects["id"] == 5].drop(columns=["stop", "cause", "entry"]), within=1)

    predict(3)
    before = compilation._entry.cache_info().misses
    for count in (1, 2, 9, 25):
        predict(count)
    assert compilation._entry.cache_info().misses == before


@pytest.mark.parametrize(
    ("left", "undo"),
    [
        ("log(y + 5)", lambda m: np.exp(m) - 5),
        ("sqrt(5 + y) / 2", lambda m: (2 * m) ** 2 - 5),
        ("I(10 / (y + 5))", lambda m: 10 / m - 5),
        ("I(3 - y)", lambda m: 3 - m),
        ("y", lambda m: m),
    ],
)
def test_back_transform_undoes_the_left_side(left, undo):
    visits = cohorts.straight_lines(60, 0)[0]
    result = jm.JointModel({"y": jm.Marker(f"{left} ~ t + (1 | id)")}, time="t").fit(visits)
    plain, raw = (result.predict_markers(visits, times=[1, 2], back_transform=b) for b in (False, True))
    np.testing.assert_allclose(raw["estimate"], undo(plain["estimate"]))
    np.testing.assert_allclose(raw[BOUNDS], np.sort(undo(plain[BOUNDS].to_numpy())))


def test_back_transform_reads_a_scale_and_a_covariate():
    visits, subjects = cohorts.straight_lines(60, 0)
    subjects = subjects.assign(weight=2 + subjects["id"] % 3)
    result = jm.JointModel({"y": jm.Marker("scale(y / weight) ~ t + (1 | id)")}, time="t").fit(
        visits, subjects
    )
    plain, raw = (
        result.predict_markers(visits, subjects, times=[1, 2], back_transform=b) for b in (False, True)
    )
    ratio = visits["y"] / (2 + visits["id"] % 3)
    expected = (plain["estimate"] * ratio.std() + ratio.mean()) * (2 + plain["id"] % 3)
    np.testing.assert_allclose(raw["estimate"], expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either times="),
        ({"times": 5, "within": 2}, "either times="),
        ({"times": [2, 5], "landmark": 3}, "time 2 is before the landmark"),
        ({"times": 2}, "before the landmark"),
        ({"within": -1}, "before the landmark"),
        ({"times": 1825}, "Check the unit"),
        ({"times": "5"}, "must be a number"),
        ({"times": []}, "must be a number"),
        ({"times": [np.nan]}, "must be a number"),
        ({"times": range(20, 2000)}, "up to 1,000"),
        ({"times": 5, "landmark": -1}, "before the origin"),
        ({"times": 5, "landmark": "yaer"}, "Did you mean 'year'"),
        ({"times": 20, "landmark": pd.Series([3.0])}, "give the column's name"),
        ({"times": 20, "level": 95}, "level must be"),
        ({"times": 20, "draws": 3}, "draws must be"),
        ({"time": 20}, "Did you mean 'times'"),
    ],
)
def test_a_wrong_request_is_refused(pbc, options, message):
    with pytest.raises(jm.ModelError, match=message):
        fit().predict_risk(*only(pbc, 2), **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda v, s: (v, s.assign(drug="aspirin")), "unseen at fitting, 'aspirin'"),
        (lambda v, s: (v, s.assign(age=np.nan)), "'age' is empty"),
        (lambda v, s: (v, s.drop(columns="age")), "Unknown column 'age'"),
        (lambda v, s: (v, s.assign(status="Dead")), "Did you mean 'Dead'"),
        (lambda v, s: (v, s.assign(status="dead", years=1.0)), "terminal event by the landmark"),
        (lambda v, s: (v.assign(age=50 + v["year"]), s.drop(columns="age")), "fitted as constant"),
        (lambda v, s: (v.assign(year=v["year"].mask(v["year"] == 0)), s), "'year' is empty"),
        (lambda v, s: (v.assign(id=3), s), "not in subjects"),
    ],
)
def test_wrong_tables_are_refused(pbc, change, message):
    with pytest.raises(jm.DataError, match=message):
        fit().predict_risk(*change(*only(pbc, 2)), landmark=3, times=5)
