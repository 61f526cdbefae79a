"""A large cohort starts from a pilot, which changes the way to the answer and not the answer."""

import cohorts
import numpy as np
import pytest

import jmjax as jm
from jmjax.data import pilot
from jmjax.data.design import freeze
from jmjax.infer.start import Start


@pytest.fixture
def small_pilot(monkeypatch):
    monkeypatch.setattr(pilot, "PILOT_SUBJECTS", 200)


def start_of(model, visits, subjects=None):
    return Start.of(freeze(jm.JointModel.from_dict(model).spec, visits, subjects))


def test_the_fit_is_that_from_all_subjects(monkeypatch):
    model, tables = jm.JointModel.from_dict(cohorts.straight_line_model()), cohorts.straight_lines(1500, 1)
    whole = model.fit(*tables)
    monkeypatch.setattr(pilot, "PILOT_SUBJECTS", 200)
    fit = model.fit(*tables)
    old, new = whole.summary(), fit.summary()
    np.testing.assert_allclose((new["estimate"] - old["estimate"]) / old["std_error"], 0, atol=0.005)
    np.testing.assert_allclose(new["std_error"], old["std_error"], rtol=0.005)
    assert fit.estimate.spreads["death", "x"] == pytest.approx(tables[1]["x"].std(), rel=1e-12)
    spreads = [each.estimate.spreads["death", "value(y)"] for each in (fit, whole)]
    assert spreads[0] == pytest.approx(spreads[1], rel=0.005)


def test_its_steps_are_those_of_the_whole_cohort(monkeypatch):
    model, tables = cohorts.straight_line_model(), cohorts.straight_lines(4000, 2)
    whole = start_of(model, *tables)
    monkeypatch.setattr(pilot, "PILOT_SUBJECTS", 400)
    starts = whole, start_of(model, *tables)
    assert 330 < len(starts[1].chosen) < 470
    steps = (np.linalg.norm(s.scale(s.dataset.design.layout, s.point), axis=1) for s in starts)
    np.testing.assert_allclose(*steps, rtol=0.2)


def test_it_has_the_rare_kinds_whatever_the_ids_and_order(small_pilot):
    visits, subjects = cohorts.straight_lines(4000, 3)
    subjects["site"] = np.where(subjects["id"] < 3, "a", np.where(subjects["id"] % 2, "b", "c"))
    subjects["dead"] *= subjects["dead"].cumsum() <= 8
    model = cohorts.straight_line_model(marker="y ~ t + site + (t | id)")
    start = start_of(model, visits, subjects)
    assert len(start.chosen) < 300
    assert {0, 1, 2, *np.flatnonzero(subjects["dead"])} <= set(start.chosen)
    assert start.weights.sum() == pytest.approx(4000, rel=0.2)

    renamed = (
        t.assign(id=t["id"].map("p{}".format)).sample(frac=1, random_state=0) for t in (visits, subjects)
    )
    other = start_of(model, *renamed)
    assert list(other.pilot.cohort.ids) == [f"p{k}" for k in start.pilot.cohort.ids]
    np.testing.assert_allclose(other.point, start.point, rtol=1e-10)


def test_subjects_with_equal_data_are_drawn_one_by_one(small_pilot):
    visits = cohorts.sparse_binary(4000, 0)
    start = start_of(cohorts.sparse_binary_model(), visits.assign(t=visits.groupby("id").cumcount()))
    assert 150 < len(start.chosen) < 250


def test_it_grows_until_it_tells_the_columns_apart(small_pilot):
    visits, subjects = cohorts.straight_lines(4000, 4)
    model = cohorts.straight_line_model(marker="y ~ t + x + z + (t | id)")
    start = start_of(model, visits, subjects.assign(z=subjects["x"] + (subjects["id"] == 7)))
    assert 7 in start.chosen
    with pytest.raises(jm.DataError, match="z is collinear with x"):
        start_of(model, visits, subjects.assign(z=2 * subjects["x"]))
