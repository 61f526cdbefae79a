"""Predictions and their checks: coverage in many cohorts, and agreement with JMbayes2."""

import json

import cohorts
import numpy as np
import pandas as pd
import pytest
from scipy import integrate, special, stats
from test_prediction import TOLERANCE, lines
from test_predictive import model as predictive_model
from test_predictive import outside
from test_process_checks import WINDOW, draw_illness, illness_death, z_score
from test_process_checks import scores as scores_of
from test_scoring import TIMES, competing

import jmjax as jm
from jmjax.predict import scores
from jmjax.predict.metric import reach


def pbc_risks(fit, visits, subjects, wanted, inflation):
    """By brute force from landmark 3, with the hazard before it multiplied by `inflation`."""
    bili, death = fit.parameters["bili"], fit.parameters["death"]
    b = stats.qmc.MultivariateNormalQMC([0, 0], fit.random_effects_covariance(), rng=0).random(2**16)

    def value(t):
        return bili["Intercept"] + b[:, :1] + (bili["year"] + b[:, 1:]) * np.asarray(t)

    def hazard(t):
        return fit.baseline_hazard(t, level=None)["estimate"].to_numpy() * np.exp(
            death["value(bili)"] * value(t)
        )

    gained = {span: integrate.fixed_quad(hazard, *span, n=15)[0] for span in ((0, 3), (3, 5), (3, 8))}
    for id, horizon in wanted:
        person, seen = subjects.set_index("id").loc[id], visits[(visits["id"] == id) & (visits["year"] <= 3)]
        ratio = np.exp(
            death["age"] * person["age"] + death["drug[T.placebo]"] * (person["drug"] == "placebo")
        )
        misfit = (((np.log(seen["bili"].to_numpy()) - value(seen["year"])) / bili["sigma"]) ** 2).sum(1)
        weights = special.softmax(-misfit / 2 - inflation * ratio * gained[0, 3])
        yield weights @ -np.expm1(-ratio * gained[3, horizon])


def test_jmbayes2s_risks_are_ours_but_for_its_uncentred_covariates(shared, pbc):
    """JMbayes2 0.6-5 fits its baseline to centred covariates, and draws `b` with uncentred ones.

    That multiplies the hazard before the landmark by the hazard ratio of the mean covariates, 25 here. One
    brute-force sum gives its risks with that factor, and ours without. docs/benchmarks.md has the rest.
    """
    reference = json.loads((shared / "reference" / "pbc_spline_value.json").read_text())
    model, theirs = (
        jm.JointModel.from_dict(reference["model"]),
        pd.DataFrame(reference["predictions"]["risks"]),
    )
    fit, wanted = model.fit(*pbc), list(zip(theirs["id"], theirs["horizon"], strict=True))
    death, subjects = fit.parameters["death"], pbc[1]
    mean = (
        death["age"] * subjects["age"].mean()
        + death["drug[T.placebo]"] * (subjects["drug"] == "placebo").mean()
    )
    np.testing.assert_allclose(list(pbc_risks(fit, *pbc, wanted, np.exp(mean))), theirs["risk"], atol=0.02)
    exact = list(pbc_risks(fit, *pbc, wanted, 1))
    for result, tolerance in ((fit, TOLERANCE), (model.sample(*pbc, seed=1), 0.02)):
        ours = result.predict_risk(*pbc, landmark=3, times=[5, 8]).set_index(["id", "time"])
        np.testing.assert_allclose(ours.loc[wanted, "risk"], exact, atol=tolerance)


def simulate_with_truth(count, seed):
    """`cohorts.straight_lines`, with each subject's own level and slope."""
    visits, subjects = cohorts.straight_lines(count, seed)
    level, slope = cohorts.draw_effects(np.random.default_rng(seed), count, (0.8, 0.3), 0.3)[..., 0]
    return visits, subjects.assign(level=1 + level, slope=0.2 + slope)


