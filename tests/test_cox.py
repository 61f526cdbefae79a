"""The Cox baseline, against R's survival 3.8 with Breslow's ties, FastJM, and sums over every jump."""

import numpy as np
import pandas as pd
import pytest

import jmjax as jm
from tests.test_reference import read_case


@pytest.fixture
def subjects(pbc):
    """Times in quarters of a year, and every third subject enters half way."""
    stop = np.ceil(pbc[1]["years"] * 4) / 4
    start = np.where(pbc[1]["id"] % 3 == 0, np.floor(stop * 2) / 4, 0)
    return pbc[1].assign(dead=pbc[1]["status"] == "dead", start=start, stop=stop)


def cox(formula, **options):
    return jm.JointModel(events={"death": jm.Event(formula, "cox", **options)}, time="year")


def check(fit, expected, rtol=1e-4):
    np.testing.assert_allclose(fit.summary()[["estimate", "std_error"]], expected, rtol=rtol, atol=2e-6)


def test_ties_strata_and_late_entry_agree_with_coxph(subjects, tmp_path):
    model = cox("Surv(start, stop, dead) ~ age + drug + strata(sex)")
    fit = model.fit(subjects)
    check(fit, [[0.04106463, 0.00869592], [0.13377456, 0.17238213]])
    check(
        model.fit(subjects, std_errors="sandwich"), [[0.04106463, 0.00828819], [0.13377456, 0.16502433]], 3e-3
    )
    ties = subjects.query("dead").groupby(["sex", "stop"]).size()
    assert fit.log_likelihood == pytest.approx(-619.552419 + (ties * np.log(ties) - ties).sum(), abs=1e-4)
    assert fit.degrees_of_freedom == 2

    fit.save(tmp_path / "fit.jmjax")
    new = pd.DataFrame({"id": [1, 2], "age": 60, "drug": "placebo", "sex": ["f", "m"]})
    risks = jm.load(tmp_path / "fit.jmjax").predict_risk(None, new, landmark=0, times=[2, 8], draws=8192)
    np.testing.assert_allclose(1 - risks["risk"], [0.78170, 0.40762, 0.82552, 0.20190], atol=2e-5)
    # survfit() with conf.type = "log-log", for the stratum with many events.
    np.testing.assert_allclose(
        1 - risks[["upper", "lower"]][:2], [[0.6857, 0.8515], [0.2957, 0.5163]], atol=0.015
    )


def test_an_effect_that_changes_with_time_agrees_with_coxph(subjects):
    fit = cox("Surv(years, dead) ~ age + age:log(year)").fit(subjects)
    check(fit, [[0.05280863, 0.01198084], [-0.00833467, 0.00830218]], 1e-3)


def test_the_age_scale_agrees_with_coxph(subjects):
    check(cox("Surv(years, dead) ~ sex", time_offset="age").fit(subjects), [[0.56144003, 0.22362358]])


@pytest.mark.parametrize("name", ["pbc_competing_ranef", "nafld_ranef"])
def test_agrees_with_fastjm(shared, name):
    case, visits, subjects = read_case(shared, name)
    fit = jm.JointModel.from_dict(case["model"]).fit(visits, subjects)
    ours, theirs, errors = (
        pd.DataFrame(table).set_index(["part", "term"])
        for table in (fit.summary(), case["parameters"], case["independent_check"]["observed_information"])
    )
    assert set(ours.index) == set(theirs.index)
    assert ((ours["estimate"] - theirs["estimate"]) / errors["std_error"]).abs().max() < 0.01
    assert (ours["std_error"] / errors["std_error"] - 1).abs().max() < 0.01
    assert fit.log_likelihood == pytest.approx(case["loglik"], abs=0.02)


