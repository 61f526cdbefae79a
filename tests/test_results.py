"""What a fit reports, against the formulas it should follow and against brute force."""

import cohorts
import numpy as np
import oracle
import pandas as pd
import pytest
from scipy import stats

import jmjax as jm

LINES = jm.JointModel.from_dict(cohorts.straight_line_model())


@pytest.fixture(scope="module")
def cohort():
    visits, subjects = cohorts.straight_lines(60, 11)
    return visits[visits["id"] != 3], subjects


@pytest.fixture(scope="module")
def fit(cohort):
    return LINES.fit(*cohort)


@pytest.fixture(scope="module")
def pbc_fit():
    hazard = "age*sex + I(age > 50) + log(first(protime)) + value(bili) + slope(bili)"
    return jm.JointModel(
        {"bili": jm.Marker("log(bili) ~ year + (year | id)")},
        {"death": jm.Event(f"Surv(years, status == 'dead') ~ {hazard}", baseline="exponential")},
        time="year",
    ).fit(*jm.datasets.pbc())


@pytest.mark.quick
def test_summary_lists_each_parameter_once(fit):
    table = fit.summary()
    assert list(table.columns) == ["part", "term", "estimate", "std_error", "lower", "upper", "p_value"]
    assert table.groupby("part", sort=False)["term"].agg(list).to_dict() == {
        "y": ["Intercept", "t", "sigma"],
        "death": ["Intercept", "x", "value(y)", "shape"],
        "ranef": ["sd(y:Intercept)", "sd(y:t)", "cor(y:Intercept,y:t)"],
    }
    assert [fit.parameters[row.part][row.term] for row in table.itertuples()] == list(table["estimate"])


@pytest.mark.parametrize("level", [0.95, 0.5])
def test_intervals_are_wald_on_a_scale_without_limits(fit, level):
    table, z = fit.summary(level).set_index("term"), stats.norm.interval(level)

    def check(term, interval):
        estimate, error, *ends = table.loc[term, ["estimate", "std_error", "lower", "upper"]]
        np.testing.assert_allclose(ends, interval(estimate, error * np.array(z)))

    check("value(y)", lambda estimate, reach: estimate + reach)
    for term in ("sigma", "shape", "sd(y:t)"):
        check(term, lambda estimate, reach: estimate * np.exp(reach / estimate))
    check("cor(y:Intercept,y:t)", lambda r, reach: np.tanh(np.arctanh(r) + reach / (1 - r**2)))


def test_p_values_agree_with_the_intervals(fit):
    table = fit.summary().set_index("term")
    for term, null in {"x": 0, "shape": 1, "cor(y:Intercept,y:t)": 0}.items():
        just_touching = fit.summary(1 - table.loc[term, "p_value"]).set_index("term").loc[term]
        assert min(abs(just_touching[["lower", "upper"]] - null)) < 1e-8
    assert table.loc[["sigma", "sd(y:t)"], "p_value"].isna().all()


@pytest.mark.parametrize("level", [95, 0, 1, "0.95"])
def test_level_must_be_a_proportion(fit, level):
    with pytest.raises(jm.ModelError, match="level"):
        fit.summary(level)


def test_information_criteria_count_parameters_and_subjects(fit):
    assert fit.degrees_of_freedom == 10
    assert fit.aic == pytest.approx(-2 * fit.log_likelihood + 2 * 10)
    assert fit.bic == pytest.approx(-2 * fit.log_likelihood + np.log(60) * 10)


def test_covariance_is_labelled_like_the_summary(fit):
    table, covariance = fit.summary().set_index(["part", "term"]), fit.covariance()
    assert list(covariance.index) == list(covariance.columns) == list(table.index)
    np.testing.assert_allclose(np.diag(covariance), table["std_error"] ** 2)
    np.testing.assert_allclose(covariance, covariance.T)
    effects = fit.random_effects_covariance()
    assert list(effects.index) == ["y:Intercept", "y:t"]
    np.testing.assert_allclose(effects, oracle.straight_lines().covariance(fit.parameters))


def test_estimates_and_covariance_are_the_peak_and_curvature_of_the_brute_force_likelihood():
    visits, subjects = cohorts.straight_lines(25, 12)
    fit = LINES.fit(visits, subjects)
    table = fit.summary()
    centre, errors = table["estimate"].to_numpy(), table["std_error"].to_numpy()

    def log_likelihood(values):
        parameters = {part: {} for part in table["part"]}
        for part, term, value in zip(table["part"], table["term"], values, strict=True):
            parameters[part][term] = value
        return sum(
            s.log_likelihood(7) for s in oracle.straight_lines().subjects(parameters, visits, subjects)
        )

    # If the covariance is right, the likelihood is a unit normal's along any direction of its root.
    root = np.linalg.cholesky(fit.covariance())
    mixtures = np.linalg.qr(np.random.default_rng(0).standard_normal(root.shape))[0]
    peak, step = log_likelihood(centre), 0.02
    up, down = (
        np.array([log_likelihood(centre + s * d) for d in (root @ mixtures).T]) for s in (step, -step)
    )
    np.testing.assert_allclose((2 * peak - up - down) / step**2, 1, rtol=0.01)
    np.testing.assert_allclose(root @ mixtures @ (up - down) / (2 * step) / errors, 0, atol=0.05)
    assert fit.log_likelihood == pytest.approx(peak, abs=0.02)


def check_posterior_means(effects, truth, fit, visits, subjects):
    assert list(effects.columns) == ["id", *truth.effects]
    expected = [subject.posterior_mean(25) for subject in truth.subjects(fit.parameters, visits, subjects)]
    np.testing.assert_allclose(effects.set_index("id").loc[subjects["id"]], expected, atol=1e-3)


