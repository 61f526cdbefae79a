"""The smallest models, answers on a boundary, and fits that must refuse to give an answer."""

import os
import subprocess
import sys

import cohorts
import jax
import numpy as np
import oracle
import pandas as pd
import pytest
from scipy.special import expit

import jmjax as jm

LINES = jm.JointModel.from_dict(cohorts.straight_line_model())
MIXED = jm.JointModel({"y": jm.Marker("y ~ t + (t | id)")}, time="t")
ONE_WAY = jm.JointModel({"y": jm.Marker("y ~ 1 + (1 | id)")}, time="t")
BINARY = jm.JointModel.from_dict(cohorts.sparse_binary_model())
SURVIVAL = jm.JointModel(events={"death": jm.Event("Surv(stop, dead) ~ arm", baseline="exponential")})


def by_term(fit):
    return fit.summary().set_index("term")


def balanced(y):
    """Visits at 0, 1, 2, ... from an array of (subject, visit)."""
    subject, t = np.indices(y.shape)
    return pd.DataFrame({"id": subject.ravel(), "t": t.ravel(), "y": y.ravel()})


def two_arms(seed=0):
    subjects = cohorts.straight_lines(200, seed)[1]
    return subjects.assign(arm=np.where(subjects["x"] > 0, "b", "a"))


@pytest.mark.quick
def test_one_way_layout_has_the_textbook_estimates():
    """Maximising over the random effects, instead of integrating, would shrink both variances."""
    rng, subjects, visits = np.random.default_rng(0), 40, 3
    y = 5 + rng.normal(0, 1, (subjects, 1)) + rng.normal(0, 1, (subjects, visits))
    table = by_term(ONE_WAY.fit(balanced(y)))
    noise = y.var(1, ddof=1).mean()
    expected = [y.mean(), noise**0.5, (y.mean(1).var() - noise / visits) ** 0.5]
    np.testing.assert_allclose(table["estimate"], expected, atol=1e-4)
    errors = [y.mean(1).std() / subjects**0.5, (noise / (2 * subjects * (visits - 1))) ** 0.5]
    np.testing.assert_allclose(table["std_error"].iloc[:2], errors, rtol=1e-3)


def test_exponential_rates_are_events_over_exposure():
    subjects = two_arms()
    fit = SURVIVAL.fit(subjects=subjects)
    events, exposure = subjects.groupby("arm")[["dead", "stop"]].sum().to_numpy().T
    log_rate = np.log(events / exposure)
    np.testing.assert_allclose(by_term(fit)["estimate"], [log_rate[0], log_rate[1] - log_rate[0]], atol=1e-4)
    np.testing.assert_allclose(by_term(fit)["std_error"], np.sqrt(np.cumsum(1 / events)), rtol=1e-3)
    assert fit.log_likelihood == pytest.approx(events @ (log_rate - 1), abs=1e-6)


def test_marker_without_random_effects_is_least_squares():
    visits = cohorts.straight_lines(60, 0)[0]
    fit = jm.JointModel({"y": jm.Marker("y ~ t")}, time="t").fit(visits)
    line = np.polynomial.Polynomial.fit(visits["t"], visits["y"], 1).convert()
    sigma = np.std(visits["y"] - line(visits["t"]))
    np.testing.assert_allclose(by_term(fit)["estimate"], [*line.coef, sigma], atol=1e-5)


def test_one_random_effect_and_no_covariates():
    rng, count = np.random.default_rng(1), 400
    (level,) = cohorts.draw_effects(rng, count, [1.0])
    times = cohorts.draw_schedule(rng, count, 3, 3)
    death = cohorts.draw_event_times(rng, lambda t: -1.5 + 0.8 * level + 0 * t, 3)
    tables = cohorts.tables(times, {"y": level + rng.normal(0, 0.7, times.shape)}, death, 3.0)
    model = jm.JointModel.from_dict(
        cohorts.straight_line_model("value(y)", "exponential", "y ~ 1 + (1 | id)")
    )
    table = model.fit(*tables).summary()
    assert (
        abs(table["estimate"] - [level.mean(), 0.7, -1.5, 0.8, level.std()]) < 3 * table["std_error"]
    ).all()
    assert (table["std_error"] < 0.15).all()


def test_unlinked_parts_are_the_separate_fits():
    visits, subjects = cohorts.straight_lines(200, 0)[0], two_arms()
    fit = jm.JointModel.from_dict(cohorts.straight_line_model("arm", "exponential")).fit(visits, subjects)
    separate = MIXED.fit(visits), SURVIVAL.fit(subjects=subjects)
    assert fit.log_likelihood == pytest.approx(sum(part.log_likelihood for part in separate), abs=1e-5)
    for part, terms in (separate[0].parameters | separate[1].parameters).items():
        assert fit.parameters[part] == pytest.approx(terms, abs=1e-4)
    assert "Nothing links" in str(fit)


