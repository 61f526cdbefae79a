"""Real cohorts: agreement with R's JM, GLMMadaptive, lcmm and JMbayes2."""

import json

import numpy as np
import pandas as pd
import pytest

import jmjax as jm


def read_case(shared, name):
    case = json.loads((shared / "reference" / f"{name}.json").read_text())
    visits, subjects = (
        pd.read_csv(shared / "data" / case["data"][table]) for table in ("visits", "subjects")
    )
    if case["subset"]:
        visits = visits.merge(subjects, on="id").query(case["subset"])[visits.columns]
        subjects = subjects[subjects["id"].isin(visits["id"])]
    assert (len(subjects), len(visits)) == (case["n_subjects"], case["n_visits"])
    return case, visits, subjects


def check_agrees(shared, name):
    case, visits, subjects = read_case(shared, name)
    fit = jm.JointModel.from_dict(case["model"]).fit(visits, subjects)
    theirs = pd.DataFrame(case["parameters"]).set_index(["part", "term"])
    ours = fit.summary().set_index(["part", "term"])
    assert set(ours.index) == set(theirs.index)
    ours = ours.loc[theirs.index]
    np.testing.assert_allclose((ours["estimate"] - theirs["estimate"]) / theirs["std_error"], 0, atol=0.05)
    np.testing.assert_allclose(ours["std_error"], theirs["std_error"], rtol=0.03)
    assert fit.log_likelihood == pytest.approx(case["loglik"], abs=max(0.02, len(subjects) / 100_000) + 0.03)


@pytest.mark.parametrize(
    "name",
    [
        "pbc_weibull_value",
        "pbc_weibull_aft",
        "pbc_piecewise_slope",
        "pbc_glmm_binary",
        "paquid_latent_class",
    ],
)
def test_agrees_with_the_reference_fit(shared, name):
    check_agrees(shared, name)


@pytest.mark.quick
@pytest.mark.optimised
def test_pbc_matches_the_figures_of_jm(pbc):
    """From JM 1.5-2 at accurate settings, so that one comparison needs no outside files."""
    fit = jm.JointModel(
        {"bili": jm.Marker("log(bili) ~ year + (year | id)")},
        {"death": jm.Event("Surv(years, status == 'dead') ~ age + drug + value(bili)", baseline="weibull")},
        time="year",
    ).fit(*pbc)
    association = fit.summary().set_index("term").loc["value(bili)"]
    assert association["estimate"] == pytest.approx(1.3556, abs=0.05 * 0.1013)
    assert association["std_error"] == pytest.approx(0.1013, rel=0.03)
    assert fit.log_likelihood == pytest.approx(-1892.271, abs=0.05)