def test_a_current_value_with_late_entry_maximises_the_sum_over_every_jump(pbc, subjects):
    subjects = subjects.assign(start=subjects["start"].clip(upper=1))
    marker = jm.Marker("log(bili) ~ year + (year | id)")
    event = jm.Event("Surv(start, stop, dead) ~ age + value(bili)", "cox")
    fit = jm.JointModel({"bili": marker}, {"death": event}, time="year").fit(pbc[0], subjects)
    p, covariance = fit.parameters, fit.random_effects_covariance().to_numpy()
    line, noise = np.array([p["bili"]["Intercept"], p["bili"]["year"]]), p["bili"]["sigma"] ** 2
    times, deaths = np.unique(subjects.query("dead")["stop"], return_counts=True)
    total = fit.baseline_hazard(times, level=None, cumulative=True)["estimate"].to_numpy()
    jumps = np.diff(total, prepend=0)
    x, w = np.polynomial.hermite_e.hermegauss(40)
    grid, weights = np.stack(np.meshgrid(x, x)).reshape(2, -1), np.outer(w, w).ravel() / (2 * np.pi)

    def integrate(mean, spread, age, until, dead):
        """With the events expected at each jump, and the score of the association."""
        b = mean[:, None] + np.linalg.cholesky(spread) @ grid
        value = b[0] + times[:, None] * b[1]
        hazard = jumps[:, None] * np.exp(p["death"]["age"] * age + p["death"]["value(bili)"] * value)
        hazard, died = hazard * (times <= until)[:, None], dead * (times == until)
        density = weights * np.exp(-hazard.sum(0)) * (died @ hazard if dead else 1)
        score = (died @ value - (hazard * value).sum(0)) @ density / density.sum()
        return np.r_[np.log(density.sum()), score, hazard @ density / density.sum()]

    sums = np.zeros(2 + len(times))
    for row, (_, own) in zip(subjects.itertuples(), pbc[0].groupby("id"), strict=True):
        z = np.column_stack([np.ones(len(own)), own["year"]])
        residual, marginal = np.log(own["bili"].to_numpy()) - z @ line, z @ covariance @ z.T
        marginal += noise * np.eye(len(z))
        gain = np.linalg.solve(marginal, z @ covariance).T
        sums[0] -= (
            np.linalg.slogdet(2 * np.pi * marginal)[1] + residual @ np.linalg.solve(marginal, residual)
        ) / 2
        sums += integrate(
            line + gain @ residual, covariance - gain @ z @ covariance, row.age, row.stop, row.dead
        )
        sums -= integrate(line, covariance, row.age, row.start, False)
    assert fit.log_likelihood == pytest.approx(sums[0], abs=0.02)
    assert abs(sums[1]) < 0.5
    np.testing.assert_allclose(sums[2:], deaths, rtol=5e-3)


def test_simulated_events_fall_on_the_jumps(subjects):
    model = cox("Surv(stop, dead) ~ age")
    fit = model.fit(subjects)
    alike = pd.DataFrame({"id": range(4000), "age": 60.0})
    drawn = model.simulate(fit.parameters, alike, follow_up=10, seed=1)[1]
    assert set(drawn.query("dead == 1")["stop"]) <= set(subjects["stop"])
    risks = fit.predict_risk(None, alike[:1], landmark=0, times=[1, 4, 9], level=None)
    seen = [(drawn["dead"] * (drawn["stop"] <= time)).mean() for time in risks["time"]]
    np.testing.assert_allclose(seen, risks["risk"], atol=0.025)


def test_what_has_no_meaning_is_refused(subjects):
    model = cox("Surv(stop, dead) ~ age")
    with pytest.raises(jm.ModelError, match="pspline"):
        model.sample(subjects)
    with pytest.raises(jm.ModelError, match="from a fit"):
        model.simulate({"death": {"age": 0.1}}, subjects[["id", "age"]], follow_up=5)
    with pytest.raises(jm.DataError, match="not finite"):
        model.fit(subjects.assign(stop=subjects["stop"] - 0.25))
    for term in ("year", "log(year)", "sex + strata(sex)"):
        with pytest.raises(ValueError, match="baseline"):
            cox(f"Surv(stop, dead) ~ age + {term}").fit(subjects)
