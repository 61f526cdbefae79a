"""Workbooks and the files of SAS, Stata and SPSS give what the clean CSV file does."""

import datetime
import sys

import numpy as np
import pandas as pd
import pyreadstat
import pytest
import xlsxwriter
from pandas.testing import assert_frame_equal

import jmjax as jm
from jmjax.data.design import freeze
from jmjax.data.read import read_table

CLEAN = pd.DataFrame(
    {"id": [1, 1, 2], "year": [0, 0.5, 1.234], "alk": [1718, np.nan, 980], "sex": ["f", "f", "m"]}
)
ROWS = [["ID", " Year", "alk", "sex"], [1, 0, 1718, "f"], [1, 0.5, "NA", "f "], [2, 1.234, 980, "m"]]
WRITERS = {"dta": pyreadstat.write_dta, "sav": pyreadstat.write_sav, "xpt": pyreadstat.write_xport}


def read(path, name="visits"):
    return read_table(path, set(CLEAN), "id", name=name).reset_index(drop=True)


def workbook(folder, **sheets):
    with xlsxwriter.Workbook(path := folder / "trial.xlsx", {"default_date_format": "yyyy-mm-dd"}) as book:
        for title, rows in sheets.items():
            sheet = book.add_worksheet(title)
            for k, row in enumerate(rows):
                sheet.write_row(k, 1, row)
            if title == "hidden":
                sheet.hide()
    return path


def check(found):
    assert_frame_equal(found, CLEAN, check_dtype=False)


def test_a_sheet_is_found_under_its_title_and_among_others(tmp_path):
    untidy = [["Trial 12"], [], *ROWS[:2], [], *ROWS[2:]]
    check(read(workbook(tmp_path, notes=[["Read me"]], empty=[], data=untidy, hidden=ROWS[:2])))
    both = workbook(tmp_path, Subjects=ROWS[:2], Visits=ROWS)
    check(read(both))
    assert len(read(both, "subjects")) == 1
    with pytest.raises(jm.DataError, match=r"'Subjects' and 'Visits' both .* one 'stays'"):
        read(both, "stays")


@pytest.mark.parametrize(("cell", "message"), [("<0.1", "'<0.1' in row 4"), ("980", None)])
def test_a_number_column_with_text_never_becomes_categories(cell, message, tmp_path):
    path = workbook(tmp_path, data=[*ROWS[:3], [2, 1.234, cell, "m"]])
    if message is None:
        return check(read(path))
    with pytest.raises(jm.DataError, match=message):
        read(path)


def test_a_failed_formula_is_not_taken_for_a_missing_value(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        for k, row in enumerate(ROWS):
            sheet.write_row(k, 0, row)
        sheet.write_formula(2, 2, "=1/0", None, "#DIV/0!")
    with pytest.raises(jm.DataError, match="'#DIV/0!' in row 3"):
        read(tmp_path / "a.xlsx")


@pytest.mark.parametrize("ending", WRITERS)
def test_a_statistical_file_gives_the_clean_table(ending, tmp_path):
    WRITERS[ending](CLEAN.rename(columns=str.upper).assign(other=1), tmp_path / f"a.{ending}")
    check(read(tmp_path / f"a.{ending}"))


@pytest.mark.parametrize("ending", ["dta", "sav"])
def test_codes_give_way_to_their_labels_unless_only_some_have_one(ending, tmp_path):
    path, coded = tmp_path / f"a.{ending}", CLEAN.assign(sex=[2, 2, 1])
    WRITERS[ending](coded, path, variable_value_labels={"sex": {1: "m", 2: "f"}, "alk": {9: "lost"}})
    check(read(path))
    WRITERS[ending](coded, path, variable_value_labels={"alk": {980: "lost"}})
    with pytest.raises(jm.DataError, match="980 has the label 'lost' but 1718 has none"):
        read(path)


def test_values_declared_missing_are_empty(tmp_path):
    pyreadstat.write_sav(CLEAN.fillna(-9), tmp_path / "a.sav", missing_ranges={"alk": [-9]})
    check(read(tmp_path / "a.sav"))


def test_dates_are_refused_as_times(tmp_path):
    days = [datetime.date(2020, 1, k) for k in (1, 2, 3)]
    pyreadstat.write_dta(CLEAN.assign(year=days), tmp_path / "a.dta")
    sheet = workbook(tmp_path, data=[ROWS[0], *([1, day, 2 + k, "f"] for k, day in enumerate(days))])
    for path in (tmp_path / "a.dta", sheet):
        with pytest.raises(jm.DataError, match="dates"):
            jm.JointModel({"alk": jm.Marker("alk ~ year")}, time="year").fit(path)


def test_yes_and_no_are_one_and_zero_where_a_number_is_needed(pbc):
    model = jm.JointModel(
        {"hepato": jm.Marker("hepato ~ year", "bernoulli")},
        {"death": jm.Event("Surv(years, died) ~ 1")},
        time="year",
    )
    visits, subjects = pbc[0], pbc[1].assign(died=pbc[1]["status"] == "dead")
    worded = visits.assign(hepato=visits["hepato"].map({0: "No", 1: "Yes"}))
    plain = freeze(model.spec, visits, subjects)
    found = freeze(model.spec, worded, subjects.assign(died=np.where(subjects["died"], "yes", "no")))
    np.testing.assert_array_equal(found.markers[0].response, plain.markers[0].response)
    np.testing.assert_array_equal(*(own.follow_up.outcomes["death"].status for own in (found, plain)))


def test_without_the_extra_the_message_names_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with pytest.raises(jm.DataError, match=r"jmjax\[files\]"):
        read(workbook(tmp_path, data=ROWS))
