"""`jm.compare` on fits, against tests worked by hand."""

import cohorts
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jmjax as jm

VISITS, SUBJECTS = cohorts.straight_lines(120, 4)
VISITS["w"] = np.random.default_rng(0).lognormal(size=len(VISITS))
SUBJECTS["z"] = np.random.default_rng(1).standard_normal(len(SUBJECTS))


def mixed(formula, visits=VISITS, subjects=SUBJECTS, name="y", **arguments):
    return jm.JointModel({name: jm.Marker(formula)}, time="t", **arguments).fit(visits, subjects)


def survival(hazard, baseline="exponential", subjects=SUBJECTS):
    return jm.JointModel(events={"death": jm.Event(f"Surv(stop, dead) ~ {hazard}", baseline)}).fit(subjects)


def joint(hazard="x + value(y)", visits=VISITS, subjects=SUBJECTS, **options):
    return jm.JointModel.from_dict(cohorts.straight_line_model(hazard)).fit(visits, subjects, **options)


def last_row(*fits):
    return jm.compare(*fits).iloc[-1]


def test_two_rates_against_one_is_the_textbook_test():
    def log_likelihood(group):
        return group["dead"].sum() * (np.log(group["dead"].sum() / group["stop"].sum()) - 1)

    one, two = (
        log_likelihood(SUBJECTS),
        sum(log_likelihood(g) for _, g in SUBJECTS.groupby(SUBJECTS["z"] > 0)),
    )
    table = jm.compare(two=survival("I(z > 0)"), one=survival("1")).set_index("model")
    np.testing.assert_allclose(table["aic"], [4 - 2 * two, 2 - 2 * one], atol=1e-3)
    np.testing.assert_allclose(table["delta_aic"], table["aic"] - table["aic"].min())
    row = table.loc["two"]
    assert (row["against"], row["test_df"], row["note"]) == ("one", 1, "")
    assert row["statistic"] == pytest.approx(2 * (two - one), abs=1e-3)
    assert row["p_value"] == pytest.approx(stats.chi2.sf(2 * (two - one), 1), abs=2e-3)
    assert table.loc["one", "against"] == "" and np.isnan(table.loc["one", "p_value"])


def test_each_fit_is_tested_against_the_largest_inside_it():
    fits = [survival("1"), survival("x"), survival("z"), survival("x", "weibull"), survival("x", "piecewise")]
    table = jm.compare(fits)
    assert list(table["against"]) == ["", "model 1", "model 1", "model 2", "model 2"]
    assert list(table["test_df"][1:]) == [1, 1, 1, 5]


def test_a_penalised_baseline_is_integrated_out_and_agrees_with_wald():
    large = survival("x", "pspline")
    row, wald = last_row(survival("1", "pspline"), large), large.summary().set_index("term").loc["x"]
    assert row["test_df"] == 1 and "P-spline" in row["note"]
    assert row["statistic"] == pytest.approx((wald["estimate"] / wald["std_error"]) ** 2, rel=0.1)


def test_one_more_random_effect_is_tested_by_a_mixture():
    formulas = ["w ~ t", "w ~ t + (1 | id)", "w ~ t + (t | id)"]
    rng = np.random.default_rng(2)
    level, slope = rng.standard_normal((2, 120))[:, VISITS["id"]]
    visits = VISITS.assign(w=0.3 * level + 0.15 * slope * VISITS["t"] + rng.standard_normal(len(VISITS)))
    fits = [mixed(formula, visits) for formula in formulas]
    table = jm.compare(fits)
    first, second = 2 * np.diff(table["log_likelihood"])
    expected = [stats.chi2.sf(first, 1) / 2, stats.chi2.sf(second, [1, 2]).mean()]
    np.testing.assert_allclose(table["p_value"][1:], expected, rtol=1e-6)
    both = last_row(fits[0], fits[2])
    assert both["test_df"] == 3 and "conservative" in both["note"]
    correlation = last_row(mixed(formulas[2], visits, covariance="diagonal"), fits[2])
    assert (correlation["test_df"], correlation["note"]) == (1, "")


@pytest.mark.parametrize("integration", [None, 9])
def test_an_association_is_tested_against_separate_fits(integration):
    large = joint(integration=integration)
    row = last_row(joint("x", integration=integration), large)
    separate = mixed("y ~ t + (t | id)").log_likelihood + survival("x", "weibull").log_likelihood
    assert row["statistic"] == pytest.approx(2 * (large.log_likelihood - separate), abs=0.02)


def test_row_order_ids_and_names_do_not_matter():
    visits, subjects = (
        table.sample(frac=1, random_state=0).assign(id=lambda t: (500 - t["id"]).astype(str))
        for table in (VISITS, SUBJECTS)
    )
    table = jm.compare(mixed("y ~ t + (t | id)"), mixed("y ~ t + (t | id)", visits, subjects, name="other"))
    np.testing.assert_allclose(table["delta_aic"], 0, atol=1e-3)
    assert last_row(joint("x"), joint(visits=visits, subjects=subjects))["p_value"] < 0.01


def test_no_test_is_given_where_it_would_be_wrong():
    changed = SUBJECTS.assign(x=SUBJECTS["x"].to_numpy()[::-1])
    pairs = {
        "the tables differ in x": (survival("x", subjects=changed), survival("x + z")),
        "priors": (mixed("y ~ t"), mixed("y ~ t + (1 | id)", priors="default")),
        "": (survival("offset(z)"), survival("x")),
    }
    for note, pair in pairs.items():
        row = last_row(*pair)
        assert np.isnan(row["p_value"]) and note in row["note"]


def test_other_outcomes_are_refused():
    backwards = SUBJECTS.assign(id=SUBJECTS["id"].to_numpy()[::-1], stop=SUBJECTS["stop"] + 5)
    pairs = [
        ("outcomes differ in 'y'", mixed("w ~ t"), mixed("log(w) ~ t")),
        ("outcomes differ in 'y'", mixed("w ~ t"), mixed("y ~ t")),
        ("outcomes differ in 'y'", mixed("w ~ t"), mixed("w ~ t", VISITS[:-1])),
        ("outcomes differ in 'y'", mixed("w ~ t"), mixed("w ~ t", VISITS.assign(w=VISITS["w"].values[::-1]))),
        ("120 and 119 subjects", survival("x"), survival("x", subjects=SUBJECTS[1:])),
        (
            "outcomes differ in 'death'",
            survival("x"),
            survival("x", subjects=SUBJECTS.eval("stop = 2 * stop")),
        ),
        ("outcomes differ in 'y'", survival("x"), joint()),
        ("different subjects", joint(subjects=SUBJECTS.eval("stop = stop + 5")), joint(subjects=backwards)),
        ("different rules", joint(integration="laplace"), joint()),
    ]
    for cause, *pair in pairs:
        with pytest.raises(jm.ModelError, match=cause):
            jm.compare(*pair)


def test_only_two_or_more_converged_results_are_taken():
    fit = joint()
    with pytest.raises(jm.FitError) as caught:
        joint(integration=1, subjects=SUBJECTS.assign(x=1.0 * SUBJECTS["dead"]))
    for cause, results in {
        "'model 2' did not converge": [fit, caught.value.partial],
        "two or more": [fit],
        "anything else": [fit, pd.DataFrame()],
    }.items():
        with pytest.raises(jm.ModelError, match=cause):
            jm.compare(*results)
