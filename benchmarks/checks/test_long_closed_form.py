"""Standard errors in closed form, against differences and the full Hessian of a real fit."""

import pytest
import test_closed_form
from numpy.testing import assert_allclose
from test_closed_form import as_wide

import jmjax as jm
from jmjax.kernels import sparse

__all__ = ["as_wide"]


def test_seven_markers_have_the_standard_errors_of_the_full_hessian(pbc, as_wide, monkeypatch):
    """Their covariance is singular, and they are far from zero."""
    names = ["bili", "albumin", "alk_phos", "ast", "platelet", "protime", "chol"]
    reads = " + ".join(f"value({name})" for name in names)
    model = jm.JointModel(
        {name: jm.Marker(f"log({name}) + 20 ~ year + (year | id)") for name in names},
        {"death": jm.Event(f"Surv(years, status == 'dead') ~ age + {reads}", "weibull")},
        time="year",
    )
    expected = model.fit(*pbc).summary()
    as_wide()
    monkeypatch.setattr(sparse, "LARGE", 2**12)
    found = model.fit(*pbc).summary()
    assert (abs(found["estimate"] - expected["estimate"]) / expected["std_error"]).max() < 0.01
    assert_allclose(found["std_error"], expected["std_error"], rtol=0.001)


@pytest.mark.parametrize("name", ["no events", "censored"])
def test_more_closed_forms_equal_differences_of_the_plain_gradient(name, as_wide):
    test_closed_form.test_the_closed_form_equals_differences_of_the_plain_gradient(name, as_wide)
