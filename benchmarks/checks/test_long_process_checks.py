"""Longer checks on the cases of `tests/test_process_checks.py`."""

import numpy as np
import pytest
from scipy import integrate
from test_process_checks import illness

__all__ = ["illness"]


def test_mean_risks_of_transitions_match_integration(illness):
    truth, _ = illness
    table = truth.treatment_effects(treatment="arm", values=[0, 1], times=3, level=None)
    z, weights = np.polynomial.hermite_e.hermegauss(30)

    def late(arm):
        level = 0.5 * arm + 0.8 * z
        onset, sudden, after = np.exp([-1.6 + level, -2.5 + 0.3 * level, -1.2 + 0.5 * level])

        def density(s):
            falls_ill = onset * 1.2 * s**0.2 * np.exp(-onset * s**1.2 - sudden * s)
            return -falls_ill * np.expm1(-after * (3 - s) ** 1.3) @ weights / weights.sum()

        return integrate.quad(density, 0, 3)[0]

    found = table.query("part == 'late' and measure == 'risk_difference'").set_index("effect")["estimate"]
    change = late(1) - late(0)
    risk = truth.mean_risk(at={"arm": 1}, times=3, level=None).set_index("event")["estimate"]
    assert risk["late"] == pytest.approx(late(1), abs=1e-3)
    assert found.to_dict() == pytest.approx({"total": change, "direct": 0, "mediated": change}, abs=1e-3)