def test_on_a_new_cohort_risks_are_calibrated_and_intervals_cover():
    visits, subjects = simulate_with_truth(4000, 12)
    table = lines().predict_risk(visits, subjects, landmark=1, times=3).merge(subjects, on="id")
    assert len(table) == (subjects["stop"] > 1).sum()
    t, weights = np.polynomial.legendre.leggauss(20)
    value = table[["level"]].to_numpy() + table[["slope"]].to_numpy() * (t + 2)
    log_hazard = -2.2 + 0.2 * np.log(t + 2) + 0.4 * table[["x"]].to_numpy() + 0.6 * value
    true_risk = -np.expm1(-np.exp(log_hazard) @ weights)
    assert ((table["lower"] < true_risk) & (true_risk < table["upper"])).mean() == pytest.approx(
        0.95, abs=0.02
    )
    # Nobody is censored before time 3.
    for _, fifth in table.groupby(pd.qcut(table["risk"], 5), observed=True):
        observed = (fifth["stop"] < 3).mean()
        assert fifth["risk"].mean() == pytest.approx(observed, abs=3.5 * (0.25 / len(fifth)) ** 0.5)

    table = lines().predict_markers(visits, subjects, landmark=1, times=3).merge(subjects, on="id")
    value = table["level"] + 3 * table["slope"]
    assert value.between(table["lower"], table["upper"]).mean() == pytest.approx(0.95, abs=0.02)
    measured = value + np.random.default_rng(0).normal(0, 0.4, len(value))
    table = lines().predict_markers(visits, subjects, landmark=1, times=3, measurement=True)
    assert measured.between(table["lower"], table["upper"]).mean() == pytest.approx(0.95, abs=0.02)


def test_bands_cover_new_cohorts_despite_heavy_dropout():
    fit = predictive_model().fit(*cohorts.straight_lines(20_000, 0))
    tables = [
        fit.predictive_check(*cohorts.straight_lines(200, seed), replicates=19, level=0.8, seed=seed)
        for seed in range(1, 21)
    ]
    table = pd.concat(tables)
    assert outside(table).groupby(table["statistic"]).mean().between(0.08, 0.3).all()
    last = pd.concat(own[own["statistic"] == "mean"].tail(1) for own in tables)
    # Those who are left lie far below the whole cohort's mean, and the replicates follow them.
    assert (1 + 0.2 * last["time"] - last["observed"]).mean() > 0.5
    assert abs((last["observed"] - last["expected"]).mean()) < 0.15


def test_the_intervals_of_scores_cover():
    def both(count, seed):
        window, risks, columns = competing(count, seed)
        right, wrong = (scores.measure(window, TIMES, r) for r in (risks, risks ** (0.7 + columns[:, 1] / 2)))
        paired = {f"{name} difference": right[name] - wrong[name] for name in scores.RANKING}
        return right | paired, reach(0.95, window.rarer_outcome)

    truth = {name: metric.estimate for name, metric in both(60_000, 0)[0].items()}
    truth |= {"calibration_slope": 1, "calibration_index": 0, "observed_expected": 1}
    covered = []
    for seed in range(1, 401):
        metrics, width = both(250, seed)
        bounds = {name: metric.interval(width) for name, metric in metrics.items()}
        covered.append({name: lower <= truth[name] <= upper for name, (lower, upper) in bounds.items()})
    coverage = pd.DataFrame(covered).mean()
    assert coverage.pop("calibration_index") > 0.95
    assert coverage.between(0.92, 0.98).all(), coverage


def test_scores_with_unseen_times_estimate_those_with_the_times_seen():
    given = dict(zip(("visits", "subjects"), draw_illness(600, 1), strict=True))
    known = illness_death("Surv(onset, ill)", *given.values())
    seen = known.score(**given, **WINDOW)
    blurred = illness_death("Interval(lower, upper)", *given.values())
    unseen = blurred.score(**given, **WINDOW)
    for metric in ("auc", "brier", "observed_expected"):
        own, other = (scores_of(table, metric).loc[["onset", "sudden"]] for table in (unseen, seen))
        assert (abs(own["estimate"] - other["estimate"]) < (other["upper"] - other["lower"]) / 3).all()
        assert own["n_at_risk"].to_numpy() == pytest.approx(other["n_at_risk"], rel=0.03)
    table = blurred.event_residuals(**given)
    assert (table.groupby("event")["martingale"].agg(z_score).abs() < 3).all()
    filled, exact = (r.survival_check(**given, times=[0.5, 1.5, 2.5], level=0.998) for r in (blurred, known))
    for curve in (filled["expected"], exact["observed"]):
        assert curve.between(filled["lower"], filled["upper"]).all()