def brute_force(fit, visits, subjects):
    people = oracle.straight_lines().subjects(fit.parameters, visits, subjects)
    return sum(subject.log_likelihood(21) for subject in people)


def test_one_visit_for_most_and_none_for_some():
    visits, subjects = cohorts.straight_lines(250, 2)
    visits = visits[((visits["t"] == 0) | (visits["id"] % 5 == 0)) & (visits["id"] % 10 != 1)]
    fit = LINES.fit(visits, subjects)
    association = by_term(fit).loc["value(y)"]
    assert 0 < association["lower"] < 0.6 < association["upper"]
    assert fit.log_likelihood == pytest.approx(brute_force(fit, visits, subjects), abs=0.02)


@pytest.mark.parametrize("seed", range(8))
def test_small_cohorts_reach_at_least_the_likelihood_of_the_truth(seed):
    visits, subjects = cohorts.straight_lines(30, seed, sds=(0.8, 0.1))
    truth = {
        "y": {"Intercept": 1, "t": 0.2, "sigma": 0.4},
        "death": {"Intercept": -2.2 - np.log(1.2), "shape": 1.2, "x": 0.4, "value(y)": 0.6},
        "ranef": {"sd(y:Intercept)": 0.8, "sd(y:t)": 0.1, "cor(y:Intercept,y:t)": 0.3},
    }
    at_truth = sum(s.log_likelihood(11) for s in oracle.straight_lines().subjects(truth, visits, subjects))
    fit = LINES.fit(visits, subjects)
    assert fit.log_likelihood > at_truth
    assert fit.log_likelihood == pytest.approx(brute_force(fit, visits, subjects), abs=0.02)
    table = fit.summary().set_index(["part", "term"])
    assert set(table.index[table["std_error"].isna()]) == set(fit.boundary)


def test_steeply_falling_weibull_hazard():
    """The time rule must cope with the pole at 0."""
    visits, subjects = cohorts.straight_lines(200, 3, log_baseline=lambda t: -2.5 - 0.7 * np.log(t))
    fit = LINES.fit(visits, subjects)
    assert fit.parameters["death"]["shape"] < 0.6
    assert fit.log_likelihood == pytest.approx(brute_force(fit, visits, subjects), abs=0.02)


def noise_without_trend(rng, subjects, visits):
    """Noise with no level or slope in any subject, which puts the optimum firmly on the boundary."""
    noise, t = rng.standard_normal((subjects, visits)), np.arange(visits) - (visits - 1) / 2
    return noise - noise.mean(1, keepdims=True) - np.outer(noise @ t, t) / (t @ t)


@pytest.mark.quick
def test_variance_of_zero_is_labelled():
    y = 3 + noise_without_trend(np.random.default_rng(0), 50, 4)
    fit = ONE_WAY.fit(balanced(y))
    assert fit.boundary == {("ranef", "sd(y:Intercept)"): "variance of zero"}
    table = by_term(fit)
    np.testing.assert_allclose(table["estimate"], [3, y.std(), 0], atol=1e-3)
    assert table.loc["Intercept", "std_error"] == pytest.approx(y.std() / y.size**0.5, rel=1e-3)
    assert table.loc["sd(y:Intercept)", ["std_error", "lower", "upper", "p_value"]].isna().all()
    assert "boundary: variance of zero" in str(fit)


@pytest.mark.parametrize("sign", [1, -1])
def test_correlation_of_one_is_labelled(sign):
    rng = np.random.default_rng(1)
    y = rng.normal(0, 2, (60, 1)) * (1 + sign * 0.15 * np.arange(5)) + noise_without_trend(rng, 60, 5)
    fit = MIXED.fit(balanced(y))
    assert fit.boundary == {("ranef", "cor(y:Intercept,y:t)"): "perfect correlation"}
    assert fit.parameters["ranef"]["cor(y:Intercept,y:t)"] == pytest.approx(sign, abs=1e-6)
    assert by_term(fit)["std_error"].notna().tolist() == [True] * 5 + [False]
    assert "singular" in str(fit)


def test_slope_variance_of_zero_leaves_the_random_intercept_fit():
    rng = np.random.default_rng(2)
    y = rng.normal(0, 2, (60, 1)) + noise_without_trend(rng, 60, 5)
    fit = MIXED.fit(balanced(y))
    assert set(fit.boundary) == {("ranef", "sd(y:t)"), ("ranef", "cor(y:Intercept,y:t)")}
    assert fit.log_likelihood == pytest.approx(ONE_WAY.fit(balanced(y)).log_likelihood, abs=1e-5)


