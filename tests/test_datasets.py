from importlib.resources import files

import pytest

from jmjax import datasets

pytestmark = pytest.mark.quick


def test_pbc_is_the_published_cohort():
    visits, subjects = datasets.pbc()
    assert visits.shape == (1945, 14)
    assert list(subjects.columns) == ["id", "years", "status", "drug", "age", "sex"]
    assert subjects["status"].value_counts().to_dict() == {"alive": 143, "dead": 140, "transplant": 29}
    assert subjects["id"].is_unique
    assert set(visits["id"]) == set(subjects["id"])


def test_pbc_markers_are_numbers_with_their_gaps():
    visits, _ = datasets.pbc()
    assert all(dtype.kind in "if" for dtype in visits.dtypes)
    assert visits["bili"].notna().all()
    assert (visits.groupby("id")["chol"].count() == 0).sum() == 8


def test_changing_the_frames_does_not_change_the_next_call():
    visits, _ = datasets.pbc()
    visits["bili"] = 0.0
    assert datasets.pbc()[0].loc[0, "bili"] == 14.5


def test_the_credit_and_licence_travel_with_the_data():
    folder = files(datasets)
    assert "Murtaugh" in folder.joinpath("README.md").read_text(encoding="utf-8")
    assert "LIBRARY GENERAL PUBLIC LICENSE" in folder.joinpath("LGPL-2.txt").read_text(encoding="utf-8")
