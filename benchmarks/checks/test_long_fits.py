"""Fits against finer rules, resampling and other software, where that takes too long for the tests."""

import cohorts
import jax
import numpy as np
import pytest
from test_recovery import check_recovered
from test_reference import check_agrees
from test_survival import CLUSTERED, FLARE_TERMS, fit_flares

import jmjax as jm


def test_the_bootstrap_draws_subjects_with_all_their_rows():
    """Its Monte Carlo error is 5%."""
    table = fit_flares(bootstrap=200, seed=0).summary().set_index(["part", "term"])
    np.testing.assert_allclose(table.loc[FLARE_TERMS, "std_error"], CLUSTERED, rtol=0.15)


def test_six_count_markers_by_sobol_points():
    rng, count, names = np.random.default_rng(6), 250, [f"count{k}" for k in range(6)]
    effects = cohorts.draw_effects(rng, count, [0.6] * 6, 0.4)
    times = cohorts.draw_schedule(rng, count, 4, 3)
    markers = {name: rng.poisson(np.exp(3 + 0.2 * times + b)) for name, b in zip(names, effects, strict=True)}
    death = cohorts.draw_event_times(rng, lambda t: -4.7 + 1.0 * (3 + 0.2 * t + effects[0]), 3)
    model = jm.JointModel(
        {name: jm.Marker(f"{name} ~ t + (1 | id)", family="poisson") for name in names},
        {"death": jm.Event("Surv(stop, dead) ~ value(count0)", baseline="exponential")},
        time="t",
    )
    tables = cohorts.tables(times, markers, death, 3.0)
    fit = model.fit(*tables)
    assert "Sobol" in str(fit)
    # Counts this large leave each posterior nearly normal, so that five nodes a dimension are enough.
    with jax.enable_x64(True):
        by_quadrature = jax.jit(model.bind(*tables, integration=5).log_likelihood)(fit.parameters)
    assert fit.log_likelihood == pytest.approx(float(by_quadrature), abs=0.02)
    truth = {name: {"Intercept": 3, "t": 0.2} for name in names}
    truth["death"] = {"Intercept": -4.7, "value(count0)": 1.0}
    truth["ranef"] = {term: 0.6 if term.startswith("sd") else 0.4 for term in fit.parameters["ranef"]}
    check_recovered(fit, truth, clearly_not_zero=list(truth))


def test_refinement_keeps_its_promise_in_three_dimensions(pbc):
    model = jm.JointModel(
        {"bili": jm.Marker("log(bili) ~ ns(year, 2) + (ns(year, 2) | id)")},
        {
            "death": jm.Event(
                "Surv(years, status == 'dead') ~ value(bili) + slope(bili)", baseline="weibull"
            ),
            "transplant": jm.Event(
                "Surv(years, status == 'transplant') ~ value(bili)", baseline="exponential"
            ),
        },
        time="year",
    )
    refined, fine = model.fit(*pbc), model.fit(*pbc, integration=11)
    ours, exact = refined.summary(), fine.summary()
    np.testing.assert_allclose((ours["estimate"] - exact["estimate"]) / exact["std_error"], 0, atol=0.05)
    np.testing.assert_allclose(ours["std_error"], exact["std_error"], rtol=0.03)
    assert refined.log_likelihood == pytest.approx(fine.log_likelihood, abs=0.02)


def test_nafld_agrees_with_the_reference_fit(shared):
    check_agrees(shared, "nafld_weibull_value")


def fit_to_death(markers, pbc):
    hazard = " + ".join(f"value({name})" for name in markers)
    death = jm.Event(f"Surv(years, status == 'dead') ~ age + drug + {hazard}")
    return jm.JointModel(markers, {"death": death}, time="year").fit(*pbc)


def check_converged(fit):
    table = fit.summary().set_index(["part", "term"])
    assert not fit.boundary
    assert np.isfinite(table[["estimate", "std_error", "lower", "upper"]]).all(axis=None)
    assert (table["std_error"] > 0).all()
    assert table.loc[("death", "value(bili)"), "lower"] > 0.5
    assert table.loc[("death", "value(albumin)"), "upper"] < 0


def test_seven_pbc_markers_converge_from_default_starts(pbc):
    logged = ["bili", "alk_phos", "ast", "platelet", "protime", "chol"]
    responses = {name: f"log({name})" for name in logged} | {"albumin": "albumin"}
    fit = fit_to_death({name: jm.Marker(f"{y} ~ year + (year | id)") for name, y in responses.items()}, pbc)
    check_converged(fit)
    assert "singular" in str(fit)


def test_three_pbc_markers_of_mixed_type_converge_from_default_starts(pbc):
    markers = {
        "bili": jm.Marker("log(bili) ~ year + (year | id)"),
        "albumin": jm.Marker("albumin ~ year + (year | id)"),
        "hepato": jm.Marker("hepato ~ year + (1 | id)", family="bernoulli"),
    }
    check_converged(fit_to_death(markers, pbc))