def test_small_variance_is_not_taken_for_a_boundary():
    rng = np.random.default_rng(3)
    y = rng.standard_normal((200, 4))
    y -= y.mean(1, keepdims=True)
    means = rng.standard_normal(200)
    y += ((means - means.mean()) / means.std() * (y.var(1, ddof=1).mean() / 4 + 0.05**2) ** 0.5)[:, None]
    fit = ONE_WAY.fit(balanced(y))
    assert not fit.boundary
    assert fit.parameters["ranef"]["sd(y:Intercept)"] == pytest.approx(0.05, abs=1e-3)


def failure(model, *tables, **options):
    with pytest.raises(jm.FitError) as caught:
        model.fit(*tables, **options)
    error = caught.value
    assert isinstance(error.partial, jm.Fit)
    assert "NOT CONVERGED" in str(error.partial)
    assert np.isfinite(error.partial.summary()["estimate"]).all()
    assert all(term in str(error) for _, term in error.parameters)
    return error


@pytest.mark.quick
def test_category_with_no_events_is_refused():
    subjects = two_arms()
    subjects.loc[subjects["arm"] == "b", "dead"] = 0
    assert failure(SURVIVAL, None, subjects).parameters == [("death", "arm[T.b]")]


def test_rare_covariate_with_no_events_is_refused_in_a_joint_model():
    visits, subjects = cohorts.straight_lines(200, 0)
    subjects["x"] = subjects.index.isin(subjects.index[subjects["dead"] == 0][:3]) * 1.0
    assert failure(LINES, visits, subjects).parameters == [("death", "x")]


def test_separated_binary_marker_is_refused():
    visits = cohorts.sparse_binary(200, seed=0)
    assert ("flag", "t") in failure(BINARY, visits.assign(flag=(visits["t"] > 1) * 1)).parameters


def test_binary_marker_that_never_changes_within_a_subject_is_refused():
    visits = cohorts.sparse_binary(200, seed=0)
    assert ("ranef", "sd(flag:Intercept)") in failure(BINARY, visits.assign(flag=visits["id"] % 2)).parameters


def test_variances_that_one_visit_each_cannot_tell_apart_are_refused():
    error = failure(ONE_WAY, balanced(np.random.default_rng(0).standard_normal((100, 1))))
    assert set(error.parameters) == {("y", "sigma"), ("ranef", "sd(y:Intercept)")}


def test_variances_that_two_common_visits_cannot_tell_apart_are_refused():
    rng = np.random.default_rng(0)
    error = failure(MIXED, balanced(rng.standard_normal((100, 1)) + rng.standard_normal((100, 2))))
    assert ("y", "sigma") in error.parameters
    assert ("y", "t") not in error.parameters


@pytest.mark.parametrize("trend", [0.0, 0.3])
def test_marker_copied_to_each_visit_is_refused(trend):
    """Its likelihood has no maximum, though rounding error makes one."""
    visits = balanced(np.random.default_rng(0).standard_normal((50, 1)) + trend * np.arange(3))
    with pytest.raises(jm.DataError, match="no noise"):
        jm.JointModel({"y": jm.Marker("y ~ t + (1 | id)")}, time="t").fit(visits)


def test_marker_with_very_little_noise_is_fitted():
    rng = np.random.default_rng(0)
    y = rng.standard_normal((50, 1)) + rng.normal(0, 1e-5, (50, 3))
    sigma = ONE_WAY.fit(balanced(y)).parameters["y"]["sigma"]
    assert sigma == pytest.approx(y.var(1, ddof=1).mean() ** 0.5, rel=1e-3)


def test_binary_marker_with_no_variance_is_logistic_regression():
    # Within each subject the same responses in another order: less spread than chance alone gives.
    flags = np.random.default_rng(0).permuted(np.tile([0, 0, 1], (150, 1)), axis=1)
    visits = balanced(flags).rename(columns={"y": "flag"})
    fit = BINARY.fit(visits)
    assert set(fit.boundary) == {("ranef", "sd(flag:Intercept)")}
    residual = visits["flag"] - expit(by_term(fit)["estimate"].iloc[:2] @ np.vander(visits["t"], 2, True).T)
    np.testing.assert_allclose([residual.sum(), residual @ visits["t"]], 0, atol=0.02)


def test_spent_time_budget_gives_the_partial_fit():
    error = failure(LINES, *cohorts.straight_lines(100, 0), max_time=1e-9)
    assert "max_time" in str(error)
    assert error.partial.summary()["std_error"].isna().all()


@pytest.mark.quick
def test_resampled_cohort_does_not_compile_again(caplog):
    visits, subjects = cohorts.straight_lines(300, 0)
    first = LINES.fit(visits, subjects)
    drawn = subjects.sample(280, replace=True, random_state=0).assign(new=range(280))
    resampled = [table.assign(id=table["new"]) for table in (visits.merge(drawn[["id", "new"]]), drawn)]
    with jax.log_compiles():
        second = LINES.fit(*resampled)
        during_fit = [message for message in caplog.messages if "ompil" in message]
        jax.jit(lambda x: x + 1)(1.0)
    assert during_fit == []
    assert any("ompil" in message for message in caplog.messages), "a compilation would have been seen"
    assert second.log_likelihood != first.log_likelihood


