"""Longer checks on the cases of `tests/test_lesions.py`."""

import lesions
import numpy as np
import pandas as pd
import pytest
from fixed import Fixed
from lesions import BASELINE, RANEF
from numpy.testing import assert_allclose
from test_lesions import LINEAR, few, joint, linear, truth

import jmjax as jm

__all__ = ["few"]


def test_a_saved_fit_has_the_likelihood_and_the_effects_of_brute_force(tmp_path):
    plan, subjects = lesions.schedule([1, 2, 2] * 10, late=(2,)), pd.DataFrame({"entry": [0.0] * 30})
    visits, subjects, _ = joint().simulate(truth(), subjects, visit_times=plan, follow_up=5, seed=2)
    joint().fit(visits, subjects).save(tmp_path / "fit.jmjax")
    fit = jm.load(tmp_path / "fit.jmjax")
    at = fit.parameters
    summed, averaged = (at["death"][term] for term in LINEAR)
    own, level, slope, correlation = (at["ranef"][term] for term in RANEF)
    covariance = np.outer([level, slope], [level, slope]) * [[1, correlation], [correlation, 1]]

    def term(values):
        shift = at["death"]["Intercept"] - BASELINE
        return shift + summed * np.nansum(values, 1) + averaged * np.nanmean(values, 1)

    with pytest.MonkeyPatch.context() as patch:
        given = {"SIZE": at["size"], "SIGMA": at["size"]["sigma"], "SUBJECT": np.diag([own**2, 0])}
        for name, value in (given | {"CLUSTER": covariance}).items():
            patch.setattr(lesions, name, value)
        exact = lesions.log_likelihoods(visits, subjects, term).sum()
        _, lines, seen, weights = lesions.weighted(
            visits[visits["id"] == 2], *subjects.loc[1, ["years", "dead"]], term
        )
    assert fit.log_likelihood == pytest.approx(exact, abs=0.02)
    effects = fit.cluster_effects(visits, subjects).query("id == 2").set_index("lesion").loc[seen["lesion"]]
    slopes = np.average(lines[..., 1], 0, weights) - at["size"]["year"]
    assert_allclose(effects["size:year|lesion"], slopes, atol=2e-3)
    more = lesions.schedule([3]).assign(size=1.0)
    with pytest.raises(jm.DataError, match="max_clusters=3"):
        fit.predict_risk(more, subjects[:1], landmark=0, times=1)


def test_predictions_are_those_of_brute_force_and_know_no_later_lesion(few):
    visits, subjects = few
    result = Fixed.at(joint(), truth(), *few)
    new = visits[visits["id"] == 2], subjects[subjects["id"] == 2]
    risks = result.predict_risk(*new, landmark=[0.5, 2], times=4, level=None)
    sizes = result.predict_markers(*new, landmark=[0.5, 2], times=4, level=None)
    for landmark, risk in zip(risks["landmark"], risks["risk"], strict=True):
        _, lines, seen, weights = lesions.weighted(new[0].query("year <= @landmark"), landmark, 0, linear)
        survival = np.exp(-lesions.accrued(lines, seen, landmark, 4, linear))
        assert risk == pytest.approx(1 - np.average(survival, weights=weights), abs=2e-3)
        exact = dict(zip(seen["lesion"], np.average(lines @ [1, 4], 0, weights), strict=True))
        found = sizes[sizes["landmark"] == landmark].set_index("lesion")["estimate"]
        assert found.to_dict() == pytest.approx(exact, abs=0.01)
