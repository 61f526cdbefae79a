"""The Cox baseline where times are only known to intervals, against maximising over every jump directly."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize

import jmjax as jm

PLAN = {"visit_times": range(5), "jitter": 0.4, "missed": 0.2, "follow_up": 4.5, "seed": 3}


def drawn(events, truth, subjects=60, markers=None):
    """A cohort from exponential baselines, and the model with those that `events` is told to use."""
    model = jm.JointModel(markers, events("exponential"), time="t")
    visits, subjects, tables = model.simulate(truth, pd.DataFrame({"x": np.arange(subjects) % 2}), **PLAN)
    data = {"subjects": subjects, "tables": tables} | ({"visits": visits} if markers else {})
    return jm.JointModel(markers, events("cox"), time="t"), data


def jumps_of(fit, event=0):
    baseline = fit.design.layout.events[event].baseline
    return baseline.times, baseline.jumps[0] * np.exp(baseline.level)


def best(log_likelihood, start):
    bounds = [(1e-12, 1e4)] * len(start)
    return -optimize.minimize(
        lambda x: -log_likelihood(x), start, method="SLSQP", bounds=bounds, tol=1e-12
    ).fun


def test_the_estimate_and_its_error_are_those_of_a_jump_at_every_upper_bound(tmp_path):
    def events(baseline):
        return {"onset": jm.Event("Interval(lower, upper) ~ x", baseline)}

    model, data = drawn(events, {"onset": {"Intercept": -1.2, "x": 0.7}})
    fit, people = model.fit(**data), data["subjects"]
    times, seen = np.unique(people["upper"].dropna()), people["upper"].notna().to_numpy()
    lower, upper = ((times <= people[[side]].to_numpy()) * 1.0 for side in ("lower", "upper"))

    def profile(beta):
        ratio = np.exp(beta * people["x"].to_numpy())

        def log_likelihood(jumps):
            return np.log(
                np.exp(-ratio * (lower @ jumps)) - seen * np.exp(-ratio * (upper @ jumps)) + 1e-300
            ).sum()

        return best(log_likelihood, np.full(len(times), 0.05))

    ((estimate, error),) = fit.summary()[["estimate", "std_error"]].to_numpy()
    below, peak, above = (profile(estimate + step) for step in (-0.02, 0, 0.02))
    assert fit.log_likelihood == pytest.approx(peak, abs=1e-5)
    assert above == pytest.approx(below, abs=1e-4)
    assert error == pytest.approx(0.02 / np.sqrt(2 * peak - above - below), rel=0.01)

    fit.save(tmp_path / "fit.jmjax")
    saved, (at, jumps) = jm.load(tmp_path / "fit.jmjax"), jumps_of(fit)
    risk = saved.predict_risk(subjects=pd.DataFrame({"id": [1], "x": 1}), landmark=1, times=3)
    expected = -np.expm1(-np.exp(estimate) * jumps[(at > 1) & (at <= 3)].sum())
    assert risk["lower"].item() < expected < risk["upper"].item()
    assert risk["risk"].item() == pytest.approx(expected)
    with pytest.raises(jm.ModelError, match="cannot profile"):
        model.bind(**data)


def illness_and_death(baseline):
    return {
        "illness": jm.Event("Interval(lower, upper) ~ x", baseline, terminal=False),
        "death": jm.Event("Surv(years, dead) ~ count(illness)", baseline),
    }


def test_a_death_that_depends_on_an_unseen_illness():
    truth = {"illness": {"Intercept": -1.4, "x": 0.6}, "death": {"Intercept": -2.2, "count(illness)": 1.0}}
    model, data = drawn(illness_and_death, truth)
    fit, people = model.fit(**data), data["subjects"]
    (onsets, first), (deaths, second) = jumps_of(fit, 0), jumps_of(fit, 1)
    years, lower = people[["years"]].to_numpy(), people[["lower"]].to_numpy()
    # The last column is for no illness.
    onsets = np.append(onsets, np.inf)
    possible = (lower < onsets) & (onsets <= np.fmin(people[["upper"]].to_numpy(), years))
    possible[:, -1] = people["upper"].isna()
    ratio = np.exp(fit.parameters["illness"]["x"] * people[["x"]].to_numpy())
    after = np.exp(fit.parameters["death"]["count(illness)"] * (onsets < deaths[:, None]))
    died = np.isclose(deaths, years, rtol=1e-12) & (people[["dead"]].to_numpy() == 1)

    def log_likelihood(jumps):
        well = np.exp(-ratio * np.cumsum(np.append(jumps[: len(first)], np.inf)))
        before = np.hstack([np.ones_like(ratio), well[:, :-1]])
        falls = before - well
        falls[:, -1] = np.exp(-ratio[:, 0] * ((onsets[:-1] <= years) @ jumps[: len(first)]))
        hazard = jumps[len(first) :, None] * after
        dies = np.exp(died @ np.log(hazard) - (deaths <= years) @ hazard)
        return np.log((possible * falls * dies).sum(1) + 1e-300).sum()

    jumps = np.append(first, second)
    assert fit.log_likelihood == pytest.approx(log_likelihood(jumps), abs=1e-4)
    assert best(log_likelihood, jumps) < fit.log_likelihood + 1e-4


def test_jumps_that_the_data_cannot_place_are_refused():
    def events(baseline, **options):
        return {
            "illness": jm.Event("Interval(lower, upper) ~ x", "exponential", transition=("well", "ill")),
            "death": jm.Event("Surv(years, dead) ~ 1", "exponential", transition=("well", "dead")),
            "later": jm.Event("Surv(years, dead) ~ 1", baseline, transition=("ill", "dead"), **options),
        }

    truth = {name: {"Intercept": -1.5} for name in events("cox")}
    model, data = drawn(events, truth | {"illness": {"Intercept": -1, "x": 0}})
    with pytest.raises(jm.DataError, match="which events are its own"):
        model.fit(**data)
    with pytest.raises(jm.ModelError, match="where on it"):
        jm.JointModel(events=events("cox", clock="reset"))