SETTINGS_PROGRAM = """
import os, jax, numpy, pandas
before = dict(jax.config.values), dict(os.environ), numpy.geterr()
import jmjax as jm
subjects = pandas.DataFrame({"id": [1, 2, 3], "stop": [1.0, 2.0, 3.0], "dead": [1, 0, 1]})
model = jm.JointModel(events={"death": jm.Event("Surv(stop, dead) ~ 1", baseline="exponential")})
rate = numpy.exp(model.fit(subjects=subjects).parameters["death"]["Intercept"])
assert abs(rate - 1 / 3) < 1e-9
assert (dict(jax.config.values), dict(os.environ), numpy.geterr()) == before
assert jax.numpy.ones(1).dtype == "float32"
"""


@pytest.mark.quick
def test_importing_and_fitting_change_no_global_setting(tmp_path):
    environment = os.environ | {"JMJAX_CACHE_DIR": str(tmp_path), "JAX_ENABLE_X64": "0"}
    done = subprocess.run(
        [sys.executable, "-c", SETTINGS_PROGRAM], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert any(tmp_path.iterdir()), "the compiled kernel is kept for the next process"


@pytest.mark.parametrize("seed", range(6))
def test_intercept_variance_of_zero_beside_a_large_slope_variance(seed):
    rng = np.random.default_rng(seed)
    y = rng.normal(0, 1, (400, 1)) * np.arange(5) + rng.normal(0, 0.05, (400, 5))
    fit = MIXED.fit(balanced(y))
    slope_only = jm.JointModel({"y": jm.Marker("y ~ t + (0 + t | id)")}, time="t").fit(balanced(y))
    assert 0 <= fit.log_likelihood - slope_only.log_likelihood + 1e-6 < 6
    assert by_term(fit).loc["sd(y:t)", "std_error"] == pytest.approx(1 / np.sqrt(800), rel=0.1)


def test_time_far_from_zero_is_not_taken_for_a_perfect_correlation():
    visits = cohorts.straight_lines(200, 0)[0]
    near, far = MIXED.fit(visits), MIXED.fit(visits.assign(t=visits["t"] + 5000))
    assert far.log_likelihood == pytest.approx(near.log_likelihood, abs=1e-3)
    assert not far.boundary
    assert "singular" not in str(far)


def test_hazard_that_orders_the_events_exactly_is_refused():
    visits, subjects = cohorts.straight_lines(60, 0)
    with pytest.raises(jm.FitError, match="without bound") as raised:
        LINES.fit(visits, subjects.assign(x=-np.log(subjects["stop"]), dead=1))
    assert ("death", "x") in raised.value.parameters


@pytest.mark.parametrize("years", [2, 4, 10])
def test_default_baseline_puts_no_spikes_on_yearly_times(years):
    rng = np.random.default_rng(years)
    x = rng.standard_normal(1000)
    stop = np.ceil(rng.exponential(years * np.exp(-0.4 * x)))
    subjects = pd.DataFrame({"id": range(1000), "x": x, "stop": stop.clip(max=years), "dead": stop <= years})
    fit = jm.JointModel(events={"death": jm.Event("Surv(stop, dead) ~ x")}).fit(subjects)
    assert fit.parameters["death"]["x"] == pytest.approx(0.4, abs=0.15)
    # Spikes would give each event a density far above the share of its year.
    chance = 1 - np.exp(-np.exp(0.4 * x) / years)
    by_year = (subjects["dead"] * np.log(chance / (1 - chance)) + subjects["stop"] * np.log(1 - chance)).sum()
    assert fit.log_likelihood < by_year + 0.3 * subjects["dead"].sum()


def test_a_subject_alone_is_allowed_the_same_rounding_as_in_the_cohort():
    visits, subjects = cohorts.straight_lines(200, 0)
    shortest = subjects["stop"].idxmin()
    late = pd.DataFrame({"id": [shortest], "t": subjects["stop"][shortest] + 4e-4, "y": 5.0})
    visits = pd.concat([visits, late])
    fit = LINES.fit(visits, subjects)
    alone = fit.random_effects(visits[visits["id"] == shortest], subjects.loc[[shortest]])
    np.testing.assert_allclose(alone, fit.random_effects().loc[[shortest]], atol=1e-8)


def test_a_covariate_of_zeros_and_ones_is_compared_whole():
    subjects = two_arms().assign(arm=lambda table: table["arm"] == "b")
    assert SURVIVAL.fit(subjects).hazard_ratios(per="sd")["per"].tolist() == [1.0]