@pytest.mark.quick
def test_random_effects_are_posterior_means(fit, cohort):
    check_posterior_means(fit.random_effects(), oracle.straight_lines(), fit, *cohort)
    pd.testing.assert_frame_equal(fit.random_effects(*cohort), fit.random_effects())


@pytest.mark.parametrize("count", [1, 12])
def test_random_effects_of_new_subjects(fit, count):
    visits, subjects = (
        table.assign(id="new " + table["id"].astype(str)) for table in cohorts.straight_lines(count, 13)
    )
    subjects = subjects.assign(dead=0).iloc[::-1]
    check_posterior_means(
        fit.random_effects(visits, subjects), oracle.straight_lines(), fit, visits, subjects
    )


def test_random_effects_of_a_binary_marker_are_means_not_modes():
    visits = cohorts.sparse_binary(300, seed=0)
    fit = jm.JointModel.from_dict(cohorts.sparse_binary_model()).fit(visits)
    line = {"Intercept": lambda at: 1.0, "t": lambda at: at.t}
    truth = oracle.Model({"flag": oracle.Marker("flag", line, {"Intercept": line["Intercept"]}, "bernoulli")})
    check_posterior_means(fit.random_effects(), truth, fit, visits, pd.DataFrame({"id": range(20)}))


def test_hazard_ratios_per_unit_are_the_exponentiated_summary(pbc_fit):
    ratios = pbc_fit.hazard_ratios(level=0.9).set_index("term")
    table = pbc_fit.summary(0.9).query("part == 'death' and term != 'Intercept'").set_index("term")
    assert list(ratios.index) == list(table.index)
    assert (ratios["per"] == 1).all()
    np.testing.assert_allclose(
        ratios[["hazard_ratio", "lower", "upper"]], np.exp(table[["estimate", "lower", "upper"]])
    )
    np.testing.assert_allclose(ratios["p_value"], table["p_value"])


@pytest.mark.parametrize(
    ("per", "steps"),
    [
        (10, dict.fromkeys(["age", "age:sex[T.m]", "log(first(protime))", "value(bili)", "slope(bili)"], 10)),
        ("doubling", dict.fromkeys(["log(first(protime))", "value(bili)"], np.log(2))),
        ({"age": -5, "value(bili)": "doubling"}, {"age": -5, "value(bili)": np.log(2)}),
    ],
)
def test_hazard_ratios_per_other_steps(pbc_fit, per, steps):
    unit, ratios = (pbc_fit.hazard_ratios(each).set_index("term") for each in ("unit", per))
    step = np.array([steps.get(term, 1.0) for term in unit.index])
    np.testing.assert_allclose(ratios["per"], step)
    np.testing.assert_allclose(ratios["hazard_ratio"], unit["hazard_ratio"] ** step)
    np.testing.assert_allclose(
        ratios[["lower", "upper"]], np.sort(unit[["lower", "upper"]].pow(step, axis=0))
    )


def test_hazard_ratios_per_standard_deviation(pbc_fit, pbc):
    steps, subjects = pbc_fit.hazard_ratios("sd").set_index("term")["per"], pbc[1]
    assert steps["age"] == steps["age:sex[T.m]"] == pytest.approx(subjects["age"].std())
    assert steps["sex[T.m]"] == steps["I(age > 50)"] == 1
    assert steps["slope(bili)"] == pytest.approx(pbc_fit.parameters["ranef"]["sd(bili:year)"], rel=0.01)
    # Over subjects, a time at risk for each, and the random effects' own distribution.
    t = subjects["years"].to_numpy()[:, None] * np.linspace(0.005, 0.995, 100)
    (level, shared), (_, slope) = pbc_fit.random_effects_covariance().to_numpy()
    variance = np.mean(level + 2 * shared * t + slope * t**2) + np.var(pbc_fit.parameters["bili"]["year"] * t)
    assert steps["value(bili)"] == pytest.approx(variance**0.5, rel=0.02)


@pytest.mark.parametrize("per", ["SD", 0, float("nan"), {"ages": 10}, {"age": "decade"}])
def test_hazard_ratios_refuse_an_unknown_step(pbc_fit, per):
    with pytest.raises(jm.ModelError):
        pbc_fit.hazard_ratios(per)


def test_model_without_events_has_no_hazard_ratios():
    fit = jm.JointModel.from_dict(cohorts.sparse_binary_model()).fit(cohorts.sparse_binary(300, seed=0))
    assert fit.hazard_ratios("sd").empty
    assert "Hazard ratios" not in str(fit)


def test_report_gives_the_counts_the_tables_and_the_integration(pbc_fit):
    report = str(pbc_fit)
    for words in ("312 subjects", "1,945 measurements", "140 events", "Hazard ratios", "Gauss-Hermite"):
        assert words in report
    for figure in (pbc_fit.log_likelihood, pbc_fit.aic, pbc_fit.bic):
        assert f"{figure:.2f}" in report
    rows = [" ".join(line.split()) for line in report.splitlines()]
    for row in pbc_fit.summary().itertuples():
        assert any(line.startswith(f"{row.term} {row.estimate:.4f} {row.std_error:.4f}") for line in rows), (
            row
        )
    for row in pbc_fit.hazard_ratios().itertuples():
        assert any(line.startswith(f"death {row.term} {row.hazard_ratio:.4f}") for line in rows), row
    assert not any(words in report for words in ("nan", "NOT CONVERGED", "Nothing links", "unchecked"))


def test_report_says_when_the_rule_was_fixed(cohort):
    report = " ".join(str(LINES.fit(*cohort, integration={"time_nodes": 11})).split())
    assert "unchecked" in report
