"""Large simulated cohorts against brute force, and against the fit that they came from."""

import pytest
from test_simulation import check_distribution

import jmjax as jm


def test_tables_come_back_in_the_users_columns_and_the_model_fits_them(pbc):
    visits, subjects = pbc[0].assign(liver=pbc[0]["hepato"].map({0: "normal", 1: "large"})), pbc[1]
    model = jm.JointModel(
        {
            "bili": jm.Marker("log(bili) ~ ns(year, 2) + (1 | id)"),
            "liver": jm.Marker("liver == 'large' ~ year + (1 | id)", "bernoulli"),
        },
        {
            "death": jm.Event("Surv(years, status == 'dead') ~ age + value(bili)"),
            "transplant": jm.Event("Surv(years, status == 'transplant') ~ age", "exponential"),
        },
        time="year",
    )
    fit = model.fit(visits, subjects)
    new_visits, new_subjects, _ = fit.simulate(subjects, visit_times=range(12), follow_up=12, n=1500, seed=0)
    assert list(new_subjects) == list(subjects) and new_subjects["id"].tolist() == list(range(1, 1501))
    assert set(new_subjects["status"]) == {"alive", "dead", "transplant"}
    assert list(new_visits) == ["id", "year", "bili", "liver"] and new_visits["bili"].min() > 0
    assert set(new_visits["liver"]) == {"normal", "large"}
    again, truth = model.fit(new_visits, new_subjects).summary(), fit.summary()
    # Each fit places its own knots.
    plain = ~again["term"].str.contains(r"\[\d+\]")
    assert (abs(again["estimate"] - truth["estimate"]) < 3.5 * again["std_error"])[plain].all()


@pytest.mark.parametrize("name", ["forms", "entry_after_origin", "changing_covariates"])
def test_more_cases_have_their_brute_force_distribution(name):
    check_distribution(name)
