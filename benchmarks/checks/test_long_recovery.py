"""Longer checks on the cases of `tests/test_recovery.py`."""

import pytest
from test_recovery import LATE_ENTRY, check_recovered, survivors


@pytest.mark.parametrize(("association", "seed"), [(1.5, 0), (1.5, 1), (2.5, 0)])
def test_delayed_entry_when_survival_cuts_the_random_effects_off_sharply(association, seed):
    """A coarse rule understates the chance of reaching entry, which rewards a climb away from the truth."""
    visits, subjects, truth = survivors(800, seed, association, intercept=0.0)
    fit = LATE_ENTRY.fit(visits, subjects, max_time=60)
    check_recovered(fit, truth)
