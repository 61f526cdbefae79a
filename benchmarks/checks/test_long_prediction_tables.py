"""Longer checks on the cases of `tests/test_prediction_tables.py`."""

from test_prediction_tables import check_company, check_next_patient


def test_numbers_of_several_families_do_not_depend_on_company():
    check_company("families")


def test_the_next_patient_with_several_families_needs_no_compiling():
    check_next_patient("families")
