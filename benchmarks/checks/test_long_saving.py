"""Longer checks on the cases of `tests/test_saving.py`."""

import pytest
from test_saving import FILES, SLOW, check_saved


@pytest.mark.parametrize("name", SLOW)
def test_files_of_earlier_formats_give_their_effects_and_predictions(name):
    check_saved(FILES[name], on_subjects=True)
